#include "timed.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Five calls a round, each with a path to copy or a descriptor to name. */
static void work(long count)
{
	struct stat about;
	char head[64];

	while (count--) {
		int file = open("/usr/include/stdio.h", O_RDONLY);

		if (fstat(file, &about) || read(file, head, sizeof head) < 0 || close(file) || !access("/no/such/file", F_OK))
			exit(1);
	}
}
