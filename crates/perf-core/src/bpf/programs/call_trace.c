/* Sends a record of each system call, with what its arguments meant when it was made.
 *
 * It takes the target from tasks.h but keeps its own table of threads, since seats need a newer kernel than Linux 5.10.
 * Most kernels allow a chain of functions 512 bytes of stack, and `take_step` has half of that. */
#include "tasks.h"

#include "call_pieces.h"

static long (*const write_sample)(void *context, void *events, u64 flags, void *data, u64 size) = (void *)25;
static long (*const jump_to)(void *context, void *programs, u32 index) = (void *)12;

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct mm_struct {
	unsigned long arg_start, arg_end, env_end;
};
struct signal_struct {
	int nr_threads, group_exit_code;
	u64 sum_sched_runtime;
};
typedef struct {
	unsigned long sig[1];
} sigset_t;
struct sigpending {
	sigset_t signal;
};
struct task_struct___caller {
	struct mm_struct *mm;
	struct signal_struct *signal;
	struct sigpending pending;
	unsigned long nvcsw;
};
struct linux_binprm {
	const char *filename, *interp;
};
#pragma clang attribute pop

#define CALLER(task) ((struct task_struct___caller *)(task))

SETTING u8 argument_places[2][ARGUMENTS] = {};
SETTING u64 number_place = 0;
/* The bit that marks a 32-bit call, in one or the other word of `thread_info`. */
SETTING u64 narrow_status = 0, narrow_flag = 0;
SETTING u64 than_ns = 0, only_failed = 0, takes_stacks = 0, tells_signals = 0;

enum { EINTR = 4, ERESTARTSYS = 512, ERESTART_RESTARTBLOCK = 516, MAX_ERRNO = 4095 };
enum { PLAIN, NEVER_RETURNS, EXECUTES, CLONES, RESUMES, MULTIPLEXES };
/* The stages of records that are no calls. */
enum { SIGNALLED = 9, KILLED };
enum { ENTRY_STEPS = 4, EXIT_STEPS = 3 };

struct plan {
	u32 is_wanted, kind;
	union step at_entry[ENTRY_STEPS], at_exit[EXIT_STEPS];
};

/* For each ABI and number, and last for all higher numbers. */
MAP(ARRAY, u32, struct plan, 3 * NUMBERS + 1) plans SECTION(".maps");

enum { UNSEEN, BETWEEN, SKIPPING, HOLDING };

/* A call waits here for its exit, so that one record tells all and a call that is not wanted never leaves the kernel.
 * The entry of one whose pieces do not fit is sent ahead. */
struct thread {
	u32 phase, tid, pid;
	u8 ignored, unread_steps, runs_script, was_alone;
	int number, resumable;
	u64 sleeps;
	struct call call;
	u8 pieces[384];
};

/* By the address of the task. */
MAP(HASH, u64, struct thread, 1) threads SECTION(".maps");
const struct thread fresh_thread = {};

enum { PROGRAM_ARRAY = 3, EVENT_ARRAY = 4 };
struct {
	int (*type)[EVENT_ARRAY];
	int (*key_size)[4];
	int (*value_size)[4];
} outputs SECTION(".maps");
/* The walker of languages' stacks, once there is one. */
struct {
	int (*type)[PROGRAM_ARRAY];
	int (*max_entries)[1];
	int (*key_size)[4];
	int (*value_size)[4];
} sequel SECTION(".maps");

INLINE u64 process_of(struct task_struct *task)
{
	return pid_namespace ? local_number((u64)READ(READ(task->group_leader)->thread_pid)) : READ(task->tgid);
}

INLINE void number_thread(struct task_struct *task, struct thread *thread)
{
	thread->tid = pid_namespace ? local_number((u64)READ(task->thread_pid)) : READ(task->pid);
	thread->pid = process_of(task);
	/* All who are outside the reader's namespace have the number 0. */
	thread->tid = thread->tid ?: READ(task->pid) | 1U << 31;
}

CHECKED_ONCE int add_thread(u64 task, u32 ignored)
{
	if (!map_find(&threads, &task))
		map_put(&threads, &task, &fresh_thread, ADD_ONLY);
	struct thread *thread = map_find(&threads, &task);

	if (!thread) {
		__sync_fetch_and_add(&counts.lost_tasks, 1);
		return 0;
	}
	number_thread((void *)task, thread);
	thread->ignored = thread->pid == ignored_pid ? IGNORED : ignored;
	return 0;
}

/* Unless the target is some tasks, a thread's entry is made when it is first seen. */
INLINE struct thread *thread_of(u64 task)
{
	struct thread *thread = map_find(&threads, &task);

	if (thread || target == SOME_TASKS || (target == SOME_CGROUPS && !in_cgroups((void *)task)))
		return thread;
	add_thread(task, 0);
	return map_find(&threads, &task);
}

INLINE int is_watched(u64 task, struct thread *thread)
{
	return thread->ignored != IGNORED && has_cpu(current_cpu()) && (target != SOME_CGROUPS || in_cgroups((void *)task));
}

INLINE struct plan *plan_of(u32 abi, u32 number)
{
	u32 index = number < NUMBERS ? abi * NUMBERS + number : 3 * NUMBERS;

	return map_find(&plans, &index);
}

INLINE u32 abi_of(struct task_struct *task)
{
	if (HAS_TYPED_TASK && narrow_status)
		return !!(current_task()->thread_info.status & narrow_status);
	return !!(narrow_status ? READ(task->thread_info.status) & narrow_status : READ(task->thread_info.flags) & narrow_flag);
}

INLINE void read_registers(struct work *work, u64 registers)
{
	copy_kernel(work->registers, 8 * (number_place + 1), (void *)registers);
}

/* Fills in the call from the registers that have been read, and gives its plan. */
INLINE struct plan *begin_call(struct work *work, struct thread *thread, u32 abi, int number)
{
	enum { SUBCALLS = 21 };
	struct plan *plan = plan_of(abi, number);
	struct call *call = &work->call;
	u32 packed[ARGUMENTS];

	if (!plan)
		return 0;
	call->version = VERSION, call->abi = abi, call->stage = ENTERED, call->is_killed = 0, call->size = call->resumed = 0;
	call->number = number, call->thread = thread->tid, call->cpu = current_cpu(), call->pid = thread->pid;
	call->start_ns = call->end_ns = call->values[RESULT] = 0;
#pragma unroll
	for (int i = 0; i < ARGUMENTS; i++)
		call->values[i] = work->registers[argument_places[MASKED(abi, 1)][i] & 63] & (~0ULL >> 32 * abi);
	if (plan->kind == RESUMES)
		call->resumed = thread->resumable;
	if (plan->kind != MULTIPLEXES || call->values[0] >= SUBCALLS || copy_user(packed, sizeof packed, call->values[1]))
		return plan;
	call->abi = SOCKETCALL, call->number = call->values[0];
#pragma unroll
	for (int i = 0; i < ARGUMENTS; i++)
		call->values[i] = packed[i];
	return plan_of(SOCKETCALL, call->number);
}

/* Takes those steps of the entry that `chosen` has a bit for, and gives the bits of those that met an absent page. */
INLINE int take_entry_steps(u32 slot, struct plan *plan, u32 chosen)
{
	int unread = 0;

#pragma unroll
	for (int i = 0; i < ENTRY_STEPS; i++)
		if (plan->at_entry[i].what && chosen >> i & 1)
			unread |= take_step(slot, plan->at_entry[i].word, 0) << i;
	return unread;
}

/* Takes steps of the entry at the exit. A buffer that the call was also given to write to is no longer as it was. */
CHECKED_ONCE int catch_up(u32 slot, u32 chosen)
{
	struct work *work = work_in(slot);
	struct plan *plan = work ? plan_of(work->call.abi, work->call.number) : 0;

	if (!plan)
		return 0;
#pragma unroll
	for (int i = 0; i < ENTRY_STEPS; i++) {
		u64 value = value_of(work, plan->at_entry[i].value), uses = 0;

#pragma unroll
		for (int j = 0; j < EXIT_STEPS; j++)
			uses |= plan->at_exit[j].what > DESCRIPTOR && value_of(work, plan->at_exit[j].value) == value;
		chosen &= ~(uses << i);
	}
	return take_entry_steps(slot, plan, chosen);
}

/* The old program's memory is gone, but the kernel has put its own copy of the path and the arguments on the new
 * stack. It has changed the arguments of a script, and the path of `execveat`. */
CHECKED_ONCE int catch_up_on_exec(u32 slot, u32 chosen, u32 runs_script)
{
	struct mm_struct *space = READ(CALLER(current_address())->mm);
	struct work *work = work_in(slot);
	struct plan *plan = work ? plan_of(work->call.abi, work->call.number) : 0;

#pragma unroll
	for (int i = 0; i < ENTRY_STEPS; i++) {
		if (!plan || !(chosen >> i & 1))
			continue;
		struct piece *piece = next_piece(work);
		union step step = plan->at_entry[i];
		u64 start = READ(space->arg_start);
		int outcome = UNREAD;

		piece->value = step.value, piece->flags = 0;
		if (step.what == STRING && step.value == 0)
			outcome = copy_string(piece, READ(space->env_end));
		else if (step.what == STRINGS && !runs_script)
			outcome = copy_bytes(piece, start, READ(space->arg_end) - start, LONGEST_PATH - 1);
		if (outcome == COPIED)
			keep_piece(work, piece);
	}
	return 0;
}

INLINE int is_alone(u64 task)
{
	return READ(READ(CALLER(task)->signal)->nr_threads) == 1;
}

/* A process adds up the time of its threads as they end. */
INLINE int was_always_alone(u64 task)
{
	return is_alone(task) && !READ(READ(CALLER(task)->signal)->sum_sched_runtime);
}

/* It does not return if there is a sequel. */
INLINE void send_call(void *context, struct call *call, u64 room)
{
	const u64 this_cpu = ~0U;
	u64 size = sizeof *call + call->size;

	__asm__ volatile("" : "+r"(size));
	if (size <= sizeof *call + room && !write_sample(context, &outputs, this_cpu, call, size) && takes_stacks)
		jump_to(context, &sequel, 0);
}

SECTION("raw_tracepoint") int on_sys_enter(u64 *context)
{
	enum { SLOT = 0 };
	u64 task = current_address();
	struct thread *thread = thread_of(task);

	/* What was held at the end stays for the reader to find. */
	if (!thread || window.state != OPEN || (thread->phase == HOLDING && is_over(monotonic_ns())))
		return 0;
	u32 abi = abi_of((void *)task);
	struct plan *plan = plan_of(abi, context[1]);
	struct work *work = work_in(SLOT);

	thread->phase = SKIPPING;
	if (plan && plan->kind != RESUMES)
		thread->number = context[1];
	else
		thread->number = thread->resumable - 1;
	if (!plan || !plan->is_wanted || !work || !is_watched(task, thread) || (thread->ignored && plan->kind != EXECUTES))
		return 0;
	read_registers(work, context[0]);
	plan = begin_call(work, thread, abi, context[1]);
	if (!plan || !plan->is_wanted)
		return 0;
	thread->unread_steps = take_entry_steps(SLOT, plan, ~0);
	if (thread->unread_steps)
		thread->sleeps = READ(CALLER(task)->nvcsw), thread->was_alone = is_alone(task);
	struct call *call = &work->call;
	u64 size = call->size;

	call->start_ns = monotonic_ns();
	if (plan->kind == NEVER_RETURNS) {
		call->stage = NEVER_RETURNED;
		if (!than_ns && !only_failed)
			send_call(context, call, sizeof work->pieces);
		return 0;
	}
	__asm__ volatile("" : "+r"(size));
	/* After an exec, the stack that made it is gone. */
	if (size > sizeof thread->pieces || (takes_stacks && plan->kind == EXECUTES)) {
		thread->call = *call;
		thread->call.size = 0, thread->call.stage = RETURNED_APART, thread->phase = HOLDING;
		if (thread->ignored)
			call->stage = TRIED;
		send_call(context, call, sizeof work->pieces);
		return 0;
	}
	thread->call = *call;
	if (size)
		copy_kernel(thread->pieces, size, work->pieces);
	thread->phase = HOLDING;
	return 0;
}

/* For a call that began before the run, or that seccomp has answered. The registers still hold its arguments. */
CHECKED_ONCE int begin_at_exit(u32 slot, u64 registers, s64 result, u32 stage)
{
	u64 task = current_address();
	struct thread *thread = map_find(&threads, &task);
	struct work *work = work_in(slot);

	if (!thread || !work || !is_watched(task, thread))
		return 0;
	read_registers(work, registers);
	int number = work->registers[number_place & 63];
	struct plan *plan = begin_call(work, thread, abi_of((void *)task), number);

	/* A new thread begins by returning from its parent's call, and a new program has other registers. */
	if (number == -1 || !plan || !plan->is_wanted || ((plan->kind == CLONES || plan->kind == EXECUTES) && !result))
		return 0;
	work->call.stage = stage;
	return 1;
}

INLINE int is_interrupted(s64 result)
{
	return result == -EINTR || (result <= -ERESTARTSYS && result >= -ERESTART_RESTARTBLOCK);
}

SECTION("raw_tracepoint") int on_sys_exit(u64 *context)
{
	enum { SLOT = 1, KILL_SIGNAL = 1 << 8 };
	u64 task = current_address();
	struct thread *thread = thread_of(task);

	if (!thread || window.state != OPEN)
		return 0;
	u64 phase = thread->phase, now_ns = phase == SKIPPING ? 0 : monotonic_ns();
	s64 result = context[1];

	if (now_ns >= window.end_ns)
		return 0;
	thread->phase = BETWEEN;
	if (result == -ERESTART_RESTARTBLOCK)
		thread->resumable = phase >= SKIPPING ? thread->number + 1 : 0;
	if (phase == SKIPPING || thread->ignored)
		return 0;
	/* What a signal handler returns to in a 32-bit program has lost its sign. */
	if (phase == HOLDING && thread->call.stage == ENTERED &&
	    (now_ns - thread->call.start_ns < than_ns || (only_failed && (u32)result < -MAX_ERRNO)))
		return 0;
	struct plan *plan = plan_of(thread->call.abi, thread->call.number);

	if (phase == HOLDING) {
		thread->call.end_ns = now_ns, thread->call.values[RESULT] = result;
		if (thread->call.stage == ENTERED)
			thread->call.stage = RETURNED;
		/* Most calls have nothing to add. */
		if (plan && !thread->unread_steps && !is_interrupted(result) && (result < 0 || !plan->at_exit[0].what)) {
			send_call(context, &thread->call, sizeof thread->pieces);
			return 0;
		}
	}
	struct work *work = work_in(SLOT);

	if (!work)
		return 0;
	struct call *call = &work->call;
	u64 size = thread->call.size, unread = 0;

	__asm__ volatile("" : "+r"(size));
	if (phase == HOLDING && size <= sizeof thread->pieces) {
		*call = thread->call;
		if (size)
			copy_kernel(work->pieces, size, thread->pieces);
		unread = thread->unread_steps;
	} else if (!begin_at_exit(SLOT, context[0], result, phase == BETWEEN ? REFUSED : BEGUN_EARLIER)) {
		return 0;
	} else if (phase == BETWEEN || was_always_alone(task)) {
		catch_up(SLOT, ~0);
	}
	plan = plan_of(call->abi, call->number);
	if (!plan)
		return 0;
	call->end_ns = now_ns, call->values[RESULT] = result;
	/* The kernel has read the absent page by now. While the thread slept, another may have used the buffer again. */
	if (unread && plan->kind == EXECUTES && !result)
		catch_up_on_exec(SLOT, unread, thread->runs_script);
	else if (unread && (thread->was_alone || thread->sleeps == READ(CALLER(task)->nvcsw)))
		catch_up(SLOT, unread);
	if (is_interrupted(result))
		call->is_killed = !!(READ(CALLER(task)->pending.signal.sig[0]) & KILL_SIGNAL);
#pragma unroll
	for (int i = 0; i < EXIT_STEPS; i++)
		if (plan->at_exit[i].what && result >= 0)
			take_step(SLOT, plan->at_exit[i].word, AT_EXIT);
	send_call(context, call, sizeof work->pieces);
	return 0;
}

/* The head of `siginfo_t` on a 64-bit machine. A fault has its address in place of the two ids. */
struct signal_head {
	int number, error, code, padding;
	u64 ids;
	u32 status, unused;
};

SECTION("raw_tracepoint") int on_signal_deliver(u64 *context)
{
	enum { CHILD_SIGNAL = 17, SIGNAL_BITS = 0x7f };
	u64 task = current_address(), now_ns = monotonic_ns();
	struct thread *thread = tells_signals ? thread_of(task) : 0;

	if (!thread || window.state != OPEN || now_ns >= window.end_ns || thread->ignored || !is_watched(task, thread))
		return 0;
	struct call call = { .version = VERSION, .stage = SIGNALLED, .number = context[0], .thread = thread->tid };
	struct signal_head head;

	call.cpu = current_cpu(), call.pid = thread->pid, call.start_ns = now_ns;
	if (context[1]) {
		copy_kernel(&head, sizeof head, (void *)context[1]);
		call.values[0] = head.code, call.values[1] = head.ids;
		/* Other signals have a value of the program's there. */
		call.values[2] = call.number == CHILD_SIGNAL && head.code > 0 ? head.status : 0;
		copy_kernel(&call.values[3], 8, (void *)context[2]);
	} else {
		/* Whatever ends a process, the kernel tells its threads of SIGKILL. `exit_group` and an exec leave no signal here. */
		call.stage = KILLED, call.number = READ(READ(CALLER(task)->signal)->group_exit_code) & SIGNAL_BITS;
	}
	if (call.number)
		send_call(context, &call, 0);
	return 0;
}

/* A copy is a plain number to the verifier. */
INLINE u64 address_in(struct task_struct **pointer)
{
	return (u64)READ(*pointer);
}

/* Runs once for each task that there is, after the other programs are attached. */
SECTION("iter/task") int find_threads(struct task_struct **context)
{
	enum { EXITING = 4 };
	struct task_struct *task = context[1];

	if (!task)
		note_readers_root();
	else if (target == SOME_TASKS && !(task->flags & EXITING) && is_named_task(task))
		add_thread(address_in(&task), starts_on_exec ? IGNORED_UNTIL_EXEC : 0);
	return 0;
}

SECTION("raw_tracepoint") int on_task_newtask(u64 *context)
{
	u64 parent = current_address(), child = context[0];

	if (is_over(monotonic_ns()))
		return 0;
	/* An earlier task at this address may have died as it was being found. */
	map_remove(&threads, &child);
	if (target != SOME_TASKS)
		return 0;
	struct thread *known = map_find(&threads, &parent);

	if (known ? known->ignored != IGNORED : window.state == BEFORE && is_named(PROCESS(process_of((void *)parent))))
		add_thread(child, 0);
	return 0;
}

SECTION("raw_tracepoint") int on_sched_process_exec(u64 *context)
{
	u64 task = context[0];
	struct linux_binprm *program = (void *)context[2];
	struct thread *thread = map_find(&threads, &task);

	if (!thread)
		return 0;
	number_thread((void *)task, thread);
	thread->runs_script = READ(program->interp) != READ(program->filename);
	if (thread->ignored == IGNORED_UNTIL_EXEC)
		thread->ignored = 0;
	return 0;
}

SECTION("raw_tracepoint") int on_sched_process_exit(u64 *context)
{
	u64 task = context[0];

	if (!is_over(monotonic_ns()))
		map_remove(&threads, &task);
	return 0;
}
