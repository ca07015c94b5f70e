/* Runs the same walkers on a thread that is blocked, and so fires no event.
 *
 * A program can read only the memory of the process that it runs in. So this one runs in the reader, on copies of the
 * target's pages. It asks for those that it lacks, and the reader copies them and runs it again. */
#define MIRRORED
#include "task.h"
#include "walkers.h"

/* `mirror.rs` has the same numbers and words. */
enum { WANTED = 3, PAGE = 4096, MAX_WANTED = 16 };

struct thread {
	u64 tid, switches, thread_pointer, salt, registers[34];
};

struct job {
	struct process process;
	struct thread thread;
};

MAP(ARRAY, u32, struct job, 1) job SECTION(".maps");
/* The processes whose threads are listed. */
MAP(HASH, u64, u64, 1 << 13) listed SECTION(".maps");
/* By a first page's address plus the number of pages: where their copy is, or 0 if they cannot be read. */
MAP(HASH, u64, u64, 1 << 12) copies SECTION(".maps");

static long (*const iterator_write)(void *file, const void *data, u32 size) = (void *)127;

CHECKED_ONCE u64 mirrored(u64 address, u64 size)
{
	struct work *work = work_in(0);
	u64 within = address % PAGE, key = address - within + (within + size + PAGE - 1) / PAGE;

	if (!work || address < PAGE || !size || size > 16 * PAGE)
		return 0;
	u64 *copy = map_find(&copies, &key);

	if (copy)
		return *copy ? *copy + within : 0;
	u64 record[2] = { WANTED, key };

	if (work->pages_wanted++ < MAX_WANTED)
		ring_write(&ring, record, sizeof record, NO_WAKEUP);
	return 0;
}

SECTION("iter/task") int list_threads(void **context)
{
	struct task_struct *task = context[1];
	struct work *work = work_in(0);

	if (!task || !work || !READ(WALKED(task)->mm))
		return 0;
	u64 pid = pid_of(task);

	if (!map_find(&listed, &pid))
		return 0;
	struct thread *thread = (void *)work->variables;

	/* First, so that the registers are no older than the count. */
	thread->switches = READ(WALKED(task)->nvcsw) + READ(WALKED(task)->nivcsw);
	read_registers(work, task, task);
	thread->tid = tid_of(task), thread->thread_pointer = work->thread_pointer, thread->salt = salt_of(task);
	copy_kernel(thread->registers, sizeof thread->registers, work->registers);
	/* The context's first member begins with the file. */
	iterator_write(*(void **)context[0], thread, sizeof *thread);
	return 0;
}

SECTION("raw_tracepoint") int walk_thread(void *context)
{
	u32 zero = 0;
	struct work *work = work_in(0);
	struct job *given = map_find(&job, &zero);

	if (!work || !given)
		return 0;
	copy_kernel(&work->process, sizeof work->process, &given->process);
	copy_kernel(work->registers, sizeof work->registers, given->thread.registers);
	work->thread_pointer = given->thread.thread_pointer, work->salt = given->thread.salt;
	work->pages_wanted = 0, work->capture.time_ns = monotonic_ns();
	begin_capture(work, 0, given->thread.tid);
	walk(work->process.walker, 0);
	if (!work->pages_wanted)
		send_capture(work);
	return 0;
}
