/* Targets that do not hold still. The first argument says how. Each makes a known number of getppid calls. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/sched.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long cpu_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

#define SPIN(us) \
	for (long end = cpu_ns() + (us) * 1000L; cpu_ns() < end;) \
		for (volatile int i = 0; i < 10000; i++)

__attribute__((noipa)) static void *brief(void *unused) { SPIN(300); return unused; }
__attribute__((noipa)) static void steady(long ms) { SPIN(ms * 1000); }

static void calls(long count)
{
	while (count--)
		syscall(SYS_getppid);
}

static void await(void)
{
	fputs("ready\n", stderr);
	getchar();
}

enum { RUNNERS = 8 };
static atomic_int is_released, finished;

/* It hands over to a new thread after its lap, until the release. */
static void *runner(void *lap_us)
{
	pthread_t next;

	pthread_detach(pthread_self());
	usleep((long)lap_us);
	if (is_released) {
		calls(10);
		finished++;
	} else if (pthread_create(&next, NULL, runner, lap_us)) {
		abort();
	}
	return NULL;
}

static void enter(const char *cgroup)
{
	int folder = open(cgroup, O_DIRECTORY), list = openat(folder, "cgroup.procs", O_WRONLY);

	if (write(list, "0", 1) != 1)
		abort();
	close(list);
	close(folder);
}

/* A child that is moved into a cgroup, or born there, and is gone a moment later. */
static void job(const char *cgroup, int is_born_there)
{
	struct clone_args born = { .flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = open(cgroup, O_DIRECTORY) };

	if (!(is_born_there ? syscall(SYS_clone3, &born, sizeof born) : fork())) {
		if (!is_born_there)
			enter(cgroup);
		calls(10);
		usleep(1000);
		_exit(0);
	}
	close(born.cgroup);
	wait(NULL);
}

int main(int argc, char **argv)
{
	const char *how = argv[1];
	pthread_t thread;

	if (!strcmp(how, "calls")) {
		/* After so many milliseconds. */
		usleep(1000 * atol(argv[2]));
		calls(100);
	} else if (!strcmp(how, "steady")) {
		steady(atol(argv[2]));
	} else if (!strcmp(how, "brief")) {
		/* 300 ms in threads that are each shorter than a sampling period, and as much in one. */
		for (int i = 0; i < 1000; i++) {
			pthread_create(&thread, NULL, brief, NULL);
			pthread_join(thread, NULL);
		}
		steady(300);
	} else if (!strcmp(how, "daemon")) {
		/* A child from before the attach is not the target's, and outlives it. */
		if (!fork())
			pause();
		await();
		for (int generation = 0; generation < 2; generation++) {
			if (fork())
				return 0;
			usleep(150000);
		}
		calls(100);
	} else if (!strcmp(how, "relay")) {
		for (long i = 0; i < RUNNERS; i++)
			pthread_create(&thread, NULL, runner, (void *)(atol(argv[2]) * (1 + i)));
		await();
		is_released = 1;
		while (finished < RUNNERS)
			usleep(1000);
	} else if (!strcmp(how, "jobs")) {
		/* Ten jobs, each in a cgroup that is made for it. The name ends in a placeholder for a digit. */
		char *cgroup = argv[2];

		for (int i = 0; i < 10; i++) {
			cgroup[strlen(cgroup) - 1] = '0' + i;
			if (mkdir(cgroup, 0755))
				abort();
			usleep(1000 * atol(argv[3]));
			job(cgroup, i % 2);
			rmdir(cgroup);
		}
	} else if (!strcmp(how, "restart")) {
		job(argv[2], 0);
		if (rmdir(argv[2]) || mkdir(argv[2], 0755))
			abort();
		usleep(300000);
		job(argv[2], 0);
	} else {
		abort();
	}
	return 0;
}
