/* Strikes a connection between node1 and node2 with a random fault while both ends check every byte. One end then
 * takes its memory back under the other's writes. `chaos_faults --only faults ROUNDS SEED`, on ib-pair.
 */
#include "rig.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { LARGE = 256 << 10, SLOTS = 8, SLOT_SIZE = 8 << 10, WARM_UP = 4, POISON = 0x5a };

static const struct fault {
    const char *words, *undo;
    bool kills_peer;
} FAULTS[] = {
    {"link-down node1", "link-up node1"},
    {"link-down node2 --for 500us", "link-up node2"},
    {"partition node1 node2", "heal"},
    {"partition node1 node2 --for 2ms", "heal"},
    {"remove node1", "add node1/fake0"},
    {"remove node2", "add node2/fake0"},
    {"crash node2", "boot node2", true},
    {"lid node2 100", "lid node2 2"},
    {"pkey node1 0 0x8001", "pkey node1 0 0xffff"},
    {"fail-request node1 REM_OP_ERR --nth 2", "clear"},
    {"fail-request node2 LOC_PROT_ERR --rate 30%", "clear"},
    {"fail-verb all post_send ENOMEM --nth 3", "clear"},
    {"delay all 1ms", "clear"},
};

enum way { DEREGISTER, DESTROY_QP, CLOSE_DEVICE, WAYS };

struct round {
    unsigned seed, fault, pause_us;
    bool parent_quits;
    enum way way;
};

static struct {
    uint8_t written[LARGE], read[LARGE], slots[SLOTS][SLOT_SIZE];
    uint64_t counter, fetched;
} memory;
static uint8_t pattern[2 * LARGE];
#define AT(member) ((uint8_t *)&memory.member - (uint8_t *)&memory)

static struct side side;
static struct ibv_mr *pattern_mr;
static uint32_t sent, received;
static uint64_t added, checked;

static void post_slot(uint64_t slot) {
    struct side own = side;
    own.posted = slot - 1;
    submit_recv(&own, span(&side, AT(slots[slot]), SLOT_SIZE));
}

static void take_messages(void) {
    struct ibv_wc wc;
    while (poll_within(side.recv_cq, &wc, 0) && wc.status == IBV_WC_SUCCESS) {
        CHECK_EQ(wc.imm_data, received++);
        CHECK(!memcmp(memory.slots[wc.wr_id], pattern + wc.imm_data % LARGE, wc.byte_len));
        post_slot(wc.wr_id);
    }
}

/* False once the connection has failed. A removed device completes nothing. */
static bool carry_out(struct request *made) {
    struct ibv_async_event event;
    struct ibv_wc wc;
    if (submit(&side, made)) return false;
    for (double end = now_ms() + DEADLINE_MS; !poll_within(side.send_cq, &wc, 0); take_messages()) {
        if (event_within(side.context, &event, 0) && event.event_type == IBV_EVENT_DEVICE_FATAL) return false;
        if (now_ms() > end) FAIL("a request never completed");
    }
    take_messages();
    return wc.status == IBV_WC_SUCCESS;
}

static struct request from_pattern(enum ibv_wr_opcode opcode, size_t start, uint32_t length) {
    struct request made = request(&side, opcode, AT(written), length);
    made.sge = (struct ibv_sge){(uintptr_t)pattern + start, length, pattern_mr->lkey};
    return made;
}

static bool exercise(unsigned *seed) {
    unsigned kind = rand_r(seed) % 4, most = rand_r(seed) % 4 ? LARGE : 64;
    uint32_t length = 1 + rand_r(seed) % most, start = rand_r(seed) % LARGE;
    if (kind == 0) {
        struct request send = from_pattern(IBV_WR_SEND_WITH_IMM, sent % LARGE, length % SLOT_SIZE);
        send.wr.imm_data = sent++;
        return carry_out(&send);
    }
    if (kind == 1) {
        struct request add = request(&side, IBV_WR_ATOMIC_FETCH_AND_ADD, AT(fetched), 8);
        add.wr.wr.atomic.remote_addr = side.peer.buffer + AT(counter);
        add.wr.wr.atomic.compare_add = 1;
        if (!carry_out(&add)) return false;
        CHECK_EQ(memory.fetched, added++);
        return true;
    }
    struct request write = from_pattern(IBV_WR_RDMA_WRITE, start, length);
    struct request read = request(&side, IBV_WR_RDMA_READ, AT(read), length);
    read.wr.wr.rdma.remote_addr = write.wr.wr.rdma.remote_addr;
    if (!carry_out(&write) || !carry_out(&read)) return false;
    CHECK(!memcmp(memory.read, pattern + start, length));
    checked += length;
    return true;
}

static void set_up(int socket, unsigned *seed) {
    sent = received = added = 0;
    memset(&memory, 0, sizeof memory);
    open_side(&side, NULL);
    OK(ibv_dereg_mr(side.mr));
    side.mr = MADE(ibv_reg_mr(side.pd, &memory, sizeof memory, FULL_ACCESS));
    pattern_mr = MADE(ibv_reg_mr(side.pd, pattern, sizeof pattern, 0));
    side.buffer = (uint8_t *)&memory;
    side.self.buffer = (uintptr_t)&memory;
    side.self.rkey = side.mr->rkey;
    /* A lost peer is reported after 8 ms, and one that posts no more receives after 4 ms. */
    side.attr.timeout = 8;
    side.attr.rnr_retry = 6;
    side.attr.min_rnr_timer = 12;
    connect_over(socket, &side, IBV_QPT_RC);
    for (int slot = 0; slot < SLOTS; slot++) post_slot(slot);
    meet(socket);
    for (int i = 0; i < WARM_UP; i++) CHECK(exercise(seed));
    meet(socket);
}

/* From its return on, nothing may write the memory. */
static void take_memory_back(enum way way) {
    if (way == DEREGISTER) OK(ibv_dereg_mr(side.mr));
    if (way == DESTROY_QP) OK(ibv_destroy_qp(side.qp));
    if (way == CLOSE_DEVICE) {
        close(side.channel->fd);
        OK(ibv_close_device(side.context));
    }
    memset(&memory, POISON, sizeof memory);
}

static void finish(enum way way) {
    for (size_t at = 0; at < sizeof memory; at++)
        if (((volatile uint8_t *)&memory)[at] != POISON) FAIL("byte %zu was written late", at);
    if (way != CLOSE_DEVICE) take_memory_back(CLOSE_DEVICE);
}

static void start(void) {
    unsigned seed = 1;
    for (size_t at = 0; at < sizeof pattern; at++) pattern[at] = rand_r(&seed);
    OK(setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1));
}

/* The parent sends one byte when the fault has struck. */
ROLE(peer) {
    start();
    for (struct round round; read(parent, &round, sizeof round) == sizeof round;) {
        note("peer, %s, way %d, seed %u", FAULTS[round.fault].words, round.way, round.seed);
        round.seed++;
        set_up(parent, &round.seed);
        while (exercise(&round.seed) && (round.parent_quits || !readable_within(parent, 0))) {}
        take_memory_back(round.way);
        hear(parent, &(char){0}, 1);
        meet(parent);
        finish(round.way);
        meet(parent);
    }
}

static void apply(const char *words) {
    char command[128];
    snprintf(command, sizeof command, "exec timeout %d fakeverbs fault %s", DEADLINE_MS / 1000, words);
    OK(system(command));
}

static atomic_bool struck;
static int peer_socket = -1;

static void *strike(void *argument) {
    const struct round *round = argument;
    usleep(round->pause_us);
    apply(FAULTS[round->fault].words);
    struck = true;
    send(peer_socket, "", 1, MSG_NOSIGNAL);
    return NULL;
}

static void play(struct round round) {
    static pid_t pid;
    const struct fault *fault = &FAULTS[round.fault];
    unsigned seed = round.seed;
    pthread_t striker;
    note("%s, way %d, seed %u", fault->words, round.way, seed);
    if (peer_socket < 0) peer_socket = spawn("node2", "peer", &pid);
    tell(peer_socket, &round, sizeof round);
    set_up(peer_socket, &seed);
    struck = false;
    OK(pthread_create(&striker, NULL, strike, &round));
    while (exercise(&seed) && !(round.parent_quits && struck)) {}
    take_memory_back(round.way);
    OK(pthread_join(striker, NULL));
    if (fault->kills_peer) {
        CHECK_EQ(waitpid(pid, NULL, 0), pid);
        close(peer_socket);
        peer_socket = -1;
    }
    if (peer_socket >= 0) meet(peer_socket);
    finish(round.way);
    if (peer_socket >= 0) meet(peer_socket);
    apply(fault->undo);
}

ROLE(faults) {
    unsigned rounds = atoi(arguments[0]), seed = atoi(arguments[1]);
    start();
    for (unsigned index = 0; index < rounds; index++) {
        struct round round = {.seed = rand_r(&seed), .fault = index % COUNT(FAULTS), .pause_us = rand_r(&seed) % 2000};
        round.parent_quits = rand_r(&seed) % 2;
        round.way = rand_r(&seed) % WAYS;
        play(round);
    }
    printf("%u faults; node1 read back %lu bytes\n", rounds, checked);
}
