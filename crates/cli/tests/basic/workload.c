/* Each pair of arguments is a step, and how much of it to do. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

#define SPIN(ms) \
	for (long end = now(CLOCK_THREAD_CPUTIME_ID) + (ms) * 1000000L; now(CLOCK_THREAD_CPUTIME_ID) < end;) \
		for (volatile int i = 0; i < 50000; i++)

__attribute__((noipa)) static void three_quarters(long ms) { SPIN(ms * 3 / 4); }
__attribute__((noipa)) static void one_quarter(long ms) { SPIN(ms / 4); }

static void *calls(void *count)
{
	for (long left = (long)count; left > 0; left--)
		syscall(SYS_getppid);
	return NULL;
}

static void *wait_for_ever(void *unused)
{
	for (;;)
		pause();
	return unused;
}

static void move_to(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof set, &set))
		abort();
}

static void step(const char *name, long count)
{
	pthread_t thread;

	if (!strcmp(name, "split")) {
		for (int round = 0; round < 5; round++) {
			three_quarters(count / 5);
			one_quarter(count / 5);
		}
	} else if (!strcmp(name, "sleeps")) {
		long total = 0, shortest = 0;

		while (count--) {
			long start = now(CLOCK_MONOTONIC), length;

			clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){0, 20000000}, NULL);
			total += length = now(CLOCK_MONOTONIC) - start;
			shortest = shortest && shortest < length ? shortest : length;
		}
		printf("{\"table\":\"slept\",\"total_ns\":%ld,\"min_ns\":%ld}\n", total, shortest);
	} else if (!strcmp(name, "hops")) {
		/* Each call begins on one CPU and returns on the other. */
		while (count--)
			move_to(count % 2);
	} else if (!strcmp(name, "cpu")) {
		move_to(count);
	} else if (!strcmp(name, "calls")) {
		calls((void *)count);
	} else if (!strcmp(name, "thread")) {
		pthread_create(&thread, NULL, calls, (void *)count);
		pthread_join(thread, NULL);
	} else if (!strcmp(name, "child")) {
		if (!fork())
			_exit(!!calls((void *)count));
		wait(NULL);
	} else if (!strcmp(name, "idlers")) {
		while (count--)
			pthread_create(&thread, NULL, wait_for_ever, NULL);
	} else if (!strcmp(name, "stall")) {
		/* The reader is our parent. It sleeps through the calls, so its rings overflow at the very end. */
		pid_t reader = getppid();

		kill(reader, SIGSTOP);
		usleep(50000);
		calls((void *)(count - 1));
		kill(reader, SIGCONT);
	} else if (!strcmp(name, "await")) {
		fputs("ready\n", stderr);
		getchar();
	} else if (!strcmp(name, "exit")) {
		exit(count);
	} else {
		abort();
	}
}

int main(int argc, char **argv)
{
	for (int at = 1; at + 1 < argc; at += 2)
		step(argv[at], atol(argv[at + 1]));
	return 0;
}
