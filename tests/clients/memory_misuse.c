/* Transfers that touch memory which is not the program's. Given "mended", each role is a correct program. */
#include "rig.h"

#include <malloc.h>
#include <sys/mman.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

enum { SIZE = 1000, MAPPED = 1 << 16, LARGE = 40 << 20 };

static struct side a, b;

static bool is_mended(void) { return *arguments && !strcmp(*arguments, "mended"); }

static struct ibv_mr *pin(struct side *side, void *memory, size_t size) {
    if (!a.qp) pair(&a, &b, IBV_QPT_RC);
    return MADE(ibv_reg_mr(side->pd, memory, size, FULL_ACCESS));
}

/* One request from a's region `own` to b's `other`. NULL is the rig's buffer. */
static void transfer(enum ibv_wr_opcode opcode, struct ibv_mr *own, struct ibv_mr *other, uint32_t length) {
    own = own ? own : a.mr, other = other ? other : b.mr;
    a.peer.buffer = (uintptr_t)other->addr, a.peer.rkey = other->rkey;
    if (opcode == IBV_WR_SEND) OK(submit_recv(&b, (struct ibv_sge){(uintptr_t)other->addr, other->length, other->lkey}));
    struct request made = request(&a, opcode, 0, length);
    made.sge = (struct ibv_sge){(uintptr_t)own->addr, length, own->lkey};
    OK(submit(&a, &made));
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    if (opcode == IBV_WR_SEND) COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
}

/* The region leaves out the first bytes of its block, where the allocator keeps its lists. */
static struct ibv_mr *freed_block(struct side *side, size_t size) {
    uint8_t *block = MADE(calloc(1, size));
    struct ibv_mr *mr = pin(side, block + 32, size - 64);
    if (!is_mended()) free(block);
    return mr;
}

static void *map(void *address) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    return mmap(address, MAPPED, PROT_READ | PROT_WRITE, flags, -1, 0);
}

ROLE(freed_source) { transfer(IBV_WR_RDMA_WRITE, freed_block(&a, SIZE), NULL, 100); }
/* Too large for the allocator's caches, so that the next allocation of any size would be cut from it. */
ROLE(freed_page_source) { transfer(IBV_WR_RDMA_WRITE, freed_block(&a, 4096), NULL, 4000); }
ROLE(freed_small_source) { transfer(IBV_WR_SEND, freed_block(&a, SIZE), NULL, 8); }
ROLE(freed_sink) { transfer(IBV_WR_RDMA_READ, freed_block(&a, SIZE), NULL, 100); }
ROLE(freed_receive) { transfer(IBV_WR_SEND, NULL, freed_block(&b, SIZE), 8); }
ROLE(freed_target) { transfer(IBV_WR_ATOMIC_FETCH_AND_ADD, NULL, freed_block(&b, SIZE), 8); }
ROLE(freed_large_target) { transfer(IBV_WR_RDMA_READ, NULL, freed_block(&b, LARGE), 100); }

ROLE(reallocated_target) {
    uint8_t *block = MADE(calloc(1, SIZE));
    struct ibv_mr *mr = pin(&b, block + 32, 100);
    if (!is_mended()) MADE(realloc(block, LARGE));
    transfer(IBV_WR_RDMA_READ, NULL, mr, 100);
}

ROLE(unmapped_target) {
    struct ibv_mr *mr = pin(&b, map(NULL), MAPPED);
    if (!is_mended()) OK(munmap(mr->addr, MAPPED));
    transfer(IBV_WR_RDMA_WRITE, NULL, mr, 100);
}

ROLE(replaced_target) {
    struct ibv_mr *mr = pin(&b, map(NULL), MAPPED);
    if (!is_mended()) map(mr->addr);
    transfer(IBV_WR_RDMA_WRITE, NULL, mr, 100);
}

ROLE(discarded_source) {
    struct ibv_mr *mr = pin(&a, map(NULL), MAPPED);
    if (!is_mended()) OK(madvise(mr->addr, MAPPED, MADV_DONTNEED));
    transfer(IBV_WR_SEND, mr, NULL, 100);
}

/* The block is older than the first verb, and one byte short. */
ROLE(overrun_target) {
    void *block = MADE(malloc(is_mended() ? 102 : 101));
    transfer(IBV_WR_RDMA_WRITE, NULL, pin(&b, block, 102), 102);
}

ROLE(overrun_source) {
    void *block;
    OK(posix_memalign(&block, 4096, is_mended() ? 4096 : 4088));
    transfer(IBV_WR_RDMA_WRITE, pin(&a, block, 4096), NULL, 4096);
}

/* What allocators and registration caches do. */
ROLE(lawful_caching) {
    /* Freed memory stays registered, and serves again once it is allocated again. */
    uint8_t *block = MADE(malloc(SIZE));
    struct ibv_mr *mr = pin(&b, block, SIZE);
    free(block);
    CHECK(malloc(SIZE) == mr->addr);
    transfer(IBV_WR_RDMA_WRITE, NULL, mr, SIZE);

    /* A region, and a receive, cover more than the message needs. */
    block = MADE(malloc(100));
    transfer(IBV_WR_SEND, NULL, pin(&b, block, 200), 100);
    size_t usable = malloc_usable_size(block);
    transfer(IBV_WR_RDMA_WRITE, NULL, pin(&b, block, usable), usable);

    /* A block grows in its region. */
    mr = pin(&b, MADE(malloc(90)), 104);
    CHECK(realloc(mr->addr, 104) == mr->addr);
    transfer(IBV_WR_RDMA_WRITE, NULL, mr, 104);

    /* Only the rest of a region is unmapped. */
    uint8_t *pages = mmap(NULL, 2 * MAPPED, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mr = pin(&b, pages, 2 * MAPPED);
    OK(munmap(pages + MAPPED, MAPPED));
    transfer(IBV_WR_RDMA_WRITE, NULL, mr, BUFFER_SIZE);
}

#ifdef __SANITIZE_ADDRESS__
ROLE(overrun_stack) {
    uint8_t variable[100] = {0};
    transfer(IBV_WR_RDMA_READ, NULL, pin(&b, variable, 104), is_mended() ? 100 : 104);
}

ROLE(poisoned_by_hand) {
    struct ibv_mr *mr = pin(&b, MADE(malloc(SIZE)), SIZE);
    ASAN_POISON_MEMORY_REGION((uint8_t *)mr->addr + 64, 64);
    transfer(IBV_WR_SEND, NULL, mr, is_mended() ? 64 : 65);
}

ROLE(early_read) {
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_RDMA_READ, 0, 100);
    if (!is_mended()) is_zero(a.buffer, 1);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(is_zero(a.buffer, 100));
}

ROLE(early_receive) {
    pair(&a, &b, IBV_QPT_RC);
    post_recv(&b, 0, 100);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    if (!is_mended()) is_zero(b.buffer, 1);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK(is_zero(b.buffer, 100));
}

ROLE(lawful_touching) {
    pair(&a, &b, IBV_QPT_RC);
    /* The program may read what it is sending, and use the bytes beside a buffer. */
    post_recv(&b, 3, 90);
    post(&a, IBV_WR_SEND, 0, 90);
    CHECK(is_zero(a.buffer, 90) && is_zero(b.buffer, 3) && is_zero(b.buffer + 93, 10));
    COMPLETES(a.send_cq, IBV_WC_SUCCESS), COMPLETES(b.recv_cq, IBV_WC_SUCCESS);

    /* Receives that share a buffer throw their data away, as ibv_rc_pingpong's do. */
    for (int i = 0; i < 3; i++) post_recv(&b, 1000, 100);
    CHECK(is_zero(b.buffer + 1000, 100));

    /* A reset, a flush and a destruction each give the buffers back. */
    post_recv(&a, 2000, 100), post(&a, IBV_WR_RDMA_READ, 3000, 100), post_recv(&b, 2000, 100);
    move_to(&a, IBV_QPS_RESET);
    move_to(&b, IBV_QPS_ERR);
    for (int i = 0; i < 4; i++) COMPLETES(b.recv_cq, IBV_WC_WR_FLUSH_ERR);
    CHECK(is_zero(a.buffer, 4000) && is_zero(b.buffer, 4000));
    move_to(&a, IBV_QPS_INIT);
    post_recv(&a, 0, 100);
    OK(ibv_destroy_qp(a.qp));
    CHECK(is_zero(a.buffer, 100));
}
#endif
