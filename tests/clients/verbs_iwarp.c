/* What an iWARP device does differently. */
#include "rig.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

/* Returns the id of the next event, which must be of this type. */
static struct rdma_cm_id *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(readable_within(channel->fd, DEADLINE_MS));
    OK(rdma_get_cm_event(channel, &event));
    CHECK_EQ(event->event, type);
    struct rdma_cm_id *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

/* Connects two sides on this node, by QP number. Returns the channel of a's events. */
static struct rdma_event_channel *connect_pair(struct side *a, struct side *b) {
    open_pair(a, b);
    aim_pair(a, b, IBV_QPT_RC);
    struct rdma_event_channel *active = MADE(rdma_create_event_channel()), *passive = MADE(rdma_create_event_channel());
    struct rdma_cm_id *client, *listener;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {inet_addr("198.51.100.1")}};
    OK(rdma_create_id(passive, &listener, NULL, RDMA_PS_TCP) || rdma_create_id(active, &client, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&address) || rdma_listen(listener, 1));
    OK(rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), DEADLINE_MS));
    OK(rdma_resolve_route(next_event(active, RDMA_CM_EVENT_ADDR_RESOLVED), DEADLINE_MS));
    struct rdma_conn_param parameters = {.responder_resources = 1, .initiator_depth = 1, .qp_num = a->self.qpn};
    OK(rdma_connect(next_event(active, RDMA_CM_EVENT_ROUTE_RESOLVED), &parameters));
    parameters.qp_num = b->self.qpn;
    OK(rdma_accept(next_event(passive, RDMA_CM_EVENT_CONNECT_REQUEST), &parameters));
    next_event(passive, RDMA_CM_EVENT_ESTABLISHED);
    next_event(active, RDMA_CM_EVENT_ESTABLISHED);
    return active;
}

CASE(there_are_only_rc_queue_pairs) {
    struct side a;
    struct ibv_device_attr device;
    open_side(&a, NULL);
    OK(ibv_query_device(a.context, &device));
    CHECK(device.atomic_cap == IBV_ATOMIC_NONE && !device.max_ah && !device.max_mcast_grp && device.max_sge_rd == 1);
    static const enum ibv_qp_type missing[] = {IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND};
    EACH(type, missing) {
        a.init.qp_type = *type;
        REFUSED(ibv_create_qp_ex(a.context, &a.init), EOPNOTSUPP);
    }
    REFUSED(ibv_create_ah(a.pd, &a.attr.ah_attr), EOPNOTSUPP);
}

CASE(modify_qp_alone_makes_no_connection) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 8, 1);
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    NO_COMPLETION(a.send_cq, 20);
    CHECK(is_zero(b.buffer, 8));
}

CASE(there_are_no_atomics_and_no_immediate_data) {
    struct side a, b;
    connect_pair(&a, &b);
    static const enum ibv_wr_opcode missing[] = {
        IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_ATOMIC_CMP_AND_SWP,
    };
    EACH(opcode, missing) {
        struct request r = request(&a, *opcode, 0, 8);
        CHECK_EQ(submit(&a, &r), EINVAL);
    }
    post_recv(&b, 0, 8);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
}

CASE(a_read_needs_one_buffer_that_allows_remote_writes) {
    enum { GOOD, LOCAL_ONLY, TWO_BUFFERS };
    static const enum ibv_wc_status outcomes[] = {IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR};
    for (int how = GOOD; how <= TWO_BUFFERS; how++) {
        struct side a, b;
        connect_pair(&a, &b);
        fill(b.buffer, 100, 1);
        struct request r = request(&a, IBV_WR_RDMA_READ, 0, 100);
        struct ibv_sge halves[] = {span(&a, 0, 50), span(&a, 50, 50)};
        if (how == LOCAL_ONLY) r.sge.lkey = MADE(ibv_reg_mr(a.pd, a.buffer, 100, IBV_ACCESS_LOCAL_WRITE))->lkey;
        if (how == TWO_BUFFERS) r.wr.sg_list = halves, r.wr.num_sge = 2;
        OK(submit(&a, &r));
        COMPLETES(a.send_cq, outcomes[how]);
        CHECK_EQ(is_filled(a.buffer, 100, 1), how == GOOD);
    }
}

CASE(a_send_without_a_receive_ends_the_connection) {
    struct side a, b;
    struct rdma_event_channel *channel = connect_pair(&a, &b);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_REM_OP_ERR);
    RAISES(b.context, IBV_EVENT_QP_FATAL);
    next_event(channel, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(sqd_closes_the_connection_and_flushes_both_ends) {
    struct side a, b;
    struct rdma_event_channel *channel = connect_pair(&a, &b);
    post_recv(&a, 0, 8);
    post_recv(&b, 0, 8);
    move_to(&b, IBV_QPS_SQD);
    next_event(channel, RDMA_CM_EVENT_DISCONNECTED);
    COMPLETES(a.recv_cq, IBV_WC_WR_FLUSH_ERR);
    COMPLETES(b.recv_cq, IBV_WC_WR_FLUSH_ERR);
}
