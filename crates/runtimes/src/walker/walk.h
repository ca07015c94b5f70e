/* What a runtime's walker is given, and how it reports.
 *
 * A walker is a few CHECKED_ONCE functions that take a slot and call `work_in`. One of them takes one frame, and
 * the caller's loop bounds it. All that they read is hostile. */
#pragma once
#include "../../../perf-core/src/bpf/programs/kernel.h"

/* `walker/mod.rs` has the same numbers. */
enum { MAX_SETTINGS = 63, MAX_WORDS = 2048, MAX_DESCRIPTION = 8192, SLOTS = 3 };
enum { CAPTURE = 1, DESCRIPTION = 2 };
enum { IS_CUT = 1, IS_INHERITED = 2, FOLLOWS_SAMPLE = 4 };

static long (*const copy_current)(void *to, u32 size, u64 from) = (void *)112;

/* `blocked.c` builds each walker a second time, for another thread than the current one. So a walker learns of its
 * thread only through `struct work`, and reads its memory only with `copy_user`. */
#ifdef MIRRORED
u64 mirrored(u64 address, u64 size);
#define copy_user(to, size, from) ({ u64 copy_of = mirrored(from, size); copy_current(to, size, copy_of); })
#define HAS_SEEN_ALL(work) (!(work)->pages_wanted)
#else
#define copy_user copy_current
#define HAS_SEEN_ALL(work) 1
#endif

struct process {
	u32 walker, tag;
	u64 settings[MAX_SETTINGS];
};

/* The room for one walk. The verifier allows a program only 512 bytes of stack. */
struct work {
	u64 owner, pages_wanted;
	struct process process;
	/* The thread's user registers: all of `struct pt_regs`, and the pointer to its own data. */
	u64 registers[34], thread_pointer;
	/* It differs between address spaces. */
	u64 salt;
	/* The walker's own variables. It finds them dirty. */
	u64 variables[128];
	struct {
		u32 kind, flags, tid, tag;
		u64 time_ns, program_counter, stack_pointer, count;
		u64 words[MAX_WORDS];
	} capture;
	struct {
		u64 kind, key;
		u8 bytes[MAX_DESCRIPTION];
	} description;
};

/* The first and last time that the ring had no room. */
struct gap {
	u64 first_ns, last_ns;
};

MAP(PER_CPU_ARRAY, u32, struct work, SLOTS) works SECTION(".maps");
MAP(ARRAY, u32, struct gap, 1) gaps SECTION(".maps");
/* The reader counts it up when it has forgotten the descriptions. */
MAP(ARRAY, u32, u64, 1) epoch SECTION(".maps");
MAP(LRU_HASH, u64, u64, 1 << 15) described SECTION(".maps");
struct {
	int (*type)[RING_BUFFER];
	int (*max_entries)[1 << 22];
} ring SECTION(".maps");

SETTING u64 is_arm64 = 0;
/* Whether only the innermost function is wanted. A walker may then stop once it has that. */
SETTING u64 wants_leaf = 0;

INLINE struct work *work_in(u32 slot)
{
	return map_find(&works, &slot);
}

/* A fault gives 0. So does a page that is not in memory. */
#define USER(type, address)                                 \
	({                                                  \
		type fetched;                               \
		copy_user(&fetched, sizeof fetched, address); \
		fetched;                                    \
	})

INLINE u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
	return hash ^ hash >> 29;
}

/* Appends two words to the capture. It gives 0 when there is no room. */
INLINE int put_pair(struct work *work, u64 first, u64 second)
{
	u64 count = work->capture.count;

	if (count >= MAX_WORDS)
		return 0;
	u64 *words = &work->capture.words[MASKED(count, MAX_WORDS - 2)];

	words[0] = first, words[1] = second;
	work->capture.count = count + 2;
	return 1;
}

INLINE u64 current_epoch(void)
{
	u32 zero = 0;
	u64 *number = map_find(&epoch, &zero);

	return number ? *number : 0;
}

/* What may be freed before the reader could look at it, such as a name, is sent once under a key. The key must
 * differ wherever the content does. */
INLINE int is_described(u64 key)
{
	u64 *when = map_find(&described, &key);

	return when && *when == current_epoch();
}

/* Sends the first `size` of `description.bytes`. */
INLINE void describe(struct work *work, u64 key, u64 size)
{
	u64 when = current_epoch();

	if (!HAS_SEEN_ALL(work))
		return;
	work->description.kind = DESCRIPTION, work->description.key = key;
	__asm__ volatile("" : "+r"(size));
	if (size <= MAX_DESCRIPTION && !ring_write(&ring, &work->description, 16 + size, NO_WAKEUP))
		map_put(&described, &key, &when, ADD_OR_REPLACE);
}
