/* Runs a loop of 20 million instructions, once or as often as its argument says. */
#include <stdlib.h>

__attribute__((noinline)) void spin(void) {
    long left = 10000000;
    __asm__ volatile("1: subs %0, %0, 1; b.ne 1b" : "+r"(left) : : "cc");
}

__attribute__((noinline)) void inner(void) {
    spin();
    __asm__ volatile("");
}

__attribute__((noinline)) void outer(int rounds) {
    while (rounds--) inner();
}

int main(int count, char **words) {
    outer(count > 1 ? atoi(words[1]) : 1);
    return 0;
}
