// Calls that seccomp answers: 100 with an error, 20 with a signal, and 10 each through a supervisor's error and result.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ANSWER(call, action) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)

static int listener;

static void ignore(int signal) {}

static void *supervise(void *unused) {
    for (int turn = 0; turn < 20; turn++) {
        struct seccomp_notif asked = {0};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &asked);
        struct seccomp_notif_resp answer = {.id = asked.id, .val = turn % 2 ? 0 : 7, .error = turn % 2 ? -EACCES : 0};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    return unused;
}

int main(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        ANSWER(SYS_getppid, SECCOMP_RET_ERRNO | EPERM),
        ANSWER(SYS_getpgid, SECCOMP_RET_TRAP),
        ANSWER(SYS_getsid, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    pthread_t supervisor;
    signal(SIGSYS, ignore);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
    if (listener < 0 || pthread_create(&supervisor, NULL, supervise, NULL)) return 1;
    for (int turn = 0; turn < 100; turn++) syscall(SYS_getppid);
    for (int turn = 0; turn < 20; turn++) syscall(SYS_getpgid, 0), syscall(SYS_getsid, 0);
    return pthread_join(supervisor, NULL);
}
