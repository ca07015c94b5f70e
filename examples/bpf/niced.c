/* A filter for samples: it keeps those of tasks that have a nice value above 0.
 *
 *     clang -target bpf -O2 -g -c niced.c
 *     perfscope profile --bpf-filter niced.o -- COMMAND
 */

/* Name only the fields that you need. perfscope finds where this kernel has them. */
struct task_struct {
	int static_prio;
} __attribute__((preserve_access_index));

/* A helper is called by its number in <linux/bpf.h>. With libbpf's headers, this is bpf_get_current_task_btf. */
static struct task_struct *(*const current_task)(void) = (void *)158;

__attribute__((section("perf_event"))) int niced(void *sample)
{
	return current_task()->static_prio > 120;
}

char licence[] __attribute__((section("license"))) = "Dual MIT/GPL";
