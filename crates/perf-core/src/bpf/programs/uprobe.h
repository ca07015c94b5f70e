/* What the programs on uprobes share: the constants of the place that was hit, and a ring. `uprobes.rs` reads both maps. */
#pragma once
#include "kernel.h"

static u64 (*const task_address)(void) = (void *)35;
static long (*const copy_user)(void *to, u32 size, u64 from) = (void *)112;

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct fetch_insn {
	unsigned long immediate;
};
struct probe_arg {
	struct fetch_insn *code;
};
struct trace_probe {
	unsigned int nr_args;
	struct probe_arg args[];
};
struct trace_uprobe {
	struct trace_probe tp;
};
struct uprobe_dispatch_data {
	struct trace_uprobe *tu;
	unsigned long bp_addr;
};
struct uprobe_task {
	unsigned long vaddr;
};
struct task_struct___probed {
	struct uprobe_task *utask;
};
#pragma clang attribute pop

/* One program serves all the places of an event, and the kernel gives it no cookie to tell them apart. But it leaves
 * the place's definition with the task, for its own fetches. So what a program has to know is written there, as
 * constant fields. This gives null if the kernel has left something else. */
INLINE struct trace_uprobe *current_place(u64 program_counter)
{
	struct task_struct___probed *task = (void *)task_address();
	struct uprobe_dispatch_data *hit = (void *)READ(READ(task->utask)->vaddr);

	return READ(hit->bp_addr) == program_counter ? READ(hit->tu) : 0;
}

INLINE u64 constant_of(struct trace_uprobe *place, u64 field)
{
	u64 size = __builtin_preserve_type_info(*(struct probe_arg *)0, 1);
	struct probe_arg *argument = (void *)&place->tp.args + field * size;

	return READ(READ(argument->code)->immediate);
}

/* The verifier lets a program load from its context only at a constant offset. */
INLINE u64 saved_register(void *registers, u64 index)
{
	u64 value;

	copy_kernel(&value, sizeof value, registers + 8 * MASKED(index, 63));
	return value;
}

INLINE u64 thread_number(struct task_struct *task)
{
	return pid_namespace ? local_number((u64)READ(task->thread_pid)) : READ(task->pid);
}

struct {
	int (*type)[RING_BUFFER];
	int (*max_entries)[1 << 22];
} ring SECTION(".maps");

/* A record is counted once it can be read. A program may use the other two as it likes. */
enum { SENT, LOST, OWN_FIRST, OWN_SECOND, TALLIES };
struct tally {
	u64 of[TALLIES];
};
MAP(ARRAY, u32, struct tally, 1) tallies SECTION(".maps");

INLINE void add_to_tally(u32 which)
{
	u32 zero = 0;
	struct tally *tally = map_find(&tallies, &zero);

	if (tally)
		__sync_fetch_and_add(&tally->of[which], 1);
}
