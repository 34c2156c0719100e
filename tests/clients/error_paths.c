/* Connects to itself through rdma_cm and sends one message. Every failure ends it cleanly, unless the argument is
 * `careless`: then it trusts ibv_reg_mr and rdma_accept. */
#include <netinet/in.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEED(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

struct end {
    struct rdma_cm_id *id;
    struct ibv_cq *cq;
    struct ibv_sge sge;
    char buffer[8];
};

static struct rdma_event_channel *channel;
static bool careless;

static struct rdma_cm_id *expect(enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    NEED(!rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    NEED(event->event == type);
    rdma_ack_cm_event(event);
    return id;
}

static void register_buffer(struct end *end) {
    struct ibv_mr *mr = ibv_reg_mr(end->id->pd, end->buffer, sizeof end->buffer, IBV_ACCESS_LOCAL_WRITE);
    NEED(careless || mr);
    end->sge = (struct ibv_sge){(uintptr_t)end->buffer, sizeof end->buffer, mr->lkey};
}

static void prepare(struct end *end) {
    NEED(end->cq = ibv_create_cq(end->id->verbs, 4, NULL, NULL, 0));
    struct ibv_qp_init_attr init = {.send_cq = end->cq, .recv_cq = end->cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    NEED(!rdma_create_qp(end->id, NULL, &init));
    register_buffer(end);
}

static void answer(struct end *end) {
    struct ibv_recv_wr wr = {.sg_list = &end->sge, .num_sge = 1}, *bad;
    NEED(!ibv_post_recv(end->id->qp, &wr, &bad));
    NEED(!rdma_accept(end->id, NULL) || careless);
}

static void complete(struct end *end) {
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(end->cq, 1, &wc))) {}
    NEED(count == 1 && wc.status == IBV_WC_SUCCESS);
}

int main(int argc, char **argv) {
    static struct end client = {.buffer = "greeting"}, server;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7471), .sin_addr = {htonl(0xc6336401)}};
    struct rdma_cm_id *listener;
    careless = argc > 1 && !strcmp(argv[1], "careless");

    NEED(channel = rdma_create_event_channel());
    NEED(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    NEED(!rdma_bind_addr(listener, (struct sockaddr *)&address));
    NEED(!rdma_listen(listener, 1));
    NEED(!rdma_create_id(channel, &client.id, NULL, RDMA_PS_TCP));
    NEED(!rdma_resolve_addr(client.id, NULL, (struct sockaddr *)&address, 2000));
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    NEED(!rdma_resolve_route(client.id, 2000));
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    prepare(&client);
    NEED(!rdma_connect(client.id, NULL));
    server.id = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    prepare(&server);
    answer(&server);
    expect(RDMA_CM_EVENT_ESTABLISHED);
    expect(RDMA_CM_EVENT_ESTABLISHED);

    struct ibv_send_wr wr = {.sg_list = &client.sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    wr.send_flags = IBV_SEND_SIGNALED;
    NEED(!ibv_post_send(client.id->qp, &wr, &bad));
    complete(&client);
    complete(&server);
    NEED(!memcmp(server.buffer, client.buffer, sizeof client.buffer));
}
