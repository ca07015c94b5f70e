// A failed `operator new` calls its handler. This one recurses through `new`, or switches stacks, and then throws.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include <new>

#define KEEP extern "C" __attribute__((noipa))

void *volatile kept;
volatile size_t too_many = SIZE_MAX / 4;
static int depth, caught;
static ucontext_t first, second;
static char second_stack[1 << 16];

KEEP void in_handler() { kept = operator new(11); }
KEEP void in_coroutine() { kept = operator new(12); }
KEEP void afterwards() { kept = operator new(13); }

static void recurse() {
	in_handler();
	if (++depth < 500) kept = operator new(too_many);
	throw std::bad_alloc();
}

static void yield() {
	static int turns;
	in_coroutine();
	if (turns++ == 0) swapcontext(&first, &second);
	else swapcontext(&second, &first);
	throw std::bad_alloc();
}

static void fail() {
	try {
		kept = operator new(too_many);
	} catch (std::bad_alloc &) {
		caught++;
	}
	afterwards();
}

int main() {
	std::set_new_handler(recurse);
	fail();

	// Both coroutines are inside `new` at once, and the first to enter is the first to leave.
	std::set_new_handler(yield);
	getcontext(&second);
	second.uc_stack = {second_stack, 0, sizeof second_stack};
	second.uc_link = &first;
	makecontext(&second, fail, 0);
	fail();
	swapcontext(&first, &second);
	fprintf(stderr, "caught %d, deepest %d\n", caught, depth);
}
