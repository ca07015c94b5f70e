/*
 * Preloaded, this gives the machine a PMU whose events have planted counts. $COUNTS lists them as
 * `TYPE:CONFIG=COUNT ...`, with the first two in hex, and any other is not supported.
 * Only a command can be counted, once.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

long syscall(long number, ...)
{
	long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	long a[6];
	va_list list;

	va_start(list, number);
	for (int i = 0; i < 6; i++)
		a[i] = va_arg(list, long);
	va_end(list);
	struct perf_event_attr *asked = (void *)a[0];

	if (number != SYS_perf_event_open || asked->type == PERF_TYPE_SOFTWARE)
		return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
	/* The count, then the time enabled and running. */
	unsigned long long type, config, reading[3] = {0, 1000, 1000};
	int used;

	for (char *rest = getenv("COUNTS"); sscanf(rest, "%llx:%llx=%llu%n", &type, &config, reading, &used) == 3; rest += used) {
		if (type == asked->type && config == asked->config) {
			int fd = memfd_create("counter", 0);
			return pwrite(fd, reading, sizeof reading, 0) < 0 ? -1 : fd;
		}
	}
	return errno = ENOENT, -1;
}
