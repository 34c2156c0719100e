/* Requests that fail: the status at each end, the event, and the states afterwards. */
#include "rig.h"

enum { NO_EVENT = -1, NO_RECEIVE = -1 };

/* Both ends must be left as hardware leaves them: the requester in ERR, and the responder too if it was told. */
static void check_aftermath(struct side *a, struct side *b, bool responder_fails, int event, int receive) {
    CHECK_EQ(state_of(a->qp), IBV_QPS_ERR);
    CHECK_EQ(state_of(b->qp), responder_fails ? IBV_QPS_ERR : IBV_QPS_RTS);
    if (event != NO_EVENT) CHECK(RAISES(b->context, event).element.qp == b->qp);
    if (receive != NO_RECEIVE) CHECK_EQ(COMPLETES(b->recv_cq, receive).qp_num, b->self.qpn);
    NO_COMPLETION(b->recv_cq, 0);
    NO_EVENT(a->context, 0);
    NO_EVENT(b->context, 0);
    uint64_t next = post(a, IBV_WR_RDMA_WRITE, 0, 8);
    CHECK_EQ(COMPLETES(a->send_cq, IBV_WC_WR_FLUSH_ERR).wr_id, next);
}

enum flaw { UNKNOWN_KEY, STALE_KEY, OTHER_PD, BEFORE_START, PAST_END, WRAPPING, NO_RIGHT, FLAWS };

/* An entry of 128 bytes in a side's buffer that has this flaw. `right` is what the operation needs. */
static struct ibv_sge flawed(struct side *side, enum flaw flaw, int right) {
    struct ibv_pd *pd = flaw == OTHER_PD ? MADE(ibv_alloc_pd(side->context)) : side->pd;
    int access = flaw != NO_RIGHT ? FULL_ACCESS : right == IBV_ACCESS_LOCAL_WRITE ? 0 : FULL_ACCESS & ~right;
    struct ibv_mr *mr = MADE(ibv_reg_mr(pd, side->buffer + 1024, 1024, access));
    struct ibv_sge sge = {(uintptr_t)mr->addr, 128, mr->lkey};
    if (flaw == UNKNOWN_KEY) sge.lkey ^= 0x5a5a00;
    if (flaw == BEFORE_START) sge.addr -= 8;
    if (flaw == PAST_END) sge.addr += 1024;
    if (flaw == WRAPPING) sge.addr = -8;
    if (flaw == STALE_KEY) {
        OK(ibv_dereg_mr(mr));
        MADE(ibv_reg_mr(pd, side->buffer + 1024, 1024, access));
    }
    return sge;
}

static const struct operation {
    enum ibv_wr_opcode opcode;
    uint32_t length;
    int local_right, remote_right;
} operations[] = {
    {IBV_WR_SEND, 8, 0, 0},
    {IBV_WR_RDMA_WRITE, 128, 0, IBV_ACCESS_REMOTE_WRITE},
    {IBV_WR_RDMA_READ, 128, IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, 8, IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_ATOMIC},
};

/* Gives two failed sides a new connection. */
static void reconnect(struct side *a, struct side *b) {
    OK(ibv_destroy_qp(a->qp));
    OK(ibv_destroy_qp(b->qp));
    aim_pair(a, b, IBV_QPT_RC);
    start_pair(a, b);
}

CASE(a_bad_lkey_is_a_local_protection_error) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    EACH(op, operations) for (enum flaw flaw = 0; flaw < (op->local_right ? FLAWS : NO_RIGHT); flaw++) {
        note("opcode %d, flaw %d", op->opcode, flaw);
        post_recv(&b, 0, 128);
        struct request r = request(&a, op->opcode, 0, 0);
        r.sge = flawed(&a, flaw, op->local_right);
        r.sge.length = op->length;
        r.wr.send_flags = 0; /* A failure completes even so. */
        OK(submit(&a, &r));
        struct ibv_wc wc = COMPLETES(a.send_cq, IBV_WC_LOC_PROT_ERR);
        CHECK(wc.wr_id == r.wr.wr_id && wc.qp_num == a.self.qpn);
        check_aftermath(&a, &b, false, NO_EVENT, NO_RECEIVE);
        reconnect(&a, &b);
    }
}

CASE(a_bad_rkey_is_a_remote_access_error) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 128, 1);
    EACH(op, operations) for (enum flaw flaw = 0; op->remote_right && flaw < FLAWS; flaw++) {
        note("opcode %d, flaw %d", op->opcode, flaw);
        post_recv(&b, 0, 128);
        struct ibv_sge target = flawed(&b, flaw, op->remote_right);
        a.peer.buffer = target.addr, a.peer.rkey = target.lkey;
        post(&a, op->opcode, 0, op->length);
        COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR);
        check_aftermath(&a, &b, true, IBV_EVENT_QP_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR);
        CHECK(is_zero(b.buffer, BUFFER_SIZE) && is_filled(a.buffer, 128, 1));
        reconnect(&a, &b);
    }
}

CASE(a_bad_receive_buffer_fails_both_ends) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 128, 1);
    for (uint32_t length = 8; length <= 128; length += 120) for (enum flaw flaw = 0; flaw < FLAWS; flaw++) {
        note("%u bytes, flaw %d", length, flaw);
        OK(submit_recv(&b, flawed(&b, flaw, IBV_ACCESS_LOCAL_WRITE)));
        post(&a, IBV_WR_SEND, 0, length);
        COMPLETES(a.send_cq, IBV_WC_REM_OP_ERR);
        check_aftermath(&a, &b, true, NO_EVENT, IBV_WC_LOC_PROT_ERR);
        CHECK(is_zero(b.buffer, BUFFER_SIZE));
        reconnect(&a, &b);
    }
}

CASE(a_write_one_byte_past_the_end_changes_nothing) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 5001, 1);
    a.peer.rkey = MADE(ibv_reg_mr(b.pd, b.buffer, 5000, FULL_ACCESS))->rkey;
    post(&a, IBV_WR_RDMA_WRITE, 0, 5001);
    COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR);
    CHECK(is_zero(b.buffer, BUFFER_SIZE));
}

CASE(ones_own_key_does_not_open_the_peers_memory) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    a.peer.rkey = a.self.rkey;
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_send_longer_than_its_receive_fails_both_ends) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    static const uint32_t rooms[] = {0, 7, 5000};
    EACH(room, rooms) {
        fill(a.buffer, *room + 1, 1);
        post_recv(&b, 0, *room);
        post(&a, IBV_WR_SEND, 0, *room + 1);
        COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
        check_aftermath(&a, &b, true, NO_EVENT, IBV_WC_LOC_LEN_ERR);
        CHECK(is_zero(b.buffer + *room, 100));
        reconnect(&a, &b);
    }
}

CASE(a_request_that_the_peers_qp_does_not_take_is_invalid) {
    static const struct {
        enum ibv_wr_opcode opcode;
        int access, resources, offset;
    } rows[] = {
        {IBV_WR_RDMA_WRITE, REMOTE_ACCESS & ~IBV_ACCESS_REMOTE_WRITE, 4, 0},
        {IBV_WR_RDMA_READ, REMOTE_ACCESS & ~IBV_ACCESS_REMOTE_READ, 4, 0},
        {IBV_WR_ATOMIC_CMP_AND_SWP, REMOTE_ACCESS & ~IBV_ACCESS_REMOTE_ATOMIC, 4, 0},
        {IBV_WR_RDMA_READ, REMOTE_ACCESS, 0, 0},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, REMOTE_ACCESS, 0, 0},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, REMOTE_ACCESS, 4, 4},
    };
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    EACH(row, rows) {
        note("row %td", row - rows);
        b.attr.qp_access_flags = row->access, b.attr.max_dest_rd_atomic = row->resources;
        reconnect(&a, &b);
        post(&a, row->opcode, row->offset, 8);
        COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
        check_aftermath(&a, &b, true, IBV_EVENT_QP_REQ_ERR, NO_RECEIVE);
    }
}

CASE(access_taken_from_a_live_qp_is_gone_at_once) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    OK(ibv_modify_qp(b.qp, &(struct ibv_qp_attr){.qp_access_flags = 0}, IBV_QP_ACCESS_FLAGS));
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
}

CASE(a_wrong_length_is_a_local_length_error) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 4);
    COMPLETES(a.send_cq, IBV_WC_LOC_LEN_ERR);
    check_aftermath(&a, &b, false, NO_EVENT, NO_RECEIVE);

    open_side(&a, "small");
    aim_pair(&a, &b, IBV_QPT_RC);
    start_pair(&a, &b);
    post(&a, IBV_WR_RDMA_WRITE, 0, a.port.max_msg_sz);
    post(&a, IBV_WR_RDMA_WRITE, 0, a.port.max_msg_sz + 1);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    COMPLETES(a.send_cq, IBV_WC_LOC_LEN_ERR);
}

CASE(a_buffer_deregistered_under_a_waiting_send_fails_it) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_SEND, 0, 8);
    OK(ibv_dereg_mr(a.mr));
    post_recv(&b, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_LOC_PROT_ERR);
    NO_COMPLETION(b.recv_cq, 0);
}

CASE(different_path_mtus_fail_only_messages_of_several_packets) {
    for (int larger = 0; larger < 2; larger++) {
        struct side a, b;
        open_pair(&a, &b);
        aim_pair(&a, &b, IBV_QPT_RC);
        (larger ? &b : &a)->attr.path_mtu = IBV_MTU_512;
        start_pair(&a, &b);
        post(&a, IBV_WR_RDMA_WRITE, 0, 512);
        post(&a, IBV_WR_RDMA_WRITE, 0, 2048);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
        check_aftermath(&a, &b, true, IBV_EVENT_QP_REQ_ERR, NO_RECEIVE);
    }
}

/* Two aimed sides on these devices, which give up on silence after 2 ms. */
static void impatient_pair(struct side *a, struct side *b, const char *device_a, const char *device_b) {
    open_side(a, device_a);
    open_side(b, device_b);
    aim_pair(a, b, IBV_QPT_RC);
    a->attr.timeout = 8, a->attr.retry_cnt = 1;
}

static void check_unanswered(struct side *a, struct side *b) {
    start_pair(a, b);
    post(a, IBV_WR_RDMA_WRITE, 0, 2048);
    COMPLETES(a->send_cq, IBV_WC_RETRY_EXC_ERR);
    check_aftermath(a, b, false, NO_EVENT, NO_RECEIVE);
}

/* A case where one thing is wrong with a connection from fake0 to fake1, so that nothing answers. */
#define UNANSWERED(name, mistake) \
    CASE(name) { \
        struct side a, b; \
        impatient_pair(&a, &b, "fake0", "fake1"); \
        mistake; \
        check_unanswered(&a, &b); \
    }

UNANSWERED(a_wrong_qpn_is_unanswered, a.attr.dest_qp_num += 1)
UNANSWERED(ones_own_qpn_is_unanswered, a.attr.dest_qp_num = a.self.qpn)
UNANSWERED(a_wrong_qpn_on_the_way_back_is_unanswered, b.attr.dest_qp_num += 1)
UNANSWERED(a_wrong_psn_is_unanswered, a.attr.sq_psn += 1)
UNANSWERED(a_peer_of_another_transport_is_unanswered, (make_qp(&b, IBV_QPT_UC), aim(&a, &b.self)))
UNANSWERED(a_wrong_lid_is_unanswered_on_infiniband, a.attr.ah_attr.dlid = 0x999)
UNANSWERED(lid_zero_is_unanswered_on_infiniband, a.attr.ah_attr.dlid = 0)
UNANSWERED(a_wrong_lid_on_the_way_back_is_unanswered_on_infiniband, b.attr.ah_attr.dlid = 0x999)
UNANSWERED(a_wrong_gid_is_unanswered_on_infiniband, (a.attr.ah_attr.is_global = 1, a.attr.ah_attr.grh.dgid.raw[9] ^= 1))
UNANSWERED(another_ports_gid_is_unanswered_on_roce, a.attr.ah_attr.grh.dgid = a.self.gid)
UNANSWERED(two_gid_types_do_not_meet_on_roce, a.attr.ah_attr.grh.sgid_index = 2)
UNANSWERED(a_path_mtu_above_the_ports_is_unanswered_on_roce, a.attr.path_mtu = b.attr.path_mtu = IBV_MTU_4096)

CASE(only_a_full_member_reaches_a_partition_on_infiniband) {
    /* Both tables are 0xffff, 0x8001, 0x0001 and 0x8002, then empty. */
    static const struct {
        int own, peer;
        bool passes;
    } rows[] = {{1, 1, true}, {1, 2, true}, {2, 1, true}, {2, 2, false}, {1, 3, false}, {0, 1, false}, {4, 4, false}};
    EACH(row, rows) {
        note("pkey indexes %d and %d", row->own, row->peer);
        struct side a, b;
        impatient_pair(&a, &b, "fake0", "fake1");
        a.attr.pkey_index = row->own, b.attr.pkey_index = row->peer;
        start_pair(&a, &b);
        post(&a, IBV_WR_RDMA_WRITE, 0, 8);
        COMPLETES(a.send_cq, row->passes ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
    }
}

static const char *const out_of_reach[] = {"apart", "unplugged"};

CASE(another_network_or_an_inactive_port_is_unanswered_on_infiniband) {
    EACH(device, out_of_reach) for (int outward = 0; outward < 2; outward++) {
        note("%s %s", outward ? "to" : "from", *device);
        struct side a, b;
        impatient_pair(&a, &b, outward ? "fake0" : *device, outward ? *device : "fake0");
        check_unanswered(&a, &b);
    }
}

CASE(an_address_that_does_not_resolve_fails_the_move_to_rtr_on_roce) {
    struct side a, b;
    impatient_pair(&a, &b, "fake0", "apart");
    move_to(&a, IBV_QPS_INIT);
    CHECK_EQ(step_to(&a, IBV_QPS_RTR), ETIMEDOUT);
    a.attr.ah_attr.grh.dgid.raw[15] = 250;
    CHECK_EQ(step_to(&a, IBV_QPS_RTR), ETIMEDOUT);
    memcpy(a.attr.ah_attr.grh.dgid.raw + 12, (uint8_t[]){203, 0, 113, 1}, 4);
    /* With no route, Linux looks for the address on the netdev's own link. */
    CHECK_EQ(step_to(&a, IBV_QPS_RTR), ETIMEDOUT);
    CHECK_EQ(state_of(a.qp), IBV_QPS_INIT);
}

CASE(a_peer_that_has_left_is_unanswered) {
    enum { IN_ERROR, RESET, CONNECTED_AFRESH, DESTROYED };
    for (int how = IN_ERROR; how <= DESTROYED; how++) {
        note("way %d", how);
        struct side a, b;
        impatient_pair(&a, &b, "fake0", "fake1");
        start_pair(&a, &b);
        post(&a, IBV_WR_RDMA_WRITE, 0, 8);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        if (how == DESTROYED) OK(ibv_destroy_qp(b.qp));
        else move_to(&b, how == IN_ERROR ? IBV_QPS_ERR : IBV_QPS_RESET);
        if (how == CONNECTED_AFRESH) move_to(&b, IBV_QPS_RTS);
        fill(a.buffer, 8, 1);
        post(&a, IBV_WR_RDMA_WRITE, 0, 8);
        COMPLETES(a.send_cq, IBV_WC_RETRY_EXC_ERR);
        CHECK(is_zero(b.buffer, 8));
    }
}

CASE(the_retry_time_out_follows_timeout_and_retry_cnt) {
    struct side a, b;
    impatient_pair(&a, &b, "fake0", "fake1");
    a.attr.timeout = 12, a.attr.retry_cnt = 3;
    move_to(&a, IBV_QPS_RTS);
    double start = now_ms();
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_RETRY_EXC_ERR);
    CHECK(now_ms() - start >= 4 * 0.004096 * (1 << 12));
}

/* A card would never send the lost packet again. */
CASE(a_timeout_of_0_waits_for_the_peer_without_chaos) {
    struct side a, b;
    impatient_pair(&a, &b, "fake0", "fake1");
    a.attr.timeout = 0, a.attr.retry_cnt = 0;
    move_to(&a, IBV_QPS_RTS);
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    NO_COMPLETION(a.send_cq, 30);
    move_to(&b, IBV_QPS_RTS);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
}

CASE(the_rnr_time_out_follows_rnr_retry_and_the_peers_timer) {
    static const struct {
        enum ibv_wr_opcode opcode;
        int retries, timer;
        double least_ms;
    } rows[] = {{IBV_WR_SEND, 0, 0, 0}, {IBV_WR_SEND, 3, 22, 3 * 20.48}, {IBV_WR_RDMA_WRITE_WITH_IMM, 1, 12, 0.64}};
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    EACH(row, rows) {
        a.attr.rnr_retry = row->retries, b.attr.min_rnr_timer = row->timer;
        reconnect(&a, &b);
        double start = now_ms();
        post(&a, row->opcode, 0, 8);
        COMPLETES(a.send_cq, IBV_WC_RNR_RETRY_EXC_ERR);
        CHECK(now_ms() - start >= row->least_ms);
        check_aftermath(&a, &b, false, NO_EVENT, NO_RECEIVE);
    }
}

CASE(waiting_for_a_receive_spends_no_transport_retries) {
    struct side a, b;
    impatient_pair(&a, &b, "fake0", "fake1");
    start_pair(&a, &b);
    post(&a, IBV_WR_SEND, 0, 8);
    NO_COMPLETION(a.send_cq, 30);
    OK(ibv_destroy_qp(b.qp));
    COMPLETES(a.send_cq, IBV_WC_RETRY_EXC_ERR);
}

CASE(requests_after_a_failure_are_flushed_and_do_nothing) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 32, 1);
    struct request list[4];
    for (int i = 0; i < 4; i++) {
        list[i] = request(&a, IBV_WR_RDMA_WRITE, 8 * i, 8);
        list[i].wr.sg_list = &list[i].sge, list[i].wr.next = i < 3 ? &list[i + 1].wr : NULL, list[i].wr.send_flags = 0;
    }
    list[1].sge.lkey ^= 1;
    OK(submit(&a, list));
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_LOC_PROT_ERR).wr_id, 2);
    for (int id = 3; id <= 4; id++) CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_WR_FLUSH_ERR).wr_id, id);
    CHECK(is_filled(b.buffer, 8, 1) && is_zero(b.buffer + 8, 24));
}
