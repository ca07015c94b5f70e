/* A virtual machine in real mode. Virtual CPU 0 goes round its loop 100 times and CPU 1 then 11 times.
 * Each round makes two port accesses, one CPUID and one read of emulated memory. The first access of each
 * CPU is answered after 20 ms. */
#include <fcntl.h>
#include <linux/kvm.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

static const char GUEST[] = "\xe6\x42"     /* 0: out 0x42, al */
                            "\xe4\x42"     /*    in al, 0x42 */
                            "\x0f\xa2"     /*    cpuid */
                            "\xa0\x00\x90" /*    mov al, [0x9000] */
                            "\x4f"         /*    dec di */
                            "\x75\xf4"     /*    jnz 0 */
                            "\xf4";        /*    hlt */
static _Alignas(4096) char memory[4096];
static int kvm, machine;

static int control(int descriptor, unsigned long request, const void *argument) {
    int result = ioctl(descriptor, request, argument);
    if (result < 0) {
        perror("KVM");
        exit(1);
    }
    return result;
}

static void *run_cpu(void *number) {
    int cpu = control(machine, KVM_CREATE_VCPU, number), size = control(kvm, KVM_GET_VCPU_MMAP_SIZE, NULL);
    struct kvm_run *state = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, cpu, 0);
    struct kvm_sregs special;
    control(cpu, KVM_GET_SREGS, &special);
    special.cs.selector = 0;
    special.cs.base = 0;
    control(cpu, KVM_SET_SREGS, &special);
    control(cpu, KVM_SET_REGS, &(struct kvm_regs){.rflags = 2, .rdi = number ? 11 : 100});
    control(cpu, KVM_RUN, NULL);
    usleep(20000);
    while (state->exit_reason == KVM_EXIT_IO || state->exit_reason == KVM_EXIT_MMIO) control(cpu, KVM_RUN, NULL);
    if (state->exit_reason != KVM_EXIT_HLT) exit(2);
    return NULL;
}

int main(void) {
    kvm = open("/dev/kvm", O_RDWR);
    machine = control(kvm, KVM_CREATE_VM, NULL);
    memcpy(memory, GUEST, sizeof GUEST);
    control(machine, KVM_SET_USER_MEMORY_REGION,
            &(struct kvm_userspace_memory_region){.memory_size = sizeof memory, .userspace_addr = (unsigned long)memory});
    for (long number = 0; number < 2; number++) {
        pthread_t thread;
        pthread_create(&thread, NULL, run_cpu, (void *)number);
        pthread_join(thread, NULL);
    }
    return 0;
}
