// Throws, yields, longjmps and recurses 500 deep, through tail calls, switches and cold code.
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <stdexcept>
#include <ucontext.h>

#ifdef __clang__
#define KEEP extern "C" __attribute__((noinline))
#else
#define KEEP extern "C" __attribute__((noipa))
#endif

static volatile long sink;

KEEP long descend(long depth) {
    if (depth == 0) return 0;
    long below = descend(depth - 1);
    sink = below;
    return below + 1;
}

KEEP long parse(long n) {
    if (n % 10 == 9) throw std::runtime_error("bad");
    return n * 2;
}
KEEP long relay(long n) { return parse(n + 100); }
KEEP long guarded(long n) {
    try {
        return sink = parse(n);
    } catch (std::exception &) {
        return -1;
    }
}

static jmp_buf back;
KEEP long bail(long n) {
    if (n % 2) longjmp(back, 1);
    return n;
}
KEEP long attempt(long n) { return setjmp(back) ? -1 : sink = bail(n); }

static ucontext_t scheduler, contexts[2];
static int current;
static long totals[2];
KEEP long wait_io(long token) {
    swapcontext(&contexts[current], &scheduler);
    return token;
}
KEEP void first() { for (;;) totals[0] += wait_io(1); }
KEEP void second() { for (;;) totals[1] += wait_io(1000); }

KEEP __attribute__((cold)) void complain(long n) { sink = n; }
KEEP long triple(long n) { return 3 * n; }
KEEP long choose(long n) {
    switch (n % 8) {
    case 0: return sink = 10;
    case 1: sink = 1; return 11;
    case 2: return triple(n);
    case 3: sink += 3; return 13;
    case 4: sink ^= 4; return 14;
    case 5: complain(n); return 15;
    case 6: sink -= 6; return 16;
    default: return 17;
    }
}

KEEP long is_odd(long n);
KEEP long is_even(long n) { return n == 0 ? 1 : is_odd(n - 1); }
KEEP long is_odd(long n) { return n == 0 ? 0 : is_even(n - 1); }

long (*volatile handlers[2])(long) = {relay, parse};
KEEP long dispatch(long n) { return handlers[1](n); }
KEEP long convert(const char *text) { return strtol(text, nullptr, 10); }
KEEP size_t measure(const char *text) { return strlen(text); }

int main() {
    static volatile long zero;
    long sum = descend(500 + zero), caught = 0;
    for (long n = zero; n < 20; n++) {
        sum += guarded(n) + attempt(n) + choose(n) + triple(n);
        // One call site: a call that throws through `relay`, then a plain one of `parse`.
        try { sum += handlers[(n + 1) % 2](n); } catch (std::exception &) { caught++; }
        try { sum += dispatch(n); } catch (std::exception &) { caught++; }
    }
    for (int i = 0; i < 2; i++) {
        getcontext(&contexts[i]);
        contexts[i].uc_stack = {malloc(1 << 16), 0, 1 << 16};
        makecontext(&contexts[i], i ? second : first, 0);
    }
    for (int turn = 0; turn < 22; turn++) swapcontext(&scheduler, &contexts[current = turn % 2]);
    char text[] = "4711";
    text[zero] = '4';
    sum += is_even(10 + zero) + convert(text) + measure(text) + strtol(text + 1, nullptr, 10);
    // On the other stream it could land inside a row, as a long write to a full pipe is split.
    fprintf(stderr, "sum=%ld caught=%ld a=%ld b=%ld\n", sum, caught, totals[0], totals[1]);
}
