/* Requests that succeed: their bytes, their completions and their order. */
#include "rig.h"

static const uint32_t sizes[] = {0, 1, 8, 9, 63, 64, 65, 1024, 1025, 4096, 4097, 60001};

CASE(each_operation_moves_exactly_its_bytes) {
    static const struct {
        enum ibv_qp_type type;
        enum ibv_wr_opcode opcode;
        enum ibv_wc_opcode sent;
        int received; /* -1: it consumes no receive */
        unsigned flags;
    } operations[] = {
        {IBV_QPT_RC, IBV_WR_SEND, IBV_WC_SEND, IBV_WC_RECV, 0},
        {IBV_QPT_RC, IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_WC_RECV, IBV_WC_WITH_IMM},
        {IBV_QPT_RC, IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, -1, 0},
        {IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE, IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM},
        {IBV_QPT_RC, IBV_WR_RDMA_READ, IBV_WC_RDMA_READ, -1, 0},
        {IBV_QPT_UC, IBV_WR_SEND, IBV_WC_SEND, IBV_WC_RECV, 0},
        {IBV_QPT_UC, IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_WC_RECV, IBV_WC_WITH_IMM},
        {IBV_QPT_UC, IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, -1, 0},
        {IBV_QPT_UC, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE, IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM},
    };
    EACH(op, operations) {
        struct side a, b;
        pair(&a, &b, op->type);
        EACH(size, sizes) {
            note("row %td, %u bytes", op - operations, *size);
            bool reads = op->opcode == IBV_WR_RDMA_READ;
            uint8_t *from = reads ? b.buffer : a.buffer, *to = reads ? a.buffer : b.buffer;
            fill(from + 3, *size + 100, *size);
            memset(to, 0, BUFFER_SIZE);
            uint64_t receive = op->received < 0 ? 0 : post_recv(&b, 3, *size + 100);
            struct request r = request(&a, op->opcode, 3, *size);
            r.wr.imm_data = 0x01020304;
            OK(submit(&a, &r));
            struct ibv_wc wc = COMPLETES(a.send_cq, IBV_WC_SUCCESS);
            CHECK(wc.wr_id == r.wr.wr_id && wc.opcode == op->sent && wc.qp_num == a.self.qpn);
            if (reads) CHECK_EQ(wc.byte_len, *size);
            if (receive) {
                wc = COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
                CHECK(wc.wr_id == receive && (int)wc.opcode == op->received && wc.qp_num == b.self.qpn);
                CHECK_EQ(wc.byte_len, *size);
                CHECK_EQ(wc.wc_flags, op->flags);
                if (op->flags) CHECK_EQ(wc.imm_data, 0x01020304);
            }
            CHECK(is_zero(to, 3) && is_filled(to + 3, *size, *size) && is_zero(to + 3 + *size, 200));
        }
        NO_COMPLETION(b.recv_cq, 0);
        close_side(&a);
        close_side(&b);
    }
}

CASE(lists_gather_and_scatter_in_order_and_skip_empty_entries) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    static const uint32_t units[] = {2, 3000};
    EACH(unit, units) {
        uint32_t n = *unit;
        static uint8_t message[6 * 3000];
        fill(message, 6 * n, n);
        struct ibv_sge gather[] = {span(&a, 30000, n), {0, 0, 0xbad}, span(&a, 20000, 2 * n), span(&a, 0, 3 * n)};
        struct ibv_sge scatter[] = {span(&b, 40000, 4 * n), span(&b, 100, n), span(&b, 10000, 5 * n)};
        memcpy(a.buffer + 30000, message, n);
        memcpy(a.buffer + 20000, message + n, 2 * n);
        memcpy(a.buffer, message + 3 * n, 3 * n);
        struct ibv_recv_wr receive = {.sg_list = scatter, .num_sge = 3}, *bad;
        OK(ibv_post_recv(b.qp, &receive, &bad));
        struct request r = request(&a, IBV_WR_SEND, 0, 0);
        r.wr.sg_list = gather, r.wr.num_sge = 4;
        OK(submit(&a, &r));
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).byte_len, 6 * n);
        OK(memcmp(b.buffer + 40000, message, 4 * n));
        OK(memcmp(b.buffer + 100, message + 4 * n, n));
        OK(memcmp(b.buffer + 10000, message + 5 * n, n));
        CHECK(is_zero(b.buffer + 10000 + n, 4 * n));
    }
}

CASE(atomics_return_the_old_value) {
    static const struct {
        enum ibv_wr_opcode opcode;
        uint64_t before, compare_add, swap, after;
    } rows[] = {
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 7, 0, 12},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, UINT64_MAX, 2, 0, 1},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 1ull << 40, 1ull << 40, 9, 9},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 1ull << 40, 0, 9, 1ull << 40},
    };
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    uint64_t *result = (uint64_t *)a.buffer, *word = (uint64_t *)b.buffer;
    EACH(row, rows) {
        *word = row->before;
        struct request r = request(&a, row->opcode, 0, 8);
        r.wr.wr.atomic.compare_add = row->compare_add, r.wr.wr.atomic.swap = row->swap;
        OK(submit(&a, &r));
        struct ibv_wc wc = COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        CHECK_EQ(wc.opcode, row->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
        CHECK(wc.byte_len == 8 && *result == row->before && *word == row->after);
    }
}

CASE(only_signalled_requests_complete) {
    for (int all = 0; all < 2; all++) {
        struct side a, b;
        open_pair(&a, &b);
        a.init.sq_sig_all = all;
        aim_pair(&a, &b, IBV_QPT_RC);
        start_pair(&a, &b);
        struct request quiet = request(&a, IBV_WR_RDMA_WRITE, 0, 8);
        quiet.wr.send_flags = 0;
        OK(submit(&a, &quiet));
        uint64_t last = post(&a, IBV_WR_RDMA_WRITE, 0, 8);
        if (all) CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).wr_id, quiet.wr.wr_id);
        CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).wr_id, last);
        NO_COMPLETION(a.send_cq, 0);
    }
}

CASE(requests_keep_their_order_behind_a_send_that_waits) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 8192, 1);
    post(&a, IBV_WR_SEND, 0, 100);
    post(&a, IBV_WR_RDMA_WRITE, 4096, 4096);
    struct request back = request(&a, IBV_WR_RDMA_READ, 4096, 4096);
    back.sge = span(&a, 16384, 4096);
    OK(submit(&a, &back));
    NO_COMPLETION(a.send_cq, 20);
    CHECK(is_zero(b.buffer, BUFFER_SIZE));
    post_recv(&b, 0, 100);
    for (int id = 1; id <= 3; id++) CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).wr_id, id);
    OK(memcmp(a.buffer + 16384, a.buffer + 4096, 4096));
}

CASE(inline_data_is_captured_at_post_and_needs_no_key) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    uint8_t unregistered[128];
    fill(unregistered, sizeof unregistered, 1);
    struct request r = request(&a, IBV_WR_SEND, 0, 0);
    r.wr.sg_list = (struct ibv_sge[]){{(uintptr_t)unregistered, 28, 0}, {(uintptr_t)unregistered + 28, 100, 0}};
    r.wr.num_sge = 2, r.wr.send_flags |= IBV_SEND_INLINE;
    OK(submit(&a, &r));
    memset(unregistered, 0, sizeof unregistered);
    post_recv(&b, 0, 128);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(b.buffer, 128, 1));
}

CASE(a_fenced_send_carries_what_the_read_before_it_fetched) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    /* Without the fence, some round fails under --chaos. */
    for (unsigned round = 1; round <= 30; round++) {
        fill(b.buffer, 4096, round);
        post_recv(&b, 8192, 4096);
        struct request read = request(&a, IBV_WR_RDMA_READ, 0, 4096), send = request(&a, IBV_WR_SEND, 0, 4096);
        send.wr.send_flags |= IBV_SEND_FENCE, send.wr.sg_list = &send.sge;
        read.wr.next = &send.wr;
        OK(submit(&a, &read));
        COMPLETES(b.recv_cq, IBV_WC_SUCCESS), COMPLETES(a.send_cq, IBV_WC_SUCCESS), COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        CHECK(is_filled(b.buffer + 8192, 4096, round));
    }
}

CASE(a_send_waits_for_a_peer_that_is_not_ready_and_tells_it_so) {
    struct side a, b;
    open_pair(&a, &b);
    aim_pair(&a, &b, IBV_QPT_RC);
    a.attr.timeout = 20;
    move_to(&a, IBV_QPS_RTS);
    move_to(&b, IBV_QPS_INIT);
    post_recv(&b, 0, 8);
    post(&a, IBV_WR_SEND, 0, 8);
    NO_COMPLETION(b.recv_cq, 10);
    move_to(&b, IBV_QPS_RTR);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(RAISES(b.context, IBV_EVENT_COMM_EST).element.qp == b.qp);
}

CASE(sequence_numbers_advance_by_packets_and_wrap) {
    struct side a, b;
    open_pair(&a, &b);
    aim_pair(&a, &b, IBV_QPT_RC);
    a.attr.sq_psn = 0x7ffffffe, b.attr.rq_psn = 0xfffffe;
    start_pair(&a, &b);
    post(&a, IBV_WR_RDMA_WRITE, 0, 4097);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    OK(ibv_query_qp(a.qp, &a.attr, IBV_QP_SQ_PSN, &(struct ibv_qp_init_attr){}));
    OK(ibv_query_qp(b.qp, &b.attr, IBV_QP_RQ_PSN, &(struct ibv_qp_init_attr){}));
    CHECK_EQ(a.attr.sq_psn, 3);
    CHECK_EQ(b.attr.rq_psn, 3);
}

CASE(a_qp_can_be_connected_to_itself) {
    struct side a;
    open_side(&a, NULL);
    make_qp(&a, IBV_QPT_RC);
    aim(&a, &a.self);
    move_to(&a, IBV_QPS_RTS);
    fill(a.buffer, 1000, 1);
    post(&a, IBV_WR_SEND, 0, 1000);
    post_recv(&a, 2000, 1000);
    COMPLETES(a.recv_cq, IBV_WC_SUCCESS);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(a.buffer + 2000, 1000, 1));
    close_side(&a);
}

/* UCX flushes with the first, and NCCL signals with the second. */
CASE(empty_requests_need_no_key_and_no_buffer) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    struct ibv_send_wr *bad_send, wr = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
    OK(ibv_post_send(a.qp, &wr, &bad_send));
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);

    struct ibv_recv_wr *bad, no_buffer = {.wr_id = 7};
    static const uint32_t lengths[] = {0, 5000};
    EACH(length, lengths) {
        OK(ibv_post_recv(b.qp, &no_buffer, &bad));
        post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 0, *length);
        CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).byte_len, *length);
    }
}

static struct ibv_qp_ex *extended_pair(struct side *a, struct side *b) {
    open_pair(a, b);
    a->init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    a->init.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_ATOMIC_WRITE;
    aim_pair(a, b, IBV_QPT_RC);
    start_pair(a, b);
    CHECK(!ibv_qp_to_qp_ex(b->qp));
    struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(a->qp));
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
}

CASE(a_batch_is_posted_whole_or_not_at_all) {
    struct side a, b;
    struct ibv_qp_ex *qp = extended_pair(&a, &b);
    fill(a.buffer, 4096, 1);
    enum { ABORTED, TOO_MUCH_INLINE, TOO_MANY, GOOD };
    for (int ending = ABORTED; ending <= GOOD; ending++) {
        note("ending %d", ending);
        ibv_wr_start(qp);
        for (uint32_t i = 0; i < (ending == TOO_MANY ? a.init.cap.max_send_wr + 1 : 2); i++) {
            qp->wr_id = i;
            ibv_wr_rdma_write(qp, b.self.rkey, b.self.buffer + 8 * i);
            if (i == 0) ibv_wr_set_sge(qp, a.mr->lkey, a.self.buffer, 8);
            else ibv_wr_set_inline_data(qp, a.buffer + 8, ending == TOO_MUCH_INLINE ? 4000 : 8);
        }
        if (ending == ABORTED) ibv_wr_abort(qp);
        else CHECK_EQ(ibv_wr_complete(qp), ending == GOOD ? 0 : ENOMEM);
        if (ending != GOOD) CHECK(is_zero(b.buffer, 4096));
    }
    for (int id = 0; id < 2; id++) CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).wr_id, id);
    NO_COMPLETION(a.send_cq, 0);
    CHECK(is_filled(b.buffer, 16, 1));
}

CASE(an_atomic_write_stores_an_aligned_word) {
    struct side a, b;
    struct ibv_qp_ex *qp = extended_pair(&a, &b);
    uint64_t value = 0x0102030405060708;
    ibv_wr_start(qp);
    ibv_wr_atomic_write(qp, b.self.rkey, b.self.buffer + 8, &value);
    ibv_wr_atomic_write(qp, b.self.rkey, b.self.buffer + 20, &value);
    OK(ibv_wr_complete(qp));
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).opcode, IBV_WC_ATOMIC_WRITE);
    COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
    CHECK(((uint64_t *)b.buffer)[1] == value && is_zero(b.buffer + 16, 16));
}

CASE(more_sends_than_parcels_arrive_whole_before_any_is_polled) {
    struct side a, b;
    open_pair(&a, &b);
    a.init.cap.max_send_wr = b.init.cap.max_recv_wr = 60;
    aim_pair(&a, &b, IBV_QPT_RC);
    start_pair(&a, &b);
    for (unsigned round = 0; round < 3; round++) {
        for (unsigned i = 0; i < 60; i++) {
            fill(a.buffer + 1000 * i, 65 + 15 * i, round + i);
            post_recv(&b, 1000 * i, 1000), post(&a, IBV_WR_SEND, 1000 * i, 65 + 15 * i);
        }
        for (unsigned i = 0; i < 60; i++) COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        /* What has arrived stays when its region goes. */
        if (round == 2) OK(ibv_dereg_mr(b.mr));
        for (unsigned i = 0; i < 60; i++) {
            CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).byte_len, 65 + 15 * i);
            CHECK(is_filled(b.buffer + 1000 * i, 65 + 15 * i, round + i) && !b.buffer[1000 * i + 65 + 15 * i]);
        }
    }
}
