/* Follows HotSpot's frames on x86-64. Each gives a pair of words, which `capture.rs` reads.
 *
 * Compiled code keeps no frame pointers: its frames have the size that their blob in the code cache states, and end
 * with the caller's rbp and the return address. Interpreted frames are chained by rbp. */
#pragma once
#include "ahead.h"
#include "describe.h"
#include "leaf.h"

/* The top byte of a pair's second word. */
enum { HOTSPOT_START = 1, HOTSPOT_METHOD, HOTSPOT_SITE, HOTSPOT_STUB, HOTSPOT_ENTRY, HOTSPOT_NATIVE };
enum { HOTSPOT_MAX_FRAMES = MAX_WORDS / 2, HOTSPOT_LEAF_FRAMES = 2, HOTSPOT_SCOPE_BUDGET = 2048 };

INLINE int hotspot_put(struct work *work, u64 kind, u64 first, u64 second)
{
	return put_pair(work, first, kind << 56 | second);
}

/* Goes to the frame that an anchor names. It gives 0 if the anchor is empty. */
CHECKED_ONCE int hotspot_follow_anchor(u32 slot, u64 anchor)
{
	HOTSPOT_WORK(slot);
	u64 sp = USER(u64, anchor + layout->anchor_sp);

	if (sp < own->sp || sp >= own->stack_base)
		return 0;
	u64 pc = USER(u64, anchor + layout->anchor_pc) ?: USER(u64, sp - 8);

	return hotspot_go_to(own, pc, sp, USER(u64, anchor + layout->anchor_fp), HOTSPOT_ANCHORED);
}

/* Goes to the caller of a frame that ends at `end`. */
INLINE int hotspot_return(struct hotspot_variables *own, u64 end, u64 state)
{
	u64 record[2];

	return !copy_user(record, sizeof record, end - 16) && hotspot_go_to(own, record[1], end, record[0], state);
}

/* Crosses the C code that called Java, to the Java code that called that, if there is any. */
CHECKED_ONCE int hotspot_entry(u32 slot, u64 anchor)
{
	enum { MAX_FRAMES = 48 };
	HOTSPOT_WORK(slot);
	u64 record[2] = { own->fp }, floor = own->sp, end = own->stack_base;

	if (hotspot_follow_anchor(slot, anchor))
		end = own->sp;
	else if (USER(u64, anchor + layout->anchor_sp))
		return 0;
	if (!hotspot_put(work, HOTSPOT_ENTRY, record[0], end == own->stack_base ? 0 : end))
		return 0;
	if (end == own->stack_base)
		own->state = HOTSPOT_DONE;
	for (int depth = 0; depth < MAX_FRAMES && record[0] >= floor && record[0] < end; depth++) {
		floor = record[0] + 16;
		if (copy_user(record, sizeof record, record[0]) || record[1] >> 56 || HOTSPOT_IN(code, record[1]))
			break;
		hotspot_put(work, HOTSPOT_NATIVE, record[1], 0);
	}
	return own->state != HOTSPOT_DONE;
}

/* Leaves a running interpreted method whose frame is not yet made, or no longer there. Otherwise it gives 0. */
CHECKED_ONCE int hotspot_leave_unframed(u32 slot)
{
	enum { FIXED_SIZE = 72, MAX_LOCALS_SIZE = 1 << 20, LEAVE_POP_R13 = 0x5d41c9 };
	HOTSPOT_WORK(slot);
	u64 pc = own->pc, sp = own->sp, fp = own->fp, top = USER(u64, sp);
	u64 r13 = work->registers[HOTSPOT_R13], rbx = work->registers[HOTSPOT_RBX];

	if (!HOTSPOT_IN(entries, pc)) {
		/* A return puts the caller's stack pointer in rbx, and then pops its address into r13. */
		if (pc < layout->entries[0] || rbx - sp >= MAX_LOCALS_SIZE)
			return 0;
		return hotspot_try(slot, (USER(u32, pc - 1) & 0xffffff) == LEAVE_POP_R13 ? top : r13, rbx, fp);
	}
	/* A method is entered with itself in rbx, and the caller's stack pointer in r13. */
	if (fp - sp < FIXED_SIZE)
		hotspot_go_to(own, USER(u64, fp + 8), fp == sp ? r13 : USER(u64, fp + HOTSPOT_CALLER_SP), USER(u64, fp), 0);
	else if (r13 - sp >= MAX_LOCALS_SIZE)
		return 0;
	else if (HOTSPOT_IN(code, top))
		hotspot_go_to(own, top, r13, fp, 0);
	else
		hotspot_go_to(own, top == fp ? USER(u64, sp + 8) : work->registers[HOTSPOT_RAX], r13, fp, 0);
	u64 key = hotspot_method(slot, rbx);

	own->state = HOTSPOT_CALLING;
	return !key || hotspot_put(work, HOTSPOT_METHOD, key, 0);
}

CHECKED_ONCE int hotspot_interpreted(u32 slot)
{
	HOTSPOT_WORK(slot);
	struct {
		u64 position, locals, cache, profile, mirror, method, last_sp, caller_sp, caller_fp, caller_pc;
	} *frame = (void *)own->block;
	u64 key = 0, position = HOTSPOT_NOWHERE;

	if (own->fp < own->sp || copy_user(frame, sizeof *frame, own->fp - 64))
		return 0;
	if (own->unfilled) {
		own->unfilled--;
	} else {
		key = hotspot_method(slot, frame->method);
		if (!key || own->cache != frame->cache)
			return 0;
		if (frame->position - own->bytecode < own->bytecode_size)
			position = frame->position - own->bytecode;
		if (own->state == HOTSPOT_RUNNING && work->registers[HOTSPOT_R13] - own->bytecode < own->bytecode_size)
			position = work->registers[HOTSPOT_R13] - own->bytecode;
	}
	return hotspot_put(work, HOTSPOT_METHOD, key, position) &&
	       hotspot_go_to(own, frame->caller_pc, frame->caller_sp, frame->caller_fp, HOTSPOT_CALLING);
}

/* Leaves a running nmethod that is making or removing its frame. Otherwise it gives 0.
 *
 * A whole frame leaves the stack aligned to 16 bytes, and a bare return address does not. */
CHECKED_ONCE int hotspot_leave_unfinished(u32 slot, u64 offset)
{
	enum { POP_RBP = 0x5d, SUB_RSP = 0xec8148, SET_RBP = 0xec8b48, SAVE_RBP = 0x242c8948 };
	HOTSPOT_WORK(slot);
	u64 sp = own->sp, top = USER(u64, sp), end = sp + 8 * (u64)HOTSPOT_BLOB(u32, blob_frame_size);
	u32 next = USER(u32, own->pc);

	if (sp % 16)
		return HOTSPOT_IN(code, top) && hotspot_go_to(own, top, sp + 8, own->fp, HOTSPOT_CALLING);
	if ((u8)next == POP_RBP)
		return hotspot_return(own, sp + 16, HOTSPOT_CALLING);
	if ((s64)offset >= HOTSPOT_BLOB(short, blob_frame_complete))
		return 0;
	if ((next & 0xfffdff) == SUB_RSP || (next & 0xffffff) == SET_RBP)
		return hotspot_return(own, sp + 16, HOTSPOT_CALLING);
	if ((next & 0xff3fffff) == SAVE_RBP)
		return hotspot_go_to(own, USER(u64, end - 8), end, own->fp, HOTSPOT_CALLING);
	return hotspot_return(own, end, HOTSPOT_CALLING);
}

/* Takes the frame of an nmethod that was stopped at no call of a method, and says which site stands for that place.
 *
 * The compilers record only calls and safepoints, and the next one is the best that is known. It has no bearing if the
 * method returns or a loop ends first, nor on a barrier's code, which lies out of line. */
CHECKED_ONCE u64 hotspot_leave_between_sites(u32 slot, u64 offset)
{
	HOTSPOT_WORK(slot);
	u64 pc = own->pc;

	if (own->state == HOTSPOT_RUNNING && hotspot_leave_unfinished(slot, offset))
		return HOTSPOT_NOWHERE;
	u64 ahead = hotspot_look_ahead(slot, pc), borrowed = (u32)ahead;
	u64 site = hotspot_find_place(slot, offset) >> 32;
	/* One word may have been pushed for a moment. */
	u64 sp = (own->sp + borrowed + 8) & ~15ULL;

	if (!hotspot_return(own, sp + 8 * (u64)HOTSPOT_BLOB(u32, blob_frame_size), HOTSPOT_CALLING))
		own->pc = 0;
	if (site == offset)
		return site;
	if (borrowed || ahead && site - offset >= ahead >> 32 || hotspot_loops_before_call(slot, pc, pc + site - offset))
		return HOTSPOT_NOWHERE;
	return site;
}

/* The verifier allows calls only eight deep. */
INLINE int hotspot_compiled(u32 slot)
{
	HOTSPOT_WORK(slot);
	u64 pc = own->pc, state = own->state;
	u32 place = pc - own->blob;

	/* A frame that is to be deoptimized returns to a handler, and keeps the address that it had. */
	if (state != HOTSPOT_RUNNING && (place == HOTSPOT_OFFSET(nmethod_deopt) || place == HOTSPOT_OFFSET(nmethod_handle_deopt)))
		pc = USER(u64, own->sp + HOTSPOT_BLOB(u32, nmethod_original_pc));
	u64 offset = (u32)(pc - own->blob - HOTSPOT_OFFSET(blob_code));

	own->unfilled = 0;
	if (state <= HOTSPOT_IN_LEAF)
		offset = hotspot_leave_between_sites(slot, offset);
	else if (!hotspot_return(own, own->sp + 8 * (u64)HOTSPOT_BLOB(u32, blob_frame_size), HOTSPOT_CALLING))
		return 0;
	u64 key = hotspot_site(slot, offset);

	/* Each call of a method is on record, so any other address is no caller's. */
	if (!key && state != HOTSPOT_CALLING)
		key = hotspot_site(slot, HOTSPOT_NOWHERE);
	return key && hotspot_put(work, HOTSPOT_SITE, key, 0);
}

CHECKED_ONCE int hotspot_stub(u32 slot)
{
	enum { CALL_STUB_REACH = 256 };
	HOTSPOT_WORK(slot);
	u64 start = own->blob, size = HOTSPOT_BLOB(u32, blob_size), sp = own->sp, anchor = own->thread + layout->thread_anchor;
	s64 frame_size = 8 * (s64)HOTSPOT_BLOB(int, blob_frame_size);

	if (own->state != HOTSPOT_CALLING && !hotspot_put(work, HOTSPOT_STUB, HOTSPOT_BLOB(u64, blob_name), own->pc))
		return 0;
	if (layout->upcall_data && HOTSPOT_BLOB(u8, blob_kind) == layout->upcall_kind) {
		/* It moves the thread's anchor into its own frame for the time of the call. */
		if (own->state == HOTSPOT_CALLING || !USER(u64, anchor + layout->anchor_sp))
			anchor = sp + HOTSPOT_BLOB(u32, upcall_data) + layout->upcall_anchor;
		return hotspot_entry(slot, anchor);
	}
	/* The only other stub that a method returns to stands for frames of a virtual thread that are on the heap. */
	if (own->state == HOTSPOT_CALLING)
		return 0;
	if (own->state == HOTSPOT_ANCHORED)
		return hotspot_return(own, frame_size > 0 ? sp + frame_size : own->fp + 16, HOTSPOT_ANCHORED);
	if (own->state == HOTSPOT_RUNNING) {
		if (USER(u32, own->thread + layout->thread_state) != layout->state_in_java)
			return hotspot_follow_anchor(slot, anchor);
		if (own->pc - layout->call_return + CALL_STUB_REACH < 2 * CALL_STUB_REACH && hotspot_is_entry(own, own->fp))
			return hotspot_go_to(own, layout->call_return, sp, own->fp, HOTSPOT_CALLING);
		if (hotspot_leave_bare_stub(slot))
			return 1;
	}
	if (frame_size > 0 && own->fp - sp < frame_size)
		return hotspot_return(own, own->fp + 16, HOTSPOT_IN_LEAF);
	if (frame_size > 0 && hotspot_try(slot, USER(u64, sp + frame_size - 8), sp + frame_size, USER(u64, sp + frame_size - 16)))
		return 1;
	if (hotspot_follow_chain(slot, start, size))
		return 1;
	/* The stubs that pass an exception on make no frame, and at most align the stack for their call. */
	if (own->state == HOTSPOT_IN_LEAF &&
	    (hotspot_try(slot, USER(u64, sp), sp + 8, own->fp) || hotspot_try(slot, USER(u64, sp + 8), sp + 16, own->fp)))
		return 1;
	return hotspot_search(slot, start, size);
}

/* Takes one frame. It gives 0 at the end. */
CHECKED_ONCE int hotspot_step(u32 slot)
{
	HOTSPOT_WORK(slot);
	u64 pc = own->pc;

	if (!HOTSPOT_IN(code, pc) || own->sp >= own->stack_base)
		return 0;
	if (pc == layout->call_return)
		return hotspot_is_entry(own, own->fp) &&
		       hotspot_entry(slot, USER(u64, own->fp + HOTSPOT_WRAPPER_AT) + layout->wrapper_anchor);
	if (HOTSPOT_IN(interpreter, pc))
		return own->state == HOTSPOT_RUNNING && hotspot_leave_unframed(slot) || hotspot_interpreted(slot);
	if (!hotspot_find_blob(slot, pc))
		return 0;
	return HOTSPOT_IS_NMETHOD() ? hotspot_compiled(slot) : hotspot_stub(slot);
}

/* Takes `thread` for the JVM's record of this thread if it has its stack. */
CHECKED_ONCE int hotspot_claim_thread(u32 slot, u64 thread)
{
	enum { PAGE = 4096 };
	HOTSPOT_WORK(slot);

	if (thread < PAGE)
		return 0;
	u64 base = USER(u64, thread + layout->thread_stack_base), size = USER(u64, thread + layout->thread_stack_size);

	own->thread = thread, own->stack_base = base;
	return base % PAGE == 0 && size >> 32 == 0 && base - own->sp - 1 < size;
}

/* Java code has that record in r15. It is among the thread-specific data too: see `python_walk`. */
CHECKED_ONCE int hotspot_find_thread(u32 slot)
{
	enum { KEYS = 32, GLIBC = 0x310, MUSL = 128 };
	HOTSPOT_WORK(slot);
	u64 *values = (void *)own->block;

	if (hotspot_claim_thread(slot, work->registers[HOTSPOT_R15]))
		return 1;
	copy_user(values, 16 * KEYS, work->thread_pointer + GLIBC);
	for (int key = 0; key < KEYS; key++)
		if (hotspot_claim_thread(slot, values[2 * key + 1]))
			return 1;
	copy_user(values, 8 * KEYS, USER(u64, work->thread_pointer + MUSL));
	for (int key = 0; key < KEYS; key++)
		if (hotspot_claim_thread(slot, values[key]))
			return 1;
	return 0;
}

/* Goes to the innermost frame of generated code. It gives 0 for a thread that has none. */
CHECKED_ONCE int hotspot_start(u32 slot)
{
	HOTSPOT_WORK(slot);
	u64 code_end = layout->code[0] + layout->code[1];

	hotspot_go_to(own, work->capture.program_counter, work->capture.stack_pointer, work->registers[HOTSPOT_RBP], HOTSPOT_RUNNING);
	own->is_guess = 0, own->budget = HOTSPOT_SCOPE_BUDGET;
	if (!hotspot_find_thread(slot))
		return 0;
	own->unfilled = USER(u32, USER(u64, own->thread + layout->thread_unpacking) + layout->unpacking_frames);
	int is_in_java = USER(u32, own->thread + layout->thread_state) == layout->state_in_java;
	u64 anchor = own->thread + layout->thread_anchor;

	/* The collector and the compilers call a stub too, to flush new code. */
	if (HOTSPOT_IN(code, own->pc))
		return is_in_java || USER(u64, anchor + layout->anchor_sp) - own->sp < own->stack_base - own->sp;
	/* The records of the collector's threads have other fields there. */
	if (hotspot_follow_anchor(slot, anchor))
		return HOTSPOT_IN(code, own->pc);
	if (!is_in_java)
		return 0;
	if (!hotspot_follow_chain(slot, code_end, -layout->code[1]))
		hotspot_search(slot, code_end, -layout->code[1]);
	return 1;
}

CHECKED_ONCE int hotspot_walk(u32 slot)
{
	HOTSPOT_WORK(slot);

	if (wants_leaf && !HOTSPOT_IN(code, work->capture.program_counter) || !hotspot_start(slot))
		return 0;
	hotspot_put(work, HOTSPOT_START, HOTSPOT_IN(code, own->pc) ? own->sp : 0, own->is_guess);
	for (int depth = 0; depth < (wants_leaf ? HOTSPOT_LEAF_FRAMES : HOTSPOT_MAX_FRAMES) && hotspot_step(slot); depth++)
		;
	if (own->state == HOTSPOT_DONE)
		return 0;
	work->capture.flags |= IS_CUT;
	/* Only a walk that reaches the end bears a guess out. */
	if (own->is_guess && work->capture.count < MAX_WORDS)
		work->capture.count = 2;
	return 0;
}
