/* Work queues and completion queues: their room, their states and their events. */
#include "rig.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>

static int submit_write(struct side *side, unsigned flags) {
    struct request r = request(side, IBV_WR_RDMA_WRITE, 0, 8);
    r.wr.send_flags = flags;
    return submit(side, &r);
}

/* Sends a message from a to b, and waits until it has arrived. b's completion is left unpolled. */
static void deliver(struct side *a, struct side *b, unsigned flags) {
    post_recv(b, 0, 8);
    struct request r = request(a, IBV_WR_SEND, 0, 8);
    r.wr.send_flags |= flags;
    OK(submit(a, &r));
    COMPLETES(a->send_cq, IBV_WC_SUCCESS);
}

CASE(a_send_slot_is_freed_only_by_polling_a_later_completion) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    uint32_t depth = a.init.cap.max_send_wr;
    for (uint32_t i = 0; i < depth; i++) OK(submit_write(&a, i == 4 ? IBV_SEND_SIGNALED : 0));
    CHECK_EQ(submit_write(&a, IBV_SEND_SIGNALED), ENOMEM);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    for (int i = 0; i < 5; i++) OK(submit_write(&a, 0));
    /* With none signalled the queue is full for good, as on hardware. */
    NO_COMPLETION(a.send_cq, 5);
    CHECK_EQ(submit_write(&a, IBV_SEND_SIGNALED), ENOMEM);
    CHECK_EQ(state_of(a.qp), IBV_QPS_RTS);
}

CASE(a_receive_slot_is_freed_only_by_polling) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    for (uint32_t i = 0; i < b.init.cap.max_recv_wr; i++) deliver(&a, &b, 0);
    CHECK_EQ(submit_recv(&b, span(&b, 0, 8)), ENOMEM);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    OK(submit_recv(&b, span(&b, 0, 8)));
    CHECK_EQ(submit_recv(&b, span(&b, 0, 8)), ENOMEM);
}

CASE(a_list_is_posted_up_to_its_first_bad_request) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    struct ibv_sge many[40] = {};
    struct ibv_recv_wr *bad_receive, receives[3] = {{1, &receives[1]}, {2, &receives[2], many, COUNT(many)}, {3}};
    CHECK_EQ(ibv_post_recv(b.qp, receives, &bad_receive), EINVAL);
    CHECK(bad_receive == &receives[1]);
    struct ibv_send_wr *bad, sends[3] = {
        {1, &sends[1], NULL, 0, IBV_WR_SEND, IBV_SEND_SIGNALED},
        {2, &sends[2], many, COUNT(many), IBV_WR_SEND, IBV_SEND_SIGNALED},
        {3, NULL, NULL, 0, IBV_WR_SEND, IBV_SEND_SIGNALED},
    };
    CHECK_EQ(ibv_post_send(a.qp, sends, &bad), ENOMEM);
    CHECK(bad == &sends[1]);
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).wr_id, 1);
    CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).wr_id, 1);
    move_to(&a, IBV_QPS_ERR);
    move_to(&b, IBV_QPS_ERR);
    NO_COMPLETION(a.send_cq, 5);
    NO_COMPLETION(b.recv_cq, 0);
}

CASE(posting_is_refused_before_the_qp_is_ready) {
    struct side a, b;
    open_pair(&a, &b);
    aim_pair(&a, &b, IBV_QPT_RC);
    CHECK_EQ(submit_recv(&a, span(&a, 0, 8)), EINVAL);
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
        CHECK_EQ(submit_write(&a, 0), EINVAL);
        move_to(&a, next);
        post_recv(&a, 0, 8);
    }
}

CASE(inline_data_ends_at_the_reported_size) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    struct request r = request(&a, IBV_WR_RDMA_WRITE, 0, a.init.cap.max_inline_data);
    r.wr.send_flags |= IBV_SEND_INLINE;
    OK(submit(&a, &r));
    r.sge.length++;
    CHECK_EQ(submit(&a, &r), ENOMEM);
}

CASE(err_flushes_what_was_posted_and_what_is_posted_later) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_SEND, 0, 8);
    OK(submit_write(&a, 0));
    post_recv(&a, 0, 8);
    post_recv(&a, 0, 8);
    move_to(&a, IBV_QPS_ERR);
    /* Ceph ends a connection with an empty send in ERR. */
    struct request last = request(&a, IBV_WR_SEND, 0, 0);
    last.wr.num_sge = 0;
    OK(submit(&a, &last));
    post_recv(&a, 0, 8);
    static const int sends[] = {1, 2, 5}, receives[] = {3, 4, 6};
    EACH(id, sends) CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_WR_FLUSH_ERR).wr_id, *id);
    EACH(id, receives) CHECK_EQ(COMPLETES(a.recv_cq, IBV_WC_WR_FLUSH_ERR).wr_id, *id);
    CHECK_EQ(state_of(b.qp), IBV_QPS_RTS);
    NO_EVENT(a.context, 0);
}

CASE(reset_discards_requests_and_completions_and_the_qp_works_again) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    for (int round = 0; round < 3; round++) {
        deliver(&a, &b, 0);
        uint64_t receive = b.posted;
        CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).wr_id, receive);
        deliver(&a, &b, 0);
        for (int i = 0; i < 11; i++) post_recv(&b, 0, 8), post(&b, IBV_WR_SEND, 0, 8);
        if (round == 1) move_to(&b, IBV_QPS_ERR);
        move_to(&b, IBV_QPS_RESET);
        move_to(&a, IBV_QPS_RESET);
        NO_COMPLETION(b.recv_cq, 0);
        NO_COMPLETION(b.send_cq, 0);
        start_pair(&a, &b);
    }
}

CASE(destroying_a_qp_purges_its_completions_alone) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    struct side c = a, d = b;
    aim_pair(&c, &d, IBV_QPT_RC);
    start_pair(&c, &d);
    for (int i = 0; i < 3; i++) deliver(&a, &b, 0), deliver(&c, &d, 0);
    OK(ibv_destroy_qp(b.qp));
    for (int i = 0; i < 3; i++) CHECK_EQ(COMPLETES(d.recv_cq, IBV_WC_SUCCESS).qp_num, d.self.qpn);
    NO_COMPLETION(d.recv_cq, 0);
}

CASE(sqd_finishes_what_has_begun_and_holds_the_rest) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    /* Once the first has completed, the second has begun. */
    post(&a, IBV_WR_SEND, 0, 8);
    post(&a, IBV_WR_SEND, 0, 8);
    post_recv(&b, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    OK(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    OK(submit_write(&a, IBV_SEND_SIGNALED));
    NO_EVENT(a.context, 5);
    post_recv(&b, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(RAISES(a.context, IBV_EVENT_SQ_DRAINED).element.qp == a.qp);
    deliver(&b, &a, 0);
    NO_COMPLETION(a.send_cq, 5);
    attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE));
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).wr_id, 3);
}

static void change_while_drained(struct side *side, int mask) {
    move_to(side, IBV_QPS_SQD);
    OK(ibv_modify_qp(side->qp, &side->attr, IBV_QP_STATE | mask));
    side->attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(side->qp, &side->attr, IBV_QP_STATE));
}

/* For an InfiniBand device with two ports. */
ROLE(change_port_in_sqd) {
    struct side a, b;
    struct ibv_device_attr device;
    pair(&a, &b, IBV_QPT_RC);
    OK(ibv_query_device(a.context, &device));
    CHECK(device.device_cap_flags & IBV_DEVICE_CHANGE_PHY_PORT);
    send_checked(&a, &b, 100, 1);

    OK(ibv_query_port(a.context, 2, &a.port));
    a.attr.port_num = a.attr.ah_attr.port_num = 2;
    change_while_drained(&a, IBV_QP_PORT | IBV_QP_AV);
    b.attr.ah_attr.dlid = a.port.lid;
    change_while_drained(&b, IBV_QP_AV);
    send_checked(&a, &b, 2000, 2);
    send_checked(&b, &a, 4000, 3);
}

/* A pair whose b receives on a queue of 3 entries. */
static void pair_with_small_cq(struct side *a, struct side *b) {
    open_pair(a, b);
    b->init.recv_cq = b->recv_cq = MADE(ibv_create_cq(b->context, 3, b, b->channel, 0));
    b->init.cap.max_recv_wr = 64;
    a->attr.timeout = 8;
    aim_pair(a, b, IBV_QPT_RC);
    start_pair(a, b);
}

CASE(a_full_cq_overruns_and_takes_its_qps_down) {
    struct side a, b;
    pair_with_small_cq(&a, &b);
    for (int i = 0; i < b.recv_cq->cqe; i++) deliver(&a, &b, 0);
    NO_EVENT(b.context, 0);
    for (int i = 0; i < 2; i++) post_recv(&b, 0, 8), post(&a, IBV_WR_SEND, 0, 8);
    CHECK(RAISES(b.context, IBV_EVENT_CQ_ERR).element.cq == b.recv_cq);
    CHECK(RAISES(b.context, IBV_EVENT_QP_FATAL).element.qp == b.qp);
    CHECK_EQ(state_of(b.qp), IBV_QPS_ERR);
    OK(ibv_destroy_qp(b.qp));
    OK(ibv_destroy_cq(b.recv_cq));
}

CASE(a_resized_cq_keeps_its_completions_and_its_arming) {
    struct side a, b;
    pair_with_small_cq(&a, &b);
    fill(a.buffer, 8, 1);
    for (int i = 0; i < 3; i++) deliver(&a, &b, 0);
    OK(ibv_req_notify_cq(b.recv_cq, 1));
    OK(ibv_resize_cq(b.recv_cq, 40));
    CHECK(!readable_within(b.channel->fd, 0));
    CHECK(b.recv_cq->cqe >= 40);
    for (int i = 3; i < 40; i++) deliver(&a, &b, IBV_SEND_SOLICITED);
    CHECK(readable_within(b.channel->fd, DEADLINE_MS));
    CHECK_EQ(ibv_resize_cq(b.recv_cq, 3), EINVAL);
    for (int id = 1; id <= 38; id++) CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).wr_id, id);
    OK(ibv_resize_cq(b.recv_cq, 3));
    deliver(&a, &b, 0);
    for (int id = 39; id <= 41; id++) CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).wr_id, id);
    CHECK(is_filled(b.buffer, 8, 1));
    NO_EVENT(b.context, 0);
}

/* Takes the one completion event that must come, without acknowledging it. */
static void take_event(struct side *side) {
    struct ibv_cq *cq;
    void *context;
    CHECK(readable_within(side->channel->fd, DEADLINE_MS));
    OK(ibv_get_cq_event(side->channel, &cq, &context));
    CHECK(cq == side->recv_cq && context == side);
}

CASE(arming_gives_one_event_for_the_next_completion) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    deliver(&a, &b, 0);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    OK(ibv_req_notify_cq(b.recv_cq, 0));
    OK(ibv_req_notify_cq(b.recv_cq, 1)); /* It does not narrow the first request. */
    CHECK(!readable_within(b.channel->fd, 5));
    deliver(&a, &b, 0);
    deliver(&a, &b, IBV_SEND_SOLICITED);
    take_event(&b);
    CHECK(!readable_within(b.channel->fd, 5));
    OK(fcntl(b.channel->fd, F_SETFL, O_NONBLOCK));
    CHECK(ibv_get_cq_event(b.channel, &(struct ibv_cq *){NULL}, &(void *){NULL}) == -1 && errno == EAGAIN);
    OK(fcntl(b.context->async_fd, F_SETFL, O_NONBLOCK));
    CHECK(ibv_get_async_event(b.context, &(struct ibv_async_event){}) == -1 && errno == EAGAIN);
}

CASE(arming_reports_a_completion_that_is_not_polled_yet) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    deliver(&a, &b, 0);
    OK(ibv_req_notify_cq(b.recv_cq, 0));
    take_event(&b);
    deliver(&a, &b, 0);
    CHECK(!readable_within(b.channel->fd, 5));
}

CASE(solicited_arming_waits_for_a_solicited_message_or_an_error) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    OK(ibv_req_notify_cq(b.recv_cq, 1));
    deliver(&a, &b, 0);
    CHECK(!readable_within(b.channel->fd, 5));
    deliver(&a, &b, IBV_SEND_SOLICITED);
    take_event(&b);
    OK(ibv_req_notify_cq(b.recv_cq, 1));
    post_recv(&b, 0, 8);
    move_to(&b, IBV_QPS_ERR);
    take_event(&b);
}

static atomic_bool destroyed;

static void *destroy_queues(void *argument) {
    struct side *side = argument;
    OK(ibv_destroy_qp(side->qp));
    OK(ibv_destroy_cq(side->recv_cq));
    destroyed = true;
    return NULL;
}

CASE(destroying_waits_for_events_to_be_acknowledged) {
    for (int asynchronous = 0; asynchronous < 2; asynchronous++) {
        struct side a, b;
        struct ibv_async_event event;
        pthread_t thread;
        pair(&a, &b, IBV_QPT_RC);
        if (asynchronous) {
            post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8);
            OK(ibv_get_async_event(b.context, &event));
        } else {
            OK(ibv_req_notify_cq(b.recv_cq, 0));
            deliver(&a, &b, 0);
            take_event(&b);
        }
        destroyed = false;
        OK(pthread_create(&thread, NULL, destroy_queues, &b));
        usleep(20000);
        CHECK(!destroyed);
        if (asynchronous) ibv_ack_async_event(&event);
        else ibv_ack_cq_events(b.recv_cq, 1);
        EVENTUALLY(destroyed);
    }
}

CASE(destroying_takes_unread_events_back) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    OK(ibv_req_notify_cq(b.recv_cq, 0));
    deliver(&a, &b, 0);
    post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8);
    CHECK(readable_within(b.channel->fd, DEADLINE_MS) && readable_within(b.context->async_fd, DEADLINE_MS));
    destroy_queues(&b);
    CHECK(!readable_within(b.channel->fd, 0) && !readable_within(b.context->async_fd, 0));
}

static uint64_t device_clock(struct ibv_context *context) {
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(context, &values));
    return values.raw_clock.tv_sec * 1000000000ull + values.raw_clock.tv_nsec;
}

CASE(an_extended_cq_has_the_time_of_arrival_without_chaos) {
    struct side a, b;
    open_pair(&a, &b);
    struct ibv_cq_init_attr_ex attr = {.cqe = 8, .wc_flags = IBV_WC_STANDARD_FLAGS};
    attr.wc_flags |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(b.context, &attr));
    b.init.recv_cq = ibv_cq_ex_to_cq(cq);
    aim_pair(&a, &b, IBV_QPT_RC);
    start_pair(&a, &b);
    CHECK_EQ(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}), ENOENT);
    uint64_t times[3];
    for (int i = 0; i < 3; i++) {
        times[i] = device_clock(b.context);
        if (i < 2) deliver(&a, &b, 0);
    }
    OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}));
    for (unsigned i = 0; i < 2; i++) {
        CHECK(cq->status == IBV_WC_SUCCESS && cq->wr_id == i + 1 && ibv_wc_read_opcode(cq) == IBV_WC_RECV);
        CHECK(ibv_wc_read_byte_len(cq) == 8 && ibv_wc_read_qp_num(cq) == b.self.qpn);
        CHECK(times[i] < ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) < times[i + 1]);
        post_recv(&b, 0, 8);
        CHECK_EQ(ibv_next_poll(cq), i ? ENOENT : 0);
    }
    ibv_end_poll(cq);
}

/* Two connections, a to b and c to d, where b and d share a receive queue. */
static struct ibv_srq *shared_pairs(struct side *a, struct side *b, struct side *c, struct side *d) {
    open_pair(a, b);
    b->init.srq = MADE(ibv_create_srq(b->pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 7, .max_sge = 1}}));
    *c = *a, *d = *b;
    aim_pair(a, b, IBV_QPT_RC);
    aim_pair(c, d, IBV_QPT_RC);
    start_pair(a, b);
    start_pair(c, d);
    return b->init.srq;
}

CASE(an_srq_serves_its_qps_in_order_of_arrival) {
    struct side a, b, c, d;
    shared_pairs(&a, &b, &c, &d);
    CHECK_EQ(ibv_post_recv(b.qp, &(struct ibv_recv_wr){}, &(struct ibv_recv_wr *){NULL}), EINVAL);
    for (int i = 0; i < 7; i++) post_recv(&b, 0, 8);
    CHECK_EQ(submit_recv(&b, span(&b, 0, 8)), ENOMEM);
    for (unsigned id = 1; id <= 7; id++) {
        struct side *from = id % 2 ? &c : &a;
        post(from, IBV_WR_SEND, 0, 8);
        struct ibv_wc wc = COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
        CHECK(wc.wr_id == id && wc.qp_num == from->peer.qpn);
    }
    post(&a, IBV_WR_SEND, 0, 8);
    post(&c, IBV_WR_SEND, 0, 8);
    for (int i = 0; i < 2; i++) {
        NO_COMPLETION(b.recv_cq, 5);
        post_recv(&b, 0, 8);
        COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    }
}

CASE(an_srq_reports_falling_below_its_limit_once) {
    struct side a, b, c, d;
    struct ibv_srq *srq = shared_pairs(&a, &b, &c, &d);
    for (int i = 0; i < 5; i++) post_recv(&b, 0, 8);
    struct ibv_srq_attr attr = {.srq_limit = 8};
    CHECK_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT), EINVAL);
    attr.srq_limit = 3;
    OK(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
    for (int left = 4; left >= 0; left--) {
        note("%d left", left);
        post(&a, IBV_WR_SEND, 0, 8);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        if (left == 2) CHECK(RAISES(b.context, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
        OK(ibv_query_srq(srq, &attr));
        CHECK_EQ(attr.srq_limit, left > 2 ? 3 : 0);
        NO_EVENT(b.context, 0);
    }
}

CASE(a_failed_qp_leaves_its_srq_to_the_others) {
    struct side a, b, c, d;
    shared_pairs(&a, &b, &c, &d);
    for (int i = 0; i < 2; i++) post_recv(&b, 0, 8);
    post(&a, IBV_WR_SEND, 0, 9);
    COMPLETES(b.recv_cq, IBV_WC_LOC_LEN_ERR);
    CHECK(RAISES(b.context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == b.qp);
    post(&c, IBV_WR_SEND, 0, 8);
    CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).wr_id, 2);
    post_recv(&b, 0, 8);
    move_to(&d, IBV_QPS_ERR);
    CHECK(RAISES(b.context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == d.qp);
    NO_COMPLETION(b.recv_cq, 0);
}

CASE(destroying_a_qp_gives_its_unpolled_receives_back_to_the_srq) {
    struct side a, b, c, d;
    shared_pairs(&a, &b, &c, &d);
    for (int i = 0; i < 7; i++) deliver(&a, &b, 0);
    OK(ibv_destroy_qp(b.qp));
    for (int i = 0; i < 7; i++) deliver(&c, &d, 0);
}
