/* Work with known answers. It says "ready" and waits for the end of its input; the argument picks what follows. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static long long now_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static long long cpu_time_us(void) { return now_ns(CLOCK_THREAD_CPUTIME_ID) / 1000; }

static inline __attribute__((always_inline)) void burn(long ms) {
    for (long long end = cpu_time_us() + ms * 1000; cpu_time_us() < end;)
        for (volatile int i = 0; i < 50000; i++) {}
}

/* How long the last nap of so many milliseconds took. */
static long long napped_ns[1000];

APART void *nap(void *ms) {
    long long start_ns = now_ns(CLOCK_MONOTONIC);
    syscall(SYS_nanosleep, &(struct timespec){0, (long)ms * 1000000}, NULL);
    napped_ns[(long)ms] = now_ns(CLOCK_MONOTONIC) - start_ns;
    return NULL;
}

static void tell_naps(void) {
    for (long ms = 0; ms < 1000; ms++)
        if (napped_ns[ms]) printf("{\"table\":\"nap\",\"asked_ns\":%ld,\"wall_ns\":%lld}\n", ms * 1000000, napped_ns[ms]);
}

static void in_threads(int count, void *(*work)(void *), long step) {
    pthread_t threads[count];
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, work, (void *)((i + 1) * step));
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static void stay_on_this_cpu(void) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(sched_getcpu(), &only);
    if (sched_setaffinity(0, sizeof only, &only)) abort();
}

static void *fail(void *times) {
    for (long i = 0; i < (long)times; i++) syscall(SYS_fchdir, -1);
    return NULL;
}

/* 777 calls fail, in three threads of two processes; 1000 succeed; and 20 sleep for 10 to 200 ms. */
static void calls(void) {
    in_threads(2, fail, 200);
    if (!fork()) _exit(fail((void *)177) != NULL);
    wait(NULL);
    for (int i = 0; i < 1000; i++) syscall(SYS_getppid);
    in_threads(20, nap, 10);
}

static void *take_turns(void *ms) {
    prctl(PR_SET_NAME, "turns");
    for (int i = 0; i < 10; i++) {
        burn(4);
        nap(ms);
    }
    return NULL;
}

static int there[2];

APART void *plain_work(void *ms) {
    burn((long)ms);
    return NULL;
}

/* It has the policy 3 and the priority 125. */
APART void *batch_work(void *ms) {
    if (sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){}) || setpriority(PRIO_PROCESS, gettid(), 5)) abort();
    burn((long)ms);
    return NULL;
}

static void *urgent_reader(void *unused) {
    char byte;
    while (read(there[0], &byte, 1) == 1) {}
    return unused;
}

static long preemptions(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nivcsw;
}

/* From each write until it returns, the writer has been asked to give up its CPU. At real-time priority hardly
 * anything else asks that of it, and it tells how often something did. */
static void be_preempted(void) {
    pthread_t reader;
    long writes = 0, before;
    if (pipe(there) || sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1})) abort();
    pthread_create(&reader, NULL, urgent_reader, NULL);
    before = preemptions();
    if (pthread_setschedparam(reader, SCHED_FIFO, &(struct sched_param){2})) abort();
    for (long long end = cpu_time_us() + 150000; cpu_time_us() < end;)
        for (int i = 0; i < 20; i++, writes++)
            if (write(there[1], "", 1) != 1) abort();
    /* One was for the reader's start. */
    long others = preemptions() - before - writes - 1;
    printf("{\"table\":\"preempted\",\"by_others\":%ld}\n", others > 0 ? others : 0);
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    pthread_t other;

    fputs("ready\n", stderr);
    while (getchar() != EOF) {}
    if (argc > 2) execv(argv[2], argv + 2);
    if (!strcmp(mode, "calls")) return calls(), 0;
    if (!strcmp(mode, "timed-calls")) return calls(), tell_naps(), 0;
    if (!strcmp(mode, "nap")) return nap((void *)450), 0;
    stay_on_this_cpu();
    if (!strcmp(mode, "turns")) {
        /* Three threads each sleep 10 times, for 5, 10 or 15 ms. */
        in_threads(3, take_turns, 5);
        usleep(50000);
    } else if (!strcmp(mode, "classes")) {
        /* The main thread works alone, and then beside the other, which ends first. */
        plain_work((void *)100);
        pthread_create(&other, NULL, batch_work, (void *)80);
        while (pthread_tryjoin_np(other, NULL)) burn(1);
    } else if (!strcmp(mode, "preempted")) {
        be_preempted();
    }
    return 0;
}
