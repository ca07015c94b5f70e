/* Makes system calls whose number and outcome are known. The argument picks which. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

__attribute__((noinline)) static void nap(void) {
    syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = 20000000}, NULL);
}

static void *fail(void *times) {
    for (long i = 0; i < (long)times; i++) syscall(SYS_fchdir, -1);
    return NULL;
}

static int known(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, fail, (void *)700);
    fail((void *)77);
    pthread_join(thread, NULL);
    long long start = now();
    for (int i = 0; i < 5; i++) nap();
    return printf("{\"table\":\"own\",\"total_ns\":%lld}\n", now() - start) < 0;
}

static int ends[2];
static volatile int handled;
static void handle(int signal) { handled = signal; }

static void await_call(int number) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", getpid());
    for (int seen = -1; seen != number; usleep(1000)) {
        FILE *file = fopen(path, "r");
        if (fscanf(file, "%d", &seen) != 1) seen = -1;
        fclose(file);
    }
}

static void *interrupt(void *main_thread) {
    await_call(SYS_readv);
    pthread_kill(*(pthread_t *)main_thread, SIGUSR1);
    while (!handled) usleep(1000);
    return (void *)write(ends[1], "x", 1);
}

/* One readv is restarted and succeeds; another fails with EINTR. */
static int interrupted(void) {
    pthread_t self = pthread_self(), thread;
    char byte;
    struct { void *base; size_t length; } vector = {&byte, 1};
    if (pipe(ends)) return 1;
    for (int restart = 1; restart >= 0; restart--) {
        handled = 0;
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = restart ? SA_RESTART : 0}, NULL);
        pthread_create(&thread, NULL, interrupt, &self);
        if (syscall(SYS_readv, ends[0], &vector, 1) != (restart ? 1 : -1)) return 1;
        pthread_join(thread, NULL);
    }
    return 0;
}

static void *replace(void *program) {
    execl(program, program, "nothing", NULL);
    _exit(1);
}

static long long move_to(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    long long start = now();
    return sched_setaffinity(0, sizeof set, &set) ? -1 : now() - start;
}

/* Five calls begin on CPU 0 and end on CPU 1. Each is followed, 20 ms later, by one that does the reverse. */
static int migrate(void) {
    long long total = move_to(0);
    for (int i = 0; i < 5; i++) {
        total += move_to(1);
        nap();
        move_to(0);
    }
    return printf("{\"table\":\"own\",\"total_ns\":%lld}\n", total) < 0;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    if (!strcmp(mode, "known")) return known();
    if (!strcmp(mode, "interrupted")) return interrupted();
    if (!strcmp(mode, "migrate")) return migrate();
    if (!strcmp(mode, "exec")) {
        pthread_t thread;
        pthread_create(&thread, NULL, replace, argv[0]);
        pause();
    }
    return 0;
}
