/* Leaks 123 blocks, and frees 1,230, through every allocating function. */
#include <malloc.h>
#include <stdlib.h>

void *volatile kept;
static void *aligned;

__attribute__((noinline)) static void *allocate(int way)
{
	void *volatile none = NULL;
	switch (way % 6) {
	case 0: kept = malloc(24); break;
	case 1: kept = calloc(3, 8); break;
	case 2: kept = realloc(none, 24); break;
	case 3: kept = aligned_alloc(64, 64); break;
	case 4: kept = memalign(32, 24); break;
	default: kept = posix_memalign(&aligned, 64, 24) ? NULL : aligned;
	}
	return kept;
}

__attribute__((noinline)) static void leak_malloc(void) { kept = malloc(100); }
__attribute__((noinline)) static void leak_calloc(void) { kept = calloc(4, 50); }
__attribute__((noinline)) static void leak_realloc(void) { kept = malloc(8); kept = realloc(kept, 3000); }
__attribute__((noinline)) static void leak_aligned(void) { kept = aligned_alloc(64, 128); }
__attribute__((noinline)) static void leak_posix(void) { kept = posix_memalign(&aligned, 64, 70) ? NULL : aligned; }

int main(void)
{
	for (int i = 0; i < 1230; i++) {
		free(allocate(i));
		if (i < 100) leak_malloc();
		if (i < 11) leak_calloc();
		if (i < 7) leak_realloc();
		if (i < 3) leak_aligned();
		if (i < 2) leak_posix();
	}
	return 0;
}
