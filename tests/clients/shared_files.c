/* Regions in shared files, which the sender maps, and lists of writes, which share a system call. */
#include "rig.h"

#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

/* Enough requests for the sender to map the region. */
enum { WARM = 200, SIZE = 1 << 16, OFFSET = 3 << 16 };

/* a sends the requests, and b has the region. */
static struct side a, b;
static int file;
static uint8_t *pages;
static struct ibv_mr *mr;

static int mappings_of_the_file(void) {
    FILE *maps = MADE(fopen("/proc/self/maps", "r"));
    char line[512];
    int count = 0;
    while (fgets(line, sizeof line, maps)) count += strstr(line, "region-file") != NULL;
    fclose(maps);
    return count;
}

static void transfer(enum ibv_wr_opcode opcode, size_t offset, uint32_t length, enum ibv_wc_status status) {
    post(&a, opcode, offset, length);
    COMPLETES(a.send_cq, status);
}

static void write_checked(size_t offset, uint32_t length, unsigned seed) {
    fill(a.buffer + offset, length, seed);
    transfer(IBV_WR_RDMA_WRITE, offset, length, IBV_WC_SUCCESS);
    CHECK(is_filled((uint8_t *)a.peer.buffer + offset, length, seed));
}

/* The region starts inside a page, in a mapping that starts inside the file. */
static void register_file(int descriptor) {
    CHECK((file = descriptor) >= 0);
    OK(ftruncate(file, OFFSET + 2 * SIZE));
    CHECK((pages = mmap(NULL, 2 * SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, OFFSET)) != MAP_FAILED);
    mr = MADE(ibv_reg_mr(b.pd, pages + 40, SIZE, FULL_ACCESS));
    a.peer.buffer = (uintptr_t)mr->addr, a.peer.rkey = mr->rkey;
}

static void warm_up(void) {
    for (int i = 0; i < WARM; i++) write_checked(i, 1 + i, i);
}

static void start(int descriptor) {
    pair(&a, &b, IBV_QPT_RC);
    register_file(descriptor);
    warm_up();
#ifdef __x86_64__
    CHECK_EQ(mappings_of_the_file(), 2);
#endif
}

static int memfd(void) { return memfd_create("region-file", 0); }

static void every_operation_works(void) {
    write_checked(0, SIZE, 7);
    memset(a.buffer, 0, SIZE);
    transfer(IBV_WR_RDMA_READ, 0, SIZE, IBV_WC_SUCCESS);
    CHECK(is_filled(a.buffer, SIZE, 7) && is_zero(pages, 40) && is_zero(pages + 40 + SIZE, 40));
    uint64_t *word = mr->addr;
    *word = 40;
    struct request add = request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
    add.wr.wr.atomic.compare_add = 2;
    OK(submit(&a, &add));
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(*word == 42 && *(uint64_t *)a.buffer == 40);
    a.peer.buffer += SIZE - 4;
    transfer(IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_memfd_is_mapped) {
    start(memfd());
    every_operation_works();
}

CASE(a_named_file_is_mapped) {
    char name[] = "/dev/shm/region-file-XXXXXX";
    start(mkstemp(name));
    OK(unlink(name));
    every_operation_works();
}

CASE(a_new_region_at_the_same_address_gets_its_own_pages) {
    start(memfd());
    uint8_t *old = pages;
    OK(ibv_dereg_mr(mr));
    CHECK(mmap(old, 2 * SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == old);
    a.peer.rkey = MADE(ibv_reg_mr(b.pd, old + 40, SIZE, FULL_ACCESS))->rkey;
    write_checked(0, 100, 9);
}

CASE(a_deregistered_region_is_not_written) {
    start(memfd());
    OK(ibv_dereg_mr(mr));
    memset(pages, 0, SIZE);
    transfer(IBV_WR_RDMA_WRITE, 0, 8, IBV_WC_REM_ACCESS_ERR);
    CHECK(is_zero(pages, SIZE));
}

static void truncation_fails_the_write(void) {
    struct ibv_wc wc;
    OK(ftruncate(file, 0));
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    CHECK(poll_within(a.send_cq, &wc, DEADLINE_MS) && wc.status != IBV_WC_SUCCESS);
}

CASE(truncation_does_not_crash_the_sender) {
    start(memfd());
    truncation_fails_the_write();
}

CASE(truncation_does_not_crash_a_sender_that_blocks_signals) {
    start(memfd());
    sigset_t all;
    sigfillset(&all);
    OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
    truncation_fails_the_write();
}

CASE(truncation_does_not_reach_a_later_handler) {
    start(memfd());
    CHECK(signal(SIGBUS, _exit) != SIG_ERR);
    truncation_fails_the_write();
}

static sigjmp_buf escape;
static void leave(int number) { siglongjmp(escape, number); }

CASE(the_programs_own_fault_reaches_its_earlier_handler) {
    CHECK(signal(SIGBUS, leave) != SIG_ERR);
    start(memfd());
    OK(ftruncate(file, 0));
    if (!sigsetjmp(escape, 1)) FAIL("read %d", *(volatile uint8_t *)pages);
    truncation_fails_the_write();
}

CASE(the_programs_locks_on_the_file_stay) {
    pair(&a, &b, IBV_QPT_RC);
    struct flock lock = {.l_type = F_WRLCK};
    int descriptor = memfd();
    OK(fcntl(descriptor, F_SETLK, &lock));
    register_file(descriptor);
    warm_up();
    OK(fcntl(descriptor, F_OFD_GETLK, &lock));
    CHECK_EQ(lock.l_type, F_WRLCK);
}

/* The writes overlap, so that their order shows. The one at `bad`, if any, has a wrong key. */
static void post_list(int count, int bad) {
    struct request list[16];
    for (int i = 0; i < count; i++) {
        fill(a.buffer + 100 * i, 30, i + 1);
        list[i] = request(&a, IBV_WR_RDMA_WRITE, 100 * i, 30);
        list[i].wr.sg_list = &list[i].sge;
        list[i].wr.wr.rdma.remote_addr = a.peer.buffer + 20 * i;
        list[i].wr.wr.rdma.rkey ^= i == bad;
        list[i].wr.send_flags |= i % 2 ? IBV_SEND_INLINE : 0;
        list[i].wr.next = i + 1 < count ? &list[i + 1].wr : NULL;
    }
    OK(submit(&a, list));
}

CASE(a_list_of_writes_lands_in_order) {
    pair(&a, &b, IBV_QPT_RC);
    post_list(16, -1);
    for (int i = 0; i < 16; i++) {
        CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).wr_id, i + 1);
        CHECK(!memcmp(b.buffer + 20 * i, a.buffer + 100 * i, 20));
    }
}

CASE(a_list_of_writes_stops_at_its_bad_one) {
    pair(&a, &b, IBV_QPT_RC);
    post_list(8, 5);
    for (int i = 0; i < 8; i++) COMPLETES(a.send_cq, i < 5 ? IBV_WC_SUCCESS : i == 5 ? IBV_WC_REM_ACCESS_ERR : IBV_WC_WR_FLUSH_ERR);
    CHECK(is_filled(b.buffer + 80, 30, 5) && is_zero(b.buffer + 110, 100));
}
