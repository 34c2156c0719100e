/* One bug for each liberty that a card has. `liberties --only NAME buggy` makes it, and `... correct` doesn't. */
#include "rig.h"
#include <sched.h>

enum { ROUNDS = 200, LONG = 8192 };
static struct side a, b;
static bool buggy;

#define EACH_ROUND for (unsigned round = 1; note("round %u", round), round <= ROUNDS; round++)
#define WORD(side, offset) (*(volatile uint64_t *)((side).buffer + (offset)))

static void start(enum ibv_qp_type type) {
    buggy = !strcmp(arguments[0], "buggy");
    pair(&a, &b, type);
}

static struct ibv_wc done(struct ibv_cq *cq) { return COMPLETES(cq, IBV_WC_SUCCESS); }

static void await_word(volatile uint64_t *word, uint64_t value) {
    for (double end = now_ms() + DEADLINE_MS; *word != value; sched_yield()) CHECK(now_ms() < end);
}

/* Posts two requests as one list. The corrected twin fences the second. */
static void post_both(struct request first, struct request second) {
    second.wr.sg_list = &second.sge;
    second.wr.send_flags |= buggy ? 0 : IBV_SEND_FENCE;
    first.wr.next = &second.wr;
    OK(submit(&a, &first));
    done(a.send_cq), done(a.send_cq);
}

/* Inline data is taken at the post, and other data is not. */
static void reuse_a_buffer(enum ibv_qp_type type) {
    start(type);
    EACH_ROUND {
        struct request send = request(&a, IBV_WR_SEND, 0, 8);
        send.wr.send_flags |= buggy ? 0 : IBV_SEND_INLINE;
        post_recv(&b, 0, 64);
        WORD(a, 0) = round;
        OK(submit(&a, &send));
        usleep(50);
        WORD(a, 0) = 0;
        done(a.send_cq), done(b.recv_cq);
        CHECK_EQ(WORD(b, type == IBV_QPT_UD ? 40 : 0), round);
    }
}

ROLE(a_buffer_is_read_late) { reuse_a_buffer(IBV_QPT_RC); }
ROLE(an_unreliable_buffer_is_read_late) { reuse_a_buffer(IBV_QPT_UC); }
ROLE(a_datagram_is_read_late) { reuse_a_buffer(IBV_QPT_UD); }

/* The first try finds no receive. */
ROLE(a_buffer_is_read_again) {
    start(IBV_QPT_RC);
    for (unsigned round = 1; round <= 10; round++) {
        WORD(a, 0) = round;
        post(&a, IBV_WR_SEND, 0, 8);
        usleep(15000);
        if (buggy) WORD(a, 0) = 0;
        post_recv(&b, 0, 8);
        done(a.send_cq), done(b.recv_cq);
        CHECK_EQ(WORD(b, 0), round);
    }
}

/* The data goes by one QP, and the news of it by another. */
ROLE(qps_interleave) {
    struct side c, d;
    start(IBV_QPT_RC);
    pair(&c, &d, IBV_QPT_RC);
    EACH_ROUND {
        WORD(a, 0) = round;
        post_recv(&d, 0, 8);
        post(&a, IBV_WR_RDMA_WRITE, 0, 8);
        if (!buggy) done(a.send_cq);
        post(&c, IBV_WR_SEND, 0, 8);
        done(d.recv_cq);
        CHECK_EQ(WORD(b, 0), round);
        if (buggy) done(a.send_cq);
        done(c.send_cq);
    }
}

ROLE(a_completion_comes_long_after_the_data) {
    struct ibv_wc wc;
    start(IBV_QPT_RC);
    EACH_ROUND {
        WORD(a, 0) = round;
        post_recv(&b, 0, 0);
        post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 0, 8);
        await_word(&WORD(b, 0), round);
        usleep(200);
        if (buggy) CHECK_EQ(ibv_poll_cq(b.recv_cq, 1, &wc), 1); else done(b.recv_cq);
        done(a.send_cq);
    }
}

ROLE(the_senders_completion_comes_after_the_receivers) {
    struct ibv_wc wc;
    start(IBV_QPT_RC);
    EACH_ROUND {
        post_recv(&b, 0, 8);
        post(&a, IBV_WR_SEND, 0, 8);
        done(b.recv_cq);
        if (buggy) CHECK_EQ(ibv_poll_cq(a.send_cq, 1, &wc), 1); else done(a.send_cq);
    }
}

ROLE(a_write_overtakes_a_read) {
    start(IBV_QPT_RC);
    EACH_ROUND {
        struct request write = request(&a, IBV_WR_RDMA_WRITE, 0, 8);
        write.sge = span(&a, 64, 8);
        WORD(b, 0) = round;
        post_both(request(&a, IBV_WR_RDMA_READ, 0, 8), write);
        CHECK_EQ(WORD(a, 0), round);
    }
}

ROLE(a_write_overtakes_an_atomic) {
    start(IBV_QPT_RC);
    EACH_ROUND {
        struct request add = request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8), write = request(&a, IBV_WR_RDMA_WRITE, 0, 8);
        add.wr.wr.atomic.compare_add = 1;
        write.sge = span(&a, 64, 8);
        post_both(add, write);
        CHECK_EQ(WORD(b, 0), 0);
    }
}

/* What is read is written back at another place. */
ROLE(a_write_reads_its_buffer_before_a_read_has_filled_it) {
    start(IBV_QPT_RC);
    EACH_ROUND {
        struct request write = request(&a, IBV_WR_RDMA_WRITE, 64, 8);
        write.sge = span(&a, 0, 8);
        WORD(b, 0) = round;
        post_both(request(&a, IBV_WR_RDMA_READ, 0, 8), write);
        CHECK_EQ(WORD(b, 64), round);
    }
}

/* Waits for one word of a write, and takes the other to be there. */
static void trust_one_word(size_t awaited, size_t trusted) {
    EACH_ROUND {
        WORD(a, awaited) = WORD(a, trusted) = round;
        post(&a, IBV_WR_RDMA_WRITE, 0, LONG);
        await_word(&WORD(b, awaited), round);
        CHECK_EQ(WORD(b, trusted), round);
        done(a.send_cq);
    }
}

ROLE(a_write_lands_in_pieces) {
    start(IBV_QPT_RC);
    if (buggy) trust_one_word(0, LONG - 8); else trust_one_word(LONG - 8, 0);
}

ROLE(a_relaxed_write_lands_in_any_order) {
    start(IBV_QPT_RC);
    int access = FULL_ACCESS | (buggy ? IBV_ACCESS_RELAXED_ORDERING : 0);
    a.peer.rkey = MADE(ibv_reg_mr(b.pd, b.buffer, BUFFER_SIZE, access))->rkey;
    trust_one_word(LONG - 8, 0);
}

ROLE(a_send_has_no_byte_len) {
    start(IBV_QPT_RC);
    post_recv(&b, 0, 8);
    post(&a, IBV_WR_SEND, 0, 8);
    CHECK_EQ(done(buggy ? a.send_cq : b.recv_cq).byte_len, 8);
}

ROLE(a_failure_has_no_opcode) {
    start(IBV_QPT_RC);
    move_to(&a, IBV_QPS_ERR);
    EACH_ROUND {
        uint64_t wr_id = post(&a, IBV_WR_SEND, 0, 8);
        struct ibv_wc wc = COMPLETES(a.send_cq, IBV_WC_WR_FLUSH_ERR);
        CHECK(buggy ? wc.opcode == IBV_WC_SEND : wc.wr_id == wr_id);
    }
}

/* Fewer completions than were asked for don't mean that the queue is empty. */
ROLE(a_poll_comes_back_short) {
    struct ibv_wc wc[4];
    start(IBV_QPT_RC);
    move_to(&a, IBV_QPS_ERR);
    EACH_ROUND {
        post(&a, IBV_WR_SEND, 0, 8), post(&a, IBV_WR_SEND, 0, 8);
        move_to(&a, IBV_QPS_ERR);
        int count = ibv_poll_cq(a.send_cq, 4, wc);
        while (!buggy && count < 2) count += ibv_poll_cq(a.send_cq, 4, wc);
        CHECK_EQ(count, 2);
    }
}

ROLE(an_event_comes_after_its_completion) {
    struct ibv_cq *cq;
    void *context;
    start(IBV_QPT_RC);
    EACH_ROUND {
        OK(ibv_req_notify_cq(a.send_cq, 0));
        post(&a, IBV_WR_RDMA_WRITE, 0, 8);
        done(a.send_cq);
        usleep(200);
        CHECK(readable_within(a.channel->fd, buggy ? 0 : DEADLINE_MS));
        OK(ibv_get_cq_event(a.channel, &cq, &context));
        ibv_ack_cq_events(cq, 1);
    }
}
