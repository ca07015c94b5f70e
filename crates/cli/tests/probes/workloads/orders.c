/* Ten calls of each function, with values that follow from the number of the call. */
#include <sys/sdt.h>

struct customer { short zone; char code[6]; };
struct order { long id; struct customer *customer; unsigned rush : 1, stage : 3; int sizes[2][3]; };
long handled = 500;
volatile long sink;

__attribute__((noinline)) int parse(int len, const char *name, struct order *order)
{
	int doubled = len * 2 + sink;
	handled++;
	sink = doubled; /* MARK */
	sink = 0;
	sink += name[0] + order->id - 'w' - order->id;
	return -doubled;
}

__attribute__((noinline)) long spread(double scale, long a, long b, long c, long d, long e, long f, int seventh)
{
	return scale * (a + b + c + d + e + f) + seventh;
}

static inline __attribute__((always_inline)) void note(long amount)
{
	sink = amount;
	sink = 0;
}

__attribute__((noinline)) void book(long first, long second)
{
	note(first);
	note(second);
}

unsigned short shop_sale_semaphore __attribute__((section(".probes"))), shop_global_semaphore __attribute__((section(".probes")));

int main(int count, char **words)
{
	struct customer customer = {-7, "north"};
	for (int i = 0; i < 9 + count; i++) {
		struct order order = {100 + i, &customer, 1, 5, {{0, 1, 2}, {10, 11, i}}};
		parse(i - 3, i % 2 ? "wide" : "word", &order);
		sink = spread(count, i, i + 1, i + 2, i + 3, i + 4, i + 5, -i);
		book(i, 1000 + i);
		if (shop_sale_semaphore)
			DTRACE_PROBE2(shop, sale, -i, customer.code);
		DTRACE_PROBE1(shop, global, handled);
	}
	if (shop_sale_semaphore)
		DTRACE_PROBE2(shop, sale, 77, "last");
	return 0;
}
