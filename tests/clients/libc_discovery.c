/* Prints what libc's own functions find out about the node. Both isolations must agree on every line. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

static void show_address(const char *label, const struct sockaddr *address, int flags)
{
	char host[NI_MAXHOST];
	struct sockaddr_in6 unscoped;
	if (address->sa_family == AF_INET6) {
		unscoped = *(const struct sockaddr_in6 *)address;
		printf(" scope %u", unscoped.sin6_scope_id);
		unscoped.sin6_scope_id = 0;
		address = (struct sockaddr *)&unscoped;
	}
	int error = getnameinfo(address, address->sa_family == AF_INET ? 16 : 28, host, sizeof host, NULL, 0, flags);
	printf(" %s %s", label, error ? gai_strerror(error) : host);
}

static void paths(void)
{
	const char *paths[] = { "/sys/class/infiniband/fake0/device", "//sys/./class/infiniband/fake0/../..",
				"/sys/class/net/lo/subsystem/../misc/rdma_cm/", "/sys/devices/system/cpu/../../../class/net/eth0",
				"/sys/class/infiniband/none", "/sys/class/infiniband/fake0/node_guid/",
				"/sys/class/infiniband/fake0/node_guid/x", "/sys/class/infiniband_none", "/dev/infiniband/..",
				"/dev/infiniband/uverbs9", "/sys/..", "/sys/class/mem/null" };
	for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
		struct stat status;
		char *real = realpath(paths[i], NULL);
		printf("%s: %s", paths[i], real ? real : strerror(errno));
		printf(", type %o\n", stat(paths[i], &status) ? errno : status.st_mode & S_IFMT);
		free(real);
	}
	char here[PATH_MAX], line[64] = "";
	int sys = open("/sys", O_RDONLY), class = openat(sys, "class", O_RDONLY), copy = dup(class);
	FILE *guid = fdopen(openat(copy, "infiniband/fake0/node_guid", O_RDONLY), "r");
	printf("openat: %s", guid ? fgets(line, sizeof line, guid) : "nothing\n");
	if (fchdir(class) == 0 && chdir("infiniband/fake0/ports") == 0)
		printf("getcwd: %s %d\n", getcwd(here, sizeof here), access("../device/../../../../system", F_OK));
}

static void listings(void)
{
	glob_t found;
	if (glob("/{sys/class/inf*/*,dev/inf*/*,s?s/class/net/*}", GLOB_BRACE, NULL, &found) == 0)
		for (size_t i = 0; i < found.gl_pathc; i++)
			printf("glob: %s\n", found.gl_pathv[i]);
	globfree(&found);

	struct dirent **entries, *entry;
	int count = scandir("/sys/bus/pci/devices", &entries, NULL, alphasort);
	for (int i = 0; i < count; free(entries[i++]))
		printf("scandir: %s\n", entries[i]->d_name);
	free(entries);

	DIR *classes = opendir("/sys/class");
	int passes[3] = { 0 };
	readdir(classes);
	long second = telldir(classes);
	for (int pass = 0; pass < 3; pass++) {
		while ((entry = readdir(classes)))
			passes[pass]++;
		pass ? rewinddir(classes) : seekdir(classes, second);
	}
	printf("readdir: %d %d %d\n", passes[0], passes[1], passes[2]);
	closedir(classes);
}

static void names(void)
{
	struct utsname system;
	char name[65];
	uname(&system);
	gethostname(name, sizeof name);
	printf("names: %s %s %d", system.nodename, name, gethostname(name, 3));
	struct addrinfo hints = { .ai_flags = AI_CANONNAME | AI_ADDRCONFIG, .ai_family = AF_INET }, *found;
	if (getaddrinfo("NODE2", "7", &hints, &found) == 0) {
		printf(" %s", found->ai_canonname);
		show_address("is", found->ai_addr, NI_NUMERICHOST);
		show_address("is", found->ai_addr, NI_NAMEREQD);
		freeaddrinfo(found);
	}
	struct hostent *host = gethostbyname("node2");
	struct in_addr address = *(struct in_addr *)host->h_addr;
	printf(" %s %s", host->h_name, inet_ntoa(address));
	printf(" %s\n", gethostbyaddr(&address, sizeof address, AF_INET)->h_name);
}

static void interfaces(void)
{
	struct ifaddrs *all;
	getifaddrs(&all);
	for (struct ifaddrs *it = all; it; it = it->ifa_next) {
		printf("getifaddrs: %s %#x family %d", it->ifa_name, it->ifa_flags, it->ifa_addr->sa_family);
		if (it->ifa_addr->sa_family != AF_PACKET) {
			show_address("address", it->ifa_addr, NI_NUMERICHOST);
			show_address("mask", it->ifa_netmask, NI_NUMERICHOST);
		}
		if (it->ifa_addr->sa_family == AF_INET)
			show_address("broadcast", it->ifa_broadaddr, NI_NUMERICHOST);
		puts("");
	}
	freeifaddrs(all);

	struct if_nameindex *indices = if_nameindex();
	for (struct if_nameindex *it = indices; it->if_index; it++) {
		char name[IF_NAMESIZE];
		printf("index: %u %s\n", if_nametoindex(it->if_name), if_indextoname(it->if_index, name));
	}
	if_freenameindex(indices);
	printf("no index: %u\n", if_nametoindex("none0"));

	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	struct ifreq requests[16], missing = { .ifr_name = "none0" };
	struct ifconf list = { sizeof requests, { .ifcu_req = requests } };
	ioctl(fd, SIOCGIFCONF, &list);
	for (struct ifreq *it = requests; it < requests + list.ifc_len / sizeof *it; it++) {
		printf("ioctl: %s", it->ifr_name);
		show_address("address", &it->ifr_addr, NI_NUMERICHOST);
		if (ioctl(fd, SIOCGIFNETMASK, it) == 0)
			show_address("mask", &it->ifr_addr, NI_NUMERICHOST);
		if (ioctl(fd, SIOCGIFBRDADDR, it) == 0)
			show_address("broadcast", &it->ifr_addr, NI_NUMERICHOST);
		printf(" flags %#x", ioctl(fd, SIOCGIFFLAGS, it) ? -1 : it->ifr_flags);
		printf(" mtu %d", ioctl(fd, SIOCGIFMTU, it) ? -1 : it->ifr_mtu);
		printf(" mac ..%02hhx", ioctl(fd, SIOCGIFHWADDR, it) ? -1 : it->ifr_hwaddr.sa_data[5]);
		printf(" index %d\n", ioctl(fd, SIOCGIFINDEX, it) ? -1 : it->ifr_ifindex);
	}
	printf("no interface: %s\n", ioctl(fd, SIOCGIFMTU, &missing) ? strerror(errno) : "found");
}

int main(void)
{
	paths();
	listings();
	names();
	interfaces();
	return 0;
}
