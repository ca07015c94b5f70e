/* Writes 0 to 499 to `counter`, reads it 300 times and calls `visit` 70 times. With a file's name, it first
 * prints "ready" and waits for that file. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

volatile long counter = 1;
volatile short narrow = 1;
volatile int summed = 1;

__attribute__((noinline)) void *writer(void *unused) {
    for (long i = 0; i < 500; i++) counter = i;
    narrow = -2;
    __atomic_fetch_add(&summed, 5, __ATOMIC_SEQ_CST);
    return unused;
}

__attribute__((noinline)) void reader(void) {
    for (int i = 0; i < 300; i++) (void)counter;
}

__attribute__((noinline)) void visit(void) { __asm__ volatile(""); }

int main(int count, char **words) {
    if (count > 1) {
        fputs("ready\n", stderr);
        while (access(words[1], F_OK)) usleep(2000);
    }
    pthread_t thread;
    pthread_create(&thread, NULL, writer, NULL);
    pthread_join(thread, NULL);
    reader();
    for (int i = 0; i < 70; i++) visit();
}
