#include "timed.h"

#include <pthread.h>
#include <unistd.h>

static int ping[2], pong[2];

static void *answer(void *unused)
{
	char byte;

	while (read(ping[0], &byte, 1) == 1 && write(pong[1], &byte, 1) == 1)
		;
	return unused;
}

static void work(long count)
{
	pthread_t other;
	char byte = 0;

	if (pipe(ping) || pipe(pong) || pthread_create(&other, NULL, answer, NULL))
		abort();
	while (count--)
		if (write(ping[1], &byte, 1) != 1 || read(pong[0], &byte, 1) != 1)
			abort();
	close(ping[1]);
	pthread_join(other, NULL);
}
