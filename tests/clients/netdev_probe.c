/*
 * Carries out the steps on its standard input, and prints what the first RDMA device and rdma_cm answer. It uses
 * nothing of fakeverbs, so a real kernel can be asked the same questions.
 *
 *   change WORDS        runs `change WORDS`, then prints the events, and the port and GIDs that differ
 *   send SOURCE PEER    ibv_modify_qp to RTR, and ibv_create_ah, from the GID of SOURCE
 *   resolve SOURCE PEER rdma_resolve_addr and rdma_resolve_route; SOURCE may be -
 *   bind SOURCE         rdma_bind_addr; the id stays, so its events show after a change
 *
 * Linux updates GIDs from a work queue, so there the argument gives the milliseconds to wait after a change.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SLOTS = 16, TEXT = 128, RESOLVE_MS = 400 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct rdma_event_channel *bound_ids;

static void *must(void *object)
{
	if (!object) {
		perror("netdev_probe");
		exit(2);
	}
	return object;
}

static const char *errno_name(int error)
{
	static const struct {
		int error;
		const char *name;
	} names[] = {
		{ 0, "ok" },
		{ EINVAL, "EINVAL" },
		{ ENODEV, "ENODEV" },
		{ ENODATA, "ENODATA" },
		{ ETIMEDOUT, "ETIMEDOUT" },
		{ ENETUNREACH, "ENETUNREACH" },
		{ EHOSTUNREACH, "EHOSTUNREACH" },
		{ EADDRNOTAVAIL, "EADDRNOTAVAIL" },
	};
	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		if (names[i].error == error)
			return names[i].name;
	return strerror(error);
}

static union ibv_gid gid_of(const char *address)
{
	char text[TEXT + 8];
	union ibv_gid gid;
	snprintf(text, sizeof text, "%s%s", strchr(address, ':') ? "" : "::ffff:", address);
	must(inet_pton(AF_INET6, text, &gid) == 1 ? text : NULL);
	return gid;
}

static struct sockaddr *socket_address(const char *address)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found = NULL;
	if (!strcmp(address, "-"))
		return NULL;
	getaddrinfo(address, "7000", &hints, &found);
	return ((struct addrinfo *)must(found))->ai_addr;
}

/* Prints `now` unless it was the last text in `last`. */
static void print_if_new(char *last, const char *now)
{
	if (strcmp(last, now))
		printf("  %s\n", now);
	strcpy(last, now);
}

static void print_port_and_gids(void)
{
	static char last_port[TEXT], last_gids[SLOTS][TEXT];
	char now[TEXT], address[INET6_ADDRSTRLEN], netdev[IF_NAMESIZE];
	struct ibv_port_attr port;
	must(ibv_query_port(context, 1, &port) ? NULL : &port);
	snprintf(now, sizeof now, "%s, MTU %d", ibv_port_state_str(port.state), 128 << port.active_mtu);
	print_if_new(last_port, now);
	for (int index = 0; index < SLOTS; index++) {
		struct ibv_gid_entry entry;
		if (!ibv_query_gid_ex(context, 1, index, &entry, 0))
			snprintf(now, sizeof now, "GID %d: %s on %s", index,
				 inet_ntop(AF_INET6, &entry.gid, address, sizeof address),
				 if_indextoname(entry.ndev_ifindex, netdev) ?: "nothing");
		else if (*last_gids[index])
			snprintf(now, sizeof now, "GID %d: empty", index);
		else
			continue;
		print_if_new(last_gids[index], now);
	}
}

/* Events of different kinds come from different threads of Linux, so only their numbers are compared. */
static void print_events(void)
{
	int counts[64] = { 0 };
	struct ibv_async_event event;
	while (!ibv_get_async_event(context, &event)) {
		counts[event.event_type % 64]++;
		ibv_ack_async_event(&event);
	}
	for (int type = 0; type < 64; type++)
		if (counts[type])
			printf("  event: %s, %d\n", ibv_event_type_str(type), counts[type]);
	for (struct rdma_cm_event *news; !rdma_get_cm_event(bound_ids, &news); rdma_ack_cm_event(news))
		printf("  event: %s\n", rdma_event_str(news->event));
}

static void send_to(const char *source, const char *peer)
{
	struct ibv_ah_attr vector = { .is_global = 1, .port_num = 1, .grh = { .dgid = gid_of(peer), .hop_limit = 1 } };
	union ibv_gid wanted = gid_of(source), gid;
	while (ibv_query_gid(context, 1, vector.grh.sgid_index, &gid) || memcmp(&gid, &wanted, sizeof gid))
		if (++vector.grh.sgid_index == SLOTS - 1)
			break;

	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = must(ibv_create_qp(pd, &init));
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_512, .ah_attr = vector };
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	attr.qp_state = IBV_QPS_RTR;
	int error = ibv_modify_qp(qp, &attr,
				  IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	printf("  modify_qp: %s", errno_name(error));
	if (!error && !ibv_query_qp(qp, &attr, IBV_QP_AV, &init))
		printf(", hop limit %d", attr.ah_attr.grh.hop_limit);
	ibv_destroy_qp(qp);

	struct ibv_ah *ah = ibv_create_ah(pd, &vector);
	printf("; create_ah: %s\n", errno_name(ah ? 0 : errno));
	if (ah)
		ibv_destroy_ah(ah);
}

/* Prints a call's errno, or the event that follows it. Returns whether it succeeded. */
static int print_outcome(struct rdma_cm_id *id, const char *call, int result)
{
	struct rdma_cm_event *event;
	if (result || rdma_get_cm_event(id->channel, &event))
		return !printf("  %s: %s\n", call, errno_name(errno));
	int status = event->status;
	printf("  %s: %s\n", rdma_event_str(event->event), errno_name(-status));
	rdma_ack_cm_event(event);
	return !status;
}

static void resolve(const char *source, const char *peer)
{
	struct rdma_event_channel *channel = must(rdma_create_event_channel());
	struct rdma_cm_id *id;
	must(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ? NULL : id);
	if (print_outcome(id, "resolve_addr", rdma_resolve_addr(id, socket_address(source), socket_address(peer), RESOLVE_MS)) &&
	    print_outcome(id, "resolve_route", rdma_resolve_route(id, RESOLVE_MS))) {
		char address[INET6_ADDRSTRLEN];
		struct ibv_sa_path_rec *path = id->route.path_rec;
		printf("  from %s, hop limit %d, MTU %d\n", inet_ntop(AF_INET6, &path->sgid, address, sizeof address),
		       path->hop_limit, 128 << path->mtu);
	}
	rdma_destroy_id(id);
	rdma_destroy_event_channel(channel);
}

static void bind_to(const char *source)
{
	struct rdma_cm_id *id;
	struct sockaddr *address = socket_address(source);
	((struct sockaddr_in *)address)->sin_port = 0;
	must(rdma_create_id(bound_ids, &id, NULL, RDMA_PS_TCP) ? NULL : id);
	printf("  bind_addr: %s\n", errno_name(rdma_bind_addr(id, address) ? errno : 0));
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	context = must(ibv_open_device(must(((struct ibv_device **)must(ibv_get_device_list(NULL)))[0])));
	pd = must(ibv_alloc_pd(context));
	cq = must(ibv_create_cq(context, 1, NULL, NULL, 0));
	bound_ids = must(rdma_create_event_channel());
	fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
	fcntl(bound_ids->fd, F_SETFL, O_NONBLOCK);
	print_port_and_gids();

	char line[2 * TEXT], first[TEXT], second[TEXT];
	while (fgets(line, sizeof line, stdin)) {
		if (line[0] == ' ')
			continue;
		fputs(line, stdout);
		if (sscanf(line, "change %127s", first) == 1) {
			must(system(line) ? NULL : line);
			usleep(argc > 1 ? 1000 * atoi(argv[1]) : 0);
			print_port_and_gids();
			print_events();
		} else if (sscanf(line, "send %127s %127s", first, second) == 2) {
			send_to(first, second);
		} else if (sscanf(line, "resolve %127s %127s", first, second) == 2) {
			resolve(first, second);
		} else if (sscanf(line, "bind %127s", first) == 1) {
			bind_to(first);
		}
	}
	return 0;
}
