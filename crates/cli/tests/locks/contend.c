/* `contend turns`: for each kind of lock, wait_KIND sleeps on it ROUNDS times while hold_KIND keeps it for HOLD_US. It
 * prints what the waiter's own clock saw. Meanwhile a pool waits for work in every usual way.
 * `contend stuck KIND,...`: one wait for each, which a line on standard input ends. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 5, HOLD_US = 4000 };

static pthread_mutex_t mutex, pi, *shared;
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static char path[] = "/tmp/contend-XXXXXX";
static int is_stuck, go[2], done[2];
static __thread int file;
static struct {
	volatile int tid, is_trying;
	long long waited_ns;
} *waiter;

static long long now_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void tell(int *pipe)
{
	if (write(pipe[1], "", 1) != 1)
		abort();
}

static void hear(int descriptor)
{
	char byte;

	if (read(descriptor, &byte, 1) < 0)
		abort();
}

static int is_asleep(int tid)
{
	char text[256];

	sprintf(text, "/proc/%d/stat", tid);
	int stat = open(text, O_RDONLY), len = read(stat, text, sizeof text - 1);

	close(stat);
	text[len] = 0;
	return strrchr(text, ')')[2] == 'S';
}

static void keep(void)
{
	tell(go);
	while (!waiter->is_trying || !is_asleep(waiter->tid))
		usleep(200);
	if (is_stuck) {
		puts("ready");
		fflush(stdout);
		hear(0);
	}
	usleep(HOLD_US);
}

static void range(int command, int type)
{
	struct flock lock = { .l_type = type, .l_start = 10, .l_len = 5 };

	if (fcntl(file, command, &lock))
		abort();
}

#define KIND(name, hold, wait, leave)                      \
	__attribute__((noinline)) void hold_##name(void)   \
	{                                                  \
		hold, keep(), leave;                       \
		hear(done[0]);                             \
	}                                                  \
	__attribute__((noinline)) void wait_##name(void)   \
	{                                                  \
		long long start_ns = now_ns();             \
		waiter->is_trying = 1;                     \
		wait;                                      \
		waiter->waited_ns += now_ns() - start_ns;  \
		waiter->is_trying = 0;                     \
		leave, tell(done);                         \
	}
KIND(mutex, pthread_mutex_lock(&mutex), pthread_mutex_lock(&mutex), pthread_mutex_unlock(&mutex))
KIND(pi, pthread_mutex_lock(&pi), pthread_mutex_lock(&pi), pthread_mutex_unlock(&pi))
KIND(shared, pthread_mutex_lock(shared), pthread_mutex_lock(shared), pthread_mutex_unlock(shared))
KIND(reader, pthread_rwlock_wrlock(&rwlock), pthread_rwlock_rdlock(&rwlock), pthread_rwlock_unlock(&rwlock))
KIND(writer, pthread_rwlock_rdlock(&rwlock), pthread_rwlock_wrlock(&rwlock), pthread_rwlock_unlock(&rwlock))
KIND(flock, flock(file, LOCK_EX), flock(file, LOCK_EX), flock(file, LOCK_UN))
KIND(posix, range(F_SETLK, F_WRLCK), range(F_SETLKW, F_WRLCK), range(F_SETLK, F_UNLCK))
KIND(ofd, range(F_OFD_SETLK, F_WRLCK), range(F_OFD_SETLKW, F_RDLCK), range(F_OFD_SETLK, F_UNLCK))

#define ROW(name, forks) { #name, hold_##name, wait_##name, forks }
static struct kind {
	const char *name;
	void (*hold)(void), (*wait)(void);
	int forks;
} kinds[] = { ROW(mutex, 0), ROW(pi, 0), ROW(shared, 1), ROW(reader, 0), ROW(writer, 0), ROW(flock, 0), ROW(posix, 1), ROW(ofd, 0) };

static void *wait_in_turns(void *kind)
{
	waiter->tid = syscall(SYS_gettid);
	file = open(path, O_RDWR);
	for (int round = 0; round < (is_stuck ? 1 : ROUNDS); round++) {
		hear(go[0]);
		((struct kind *)kind)->wait();
	}
	return 0;
}

static pthread_mutex_t queue = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t barrier;
static sem_t tickets;

static void *idle_on_condition(void *unused)
{
	for (pthread_mutex_lock(&queue);;)
		pthread_cond_wait(&has_work, &queue);
}

static void *idle_on_semaphore(void *unused)
{
	for (;;)
		sem_wait(&tickets);
}

static void *idle_on_barrier(void *unused)
{
	for (;;)
		pthread_barrier_wait(&barrier);
}

static void start(void *(*work)(void *))
{
	pthread_t thread;

	pthread_create(&thread, 0, work, 0);
}

int main(int count, char **words)
{
	pthread_mutexattr_t attribute;

	is_stuck = count > 2;
	waiter = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	shared = (void *)(waiter + 1);
	pthread_mutexattr_init(&attribute);
	pthread_mutexattr_setpshared(&attribute, PTHREAD_PROCESS_SHARED);
	pthread_mutex_init(shared, &attribute);
	pthread_mutexattr_init(&attribute);
	pthread_mutexattr_setprotocol(&attribute, PTHREAD_PRIO_INHERIT);
	pthread_mutex_init(&pi, &attribute);
	sem_init(&tickets, 0, 0);
	pthread_barrier_init(&barrier, 0, 2);
	if (pipe(go) || pipe(done) || (file = mkstemp(path)) < 0)
		return 1;
	unlink(path);
	sprintf(path, "/proc/self/fd/%d", file);
	start(idle_on_condition), start(idle_on_barrier), start(idle_on_semaphore), start(idle_on_semaphore);

	for (struct kind *kind = kinds; kind < kinds + sizeof kinds / sizeof *kinds; kind++) {
		pthread_t thread;

		if (is_stuck && !strstr(words[2], kind->name))
			continue;
		waiter->waited_ns = 0;
		if (!kind->forks)
			pthread_create(&thread, 0, wait_in_turns, kind);
		else if (!fork())
			wait_in_turns(kind), _exit(0);
		for (int round = 0; round < (is_stuck ? 1 : ROUNDS); round++) {
			kind->hold();
			pthread_cond_signal(&has_work), sem_post(&tickets), pthread_barrier_wait(&barrier);
		}
		kind->forks ? wait(0) : pthread_join(thread, 0);
		printf("{\"table\":\"planted\",\"name\":\"%s\",\"waited_ns\":%lld}\n", kind->name, waiter->waited_ns);
	}
	return 0;
}
