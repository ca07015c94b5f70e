/* A filter for a tracepoint: it keeps the writes of 1000 bytes or more.
 *
 *     clang -target bpf -O2 -g -c long_writes.c
 *     perfscope trace -e syscalls:sys_enter_write --bpf-filter long_writes.o -- COMMAND
 *
 * The kernel hides what it drops from everybody who traces this event with perf meanwhile. */

/* `perfscope trace -e syscalls:sys_enter_write help` shows the fields. */
struct write_fields {
	unsigned long common, number, fd, buffer, count;
};

__attribute__((section("tracepoint/syscalls/sys_enter_write"))) int long_writes(struct write_fields *fields)
{
	return fields->count >= 1000;
}

char licence[] __attribute__((section("license"))) = "Dual MIT/GPL";
