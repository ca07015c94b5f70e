/* Pairs each exit of a virtual CPU with its next entry. */
#include "sums.h"

/* Where the fields of kvm:kvm_exit lie, or 0. The reason is a kind and a code, of 32 bits each. */
SETTING u64 kind_offset = 0, code_offset = 0, vcpu_offset = 0, guest_ip_offset = 0;
/* The exits of a guest that has nothing to do, which are never slow. */
SETTING u64 idle_reasons[4] = {};

#define vcpu own[0]
#define guest_ip own[1]
#define switches own[2]
#define away_ns own[3]
#define run_delay_ns own[4]
#define left_ns own[5]

INLINE u64 run_delay_of(struct task_struct *task)
{
	return HAS_FIELD(task->sched_info) ? task->sched_info.run_delay : 0;
}

INLINE void abandon(struct task *known, u64 now_ns)
{
	if (known->since_ns)
		note(UNTIMED, known->subject, known->what, now_ns, 0);
	known->since_ns = 0;
}

INLINE int is_idle(u64 what)
{
	return what == idle_reasons[0] || what == idle_reasons[1] || what == idle_reasons[2] || what == idle_reasons[3];
}

/* An exit's `what` has the code in 32 bits, the kind in 8, and then 16 bits of the virtual CPU's number plus one. */
#define REASON(what) ((what) & (1ULL << 40) - 1)

INLINE void begin(void *fields)
{
	struct task_struct *task = current_task();
	struct task *known = follow(task);
	u64 now_ns = monotonic_ns(), kind;

	if (!known || !is_open(now_ns))
		return;
	abandon(known, now_ns);
	known->cpu = current_cpu();
	if (!has_cpu(known->cpu) || !is_member(task, known))
		return;
	kind = READ(*(u8 *)(fields + kind_offset));
	known->vcpu = vcpu_offset ? READ(*(u32 *)(fields + vcpu_offset)) + 1 & 0xffff : 0;
	known->what = WHAT(EXIT, (by_thread ? known->vcpu << 40 : 0) | kind << 32 | READ(*(u32 *)(fields + code_offset)));
	if (than_ns != ~0ULL) {
		known->guest_ip = guest_ip_offset ? READ(*(u64 *)(fields + guest_ip_offset)) : 0;
		known->switches = known->away_ns = 0;
		known->run_delay_ns = run_delay_of(task);
	}
	subject_of(task, known, now_ns);
	known->since_ns = now_ns;
}

/* The reason is not among the raw tracepoint's arguments, so this reads the event's fields.
 * Any result but 1 would hide the event from everybody else who traces it. */
SECTION("tracepoint/kvm/kvm_exit") int kvm_exit(void *fields)
{
	begin(fields);
	return 1;
}

SECTION("raw_tp/kvm_entry") int kvm_entry(void *arguments)
{
	struct task_struct *task = current_task();
	struct task *known = find(task);
	u64 now_ns = monotonic_ns(), length_ns;
	int is_slow;

	if (!known || !known->since_ns || !is_open(now_ns))
		return 0;
	length_ns = elapsed(known->since_ns, now_ns);
	is_slow = length_ns > than_ns && !is_idle(REASON(known->what));
	if (is_slow) {
		known->run_delay_ns = run_delay_of(task) - known->run_delay_ns;
		send(SLOW_RECORD, task, known, now_ns);
	}
	add(is_slow ? SLOW : TIMED, subject_of(task, known, now_ns), known->what, now_ns, length_ns);
	known->since_ns = 0;
	return 0;
}

/* Attached only if the scheduler's share of slow exits is wanted. */
SECTION("tp_btf/sched_switch") int sched_switch(struct task_struct **arguments)
{
	struct task *leaving = find(arguments[1]), *coming = find(arguments[2]);

	if (leaving && leaving->since_ns) {
		leaving->switches++;
		leaving->left_ns = monotonic_ns();
	}
	if (coming && coming->since_ns && coming->switches)
		coming->away_ns += elapsed(coming->left_ns, monotonic_ns());
	return 0;
}

SECTION("tp_btf/sched_process_exit") int sched_process_exit(struct task_struct **arguments)
{
	struct task *known = find(arguments[0]);
	u64 now_ns = monotonic_ns();

	if (known && !is_over(now_ns)) {
		abandon(known, now_ns);
		forget(arguments[0]);
	}
	return 0;
}
