/* SRD, on the fixture efa-pair. Both ends are on one device. */
#include "rig.h"

#include <infiniband/efadv.h>

static struct ibv_ah *handle_for(struct side *side, union ibv_gid gid) {
    return MADE(ibv_create_ah(side->pd, &(struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh.dgid = gid}));
}

static void open_srd(struct side *side, int rnr_retry) {
    *side = (struct side){.context = open_device(NULL), .buffer = calloc(1, BUFFER_SIZE)};
    side->pd = MADE(ibv_alloc_pd(side->context));
    side->send_cq = MADE(ibv_create_cq(side->context, 256, NULL, NULL, 0));
    struct ibv_cq_init_attr_ex cq = {.cqe = 256, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_SLID};
    struct efadv_cq_init_attr own = {.wc_flags = EFADV_WC_EX_WITH_SGID};
    side->recv_cq = ibv_cq_ex_to_cq(MADE(efadv_create_cq(side->context, &cq, &own, sizeof own)));
    side->mr = MADE(ibv_reg_mr(side->pd, side->buffer, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ));
    struct ibv_qp_init_attr_ex init = {
        .send_cq = side->send_cq, .recv_cq = side->recv_cq, .qp_type = IBV_QPT_DRIVER, .pd = side->pd, .sq_sig_all = 1,
        .cap = {.max_send_wr = 64, .max_recv_wr = 64, .max_send_sge = 1, .max_recv_sge = 1},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ,
    };
    struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    side->qp = MADE(efadv_create_qp_ex(side->context, &init, &srd, sizeof srd));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .rnr_retry = rnr_retry};
    OK(ibv_modify_qp(side->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    OK(ibv_modify_qp(side->qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(side->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY));
    side->self = (struct address){.buffer = (uintptr_t)side->buffer, .rkey = side->mr->rkey, .qpn = side->qp->qp_num};
    OK(ibv_query_gid(side->context, 1, 0, &side->self.gid));
}

static void srd_pair(struct side *a, struct side *b, int rnr_retry) {
    open_srd(a, rnr_retry), open_srd(b, 7);
    a->peer = b->self, a->ah = handle_for(a, b->self.gid);
}

static void post_srd(struct side *side, enum ibv_wr_opcode opcode, size_t offset, uint32_t length) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(side->qp);
    ibv_wr_start(qp);
    qp->wr_id = ++side->posted, qp->wr_flags = IBV_SEND_SIGNALED;
    if (opcode == IBV_WR_SEND) ibv_wr_send(qp);
    else ibv_wr_rdma_read(qp, side->peer.rkey, side->peer.buffer + offset);
    ibv_wr_set_sge(qp, side->mr->lkey, (uintptr_t)side->buffer + offset, length);
    ibv_wr_set_ud_addr(qp, side->ah, side->peer.qpn, QKEY);
    OK(ibv_wr_complete(qp));
}

CASE(a_send_has_no_header_and_waits_for_its_receive) {
    struct side a, b;
    srd_pair(&a, &b, 7);
    fill(a.buffer, 8000, 1);
    post_srd(&a, IBV_WR_SEND, 0, 8000);
    NO_COMPLETION(a.send_cq, 20);
    post_recv(&b, 0, 8000);
    struct ibv_wc wc = COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK(wc.byte_len == 8000 && wc.src_qp == a.self.qpn && is_filled(b.buffer, 8000, 1));
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
}

CASE(a_failure_has_the_cards_status_and_the_qp_goes_on) {
    struct side a, b;
    srd_pair(&a, &b, 0);
    post_srd(&a, IBV_WR_SEND, 0, 8);
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_RNR_RETRY_EXC_ERR).vendor_err, 10);
    a.peer.qpn += 100;
    post_srd(&a, IBV_WR_SEND, 0, 8);
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_REM_INV_RD_REQ_ERR).vendor_err, 9);
    a.peer = b.self;
    post_recv(&b, 0, 8);
    post_srd(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
}

ROLE(silent) {
    struct side b;
    open_srd(&b, 7);
    tell(parent, &b.self, sizeof b.self), meet(parent);
}

CASE(a_peer_whose_link_is_down_times_out) {
    struct side a;
    open_srd(&a, 7);
    int other = spawn("node2", "silent", NULL);
    hear(other, &a.peer, sizeof a.peer);
    a.ah = handle_for(&a, a.peer.gid);
    OK(system("fakeverbs fault link-down node2/efa_0/1"));
    post_srd(&a, IBV_WR_SEND, 0, 8);
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_RESP_TIMEOUT_ERR).vendor_err, 15);
    OK(system("fakeverbs fault link-up node2/efa_0/1"));
    meet(other);
}

ROLE(stranger) {
    struct side a;
    open_srd(&a, 7);
    hear(parent, &a.peer, sizeof a.peer), tell(parent, &a.self, sizeof a.self);
    a.ah = handle_for(&a, a.peer.gid);
    post_srd(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    post_srd(&a, IBV_WR_RDMA_READ, 0, 8);
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_REM_OP_ERR).vendor_err, 14);
    meet(parent), meet(parent);
    post_srd(&a, IBV_WR_RDMA_READ, 0, BUFFER_SIZE);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(a.buffer, BUFFER_SIZE, 2));
    meet(parent);
}

CASE(a_sender_with_no_address_handle_is_known_by_its_gid_and_may_not_read) {
    struct side b;
    open_srd(&b, 7);
    post_recv(&b, 0, 8);
    int other = spawn("node2", "stranger", NULL);
    tell(other, &b.self, sizeof b.self), hear(other, &b.peer, sizeof b.peer);
    meet(other);
    struct ibv_cq_ex *cq = (struct ibv_cq_ex *)b.recv_cq;
    EVENTUALLY(!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}));
    union ibv_gid gid;
    OK(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &gid));
    CHECK(ibv_wc_read_slid(cq) == 0xffff && !memcmp(&gid, &b.peer.gid, sizeof gid));
    ibv_end_poll(cq);
    handle_for(&b, gid), fill(b.buffer, BUFFER_SIZE, 2);
    meet(other), meet(other);
}

CASE(a_structure_is_filled_as_far_as_inlen) {
    struct ibv_context *context = open_device(NULL);
    union { struct efadv_device_attr attr; uint8_t bytes[256]; } room;
    memset(&room, 0xff, sizeof room);
    OK(efadv_query_device(context, &room.attr, 24));
    CHECK(room.attr.inline_buf_size == 32 && room.bytes[24] == 0xff);
    OK(efadv_query_device(context, &room.attr, sizeof room));
    CHECK(room.attr.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ && room.bytes[255] == 0);
    CHECK_EQ(efadv_query_device(context, &room.attr, 8), EINVAL);
}

/* Wrong on a card: it takes the order of arrival for that of posting. */
ROLE(assumes_order) {
    struct side a, b;
    srd_pair(&a, &b, 7);
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < 32; i++) post_recv(&b, i, 1), a.buffer[i] = i;
        for (int i = 0; i < 32; i++) post_srd(&a, IBV_WR_SEND, i, 1);
        for (int i = 0; i < 32; i++) COMPLETES(b.recv_cq, IBV_WC_SUCCESS), COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        if (memcmp(a.buffer, b.buffer, 32)) FAIL("the messages came in another order");
    }
}
