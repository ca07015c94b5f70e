/* Spends three quarters of argv[1] milliseconds of CPU time in HOT, and a quarter in cold. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef HOT
#define HOT hot
#endif

/* Not through the vDSO, so that a static build is sampled in one file alone. */
static long used_us(void) {
    struct timespec used;
    syscall(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * 1000000L + used.tv_nsec / 1000;
}

volatile unsigned sum;

static inline __attribute__((always_inline)) void stir(void) {
    for (int i = 0; i < 200000; i++) sum ^= 0x5ca1ab1e;
}

__attribute__((noinline, noipa)) void HOT(long us) {
    for (long end = used_us() + us; used_us() < end;) stir();
}

__attribute__((noinline, noipa)) void cold(long us) {
    for (long end = used_us() + us; used_us() < end;) stir();
}

int main(int argc, char **argv) {
    for (long ms = atol(argv[1]); ms > 0; ms -= 100) {
        HOT(75000);
        cold(25000);
    }
    return argc > 2 ? atoi(argv[2]) : 0;
}
