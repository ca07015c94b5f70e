/* Finds the caller of code whose frame HotSpot does not describe: its stubs, and the C functions that Java code calls
 * without leaving an anchor. */
#pragma once
#include "state.h"

/* The slots of an interpreted frame, and one of the stub through which C calls Java, from the frame pointer. */
enum { HOTSPOT_CALLER_SP = -8, HOTSPOT_METHOD_AT = -24, HOTSPOT_CACHE_AT = -48, HOTSPOT_WRAPPER_AT = -48 };
enum { HOTSPOT_R15 = 0, HOTSPOT_R13 = 2, HOTSPOT_RBP = 4, HOTSPOT_RBX = 5, HOTSPOT_RAX = 10 };

INLINE int hotspot_go_to(struct hotspot_variables *own, u64 pc, u64 sp, u64 fp, u64 state)
{
	own->pc = pc, own->sp = sp, own->fp = fp, own->state = state;
	return 1;
}

/* The record of a call from C begins with its thread. */
INLINE int hotspot_is_entry(struct hotspot_variables *own, u64 fp)
{
	u64 wrapper = USER(u64, fp + HOTSPOT_WRAPPER_AT);

	return wrapper > fp && wrapper < own->stack_base && USER(u64, wrapper) == own->thread;
}

/* Goes to a frame if it looks like one that has called something. */
CHECKED_ONCE int hotspot_try(u32 slot, u64 pc, u64 sp, u64 fp)
{
	HOTSPOT_WORK(slot);

	if (!HOTSPOT_IN(code, pc) || sp < own->sp || sp >= own->stack_base)
		return 0;
	if (pc == layout->call_return) {
		if (!hotspot_is_entry(own, fp))
			return 0;
	} else if (HOTSPOT_IN(interpreter, pc)) {
		u64 body = USER(u64, USER(u64, fp + HOTSPOT_METHOD_AT) + layout->method_body);
		u64 cache = USER(u64, USER(u64, body + layout->body_pool) + layout->pool_cache);

		if (fp < sp || !cache || cache != USER(u64, fp + HOTSPOT_CACHE_AT))
			return 0;
	} else if (sp % 16 || !hotspot_find_blob(slot, pc) || !HOTSPOT_IS_NMETHOD() ||
		   !HOTSPOT_IN(code, USER(u64, sp + 8 * (u64)HOTSPOT_BLOB(u32, blob_frame_size) - 8))) {
		return 0;
	}
	return hotspot_go_to(own, pc, sp, fp, HOTSPOT_IN_LEAF);
}

/* Whether `pc` follows a call to the `size` bytes at `start`. No Java method is called through a register. */
CHECKED_ONCE int hotspot_follows_call(u32 slot, u64 pc, u64 start, u64 size)
{
	enum { CALL = 0xe8, CALL_REGISTER = 0xd0ff };
	HOTSPOT_WORK(slot);

	if (!HOTSPOT_IN(code, pc) || pc == layout->call_return)
		return 0;
	u64 before = USER(u64, pc - 8);

	return (before >> 48 & 0xf8ff) == CALL_REGISTER ||
	       (u8)(before >> 24) == CALL && pc + ((s64)before >> 32) - start < size;
}

/* Goes by frame pointers to the generated code that called the given range. In compiled code the register may still
 * point to any older frame, which is why the call is checked. */
CHECKED_ONCE int hotspot_follow_chain(u32 slot, u64 start, u64 size)
{
	enum { MAX_FRAMES = 24 };
	HOTSPOT_WORK(slot);
	u64 record[2] = { own->fp };

	for (int depth = 0; depth < MAX_FRAMES; depth++) {
		u64 fp = record[0];

		if (fp < own->sp || fp >= own->stack_base || copy_user(record, sizeof record, fp))
			return 0;
		/* The stub that guards an nmethod's entry pushes this before it makes its frame. */
		if (record[1] == ~0ULL)
			fp += 8, record[1] = USER(u64, fp + 8);
		if (HOTSPOT_IN(code, record[1]))
			return hotspot_follows_call(slot, record[1], start, size) &&
			       hotspot_go_to(own, record[1], fp + 16, record[0], HOTSPOT_IN_LEAF);
		if (hotspot_is_entry(own, fp))
			return 0;
	}
	return 0;
}

/* Goes to the nearest such caller on the stack. Beyond the first two words it may be left over from an earlier call. */
CHECKED_ONCE int hotspot_search(u32 slot, u64 start, u64 size)
{
	enum { MAX_WORDS_SEARCHED = 64 };
	HOTSPOT_WORK(slot);

	for (u64 at = 0; at < 8 * MAX_WORDS_SEARCHED; at += 8) {
		u64 pc = USER(u64, own->sp + at);

		if (hotspot_follows_call(slot, pc, start, size)) {
			u64 sp = own->sp + at + 8;
			/* Where a library has put the register to another use, the callee has saved it first of all. */
			u64 fp = at && (own->fp < sp || own->fp >= own->stack_base) ? USER(u64, sp - 16) : own->fp;

			own->is_guess |= at > 8;
			return hotspot_go_to(own, pc, sp, fp, HOTSPOT_IN_LEAF);
		}
	}
	return 0;
}

/* Leaves a stub that is running and has made no frame, such as those that dispatch or adapt a call. */
INLINE int hotspot_leave_bare_stub(u32 slot)
{
	enum { MAX_ARGUMENTS_SIZE = 4096 };
	HOTSPOT_WORK(slot);
	u64 sp = own->sp, fp = own->fp, top = USER(u64, sp), caller_sp = work->registers[HOTSPOT_R13];

	if (hotspot_try(slot, top, sp + 8, fp) || top == fp && hotspot_try(slot, USER(u64, sp + 8), sp + 16, fp))
		return 1;
	/* An adapter keeps the caller's stack pointer in r13, and its return address in rax while it moves the stack. */
	return caller_sp - sp < MAX_ARGUMENTS_SIZE &&
	       (hotspot_try(slot, top, caller_sp, fp) || hotspot_try(slot, work->registers[HOTSPOT_RAX], caller_sp, fp));
}
