// Threads that are already blocked when a tracer attaches. A line on standard input releases the one named "late".
// With an argument, a thread of the lowest priority starves beside a spinner instead.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone))
static int never[2];
static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER;
static volatile long sink;

// These leave frames behind in what later is the buffer of await_reply.
KEEP void long_over(int depth) {
    if (depth) long_over(depth - 1);
    sink++;
}

KEEP void await_reply(void) {
    char buffer[600];
    strcpy(buffer, "a secret on the stack");
    sink = read(never[0], buffer, sizeof buffer);
}

KEEP void *serve(void *name) {
    long_over(20);
    pthread_setname_np(pthread_self(), name);
    await_reply();
    return NULL;
}

KEEP void *take_lock(void *name) {
    pthread_setname_np(pthread_self(), name);
    sink = pthread_mutex_lock(&held);
    return NULL;
}

KEEP void *await_line(void *name) {
    char line;
    pthread_setname_np(pthread_self(), name);
    sink = read(0, &line, 1);
    puts("released");
    fflush(stdout);
    return NULL;
}

static void *starve(void *name) {
    pthread_setname_np(pthread_self(), name);
    sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
    for (;;) sink++;
}

int main(int argc, char **argv) {
    pthread_t thread;
    if (argc > 1) {
        cpu_set_t one = {0};
        CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one);
        pthread_create(&thread, NULL, starve, "starved");
        for (;;) sink++;
    }
    if (pipe(never) || pthread_mutex_lock(&held)) return 1;
    pthread_create(&thread, NULL, serve, "hung");
    pthread_create(&thread, NULL, take_lock, "locked");
    pthread_create(&thread, NULL, await_line, "late");
    return pause();
}
