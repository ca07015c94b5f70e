/* Runs the walker of the current process's runtime at each event, and sends what it found. */
#include "walk.h"

#include "../go/walk.h"
#include "../hotspot/walk.h"
#include "../python/walk.h"
#include "../v8/walk.h"

/* Each runtime has its number in its `Attach::Walk`. 0 marks a process whose descendants may be walked. */
INLINE void walk(u32 walker, u32 slot)
{
	if (walker == 1)
		python_walk(slot);
	if (walker == 2)
		go_walk(slot);
	if (walker == 3)
		hotspot_walk(slot);
	if (walker == 4)
		v8_walk(slot);
}

/* A process by its pid, or a program by its inode. */
MAP(HASH, u64, struct process, 1 << 13) processes SECTION(".maps");
#define PROGRAM (1ULL << 63)

/* Whether the target is the whole machine. */
SETTING u64 everyone = 0;

static u64 (*const task_address)(void) = (void *)35;
static u64 (*const registers_of)(struct task_struct *task) = (void *)175;

enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 };
enum { PERF_SAMPLE_TIME = 4 };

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

/* The reader hears of a new process some milliseconds late. Until then it goes by the key of its parent, if it
 * is a copy of that, or of its program. */
CHECKED_ONCE u64 inherited_key(u64 address)
{
	enum { GENERATIONS = 8 };
	struct task_struct *task = (void *)address;
	struct mm_struct *space = READ(WALKED(task)->mm);

	if (!space)
		return 0;
	u64 program = PROGRAM | READ(READ(READ(space->exe_file)->f_inode)->i_ino);

	if (!map_find(&processes, &program))
		return 0;
	u64 stack = READ(space->start_stack);

	for (int generation = 0; generation < GENERATIONS; generation++) {
		u64 pid = pid_of(task);
		struct process *process = map_find(&processes, &pid);

		if (process && generation && process->walker && READ(READ(WALKED(task)->mm)->start_stack) == stack)
			return pid;
		if (process)
			return program;
		task = READ(WALKED(task)->real_parent);
	}
	return everyone ? program : 0;
}

INLINE void read_registers(struct work *work, struct task_struct *task)
{
	enum { STACK_SIZE = 16 << 10, X86_IP = 16, X86_SP = 19, ARM_SP = 31, ARM_PC = 32 };
	u64 saved;

	/* The helper came with Linux 5.15. The registers lie at the top of the kernel's stack. */
	if (__builtin_preserve_enum_value(*(enum bpf_func_id *)BPF_FUNC_task_pt_regs, 0))
		saved = registers_of(current_task());
	else
		saved = (u64)READ(WALKED(task)->stack) + STACK_SIZE - __builtin_preserve_type_info(*(struct pt_regs *)0, 1);
	copy_kernel(work->registers, is_arm64 ? 8 * 34 : 8 * 21, (void *)saved);
	work->capture.program_counter = is_arm64 ? work->registers[ARM_PC] : work->registers[X86_IP];
	work->capture.stack_pointer = is_arm64 ? work->registers[ARM_SP] : work->registers[X86_SP];
	if (HAS_FIELD(WALKED(task)->thread.fsbase))
		work->thread_pointer = READ(WALKED(task)->thread.fsbase);
	else if (HAS_FIELD(WALKED(task)->thread.uw.tp_value))
		work->thread_pointer = READ(WALKED(task)->thread.uw.tp_value);
}

INLINE void note_gap(u64 time_ns)
{
	u32 zero = 0;
	struct gap *gap = map_find(&gaps, &zero);

	if (gap && !gap->first_ns)
		gap->first_ns = time_ns;
	if (gap)
		gap->last_ns = time_ns;
}

/* A uprobe's program can be preempted or interrupted by another. */
CHECKED_ONCE u64 claim_slot(u64 owner)
{
	for (u32 slot = 0; slot < SLOTS; slot++) {
		struct work *work = work_in(slot);

		if (work && !work->owner) {
			work->owner = owner;
			return slot;
		}
	}
	return SLOTS;
}

/* `time_ns` is the sample's own, or 0 if that is not known. */
CHECKED_ONCE int capture(u64 flags, u64 time_ns)
{
	struct task_struct *task = (void *)task_address();
	u64 key = pid_of(task);
	struct process *process = map_find(&processes, &key);

	if (!process || !process->walker) {
		key = inherited_key((u64)task), flags |= IS_INHERITED;
		process = key ? map_find(&processes, &key) : 0;
	}
	if (!process || !process->walker)
		return 0;
	time_ns = time_ns ?: monotonic_ns();
	u32 slot = claim_slot(time_ns);
	struct work *work = work_in(slot);

	if (!work) {
		note_gap(time_ns);
		return 0;
	}
	copy_kernel(&work->process, sizeof work->process, process);
	read_registers(work, task);
	work->salt = mix(mix(READ(task->tgid), READ(task->self_exec_id)), READ(READ(task->group_leader)->start_time));
	work->capture.kind = CAPTURE, work->capture.flags = flags, work->capture.count = 0;
	work->capture.tid = pid_namespace ? local_number((u64)READ(task->thread_pid)) : READ(task->pid);
	work->capture.tag = work->process.tag;
	walk(work->process.walker, slot);
	/* The samples of interrupts that came meanwhile are earlier than a capture that follows them. */
	work->capture.time_ns = flags & FOLLOWS_SAMPLE ? monotonic_ns() : time_ns;
	u64 size = 48 + 8 * work->capture.count;

	__asm__ volatile("" : "+r"(size));
	if (work->owner != time_ns || size > sizeof work->capture || ring_write(&ring, &work->capture, size, NO_WAKEUP))
		note_gap(work->capture.time_ns);
	work->owner = 0;
	return 0;
}

SECTION("perf_event") int on_sample(void *context)
{
	u64 time_ns = 0;

	/* Newer kernels stamp the sample before they run its program. The context begins with two pointers. */
	if (HAS_FIELD(((struct perf_sample_data *)0)->sample_flags)) {
		struct perf_sample_data *pointers[2];

		copy_kernel(pointers, sizeof pointers, context);
		if (READ(pointers[1]->sample_flags) & PERF_SAMPLE_TIME)
			time_ns = READ(pointers[1]->time);
	}
	capture(0, time_ns);
	return 1;
}

SECTION("raw_tracepoint") int on_tracepoint(void *context)
{
	return capture(FOLLOWS_SAMPLE, 0);
}

SECTION("tracepoint") int on_system_call(void *context)
{
	capture(0, 0);
	return 1;
}

SECTION("kprobe") int on_probe(void *context)
{
	capture(0, 0);
	return 1;
}
