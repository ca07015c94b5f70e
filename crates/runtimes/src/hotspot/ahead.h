/* What the machine code after a program counter shows of the frame, and of the method that the code came from. */
#pragma once
#include "state.h"

/* One more than the place of the first `add` to rsp or `sub` from it in the 32 bytes at `address`, or 0. */
CHECKED_ONCE u64 hotspot_find_adjustment(u32 slot, u64 address)
{
	enum { EITHER_SIZE = 0xfffdff, ADD = 0xc48148, SUB = 0xec8148 };
	HOTSPOT_WORK(slot);

	copy_user(own->bytes, 36, address);
	for (int at = 0; at < 32; at++) {
		u32 instruction = *(u32 *)(own->bytes + at) & EITHER_SIZE;

		if (instruction == ADD || instruction == SUB)
			return at + 1;
	}
	return 0;
}

/* Looks at the next instruction after `pc` that moves the stack pointer. If it starts the method's return, the upper
 * half says how far ahead that is. If it gives back what a collector's barrier has borrowed, the lower half has that. */
CHECKED_ONCE u64 hotspot_look_ahead(u32 slot, u64 pc)
{
	enum { MAX_DISTANCE = 512, ADD = 0xc4, SHORT = 0x83, POP_RBP = 0x5d };

	for (u64 distance = 0; distance < MAX_DISTANCE; distance += 32) {
		u64 found = hotspot_find_adjustment(slot, pc + distance);

		if (!found)
			continue;
		u64 code = USER(u64, pc + distance + found - 1);
		int is_short = (u8)(code >> 8) == SHORT;

		if ((u8)(code >> 16) != ADD)
			return 0;
		if ((u8)(is_short ? code >> 32 : code >> 56) == POP_RBP)
			return (distance + found) << 32;
		return is_short ? (u8)(code >> 24) : (u32)(code >> 24);
	}
	return 0;
}

/* Whether the 32 bytes at `address` have, before `end`, the jump that closes a counted loop around `pc`. */
CHECKED_ONCE int hotspot_closes_loop(u32 slot, u64 pc, u64 address, u64 end)
{
	enum { LESS = 0x7c, GREATER = 0x7f, FAR_LESS = 0x8c0f, FAR_GREATER = 0x8f0f, MAX_LOOP_SIZE = 1 << 16 };
	HOTSPOT_WORK(slot);

	copy_user(own->bytes, 40, address);
	for (int at = 0; at < 32 && address + at < end; at++) {
		u8 *code = own->bytes + at;
		unsigned short far = *(unsigned short *)code;

		if ((*code == LESS || *code == GREATER) && address + at + 2 + (signed char)code[1] <= pc)
			return 1;
		if ((far == FAR_LESS || far == FAR_GREATER) && pc - (address + at + 6 + *(int *)(code + 2)) < MAX_LOOP_SIZE)
			return 1;
	}
	return 0;
}

/* Whether `pc` is in a loop that ends before the call that returns to `site`. The serial and parallel collectors need no
 * safepoint in a counted loop, so there is no record of where it was inlined from. */
CHECKED_ONCE int hotspot_loops_before_call(u32 slot, u64 pc, u64 site)
{
	enum { MAX_DISTANCE = 2048, CALL = 0xe8 };

	if (USER(u8, site - 5) != CALL)
		return 0;
	for (u64 distance = 0; distance < MAX_DISTANCE && pc + distance < site; distance += 32)
		if (hotspot_closes_loop(slot, pc, pc + distance, site))
			return 1;
	return 0;
}
