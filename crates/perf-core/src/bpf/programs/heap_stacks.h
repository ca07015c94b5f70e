/* Tells one stack from another without copying it. `heap/lessons.rs` makes the same keys, and the rules.
 *
 * The reader unwinds a sample's copy of the stack, and teaches the rule of each frame and the key of the whole. A walk
 * by wrong or missing rules comes to a key that was not taught, so it costs a sample and never gives a wrong stack. */
#pragma once
#include "tasks.h"
#include "uprobe.h"

enum { NO_WALK, BY_FRAME_POINTERS, BY_RULES };
SETTING u64 walk = NO_WALK;
/* As much as a sample copies. */
SETTING u64 stack_bytes = 0;

/* No address in a program has this bit. */
#define IS_SITE (1ULL << 63)
enum { MAX_FRAMES = 160, BUCKETS = 1 << 16, WAYS = 8 };
/* A rule has half of its address's hash, and below that these bits and two counts of words. */
enum { IS_OUTERMOST = 1 << 30, FROM_FRAME_POINTER = 1 << 29, SLOT_SHIFT = 18, SLOT_MASK = 0x7ff, FRAME_MASK = 0x3ffff };

struct bucket {
	u64 rules[WAYS];
};

/* An array is read with no call, which matters for what is read once a frame. */
MAP(ARRAY, u32, struct bucket, 1) rules SECTION(".maps");
MAP(HASH, u64, u64, 1) sites SECTION(".maps");

/* A fault gives 0. */
INLINE u64 user_word(u64 address)
{
	u64 word;

	copy_user(&word, sizeof word, address);
	return word;
}

CHECKED_ONCE u64 rule_for(u64 hash)
{
	u32 index = hash % BUCKETS;
	struct bucket *bucket = map_find(&rules, &index);

	for (int way = 0; bucket && way < WAYS; way++)
		if (bucket->rules[way] >> 32 == hash >> 32)
			return (u32)bucket->rules[way];
	return 0;
}

/* It ends where unwinding a copy would, and gives 0 if a rule is missing. */
CHECKED_ONCE u64 key_by_rules(u64 seed, u64 space, u64 address, u64 top, u64 frame_pointer)
{
	/* Few frames need the frame pointer, so it is read only then. */
	u64 key = mix(seed, address), start = top, saved_at = 0;

	for (int depth = 0; depth < MAX_FRAMES; depth++) {
		u64 rule = rule_for(mix(space, address));

		if (!rule)
			return 0;
		if (rule & IS_OUTERMOST)
			return key | IS_SITE;
		if (rule & FROM_FRAME_POINTER && saved_at)
			frame_pointer = user_word(saved_at);
		u64 frame = (rule & FROM_FRAME_POINTER ? frame_pointer : top) + 8 * (rule & FRAME_MASK);
		u64 slot = frame - 8 * (rule >> SLOT_SHIFT & SLOT_MASK);

		if (frame <= top || frame - start > stack_bytes)
			return key | IS_SITE;
		/* An epilogue has popped what lies below the stack pointer. */
		if (slot != frame && slot >= start)
			saved_at = slot;
		address = user_word(frame - 8);
		if (!address)
			return key | IS_SITE;
		top = frame, key = mix(key, address);
	}
	return 0;
}

/* It reads all that the kernel's own walk does. */
CHECKED_ONCE u64 key_by_frame_pointers(u64 seed, u64 address, u64 top, u64 frame_pointer)
{
	enum { FIRST_PAGE = 4096 };
	u64 key = mix(mix(seed, address), user_word(top)), record[2];

	for (int depth = 0; depth < MAX_FRAMES; depth++) {
		if (frame_pointer < FIRST_PAGE || copy_user(record, sizeof record, frame_pointer))
			return key | IS_SITE;
		frame_pointer = record[0], key = mix(key, record[1]);
	}
	return 0;
}
