/* Samples itself as the kernel would, so that it also works under qemu-user. To stdout go its
   maps and a NUL, then for each sample 33 registers in perf's order, a size, and that much stack. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define FUNCTION __attribute__((noinline, noclone))
static volatile long samples, sink;
static char *stack_top;

static void sample(int number, siginfo_t *info, void *context) {
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    unsigned long words[34] = {0}, sp;
#ifdef __aarch64__
    memcpy(words, machine->regs, 31 * 8);
    sp = words[31] = machine->sp;
    words[32] = machine->pc;
#else
    int order[] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_RIP,
                   REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    for (int i = 0; i < 17; i++) words[i] = machine->gregs[order[i]];
    sp = words[7];
#endif
    words[33] = (unsigned long)stack_top - sp;
    if (write(1, words, sizeof words) < 0 || write(1, (void *)sp, words[33]) < 0 || ++samples == 300) _exit(0);
}

static int compare(const void *a, const void *b) { return strcmp(a, b); }

FUNCTION void leaf(int size) {
    char words[size][8] __attribute__((aligned(64)));
    struct timespec now;
    for (int i = 0; i < size; i++) {
        clock_gettime(CLOCK_MONOTONIC, &now);
        memset(words[i], 0, 8);
        words[i][0] = now.tv_nsec;
    }
    qsort(words, size, 8, compare);
    sink += words[0][0];
}

FUNCTION void recurse(int depth) {
    if (depth) recurse(depth - 1); else leaf(16 + sink % 2);
    sink++;
}

FUNCTION void work(int unused) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGPROF};
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    for (long armed = -1;; recurse(3))
        if (armed != samples) {
            armed = samples;
            timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 200000}, 0);
        }
}

FUNCTION void interrupted(void) { raise(SIGUSR1); sink++; }

#ifdef __aarch64__
/* The kernel's trampoline, which qemu-user has in no file. */
void trampoline(void);
asm(".text\nnop\n.globl trampoline\n.type trampoline, %function\ntrampoline: mov x8, #139\nsvc #0\n.size trampoline, 8");
#endif

int main(int count, char **words) {
    static char maps[65536];
    int file = open("/proc/self/maps", O_RDONLY), size = 0, got;
    while ((got = read(file, maps + size, sizeof maps - 1 - size)) > 0) size += got;
    if (write(1, maps, size + 1) < 0) return 1;
    stack_top = (char *)words;
    sigaction(SIGPROF, &(struct sigaction){.sa_sigaction = sample, .sa_flags = SA_SIGINFO}, 0);
#ifdef __aarch64__
    long action[4] = {(long)work, 0x04000000 /* SA_RESTORER */, (long)trampoline};
    syscall(SYS_rt_sigaction, SIGUSR1, action, 0, 8);
#else
    signal(SIGUSR1, work);
#endif
    if (count > 1) interrupted(); else work(0);
    return sink;
}
