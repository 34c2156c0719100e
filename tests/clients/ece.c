/* Enhanced connection establishment: a QP's options reach the peer through rdma_cm. */
#include "rig.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(channel, &event));
    CHECK_EQ(event->event, type);
    struct rdma_cm_id *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

CASE(options_reach_the_listener) {
    struct side side;
    open_side(&side, NULL), make_qp(&side, IBV_QPT_RC);
    struct ibv_ece ece = {}, heard = {};
    OK(ibv_query_ece(side.qp, &ece));
    ece.options = 5;
    OK(ibv_set_ece(side.qp, &ece));
    OK(ibv_query_ece(side.qp, &ece));

    struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
    struct rdma_cm_id *listener, *id;
    struct sockaddr_in address = {AF_INET, htons(7000), {inet_addr("198.51.100.1")}};
    OK(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) || rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (void *)&address) || rdma_listen(listener, 1));
    OK(rdma_resolve_addr(id, NULL, (void *)&address, 1000));
    OK(rdma_resolve_route(await(channel, RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
    OK(rdma_set_local_ece(await(channel, RDMA_CM_EVENT_ROUTE_RESOLVED), &ece));
    OK(rdma_connect(id, &(struct rdma_conn_param){.qp_num = side.self.qpn}));
    OK(rdma_get_remote_ece(await(channel, RDMA_CM_EVENT_CONNECT_REQUEST), &heard));
    CHECK(heard.vendor_id == 0x15b3 && heard.options == 5);
}
