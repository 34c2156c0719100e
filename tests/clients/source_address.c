/*
 * Usage: source_address bind|resolve IPV4...
 * Binds or resolves each address on an id of its own, and prints the source address and device that the id then has.
 */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
	for (int i = 2; i < argc; i++) {
		struct sockaddr_in ipv4 = { .sin_family = AF_INET, .sin_addr.s_addr = inet_addr(argv[i]) };
		struct sockaddr *address = (struct sockaddr *)&ipv4;
		struct rdma_cm_id *id;

		if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) ||
		    (strcmp(argv[1], "bind") ? rdma_resolve_addr(id, NULL, address, 2000) : rdma_bind_addr(id, address))) {
			perror(argv[i]);
			return 1;
		}
		printf("%s %s\n", inet_ntoa(id->route.addr.src_sin.sin_addr),
		       id->verbs ? ibv_get_device_name(id->verbs->device) : "no device");
	}
	return 0;
}
