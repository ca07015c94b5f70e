/* Makes known requests of /dev/vda, past the page cache. The argument picks which. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/blkpg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 4096, MEGABYTE = 1 << 20 };
static _Alignas(BLOCK) char buffer[MEGABYTE];

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Twenty reads, one after another. Five lie in the second megabyte. */
static int reads(int disk) {
    long long start = now();
    for (int i = 0; i < 20; i++)
        if (pread(disk, buffer, BLOCK, (i < 5 ? MEGABYTE : 2 * MEGABYTE) + i * BLOCK) != BLOCK) return 1;
    return printf("{\"table\":\"own\",\"total_ns\":%lld}\n", now() - start) < 0;
}

/* Eight adjacent writes in one batch, a flush, and one read of a megabyte. */
static int shapes(int disk) {
    aio_context_t context = 0;
    struct iocb writes[8], *batch[8];
    struct io_event done[8];
    for (int i = 0; i < 8; i++) {
        writes[i] = (struct iocb){.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = disk, .aio_nbytes = BLOCK,
                                  .aio_buf = (unsigned long)buffer + i * BLOCK, .aio_offset = i * BLOCK};
        batch[i] = &writes[i];
    }
    return syscall(SYS_io_setup, 8, &context) || syscall(SYS_io_submit, context, 8, batch) != 8
        || syscall(SYS_io_getevents, context, 8, 8, done, NULL) != 8 || fsync(disk)
        || pread(disk, buffer, MEGABYTE, 0) != MEGABYTE;
}

/* Adds or deletes a partition over the second megabyte. */
static int partition(int disk, int operation) {
    struct blkpg_partition second = {.start = MEGABYTE, .length = MEGABYTE, .pno = 1};
    return ioctl(disk, BLKPG, &(struct blkpg_ioctl_arg){.op = operation, .datalen = sizeof second, .data = &second});
}

int main(int argc, char **argv) {
    int disk = open("/dev/vda", O_RDWR | O_DIRECT);
    if (disk < 0 || argc < 2) return 1;
    memset(buffer, 1, sizeof buffer);
    if (!strcmp(argv[1], "reads")) return reads(disk);
    if (!strcmp(argv[1], "shapes")) return shapes(disk);
    return partition(disk, strcmp(argv[1], "add") ? BLKPG_DEL_PARTITION : BLKPG_ADD_PARTITION);
}
