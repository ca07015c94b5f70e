/* Workloads whose threads end by printing the kernel's own account of them. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static long amount;
static int pipe_ends[2];

static long long now_ns(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Moves to the first CPU that is allowed, or the second. */
static void pin(int which)
{
	static cpu_set_t allowed;
	cpu_set_t only;
	int cpu = 0;

	if (!CPU_COUNT(&allowed))
		sched_getaffinity(0, sizeof allowed, &allowed);
	while (!CPU_ISSET(cpu, &allowed) || which--)
		cpu++;
	CPU_ZERO(&only);
	CPU_SET(cpu, &only);
	if (sched_setaffinity(0, sizeof only, &only))
		abort();
}

static struct rusage usage(void)
{
	struct rusage own;

	getrusage(RUSAGE_THREAD, &own);
	return own;
}

static void account(const char *name)
{
	long long run, delay, read_ns;
	FILE *file = fopen("/proc/thread-self/schedstat", "r");

	if (!file || fscanf(file, "%lld %lld", &run, &delay) != 2)
		delay = -1;
	read_ns = now_ns(CLOCK_MONOTONIC);
	printf("{\"table\":\"thread\",\"name\":\"%s\",\"tid\":%d,\"cpu_ns\":%lld,\"delay_ns\":%lld,\"time_ns\":%lld,\"blocked\":%ld}\n",
	       name, gettid(), now_ns(CLOCK_THREAD_CPUTIME_ID), delay, read_ns, usage().ru_nvcsw);
}

static long switches(void)
{
	struct rusage own = usage();

	return own.ru_nvcsw + own.ru_nivcsw;
}

__attribute__((noinline)) void burn(long ms)
{
	long long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000;

	while (now_ns(CLOCK_THREAD_CPUTIME_ID) < end)
		for (volatile int i = 0; i < 100000; i++)
			;
}

__attribute__((noinline)) void nap(long ms)
{
	long blocked = usage().ru_nvcsw;
	long long start = now_ns(CLOCK_MONOTONIC), wall_ns;

	usleep(ms * 1000);
	wall_ns = now_ns(CLOCK_MONOTONIC) - start;
	/* If it is held up for long enough, its timer is due before it has blocked. */
	printf("{\"table\":\"nap\",\"wall_ns\":%lld,\"blocked\":%d}\n", wall_ns, usage().ru_nvcsw > blocked);
}

__attribute__((noinline)) void await_byte(void)
{
	char byte;

	if (read(pipe_ends[0], &byte, 1) != 1)
		abort();
}

__attribute__((noinline)) void send_byte(void)
{
	if (write(pipe_ends[1], "", 1) != 1)
		abort();
}

/* It adds up the steps in which it never left its CPU, and goes on until those are half of the amount. */
static void *spinner(void *name)
{
	long long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + amount * 1000000, unbroken_ns = 0, from_ns = 0;
	long earlier = -1;

	prctl(PR_SET_NAME, name);
	while (now_ns(CLOCK_THREAD_CPUTIME_ID) < end || unbroken_ns <= amount * 500000) {
		long before = switches();
		long long to_ns = now_ns(CLOCK_MONOTONIC);

		if (switches() == earlier)
			unbroken_ns += to_ns - from_ns;
		earlier = before;
		from_ns = to_ns;
		for (volatile int i = 0; i < 10000; i++)
			;
	}
	printf("{\"table\":\"spin\",\"name\":\"%s\",\"unbroken_ns\":%lld}\n", (char *)name, unbroken_ns);
	account(name);
	return NULL;
}

static long long began_ns, ended_ns;
static char worker_path[64];

static void *worker(void *name)
{
	began_ns = now_ns(CLOCK_MONOTONIC);
	prctl(PR_SET_NAME, name);
	for (int i = 0; i < amount; i++) {
		burn(5);
		nap(20);
	}
	sprintf(worker_path, "/proc/self/task/%d", gettid());
	send_byte();
	account(name);
	ended_ns = now_ns(CLOCK_MONOTONIC);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t first, second;

	if (argc != 3 || pipe(pipe_ends))
		return 2;
	amount = atol(argv[2]);
	if (!strcmp(argv[1], "spin")) {
		long long created_ns = now_ns(CLOCK_MONOTONIC);

		pin(0);
		pthread_create(&first, NULL, spinner, "spinner-a");
		pthread_create(&second, NULL, spinner, "spinner-b");
		pthread_join(first, NULL);
		pthread_join(second, NULL);
		/* A thread runs on for a moment after it is joined. */
		usleep(2000);
		printf("{\"table\":\"life\",\"most_ns\":%lld}\n", now_ns(CLOCK_MONOTONIC) - created_ns);
	} else if (!strcmp(argv[1], "work")) {
		long long created_ns = now_ns(CLOCK_MONOTONIC);

		pthread_create(&first, NULL, worker, "worker");
		await_byte();
		pthread_join(first, NULL);
		/* The kernel lets go of the thread a little after it is joined. */
		for (int i = 0; i < 1000 && !access(worker_path, F_OK); i++)
			usleep(1000);
		printf("{\"table\":\"life\",\"least_ns\":%lld,\"most_ns\":%lld}\n", ended_ns - began_ns,
		       now_ns(CLOCK_MONOTONIC) - created_ns);
	} else if (!strcmp(argv[1], "hop")) {
		pin(0);
		prctl(PR_SET_NAME, "hopper");
		for (int i = 1; i <= amount; i++)
			pin(i % 2);
	}
	return 0;
}
