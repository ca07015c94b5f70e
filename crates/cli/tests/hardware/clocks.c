/* Reads a clock just before and just after getppid: the TSC, or with -uuid the kvm-clock of its own virtual machine. */
#include <fcntl.h>
#include <linux/kvm.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <x86intrin.h>

static _Alignas(4096) char memory[8192] = "\xe6\x42\xeb\xfc"; /* 0: out 0x42, al; jmp 0 */
static int machine;

static int control(int descriptor, unsigned long request, const void *argument) {
    int result = ioctl(descriptor, request, argument);
    if (result < 0) {
        perror("KVM");
        exit(1);
    }
    return result;
}

static unsigned long long now(void) {
    struct kvm_clock_data data;
    if (!machine) return __rdtsc();
    control(machine, KVM_GET_CLOCK, &data);
    return data.clock;
}

static void bracket(void) {
    unsigned long long before = now(), parent = getppid(), after = now();
    dprintf(1, "{\"table\":\"planted\",\"before\":%llu,\"after\":%llu,\"parent\":%llu}\n", before, after, parent);
}

int main(int count, char **words) {
    if (count == 1) return bracket(), 0;
    machine = control(open("/dev/kvm", O_RDWR), KVM_CREATE_VM, NULL);
    control(machine, KVM_SET_USER_MEMORY_REGION,
            &(struct kvm_userspace_memory_region){.memory_size = sizeof memory, .userspace_addr = (long)memory});
    int cpu = control(machine, KVM_CREATE_VCPU, NULL);
    struct kvm_sregs special;
    control(cpu, KVM_GET_SREGS, &special);
    special.cs.selector = special.cs.base = 0;
    control(cpu, KVM_SET_SREGS, &special);
    control(cpu, KVM_SET_REGS, &(struct kvm_regs){.rflags = 2});
    control(machine, KVM_SET_CLOCK, &(struct kvm_clock_data){.clock = 7000000000000});
    /* Setting MSR_KVM_SYSTEM_TIME_NEW has KVM publish the clock in the second page at the next entry. */
    struct { struct kvm_msrs head; struct kvm_msr_entry entry; } publish = {{.nmsrs = 1}, {.index = 0x4b564d01, .data = 4097}};
    for (;; usleep(50000)) {
        control(cpu, KVM_SET_MSRS, &publish);
        control(cpu, KVM_RUN, NULL);
        bracket();
    }
}
