/* A kernel module that works on each number written to its parameter. */
#include <linux/module.h>

static volatile long sink;
static long entries = 40;

static noinline int enter_amount(const char *text, const struct kernel_param *parameter)
{
	long tripled = simple_strtol(text, NULL, 10) * 3 + sink;

	entries++;
	sink = tripled; /* MARK */
	sink = 0;
	return entries < 0;
}

static const struct kernel_param_ops operations = {.set = enter_amount};
module_param_cb(amount, &operations, NULL, 0200);
MODULE_LICENSE("Dual MIT/GPL");
