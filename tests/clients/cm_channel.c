/* What programs expect of an rdma_cm event channel as a descriptor. Run it on node1 of a pair: cm_channel CASE. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_cma_abi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPECT(claim) \
	((claim) ? (void)0 : (fprintf(stderr, "line %d: %s (errno: %m)\n", __LINE__, #claim), exit(1)))
#define FAILS(call, error) EXPECT((call) == -1 && errno == (error))

static struct rdma_event_channel *channel;

static struct sockaddr_in address(const char *text, int port)
{
	return (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = { inet_addr(text) } };
}

/* A new id with one event waiting. */
static struct rdma_cm_id *resolving(struct rdma_event_channel *on)
{
	struct sockaddr_in peer = address("198.51.100.2", 7471);
	struct rdma_cm_id *id;

	EXPECT(!rdma_create_id(on, &id, NULL, RDMA_PS_TCP));
	EXPECT(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 2000));
	return id;
}

static struct rdma_cm_id *take(struct rdma_event_channel *from, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	EXPECT(!rdma_get_cm_event(from, &event));
	EXPECT(event->event == type);
	struct rdma_cm_id *id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static int readable(struct rdma_event_channel *which)
{
	return poll(&(struct pollfd){ .fd = which->fd, .events = POLLIN }, 1, 0);
}

static void readiness(void)
{
	struct epoll_event edge = { .events = EPOLLIN | EPOLLET };
	struct rdma_cm_event *event;
	int epoll = epoll_create1(0);

	EXPECT(!fcntl(channel->fd, F_SETFL, O_NONBLOCK) && !epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &edge));
	EXPECT(!readable(channel));
	FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
	struct rdma_cm_id *ids[] = { resolving(channel), resolving(channel), resolving(channel) };
	for (int i = 0; i < 2; i++) {
		EXPECT(epoll_wait(epoll, &edge, 1, 0) == 1);
		EXPECT(take(channel, RDMA_CM_EVENT_ADDR_RESOLVED) == ids[i]);
	}
	EXPECT(readable(channel) && !rdma_destroy_id(ids[2]) && !readable(channel));
	FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
}

static void migration(void)
{
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct rdma_cm_id *id = resolving(channel);

	EXPECT(!rdma_migrate_id(id, other) && !readable(channel) && readable(other));
	EXPECT(take(other, RDMA_CM_EVENT_ADDR_RESOLVED) == id && !readable(other));
	EXPECT(!rdma_migrate_id(id, NULL) && !rdma_resolve_route(id, 2000));
	EXPECT(id->event->event == RDMA_CM_EVENT_ROUTE_RESOLVED && !rdma_destroy_id(id));
}

static void *take_one(void *unused)
{
	return take(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
}

static void threads(void)
{
	pthread_t waiters[8];

	for (int round = 0; round < 25; round++) {
		for (int i = 0; i < 8; i++)
			EXPECT(!pthread_create(&waiters[i], NULL, take_one, NULL));
		for (int i = 0; i < 8; i++)
			resolving(channel);
		for (int i = 0; i < 8; i++) {
			void *id;
			EXPECT(!pthread_join(waiters[i], &id) && !rdma_destroy_id(id));
		}
		EXPECT(!readable(channel));
	}
}

static void *poll_then_take(void *stop)
{
	struct pollfd files[] = { { .fd = *(int *)stop, .events = POLLIN }, { .fd = channel->fd, .events = POLLIN } };
	struct rdma_cm_event *event;

	/* librdmacm turns the event into ADDR_ERROR if the id is gone when it asks for the address. */
	while (poll(files, 2, -1) > 0 && !files[0].revents) {
		EXPECT(!rdma_get_cm_event(channel, &event));
		EXPECT(event->event == RDMA_CM_EVENT_ADDR_RESOLVED || event->event == RDMA_CM_EVENT_ADDR_ERROR);
		rdma_ack_cm_event(event);
	}
	return NULL;
}

/* As in rping: if the event that the thread has seen goes with its id, the thread never ends. */
static void polling_thread(void)
{
	for (int round = 0; round < 200; round++) {
		int stop = eventfd(0, 0);
		pthread_t thread;

		struct rdma_cm_id *first = resolving(channel);
		EXPECT(!pthread_create(&thread, NULL, poll_then_take, &stop));
		while (readable(channel))
			usleep(100);
		EXPECT(!rdma_destroy_id(first) && !rdma_destroy_id(resolving(channel)));
		EXPECT(!eventfd_write(stop, 1) && !pthread_join(thread, NULL) && !close(stop));
	}
}

static void *take_one_and_stall(void *barrier)
{
	take_one(NULL);
	pthread_barrier_wait(barrier);
	pthread_barrier_wait(barrier);
	return NULL;
}

static void stalled_thread(void)
{
	pthread_barrier_t barrier;
	pthread_t thread;

	EXPECT(!pthread_barrier_init(&barrier, NULL, 2) && !pthread_create(&thread, NULL, take_one_and_stall, &barrier));
	resolving(channel);
	pthread_barrier_wait(&barrier);
	for (int i = 0; i < 1000; i++)
		EXPECT(!rdma_destroy_id(resolving(channel)) && !readable(channel));
	pthread_barrier_wait(&barrier);
	EXPECT(!pthread_join(thread, NULL));
}

static void cancellation(void)
{
	pthread_t waiter;
	void *result;

	/* The thread is cancelled ever later, so at every stage from not yet started to asleep. */
	for (int delay = 0; delay < 20000; delay = 2 * delay + 1) {
		EXPECT(!pthread_create(&waiter, NULL, take_one, NULL));
		usleep(delay);
		EXPECT(!pthread_cancel(waiter) && !pthread_join(waiter, &result) && result == PTHREAD_CANCELED);
	}
	EXPECT(resolving(channel) == take_one(NULL));
}

static void ignore(int signal)
{
}

static void signals(void)
{
	struct sockaddr_in nobody = address("198.51.100.77", 7471);
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 5000 }, { 0, 5000 } }, NULL);
	FAILS(rdma_get_cm_event(channel, &event), EINTR);

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL);
	EXPECT(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	EXPECT(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&nobody, 100));
	take(channel, RDMA_CM_EVENT_ADDR_ERROR);
}

static void inheritance(void)
{
	struct sockaddr_in own = address("198.51.100.1", 7471);
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct rdma_cm_id *id = resolving(channel), *holder, *rival;
	int status;

	EXPECT(!rdma_create_id(channel, &holder, NULL, RDMA_PS_TCP) && !rdma_bind_addr(holder, (struct sockaddr *)&own));
	if (!fork()) {
		struct rdma_cm_event *event;
		FAILS(rdma_get_cm_event(channel, &event), EACCES);
		_exit(0);
	}
	EXPECT(wait(&status) > 0 && status == 0 && take_one(NULL) == id && !readable(channel));

	int copy = dup(channel->fd);
	rdma_destroy_event_channel(channel);
	EXPECT(!rdma_create_id(other, &rival, NULL, RDMA_PS_TCP));
	FAILS(rdma_bind_addr(rival, (struct sockaddr *)&own), EADDRINUSE);
	close(copy);
	EXPECT(!rdma_bind_addr(rival, (struct sockaddr *)&own));
}

static void own_path(void)
{
	struct rdma_cm_id *model = resolving(NULL), *id = resolving(NULL);

	EXPECT(!rdma_resolve_route(model, 2000));
	struct ibv_sa_path_rec *found = model->route.path_rec;
	struct ibv_path_data data = {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = { .dgid = found->dgid, .sgid = found->sgid, .dlid = found->dlid, .slid = found->slid,
			  .pkey = found->pkey, .qosclass_sl = htons(5), .mtu = IBV_MTU_512, .packetlifetime = 11,
			  .tclass = 96, .flowlabel_hoplimit = htonl(0xabcde << 8 | 2) },
	};
	EXPECT(!rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof data));
	take(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	struct ibv_sa_path_rec *set = id->route.path_rec;
	EXPECT(set->sl == 5 && set->mtu == IBV_MTU_512 && set->packet_life_time == 11 && set->traffic_class == 96);
	EXPECT(set->flow_label == htonl(0xabcde) && set->hop_limit == 2 && set->pkey == 0xffff);
	EXPECT(set->dlid == found->dlid && set->dlid != set->slid && !memcmp(&set->dgid, &found->dgid, 16));
}

#define HEADER(name, type, answer) .cmd = UCMA_CMD_##name, .in = sizeof(struct ucma_abi_##type) - 8, .out = (answer)
#define SEND(command) write(channel->fd, &(command), sizeof(command))

/* The commands from before AF_IB, which librdmacm falls back to and other libraries still write. */
static void old_commands(void)
{
	struct sockaddr_in own = address("198.51.100.1", 7471), peer = address("198.51.100.2", 7472);
	struct ucma_abi_create_id_resp made;
	struct ucma_abi_query_route_resp route;
	struct ucma_abi_create_id create = { HEADER(CREATE_ID, create_id, sizeof made), .uid = 1,
					     .response = (uintptr_t)&made, .ps = RDMA_PS_UDP };

	EXPECT(SEND(create) == sizeof create);
	struct ucma_abi_bind_ip bind = { HEADER(BIND_IP, bind_ip, 0), .id = made.id };
	struct ucma_abi_resolve_ip resolve = { HEADER(RESOLVE_IP, resolve_ip, 0), .id = made.id, .timeout_ms = 2000 };
	struct ucma_abi_resolve_route path = { HEADER(RESOLVE_ROUTE, resolve_route, 0), .id = made.id, .timeout_ms = 1 };
	struct ucma_abi_query query = { HEADER(QUERY_ROUTE, query, sizeof route), .id = made.id,
					.response = (uintptr_t)&route };
	memcpy(&bind.addr, &own, sizeof own);
	memcpy(&resolve.dst_addr, &peer, sizeof peer);
	EXPECT(SEND(bind) > 0 && SEND(resolve) > 0 && SEND(path) > 0 && SEND(query) > 0);
	EXPECT(!memcmp(&route.src_addr, &own, sizeof own) && !memcmp(&route.dst_addr, &peer, sizeof peer));
	EXPECT(route.node_guid == ibv_get_device_guid(*ibv_get_device_list(NULL)) && route.port_num == 1);
	EXPECT(route.num_paths == 1 && route.ib_route[0].dlid != route.ib_route[0].slid);
}

static void bad_commands(void)
{
	struct ucma_abi_create_id_resp made;
	const struct ucma_abi_create_id good = { HEADER(CREATE_ID, create_id, sizeof made),
						 .response = (uintptr_t)&made, .ps = RDMA_PS_TCP };
	struct ucma_abi_create_id bad[] = { good, good, good, good };
	struct ucma_abi_disconnect stranger = { HEADER(DISCONNECT, disconnect, 0), .id = 4711 };
	struct ucma_abi_migrate_id migrate = { HEADER(MIGRATE_ID, migrate_id, sizeof made),
					       .response = (uintptr_t)&made, .fd = STDERR_FILENO };

	FAILS(write(channel->fd, &good, 7), EINVAL);
	FAILS(write(channel->fd, &good, sizeof good - 1), EINVAL);
	bad[0].cmd = 1000, bad[1].ps = 7, bad[2].out = 3, bad[3].response = 0;
	FAILS(SEND(bad[0]), EINVAL);
	FAILS(SEND(bad[1]), EINVAL);
	FAILS(SEND(bad[2]), ENOSPC);
	FAILS(SEND(bad[3]), EFAULT);
	FAILS(SEND(stranger), ENOENT);
	FAILS(SEND(migrate), EINVAL);
	EXPECT(SEND(good) == sizeof good);
}

/* The test ends the supervisor once this has printed. */
static void orphan(void)
{
	struct rdma_cm_id *id = resolving(channel);
	struct rdma_cm_event *event;

	take_one(NULL);
	puts("waiting");
	fflush(stdout);
	FAILS(rdma_get_cm_event(channel, &event), EIO);
	FAILS(rdma_resolve_route(id, 2000), EIO);
	EXPECT(!rdma_destroy_id(id));
}

int main(int argc, char **argv)
{
#define CASE(name) { #name, name }
	const struct {
		const char *name;
		void (*run)(void);
	} cases[] = { CASE(readiness), CASE(migration), CASE(threads), CASE(cancellation), CASE(signals),
		      CASE(inheritance), CASE(own_path), CASE(old_commands), CASE(bad_commands), CASE(orphan),
		      CASE(polling_thread), CASE(stalled_thread) };

	EXPECT(argc == 2 && (channel = rdma_create_event_channel()));
	for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
		if (!strcmp(argv[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	EXPECT(!"there is such a case");
}
