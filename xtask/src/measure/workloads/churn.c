#include "timed.h"

#include <string.h>

void *volatile kept;

__attribute__((noipa)) static void leak(void)
{
	kept = malloc(100);
}

__attribute__((noipa)) static void descend(int depth, long round)
{
	static void *recent[64];
	size_t size = 16 + round * 37 % 480;

	if (depth) {
		descend(depth - 1, round);
	} else if (round % 1000 == 0) {
		leak();
	} else {
		free(recent[round % 64]);
		recent[round % 64] = memset(malloc(size), 1, size);
	}
	__asm__ volatile("");
}

static void work(long count)
{
	while (count--)
		descend(8, count);
}
