// Alters its own code as its first argument says. Given a second, it does so only after reading a byte, and
// calls `work` only once no breakpoint is in it.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int work(void), neighbour(void);
__asm__(".text; .p2align 12\n"
        ".globl neighbour; .type neighbour, @function; neighbour: mov $7, %eax; ret; .size neighbour, 6\n"
        ".globl work; .type work, @function; work: mov $1, %eax; ret; .size work, 6\n"
        ".p2align 12");

static void alter(const char *how) {
    char *page = (char *)neighbour, copy[4096];
    memcpy(copy, page, sizeof copy);
    if (!strcmp(how, "move")) {
        mmap(page, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        memcpy(page, copy, sizeof copy);
    } else {
        mprotect(page, 4096, PROT_READ | PROT_WRITE);
        page[7] = !strcmp(how, "patch") ? 2 : 1;
    }
    mprotect(page, 4096, PROT_READ | PROT_EXEC | (!strcmp(how, "open") ? PROT_WRITE : 0));
}

int main(int count, char **words) {
    char byte;
    if (count == 2) alter(words[1]);
    puts("ready");
    fflush(stdout);
    if (read(0, &byte, 1) < 0) return 1;
    if (count == 3) {
        alter(words[1]);
        for (int i = 0; i < 20000 && *(volatile unsigned char *)work == 0xcc; i++) usleep(1000);
    }
    return work() * 10 + neighbour();
}
