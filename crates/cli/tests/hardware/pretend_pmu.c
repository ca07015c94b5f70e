/*
 * Preloaded, this gives the machine a cycle counter, which is really the CPU clock. It is precise up to
 * $PRECISION, and with $REFUSES_EXCLUDE_GUEST it cannot leave guests out.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

long syscall(long number, ...)
{
	long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	union { struct perf_event_attr attr; char room[256]; } copy = {0};
	long a[6];
	va_list list;

	va_start(list, number);
	for (int i = 0; i < 6; i++)
		a[i] = va_arg(list, long);
	va_end(list);
	struct perf_event_attr *asked = (void *)a[0];

	if (number == SYS_perf_event_open && asked->type == PERF_TYPE_HARDWARE) {
		if (asked->precise_ip > atoi(getenv("PRECISION")))
			return errno = EOPNOTSUPP, -1;
		if (asked->exclude_guest && getenv("REFUSES_EXCLUDE_GUEST"))
			return errno = EINVAL, -1;
		memcpy(&copy, asked, asked->size);
		copy.attr.type = PERF_TYPE_SOFTWARE;
		copy.attr.config = PERF_COUNT_SW_CPU_CLOCK;
		copy.attr.precise_ip = 0;
		a[0] = (long)&copy;
	}
	return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
