/* Drops the samples that fail a test of the interrupted task or its CPU. */
#include "kernel.h"

#define ANY (~0ULL)

/* 0, 1 or ANY. */
SETTING u64 irqs_disabled = ANY, need_resched = ANY;
SETTING u64 is_arm64 = 0, need_resched_flag = 0;
SETTING u64 excluded_pid = ANY, policy = ANY;
SETTING u64 least_running = 0, most_running = ANY;
SETTING u64 some_priorities = 0;
SETTING u8 priorities[256] = {};

/* This program runs on Linux 5.10, which has no helper that gives the task with its type. So it copies each field. */
static struct task_struct *(*const untyped_task)(void) = (void *)35;

/* The context begins with the interrupted registers. */
INLINE u64 has_irqs_disabled(volatile u64 *registers)
{
	enum { EFLAGS = 18, INTERRUPTS_ON = 9, PSTATE = 33, INTERRUPTS_MASKED = 7 };
	u64 word;

	if (!is_arm64)
		return ~registers[EFLAGS] >> INTERRUPTS_ON & 1;
	/* The verifier takes only a constant offset, which the compiler would merge with the one above. */
	__asm__ volatile("%0 = *(u64 *)(%1 + %2)" : "=r"(word) : "r"(registers), "i"(8 * PSTATE));
	return word >> INTERRUPTS_MASKED & 1;
}

/* From Linux 6.12 a task that has gone to sleep may stay on the queue for a while. It is not runnable. */
INLINE u64 runnable_tasks(struct task_struct *task)
{
	struct rq *queue = READ(READ(task->se.cfs_rq)->rq);
	u32 all = READ(queue->nr_running), asleep = 0;

	if (HAS_FIELD(queue->cfs.h_nr_runnable))
		asleep = READ(queue->cfs.h_nr_queued) - READ(queue->cfs.h_nr_runnable);
	else if (HAS_FIELD(queue->cfs.h_nr_delayed))
		asleep = READ(queue->cfs.h_nr_delayed);
	return all > asleep ? all - asleep : 0;
}

INLINE u64 process_of(struct task_struct *task)
{
	return pid_namespace ? local_number((u64)READ(READ(task->group_leader)->thread_pid)) : READ(task->tgid);
}

SECTION("perf_event") int sample_filter(u64 *registers)
{
	struct task_struct *task = untyped_task();

	if (irqs_disabled != ANY && has_irqs_disabled(registers) != irqs_disabled)
		return 0;
	if (need_resched != ANY && (READ(task->thread_info.flags) >> need_resched_flag & 1) != need_resched)
		return 0;
	if (excluded_pid != ANY && process_of(task) == excluded_pid)
		return 0;
	if (policy != ANY && READ(task->policy) != policy)
		return 0;
	if (some_priorities && !priorities[READ(task->prio) & 0xff])
		return 0;
	if (least_running || most_running != ANY) {
		u64 running = runnable_tasks(task);

		return running >= least_running && running <= most_running;
	}
	return 1;
}
