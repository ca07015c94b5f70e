/* The sums that the reader collects, and the few records that are sent to it. layout.rs describes the same words. */
#pragma once
#include "tasks.h"

SETTING u64 interval_ns = 0;
/* A longer pair is slow. */
SETTING u64 than_ns = ~0ULL;
/* What tells one subject from another. With none of these, all pairs have the subject 0. */
SETTING u64 by_thread = 0, by_name = 0;

/* The top byte of a `what` says how to read the rest. */
#define WHAT(kind, rest) ((u64)(kind) << 56 | (rest))
enum { CALL = 1, WAIT, SLEEP, EXIT };

enum tally { TIMED, SLOW, UNTIMED, RESTARTED, FAILED_LATER, UNANSWERED, EXITED, MISSED_SWITCH, MISSED_WAKEUP, INFERRED, REFUSED };

struct cell {
	u64 subject, what;
	/* From the top: 32 bits of interval, 8 of tally, 8 that keep CPUs off each other's cells, and 16 of bucket. */
	u64 place;
	/* The minimum has its bits inverted, so that an empty cell is all zeros. */
	u64 count, total_ns, inverted_min_ns, max_ns;
	/* The part of the total that earlier intervals have told of. */
	u64 told_ns;
	/* A hash of the first three words, or 0 in a free seat. */
	u64 key;
};

typedef MAP(HASH, u64, struct cell, 1) cell_map;
cell_map cells_0 SECTION(".maps"), cells_1 SECTION(".maps");
/* The even ones are of side 0. */
MAP(ARRAY, u32, struct cell, 1) cell_seats SECTION(".maps");

/* No program reads this. A write to a map of maps waits for the programs that are running, which the reader needs. */
struct {
	int (*type)[ARRAY_OF_MAPS];
	int (*max_entries)[1];
	int (*key_size)[4];
	int (*value_size)[4];
	MAP(ARRAY, u32, u64, 1) * values[];
} fence SECTION(".maps");
MAP(ARRAY, u32, u64, 1) fence_post SECTION(".maps");

enum { SUBJECT_RECORD = 1, SLOW_RECORD, CROSSING_RECORD, STIRRED_RECORD = 7 };

struct record {
	u64 kind, time_ns, start_ns, what, subject, cpu, pid, tid, kernel_tid, born_ns, name[2];
	u64 more[8];
};

struct {
	int (*type)[RING_BUFFER];
	int (*max_entries)[4096];
} records SECTION(".maps");

/* The subjects that the reader has been told of. One that is pushed out is told again. */
MAP(LRU_HASH, u64, u8, 16384) described SECTION(".maps");

INLINE u64 interval_of(u64 time_ns)
{
	return interval_ns ? (time_ns - window.start_ns) / interval_ns : 0;
}

/* Each power of two has 16 buckets. */
INLINE u64 bucket_of(u64 value)
{
	u64 shift = 0;

#pragma unroll
	for (int step = 32; step; step /= 2) {
		/* All ones if the value is still 16 or more after the step. */
		u64 is_wide = (s64)(15 - (value >> step)) >> 63;

		shift += is_wide & step;
		value >>= is_wide & step;
	}
	return shift * 16 + value;
}

/* Raises a bound that other CPUs may be raising too. Each failure is another's success within the same bucket. */
INLINE void raise(u64 *bound, u64 value)
{
	for (u64 tries = 0, old = *bound, found; value > old && tries < 8; tries++) {
		found = __sync_val_compare_and_swap(bound, old, value);
		old = found == old ? value : found;
	}
}

/* The cell of a key that does not have its seat yet, or cannot have it. */
COLD struct cell *place_cell(struct cell *seat, struct cell *fresh, u64 side)
{
	struct cell *cell;

	if (!seat->key && !__sync_val_compare_and_swap(&seat->key, 0, fresh->key)) {
		__builtin_memcpy(seat, fresh, __builtin_offsetof(struct cell, count));
		return seat;
	}
	cell = map_find(side ? &cells_1 : &cells_0, &fresh->key);
	if (cell)
		return cell;
	if (!map_put(side ? &cells_1 : &cells_0, &fresh->key, fresh, ADD_ONLY))
		__sync_fetch_and_add(&counts.cells_made, 1);
	cell = map_find(side ? &cells_1 : &cells_0, &fresh->key);
	if (!cell)
		__sync_fetch_and_add(&counts.lost_pairs, 1);
	return cell;
}

INLINE struct cell *add(enum tally tally, u64 subject, u64 what, u64 now_ns, u64 length_ns)
{
	u64 lane = by_thread ? 0 : current_cpu() & 15, side = window.side & 1;
	u64 place = interval_of(now_ns) << 32 | tally << 24 | lane << 16 | bucket_of(length_ns);
	u64 key = mix(mix(subject ^ 1ULL << 63, what), place) ?: 1;
	u32 seat = (key >> 32 & seat_mask) * 2 + side;
	struct cell *cell = map_find(&cell_seats, &seat);

	if (cell && cell->key != key)
		cell = place_cell(cell, &(struct cell){ subject, what, place, .key = key }, side);
	if (!cell)
		return 0;
	__sync_fetch_and_add(&cell->count, 1);
	__sync_fetch_and_add(&cell->total_ns, length_ns);
	raise(&cell->inverted_min_ns, ~length_ns);
	raise(&cell->max_ns, length_ns);
	return cell;
}

/* As `add`, for what is rare. */
CHECKED_ONCE int note(u64 tally, u64 subject, u64 what, u64 now_ns, u64 length_ns)
{
	return add(tally, subject, what, now_ns, length_ns) != 0;
}

INLINE u64 elapsed(u64 since_ns, u64 now_ns)
{
	return now_ns > since_ns ? now_ns - since_ns : 0;
}

INLINE void fill(struct record *record, u64 kind, struct task_struct *task, struct task *known, u64 now_ns)
{
	*record = (struct record){
		kind, now_ns, known->since_ns, known->what, known->subject, known->cpu,
		known->pid, known->tid, known->kernel_tid, task->start_time,
	};
	copy_kernel(record->name, sizeof record->name, &task->comm);
}

INLINE int write_record(struct record *record, u64 size)
{
	if (!ring_write(&records, record, size, NO_WAKEUP))
		return 1;
	__sync_fetch_and_add(&counts.lost_records, 1);
	return 0;
}

/* Sends a record about a task and its open pair, with its own words, and says whether there was room. */
COLD int send(u64 kind, struct task_struct *task, struct task *known, u64 now_ns)
{
	struct record record;

	fill(&record, kind, task, known, now_ns);
	if (kind == SLOW_RECORD)
		__builtin_memcpy(record.more, known->own, sizeof record.more);
	return write_record(&record, sizeof record);
}

/* Tells of the first sign of life of a task that was there before the run, which ends whatever it had under way.
 * `returned` says that the sign is a call's return, with this result. */
COLD void stir(struct task_struct *task, struct task *known, u64 now_ns, u64 returned, u64 result)
{
	struct record record;

	if (task->start_time >= window.start_ns)
		return;
	fill(&record, STIRRED_RECORD, task, known, now_ns);
	record.more[1] = returned;
	record.more[2] = result;
	write_record(&record, sizeof record);
}

/* A subject lasts one interval, so that the reader can forget the old ones. */
INLINE u64 hash_subject(struct task_struct *task, u64 now_ns)
{
	u64 name[2], hash = mix(1, interval_of(now_ns));

	copy_kernel(name, sizeof name, &task->comm);
	if (by_thread)
		hash = mix(mix(hash, task->pid), task->start_time);
	return mix(mix(hash, name[0]), name[1]);
}

INLINE void remember(u64 subject)
{
	u8 yes = 1;

	map_put(&described, &subject, &yes, ADD_OR_REPLACE);
}

/* Brings the task's subject up to date, and tells the reader of a new one. */
INLINE u64 subject_of(struct task_struct *task, struct task *known, u64 now_ns)
{
	u64 subject;

	if (!by_thread && !by_name)
		return 0;
	subject = hash_subject(task, now_ns);
	if (subject != known->subject) {
		known->subject = subject;
		if (!map_find(&described, &known->subject) && send(SUBJECT_RECORD, task, known, now_ns))
			remember(subject);
	}
	return subject;
}
