/* Eight threads on two QPs, one SRQ and one CQ. Each posts to both QPs, polls, and registers memory.
 * `threads --only shared_queues ROUNDS SEED`. */
#include "rig.h"

#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 8, LONGEST = 5000, SLOTS = 6, REQUEST = 100 };

static struct {
    uint64_t counter;
    uint8_t slots[SLOTS][LONGEST], written[THREADS][LONGEST];
} shared;
static struct side ends[2];
static atomic_bool completed[THREADS];
static atomic_long sent, received, added, finished;

static void post_slot(uint64_t slot) {
    struct ibv_sge sge = {(uintptr_t)shared.slots[slot], LONGEST, ends[0].mr->lkey};
    struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1}, *bad;
    OK(ibv_post_srq_recv(ends[0].init.srq, &wr, &bad));
}

static void poll_for_all(void) {
    struct ibv_wc wcs[3];
    int count = ibv_poll_cq(ends[0].recv_cq, COUNT(wcs), wcs);
    CHECK(count >= 0);
    for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
        CHECK_EQ(wc->status, IBV_WC_SUCCESS);
        if (wc->wr_id >= REQUEST) {
            CHECK(!atomic_exchange(&completed[wc->wr_id - REQUEST], true));
            continue;
        }
        CHECK(is_filled(shared.slots[wc->wr_id], wc->byte_len, wc->imm_data));
        post_slot(wc->wr_id);
        received++;
    }
    if (!count) sched_yield();
}

static void carry_out(size_t thread, struct side *side, enum ibv_wr_opcode opcode, uint32_t length, uint32_t seed) {
    struct request made = request(side, opcode, 0, length);
    made.wr.wr_id = REQUEST + thread;
    made.wr.imm_data = seed;
    if (opcode != IBV_WR_ATOMIC_FETCH_AND_ADD) made.wr.wr.rdma.remote_addr = (uintptr_t)shared.written[thread];
    OK(submit(side, &made));
    for (double end = now_ms() + DEADLINE_MS; !atomic_exchange(&completed[thread], false); poll_for_all())
        CHECK(now_ms() < end);
}

/* Makes, uses and destroys another connection on the shared CQ. */
static void connect_briefly(size_t thread, struct side a) {
    struct side b = a;
    aim_pair(&a, &b, IBV_QPT_RC);
    start_pair(&a, &b);
    carry_out(thread, &a, IBV_WR_RDMA_WRITE, 8, 0);
    OK(ibv_destroy_qp(a.qp));
    OK(ibv_destroy_qp(b.qp));
}

static void *work(void *number) {
    size_t thread = (size_t)number;
    unsigned seed = strtoul(arguments[1], NULL, 0) * THREADS + thread;
    uint8_t *buffer = MADE(malloc(LONGEST));
    struct ibv_mr *mr = NULL;
    for (int round = 0; round < atoi(arguments[0]); round++) {
        if (round % 32 == 0) {
            if (mr) OK(ibv_dereg_mr(mr));
            mr = MADE(ibv_reg_mr(ends[0].pd, buffer, LONGEST, IBV_ACCESS_LOCAL_WRITE));
        }
        struct side side = ends[rand_r(&seed) % 2];
        side.buffer = buffer;
        side.mr = mr;
        uint32_t length = 1 + rand_r(&seed) % (rand_r(&seed) % 2 ? 64 : LONGEST), content = rand_r(&seed) % 1000;
        fill(buffer, length, content);
        carry_out(thread, &side, IBV_WR_SEND_WITH_IMM, length, content);
        sent++;
        carry_out(thread, &side, IBV_WR_RDMA_WRITE, length, 0);
        memset(buffer, 0, length);
        carry_out(thread, &side, IBV_WR_RDMA_READ, length, 0);
        CHECK(is_filled(buffer, length, content));
        carry_out(thread, &side, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 0);
        added++;
        if (round % 100 == 50) connect_briefly(thread, side);
        if (round % 100 == 99) OK(ibv_resize_cq(side.recv_cq, 100 << rand_r(&seed) % 3));
    }
    OK(ibv_dereg_mr(mr));
    free(buffer);
    for (finished++; finished < THREADS;) poll_for_all();
    return NULL;
}

ROLE(shared_queues) {
    struct side *a = &ends[0], *b = &ends[1];
    pthread_t threads[THREADS];
    note("seed %s", arguments[1]);
    open_side(a, NULL);
    OK(ibv_dereg_mr(a->mr));
    a->mr = MADE(ibv_reg_mr(a->pd, &shared, sizeof shared, FULL_ACCESS));
    a->self.buffer = (uintptr_t)&shared;
    a->self.rkey = a->mr->rkey;
    a->init.send_cq = a->recv_cq;
    a->init.srq = MADE(ibv_create_srq(a->pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = SLOTS, .max_sge = 1}}));
    *b = *a;
    aim_pair(a, b, IBV_QPT_RC);
    start_pair(a, b);
    for (int slot = 0; slot < SLOTS; slot++) post_slot(slot);
    for (size_t i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, work, (void *)i));
    EACH(thread, threads) OK(pthread_join(*thread, NULL));
    EVENTUALLY((poll_for_all(), received == sent));
    CHECK_EQ(shared.counter, added);
    OK(ibv_destroy_qp(b->qp));
    OK(ibv_destroy_qp(a->qp));
    a->qp = NULL;
    OK(ibv_destroy_srq(a->init.srq));
    close_side(a);
}
