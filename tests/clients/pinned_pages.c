/* A key reaches the pages that were registered, whatever the program does with their addresses. */
#include "rig.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/shm.h>

enum { OLD = 1, NEW, WRITTEN };
#define PAGE ((size_t)getpagesize())
#define RW (PROT_READ | PROT_WRITE)

/* a sends the requests, and b has the regions. */
static struct side a, b;

static uint8_t *map_at(void *address, size_t size, int flags) {
    void *pages = mmap(address, size, RW, flags | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static uint8_t *map(size_t size) { return map_at(NULL, size, MAP_PRIVATE); }

static struct ibv_mr *pin(void *memory, size_t size) {
    fill(memory, size, OLD);
    return MADE(ibv_reg_mr(b.pd, memory, size, FULL_ACCESS | IBV_ACCESS_MW_BIND));
}

static void transfer(enum ibv_wr_opcode opcode, const void *address, uint32_t rkey, size_t length) {
    a.peer.buffer = (uintptr_t)address, a.peer.rkey = rkey;
    post(&a, opcode, 0, length);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
}

static bool holds(const struct ibv_mr *mr, size_t length, unsigned seed) {
    memset(a.buffer, 0, length);
    transfer(IBV_WR_RDMA_READ, mr->addr, mr->rkey, length);
    return is_filled(a.buffer, length, seed);
}

static void write_to(const struct ibv_mr *mr, size_t length) {
    fill(a.buffer, length, WRITTEN);
    transfer(IBV_WR_RDMA_WRITE, mr->addr, mr->rkey, length);
}

/* The key has the old bytes, and keeps what is written. `now`, if any, is the memory at those addresses today. */
static void check_stale(struct ibv_mr *mr, void *now) {
    size_t length = mr->length < BUFFER_SIZE ? mr->length : BUFFER_SIZE;
    if (now) fill(now, length, NEW);
    CHECK(holds(mr, length, OLD));
    write_to(mr, length);
    CHECK(holds(mr, length, WRITTEN));
    CHECK(!now || is_filled(now, length, NEW));
    OK(ibv_dereg_mr(mr));
}

/* The key reaches the program's memory at `now`. */
static void check_live(struct ibv_mr *mr, void *now, size_t length) {
    CHECK(is_filled(now, length, OLD));
    write_to(mr, length);
    CHECK(is_filled(now, length, WRITTEN));
}

CASE(unmapped_pages_stay) {
    pair(&a, &b, IBV_QPT_RC);
    static const int sharing[] = {MAP_PRIVATE, MAP_SHARED};
    EACH(flags, sharing) for (int way = 0; way < 3; way++) {
        note("flags %d, way %d", *flags, way);
        uint8_t *pages = map_at(NULL, PAGE, *flags);
        struct ibv_mr *mr = pin(pages, PAGE);
        if (way != 0) OK(munmap(pages, PAGE));
        check_stale(mr, way == 1 ? NULL : map_at(pages, PAGE, MAP_PRIVATE));
    }
}

CASE(a_region_spans_the_pages_that_went_and_those_that_stayed) {
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *pages = map(2 * PAGE), *start = pages + PAGE - 100;
    struct ibv_mr *mr = pin(start, 300), *overlapping = MADE(ibv_reg_mr(b.pd, start, 200, FULL_ACCESS));
    map_at(pages + PAGE, PAGE, MAP_PRIVATE);
    CHECK(holds(mr, 300, OLD));
    write_to(mr, 300);
    CHECK(is_filled(start, 100, WRITTEN) && is_zero(pages + PAGE, PAGE));
    OK(ibv_dereg_mr(mr));
    CHECK(holds(overlapping, 200, WRITTEN));
}

CASE(discarded_pages_stay_and_the_program_gets_zeroes) {
    pair(&a, &b, IBV_QPT_RC);
    static const int kinds[][2] = {{MAP_PRIVATE, MADV_DONTNEED}, {MAP_SHARED, MADV_REMOVE}};
    EACH(kind, kinds) {
        uint8_t *pages = map_at(NULL, PAGE, (*kind)[0]);
        struct ibv_mr *mr = pin(pages, PAGE);
        OK(madvise(pages, PAGE, (*kind)[1]));
        CHECK(is_zero(pages, PAGE));
        check_stale(mr, pages);
    }
}

CASE(calls_that_take_no_page_change_nothing) {
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *shared = map_at(NULL, PAGE, MAP_SHARED), *pages = map(PAGE);
    struct ibv_mr *shared_mr = pin(shared, PAGE), *mr = pin(pages, PAGE);
    OK(madvise(shared, PAGE, MADV_DONTNEED));
    check_live(shared_mr, shared, PAGE);
    CHECK(munmap(pages + 1, PAGE) == -1 && errno == EINVAL);
    CHECK(mmap(pages, PAGE, RW, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
    CHECK(madvise(pages, PAGE, MADV_REMOVE) == -1);
    check_live(mr, pages, PAGE);
}

CASE(a_key_follows_pages_that_mremap_moves) {
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *pages = map(2 * PAGE), *target = map(PAGE);
    struct ibv_mr *moved = pin(pages, PAGE), *cut_off = pin(pages + PAGE, PAGE), *replaced = pin(target, PAGE);
    CHECK(mremap(pages, 2 * PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
    check_stale(cut_off, NULL);
    check_stale(replaced, NULL);
    check_live(moved, target, PAGE);
}

CASE(detached_shared_memory_is_still_shared) {
    pair(&a, &b, IBV_QPT_RC);
    int id = shmget(IPC_PRIVATE, PAGE, 0600);
    uint8_t *first = shmat(id, NULL, 0), *second = shmat(id, NULL, 0);
    OK(shmctl(id, IPC_RMID, NULL));
    struct ibv_mr *mr = pin(first, PAGE);
    OK(shmdt(first));
    check_live(mr, second, PAGE);
}

CASE(pages_above_a_lowered_break_stay) {
    pair(&a, &b, IBV_QPT_RC);
    /* Room for what verbs allocate, so that the allocator leaves the break alone. */
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    free(MADE(malloc(100 << 10)));
    uint8_t *start = sbrk(3 * PAGE), *page = start + PAGE - (uintptr_t)start % PAGE;
    struct ibv_mr *mr = pin(page, PAGE);
    CHECK(sbrk(-3 * PAGE) == start + 3 * PAGE);
    CHECK(sbrk(3 * PAGE) == start);
    check_stale(mr, page);
}

CASE(a_large_block_stays_after_free_and_realloc) {
    enum { SIZE = 40 << 20 };
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *block = MADE(malloc(SIZE));
    struct ibv_mr *mr = pin(block, BUFFER_SIZE);
    free(block);
    block = MADE(malloc(SIZE));
    check_stale(mr, block);

    mr = pin(block, BUFFER_SIZE);
    struct ibv_mr *end = pin(block + SIZE - 1000, 1000);
    block = MADE(realloc(block, SIZE / 2));
    check_stale(end, NULL);
    block = MADE(realloc(block, 4 * SIZE));
    CHECK(holds(mr, BUFFER_SIZE, OLD) && is_filled(block, BUFFER_SIZE, OLD));
}

/* Frees enough blocks for glibc to shorten their heap. The allocator writes into the first bytes of each, and may
 * keep the page that the last one ends in. */
static void *outlive_the_heap(void *unused) {
    enum { COUNT = 40, SIZE = 60 << 10 };
    uint8_t *blocks[COUNT];
    for (int i = 0; i < COUNT; i++) blocks[i] = MADE(malloc(SIZE));
    struct ibv_mr *mr = pin(blocks[COUNT - 1] + 64, SIZE - 2 * PAGE);
    for (int i = 0; i < COUNT; i++) free(blocks[i]);
    malloc_trim(0);
    for (int i = 0; i < COUNT; i++) blocks[i] = MADE(malloc(SIZE));
    check_stale(mr, blocks[COUNT - 1] + 64);
    return unused;
}

CASE(a_block_stays_after_glibc_shortens_the_heap) {
    pair(&a, &b, IBV_QPT_RC);
    outlive_the_heap(NULL);
    pthread_t thread;
    OK(pthread_create(&thread, NULL, outlive_the_heap, NULL) || pthread_join(thread, NULL));
}

CASE(every_operation_reaches_the_old_pages) {
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *pages = map(PAGE);
    struct ibv_mr *mr = pin(pages, PAGE);
    struct ibv_mw *mw = MADE(ibv_alloc_mw(b.pd, IBV_MW_TYPE_1));
    struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED, .bind_info = {mr, (uintptr_t)pages + 8, 8, REMOTE_ACCESS}};
    OK(ibv_bind_mw(b.qp, mw, &bind));
    COMPLETES(b.send_cq, IBV_WC_SUCCESS);
    uint64_t word = ((uint64_t *)pages)[1];
    OK(munmap(pages, PAGE));

    static const uint32_t lengths[] = {8, 1000};
    EACH(length, lengths) {
        struct request send = request(&b, IBV_WR_SEND, 0, 0);
        send.sge = (struct ibv_sge){(uintptr_t)pages, *length, mr->lkey};
        post_recv(&a, 0, *length);
        OK(submit(&b, &send));
        COMPLETES(b.send_cq, IBV_WC_SUCCESS), COMPLETES(a.recv_cq, IBV_WC_SUCCESS);
        CHECK(is_filled(a.buffer, *length, OLD));
    }
    for (int added = 0; added < 2; added++) {
        transfer(IBV_WR_ATOMIC_FETCH_AND_ADD, pages + 8, mw->rkey, 8);
        CHECK_EQ(*(uint64_t *)a.buffer, word + added);
    }
    EACH(length, lengths) {
        OK(submit_recv(&b, (struct ibv_sge){(uintptr_t)pages, *length, mr->lkey}));
        fill(a.buffer, *length, *length);
        post(&a, IBV_WR_SEND, 0, *length);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS), COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
        CHECK(holds(mr, *length, *length));
    }
}

CASE(reregistration_pins_anew_only_with_a_new_range) {
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *pages = map(PAGE);
    struct ibv_mr *mr = pin(pages, PAGE);
    OK(munmap(pages, PAGE));
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS));
    CHECK(holds(mr, PAGE, OLD));
    fill(pages = map(PAGE), PAGE, OLD);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, pages, PAGE, 0));
    check_live(mr, pages, PAGE);
    fill(pages, PAGE, OLD);
    check_stale(mr, map_at(pages, PAGE, MAP_PRIVATE));
}

CASE(an_on_demand_region_follows_its_addresses) {
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *pages = map(PAGE);
    struct ibv_mr *mr = MADE(ibv_reg_mr(b.pd, pages, PAGE, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
    fill(map_at(pages, PAGE, MAP_PRIVATE), PAGE, OLD);
    check_live(mr, pages, PAGE);
}

CASE(a_forked_child_unmaps_only_its_own_pages) {
    pair(&a, &b, IBV_QPT_RC);
    uint8_t *pages = map(PAGE);
    struct ibv_mr *mr = pin(pages, PAGE);
    pid_t child = fork();
    if (!child) _exit(munmap(pages, PAGE));
    reap(child);
    check_live(mr, pages, PAGE);
}

static size_t mapped_pages(void) {
    size_t pages;
    FILE *file = MADE(fopen("/proc/self/statm", "r"));
    CHECK(fscanf(file, "%zu", &pages) == 1 && !fclose(file));
    return pages;
}

CASE(deregistration_lets_the_old_pages_go) {
    enum { SIZE = 1 << 30 };
    open_side(&b, NULL);
    size_t before = mapped_pages();
    uint8_t *pages = map_at(NULL, SIZE, MAP_PRIVATE | MAP_NORESERVE);
    struct ibv_mr *mr = MADE(ibv_reg_mr(b.pd, pages, SIZE, FULL_ACCESS));
    OK(munmap(pages, SIZE));
    CHECK(mapped_pages() >= before + SIZE / PAGE);
    OK(ibv_dereg_mr(mr));
    CHECK(mapped_pages() < before + SIZE / PAGE / 2);
}

static _Atomic(struct ibv_mr *) target;
static atomic_uint writes;

static void *write_until_told(void *unused) {
    for (struct ibv_mr *mr; (mr = target); writes++) write_to(mr, BUFFER_SIZE);
    return unused;
}

CASE(writes_in_flight_never_fail_or_reach_a_new_mapping) {
    pair(&a, &b, IBV_QPT_RC);
    pthread_t thread;
    target = pin(map(BUFFER_SIZE), BUFFER_SIZE);
    OK(pthread_create(&thread, NULL, write_until_told, NULL));
    for (int round = 0; round < 50; round++) {
        uint8_t *pages = map(BUFFER_SIZE);
        target = pin(pages, BUFFER_SIZE);
        unsigned seen = writes;
        EVENTUALLY(writes > seen + 1);
        map_at(pages, BUFFER_SIZE, MAP_PRIVATE);
        seen = writes;
        EVENTUALLY(writes > seen + 1);
        CHECK(is_zero(pages, BUFFER_SIZE));
    }
    target = NULL;
    OK(pthread_join(thread, NULL));
}

/* Registration caches patch the functions that they find, and must find those that libc itself calls. */
ROLE(a_lookup_finds_the_memory_calls_of_libc) {
    static const char *const names[] = {"mmap", "munmap", "mremap", "madvise", "shmat", "shmdt", "brk", "sbrk"};
    void *libc = MADE(dlopen("libc.so.6", RTLD_NOW));
    EACH(name, names) CHECK(dlsym(RTLD_NEXT, *name) == dlsym(libc, *name) && dlsym(RTLD_DEFAULT, *name) == dlsym(libc, *name));
    CHECK(!dlsym(RTLD_NEXT, "no_such_function") && dlerror());
}

/* For allocators that give pages back at once, with their own locks held. */
ROLE(purged_blocks_stay) {
    pair(&a, &b, IBV_QPT_RC);
    for (size_t size = 256 << 10; size <= 16 << 20; size *= 4) {
        void *block = MADE(aligned_alloc(PAGE, size));
        struct ibv_mr *mr = pin(block, size);
        free(block);
        check_stale(mr, MADE(aligned_alloc(PAGE, size)));
    }
}
