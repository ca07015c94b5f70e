/* What a walk needs to know of its thread, and how its capture begins and ends. */
#pragma once
#include "walk.h"

static u64 (*const registers_of)(struct task_struct *task) = (void *)175;

enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct inode {
	unsigned long i_ino;
};
struct file {
	struct inode *f_inode;
};
struct mm_struct {
	unsigned long start_stack;
	struct file *exe_file;
};
struct thread_struct {
	unsigned long fsbase;
	struct {
		unsigned long tp_value;
	} uw;
};
struct task_struct___walked {
	void *stack;
	struct mm_struct *mm;
	struct task_struct *real_parent;
	unsigned long nvcsw, nivcsw;
	struct thread_struct thread;
};
struct perf_sample_data {
	u64 sample_flags, time;
};
struct pt_regs {
	unsigned long any;
};
#pragma clang attribute pop

#define WALKED(task) ((struct task_struct___walked *)(task))

INLINE u64 pid_of(struct task_struct *task)
{
	return pid_namespace ? local_number((u64)READ(READ(task->group_leader)->thread_pid)) : READ(task->tgid);
}

INLINE u64 tid_of(struct task_struct *task)
{
	return pid_namespace ? local_number((u64)READ(task->thread_pid)) : READ(task->pid);
}

INLINE u64 salt_of(struct task_struct *task)
{
	return mix(mix(READ(task->tgid), READ(task->self_exec_id)), READ(READ(task->group_leader)->start_time));
}

/* It came with Linux 5.15. */
#define HAS_REGISTERS_HELPER __builtin_preserve_enum_value(*(enum bpf_func_id *)BPF_FUNC_task_pt_regs, 0)

/* `known` is the task too, as a pointer whose type the verifier knows. */
#define read_registers(work, task, known) copy_registers(work, task, HAS_REGISTERS_HELPER ? registers_of(known) : 0)

INLINE void copy_registers(struct work *work, struct task_struct *task, u64 saved)
{
	enum { STACK_SIZE = 16 << 10 };

	/* The registers lie at the top of the kernel's stack. */
	if (!HAS_REGISTERS_HELPER)
		saved = (u64)READ(WALKED(task)->stack) + STACK_SIZE - __builtin_preserve_type_info(*(struct pt_regs *)0, 1);
	copy_kernel(work->registers, is_arm64 ? 8 * 34 : 8 * 21, (void *)saved);
	if (HAS_FIELD(WALKED(task)->thread.fsbase))
		work->thread_pointer = READ(WALKED(task)->thread.fsbase);
	else if (HAS_FIELD(WALKED(task)->thread.uw.tp_value))
		work->thread_pointer = READ(WALKED(task)->thread.uw.tp_value);
}

INLINE void begin_capture(struct work *work, u64 flags, u64 tid)
{
	enum { X86_IP = 16, X86_SP = 19, ARM_SP = 31, ARM_PC = 32 };

	work->capture.kind = CAPTURE, work->capture.flags = flags, work->capture.count = 0;
	work->capture.tid = tid, work->capture.tag = work->process.tag;
	work->capture.program_counter = is_arm64 ? work->registers[ARM_PC] : work->registers[X86_IP];
	work->capture.stack_pointer = is_arm64 ? work->registers[ARM_SP] : work->registers[X86_SP];
}

/* It gives 0 if there was no room. */
INLINE int send_capture(struct work *work)
{
	u64 size = 48 + 8 * work->capture.count;

	__asm__ volatile("" : "+r"(size));
	return size <= sizeof work->capture && !ring_write(&ring, &work->capture, size, NO_WAKEUP);
}
