// Allocates five blocks through each entry point that its allocator has, and frees two of them.
// It writes "case NAME BYTES" for each to stderr.
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <new>

#define WEAK extern "C" __attribute__((weak))
WEAK void *mallocx(size_t, int);
WEAK void *rallocx(void *, size_t, int);
WEAK size_t xallocx(void *, size_t, size_t, int);
WEAK void dallocx(void *, int);
WEAK void sdallocx(void *, size_t, int);
WEAK void *tc_malloc(size_t);
WEAK void *tc_malloc_skip_new_handler(size_t);
WEAK void *tc_newarray_nothrow(size_t, const std::nothrow_t &);
WEAK void tc_free_sized(void *, size_t);
WEAK void tc_deletearray(void *);
WEAK void *mi_zalloc_small(size_t);
WEAK void *mi_calloc_aligned(size_t, size_t, size_t);
WEAK void *mi_recalloc(void *, size_t, size_t);
WEAK void *mi_heap_get_default();
WEAK void *mi_heap_mallocn(void *, size_t, size_t);
WEAK void *mi_new_n(size_t, size_t);
WEAK void *mi_strdup(const char *);
WEAK void *mi_strndup(const char *, size_t);
WEAK void mi_free(void *);
WEAK void mi_free_size_aligned(void *, size_t, size_t);

void *volatile p, *volatile old;
const char *volatile text = "twenty bytes of text";
volatile size_t too_many = SIZE_MAX / 4;
static void *stored;
const std::align_val_t wide{128};

static void *take_old() {
	void *block = old;
	old = nullptr;
	return block;
}

static void *after_throwing(size_t size) {
	try {
		p = operator new(too_many);
	} catch (std::bad_alloc &) {
		// Deeper than the call that never returned.
		volatile char room[size * 64];
		room[0] = 0;
		return p = malloc(size + room[0]);
	}
	abort();
}

#define CASES \
	CASE(malloc, true, 101, malloc(101), free(p)) \
	CASE(calloc, true, 102, calloc(6, 17), free(p)) \
	CASE(realloc, true, 3000, realloc(take_old(), 3000), free(p)) \
	CASE(realloc_null, true, 103, realloc(*(void *volatile *)&(stored = nullptr), 103), free(p)) \
	CASE(reallocarray, true, 2000, reallocarray(take_old(), 50, 40), free(p)) \
	CASE(large, true, 1 << 22, malloc(1 << 22), free(p)) \
	CASE(memalign, true, 104, memalign(256, 104), free(p)) \
	CASE(aligned_alloc, true, 512, aligned_alloc(256, 512), free(p)) \
	CASE(posix_memalign, true, 105, posix_memalign(&stored, 64, 105) ? nullptr : stored, free(p)) \
	CASE(valloc, true, 106, valloc(106), free(p)) \
	CASE(strdup, true, 21, strdup(text), free(p)) \
	CASE(new, true, 107, operator new(107), operator delete(p)) \
	CASE(new_sized, true, 108, operator new(108), operator delete(p, 108)) \
	CASE(new_array, true, 109, operator new[](109), operator delete[](p, 109)) \
	CASE(new_nothrow, true, 110, operator new(110, std::nothrow), operator delete(p, std::nothrow)) \
	CASE(new_aligned, true, 256, operator new(256, wide), operator delete(p, 256, wide)) \
	CASE(new_array_aligned, true, 384, operator new[](384, wide, std::nothrow), operator delete[](p, wide)) \
	/* mimalloc is C, and aborts where the others throw. */ \
	CASE(bad_alloc, !mi_free, 111, after_throwing(111), free(p)) \
	CASE(mallocx, mallocx, 112, mallocx(112, 0), sdallocx(p, 112, 0)) \
	CASE(rallocx, mallocx, 4000, rallocx(take_old(), 4000, 0), dallocx(p, 0)) \
	CASE(xallocx, mallocx, 16, (xallocx(old, 16, 0, 0), take_old()), free(p)) \
	CASE(tc_malloc, tc_malloc, 113, tc_malloc(113), tc_free_sized(p, 113)) \
	CASE(tc_skip, tc_malloc, 114, tc_malloc_skip_new_handler(114), free(p)) \
	CASE(tc_newarray, tc_malloc, 115, tc_newarray_nothrow(115, std::nothrow), tc_deletearray(p)) \
	CASE(mi_zalloc_small, mi_free, 116, mi_zalloc_small(116), mi_free(p)) \
	CASE(mi_calloc_aligned, mi_free, 117, mi_calloc_aligned(9, 13, 64), mi_free_size_aligned(p, 117, 64)) \
	CASE(mi_recalloc, mi_free, 5000, mi_recalloc(take_old(), 50, 100), mi_free(p)) \
	CASE(mi_heap_mallocn, mi_free, 118, mi_heap_mallocn(mi_heap_get_default(), 2, 59), mi_free(p)) \
	CASE(mi_new_n, mi_free, 119, mi_new_n(7, 17), mi_free(p)) \
	CASE(mi_strdup, mi_free, 21, mi_strdup(text), mi_free(p)) \
	CASE(mi_strndup, mi_free, 7, mi_strndup(text, 6), mi_free(p))

#define CASE(name, is_there, bytes, allocate, release) \
	extern "C" __attribute__((noipa)) void by_##name(bool keeps) { \
		p = allocate; \
		if (!keeps) release; \
		p = nullptr; \
	}
CASES
#undef CASE

extern "C" __attribute__((noipa)) void renew_old() {
	free(old);
	old = malloc(12);
}

int main() {
#define CASE(name, is_there, bytes, allocate, release) \
	for (int round = 0; (is_there) && round < 5; round++) { \
		renew_old(); \
		by_##name(round % 2 == 0); \
		if (round == 0) fprintf(stderr, "case by_" #name " %d\n", bytes); \
	}
	CASES
	free(old);
}
