/* Matches an allocator's calls with their returns, and keeps the blocks. For x86-64.
 *
 * A block whose stack has been taught stays here, until it is freed and summed or the reader takes it. Any other is
 * told to the reader, with a sample for its stack. So is the free of a block that is not here.
 *
 * The programs hang on events that are the run's own, so the samples that they drop are nobody else's.
 * The analyzers' `heap/calls.rs` matches the calls of the other engine in the same way. */
#include "heap_stacks.h"

/* If not 0, a block is followed with a chance of its size in this. The table then only says which were chosen. */
SETTING u64 sample_bytes = 0;
SETTING u64 free_stacks = 0;

static u32 (*const random_number)(void) = (void *)7;
static long (*const copy_name)(void *to, u32 size) = (void *)16;

enum { BP = 4, IP = 16, FLAGS = 18, SP = 19 };
enum { EXISTS = -17 };

/* As in the analyzers' `heap/shape.rs`. */
enum { SIZE, COUNT_AND_SIZE, RESIZE, ALIGNED, STORED, STORE, RESIZE_ARRAY, IN_PLACE, COPY, LENGTH, END, LEAVE, DISCARD };
enum { KIND = 0x1f, FREES_ON_FAILURE = 0x20, HAS_LEFT = 0x40, THROWS = 0x80 };

/* The constant of a place, as `heap/place_word.rs` makes it. Its low byte is the shape. */
enum { OPERANDS = 8, IS_NARROW = 26, CONDITION = 27, IS_CONDITIONAL = 31, IS_FROM_BP = 32, DEPTH = 33, MARK = 56 };
enum { ON_STACK = 32, ZERO = 62, ALL_ONES = 63, MARKED = 0xa5 };

/* As in `heap/mod.rs`, which also knows the words of the structures. */
enum { ALLOCATED, FREED, RESIZING, RESIZED, UNRESIZED, PAIRED, DISCARDED, AWAITS_SAMPLE = 1 << 8 };
enum { UNSEEN = OWN_FIRST, TABLE_FULL = OWN_SECOND };
enum { IS_ON, TELLS_MISSES, SWITCHES };
enum { MAX_NESTING = 6 };
#define NO_SIZE (~0ULL)

struct change {
	u64 time_ns;
	u32 pid, tid;
	/* `at` is a site's key, or else an address. `lesson` is what the reader needs to teach the site. */
	u64 what, address, size, at, space, lesson;
};

struct block {
	u64 time_ns, pid, space, address, size, site;
};

/* The blocks of one site that were freed at one place. */
struct pairs {
	u64 pid, space, site, at, bytes, objects;
};

/* A `realloc` takes its old block out of the table, since another thread may be given the address before it returns. */
enum { READER_HAS_IT = 1, WAS_IN_TABLE = 2 };

struct call {
	u64 shape, function, numbers[3], sp, caller;
	/* What it was seen to store or measure, or what a call inside it gave. */
	u64 block, size;
	u64 claim;
	struct block old;
};

struct thread {
	u64 space, pid, depth;
	struct call calls[MAX_NESTING];
};

MAP(ARRAY, u32, u64, SWITCHES) switches SECTION(".maps");
MAP(HASH, u64, struct thread, 1) threads SECTION(".maps");
MAP(ARRAY, u32, struct thread, 1) blank SECTION(".maps");
MAP(HASH, u64, struct block, 1) blocks SECTION(".maps");
MAP(HASH, u64, struct pairs, 1) sums SECTION(".maps");

struct hit {
	struct change change;
	u64 place, ip, sp, bp;
	u64 is_located, awaits, keeps_sample;
};

INLINE u64 is_switched(u32 which)
{
	u64 *state = map_find(&switches, &which);

	return state && *state;
}

COLD int send(struct change *change)
{
	if (ring_write(&ring, change, sizeof *change, NO_WAKEUP)) {
		add_to_tally(LOST);
		return 0;
	}
	add_to_tally(SENT);
	return 1;
}

INLINE void tell(struct hit *hit, u64 what, u64 address, u64 size)
{
	hit->change.time_ns = hit->change.time_ns ?: monotonic_ns();
	hit->change.what = what, hit->change.address = address, hit->change.size = size;
	if (send(&hit->change) && what & AWAITS_SAMPLE)
		hit->keeps_sample = 1;
}

COLD void hand_over(struct block *block)
{
	struct change change = { block->time_ns, block->pid, 0, ALLOCATED, block->address, block->size, block->site, block->space };

	send(&change);
}

/* Says whether the hit is to be looked at. */
INLINE int begin(struct hit *hit, u64 *registers)
{
	if (!is_switched(IS_ON))
		return 0;
	hit->ip = registers[IP], hit->sp = registers[SP], hit->bp = registers[BP];
	struct trace_uprobe *place = current_place(hit->ip);

	hit->place = place ? constant_of(place, 0) : 0;
	if (hit->place >> MARK != MARKED) {
		add_to_tally(UNSEEN);
		return 0;
	}
	hit->change.tid = thread_number((void *)task_address());
	return 1;
}

/* Says whether the task is the target's. For named tasks the kernel has seen to that, by their address spaces. */
INLINE int identify(struct hit *hit)
{
	struct task_struct *task = (void *)task_address(), *leader = READ(task->group_leader);
	u64 first_pid = READ(task->tgid);

	hit->change.pid = pid_namespace ? local_number((u64)READ(leader->thread_pid)) : first_pid;
	hit->change.space = mix(mix(READ(leader->start_time), first_pid), READ(task->self_exec_id));
	return hit->change.pid && hit->change.pid != ignored_pid && (target != SOME_CGROUPS || in_cgroups(task));
}

COLD u64 operand(u64 *registers, u64 place, u64 position)
{
	u64 source = place >> (OPERANDS + 6 * position) & 63, value = source == ALL_ONES ? ~0ULL : 0;
	u64 bytes = place >> IS_NARROW & 1 ? 4 : 8;

	if (source < ON_STACK)
		value = saved_register(registers, source);
	else if (source < ZERO && bytes == 4)
		copy_user(&value, 4, registers[SP] + 4 * (source - ON_STACK));
	else if (source < ZERO)
		copy_user(&value, 8, registers[SP] + 8 * (source - ON_STACK));
	return bytes == 4 ? (u32)value : value;
}

/* Finds the hit's site, or else has its sample kept. */
COLD void locate(struct hit *hit)
{
	if (hit->is_located)
		return;
	hit->is_located = 1;
	if (walk && !(hit->place >> IS_NARROW & 1)) {
		u64 name[2];

		copy_name(name, sizeof name);
		u64 seed = mix(mix(hit->change.space, name[0]), name[1]) | 1;
		u64 key = walk == BY_RULES ? key_by_rules(seed, hit->change.space, hit->ip, hit->sp, hit->bp) :
					     key_by_frame_pointers(seed, hit->ip, hit->sp, hit->bp);

		if (key && map_find(&sites, &key)) {
			hit->change.at = key;
			return;
		}
		hit->change.lesson = walk == BY_RULES ? seed : key;
	}
	hit->awaits = AWAITS_SAMPLE;
}

/* Says whether the block was in the table. The reader may take it at any moment, and only one of us can remove it. */
INLINE int take(u64 space, u64 address, struct block *taken)
{
	u64 key = mix(space, address);
	struct block *block = map_find(&blocks, &key);

	if (!block)
		return 0;
	*taken = *block;
	return !map_remove(&blocks, &key);
}

COLD void keep(struct block *block)
{
	u64 key = mix(block->space, block->address), yes = 1;
	long refusal = map_put(&blocks, &key, block, ADD_ONLY);
	u32 which = TELLS_MISSES;
	struct block unfreed;

	if (!refusal)
		return;
	if (sample_bytes) {
		if ((int)refusal != EXISTS)
			map_put(&switches, &which, &yes, ADD_OR_REPLACE);
		return;
	}
	/* The reader has to see both, to know that frees go untraced. */
	if (take(block->space, block->address, &unfreed))
		hand_over(&unfreed);
	else
		add_to_tally(TABLE_FULL);
	hand_over(block);
}

/* Counts a block that the reader never had as allocated and freed. */
COLD void sum(struct hit *hit, struct block *block)
{
	u64 key = mix(block->site, hit->change.at);
	struct pairs *pairs = hit->awaits ? 0 : map_find(&sums, &key);

	if (!pairs && !hit->awaits) {
		struct pairs none = { block->pid, block->space, block->site, hit->change.at };

		map_put(&sums, &key, &none, ADD_ONLY);
		pairs = map_find(&sums, &key);
	}
	if (!pairs)
		return tell(hit, PAIRED | hit->awaits, block->site, block->size);
	__sync_fetch_and_add(&pairs->bytes, block->size);
	__sync_fetch_and_add(&pairs->objects, 1);
}

INLINE u64 claim(struct hit *hit, u64 address, struct block *taken)
{
	if (take(hit->change.space, address, taken))
		return sample_bytes ? WAS_IN_TABLE | READER_HAS_IT : WAS_IN_TABLE;
	return is_switched(TELLS_MISSES) ? READER_HAS_IT : 0;
}

INLINE struct call *call_at(struct thread *thread, u64 depth)
{
	/* The verifier has to see the bound tested, and before the address is made. */
	__asm__ volatile("" : "+r"(depth));
	if (!thread || depth >= MAX_NESTING)
		return 0;
	__asm__ volatile("" : "+r"(depth));
	return &thread->calls[depth];
}

/* It has a frame of its own, as the deepest chain of calls has little stack to spare. */
COLD void tell_unresized(u32 pid, u32 tid, u64 address)
{
	struct change change = { monotonic_ns(), pid, tid, UNRESIZED, address };

	send(&change);
}

/* The block that a call was to resize stays as it was. */
CHECKED_ONCE int give_back(u64 tid, u64 depth)
{
	struct thread *thread = map_find(&threads, &tid);
	struct call *call = call_at(thread, depth);

	if (!call)
		return 0;
	if (call->claim & WAS_IN_TABLE)
		keep(&call->old);
	if (call->claim & READER_HAS_IT)
		tell_unresized(thread->pid, tid, call->numbers[0]);
	call->claim = 0;
	return 0;
}

INLINE void free_old(struct hit *hit, struct call *call)
{
	locate(hit);
	if (call->claim & READER_HAS_IT)
		tell(hit, RESIZED | hit->awaits, call->numbers[0], 0);
	else
		sum(hit, &call->old);
	call->claim = 0;
}

INLINE int encloses(struct call *call)
{
	return !(call->shape & (THROWS | HAS_LEFT));
}

INLINE int is_enclosed(struct thread *thread, u64 depth)
{
	for (u64 outer = 0; outer < MAX_NESTING && outer < depth; outer++)
		if (encloses(&thread->calls[outer]))
			return 1;
	return 0;
}

/* Gives up a call that is over, though its return was not seen. */
CHECKED_ONCE int abandon(u64 tid, u64 depth, u64 is_replaced)
{
	struct call *call = call_at(map_find(&threads, &tid), depth);

	if (!call)
		return 0;
	if (!is_replaced && (call->shape & (THROWS | HAS_LEFT)) != THROWS)
		add_to_tally(UNSEEN);
	if (call->claim)
		give_back(tid, depth);
	return 0;
}

/* Ends the calls that a new one shows to be over, and gives its depth. */
CHECKED_ONCE u64 make_room(u64 tid, u64 function, u64 sp, u64 caller)
{
	struct thread *thread = map_find(&threads, &tid);

	if (!thread)
		return 0;
	u64 depth = thread->depth, kept = depth;

	for (u64 at = 0; at < MAX_NESTING && at < depth; at++) {
		struct call *old = &thread->calls[at];

		if (at < kept && (old->sp <= sp || old->function == function))
			kept = at;
		/* The function that a tail call leads to stands for the one that made it. */
		if (at >= kept)
			abandon(tid, at, old->sp == sp && old->caller == caller && old->function != function);
	}
	if (kept == MAX_NESTING && !encloses(&thread->calls[0])) {
		abandon(tid, 0, 0);
		for (int at = 1; at < MAX_NESTING; at++)
			copy_kernel(&thread->calls[at - 1], sizeof(struct call), &thread->calls[at]);
		kept--;
	}
	return kept;
}

CHECKED_ONCE int note(u64 tid, u64 shape, u64 first, u64 second, u64 sp)
{
	struct thread *thread = map_find(&threads, &tid);

	for (u64 at = 0; thread && at < MAX_NESTING && at < thread->depth; at++) {
		struct call *call = &thread->calls[at];
		u64 own = call->numbers[0], limit = call->numbers[1], kind = call->shape & KIND;

		if (shape == STORE && kind == STORED && own == first)
			call->block = second;
		else if (shape == LENGTH && kind == COPY)
			call->size = (first < limit ? first : limit) + 1 ?: NO_SIZE;
		else if (shape == END && kind == COPY)
			call->size = (first >= own ? first - own : limit) + 1 ?: NO_SIZE;
		else if (shape == LEAVE && call->sp == sp)
			call->shape |= HAS_LEFT;
	}
	return 0;
}

INLINE struct thread *enlist(struct hit *hit)
{
	u64 tid = hit->change.tid;
	struct thread *thread = map_find(&threads, &tid);

	if (!thread) {
		u32 zero = 0;
		struct thread *none = map_find(&blank, &zero);

		if (none)
			map_put(&threads, &tid, none, ADD_ONLY);
		thread = map_find(&threads, &tid);
	}
	if (thread && thread->space != hit->change.space)
		thread->space = hit->change.space, thread->pid = hit->change.pid, thread->depth = 0;
	return thread;
}

SECTION("kprobe") int on_call(u64 *registers)
{
	struct hit hit = {};

	if (!begin(&hit, registers) || !identify(&hit))
		return 0;
	u64 shape = hit.place & 0xff, kind = shape & KIND, tid = hit.change.tid, caller = 0;

	if (shape == DISCARD) {
		tell(&hit, DISCARDED, 0, 0);
		return 0;
	}
	struct thread *thread = enlist(&hit);
	u64 first = operand(registers, hit.place, 0), second = operand(registers, hit.place, 1);

	if (shape == STORE || shape == LENGTH || shape == END || shape == LEAVE) {
		note(tid, shape, first, second, hit.sp);
		return 0;
	}
	if (!thread) {
		add_to_tally(UNSEEN);
		return 0;
	}
	if (hit.place >> IS_NARROW & 1)
		copy_user(&caller, 4, hit.sp);
	else
		copy_user(&caller, 8, hit.sp);
	u64 depth = thread->depth ? make_room(tid, hit.ip, hit.sp, caller) : 0;
	struct call *call = call_at(thread, depth);

	if (!call)
		return 0;
	call->shape = shape, call->function = hit.ip, call->sp = hit.sp, call->caller = caller;
	call->numbers[0] = first, call->numbers[1] = second, call->numbers[2] = operand(registers, hit.place, 2);
	call->block = 0, call->size = NO_SIZE, call->claim = 0;
	thread->depth = depth + 1;
	if ((kind == RESIZE || kind == RESIZE_ARRAY || kind == IN_PLACE) && first && !is_enclosed(thread, depth)) {
		call->claim = claim(&hit, first, &call->old);
		if (call->claim & READER_HAS_IT)
			tell(&hit, RESIZING, first, 0);
	}
	return 0;
}

/* Whether a conditional jump with this code in its opcode is taken. An odd code is the opposite of the one before. */
INLINE u64 is_taken(u64 code, u64 flags)
{
	u64 carry = flags & 1, parity = flags >> 2 & 1, zero = flags >> 6 & 1, sign = flags >> 7 & 1, overflow = flags >> 11 & 1;
	u64 less = sign ^ overflow;
	u64 all = overflow | carry << 1 | zero << 2 | (carry | zero) << 3 | sign << 4 | parity << 5 | less << 6 | (less | zero) << 7;

	return (all >> (code >> 1) ^ code) & 1;
}

INLINE u64 product(u64 count, u64 size)
{
	u64 most = count ? NO_SIZE / count : NO_SIZE;

	/* The compiler would make this a wide multiplication, which eBPF lacks. */
	__asm__ volatile("" : "+r"(most));
	return size > most ? NO_SIZE - 1 : count * size;
}

INLINE u64 size_of(struct call *call)
{
	switch (call->shape & KIND) {
	case SIZE:
		return call->numbers[0];
	case COUNT_AND_SIZE:
		return product(call->numbers[0], call->numbers[1]);
	case RESIZE:
	case ALIGNED:
	case IN_PLACE:
		return call->numbers[1];
	case RESIZE_ARRAY:
		return product(call->numbers[1], call->numbers[2]);
	case STORED:
		return call->numbers[2];
	}
	return call->size;
}

/* Ends the innermost call with this stack pointer, and gives its depth. Other code shares the allocator's returns. */
CHECKED_ONCE u64 end_call(u64 tid, u64 sp, u64 result)
{
	struct thread *thread = map_find(&threads, &tid);
	u64 depth = MAX_NESTING;

	for (u64 at = 0; thread && at < MAX_NESTING && at < thread->depth; at++)
		if (thread->calls[at].sp == sp)
			depth = at;
	struct call *call = call_at(thread, depth);

	if (!call)
		return MAX_NESTING;
	for (u64 at = depth + 1; at < MAX_NESTING && at < thread->depth; at++)
		abandon(tid, at, 1);
	thread->depth = depth;
	u64 size = size_of(call), kind = call->shape & KIND, address = result, has_succeeded = result != 0;

	if (kind == STORED)
		has_succeeded = (u32)result == 0, address = call->block;
	else if (kind == IN_PLACE)
		has_succeeded = result >= size, address = call->numbers[0];
	struct call *outer = call_at(thread, depth - 1);

	if (outer && has_succeeded && address)
		outer->block = address, outer->size = size;
	if (is_enclosed(thread, depth))
		return MAX_NESTING;
	/* A `realloc` that fails keeps the old block, but one to no bytes frees it. */
	if (call->claim && !has_succeeded && size && !(call->shape & FREES_ON_FAILURE))
		give_back(tid, depth);
	/* What does not enclose its inner calls has been counted by them. */
	u64 inner_size = call->size == NO_SIZE ? 1 : call->size ?: 1;
	u64 is_counted = !encloses(call) && call->block && address - call->block < inner_size && kind != STORED;

	if (has_succeeded && !is_counted && size && (!address || size == NO_SIZE))
		add_to_tally(UNSEEN);
	/* From here on these are the block that it gave, if any. */
	call->block = has_succeeded && !is_counted && size != NO_SIZE ? address : 0;
	call->size = size;
	return depth;
}

SECTION("kprobe") int on_return(u64 *registers)
{
	struct hit hit = {};

	if (!begin(&hit, registers))
		return 0;
	if (hit.place >> IS_CONDITIONAL & 1 && !is_taken(hit.place >> CONDITION & 15, registers[FLAGS]))
		return 0;
	u64 tid = hit.change.tid, sp = (hit.place >> IS_FROM_BP & 1 ? hit.bp : hit.sp) + (hit.place >> DEPTH & 0xfffff);
	u64 depth = end_call(tid, sp, operand(registers, hit.place, 0));
	struct thread *thread = depth < MAX_NESTING ? map_find(&threads, &tid) : 0;
	struct call *call = call_at(thread, depth);

	if (!call)
		return 0;
	hit.change.pid = thread->pid, hit.change.space = thread->space, hit.change.at = call->caller;
	/* A walk by frame pointers takes the caller from the top of the stack. */
	if (walk == BY_FRAME_POINTERS)
		hit.sp = sp;
	if (call->claim)
		free_old(&hit, call);
	u64 size = call->size;

	if (!call->block || (sample_bytes && random_number() * sample_bytes >> 32 >= (size ?: 1)))
		return hit.keeps_sample != 0;
	locate(&hit);
	struct block *block = &call->old;

	block->time_ns = monotonic_ns(), block->pid = thread->pid, block->space = thread->space;
	block->address = call->block, block->size = size, block->site = hit.change.at;
	if (sample_bytes || !hit.awaits)
		keep(block);
	else if (take(thread->space, call->block, block))
		hand_over(block);
	if (hit.awaits)
		tell(&hit, ALLOCATED | AWAITS_SAMPLE, call->block, size);
	return hit.keeps_sample != 0;
}

/* The depth of the thread's call that is resizing this block, as some do by freeing it. */
CHECKED_ONCE u64 find_resizer(u64 tid, u64 space, u64 address)
{
	struct thread *thread = map_find(&threads, &tid);

	for (u64 at = 0; thread && thread->space == space && at < MAX_NESTING && at < thread->depth; at++)
		if (thread->calls[at].claim && thread->calls[at].numbers[0] == address)
			return at;
	return MAX_NESTING;
}

SECTION("kprobe") int on_free(u64 *registers)
{
	struct hit hit = {};
	struct block block = {};

	if (!begin(&hit, registers))
		return 0;
	u64 address = operand(registers, hit.place, 0), tid = hit.change.tid;

	if (!address || !identify(&hit))
		return 0;
	hit.change.at = hit.ip, hit.is_located = !free_stacks;
	u64 claimed = claim(&hit, address, &block);
	u64 depth = claimed & WAS_IN_TABLE ? MAX_NESTING : find_resizer(tid, hit.change.space, address);
	struct call *resizer = depth < MAX_NESTING ? call_at(map_find(&threads, &tid), depth) : 0;

	if (resizer) {
		free_old(&hit, resizer);
	} else if (claimed) {
		locate(&hit);
		if (claimed & READER_HAS_IT)
			tell(&hit, FREED | hit.awaits, address, 0);
		else
			sum(&hit, &block);
	}
	return hit.keeps_sample != 0;
}
