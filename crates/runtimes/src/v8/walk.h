/* Follows V8's frames, on x86-64. They lie on the thread's stack and chain by rbp. The C++ between them may not, so V8
 * notes where each run of its frames was left. `capture.rs` reads the words. */
#pragma once
#include "code.h"

/* What a pair stands for. It is in the top byte of the first word, above an address in code. */
enum { V8_STUB, V8_FUNCTION, V8_BASELINE, V8_OPTIMIZED, V8_PATTERN, V8_RETURN, V8_LINK, V8_RECORD };
enum { V8_MAX_STEPS = MAX_WORDS / 2, V8_LEAF_STEPS = 8, V8_MAX_NATIVES = 128, V8_MAX_NATIVE_BYTES = 8 << 20 };

/* What lies around a frame pointer. The marker is even, and a function's frame has its odd context there. */
struct v8_frame {
	u64 function, marker, caller, return_address;
};
#define V8_FRAME_POINTER_AT 16

INLINE int v8_put(struct work *work, u64 kind, u64 address, u64 second)
{
	return put_pair(work, kind << 56 | address << 8 >> 8, second);
}

/* The frame at `frame` was called by C++, which `exit_frame` called in turn, if it is not 0. */
INLINE int v8_return(struct work *work, struct v8_variables *own, u64 frame, u64 caller, u64 return_address)
{
	own->floor = frame, own->frame = caller, own->natives_left = V8_MAX_NATIVES;
	return v8_put(work, V8_RETURN, return_address, frame) && v8_put(work, V8_LINK, own->exit_frame, caller);
}

/* Picks the innermost frame above `floor` that has called C++. A quick call notes its frame and its address apart. */
INLINE void v8_choose_exit(struct v8_variables *own, u64 floor, u64 exit, u64 fast, u64 fast_address)
{
	own->exit_frame = exit > floor ? exit : 0, own->exit_address = 0;
	if (fast > floor && (!own->exit_frame || fast <= exit))
		own->exit_frame = fast, own->exit_address = fast_address;
}

/* Takes one record of C++ that keeps frame pointers, or else goes on from the frame that called the C++. */
CHECKED_ONCE int v8_native_step(u32 slot)
{
	V8_WORK(slot);
	u64 frame = own->frame, end = own->exit_frame ?: own->outermost + V8_MAX_NATIVE_BYTES, record[2];

	if (--own->natives_left && frame > own->floor && frame < end && !(frame & 7) && !copy_user(record, sizeof record, frame)) {
		own->floor = frame, own->frame = record[0];
		return v8_put(work, V8_RECORD, record[1], frame);
	}
	own->natives_left = 0, own->frame = own->exit_frame, own->address = own->exit_address;
	return !!own->frame;
}

/* Takes one frame. It gives 0 at the end. */
CHECKED_ONCE int v8_step(u32 slot)
{
	enum { SAVED_FRAMES_BELOW = 80 };
	V8_WORK(slot);
	u64 at = own->frame, address = own->address, kind = V8_STUB, key = 0;
	struct v8_frame frame;

	if (own->natives_left)
		return v8_native_step(slot);
	if (at <= own->floor || at > own->outermost || at & 7 || copy_user(&frame, sizeof frame, at - V8_FRAME_POINTER_AT))
		return 0;
	/* The innermost frame may be half made, and what lies below the stack pointer is left over. */
	u64 filled = at - work->capture.stack_pointer;

	if (filled >= 8 && (frame.marker == 2 * layout->entry_marker || frame.marker == 2 * layout->construct_entry_marker)) {
		u64 *saved = own->top;

		copy_user(saved, 24, at - SAVED_FRAMES_BELOW);
		v8_choose_exit(own, at, saved[2], layout->entry_saves_fast_frame ? saved[1] : 0, saved[0]);
		if (!v8_put(work, V8_STUB, address, 0) || !v8_return(work, own, at, frame.caller, frame.return_address))
			return 0;
		own->is_whole = at == own->outermost;
		return 1;
	}
	if (filled >= 16 && frame.marker & 1) {
		u64 shared = V8_FIELD(u64, frame.function, layout->function_shared);
		int is_generated = v8_find_code(slot, address);

		if (is_generated && V8_IS_OPTIMIZED()) {
			kind = V8_OPTIMIZED, key = v8_code_key(slot), address = v8_call_address(slot, address);
		} else {
			key = v8_function_key(slot, shared);
			kind = is_generated ? V8_BASELINE : key ? V8_FUNCTION : V8_STUB;
		}
	}
	own->floor = at, own->frame = frame.caller, own->address = frame.return_address;
	return v8_put(work, kind, address, key);
}

/* The `SharedFunctionInfo` in the innermost frame, or 0 if that is no function's. */
INLINE u64 v8_frame_function(struct work *work, struct v8_layout *layout, u64 frame)
{
	if (frame - work->capture.stack_pointer < 16 || !(USER(u64, frame - 8) & 1))
		return 0;
	return V8_FIELD(u64, USER(u64, frame - 16), layout->function_shared);
}

/* Code that has no frame yet, or needs none, leaves its caller's as the innermost. Where that is optimized, the return
 * address tells which inlined function called. It is under whatever has been pushed since. */
CHECKED_ONCE int v8_find_caller(u32 slot)
{
	V8_WORK(slot);
	u64 shared = v8_frame_function(work, layout, own->frame), top = work->capture.stack_pointer;

	if (!v8_script(slot, shared))
		return 0;
	copy_user(own->top, sizeof own->top, top);
	for (u32 word = 0; word < V8_TOP_WORDS && top + 8 * word + V8_FRAME_POINTER_AT < own->frame; word++)
		if (v8_find_code(slot, own->top[word]) && V8_IS_OPTIMIZED() && v8_code_function(slot) == shared) {
			own->address = own->top[word];
			break;
		}
	return 0;
}

enum { V8_NOT_TAKEN, V8_FRAMED, V8_FRAMELESS };

/* Takes the running code, which has been found, if it is a function's or a pattern's. */
CHECKED_ONCE int v8_running(u32 slot)
{
	enum { X86_DI = 14, BYTECODE_BELOW = 32, BASELINE_PROLOGUE = 32 };
	V8_WORK(slot);
	u64 address = work->capture.program_counter, frame = own->frame, filled = frame - work->capture.stack_pointer;

	if (own->kind == V8_REGEXP_KIND) {
		u64 is_framed = USER(u64, frame + 24) == own->isolate && (!own->exit_frame || frame < own->exit_frame);

		v8_put(work, V8_PATTERN, address, is_framed ? v8_pattern_key(slot, frame) : V8_UNNAMED);
		if (is_framed && USER(u64, frame) != own->exit_frame)
			v8_return(work, own, frame, USER(u64, frame), USER(u64, frame + 8));
		else
			own->frame = own->exit_frame, own->address = own->exit_address;
		return V8_FRAMED;
	}
	if (own->kind < layout->baseline_kind)
		return V8_NOT_TAKEN;
	if (V8_IS_OPTIMIZED()) {
		/* No caller's frame is as small as one that is half made. */
		u64 is_framed = filled <= 16 || v8_frame_function(work, layout, frame) == v8_code_function(slot);

		v8_put(work, V8_OPTIMIZED, address, v8_code_key(slot));
		if (is_framed) {
			own->floor = frame, own->frame = USER(u64, frame), own->address = USER(u64, frame + 8);
			return V8_FRAMED;
		}
	} else if (address - own->start >= BASELINE_PROLOGUE ||
		   filled >= BYTECODE_BELOW && USER(u64, frame - BYTECODE_BELOW) == V8_FIELD(u64, own->code, layout->code_data)) {
		own->address = address;
		return V8_FRAMED;
	} else {
		v8_put(work, V8_BASELINE, address, v8_function_key(slot, V8_FIELD(u64, work->registers[X86_DI], layout->function_shared)));
	}
	return V8_FRAMELESS;
}

/* A thread that has entered an isolate points to it from its thread-local data, and an isolate points to itself.
 * Trying each module's data takes no address, so it works in any process of a build, and from the start. */
CHECKED_ONCE u64 v8_isolate(u32 slot)
{
	enum { TABLE_WORDS = 16 };
	V8_WORK(slot);

	/* glibc's table has two words for each module, and musl's has one. */
	if (copy_user(own->top, 8 * TABLE_WORDS, USER(u64, work->thread_pointer + 8) + 8))
		return 0;
	for (u32 word = 0; word < TABLE_WORDS; word++) {
		/* Those of the modules that a program starts with lie just below the thread pointer. */
		if (work->thread_pointer - own->top[word] > V8_MAX_NATIVE_BYTES)
			continue;
		u64 data = USER(u64, own->top[word] + layout->thread_data), isolate = data ? USER(u64, data) : 0;

		if (isolate && USER(u64, isolate + layout->isolate_self) == isolate)
			return isolate;
	}
	return 0;
}

/* Puts the head of the capture, and what is special about the innermost frame. It gives 0 if there is nothing to walk. */
CHECKED_ONCE int v8_begin(u32 slot)
{
	enum { X86_BP = 4 };
	V8_WORK(slot);
	u64 isolate = v8_isolate(slot), top = work->capture.stack_pointer;

	own->outermost = isolate ? USER(u64, isolate + layout->entry_frame) : 0;
	if (own->outermost <= top)
		return 0;
	own->isolate = isolate, own->seed = mix(mix(work->salt, work->capture.tid), isolate);
	own->frame = work->registers[X86_BP], own->floor = top - 1;
	own->address = own->natives_left = own->is_whole = own->other_page = 0;
	v8_choose_exit(own, own->floor, USER(u64, isolate + layout->exit_frame), USER(u64, isolate + layout->fast_frame),
		       USER(u64, isolate + layout->fast_address));
	put_pair(work, USER(u64, isolate + layout->builtins), USER(u32, isolate + layout->builtins + 8));
	put_pair(work, own->exit_frame, own->frame);
	put_pair(work, top, USER(u64, top));
	/* The deoptimizer has taken frames off the stack, to put others in their place. */
	if (!USER(u8, isolate + layout->is_walkable))
		own->frame = own->exit_frame = 0;
	return 1;
}

CHECKED_ONCE int v8_walk(u32 slot)
{
	V8_WORK(slot);

	if (!v8_begin(slot))
		return 0;
	int running = v8_find_code(slot, work->capture.program_counter) ? v8_running(slot) : V8_NOT_TAKEN;

	if (running == V8_NOT_TAKEN && own->exit_frame)
		own->frame = own->exit_frame, own->address = own->exit_address;
	else if (running != V8_FRAMED)
		v8_find_caller(slot);
	work->capture.flags |= IS_CUT;
	for (int step = 0; step < (wants_leaf ? V8_LEAF_STEPS : V8_MAX_STEPS) && v8_step(slot); step++)
		;
	if (own->is_whole)
		work->capture.flags &= ~IS_CUT;
	return 0;
}
