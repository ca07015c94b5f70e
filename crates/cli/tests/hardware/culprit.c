/* A module that misbehaves when a number is written to one of its parameters. */
#include <linux/module.h>
#include <linux/timekeeping.h>

long culprit_word;

/* How long the last wait really took. */
static unsigned long waited_ns;
module_param(waited_ns, ulong, 0444);

static __always_inline void wait_for(const char *milliseconds) {
    u64 start_ns = ktime_get_mono_fast_ns(), length_ns = simple_strtoull(milliseconds, NULL, 10) * NSEC_PER_MSEC;
    while ((waited_ns = ktime_get_mono_fast_ns() - start_ns) < length_ns) cpu_relax();
}

static int holds_interrupts(const char *text, const struct kernel_param *unused) {
    static DEFINE_RAW_SPINLOCK(lock);
    unsigned long flags;
    raw_spin_lock_irqsave(&lock, flags);
    wait_for(text);
    raw_spin_unlock_irqrestore(&lock, flags);
    return 0;
}

static int hogs_the_cpu(const char *text, const struct kernel_param *unused) {
    preempt_disable();
    wait_for(text);
    preempt_enable();
    return 0;
}

static int writes_the_word(const char *text, const struct kernel_param *unused) {
    for (long value = 0, end = simple_strtoul(text, NULL, 10); value < end; value++) WRITE_ONCE(culprit_word, value);
    return 0;
}

#define TRIGGER(name, function)                                              \
    static const struct kernel_param_ops name##_trigger = {.set = function}; \
    module_param_cb(name, &name##_trigger, NULL, 0200)
TRIGGER(hold, holds_interrupts);
TRIGGER(hog, hogs_the_cpu);
TRIGGER(store, writes_the_word);

MODULE_DESCRIPTION("Stalls a CPU or writes a word, on request");
MODULE_LICENSE("Dual MIT/GPL");
