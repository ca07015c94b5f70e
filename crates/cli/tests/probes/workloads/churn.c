/* Runs 20 rounds for each '.' that it reads, and 300 for an 'L', in two threads in turn. A round leaks four blocks,
 * of which two have stacks that differ only far from the leaf. The first thread frees what the second passes it. */
#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define APART __attribute__((noipa))

void *volatile kept;
static void *passed[300];
static volatile size_t too_much = SIZE_MAX / 2;

APART static void descend(int depth, size_t size)
{
	if (depth)
		descend(depth - 1, size);
	else
		kept = malloc(size);
	__asm__ volatile("");
}

APART static void left(void) { descend(5, 100); __asm__ volatile(""); }

/* Its frame has another size each time, so only the frame pointer leads on. */
APART static void right(int round)
{
	*(volatile char *)alloca(16 + round % 7 * 64) = 0;
	descend(5, 200);
	__asm__ volatile("");
}

APART static void brief(void) { kept = calloc(3, 10); free(kept); __asm__ volatile(""); }
APART static void seed(void) { kept = malloc(8); }
APART static void grow(void) { kept = realloc(kept, 3000); }
APART static void fail_to_grow(void) { if (realloc(kept, too_much)) abort(); }
APART static void stuck(void) { kept = malloc(40); }
APART static void pass(int round) { passed[round] = malloc(50); }

APART static void *second(void *rounds)
{
	pthread_setname_np(pthread_self(), "second");
	for (int round = 0; round < (intptr_t)rounds; round++) {
		stuck(), fail_to_grow();
		pass(round);
	}
	return NULL;
}

APART static void first(int rounds)
{
	pthread_t thread;

	for (int round = 0; round < rounds; round++) {
		left(), right(round), brief();
		seed(), grow();
	}
	pthread_create(&thread, NULL, second, (void *)(intptr_t)rounds);
	pthread_join(thread, NULL);
	for (int round = 0; round < rounds; round++)
		free(passed[round]);
}

int main(void)
{
	char order;

	while (write(2, "ready\n", 6) && read(0, &order, 1) == 1)
		first(order == 'L' ? 300 : 20);
	return 0;
}
