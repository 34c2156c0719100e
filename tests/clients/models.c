/* Where models differ. `mlx5_*` holds on those that mlx5 drives, `generic_*` on the default one. */
#include "rig.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>
#include <sys/stat.h>

static struct side a, b;

static struct request bind_of(struct ibv_mw *mw, uint32_t rkey) {
    struct request bind = request(&b, IBV_WR_BIND_MW, 0, 0);
    bind.wr.bind_mw.mw = mw, bind.wr.bind_mw.rkey = rkey;
    bind.wr.bind_mw.bind_info = (struct ibv_mw_bind_info){b.mr, (uintptr_t)b.buffer, 64, REMOTE_ACCESS};
    return bind;
}

CASE(mlx5_takes_only_the_low_byte_of_a_new_rkey) {
    pair(&a, &b, IBV_QPT_RC);
    struct ibv_mw *mw = MADE(ibv_alloc_mw(b.pd, IBV_MW_TYPE_2));
    struct request bind = bind_of(mw, 0x12345677);
    OK(submit(&b, &bind));
    COMPLETES(b.send_cq, IBV_WC_SUCCESS);
    a.peer.rkey = (mw->rkey & ~0xffu) | 0x77;
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
}

CASE(mlx5_fails_a_bind_across_pds_in_its_completion) {
    pair(&a, &b, IBV_QPT_RC);
    struct ibv_mw *mw = MADE(ibv_alloc_mw(MADE(ibv_alloc_pd(b.context)), IBV_MW_TYPE_2));
    struct request bind = bind_of(mw, mw->rkey);
    OK(submit(&b, &bind));
    COMPLETES(b.send_cq, IBV_WC_MW_BIND_ERR);
}

CASE(mlx5_refuses_huge_and_zero_based_type_1_windows_at_the_post) {
    pair(&a, &b, IBV_QPT_RC);
    struct ibv_mw *mw = MADE(ibv_alloc_mw(b.pd, IBV_MW_TYPE_1));
    struct ibv_mw_bind bind = {.bind_info = {b.mr, (uintptr_t)b.buffer, 64, IBV_ACCESS_ZERO_BASED}};
    CHECK_EQ(ibv_bind_mw(b.qp, mw, &bind), EINVAL);
    bind.bind_info.length = 3ul << 30, bind.bind_info.mw_access_flags = 0;
    CHECK_EQ(ibv_bind_mw(b.qp, mw, &bind), EOPNOTSUPP);
}

CASE(mlx5_fails_an_operation_that_the_transport_lacks_in_its_completion) {
    static const struct { enum ibv_qp_type type; enum ibv_wr_opcode opcode; } rows[] = {
        {IBV_QPT_UD, IBV_WR_RDMA_WRITE}, {IBV_QPT_UD, IBV_WR_ATOMIC_FETCH_AND_ADD}, {IBV_QPT_UC, IBV_WR_RDMA_READ}};
    EACH(row, rows) {
        pair(&a, &b, row->type);
        post(&a, row->opcode, 0, 8);
        COMPLETES(a.send_cq, IBV_WC_LOC_QP_OP_ERR);
    }
}

CASE(mlx5_lets_the_responder_act_before_it_looks_at_an_lkey) {
    for (int bad_rkey = 0; bad_rkey < 2; bad_rkey++) {
        pair(&a, &b, IBV_QPT_RC);
        struct request add = request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
        add.wr.wr.atomic.compare_add = 5, add.wr.wr.atomic.rkey += bad_rkey, add.sge.lkey++;
        OK(submit(&a, &add));
        COMPLETES(a.send_cq, bad_rkey ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
        CHECK_EQ(b.buffer[0], bad_rkey ? 0 : 5);
    }
}

CASE(mlx5_fails_the_receive_of_a_write_with_a_bad_rkey) {
    pair(&a, &b, IBV_QPT_RC);
    post_recv(&b, 0, 8);
    a.peer.rkey++;
    post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR), COMPLETES(b.recv_cq, IBV_WC_LOC_ACCESS_ERR);
}

CASE(mlx5_takes_an_atomics_buffer_as_8_bytes) {
    pair(&a, &b, IBV_QPT_RC);
    fill(b.buffer, 16, 1);
    post(&a, IBV_WR_ATOMIC_CMP_AND_SWP, 0, 4);
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_SUCCESS).byte_len, 8);
    CHECK(is_filled(a.buffer, 8, 1) && is_zero(a.buffer + 8, 8));
}

CASE(mlx5_has_no_room_for_a_send_before_rts) {
    open_pair(&a, &b), aim_pair(&a, &b, IBV_QPT_RC);
    struct request send = request(&a, IBV_WR_SEND, 0, 8);
    move_to(&a, IBV_QPS_RTR);
    CHECK_EQ(submit(&a, &send), ENOMEM);
    move_to(&a, IBV_QPS_ERR);
    CHECK_EQ(submit(&a, &send), ENOMEM);
    move_to(&a, IBV_QPS_RESET), move_to(&a, IBV_QPS_RTS), move_to(&a, IBV_QPS_ERR);
    OK(submit(&a, &send));
    COMPLETES(a.send_cq, IBV_WC_WR_FLUSH_ERR);
}

static bool grants(uint32_t requests, uint32_t inline_data) {
    struct ibv_qp_init_attr init = {.send_cq = a.send_cq, .recv_cq = a.recv_cq, .qp_type = IBV_QPT_RC,
                                    .cap = {requests, 1, 1, 1, inline_data}};
    return ibv_create_qp(a.pd, &init);
}

CASE(mlx5_counts_a_send_queue_in_blocks) {
    open_side(&a, NULL);
    CHECK(grants(8192, 0) && !grants(8193, 0) && grants(2048, 828) && !grants(2049, 828));
}

CASE(generic_counts_a_send_queue_in_requests) {
    open_side(&a, NULL);
    CHECK(grants(32768, 0));
}

CASE(mlx5_leaves_undefined_fields_as_they_were) {
    struct ibv_wc wc = {.byte_len = 77};
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    EVENTUALLY(ibv_poll_cq(a.send_cq, 1, &wc) == 1);
    CHECK(wc.opcode == IBV_WC_RDMA_WRITE && wc.byte_len == 77);
    a.peer.rkey++;
    post(&a, IBV_WR_RDMA_READ, 0, 8);
    EVENTUALLY(ibv_poll_cq(a.send_cq, 1, &wc) == 1);
    CHECK(wc.status == IBV_WC_REM_ACCESS_ERR && wc.opcode == IBV_WC_RDMA_WRITE);
}

CASE(mlx5_takes_a_parent_domain_with_unprotected_allocation) {
    open_side(&a, NULL);
    MADE(ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){.pd = a.pd, .comp_mask = 1 << 2}));
}

static int advise(void) {
    struct ibv_sge sge = span(&a, 0, 8);
    return ibv_advise_mr(a.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1);
}

CASE(mlx5_finds_no_pinned_region_to_prefetch) {
    open_side(&a, NULL);
    CHECK_EQ(advise(), ENOENT);
}

/* The working directory may be in memory, where such a region is allowed. */
CASE(mlx5_pins_no_file_on_disk_for_writing) {
    struct stat status;
    open_side(&a, NULL);
    int file = open("mapped", O_RDWR | O_CREAT, 0600);
    OK(ftruncate(file, 4096) || fstat(file, &status));
    void *pages = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MADE(ibv_reg_mr(a.pd, pages, 4096, IBV_ACCESS_REMOTE_READ));
    if (major(status.st_dev)) REFUSED(ibv_reg_mr(a.pd, pages, 4096, FULL_ACCESS), EFAULT);
    else MADE(ibv_reg_mr(a.pd, pages, 4096, FULL_ACCESS));
}

ROLE(sets_a_reserved_qkey) {
    open_pair(&a, &b), aim_pair(&a, &b, IBV_QPT_UD);
    a.attr.qkey = 0x80010000;
    puts(strerror(step_to(&a, IBV_QPS_INIT)));
}

ROLE(follows_its_own_memlock) {
    open_side(&a, NULL);
    void *memory = MADE(calloc(1, 1 << 20));
    OK(ibv_dereg_mr(MADE(ibv_reg_mr(a.pd, memory, 1 << 20, 0))));
    OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){1 << 20, 1 << 20}));
    REFUSED(ibv_reg_mr(a.pd, memory, 1 << 20, 0), ENOMEM);
    MADE(ibv_reg_mr(a.pd, memory, 4096, 0));
}

/* Prints what the device refuses, in the words of a model's `lacks`. */
ROLE(lists_what_is_lacking) {
    open_side(&a, NULL);
#define TRY(name, failed) errno = 0; if (failed) printf("%s%s ", name, errno == EOPNOTSUPP ? "" : "?")
    TRY("resize_cq", (errno = ibv_resize_cq(a.send_cq, 1024)));
    TRY("rereg_mr", ibv_rereg_mr(a.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS));
    TRY("extended_cq", !ibv_create_cq_ex(a.context, &(struct ibv_cq_init_attr_ex){.cqe = 1}));
    struct ibv_qp_init_attr_ex init = a.init;
    init.qp_type = IBV_QPT_RC, init.cap = (struct ibv_qp_cap){1, 1, 1, 1};
    init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, init.send_ops_flags = IBV_QP_EX_WITH_SEND;
    TRY("extended_qp", !ibv_create_qp_ex(a.context, &init));
    TRY("parent_domain", !ibv_alloc_td(a.context, &(struct ibv_td_init_attr){0}));
    TRY("clock", (errno = ibv_query_rt_values_ex(a.context, &(struct ibv_values_ex){IBV_VALUES_MASK_RAW_CLOCK})));
    init.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE;
    TRY("atomic_write", !ibv_create_qp_ex(a.context, &init));
    TRY("zero_based", !ibv_reg_mr(a.pd, a.buffer, 64, IBV_ACCESS_ZERO_BASED));
    init.comp_mask = IBV_QP_INIT_ATTR_PD, init.qp_type = IBV_QPT_UC;
    TRY("uc", !ibv_create_qp_ex(a.context, &init));
    if (advise() == EOPNOTSUPP) printf("advise_mr");
    puts("");
}

CASE(mlx5_has_no_sqd) {
    pair(&a, &b, IBV_QPT_RC);
    CHECK_EQ(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_SQD}, IBV_QP_STATE), EINVAL);
}
