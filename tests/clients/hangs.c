/* Programs that wait for ever, each for its own reason. Each prints "waiting" just before. */
#include "rig.h"

#include <netinet/in.h>
#include <rdma/rdma_cma.h>

static struct side a, b;

static void announce(void) {
    puts("waiting");
    fflush(stdout);
}

static void spin_on(struct ibv_cq *cq) {
    struct ibv_wc wc;
    announce();
    while (ibv_poll_cq(cq, 1, &wc) >= 0) {}
}

static void sleep_on_channel(void) {
    struct ibv_cq *cq;
    void *context;
    announce();
    ibv_get_cq_event(b.channel, &cq, &context);
}

static void send_one(void) {
    post_recv(&b, 0, 8);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
}

/* Leaves the event of one message unacknowledged. */
static void wake_once(void) {
    struct ibv_cq *cq;
    void *context;
    OK(ibv_req_notify_cq(b.recv_cq, 0));
    send_one();
    OK(ibv_get_cq_event(b.channel, &cq, &context));
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
}

ROLE(unsignalled) {
    pair(&a, &b, IBV_QPT_RC);
    struct request made = request(&a, IBV_WR_RDMA_WRITE, 0, 8);
    made.wr.send_flags = 0;
    for (int i = 0; i < 3; i++) OK(submit(&a, &made));
    spin_on(a.send_cq);
}

ROLE(other_cq) {
    pair(&a, &b, IBV_QPT_RC);
    send_one();
    spin_on(b.send_cq);
}

ROLE(not_armed_again) {
    pair(&a, &b, IBV_QPT_RC);
    wake_once();
    send_one();
    sleep_on_channel();
}

ROLE(solicited_only) {
    pair(&a, &b, IBV_QPT_RC);
    OK(ibv_req_notify_cq(b.recv_cq, 1));
    send_one();
    sleep_on_channel();
}

ROLE(unacknowledged) {
    pair(&a, &b, IBV_QPT_RC);
    wake_once();
    OK(ibv_destroy_qp(b.qp));
    announce();
    ibv_destroy_cq(b.recv_cq);
}

ROLE(no_receive) {
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_SEND, 0, 8);
    spin_on(a.send_cq);
}

ROLE(peer_gone) {
    pair(&a, &b, IBV_QPT_RC);
    post_recv(&b, 0, 8);
    close_side(&a);
    spin_on(b.recv_cq);
}

/* Correct: it only waits for a message. */
ROLE(idle) {
    pair(&a, &b, IBV_QPT_RC);
    for (int i = 0; i < 5; i++) post_recv(&b, 0, 8);
    spin_on(b.recv_cq);
}

static struct sockaddr_in node1(void) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(7471), .sin_addr = {htonl(0xc6336401)}};
}

ROLE(unanswered) {
    struct sockaddr_in address = node1();
    struct rdma_cm_id *listener, *id;
    OK(rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
    OK(rdma_listen(listener, 1));
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 2000));
    OK(rdma_resolve_route(id, 2000));
    announce();
    rdma_connect(id, &(struct rdma_conn_param){.qp_num = 0x99});
}

ROLE(unacknowledged_cm_event) {
    struct sockaddr_in address = node1();
    struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
    struct rdma_cm_event *event;
    struct rdma_cm_id *id;
    OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 2000));
    OK(rdma_get_cm_event(channel, &event));
    announce();
    rdma_destroy_id(id);
}
