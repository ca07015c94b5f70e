/* planted close ID | fault | spin: known work, on the first CPU that it may use, which it prints. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int count, char **words) {
    cpu_set_t cpus;
    int cpu = 0;
    sched_getaffinity(0, sizeof cpus, &cpus);
    while (!CPU_ISSET(cpu, &cpus)) cpu++;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
    dprintf(1, "{\"table\":\"planted\",\"cpu\":%d}\n", cpu);

    if (!strcmp(words[1], "close")) {
        /* Three bursts of 1000, the last just before the end. */
        for (int burst = 0; burst < 3; burst++) {
            usleep(120000);
            for (int i = 0; i < 1000; i++) close(atoi(words[2]));
        }
        if (count > 3) usleep(200000);
    } else if (!strcmp(words[1], "fault")) {
        char *page = mmap(0, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (int i = 0; i < atoi(words[2]); i++) {
            *(volatile char *)page = 1;
            madvise(page, 4096, MADV_DONTNEED);
        }
    } else {
        /* 300 ms in this program, then 150 ms in the kernel. */
        static char buffer[1 << 20];
        int zero = open("/dev/zero", O_RDONLY);
        while (cpu_seconds() < 0.3) for (volatile int i = 0; i < 200000; i++) {}
        while (cpu_seconds() < 0.45) if (read(zero, buffer, sizeof buffer) < 0) return 1;
    }
}
