/* What the programs use of the kernel: its helpers, and a few fields, which the loader finds by name in its BTF. */
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define COLD static __attribute__((noinline, unused))
/* The verifier checks such a function once, not once for each way to reach it. It takes only numbers. */
#define CHECKED_ONCE __attribute__((noinline))
/* The loader sets it, and the verifier then removes the code that it turns off. */
#define SETTING const volatile
/* The verifier has to see a bound applied, which the compiler would drop where it can prove it. */
#define MASKED(value, mask)                                   \
	({                                                    \
		u64 unbounded = (value);                      \
		__asm__ volatile("" : "+r"(unbounded));       \
		unbounded & (mask);                           \
	})
#define IN_ORDER() __asm__ volatile("" ::: "memory")

/* The kernel lets only programs under a licence that is compatible with its own read its memory. MIT is one. */
char licence[] SECTION("license") = "Dual MIT/GPL";

enum { HASH = 1, ARRAY = 2, PER_CPU_ARRAY = 6, LRU_HASH = 9, ARRAY_OF_MAPS = 12, RING_BUFFER = 27 };
enum { ADD_OR_REPLACE = 0, ADD_ONLY = 1, NO_WAKEUP = 1, USER_STACK = 1 << 8 };

#define MAP(kind, key_type, value_type, entries) \
	struct {                                 \
		int (*type)[kind];               \
		int (*max_entries)[entries];     \
		key_type *key;                   \
		value_type *value;               \
	}

static void *(*const map_find)(void *map, const void *key) = (void *)1;
static long (*const map_put)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_remove)(void *map, const void *key) = (void *)3;
static u64 (*const monotonic_ns)(void) = (void *)5;
static u32 (*const current_cpu)(void) = (void *)8;
static long (*const copy_stack)(void *context, void *to, u32 size, u64 flags) = (void *)67;
static long (*const copy_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const ring_write)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static struct task_struct *(*const current_task)(void) = (void *)158;

/* Reads through a pointer whose type the verifier does not know. A fault gives 0. */
#define READ(place)                                            \
	({                                                     \
		typeof(place) copied;                          \
		copy_kernel(&copied, sizeof copied, &(place)); \
		copied;                                        \
	})
#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)
#define ENUM_VALUE(type, name) __builtin_preserve_enum_value(*(typeof(type) *)name, 1)

enum cgroup_subsys_id { perf_event_cgrp_id = 1 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common {
	unsigned int inum;
};

struct pid_namespace {
	struct ns_common ns;
};

struct upid {
	int nr;
	struct pid_namespace *ns;
};

struct pid {
	unsigned int level;
	struct upid numbers[1];
};

struct kernfs_node {
	u64 id;
};

struct cgroup {
	struct kernfs_node *kn;
};

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct css_set {
	struct cgroup_subsys_state *subsys[1];
};

/* No kernel has all of these counts. */
struct cfs_rq {
	struct rq *rq;
	unsigned int h_nr_queued, h_nr_runnable, h_nr_delayed;
};

struct rq {
	unsigned int nr_running;
	struct cfs_rq cfs;
};

struct sched_entity {
	struct cfs_rq *cfs_rq;
};

struct sched_info {
	unsigned long long run_delay;
};

struct thread_info {
	unsigned long flags;
	u32 status;
};

struct task_struct {
	struct thread_info thread_info;
	unsigned int flags, policy;
	int pid, tgid, prio;
	char comm[16];
	/* Some kernels give it more bytes. */
	u8 on_cpu;
	u64 start_time, self_exec_id;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct css_set *cgroups;
	struct sched_entity se;
	struct sched_info sched_info;
};

#pragma clang attribute pop

/* The inode of the reader's pid namespace, or 0 for the first one. */
SETTING u64 pid_namespace = 0;

/* A number as the reader sees it: 0 outside its namespace. */
CHECKED_ONCE u64 local_number(u64 address)
{
	enum { DEEPEST = 32 };
	struct pid *pid = (void *)address;
	u32 deepest = READ(pid->level);
	struct upid *number = &pid->numbers[0];

	for (u32 level = 0; level <= deepest && level <= DEEPEST; level++, number++)
		if (READ(READ(number->ns)->ns.inum) == pid_namespace)
			return READ(number->nr);
	return 0;
}

INLINE u64 local_tid(struct task_struct *task)
{
	return pid_namespace ? local_number((u64)READ(task->thread_pid)) : task->pid;
}

INLINE u64 local_pid(struct task_struct *task)
{
	return pid_namespace ? local_number((u64)READ(READ(task->group_leader)->thread_pid)) : task->tgid;
}
