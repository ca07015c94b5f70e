/* Pairs the entry and the exit of each system call. */
#include "sums.h"

enum { PLAIN, NEVER_RETURNS, EXECUTES, SIGNAL_RETURN, RESUMES };
enum { EINTR = 4, MAX_ERRNO = 4095, TRAPPED, NUMBERS = 512, ARGUMENTS = 6 };

/* For the machine's own calls, and then for those of 32-bit programs. */
SETTING u8 call_kinds[2 * NUMBERS] = {};
SETTING u8 argument_places[2][ARGUMENTS] = {};
SETTING u64 number_place = 0;
/* The bit that marks a 32-bit call, in one or the other word of `thread_info`. */
SETTING u64 narrow_status = 0, narrow_flag = 0;

/* A call's `what` has its number in 32 bits, then this bit, and from bit 40 its error. */
#define NARROW (1ULL << 32)
#define FAILED(error) ((u64)(error) << 40)

/* A task's phase is the call that it made, which for a resumed one is not the call that it counts as.
 * Or it is one of these: in a call that does not count, and between two calls. */
enum { UNCOUNTED = 1, BETWEEN };
#define interrupted own[8]
#define interrupted_arguments own[9]

INLINE u8 kind_of(u64 call)
{
	return (u32)call < NUMBERS ? call_kinds[MASKED(call | call >> 32 << 9, 2 * NUMBERS - 1)] : PLAIN;
}

/* No program sees these results. Whether the call fails or is made again is decided later. */
INLINE int is_interruption(s64 result)
{
	return (result >= -514 && result <= -512) || result == -516;
}

/* Keeps the arguments in the task's entry, and gives a digest of them. */
COLD u64 read_arguments(struct task *known, u64 *registers, u64 call)
{
	u64 digest = 0;

#pragma unroll
	for (int i = 0; i < ARGUMENTS; i++) {
		u64 value = READ(registers[argument_places[MASKED(call >> 32, 1)][i]]);

		known->own[i] = call & NARROW ? (u32)value : value;
		digest = mix(digest, known->own[i]);
	}
	return digest;
}

INLINE u64 narrowness(struct task_struct *task)
{
	return (narrow_status ? task->thread_info.status & narrow_status : task->thread_info.flags & narrow_flag) ? NARROW : 0;
}

SECTION("tp_btf/sys_enter") int sys_enter(u64 *arguments)
{
	struct task_struct *task = current_task();
	struct task *known = follow(task);
	void *registers = (void *)arguments[0];
	u64 call = WHAT(CALL, (u32)arguments[1]), what, now_ns;
	u8 kind;

	if (!known)
		return 0;
	now_ns = monotonic_ns();
	if (!is_open(now_ns))
		return 0;
	if (!known->phase)
		stir(task, known, now_ns, 0, 0);
	if (some_cpus || than_ns != ~0ULL)
		known->cpu = current_cpu();
	if (!is_member(task, known) || !has_cpu(known->cpu)) {
		known->phase = UNCOUNTED;
		return 0;
	}
	call |= narrowness(task);
	kind = kind_of(call);
	what = call;
	if (known->since_ns)
		note(UNANSWERED, 0, known->what, now_ns, 0);
	/* A handler may make the same call, but hardly with the same six registers. */
	if (known->interrupted &&
	    (kind == RESUMES ||
	     (known->interrupted == call && known->interrupted_arguments == read_arguments(known, registers, call)))) {
		what = known->interrupted;
		known->interrupted = 0;
		note(RESTARTED, subject_of(task, known, now_ns), what, now_ns, 0);
	}
	if (kind == NEVER_RETURNS) {
		note(UNTIMED, subject_of(task, known, now_ns), what, now_ns, 0);
		now_ns = 0;
	} else if (kind != PLAIN && than_ns != ~0ULL) {
		/* Other calls leave their arguments in the registers, to be read only if they are wanted. */
		read_arguments(known, registers, call);
	}
	known->phase = call;
	known->what = what;
	known->since_ns = now_ns;
	return 0;
}

INLINE void send_slow(struct task_struct *task, struct task *known, u64 *arguments, u64 now_ns)
{
	if (kind_of(known->phase) == PLAIN)
		read_arguments(known, (void *)arguments[0], known->phase);
	known->own[ARGUMENTS] = arguments[1];
	known->own[ARGUMENTS + 1] = (u64)current_cpu() << 32 | (u32)known->phase;
	send(SLOW_RECORD, task, known, now_ns);
}

/* A call that seccomp answers has no entry. On x86, one that it traps has its own number for a result. */
COLD void refuse(struct task_struct *task, struct task *known, u64 *registers, s64 result, u64 now_ns)
{
	int number = READ(registers[number_place]);
	u64 error = narrow_status && result == number ? TRAPPED : result < 0 && result >= -MAX_ERRNO ? -result : 0;

	if (number >= 0 && is_member(task, known) && has_cpu(current_cpu()))
		note(REFUSED, subject_of(task, known, now_ns),
		     WHAT(CALL, number) | narrowness(task) | FAILED(is_interruption(result) ? 0 : error), now_ns, 0);
}

SECTION("tp_btf/sys_exit") int sys_exit(u64 *arguments)
{
	struct task_struct *task = current_task();
	struct task *known = follow(task);
	s64 result = arguments[1];
	u64 now_ns, length_ns, subject, error = 0;

	if (!known)
		return 0;
	now_ns = monotonic_ns();
	if (!is_open(now_ns))
		return 0;
	if (!known->since_ns) {
		if (known->phase == BETWEEN)
			refuse(task, known, (void *)arguments[0], result, now_ns);
		else if (!known->phase)
			stir(task, known, now_ns, 1, result);
		known->phase = BETWEEN;
		return 0;
	}
	length_ns = elapsed(known->since_ns, now_ns);
	subject = subject_of(task, known, now_ns);
	if (kind_of(known->phase) == SIGNAL_RETURN) {
		/* The result is that of the call which the signal broke off. A 32-bit one comes without its sign. */
		if ((int)result == -EINTR && known->interrupted) {
			note(FAILED_LATER, subject, known->interrupted | FAILED(EINTR), now_ns, 0);
			known->interrupted = 0;
		}
	} else if (is_interruption(result)) {
		known->interrupted = known->what;
		known->interrupted_arguments = read_arguments(known, (void *)arguments[0], known->phase);
	} else if (result < 0 && result >= -MAX_ERRNO) {
		error = -result;
		if (error == EINTR)
			known->interrupted = 0;
	}
	if (length_ns > than_ns)
		send_slow(task, known, arguments, now_ns);
	add(length_ns > than_ns ? SLOW : TIMED, subject, known->what | FAILED(error), now_ns, length_ns);
	known->since_ns = 0;
	known->phase = BETWEEN;
	return 0;
}

SECTION("tp_btf/sched_process_exit") int sched_process_exit(struct task_struct **arguments)
{
	struct task *known = find(arguments[0]);
	u64 now_ns = monotonic_ns();

	if (!known || is_over(now_ns))
		return 0;
	if (known->since_ns)
		note(UNANSWERED, 0, known->what, now_ns, 0);
	forget(arguments[0]);
	return 0;
}
