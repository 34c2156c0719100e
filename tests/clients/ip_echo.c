/* Shows the addresses that both ends of a TCP or UDP exchange see.
 *
 *   ip_echo serve tcp|udp ADDRESS PORT [v6only]    returns once it listens, and serves on in the background
 *   ip_echo call tcp|udp|sendto|sendmmsg ADDRESS PORT [SOURCE]    with IP_ECHO_NO_REPLY set, it only sends
 *   ip_echo call quit ADDRESS PORT                 returns once the TCP server there is ending
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct address {
	struct sockaddr_storage storage;
	socklen_t size;
};

#define EMPTY { .size = sizeof(struct sockaddr_storage) }
#define RAW(address) ((struct sockaddr *)&(address).storage)

static long must(long result, const char *call)
{
	if (result < 0) {
		printf("%s: %s\n", call, strerror(errno));
		exit(1);
	}
	return result;
}

static struct addrinfo *resolve(const char *host, const char *port, int type)
{
	struct addrinfo hints = { .ai_socktype = type }, *found;
	int error = getaddrinfo(host, port, &hints, &found);
	if (error) {
		printf("%s: %s\n", host, gai_strerror(error));
		exit(1);
	}
	return found;
}

static char *text(struct address address)
{
	char host[NI_MAXHOST] = "?";
	getnameinfo(RAW(address), address.size, host, sizeof host, NULL, 0, NI_NUMERICHOST);
	return strdup(host);
}

static char *local(int fd)
{
	struct address address = EMPTY;
	must(getsockname(fd, RAW(address), &address.size), "getsockname");
	return text(address);
}

static void serve(int fd, struct addrinfo *at, int v6only)
{
	int on = 1, is_stream = at->ai_socktype == SOCK_STREAM;
	char name[65], data[256];
	gethostname(name, sizeof name);
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, is_stream * sizeof on);
	setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &v6only, sizeof v6only);
	must(bind(fd, at->ai_addr, at->ai_addrlen), "bind");
	if (is_stream)
		must(listen(fd, 8), "listen");
	must(daemon(1, 0), "daemon");
	for (;;) {
		struct address peer = EMPTY;
		int link = is_stream ? accept(fd, RAW(peer), &peer.size) : fd;
		long got = is_stream ? read(link, data, 1) : recvfrom(fd, data, 1, 0, RAW(peer), &peer.size);
		if (got == 1 && data[0] == 'q')
			exit(0);
		int length = snprintf(data, sizeof data, "%s at %s hears %s", name, local(link), text(peer));
		sendto(link, data, length, MSG_NOSIGNAL, is_stream ? NULL : RAW(peer), is_stream ? 0 : peer.size);
		if (is_stream)
			close(link);
	}
}

static void call(int fd, struct addrinfo *to, const char *how)
{
	char data[256] = "?";
	struct address peer = EMPTY;
	struct iovec part = { data, 1 };
	struct mmsghdr message = { { to->ai_addr, to->ai_addrlen, &part, 1 } };
	if (!strcmp(how, "sendto")) {
		must(sendto(fd, data, 1, 0, to->ai_addr, to->ai_addrlen), how);
	} else if (!strcmp(how, "sendmmsg")) {
		must(sendmmsg(fd, &message, 1, 0), how);
	} else {
		must(connect(fd, to->ai_addr, to->ai_addrlen), "connect");
		must(getpeername(fd, RAW(peer), &peer.size), "getpeername");
		must(write(fd, strcmp(how, "quit") ? data : "q", 1), "write");
	}
	if (getenv("IP_ECHO_NO_REPLY"))
		return;
	int is_connected = peer.storage.ss_family != 0;
	long length = must(recvfrom(fd, data, sizeof data, 0, is_connected ? NULL : RAW(peer), &peer.size), "recvfrom");
	if (length > 0)
		printf("%s calls %s: %.*s\n", local(fd), text(peer), (int)length, data);
}

int main(int argc, char **argv)
{
	if (argc < 5)
		return 2;
	int type = strcmp(argv[2], "tcp") && strcmp(argv[2], "quit") ? SOCK_DGRAM : SOCK_STREAM;
	struct addrinfo *address = resolve(argv[3], argv[4], type);
	int fd = must(socket(address->ai_family, type, 0), "socket");
	if (!strcmp(argv[1], "serve"))
		serve(fd, address, argc > 5);
	if (argc > 5) {
		struct addrinfo *source = resolve(argv[5], "0", type);
		must(bind(fd, source->ai_addr, source->ai_addrlen), "bind");
	}
	call(fd, address, argv[2]);
	return 0;
}
