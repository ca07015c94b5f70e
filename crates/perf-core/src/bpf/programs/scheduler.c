/* Follows tasks through their states, and times either their waits for a CPU or their sleeps.
 * The lock of a task's run queue is held at each of these events, so no two change its entry at once. */
#include "sums.h"

enum { UNKNOWN, RUNNING, RUNNABLE, BLOCKED };
enum { WAKEUP, PREEMPTION, BIRTH };
enum { MAX_FRAMES = 127 };

/* A bit for the letter of each state whose sleeps are timed. With none, waits for a CPU are. */
SETTING u64 sleep_states = 0;
/* Shorter pairs are left out. */
SETTING u64 shortest_ns = 0;
SETTING u64 kernel_frames = 0, user_frames = 0;

struct cpu {
	u64 switched_ns, occupant;
	/* A subject's record is followed by its stack. `more` says how many frames are the kernel's and the user's,
	 * and has the walker's digest. */
	struct record record;
	u64 frames[2 * MAX_FRAMES + 2];
};

MAP(PER_CPU_ARRAY, u32, struct cpu, 1) cpus SECTION(".maps");

/* The reader may add a program that walks the frames of languages, and the map in which that leaves a digest of them. */
enum { PROGRAM_ARRAY = 3 };
MAP(PROGRAM_ARRAY, u32, u32, 1) walker SECTION(".maps");
struct {
	int (*type)[ARRAY_OF_MAPS];
	int (*max_entries)[1];
	int (*key_size)[4];
	int (*value_size)[4];
	MAP(PER_CPU_ARRAY, u32, u64, 1) * values[];
} digests SECTION(".maps");

static long (*const jump)(void *context, void *programs, u32 index) = (void *)12;

/* The letter that `ps` would show. These bits have not moved since the tracepoint was given the state. */
INLINE u8 state_letter(u64 preempted, u64 state)
{
	enum { DEAD = 0x10 | 0x20 | 0x80, NO_LOAD = 0x400, RT_LOCK = 0x1000, FROZEN = 0x8000 };

	if (preempted & 1)
		return 'R';
	if (state & DEAD)
		return 'X';
	if (state & 2 && state & NO_LOAD)
		return 'I';
	if (state & (2 | RT_LOCK | FROZEN))
		return 'D';
	return state & 0x40 ? 'P' : state & 8 ? 't' : state & 4 ? 'T' : state & 1 ? 'S' : 'R';
}

INLINE u64 take_frames(void *context, u64 *frames, u64 flags)
{
	u64 bytes = copy_stack(context, frames, MAX_FRAMES * 8, flags);

	return bytes <= MAX_FRAMES * 8 ? MASKED(bytes / 8, MAX_FRAMES) : 0;
}

CHECKED_ONCE u64 mix_frames(u64 hash, u64 count)
{
	u32 first = 0;
	struct cpu *cpu = map_find(&cpus, &first);

	for (u64 i = 0; cpu && i < count && i < 2 * MAX_FRAMES; i++)
		hash = mix(hash, cpu->frames[MASKED(i, 0xff)]);
	return hash;
}

INLINE u64 walked_digest(void)
{
	u32 first = 0;
	void *map = user_frames ? map_find(&digests, &first) : 0;
	u64 *digest = map ? map_find(map, &first) : 0;

	return digest ? *digest : 0;
}

/* Gives the task that is leaving this CPU a subject that tells its stack too. */
COLD void take_stack(void *context, struct task_struct *task, struct task *known, struct cpu *cpu, u64 now_ns)
{
	u64 in_kernel = kernel_frames ? take_frames(context, cpu->frames, 0) : 0, all = in_kernel;
	u64 digest = walked_digest(), subject = mix(hash_subject(task, now_ns), digest);

	if (user_frames)
		all += take_frames(context, cpu->frames + in_kernel, USER_STACK);
	/* An address means something only in one program of one process. */
	if (all != in_kernel)
		subject = mix(mix(mix(subject, task->tgid), task->group_leader->start_time), task->self_exec_id);
	subject = mix_frames(subject, all);
	known->subject = subject;
	if (map_find(&described, &known->subject))
		return;
	fill(&cpu->record, SUBJECT_RECORD, task, known, now_ns);
	cpu->record.more[0] = in_kernel;
	cpu->record.more[1] = all - in_kernel;
	cpu->record.more[2] = digest;
	if (write_record(&cpu->record, sizeof cpu->record + 8 * MASKED(all, 0xff)))
		remember(subject);
}

INLINE void begin(struct task *known, u64 what, u64 now_ns)
{
	known->what = what;
	IN_ORDER();
	known->since_ns = now_ns;
}

INLINE void begin_wait(struct task_struct *task, struct task *known, u64 cause, u64 now_ns)
{
	known->phase = RUNNABLE;
	if (!sleep_states && is_member(task, known)) {
		subject_of(task, known, now_ns);
		begin(known, WHAT(WAIT, cause), now_ns);
	}
}

/* Ends the task's open pair, if it has one. */
static void end(struct task_struct *task, struct task *known, u64 now_ns)
{
	u64 length_ns = elapsed(known->since_ns, now_ns), told_ns;
	struct cell *cell;

	if (known->since_ns && has_cpu(known->cpu) && length_ns >= shortest_ns) {
		/* It was open at the last report, and may have left the table by the time that the reader looks. */
		told_ns = elapsed(known->since_ns, window.start_ns + interval_of(now_ns) * interval_ns);
		if (told_ns < shortest_ns)
			told_ns = 0;
		if (told_ns)
			send(CROSSING_RECORD, task, known, now_ns);
		if (length_ns > than_ns)
			send(SLOW_RECORD, task, known, now_ns);
		cell = add(length_ns > than_ns ? SLOW : TIMED, known->subject, known->what, now_ns, length_ns);
		if (cell && told_ns)
			__sync_fetch_and_add(&cell->told_ns, told_ns);
	}
	IN_ORDER();
	known->since_ns = 0;
}

/* Counts what is neither a wait nor a sleep. The open pair keeps its subject. */
COLD void remark(enum tally tally, struct task_struct *task, struct task *known, u64 now_ns, u64 length_ns)
{
	u64 subject = known->subject;

	if (is_member(task, known))
		note(tally, subject_of(task, known, now_ns), 0, now_ns, length_ns);
	known->subject = subject;
}

/* The task leaves a CPU that it was not seen to get. Some kernels give no event when certain tasks leave one. */
COLD void explain(struct task_struct *task, struct task *known, struct cpu *cpu, u64 now_ns)
{
	u64 earliest_ns = known->since_ns > cpu->switched_ns ? known->since_ns : cpu->switched_ns;

	if (known->phase == RUNNABLE && cpu->occupant) {
		remark(INFERRED, task, known, now_ns, elapsed(earliest_ns, now_ns));
		end(task, known, earliest_ns);
	} else if (known->phase == BLOCKED || cpu->switched_ns) {
		remark(MISSED_SWITCH, task, known, now_ns, known->since_ns ? elapsed(known->since_ns, now_ns) : 0);
	}
	known->since_ns = 0;
}

INLINE void switch_out(u64 *arguments, struct task_struct *task, u8 letter, struct cpu *cpu, u64 now_ns)
{
	struct task *known = follow(task);

	if (!known)
		return;
	if (known->phase == UNKNOWN)
		stir(task, known, now_ns, 0, 0);
	known->cpu = current_cpu();
	if (known->phase >= RUNNABLE)
		explain(task, known, cpu, now_ns);
	if (letter == 'X') {
		remark(EXITED, task, known, now_ns, 0);
		forget(task);
	} else if (letter == 'R') {
		begin_wait(task, known, PREEMPTION, now_ns);
	} else {
		known->phase = BLOCKED;
		if (sleep_states >> (letter & 63) & 1 && has_cpu(known->cpu) && is_member(task, known)) {
			take_stack(arguments, task, known, cpu, now_ns);
			begin(known, WHAT(SLEEP, letter), now_ns);
		}
	}
}

INLINE void switch_in(struct task_struct *task, u64 now_ns)
{
	struct task *known = follow(task);

	if (!known)
		return;
	if (known->phase == UNKNOWN)
		stir(task, known, now_ns, 0, 0);
	if (known->phase == BLOCKED) {
		remark(MISSED_WAKEUP, task, known, now_ns, 0);
	} else {
		known->cpu = current_cpu();
		if (known->phase == RUNNING)
			remark(MISSED_SWITCH, task, known, now_ns, 0);
	}
	end(task, known, now_ns);
	known->phase = RUNNING;
}

SECTION("raw_tracepoint") int before_sched_switch(u64 *arguments)
{
	if (sleep_states >> (state_letter(arguments[0], arguments[3]) & 63) & 1)
		jump(arguments, &walker, 0);
	return 0;
}

SECTION("tp_btf/sched_switch") int sched_switch(u64 *arguments)
{
	struct task_struct *leaving = (void *)arguments[1], *coming = (void *)arguments[2];
	u8 letter = state_letter(arguments[0], arguments[3]);
	u64 now_ns = monotonic_ns();
	u32 first = 0;
	struct cpu *cpu = map_find(&cpus, &first);

	if (!cpu || !is_open(now_ns)) {
		if (letter == 'X' && !is_over(now_ns))
			forget(leaving);
		return 0;
	}
	switch_out(arguments, leaving, letter, cpu, now_ns);
	switch_in(coming, now_ns);
	cpu->switched_ns = now_ns;
	cpu->occupant = coming->pid;
	return 0;
}

INLINE void wake(struct task_struct *task, u64 cause)
{
	struct task *known = follow(task);
	u64 now_ns;

	/* One that has not left its CPU does not sleep, and one that was preempted on its way to sleep goes on waiting. */
	if (!known || known->phase == RUNNING || known->phase == RUNNABLE || task->pid == current_task()->pid)
		return;
	now_ns = monotonic_ns();
	if (!is_open(now_ns))
		return;
	if (known->phase == UNKNOWN)
		stir(task, known, now_ns, 0, 0);
	end(task, known, now_ns);
	if (cause == BIRTH)
		known->cpu = current_cpu();
	begin_wait(task, known, cause, now_ns);
}

SECTION("tp_btf/sched_wakeup") int sched_wakeup(struct task_struct **arguments)
{
	wake(arguments[0], WAKEUP);
	return 0;
}

SECTION("tp_btf/sched_wakeup_new") int sched_wakeup_new(struct task_struct **arguments)
{
	wake(arguments[0], BIRTH);
	return 0;
}

/* Runs once for each task as the run begins. /proc does not tell a task that runs from one that waits for a CPU. */
SECTION("iter/task") int find_running(struct task_struct **context)
{
	struct task_struct *task = context[1];
	struct task *known;

	if (!task || !HAS_FIELD(task->on_cpu) || !READ(task->on_cpu))
		return 0;
	known = follow(task);
	if (known)
		stir(task, known, window.start_ns, 0, 0);
	return 0;
}
