/* Runs the walker of the current process's runtime at each event, and sends what it found. */
#include "task.h"
#include "walkers.h"

/* A process by its pid, or a program by its inode. */
MAP(HASH, u64, struct process, 1 << 13) processes SECTION(".maps");
#define PROGRAM (1ULL << 63)

/* Whether the target is the whole machine. */
SETTING u64 everyone = 0;

static u64 (*const task_address)(void) = (void *)35;

enum { PERF_SAMPLE_TIME = 4 };

/* The reader hears of a new process some milliseconds late. Until then it goes by the key of its parent, if it
 * is a copy of that, or of its program. */
CHECKED_ONCE u64 inherited_key(u64 address)
{
	enum { GENERATIONS = 8 };
	struct task_struct *task = (void *)address;
	struct mm_struct *space = READ(WALKED(task)->mm);

	if (!space)
		return 0;
	u64 program = PROGRAM | READ(READ(READ(space->exe_file)->f_inode)->i_ino);

	if (!map_find(&processes, &program))
		return 0;
	u64 stack = READ(space->start_stack);

	for (int generation = 0; generation < GENERATIONS; generation++) {
		u64 pid = pid_of(task);
		struct process *process = map_find(&processes, &pid);

		if (process && generation && process->walker && READ(READ(WALKED(task)->mm)->start_stack) == stack)
			return pid;
		if (process)
			return program;
		task = READ(WALKED(task)->real_parent);
	}
	return everyone ? program : 0;
}

INLINE void note_gap(u64 time_ns)
{
	u32 zero = 0;
	struct gap *gap = map_find(&gaps, &zero);

	if (gap && !gap->first_ns)
		gap->first_ns = time_ns;
	if (gap)
		gap->last_ns = time_ns;
}

/* A uprobe's program can be preempted or interrupted by another. */
CHECKED_ONCE u64 claim_slot(u64 owner)
{
	for (u32 slot = 0; slot < SLOTS; slot++) {
		struct work *work = work_in(slot);

		if (work && !work->owner) {
			work->owner = owner;
			return slot;
		}
	}
	return SLOTS;
}

/* Walks the current thread, if it is in a runtime, and gives the slot that it has claimed for that, or SLOTS. */
CHECKED_ONCE u64 take(u64 flags, u64 time_ns)
{
	struct task_struct *task = (void *)task_address();
	u64 key = pid_of(task);
	struct process *process = map_find(&processes, &key);

	/* A task outside the reader's pid namespace has no number, and its memory is not the reader's business. */
	if (key && (!process || !process->walker)) {
		key = inherited_key((u64)task), flags |= IS_INHERITED;
		process = key ? map_find(&processes, &key) : 0;
	}
	if (!process || !process->walker)
		return SLOTS;
	time_ns = time_ns ?: monotonic_ns();
	u32 slot = claim_slot(time_ns);
	struct work *work = work_in(slot);

	if (!work) {
		note_gap(time_ns);
		return SLOTS;
	}
	copy_kernel(&work->process, sizeof work->process, process);
	read_registers(work, task, current_task());
	work->salt = salt_of(task);
	begin_capture(work, flags, tid_of(task));
	walk(work->process.walker, slot);
	/* The samples of interrupts that came meanwhile are earlier than a capture that follows them. */
	work->capture.time_ns = flags & FOLLOWS_SAMPLE ? monotonic_ns() : time_ns;
	if (work->owner == time_ns)
		return slot;
	note_gap(work->capture.time_ns);
	work->owner = 0;
	return SLOTS;
}

/* `time_ns` is the sample's own, or 0 if that is not known. */
INLINE int capture(u64 flags, u64 time_ns)
{
	struct work *work = work_in(take(flags, time_ns));

	if (!work)
		return 0;
	if (!send_capture(work))
		note_gap(work->capture.time_ns);
	work->owner = 0;
	return 0;
}

enum { BLOCK_WORDS = 32 };

CHECKED_ONCE u64 mix_block(u32 slot, u64 hash, u64 first)
{
	struct work *work = work_in(slot);

	for (u64 word = 0; work && word < BLOCK_WORDS && first + word < work->capture.count; word++)
		hash = mix(hash, work->capture.words[MASKED(first + word, MAX_WORDS - 1)]);
	return hash;
}

/* `scheduler.c` reads it just afterwards, and sums by it. */
MAP(PER_CPU_ARRAY, u32, u64, 1) digest SECTION(".maps");

/* Threads sleep again and again in a few places, so each distinct capture is sent once, as a description. */
SECTION("raw_tracepoint") int on_sleep(void *context)
{
	u32 zero = 0, slot = take(0, 0);
	u64 *answer = map_find(&digest, &zero);
	struct work *work = work_in(slot);
	u64 key = 0;

	if (work) {
		u64 head = (u64)work->capture.flags << 32 | work->capture.tag, count = work->capture.count;
		u64 size = 24 + 8 * count, when = current_epoch();

		key = mix(mix(work->salt, head), count);
		for (u64 first = 0; first < MAX_WORDS && first < count; first += BLOCK_WORDS)
			key = mix_block(slot, key, first);
		key |= 1;
		/* The three words before the capture's own make the head of the record. */
		work->capture.program_counter = DESCRIPTION, work->capture.stack_pointer = key, work->capture.count = head;
		int is_new = !is_described(key);

		__asm__ volatile("" : "+r"(size));
		if (is_new && size <= 24 + 8 * MAX_WORDS && !ring_write(&ring, &work->capture.program_counter, size, NO_WAKEUP))
			map_put(&described, &key, &when, ADD_OR_REPLACE);
		work->owner = 0;
	}
	if (answer)
		*answer = key;
	return 0;
}

SECTION("perf_event") int on_sample(void *context)
{
	u64 time_ns = 0;

	/* Newer kernels stamp the sample before they run its program. The context begins with two pointers. */
	if (HAS_FIELD(((struct perf_sample_data *)0)->sample_flags)) {
		struct perf_sample_data *pointers[2];

		copy_kernel(pointers, sizeof pointers, context);
		if (READ(pointers[1]->sample_flags) & PERF_SAMPLE_TIME)
			time_ns = READ(pointers[1]->time);
	}
	capture(0, time_ns);
	return 1;
}

SECTION("raw_tracepoint") int on_tracepoint(void *context)
{
	return capture(FOLLOWS_SAMPLE, 0);
}

SECTION("tracepoint") int on_system_call(void *context)
{
	capture(0, 0);
	return 1;
}

SECTION("kprobe") int on_probe(void *context)
{
	capture(0, 0);
	return 1;
}
