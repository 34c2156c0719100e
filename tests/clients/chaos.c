/* Kills, stops and corrupts a hub's workers. `chaos --only CASE ROUNDS SEED polling|events`. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "chaos_hub.h"

static atomic_int rounds_left;
static void (*play_round)(struct orders);

static void *play_lane(void *lane) {
    for (int round; (round = rounds_left--) > 0;)
        play_round((struct orders){.lane = (uintptr_t)lane, .seed = strtoul(arguments[1], NULL, 0) * 100003 + round});
    return NULL;
}

static void play(void (*round)(struct orders)) {
    pthread_t threads[LANES];
    play_round = round;
    rounds_left = atoi(arguments[0]);
    note("seed %s", arguments[1]);
    start_hub(!strcmp(arguments[2], "events"));
    for (uintptr_t lane = 1; lane < LANES; lane++) OK(pthread_create(&threads[lane], NULL, play_lane, (void *)lane));
    for (int lane = 1; lane < LANES; lane++) OK(pthread_join(threads[lane], NULL));
    finish_hub();
}

static void kill_one(struct orders orders) {
    orders.signal = SIGKILL;
    struct lane *lane = start_worker(orders);
    enum ibv_wc_status status;
    while (!(status = exercise(lane))) {}
    CHECK_EQ(status, IBV_WC_RETRY_EXC_ERR);
    bury_worker(lane, SIGKILL);
}

ROLE(kills) { play(kill_one); }

/* A process that is stopped inside an atomic operation keeps that word's lock, so these workers do none. */
static void stop_one(struct orders orders) {
    orders.signal = SIGSTOP;
    orders.without_atomics = true;
    struct lane *lane = start_worker(orders);
    for (int stop = 0, status; stop < 3; stop++) {
        if (stop) {
            OK(kill(lane->pid, SIGCONT));
            usleep(rand_r(&orders.seed) % 4000);
            OK(kill(lane->pid, SIGSTOP));
        }
        CHECK_EQ(waitpid(lane->pid, &status, WUNTRACED), lane->pid);
        CHECK(WIFSTOPPED(status));
        await_steady_messages(100);
    }
    OK(kill(lane->pid, SIGKILL));
    bury_worker(lane, SIGKILL);
}

ROLE(stops) { play(stop_one); }

/* Uses a connection whose queues may hold anything, so no result is wrong. */
static void use_blindly(struct side *side, unsigned *seed) {
    static const enum ibv_wr_opcode opcodes[] = {
        IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD,
    };
    enum ibv_wr_opcode opcode = opcodes[rand_r(seed) % COUNT(opcodes)];
    bool small = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || rand_r(seed) % 2;
    struct request made = request(side, opcode, 0, small ? 8 : 5000);
    struct ibv_wc wcs[4];
    submit_recv(side, span(side, 0, 5000));
    submit(side, &made);
    ibv_poll_cq(side->send_cq, COUNT(wcs), wcs);
    ibv_poll_cq(side->recv_cq, COUNT(wcs), wcs);
}

/* Until its first request a process maps no queues but its own. */
static volatile uint32_t *own_queues(void) {
    FILE *maps = MADE(fopen("/proc/self/maps", "r"));
    char line[512];
    while (!strstr(MADE(fgets(line, sizeof line, maps)), "fakeverbs-queues")) {}
    fclose(maps);
    return (uint32_t *)strtoul(line, NULL, 16);
}

ROLE(scribbler) {
    enum { USED_WORDS = (48 << 10) / 4 };
    struct side side;
    unsigned seed;
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    hear(parent, &seed, sizeof seed);
    open_side(&side, NULL);
    connect_over(parent, &side, IBV_QPT_RC);
    volatile uint32_t *words = own_queues();
    schedule_signal(SIGKILL, 30000, &seed);
    for (int burst = 1 << rand_r(&seed) % 12;; usleep(50)) {
        for (int i = 0; i < burst; i++) {
            uint32_t values[] = {0, 1, rand_r(&seed) % 20, -1, 1u << rand_r(&seed) % 32, rand_r(&seed) * 3u};
            words[rand_r(&seed) % USED_WORDS] = values[rand_r(&seed) % COUNT(values)];
        }
        use_blindly(&side, &seed);
    }
}

static void corrupt_one(struct orders orders) {
    struct side side;
    pid_t pid;
    int socket = spawn(NULL, "scribbler", &pid), status;
    tell(socket, &orders.seed, sizeof orders.seed);
    open_side(&side, NULL);
    connect_over(socket, &side, IBV_QPT_RC);
    for (; !waitpid(pid, &status, WNOHANG); usleep(50)) use_blindly(&side, &orders.seed);
    CHECK(WIFSIGNALED(status));
    close(socket);
    close_side(&side);
}

ROLE(scribbles) { play(corrupt_one); }

/* Keeps up checked traffic from when it makes the file `started` until somebody makes `finished`. */
ROLE(bystander) {
    start_hub(true);
    fclose(MADE(fopen("started", "w")));
    while (access("finished", F_OK)) await_steady_messages(10);
    finish_hub();
}
