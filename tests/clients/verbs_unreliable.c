/* UD and UC: what is delivered, what is dropped without a word, and multicast. */
#include "rig.h"

#include <arpa/inet.h>

enum { GRH = 40 };

static bool is_roce(const struct side *side) { return side->port.link_layer == IBV_LINK_LAYER_ETHERNET; }

static void send_ok(struct side *side, struct request r) {
    OK(submit(side, &r));
    COMPLETES(side->send_cq, IBV_WC_SUCCESS);
}

/* A request that is dropped succeeds, and the next message gets the receive. */
static void check_dropped(struct side *a, struct side *b, struct request lost) {
    post_recv(b, 0, 8192);
    send_ok(a, lost);
    send_ok(a, request(a, IBV_WR_SEND, 0, 3));
    CHECK_EQ(COMPLETES(b->recv_cq, IBV_WC_SUCCESS).byte_len, a->qp->qp_type == IBV_QPT_UD ? GRH + 3 : 3);
    CHECK_EQ(state_of(b->qp), IBV_QPS_RTS);
}

CASE(a_datagram_lands_after_room_for_its_header) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_UD);
    uint32_t sizes[] = {0, 1, 24, 25, 128u << a.port.active_mtu};
    EACH(size, sizes) {
        note("%u bytes", *size);
        fill(a.buffer, *size + 8, *size);
        post_recv(&b, 0, GRH + *size);
        struct request r = request(&a, IBV_WR_SEND_WITH_IMM, 0, *size);
        r.wr.imm_data = 77;
        send_ok(&a, r);
        struct ibv_wc wc = COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
        CHECK(wc.byte_len == GRH + *size && wc.imm_data == 77 && wc.src_qp == a.self.qpn && wc.slid == a.self.lid);
        CHECK_EQ(wc.wc_flags, IBV_WC_WITH_IMM | (is_roce(&a) ? IBV_WC_GRH : 0));
        CHECK(is_filled(b.buffer + GRH, *size, *size) && is_zero(b.buffer + GRH + *size, 8));
    }
}

CASE(header_and_payload_can_go_to_separate_buffers) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_UD);
    struct ibv_sge list[] = {span(&b, 5000, GRH), span(&b, 0, 8)};
    OK(ibv_post_recv(b.qp, &(struct ibv_recv_wr){.sg_list = list, .num_sge = 2}, &(struct ibv_recv_wr *){NULL}));
    fill(a.buffer, 8, 1);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(b.buffer, 8, 1) && is_zero(b.buffer + 5000 + GRH, 8));
}

/* Sends from a GID index, answers through an address handle made from the completion, and returns that. */
static struct ibv_wc echo_globally(struct side *a, struct side *b, int index) {
    open_pair(a, b);
    OK(ibv_query_gid(a->context, 1, index, &a->self.gid));
    OK(ibv_query_gid(b->context, 1, index, &b->self.gid));
    a->attr.ah_attr.is_global = 1, a->attr.ah_attr.sl = 5;
    a->attr.ah_attr.grh = (struct ibv_global_route){.sgid_index = index, .hop_limit = 9, .traffic_class = 0x68};
    b->attr.ah_attr = a->attr.ah_attr;
    aim_pair(a, b, IBV_QPT_UD);
    start_pair(a, b);
    post_recv(a, 0, 100);
    post_recv(b, 0, 100);
    post(a, IBV_WR_SEND, 0, 8);
    struct ibv_wc wc = COMPLETES(b->recv_cq, IBV_WC_SUCCESS);
    CHECK(wc.wc_flags & IBV_WC_GRH);
    b->ah = MADE(ibv_create_ah_from_wc(b->pd, &wc, (struct ibv_grh *)b->buffer, 1));
    b->peer.qpn = wc.src_qp;
    post(b, IBV_WR_SEND, 0, 8);
    CHECK_EQ(COMPLETES(a->recv_cq, IBV_WC_SUCCESS).src_qp, b->self.qpn);
    return wc;
}

static void check_grh(const struct side *a, const struct side *b, int next_header) {
    const struct ibv_grh *grh = (struct ibv_grh *)b->buffer;
    CHECK_EQ(ntohl(grh->version_tclass_flow) >> 20, 0x668);
    CHECK(grh->next_hdr == next_header && grh->hop_limit == 9);
    CHECK(!memcmp(&grh->sgid, &a->self.gid, 16) && !memcmp(&grh->dgid, &b->self.gid, 16));
}

CASE(a_global_datagram_has_a_grh_to_answer_by_on_infiniband) {
    struct side a, b;
    CHECK_EQ(echo_globally(&a, &b, 0).sl, 5);
    check_grh(&a, &b, 0x1b);
}

/* UCX tells the three kinds of header apart by `sl`, where a ConnectX puts the packet's type. */
CASE(each_gid_type_has_its_own_header_to_answer_by_on_roce) {
    struct side a, b;
    CHECK_EQ(echo_globally(&a, &b, 0).sl, 0);
    check_grh(&a, &b, 0x1b);
    CHECK_EQ(echo_globally(&a, &b, 1).sl, 1);
    check_grh(&a, &b, IPPROTO_UDP);
    CHECK_EQ(echo_globally(&a, &b, 3).sl, 2);
    const uint8_t *ip = b.buffer + 20;
    CHECK(ip[0] == 0x45 && ip[1] == 0x68 && ip[8] == 9 && ip[9] == IPPROTO_UDP);
    CHECK(!memcmp(ip + 12, a.self.gid.raw + 12, 4) && !memcmp(ip + 16, b.self.gid.raw + 12, 4));
}

CASE(a_datagram_with_a_wrong_qkey_or_qpn_is_dropped) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_UD);
    struct request r = request(&a, IBV_WR_SEND, 0, 8);
    r.wr.wr.ud.remote_qkey = QKEY + 1;
    check_dropped(&a, &b, r);
    r = request(&a, IBV_WR_SEND, 0, 8);
    r.wr.wr.ud.remote_qpn++;
    check_dropped(&a, &b, r);
}

CASE(a_qkey_with_its_top_bit_set_stands_for_the_senders_own) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_UD);
    post_recv(&b, 0, 100);
    struct request r = request(&a, IBV_WR_SEND, 0, 8);
    r.wr.wr.ud.remote_qkey = 0x80000000;
    send_ok(&a, r);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK_EQ(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qkey = 0x80010000}, IBV_QP_QKEY), EPERM);
}

CASE(an_address_handle_of_another_context_never_leads_elsewhere) {
    struct side a, b, other;
    pair(&a, &b, IBV_QPT_UD);
    open_side(&other, NULL);
    aim(&other, &a.self);
    struct request r = request(&a, IBV_WR_SEND, 0, 8);
    r.wr.wr.ud.ah = MADE(ibv_create_ah(other.pd, &other.attr.ah_attr));
    post_recv(&b, 0, 100);
    if (!submit(&a, &r)) CHECK(poll_within(a.send_cq, &(struct ibv_wc){}, DEADLINE_MS));
    NO_COMPLETION(b.recv_cq, 0);
}

static const enum ibv_qp_type unreliable[] = {IBV_QPT_UD, IBV_QPT_UC};

CASE(a_message_without_a_receive_is_lost_for_good) {
    EACH(type, unreliable) {
        struct side a, b;
        pair(&a, &b, *type);
        send_ok(&a, request(&a, IBV_WR_SEND, 0, 8));
        post_recv(&b, 0, 100);
        NO_COMPLETION(b.recv_cq, 5);
        send_ok(&a, request(&a, IBV_WR_SEND, 0, 8));
        COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    }
}

CASE(a_short_receive_fails_the_receiver_alone) {
    EACH(type, unreliable) {
        struct side a, b;
        pair(&a, &b, *type);
        post_recv(&b, 0, *type == IBV_QPT_UD ? GRH + 99 : 99);
        send_ok(&a, request(&a, IBV_WR_SEND, 0, 100));
        COMPLETES(b.recv_cq, IBV_WC_LOC_LEN_ERR);
        CHECK(state_of(a.qp) == IBV_QPS_RTS && state_of(b.qp) == IBV_QPS_ERR);
    }
}

CASE(a_local_error_stops_only_the_send_queue) {
    EACH(type, unreliable) {
        struct side a, b;
        pair(&a, &b, *type);
        post_recv(&a, 0, 100);
        post_recv(&b, 0, 8192);
        struct request r = request(&a, IBV_WR_SEND, 0, (128 << a.port.active_mtu) + 1);
        if (*type == IBV_QPT_UC) r.sge.lkey ^= 1;
        OK(submit(&a, &r));
        post(&a, IBV_WR_SEND, 0, 8);
        COMPLETES(a.send_cq, *type == IBV_QPT_UC ? IBV_WC_LOC_PROT_ERR : IBV_WC_LOC_LEN_ERR);
        COMPLETES(a.send_cq, IBV_WC_WR_FLUSH_ERR);
        CHECK_EQ(state_of(a.qp), IBV_QPS_SQE);
        send_ok(&b, request(&b, IBV_WR_SEND, 0, 8));
        COMPLETES(a.recv_cq, IBV_WC_SUCCESS);
        OK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE));
        send_ok(&a, request(&a, IBV_WR_SEND, 0, 8));
        COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    }
}

CASE(an_operation_that_the_transport_lacks_is_refused) {
    static const struct {
        enum ibv_qp_type type;
        enum ibv_wr_opcode opcode;
    } rows[] = {
        {IBV_QPT_UD, IBV_WR_RDMA_WRITE}, {IBV_QPT_UD, IBV_WR_RDMA_READ},            {IBV_QPT_UD, IBV_WR_TSO},
        {IBV_QPT_UC, IBV_WR_RDMA_READ},  {IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD}, {IBV_QPT_RC, 99},
    };
    EACH(row, rows) {
        struct side a, b;
        pair(&a, &b, row->type);
        struct request r = request(&a, row->opcode, 0, 8);
        CHECK_EQ(submit(&a, &r), EINVAL);
    }
}

CASE(a_uc_write_with_a_bad_rkey_is_dropped) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_UC);
    fill(a.buffer + 100, 8, 1);
    for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_RDMA_WRITE_WITH_IMM; opcode++) {
        struct request r = request(&a, opcode, 100, 8);
        r.wr.wr.rdma.rkey ^= 1;
        check_dropped(&a, &b, r);
        CHECK(is_zero(b.buffer + 100, 8));
    }
}

CASE(uc_takes_any_psn_and_outlives_its_peer) {
    struct side a, b;
    open_pair(&a, &b);
    aim_pair(&a, &b, IBV_QPT_UC);
    a.attr.sq_psn += 1000;
    start_pair(&a, &b);
    post_recv(&b, 0, 8);
    send_ok(&a, request(&a, IBV_WR_SEND, 0, 8));
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    close_side(&b);
    send_ok(&a, request(&a, IBV_WR_SEND, 0, 8));
}

static const uint16_t group_lid = 0xc001;

/* On RoCE it is 239.1.1.N. */
static union ibv_gid group_gid(const struct side *side, uint8_t number) {
    if (is_roce(side)) return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 239, 1, 1, number}};
    return (union ibv_gid){.raw = {0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, [15] = number}};
}

CASE(a_multicast_reaches_each_attached_qp_once) {
    enum { SENDER, TWICE_ATTACHED, NEIGHBOUR, DETACHED, IN_ANOTHER_GROUP, ON_ANOTHER_NETWORK, MEMBERS };
    static const char *const devices[MEMBERS] = {"fake0", "fake1", "fake1", "fake1", "fake1", "apart"};
    struct side sides[MEMBERS], *sender = &sides[SENDER];
    for (int i = 0; i < MEMBERS; i++) {
        struct side *side = &sides[i];
        open_side(side, devices[i]);
        make_qp(side, IBV_QPT_UD);
        struct address group = {.lid = group_lid, .qpn = 0xffffff};
        group.gid = group_gid(side, i == IN_ANOTHER_GROUP ? 2 : 1);
        aim(side, &group);
        side->attr.ah_attr.is_global = 1;
        move_to(side, IBV_QPS_RTS);
        OK(ibv_attach_mcast(side->qp, &group.gid, group.lid));
        if (i == TWICE_ATTACHED) OK(ibv_attach_mcast(side->qp, &group.gid, group.lid));
        if (i == DETACHED) OK(ibv_detach_mcast(side->qp, &group.gid, group.lid));
        post_recv(side, 0, 200);
        post_recv(side, 0, 200);
    }
    fill(sender->buffer + 1000, 100, 1);
    send_ok(sender, request(sender, IBV_WR_SEND, 1000, 100));
    for (int i = 0; i < MEMBERS; i++) {
        note("member %d", i);
        if (i < DETACHED) {
            struct ibv_wc wc = COMPLETES(sides[i].recv_cq, IBV_WC_SUCCESS);
            CHECK(wc.wc_flags & IBV_WC_GRH && wc.src_qp == sender->self.qpn);
            CHECK(is_filled(sides[i].buffer + GRH, 100, 1));
        }
        NO_COMPLETION(sides[i].recv_cq, 0);
    }
}

CASE(attaching_is_checked_and_limited) {
    struct side a;
    open_side(&a, "small");
    union ibv_gid groups[] = {group_gid(&a, 1), group_gid(&a, 2), group_gid(&a, 3)};
    make_qp(&a, IBV_QPT_RC);
    CHECK_EQ(ibv_attach_mcast(a.qp, groups, group_lid), EINVAL);
    make_qp(&a, IBV_QPT_UD);
    move_to(&a, IBV_QPS_INIT);
    CHECK_EQ(ibv_attach_mcast(a.qp, &a.self.gid, group_lid), EINVAL);
    if (!is_roce(&a)) CHECK_EQ(ibv_attach_mcast(a.qp, groups, 1), EINVAL);
    CHECK_EQ(ibv_detach_mcast(a.qp, groups, group_lid), EINVAL);
    for (int i = 0; i < 3; i++) CHECK_EQ(ibv_attach_mcast(a.qp, &groups[i], group_lid), i < 2 ? 0 : ENOMEM);
    CHECK_EQ(ibv_destroy_qp(a.qp), EBUSY);
    for (int i = 0; i < 2; i++) OK(ibv_detach_mcast(a.qp, &groups[i], group_lid));
    OK(ibv_destroy_qp(a.qp));
}

/* The supervisor drops these datagrams, and a later verb must not overtake it. */
CASE(sends_that_need_no_answer_have_completed_by_the_next_control_verb_without_chaos) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_UD);
    for (int round = 0; round < 500; round++) {
        struct ibv_wc wcs[6];
        EACH(wc, wcs) post(&a, IBV_WR_SEND, 0, 8);
        CHECK_EQ(ibv_resize_cq(a.send_cq, 3), EINVAL);
        CHECK_EQ(ibv_poll_cq(a.send_cq, COUNT(wcs), wcs), COUNT(wcs));
    }
}
