/* Programs with one planted cause each: planted NAME [MILLISECONDS [FILE]].
 *
 * Each measures its own critical path with the kernel's clocks, and prints the shares as the table "truth". */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NAMED __attribute__((noinline, noclone))
#define CHECK(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

enum { CPU, SYSCALL, FAULT, QUEUE, THROTTLE, IO, LOCK, SLEEP, KINDS };
static const char *const kinds[] = { "cpu", "syscall", "page-fault", "run-queue", "throttle", "io", "lock", "sleep" };
static double *truth, length;
static const char *file;
static volatile int stop;

static inline __attribute__((always_inline)) double clock_ms(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}
#define now() clock_ms(CLOCK_MONOTONIC)

struct times { double wall, cpu, queue; };

static struct times times(void)
{
	char text[96] = "";
	double queue = 0;
	int stat = open("/proc/thread-self/schedstat", O_RDONLY);
	CHECK(read(stat, text, sizeof text - 1) > 0 && sscanf(text, "%*f %lf", &queue) == 1);
	close(stat);
	return (struct times){ now(), clock_ms(CLOCK_THREAD_CPUTIME_ID), queue / 1e6 };
}

/* Books this thread's time since `from`: on a CPU, waiting for one, and the rest. */
static void book(struct times from, int on, int queued, int off)
{
	struct times to = times();
	double cpu = to.cpu - from.cpu, queue = to.queue - from.queue;
	truth[on] += cpu;
	truth[queued] += queue;
	truth[off] += to.wall - from.wall - cpu - queue;
}
#define PHASE(on, off, work) do { struct times from = times(); work; book(from, on, QUEUE, off); } while (0)
#define FOR_MS(ms) for (double end = now() + (ms); now() < end;)
#define BURN(ms) FOR_MS(ms) for (volatile int i = 0; i < 20000; i++)

NAMED void hot_loop(double ms) { BURN(ms); }
NAMED void decoy_loop(void) { while (!stop) BURN(1); }
/* The way into and out of a call, some 20 ns, is sampled as user time. With calls of a few microseconds that is under 1%. */
static char random_bytes[1024];
NAMED void call_storm(double ms) { FOR_MS(ms) for (int i = 0; i < 200; i++) syscall(SYS_getrandom, random_bytes, sizeof random_bytes, 0); }
NAMED void stray_sleep(double ms) { FOR_MS(ms) usleep(20000); }
NAMED void touch_pages(char *pages, long size) { for (long at = 0; at < size; at += 4096) pages[at] = 1; }

NAMED void copy_storm(double ms)
{
	/* So large that the loop around the call takes no share worth counting. */
	static char buffer[1 << 21];
	int zero = open("/dev/zero", O_RDONLY);
	FOR_MS(ms) CHECK(read(zero, buffer, sizeof buffer) > 0);
}

NAMED void write_journal(double ms)
{
	static char block[1 << 16] __attribute__((aligned(4096)));
	int journal = open(file, O_WRONLY | O_CREAT | O_DIRECT | O_DSYNC, 0600);
	CHECK(journal >= 0);
	FOR_MS(ms) CHECK(pwrite(journal, block, sizeof block, 0) > 0);
}

static void compute(double ms) { PHASE(CPU, CPU, hot_loop(ms)); }
static void call(double ms) { PHASE(SYSCALL, SYSCALL, call_storm(ms)); }
static void copy(double ms) { PHASE(SYSCALL, SYSCALL, copy_storm(ms)); }
static void nap(double ms) { PHASE(SYSCALL, SLEEP, stray_sleep(ms)); }
static void flush(double ms) { PHASE(SYSCALL, IO, write_journal(ms)); }

static void fault(double ms)
{
	const long size = 16 << 20;
	FOR_MS(ms) {
		char *pages = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		madvise(pages, size, MADV_NOHUGEPAGE);
		PHASE(FAULT, FAULT, touch_pages(pages, size));
		PHASE(SYSCALL, SYSCALL, munmap(pages, size));
	}
}

static void pin(void)
{
	cpu_set_t set;
	int first = 0;
	sched_getaffinity(0, sizeof set, &set);
	while (!CPU_ISSET(first, &set))
		first++;
	CPU_ZERO(&set);
	CPU_SET(first, &set);
	CHECK(!sched_setaffinity(0, sizeof set, &set));
}

/* Real-time priority keeps the load of the rest of the machine out of a program's shares. */
static void shield(int priority)
{
	sched_setscheduler(0, priority ? SCHED_FIFO : SCHED_OTHER, &(struct sched_param){ priority });
}

struct job { void (*work)(double); const char *name; };

static void *run_job(void *argument)
{
	struct job *job = argument;
	prctl(PR_SET_NAME, job->name);
	shield(2);
	job->work(length);
	return 0;
}

static pthread_t start(void (*work)(double), const char *name)
{
	struct job *job = malloc(sizeof *job);
	pthread_t thread;
	*job = (struct job){ work, name };
	CHECK(!pthread_create(&thread, 0, run_job, job));
	return thread;
}

static void hog(double ms) { shield(0); pin(); prctl(PR_SET_NAME, "hog"); puts("ready"); fflush(stdout); hot_loop(ms); }
static void crowded(double ms) { shield(0); pin(); compute(ms); }
static void throttled(double ms) { shield(0); struct times from = times(); hot_loop(ms); book(from, CPU, THROTTLE, THROTTLE); }

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
static int turns;

NAMED void update_ledger(int sleeps)
{
	pthread_mutex_lock(&mutex);
	if (sleeps)
		usleep(4000);
	else
		BURN(4);
	pthread_mutex_unlock(&mutex);
}

/* The path is that of the last to finish, whose figures are written last. */
static void contend(double ms)
{
	struct times from = times();
	for (int turn = 0; turn < turns; turn++)
		update_ledger(0);
	memset(truth, 0, KINDS * sizeof *truth);
	book(from, CPU, QUEUE, LOCK);
}

static void convoy(double ms)
{
	pthread_t threads[4];
	turns = ms / 4 / 4;
	for (int i = 0; i < 4; i++)
		threads[i] = start(contend, "teller");
	for (int i = 0; i < 4; i++)
		pthread_join(threads[i], 0);
}

static void hold_asleep(double ms) { pthread_mutex_lock(&mutex); stop = 1; stray_sleep(ms); pthread_mutex_unlock(&mutex); }

static void behind_sleeper(double ms)
{
	pthread_t holder = start(hold_asleep, "holder");
	while (!stop)
		usleep(100);
	PHASE(CPU, LOCK, update_ledger(1));
	pthread_join(holder, 0);
}

NAMED void lock_file(int lock) { CHECK(!flock(lock, LOCK_EX)); }

static void file_lock(double ms)
{
	int held = open(file, O_RDWR | O_CREAT, 0600);
	lock_file(held);
	if (!fork()) {
		stray_sleep(ms);
		_exit(0);
	}
	close(held);
	PHASE(CPU, LOCK, lock_file(open(file, O_RDWR)));
	wait(0);
}

/* The parent reads what a child process sends as it works. */
static void read_from_child(void (*work)(double), double ms, int ends[2])
{
	char byte;
	if (!fork()) {
		prctl(PR_SET_NAME, "producer");
		FOR_MS(ms) {
			work(ms / 10);
			CHECK(write(ends[1], "x", 1) == 1);
		}
		_exit(0);
	}
	close(ends[1]);
	while (read(ends[0], &byte, 1) == 1) {}
	wait(0);
}

static void slow_child(double ms) { int ends[2]; CHECK(!pipe(ends)); read_from_child(compute, ms, ends); }
static void sleepy_child(double ms) { int ends[2]; CHECK(!pipe(ends)); read_from_child(nap, ms, ends); }

static void slow_peer(double ms)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	socklen_t size = sizeof address;
	int listener = socket(AF_INET, SOCK_STREAM, 0), ends[2] = { socket(AF_INET, SOCK_STREAM, 0) };
	CHECK(!bind(listener, (void *)&address, size) && !listen(listener, 1));
	CHECK(!getsockname(listener, (void *)&address, &size) && !connect(ends[0], (void *)&address, size));
	ends[1] = accept(listener, 0, 0);
	read_from_child(compute, ms, ends);
}

NAMED void await_work(double ms)
{
	pthread_mutex_lock(&mutex);
	while (!stop)
		pthread_cond_wait(&never, &mutex);
	pthread_mutex_unlock(&mutex);
}

NAMED void poll_for_work(double ms) { while (!stop) usleep(5000); }
static void decoy(double ms) { shield(0); decoy_loop(); }

static void beside_pool(void (*work)(double))
{
	pthread_t pool[12];
	for (int i = 0; i < 12; i++)
		pool[i] = start(i < 10 ? await_work : poll_for_work, "pool");
	pthread_join(start(work, "worker"), 0);
	pthread_mutex_lock(&mutex);
	stop = 1;
	pthread_mutex_unlock(&mutex);
	pthread_cond_broadcast(&never);
	for (int i = 0; i < 12; i++)
		pthread_join(pool[i], 0);
}

static volatile sig_atomic_t interrupted;
static void interrupt(int signal) { interrupted = 1; }

/* SIGINT ends it early. */
static void work_and_nap(double ms)
{
	signal(SIGINT, interrupt);
	FOR_MS(ms) {
		if (interrupted)
			break;
		compute(10);
		nap(15);
	}
}

static void idle_pool(double ms) { beside_pool(compute); }
static void pool_and_naps(double ms) { beside_pool(work_and_nap); }
static void busy_bystander(double ms) { pthread_t other = start(decoy, "decoy"); nap(ms); stop = 1; pthread_join(other, 0); }

static void (*errand)(double);
static void run_errand(double ms)
{
	pthread_join(start(errand, "worker"), 0);
	pthread_mutex_lock(&mutex);
	stop = 1;
	pthread_cond_signal(&finished);
	pthread_mutex_unlock(&mutex);
}

/* The main thread waits for a foreman, who waits for a worker. With `timeouts` it looks up now and then, once slowly. */
static void delegate(void (*work)(double), int timeouts)
{
	struct timespec until;
	errand = work;
	pthread_detach(start(run_errand, "foreman"));
	pthread_mutex_lock(&mutex);
	for (int look = 0; !stop; look++) {
		if (look == 6)
			FOR_MS(2) {}
		clock_gettime(CLOCK_REALTIME, &until);
		until.tv_nsec += 70000000;
		until.tv_sec += until.tv_nsec / 1000000000 + (timeouts ? 0 : 60);
		until.tv_nsec %= 1000000000;
		pthread_cond_timedwait(&finished, &mutex, &until);
	}
}

static void worker_on_disk(double ms) { delegate(flush, 0); }
static void impatient(double ms) { delegate(call, 1); }
static void mix_cpu_sleep(double ms) { for (int i = 0; i < 3; i++) { compute(ms * .22); nap(ms * .1); } }
static void mix_sleep_call_cpu(double ms) { nap(ms * .5); call(ms * .3); compute(ms * .2); }
static void mix_fault_cpu_disk(double ms) { fault(ms * .6); compute(ms * .2); flush(ms * .2); }

#define PROGRAM(name) { name, #name }
static const struct job programs[] = {
	PROGRAM(compute), PROGRAM(call), PROGRAM(copy), PROGRAM(fault), PROGRAM(nap), PROGRAM(flush),
	PROGRAM(hog), PROGRAM(crowded), PROGRAM(throttled), PROGRAM(convoy), PROGRAM(behind_sleeper),
	PROGRAM(file_lock), PROGRAM(slow_child), PROGRAM(sleepy_child), PROGRAM(slow_peer), PROGRAM(idle_pool),
	PROGRAM(pool_and_naps), PROGRAM(busy_bystander), PROGRAM(worker_on_disk), PROGRAM(impatient),
	PROGRAM(mix_cpu_sleep), PROGRAM(mix_sleep_call_cpu), PROGRAM(mix_fault_cpu_disk),
};

int main(int argc, char **argv)
{
	double all = 0;
	shield(3);
	length = argc > 2 ? atof(argv[2]) : 600;
	file = argc > 3 ? argv[3] : 0;
	truth = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (size_t i = 0; i < sizeof programs / sizeof *programs; i++)
		if (!strcmp(programs[i].name, argv[1]))
			programs[i].work(length);
	for (int kind = 0; kind < KINDS; kind++)
		all += truth[kind];
	printf("{\"table\":\"truth\"");
	for (int kind = 0; kind < KINDS; kind++)
		printf(",\"%s\":%.4f", kinds[kind], all ? truth[kind] / all : 0);
	puts("}");
	return 0;
}
