/* Captures what a copy of a Go thread's stack lacks: the goroutine that it has left for the system stack, and the
 * frames past the copy's end. `capture.rs` reads the words. */
#pragma once

/* The fields of `Layout` in `layout.rs`. */
struct go_layout {
	u64 goroutine, thread, current, saved_counter, saved_stack, saved_frame;
};
enum { GO_MAX_FRAMES = MAX_WORDS / 2, GO_MAX_SYSTEM_FRAMES = 128 };

/* Puts the address of the frame record in `variables[0]` and its return address, and moves on to the next. */
CHECKED_ONCE int go_step(u32 slot)
{
	struct work *work = work_in(slot);
	u64 record[2];

	if (!work || !work->variables[0] || copy_user(record, sizeof record, work->variables[0]) ||
	    !put_pair(work, work->variables[0], record[1]))
		return 0;
	work->variables[0] = record[0];
	return 1;
}

/* Puts a stack's pointers, the two words on top of it, its frame records, and a pair of zeros. */
CHECKED_ONCE int go_stack(u32 slot, u64 stack, u64 frame, u64 most)
{
	struct work *work = work_in(slot);
	u64 top[2];

	if (!work)
		return 0;
	copy_user(top, sizeof top, stack);
	put_pair(work, stack, frame);
	put_pair(work, top[0], top[1]);
	work->variables[0] = frame;
	for (int depth = 0; depth < GO_MAX_FRAMES && depth < most && go_step(slot); depth++)
		;
	return put_pair(work, 0, 0);
}

CHECKED_ONCE int go_walk(u32 slot)
{
	enum { X86_BP = 4 };
	struct work *work = work_in(slot);

	if (!work)
		return 0;
	struct go_layout *layout = (void *)work->process.settings;
	/* r14 has the goroutine only in compiled Go code. A thread's record begins with the one of its system stack. */
	u64 running = USER(u64, work->thread_pointer + layout->goroutine);
	u64 thread = USER(u64, running + layout->thread);
	u64 left = running == USER(u64, thread) ? USER(u64, thread + layout->current) : 0;

	put_pair(work, left ? USER(u64, left + layout->saved_counter) : 0, 0);
	go_stack(slot, work->capture.stack_pointer, work->registers[X86_BP], left ? GO_MAX_SYSTEM_FRAMES : GO_MAX_FRAMES);
	if (left)
		go_stack(slot, USER(u64, left + layout->saved_stack), USER(u64, left + layout->saved_frame), GO_MAX_FRAMES);
	return 0;
}
