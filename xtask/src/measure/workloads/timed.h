/* The main function of a workload: pins the process, runs work(count), and reports the time it took. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void work(long count);

static long long now_ns(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int argc, char **argv)
{
	long count = argc > 1 ? atol(argv[1]) : DEFAULT_COUNT;
	cpu_set_t only;

	CPU_ZERO(&only);
	CPU_SET(WORKLOAD_CPU, &only);
	if (sched_setaffinity(0, sizeof only, &only)) {
		perror("the benchmarks need two CPUs");
		return 1;
	}

	long long wall = now_ns(CLOCK_MONOTONIC), cpu = now_ns(CLOCK_PROCESS_CPUTIME_ID);
	work(count);
	wall = now_ns(CLOCK_MONOTONIC) - wall;
	cpu = now_ns(CLOCK_PROCESS_CPUTIME_ID) - cpu;
	printf("{\"table\":\"workload\",\"count\":%ld,\"wall_ns\":%lld,\"cpu_ns\":%lld}\n", count, wall, cpu);
	return 0;
}
