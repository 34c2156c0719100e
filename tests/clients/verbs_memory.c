/* Regions, windows, on-demand paging and device memory. */
#include "rig.h"

#include <sys/mman.h>

enum { PAGE = 4096 };

static uint8_t *map(size_t size, int protection) {
    void *pages = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

/* Does an operation from a to b on a connection of its own, and checks how it ends. `own` may be NULL. */
#define ENDS(status, ...) COMPLETES(attempt(__VA_ARGS__), status)
static struct ibv_cq *attempt(struct side *a, struct side *b, enum ibv_wr_opcode opcode, const struct ibv_sge *own,
                              uint64_t address, uint32_t length, uint32_t rkey) {
    struct side c = *a, d = *b;
    aim_pair(&c, &d, IBV_QPT_RC);
    start_pair(&c, &d);
    c.peer.buffer = address, c.peer.rkey = rkey;
    struct request r = request(&c, opcode, 0, length);
    if (own) r.sge = *own;
    OK(submit(&c, &r));
    return c.send_cq;
}

CASE(registration_checks_the_flags_and_the_pages) {
    struct side a;
    open_side(&a, NULL);
    REFUSED(ibv_reg_mr(a.pd, a.buffer, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_reg_mr(a.pd, a.buffer, 8, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    REFUSED(ibv_reg_mr(a.pd, a.buffer, 8, 1 << 15), EINVAL);
    REFUSED(ibv_reg_mr(a.pd, a.buffer, 0, 0), EINVAL);
    REFUSED(ibv_reg_mr(a.pd, a.buffer, -8, 0), EINVAL);
    REFUSED(ibv_reg_mr(a.pd, NULL, 8, 0), EFAULT);
    MADE(ibv_reg_mr(a.pd, a.buffer, 8, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING));
    static const size_t sizes[] = {3 * PAGE, 4 << 20};
    EACH(size, sizes) {
        uint8_t *pages = map(*size, PROT_READ | PROT_WRITE), *hole = pages + *size - 2 * PAGE;
        OK(mprotect(hole, PAGE, PROT_READ));
        MADE(ibv_reg_mr(a.pd, pages, *size, IBV_ACCESS_REMOTE_READ));
        REFUSED(ibv_reg_mr(a.pd, pages, *size, IBV_ACCESS_LOCAL_WRITE), EFAULT);
        OK(mprotect(hole, PAGE, PROT_NONE));
        REFUSED(ibv_reg_mr(a.pd, pages, *size, 0), EFAULT);
        OK(munmap(hole, PAGE));
        REFUSED(ibv_reg_mr(a.pd, pages, *size, 0), EFAULT);
    }
}

/* Registration caches learn of an munmap only after it. */
CASE(a_region_can_be_deregistered_after_it_is_unmapped) {
    for (int unpolled = 0; unpolled < 2; unpolled++) {
        struct side a, b;
        pair(&a, &b, IBV_QPT_RC);
        if (unpolled) {
            post_recv(&b, 0, 8);
            post(&a, IBV_WR_SEND, 0, 8);
            COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        }
        OK(munmap(b.buffer, BUFFER_SIZE));
        OK(ibv_dereg_mr(b.mr));
        OK(ibv_destroy_qp(b.qp));
    }
}

CASE(nothing_is_written_to_a_buffer_after_its_deregistration) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 8, 1);
    post_recv(&b, 0, 8);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    OK(ibv_dereg_mr(b.mr));
    CHECK(is_filled(b.buffer, 8, 1));
    memset(b.buffer, 0, 8);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK(is_zero(b.buffer, 8));
}

CASE(a_key_that_small_sends_have_used_is_checked_again_for_each) {
    enum change { DEREGISTERED, MOVED, OTHER_PD, OVERSTEPPED, CHANGES };
    for (int sink = 0; sink < 2; sink++) for (enum change change = 0; change < CHANGES; change++) {
        note("sink %d, change %d", sink, change);
        struct side a, b, *side = sink ? &b : &a;
        pair(&a, &b, IBV_QPT_RC);
        struct ibv_mr *mr = MADE(ibv_reg_mr(side->pd, side->buffer, PAGE, IBV_ACCESS_LOCAL_WRITE));
        struct ibv_sge sge = {(uintptr_t)side->buffer + PAGE - 8, 8, mr->lkey};
        for (int round = 0; round < 4; round++) {
            bool changed = round == 3;
            if (changed && change == DEREGISTERED) OK(ibv_dereg_mr(mr));
            if (changed && change == MOVED) OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, mr->addr, 8, 0));
            if (changed && change == OTHER_PD)
                OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, MADE(ibv_alloc_pd(side->context)), NULL, 0, 0));
            if (changed && change == OVERSTEPPED) sge.addr++;
            OK(submit_recv(&b, sink ? sge : span(&b, 0, 8)));
            struct request r = request(&a, IBV_WR_SEND, 0, 8);
            if (!sink) r.sge = sge;
            OK(submit(&a, &r));
            COMPLETES(a.send_cq, !changed ? IBV_WC_SUCCESS : sink ? IBV_WC_REM_OP_ERR : IBV_WC_LOC_PROT_ERR);
            if (!changed || sink) COMPLETES(b.recv_cq, changed ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS);
        }
    }
}

CASE(a_region_with_an_iova_goes_by_that_address_alone) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    static const uint64_t bases[] = {0, 0x123400000};
    EACH(base, bases) {
        struct ibv_mr *from = MADE(ibv_reg_mr_iova2(a.pd, a.buffer + PAGE, PAGE, *base, 0));
        struct ibv_mr *to = MADE(ibv_reg_mr_iova2(b.pd, b.buffer + PAGE, PAGE, *base, FULL_ACCESS));
        fill(a.buffer + PAGE + 10, 8, *base >> 20);
        struct ibv_sge own = {*base + 10, 8, from->lkey};
        ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, &own, *base + 20, 8, to->rkey);
        OK(submit_recv(&b, (struct ibv_sge){*base + 40, 8, to->lkey}));
        post(&a, IBV_WR_SEND, PAGE + 10, 8);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
        CHECK(is_filled(b.buffer + PAGE + 20, 8, *base >> 20) && is_filled(b.buffer + PAGE + 40, 8, *base >> 20));
        ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_WRITE, NULL, (uintptr_t)to->addr, 8, to->rkey);
    }
    REFUSED(ibv_reg_mr_iova2(a.pd, a.buffer, PAGE, 1, 0), EINVAL);
}

CASE(reregistration_changes_range_access_and_pd) {
    struct side a, b;
    open_pair(&a, &b);
    uint64_t first = b.self.buffer, second = first + PAGE;
    struct ibv_mr *mr = MADE(ibv_reg_mr(b.pd, b.buffer, PAGE, FULL_ACCESS));
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b.buffer + PAGE, PAGE, 0));
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_WRITE, NULL, first, 8, mr->rkey);
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, NULL, second, 8, mr->rkey);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ));
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_WRITE, NULL, second, 8, mr->rkey);
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_READ, NULL, second, 8, mr->rkey);
    CHECK_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, REMOTE_ACCESS), IBV_REREG_MR_ERR_CMD);
    struct ibv_pd *pd = MADE(ibv_alloc_pd(b.context));
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, 0));
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_READ, NULL, second, 8, mr->rkey);
    CHECK_EQ(ibv_dealloc_pd(pd), EBUSY);
}

CASE(a_parent_domain_shares_its_pds_keys) {
    struct side a, b;
    open_pair(&a, &b);
    struct ibv_td *td = MADE(ibv_alloc_td(b.context, &(struct ibv_td_init_attr){}));
    b.init.pd = MADE(ibv_alloc_parent_domain(b.context, &(struct ibv_parent_domain_init_attr){.pd = b.pd, .td = td}));
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, NULL, b.self.buffer, 8, b.self.rkey);
    CHECK_EQ(ibv_dealloc_td(td), EBUSY);
    CHECK_EQ(ibv_dealloc_pd(b.init.pd), EBUSY);
}

/* Binds a window of either type, and returns the rkey that it is to have. */
static uint32_t bind_window(struct side *side, struct ibv_mw *mw, struct ibv_mw_bind_info info) {
    if (mw->type == IBV_MW_TYPE_1) {
        OK(ibv_bind_mw(side->qp, mw, &(struct ibv_mw_bind){.send_flags = IBV_SEND_SIGNALED, .bind_info = info}));
        return mw->rkey;
    }
    struct request r = request(side, IBV_WR_BIND_MW, 0, 0);
    r.wr.bind_mw.mw = mw, r.wr.bind_mw.bind_info = info;
    mw->rkey = r.wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
    OK(submit(side, &r));
    return mw->rkey;
}

/* Connects a and b, and points a at a writable window on b's second page. */
static struct ibv_mw *pair_with_window(struct side *a, struct side *b, enum ibv_mw_type type) {
    pair(a, b, IBV_QPT_RC);
    struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, type));
    struct ibv_mw_bind_info info = {b->mr, b->self.buffer + PAGE, PAGE, IBV_ACCESS_REMOTE_WRITE};
    a->peer.rkey = bind_window(b, mw, info);
    CHECK_EQ(COMPLETES(b->send_cq, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
    fill(a->buffer + PAGE, PAGE, 1);
    post(a, IBV_WR_RDMA_WRITE, PAGE, PAGE);
    COMPLETES(a->send_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(b->buffer + PAGE, PAGE, 1));
    return mw;
}

static void check_closed(struct side *a) {
    post(a, IBV_WR_RDMA_WRITE, PAGE, 8);
    COMPLETES(a->send_cq, IBV_WC_REM_ACCESS_ERR);
}

CASE(a_window_opens_its_own_range_and_rights_alone) {
    enum { BEFORE, AFTER, READING, AS_LKEY, DEALLOCATED };
    for (int type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) for (int how = 0; how <= DEALLOCATED; how++) {
        note("type %d, way %d", type, how);
        struct side a, b;
        struct ibv_mw *mw = pair_with_window(&a, &b, type);
        CHECK_EQ(ibv_dereg_mr(b.mr), EBUSY);
        if (how == AS_LKEY) {
            struct request r = request(&b, IBV_WR_RDMA_WRITE, PAGE, 8);
            r.sge.lkey = mw->rkey;
            OK(submit(&b, &r));
            COMPLETES(b.send_cq, IBV_WC_LOC_PROT_ERR);
            continue;
        }
        if (how == DEALLOCATED) OK(ibv_dealloc_mw(mw) || ibv_dereg_mr(b.mr));
        post(&a, how == READING ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, PAGE + (how == AFTER) - (how == BEFORE), PAGE);
        COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(a_type_1_window_serves_every_qp_until_it_is_bound_anew) {
    struct side a, b;
    struct ibv_mw *mw = pair_with_window(&a, &b, IBV_MW_TYPE_1);
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, NULL, b.self.buffer + PAGE, 8, mw->rkey);
    CHECK(bind_window(&b, mw, (struct ibv_mw_bind_info){b.mr, b.self.buffer, 2 * PAGE, REMOTE_ACCESS}) != a.peer.rkey);
    COMPLETES(b.send_cq, IBV_WC_SUCCESS);
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_WRITE, NULL, b.self.buffer + PAGE, 8, a.peer.rkey);
    a.peer.rkey = bind_window(&b, mw, (struct ibv_mw_bind_info){b.mr});
    COMPLETES(b.send_cq, IBV_WC_SUCCESS);
    check_closed(&a);
    OK(ibv_dereg_mr(b.mr));
}

static void invalidate(struct side *side, enum ibv_wr_opcode opcode, uint32_t rkey) {
    struct request r = request(side, opcode, 0, 8);
    r.wr.invalidate_rkey = rkey;
    OK(submit(side, &r));
}

CASE(a_type_2_window_serves_its_qp_until_either_end_invalidates_it) {
    struct side a, b;
    struct ibv_mw *mw = pair_with_window(&a, &b, IBV_MW_TYPE_2);
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_WRITE, NULL, b.self.buffer + PAGE, 8, mw->rkey);
    invalidate(&b, IBV_WR_LOCAL_INV, mw->rkey);
    CHECK_EQ(COMPLETES(b.send_cq, IBV_WC_SUCCESS).opcode, IBV_WC_LOCAL_INV);
    check_closed(&a);

    mw = pair_with_window(&a, &b, IBV_MW_TYPE_2);
    invalidate(&a, IBV_WR_SEND_WITH_INV, mw->rkey);
    post_recv(&b, 0, 8);
    struct ibv_wc wc = COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == mw->rkey);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    check_closed(&a);
}

CASE(a_zero_based_window_counts_from_its_start) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    struct ibv_mw_bind_info info = {b.mr, b.self.buffer + 1000, 100, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED};
    a.peer.rkey = bind_window(&b, MADE(ibv_alloc_mw(b.pd, IBV_MW_TYPE_2)), info), a.peer.buffer = 0;
    COMPLETES(b.send_cq, IBV_WC_SUCCESS);
    fill(a.buffer + 10, 8, 1);
    post(&a, IBV_WR_RDMA_WRITE, 10, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(b.buffer + 1010, 8, 1));
}

CASE(a_bad_bind_or_invalidation_fails_the_qp) {
    enum { NOT_BINDABLE, NOT_WRITABLE, OUTSIDE, STILL_BOUND, A_REGIONS_KEY };
    for (int how = 0; how <= A_REGIONS_KEY; how++) {
        note("way %d", how);
        struct side a, b;
        struct ibv_mw *mw = pair_with_window(&a, &b, IBV_MW_TYPE_2);
        struct ibv_mw_bind_info info = {b.mr, b.self.buffer, BUFFER_SIZE + (how == OUTSIDE), IBV_ACCESS_REMOTE_WRITE};
        if (how == NOT_BINDABLE) info.mr = MADE(ibv_reg_mr(b.pd, b.buffer, BUFFER_SIZE, FULL_ACCESS));
        if (how == NOT_WRITABLE) info.mr = MADE(ibv_reg_mr(b.pd, b.buffer, BUFFER_SIZE, IBV_ACCESS_MW_BIND));
        if (how == A_REGIONS_KEY) invalidate(&b, IBV_WR_LOCAL_INV, b.mr->rkey);
        else bind_window(&b, how == STILL_BOUND ? mw : MADE(ibv_alloc_mw(b.pd, IBV_MW_TYPE_2)), info);
        COMPLETES(b.send_cq, IBV_WC_MW_BIND_ERR);
        CHECK_EQ(state_of(b.qp), IBV_QPS_ERR);
    }
}

CASE(a_peer_can_not_invalidate_a_region) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    post_recv(&b, 0, 8);
    invalidate(&a, IBV_WR_SEND_WITH_INV, b.mr->rkey);
    COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR);
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, NULL, b.self.buffer, 8, b.mr->rkey);
}

static struct ibv_mr *whole_address_space(struct side *side) {
    return MADE(ibv_reg_mr(side->pd, NULL, SIZE_MAX, FULL_ACCESS | IBV_ACCESS_ON_DEMAND));
}

CASE(an_on_demand_region_follows_the_mappings) {
    struct side a, b;
    open_pair(&a, &b);
    uint8_t *page = map(PAGE, PROT_NONE);
    struct ibv_mr *regions[] = {
        MADE(ibv_reg_mr(b.pd, page, PAGE, FULL_ACCESS | IBV_ACCESS_ON_DEMAND)),
        whole_address_space(&b),
    };
    fill(a.buffer, 100, 1);
    EACH(mr, regions) {
        CHECK(mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == page);
        struct ibv_sge sge = {(uintptr_t)page, PAGE, (*mr)->lkey};
        OK(ibv_advise_mr(b.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1));
        ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, NULL, sge.addr, 100, (*mr)->rkey);
        CHECK(is_filled(page, 100, 1));
    }
    struct ibv_sge pinned = span(&b, 0, 8);
    CHECK_EQ(ibv_advise_mr(b.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &pinned, 1), EINVAL);
}

static const enum ibv_wr_opcode one_sided[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD};
/* Below mmap_min_addr, so never mapped. */
static const uint64_t nowhere = 8;

CASE(an_unmapped_on_demand_target_is_a_remote_access_error) {
    struct side a, b;
    open_pair(&a, &b);
    uint32_t rkey = whole_address_space(&b)->rkey;
    EACH(opcode, one_sided) ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, *opcode, NULL, nowhere, 8, rkey);
}

CASE(an_unmapped_on_demand_buffer_is_a_local_protection_error) {
    struct side a, b;
    open_pair(&a, &b);
    struct ibv_sge own = {nowhere, 8, whole_address_space(&a)->lkey};
    EACH(opcode, one_sided) {
        note("opcode %d", *opcode);
        ENDS(IBV_WC_LOC_PROT_ERR, &a, &b, *opcode, &own, b.self.buffer, 8, b.self.rkey);
    }
}

CASE(on_demand_paging_respects_page_protection) {
    struct side a, b;
    open_pair(&a, &b);
    uint8_t *read_only = map(PAGE, PROT_READ), *guard = map(PAGE, PROT_NONE);
    uint32_t rkey = whole_address_space(&b)->rkey;
    fill(a.buffer, 8, 1);
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_WRITE, NULL, (uintptr_t)read_only, 8, rkey);
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_READ, NULL, (uintptr_t)guard, 8, rkey);
    CHECK(is_zero(read_only, 8));
}

CASE(device_memory_is_a_zero_based_target_with_a_limit) {
    struct side a, b;
    struct ibv_device_attr_ex device;
    open_pair(&a, &b);
    OK(ibv_query_device_ex(b.context, NULL, &device));
    struct ibv_alloc_dm_attr all = {.length = device.max_dm_size};
    struct ibv_dm *dm = MADE(ibv_alloc_dm(b.context, &all));
    REFUSED(ibv_alloc_dm(b.context, &all), ENOMEM);
    REFUSED(ibv_reg_dm_mr(b.pd, dm, 64, all.length, FULL_ACCESS | IBV_ACCESS_ZERO_BASED), EINVAL);
    struct ibv_mr *mr = MADE(ibv_reg_dm_mr(b.pd, dm, 64, 256, FULL_ACCESS | IBV_ACCESS_ZERO_BASED));
    fill(a.buffer, 100, 1);
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, NULL, 4, 100, mr->rkey);
    OK(ibv_memcpy_from_dm(b.buffer, dm, 68, 100));
    CHECK(is_filled(b.buffer, 100, 1));
    ENDS(IBV_WC_REM_ACCESS_ERR, &a, &b, IBV_WR_RDMA_WRITE, NULL, 200, 100, mr->rkey);
    CHECK_EQ(ibv_memcpy_to_dm(dm, all.length - 4, b.buffer, 8), EFAULT);
    CHECK_EQ(ibv_free_dm(dm), EBUSY);
    OK(ibv_dereg_mr(mr) || ibv_free_dm(dm));
    MADE(ibv_alloc_dm(b.context, &all));
}

CASE(a_message_of_megabytes_arrives_whole) {
    enum { SIZE = (3 << 20) + 5 };
    struct side a, b;
    open_pair(&a, &b);
    uint8_t *here = map(SIZE, PROT_READ | PROT_WRITE), *there = map(SIZE, PROT_READ | PROT_WRITE);
    struct ibv_sge own = {(uintptr_t)here, SIZE, MADE(ibv_reg_mr(a.pd, here, SIZE, FULL_ACCESS))->lkey};
    uint32_t rkey = MADE(ibv_reg_mr(b.pd, there, SIZE, FULL_ACCESS))->rkey;
    fill(here, SIZE, 1);
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_WRITE, &own, (uintptr_t)there, SIZE, rkey);
    memset(here, 0, SIZE);
    ENDS(IBV_WC_SUCCESS, &a, &b, IBV_WR_RDMA_READ, &own, (uintptr_t)there, SIZE, rkey);
    CHECK(is_filled(here, SIZE, 1));
}

CASE(a_dma_buf_is_reached_at_its_iova_without_being_mapped) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    REFUSED(ibv_reg_dmabuf_mr(b.pd, 0, 0, 0, -1, 0), EBADF);
    int buffer = memfd_create("gpu", 0);
    OK(ftruncate(buffer, 1 << 20));
    REFUSED(ibv_reg_dmabuf_mr(b.pd, 1 << 20, 1, 0, buffer, FULL_ACCESS), EINVAL);
    const uint64_t offset = (1 << 16) + 8, iova = (1ull << 50) + 8;
    struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(b.pd, offset, 5000, iova, buffer, FULL_ACCESS));
    a.peer.buffer = iova, a.peer.rkey = mr->rkey;
    fill(a.buffer, 5000, 3);
    post(&a, IBV_WR_RDMA_WRITE, 0, 5000);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK(pread(buffer, b.buffer, 5000, offset) == 5000 && is_filled(b.buffer, 5000, 3));
    close(buffer), memset(a.buffer, 0, 5000);
    post_recv(&a, 0, 5000);
    struct request r = request(&b, IBV_WR_SEND, 0, 5000);
    r.sge = (struct ibv_sge){iova, 5000, mr->lkey};
    OK(submit(&b, &r));
    COMPLETES(a.recv_cq, IBV_WC_SUCCESS), COMPLETES(b.send_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(a.buffer, 5000, 3));
    OK(ibv_dereg_mr(mr));
}

CASE(a_send_ignores_the_protection_of_pinned_pages) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 2000, 4);
    post_recv(&b, 0, 1000), post_recv(&b, 1000, 1000);
    post(&a, IBV_WR_SEND, 0, 1000);
    OK(mprotect(a.buffer, BUFFER_SIZE, PROT_NONE) || mprotect(b.buffer, BUFFER_SIZE, PROT_NONE));
    post(&a, IBV_WR_SEND, 1000, 1000);
    for (int i = 0; i < 2; i++) COMPLETES(a.send_cq, IBV_WC_SUCCESS), COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    OK(mprotect(b.buffer, BUFFER_SIZE, PROT_READ));
    CHECK(is_filled(b.buffer, 2000, 4));
}
