/* A hub and its workers: see chaos_hub.h. */
#include "chaos_hub.h"

#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/wait.h>
#include <time.h>

enum { LARGE = 32 << 10, GRH = 40, DATAGRAM = 1024, SHARED_SLOTS = 31, SLOTS = SHARED_SLOTS + 8, WORKER_SLOTS = 4 };
/* Receives have their slot as wr_id, and the hub's requests this plus their lane. */
enum { REQUEST = 1000 };
/* Only the steady worker and the hub add to a counter's upper half, so they know what it must hold. */
#define UPPER (1ull << 32)

static struct memory {
    uint64_t counter, fetched[LANES];
    uint8_t pattern[2 * LARGE], written[LANES][LARGE], read[LANES][LARGE], slots[SLOTS][LARGE];
} memory;
#define AT(member) offsetof(struct memory, member)

struct lane lanes[LANES];
static struct side hub, datagrams[2];
static struct ibv_srq *srq;
static pthread_t receiver, steady;
static atomic_bool ending, keeping;
static atomic_uint kept;

static bool in_hub(void) { return srq; }

static void open_with_memory(struct side *side) {
    open_side(side, NULL);
    unsigned seed = 1;
    for (size_t i = 0; i < sizeof memory.pattern; i++) memory.pattern[i] = rand_r(&seed);
    side->buffer = (uint8_t *)&memory;
    side->mr = MADE(ibv_reg_mr(side->pd, &memory, sizeof memory, FULL_ACCESS));
    side->self.buffer = (uintptr_t)&memory;
    side->self.rkey = side->mr->rkey;
    /* A dead peer is reported after 2 ms. */
    side->attr.timeout = 8;
    side->attr.retry_cnt = 1;
}

/* Where in the pattern the message with this number starts. */
static size_t start_of(uint32_t number) { return number * 2654435761u % LARGE; }

static void post_slot(const struct side *side, uint64_t slot) {
    struct side own = *side;
    own.posted = slot - 1;
    post_recv(&own, AT(slots[slot]), LARGE);
}

static void check_message(const struct ibv_wc *wc, size_t skip) {
    CHECK_EQ(wc->status, IBV_WC_SUCCESS);
    uint8_t *bytes = memory.slots[wc->wr_id];
    CHECK(!memcmp(bytes + skip, memory.pattern + start_of(wc->imm_data), wc->byte_len - skip));
    memset(bytes, 0, wc->byte_len);
}

static enum ibv_wc_status carry_out(struct lane *lane, struct side *side, struct request *made) {
    made->wr.wr_id = REQUEST + lane->orders.lane;
    OK(submit(side, made));
    if (!in_hub()) {
        struct ibv_wc wc;
        CHECK(poll_within(side->send_cq, &wc, DEADLINE_MS));
        return wc.status;
    }
    struct timespec deadline = {.tv_sec = time(NULL) + DEADLINE_MS / 1000};
    if (TEMP_FAILURE_RETRY(sem_timedwait(&lane->completed, &deadline))) FAIL("the hub got no completion");
    return lane->status;
}

static enum ibv_wc_status send_message(struct lane *lane, struct side *side, uint32_t number, uint32_t length) {
    struct request made = request(side, IBV_WR_SEND_WITH_IMM, AT(pattern[start_of(number)]), length);
    made.wr.imm_data = number;
    return carry_out(lane, side, &made);
}

static enum ibv_wc_status write_and_read_back(struct lane *lane, size_t start, uint32_t length) {
    unsigned index = lane->orders.lane;
    struct request write = request(&lane->side, IBV_WR_RDMA_WRITE, AT(pattern[start]), length);
    struct request read = request(&lane->side, IBV_WR_RDMA_READ, AT(read[index]), length);
    write.wr.wr.rdma.remote_addr = read.wr.wr.rdma.remote_addr = lane->side.peer.buffer + AT(written[index]);
    enum ibv_wc_status status = carry_out(lane, &lane->side, &write);
    if (!status) status = carry_out(lane, &lane->side, &read);
    CHECK(status || !memcmp(memory.read[index], memory.pattern + start, length));
    return status;
}

static enum ibv_wc_status add(struct lane *lane) {
    unsigned index = lane->orders.lane;
    bool counts = in_hub() || index == 0;
    struct request made = request(&lane->side, IBV_WR_ATOMIC_FETCH_AND_ADD, AT(fetched[index]), 8);
    made.wr.wr.atomic.remote_addr = lane->side.peer.buffer + AT(counter);
    made.wr.wr.atomic.compare_add = counts ? UPPER : 1;
    enum ibv_wc_status status = carry_out(lane, &lane->side, &made);
    if (!status && counts) CHECK_EQ(memory.fetched[index] / UPPER, lane->added++);
    return status;
}

static uint32_t random_length(unsigned *seed, uint32_t most) {
    if (rand_r(seed) % 2) most = 24;
    return 1 + rand_r(seed) % most;
}

enum ibv_wc_status exercise(struct lane *lane) {
    unsigned *seed = &lane->orders.seed, kind = rand_r(seed) % 4;
    uint32_t length = random_length(seed, LARGE);
    if (kind == 0) return write_and_read_back(lane, rand_r(seed) % LARGE, length);
    if (kind == 1 && !lane->orders.without_atomics) return add(lane);
    return send_message(lane, &lane->side, lane->sent++, length);
}

void schedule_signal(int signal, unsigned most, unsigned *seed) {
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal};
    struct itimerspec when = {.it_value.tv_nsec = 1 + rand_r(seed) % (most * 1000)};
    timer_t timer;
    OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    OK(timer_settime(timer, 0, &when, NULL));
}

static void make_datagram_qp(struct side *side, const struct address *peer) {
    make_qp(side, IBV_QPT_UD);
    aim(side, peer);
    move_to(side, IBV_QPS_RTS);
}

ROLE(worker) {
    struct lane lane = {0};
    struct orders *orders = &lane.orders;
    struct ibv_wc wc;
    hear(parent, orders, sizeof *orders);
    note("lane %u, seed %u", orders->lane, orders->seed);
    open_with_memory(&lane.side);
    struct side datagram = lane.side;
    connect_over(parent, &lane.side, IBV_QPT_RC);
    make_datagram_qp(&datagram, &lane.side.peer);
    for (int slot = 0; slot < WORKER_SLOTS; slot++) post_slot(&lane.side, slot);
    if (orders->signal) schedule_signal(orders->signal, 4000, &orders->seed);
    for (unsigned round = 1; round % 64 || !readable_within(parent, 0); round++) {
        OK(exercise(&lane));
        datagram.peer.qpn = orders->datagram_qpns[rand_r(&orders->seed) % 2];
        OK(send_message(&lane, &datagram, round, random_length(&orders->seed, DATAGRAM)));
        if (round % 128 == 0) OK(ibv_dereg_mr(MADE(ibv_reg_mr(lane.side.pd, &memory, 8, FULL_ACCESS))));
        while (round % 8 == 0 && ibv_poll_cq(lane.side.recv_cq, 1, &wc) == 1) {
            check_message(&wc, 0);
            CHECK_EQ(wc.imm_data, lane.received++);
            post_slot(&lane.side, wc.wr_id);
        }
    }
}

static void take(const struct ibv_wc *wc) {
    if (wc->wr_id >= REQUEST) {
        lanes[wc->wr_id - REQUEST].status = wc->status;
        OK(sem_post(&lanes[wc->wr_id - REQUEST].completed));
        return;
    }
    bool datagram = wc->qp_num == datagrams[0].self.qpn || wc->qp_num == datagrams[1].self.qpn;
    check_message(wc, datagram ? GRH : 0);
    EACH(lane, lanes) if (lane->qpn == wc->qp_num) CHECK_EQ(wc->imm_data, lane->received++);
    if (keeping) kept++;
    else post_slot(&datagrams[wc->wr_id >= SHARED_SLOTS], wc->wr_id);
}

/* As programs do, it arms the CQ once for each event: if one is lost, it sleeps for ever. */
static void *receive(void *events) {
    struct ibv_wc wc;
    struct ibv_cq *cq = hub.recv_cq;
    void *unused;
    for (;;) {
        if (events) OK(ibv_req_notify_cq(cq, 0));
        while (poll_within(cq, &wc, 0)) take(&wc);
        if (kept >= SLOTS) return NULL;
        if (!events) continue;
        OK(ibv_get_cq_event(hub.channel, &cq, &unused));
        ibv_ack_cq_events(cq, 1);
    }
}

struct lane *start_worker(struct orders orders) {
    struct lane *lane = &lanes[orders.lane];
    for (int i = 0; i < 2; i++) orders.datagram_qpns[i] = datagrams[i].self.qpn;
    lane->orders = orders;
    lane->side = hub;
    lane->received = lane->sent = lane->added = 0;
    lane->socket = spawn(NULL, "worker", &lane->pid);
    tell(lane->socket, &orders, sizeof orders);
    struct address peer;
    make_qp(&lane->side, IBV_QPT_RC);
    lane->qpn = lane->side.self.qpn;
    tell(lane->socket, &lane->side.self, sizeof peer);
    hear(lane->socket, &peer, sizeof peer);
    aim(&lane->side, &peer);
    move_to(&lane->side, IBV_QPS_RTS);
    meet(lane->socket);
    return lane;
}

void bury_worker(struct lane *lane, int status) {
    int ended;
    CHECK_EQ(waitpid(lane->pid, &ended, 0), lane->pid);
    CHECK_EQ(ended, status);
    close(lane->socket);
    /* Destroying a QP drops its unpolled completions. Once this request is flushed, there are none. */
    move_to(&lane->side, IBV_QPS_ERR);
    CHECK_EQ(send_message(lane, &lane->side, 0, 1), IBV_WC_WR_FLUSH_ERR);
    OK(ibv_destroy_qp(lane->side.qp));
}

static void *serve_steady_worker(void *lane) {
    for (; !ending; usleep(1000)) OK(exercise(lane));
    return NULL;
}

void start_hub(bool events) {
    open_with_memory(&hub);
    hub.init.send_cq = hub.recv_cq;
    datagrams[1] = hub;
    struct ibv_srq_init_attr init = {.attr = {.max_wr = SHARED_SLOTS, .max_sge = 1}};
    srq = hub.init.srq = MADE(ibv_create_srq(hub.pd, &init));
    datagrams[0] = hub;
    EACH(side, datagrams) make_datagram_qp(side, &side->self);
    EACH(lane, lanes) OK(sem_init(&lane->completed, 0, 0));
    for (int slot = 0; slot < SLOTS; slot++) post_slot(&datagrams[slot >= SHARED_SLOTS], slot);
    OK(pthread_create(&receiver, NULL, receive, events ? &hub : NULL));
    OK(pthread_create(&steady, NULL, serve_steady_worker, start_worker((struct orders){.seed = 1})));
}

void await_steady_messages(unsigned count) {
    unsigned before = lanes[0].received;
    EVENTUALLY(lanes[0].received - before >= count);
}

void finish_hub(void) {
    await_steady_messages(10);
    ending = true;
    OK(pthread_join(steady, NULL));
    tell(lanes[0].socket, "", 1);
    bury_worker(&lanes[0], 0);
    keeping = true;
    for (double end = now_ms() + DEADLINE_MS; kept < SLOTS; usleep(200)) {
        if (now_ms() > end) FAIL("%u receives are lost", SLOTS - kept);
        EACH(side, datagrams) {
            struct request made = request(side, IBV_WR_SEND_WITH_IMM, AT(pattern), 1);
            made.wr.wr_id = REQUEST;
            submit(side, &made);
        }
    }
    OK(pthread_join(receiver, NULL));
    CHECK_EQ(kept, SLOTS);
    printf("the steady worker sent %u messages\n", lanes[0].received);
}
