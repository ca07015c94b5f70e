/* Preloaded, this refuses at perf_event_open all that Linux 3.10 would. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

/* The errno for an attr, by the word offsets of struct perf_event_attr. */
static int refusal(const uint64_t *attr, unsigned long flags)
{
	uint32_t type = attr[0], size = attr[0] >> 32;

	/* PERF_ATTR_SIZE_VER3 ends with sample_stack_user; clockid was a reserved field. */
	for (uint32_t word = 96 / 8; word < size / 8; word++)
		if (attr[word])
			return E2BIG;
	if (flags >> 3 || attr[3] >> 16 || attr[4] >> 4 || attr[5] >> 23 || attr[11] >> 32)
		return EINVAL;
	/* PERF_COUNT_SW_DUMMY */
	return type == 1 && attr[1] >= 9 ? ENOENT : 0;
}

long syscall(long number, ...)
{
	long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	static int told;
	long a[6];
	va_list list;

	va_start(list, number);
	for (int i = 0; i < 6; i++)
		a[i] = va_arg(list, long);
	va_end(list);
	int error = number == SYS_perf_event_open ? refusal((uint64_t *)a[0], a[4]) : 0;

	if (!error)
		return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
	if (!told++)
		fputs("refused as by 3.10\n", stderr);
	errno = error;
	return -1;
}
