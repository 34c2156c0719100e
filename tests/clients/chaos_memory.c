/* Memory that a process has taken back, by deregistering it or by exec, while a peer writes to it. */
#define _GNU_SOURCE
#include <poll.h>
#include <sys/mman.h>

#include "rig.h"

enum { SIZE = 8 << 20 };
/* Far from the program, its heap and its libraries, so free in every process. */
#define PLACE ((uint8_t *)0x500000000000)

static void map_place(void) {
    CHECK(mmap(PLACE, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == PLACE);
}

static void connect_place(int socket, struct side *side) {
    open_side(side, NULL);
    side->buffer = PLACE;
    side->mr = MADE(ibv_reg_mr(side->pd, PLACE, SIZE, FULL_ACCESS));
    side->self.buffer = (uintptr_t)PLACE;
    side->self.rkey = side->mr->rkey;
    side->attr.timeout = 8;
    connect_over(socket, side, IBV_QPT_RC);
}

static void await_first_byte(void) {
    for (double end = now_ms() + DEADLINE_MS; is_zero(PLACE, 1);) CHECK(now_ms() < end);
}

/* Writes to the role until that fails, and then lets it check its memory. */
static void write_until(const char *role, uint32_t length, enum ibv_wc_status expected) {
    struct side side;
    struct ibv_wc wc;
    pid_t pid;
    note("%s, %u bytes", role, length);
    int socket = spawn(NULL, role, &pid);
    connect_place(socket, &side);
    double end = now_ms() + DEADLINE_MS;
    do {
        post(&side, IBV_WR_RDMA_WRITE, 0, length);
        CHECK(poll_within(side.send_cq, &wc, DEADLINE_MS) && now_ms() < end);
    } while (wc.status == IBV_WC_SUCCESS);
    CHECK_EQ(wc.status, expected);
    meet(socket);
    reap(pid);
    close(socket);
}

static void write_each_length(const char *role, enum ibv_wc_status expected) {
    static const uint32_t lengths[] = {8, 5000, SIZE, SIZE, SIZE};
    map_place();
    memset(PLACE, 0xa5, SIZE);
    EACH(length, lengths) write_until(role, *length, expected);
}

static void stays_zero(void) {
    meet(parent);
    CHECK(is_zero(PLACE, SIZE));
}

ROLE(deregisters) {
    struct side side;
    map_place();
    connect_place(parent, &side);
    await_first_byte();
    OK(ibv_dereg_mr(side.mr));
    OK(madvise(PLACE, SIZE, MADV_DONTNEED));
    stays_zero();
}

CASE(dereg_mr_waits_for_copies_in_flight) { write_each_length("deregisters", IBV_WC_REM_ACCESS_ERR); }

ROLE(next_program) {
    map_place();
    stays_zero();
}

static void exec_under_writes(bool leave_child) {
    struct side side;
    map_place();
    connect_place(parent, &side);
    if (leave_child && !fork()) {
        /* It keeps the device open until the writer hangs up, so the fabric sees no sign of the exec. */
        struct pollfd hangup = {.fd = parent};
        _exit(poll(&hangup, 1, 2 * DEADLINE_MS) != 1);
    }
    await_first_byte();
    execl("/proc/self/exe", "chaos_memory", "--only", "next_program", NULL);
    FAIL("exec: %m");
}

ROLE(execs) { exec_under_writes(false); }
ROLE(forks_and_execs) { exec_under_writes(true); }

CASE(exec_ends_all_writes) { write_each_length("execs", IBV_WC_RETRY_EXC_ERR); }
CASE(exec_ends_all_writes_while_a_child_keeps_the_device_open) {
    write_each_length("forks_and_execs", IBV_WC_RETRY_EXC_ERR);
}
