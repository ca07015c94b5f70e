#include "timed.h"

#include <sys/syscall.h>
#include <unistd.h>

static void work(long count)
{
	while (count--)
		syscall(SYS_getppid);
}
