/* Ten sends of 100, 101... bytes over loopback TCP, then one that fails with EPIPE. */
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

int main(void)
{
	static char bytes[200];
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t length = sizeof address;
	int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
	struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
	ioctl(server, SIOCSIFFLAGS, &loopback);
	if (bind(server, (void *)&address, length) || listen(server, 1) || getsockname(server, (void *)&address, &length) ||
	    connect(client, (void *)&address, length))
		return 1;
	for (int size = 100; size < 110; size++)
		if (send(client, bytes, size, 0) != size)
			return 2;
	shutdown(client, SHUT_WR);
	return send(client, bytes, 1, MSG_NOSIGNAL) != -1;
}
