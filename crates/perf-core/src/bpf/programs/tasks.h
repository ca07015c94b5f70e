/* Which tasks are the target's, and the pair that each has open. layout.rs describes the same words. */
#pragma once
#include "kernel.h"

enum { EVERY_TASK, SOME_TASKS, SOME_CGROUPS };
SETTING u64 target = EVERY_TASK;
/* The first task is a command, which counts from its exec. */
SETTING u64 starts_on_exec = 0;
SETTING u64 ignored_pid = 0;
SETTING u64 some_cpus = 0;
SETTING u64 cpu_bits[128] = {};

/* Written by the reader alone. */
enum { BEFORE = 1, OPEN, CLOSED };
volatile struct {
	u64 state, start_ns, end_ns;
	/* Which of the two sets of sums is being filled. */
	u64 side;
} window = { BEFORE };

/* Written by the programs alone. */
struct {
	u64 cells_made, lost_tasks, lost_pairs, lost_records;
} counts;

enum { IGNORED_UNTIL_EXEC = 1, IGNORED };

struct task {
	/* When the open pair began, or 0. It is set last and copied first. */
	u64 since_ns;
	u64 what, subject, cpu, pid, tid, kernel_tid;
	/* 0 until the task is first seen to do anything. */
	u64 phase;
	u64 ignored;
	/* Each program has its own use for these. The first eight go into the record of a slow pair. */
	u64 own[10];
	/* The task's key, or 0 in a free seat. */
	u64 owner;
};

/* By the address of the task, which an exec does not change and no pid namespace hides. */
MAP(HASH, u64, struct task, 1) tasks SECTION(".maps");

/* An array is read with no call, and so several times faster. Each task and each sum has one seat in an array that it
 * takes if that is free, and goes into the hash table if not. */
SETTING u64 seat_mask = 0;
MAP(ARRAY, u32, struct task, 1) task_seats SECTION(".maps");

/* Each step can be undone, so two lists that differ in one word never collide. */
INLINE u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 29;
}

/* The target as the user named it. A cgroup is its inode. */
#define THREAD(tid) (tid)
#define PROCESS(pid) ((pid) | 1ULL << 62)
#define CGROUP(inode) ((inode) | 1ULL << 63)
MAP(HASH, u64, u64, 1) named SECTION(".maps");

INLINE int is_named(u64 name)
{
	return map_find(&named, &name) != 0;
}

INLINE int is_named_task(struct task_struct *task)
{
	return is_named(THREAD(local_tid(task))) || is_named(PROCESS(local_pid(task)));
}

INLINE int is_open(u64 now_ns)
{
	return window.state == OPEN && now_ns >= window.start_ns && now_ns < window.end_ns;
}

/* From then on nothing changes, so that the reader finds the pairs that were open at the end. */
INLINE int is_over(u64 now_ns)
{
	return window.state == CLOSED || (window.state == OPEN && now_ns >= window.end_ns);
}

INLINE int has_cpu(u64 cpu)
{
	return !some_cpus || cpu_bits[cpu >> 6 & 127] >> (cpu & 63) & 1;
}

/* It goes by the perf_event controller, as perf's own events do, in either version of cgroups. */
CHECKED_ONCE int has_named_cgroup(u64 set)
{
	enum { DEEPEST = 32 };
	struct cgroup_subsys_state **all = &((struct css_set *)set)->subsys[0];
	struct cgroup_subsys_state *state;

	copy_kernel(&state, sizeof state, (void *)all + 8 * ENUM_VALUE(enum cgroup_subsys_id, perf_event_cgrp_id));
	for (int depth = 0; state && depth < DEEPEST; depth++, state = READ(state->parent))
		if (is_named(CGROUP(READ(READ(READ(state->cgroup)->kn)->id))))
			return 1;
	return 0;
}

INLINE int in_cgroups(struct task_struct *task)
{
	return has_named_cgroup((u64)READ(task->cgroups));
}

/* Whether a task that is being followed is the target's at present. */
INLINE int is_member(struct task_struct *task, struct task *known)
{
	return !known->ignored && (target != SOME_CGROUPS || in_cgroups(task));
}

/* A pointer cannot be hashed, but its distance from another is a plain number. */
INLINE u64 key_of(struct task_struct *task)
{
	u64 address = (u64)task, anchor = (u64)&counts;

	__asm__ volatile("%0 -= %1" : "+r"(address) : "r"(anchor));
	return address;
}

INLINE struct task *seat_of(u64 key)
{
	u32 seat = mix(key, 0) >> 32 & seat_mask;

	return map_find(&task_seats, &seat);
}

INLINE struct task *find(struct task_struct *task)
{
	u64 key = key_of(task);
	struct task *seat = seat_of(key);

	return seat && seat->owner == key ? seat : map_find(&tasks, &key);
}

COLD void forget(struct task_struct *task)
{
	u64 key = key_of(task);
	struct task *seat = seat_of(key);

	if (seat && seat->owner == key) {
		__builtin_memset(seat, 0, __builtin_offsetof(struct task, owner));
		__sync_lock_test_and_set(&seat->owner, 0);
	} else {
		map_remove(&tasks, &key);
	}
}

INLINE void number(struct task_struct *task, struct task *known)
{
	known->pid = local_pid(task);
	known->tid = local_tid(task);
	known->kernel_tid = task->pid;
}

COLD struct task *adopt(struct task_struct *task, u64 ignored)
{
	struct task fresh = { .owner = key_of(task) }, *seat = seat_of(fresh.owner), *known = find(task);

	if (known)
		return known;
	if (!seat || __sync_val_compare_and_swap(&seat->owner, 0, fresh.owner))
		map_put(&tasks, &fresh.owner, &fresh, ADD_ONLY);
	known = find(task);
	if (!known) {
		__sync_fetch_and_add(&counts.lost_tasks, 1);
		return 0;
	}
	number(task, known);
	known->cpu = ~0U;
	known->ignored = ignored_pid && known->pid == ignored_pid ? IGNORED : ignored;
	return known;
}

/* A task's entry. Unless the target is some tasks, that is made when the task first does something. */
INLINE struct task *follow(struct task_struct *task)
{
	struct task *known = find(task);

	if (known || target == SOME_TASKS || !task->pid || (target == SOME_CGROUPS && !in_cgroups(task)))
		return known;
	return adopt(task, 0);
}

/* Runs once for each task that there is, after the other programs are attached. */
SECTION("iter/task") int seed(struct task_struct **context)
{
	enum { EXITING = 4 };
	struct task_struct *task = context[1];

	if (task && !(task->flags & EXITING) && is_named_task(task))
		adopt(task, starts_on_exec ? IGNORED_UNTIL_EXEC : 0);
	return 0;
}

SECTION("tp_btf/task_newtask") int task_newtask(struct task_struct **arguments)
{
	struct task_struct *parent = current_task(), *child = arguments[0];

	if (is_over(monotonic_ns()))
		return 0;
	/* An earlier task at this address may have died as it was being seeded. */
	forget(child);
	if (target == SOME_TASKS && (find(parent) || (window.state == BEFORE && is_named_task(parent))))
		adopt(child, 0);
	return 0;
}

SECTION("tp_btf/sched_process_exec") int sched_process_exec(struct task_struct **arguments)
{
	struct task *known = find(arguments[0]);

	if (known) {
		number(arguments[0], known);
		if (known->ignored == IGNORED_UNTIL_EXEC)
			known->ignored = 0;
	}
	return 0;
}
