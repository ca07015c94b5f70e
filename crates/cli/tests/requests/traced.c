/* Calls whose arguments, descriptors and bytes are known beforehand. It works in the current folder. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static char data[1000] = "a \"secret\"\n", shared[4096], *self;

/* Text in a page that this process has never touched. */
static char *absent(const char *text)
{
	int file = memfd_create("page", 0);

	write(file, text, strlen(text) + 1);
	char *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);

	close(file);
	return page;
}

static void await_call(pid_t task, long number)
{
	char path[64], line[32] = "";

	sprintf(path, "/proc/%d/syscall", task);
	while (line[0] < '0' || line[0] > '9' || atol(line) != number) {
		int file = open(path, O_RDONLY);

		memset(line, 0, sizeof line), read(file, line, sizeof line - 1), close(file), usleep(1000);
	}
}

static void *overwrite(void *path)
{
	await_call(getpid(), SYS_openat);
	strcpy(path, "overwritten");
	close(open("queue", O_WRONLY));
	return 0;
}

static void open_while_overwritten(char *path, int flags)
{
	pthread_t other;

	pthread_create(&other, 0, overwrite, path);
	close(open(path, flags));
	pthread_join(other, 0);
}

static void *become_another(void *unused)
{
	await_call(getpid(), SYS_rt_sigsuspend);
	execv(absent(self), (char *[]){ "second", absent("end"), 0 });
	return unused;
}

static void moments(void)
{
	pthread_t other;
	sigset_t none = { 0 };

	access(absent("not-faulted-in"), R_OK);
	access((char *)8, W_OK);
	mkfifo("queue", 0600);
	open_while_overwritten(strcpy(shared, "queue"), O_RDONLY | O_NOCTTY);
	open_while_overwritten(absent("queue"), O_RDONLY | O_NOFOLLOW);
	symlink("target", "link");
	readlinkat(AT_FDCWD, strcpy(shared, "link"), shared, 100);
	memset(shared, 'x', 3000);
	access(shared, X_OK);
	pthread_create(&other, 0, become_another, 0);
	sigsuspend(&none);
}

static void ignore(int signal)
{
}

static pid_t child_in(long number, long a, long b, long c, long d)
{
	pid_t child = fork();

	if (!child)
		syscall(number, a, b, c, d), _exit(0);
	await_call(child, number);
	return child;
}

__attribute__((noipa)) void linger(void *watched)
{
	syscall(SYS_ppoll, watched, 1, 0, 0, 8), _exit(0);
}

static void endings(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_chroot, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EDOM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct iovec byte = { shared, 1 };
	int ends[2];

	/* A read that is made again after a handler. */
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, 0);
	pipe(ends);
	pid_t child = child_in(SYS_readv, ends[0], (long)&byte, 1, 0);

	kill(child, SIGSTOP), waitpid(child, 0, WUNTRACED), kill(child, SIGUSR1), kill(child, SIGCONT);
	write(ends[1], "x", 1), waitpid(child, 0, 0);
	/* A sleep that is carried on after a stop, and in which its process is killed. */
	child = child_in(SYS_nanosleep, (long)&(struct timespec){ 600, 5 }, 0, 0, 0);
	kill(child, SIGSTOP), waitpid(child, 0, WUNTRACED), kill(child, SIGCONT);
	await_call(child, SYS_restart_syscall);
	kill(child, SIGKILL), waitpid(child, 0, 0);
	prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
	prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, rules });
	chroot("refused");
	/* A call that outlasts the run. Its process ends with the tracer. */
	pid_t tracer = getppid();

	child = fork();
	if (!child) {
		struct { int descriptor; short events, found; } end = { syscall(SYS_pidfd_open, tracer, 0), 1 };

		close(1), close(2), linger(&end);
	}
	await_call(child, SYS_ppoll);
}

static void signals(void)
{
	struct sockaddr_un address;

	getsockname(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, &(socklen_t){ sizeof address });
	signal(SIGUSR1, ignore), raise(SIGUSR1);
	pid_t child = child_in(SYS_nanosleep, (long)&(struct timespec){ 600 }, 0, 0, 0);

	kill(child, SIGTERM), waitpid(child, 0, 0);
	if (!fork())
		prctl(PR_SET_DUMPABLE, 0), *(volatile int *)24 = 1;
	wait(0);
	signal(SIGCHLD, ignore);
	if (!fork())
		_exit(7);
	wait(0);
	/* The kernel ends this thread as if by SIGKILL. */
	pthread_create(&(pthread_t){ 0 }, 0, (void *)pause, 0);
}

static int create(const char *path)
{
	return open(path, O_RDWR | O_CREAT, 0600);
}

static int pass(int descriptor)
{
	union { struct cmsghdr head; char room[CMSG_SPACE(sizeof(int))]; } rights = { { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ data, 1 }, 1, &rights, sizeof rights };
	int ends[2];

	socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
	memcpy(CMSG_DATA(&rights.head), &descriptor, sizeof descriptor);
	sendmsg(ends[0], &message, 0), close(descriptor), create("in-its-place"), recvmsg(ends[1], &message, 0);
	memcpy(&descriptor, CMSG_DATA(&rights.head), sizeof descriptor);
	return descriptor;
}

static int bound(int type, struct sockaddr_in *address)
{
	int made = socket(AF_INET, type, 0);

	*address = (struct sockaddr_in){ AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	bind(made, (void *)address, sizeof *address), getsockname(made, (void *)address, &(socklen_t){ sizeof *address });
	return made;
}

/* Tells two ports, and then waits for its input to end. */
static void descriptors(void)
{
	struct sockaddr_in stream, datagram;
	struct sockaddr_un local = { AF_UNIX, "app.sock" };
	int early = create("early"), listener = bound(SOCK_STREAM, &stream), sink = bound(SOCK_DGRAM, &datagram);
	int client = socket(AF_INET, SOCK_STREAM, 0), file;

	listen(listener, 1), connect(client, (void *)&stream, sizeof stream);
	int served = accept(listener, 0, 0);

	printf("%d %d ready\n", ntohs(stream.sin_port), ntohs(datagram.sin_port)), fflush(stdout);
	read(0, shared, 1);
	for (int i = 0; i < 10; i++)
		write(early, data, 100);
	fsync(early), pread(early, shared, 4096, 400);
	file = create("doubled"), dup2(file, 50), close(file), write(50, data, 11);
	file = create("reused"), write(file, data, 12), close(file);
	write(pass(create("passed")), data, 13);
	file = create("inherited");
	if (!fork())
		write(file, data, 14), _exit(0);
	wait(0);
	sendfile(create("copy"), early, &(off_t){ 0 }, 250);
	file = create("gone"), unlink("gone"), write(file, data, 15);

	write(client, data, 700), recv(served, shared, 700, MSG_PEEK), recv(served, shared, 700, MSG_WAITALL);
	write(served, data, 30), read(client, shared, 30);
	file = socket(AF_INET, SOCK_DGRAM, 0);
	sendto(file, data, 40, 0, (void *)&datagram, sizeof datagram), connect(file, (void *)&datagram, sizeof datagram);
	struct mmsghdr two[2] = { { { .msg_iov = &(struct iovec){ data, 5 }, 1 } }, { { .msg_iov = &(struct iovec){ data, 6 }, 1 } } };

	sendmmsg(file, two, 2, 0), close(sink);
	listener = socket(AF_UNIX, SOCK_STREAM, 0), bind(listener, (void *)&local, sizeof local), listen(listener, 1);
	file = socket(AF_UNIX, SOCK_STREAM, 0), connect(file, (void *)&local, sizeof local), write(file, data, 50);

	dup3(create("closed-on-exec"), 60, O_CLOEXEC), dup2(create("kept-on-exec"), 61);
	execl(self, self, "executed", NULL);
}

int main(int count, char **words)
{
	self = words[0];
	if (!strcmp(words[1], "moments"))
		moments();
	if (!strcmp(words[1], "endings"))
		endings();
	if (!strcmp(words[1], "signals"))
		signals();
	if (!strcmp(words[1], "descriptors"))
		descriptors();
	if (!strcmp(words[1], "executed"))
		write(60, data, 1), fcntl(create("after-exec"), F_DUPFD, 60), write(60, data, 16), write(61, data, 17);
	if (!strcmp(words[1], "choices"))
		usleep(200000), rmdir("nowhere"), write(create("made"), data, 11), getppid(), getppid(), getppid();
	return 0;
}
