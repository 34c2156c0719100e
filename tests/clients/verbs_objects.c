/* The control path: transitions, limits, handles, lifetimes, and what is not supported. */
#include "rig.h"

#include <dirent.h>
#include <fcntl.h>

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

CASE(each_step_needs_all_its_attributes_and_no_foreign_one) {
    EACH(type, types) {
        struct side a, b;
        open_pair(&a, &b);
        aim_pair(&a, &b, *type);
        for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
            int mask = required_mask(*type, next), foreign = *type == IBV_QPT_UD ? IBV_QP_DEST_QPN : IBV_QP_QKEY;
            a.attr.qp_state = next;
            for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1) {
                note("type %d to state %d without %#x", *type, next, bit);
                if (mask & bit) CHECK_EQ(ibv_modify_qp(a.qp, &a.attr, mask & ~bit), EINVAL);
            }
            CHECK_EQ(ibv_modify_qp(a.qp, &a.attr, mask | foreign), EINVAL);
            CHECK_EQ(state_of(a.qp), next - 1);
            OK(step_to(&a, next));
        }
    }
}

CASE(only_the_kernels_transitions_are_allowed) {
    /* The columns are RESET, INIT, RTR, RTS, SQD, SQE and ERR. */
    static const struct {
        enum ibv_qp_state from;
        const char *allowed;
    } rows[] = {
        {IBV_QPS_RESET, "yy-----"}, {IBV_QPS_INIT, "yyy---y"}, {IBV_QPS_RTR, "y--y--y"},
        {IBV_QPS_RTS, "y--yy-y"},   {IBV_QPS_ERR, "y-----y"},
    };
    struct side a, b;
    open_pair(&a, &b);
    aim_pair(&a, &b, IBV_QPT_RC);
    EACH(row, rows) for (enum ibv_qp_state to = IBV_QPS_RESET; to <= IBV_QPS_ERR; to++) {
        note("state %d to %d", row->from, to);
        move_to(&a, IBV_QPS_RESET);
        if (row->from == IBV_QPS_ERR) move_to(&a, IBV_QPS_INIT);
        move_to(&a, row->from);
        a.attr.qp_state = to;
        int mask = to == row->from ? IBV_QP_STATE : required_mask(IBV_QPT_RC, to);
        CHECK_EQ(ibv_modify_qp(a.qp, &a.attr, mask), row->allowed[to] == 'y' ? 0 : EINVAL);
    }
}

/* The step to `state` fails with this attribute, sets errno too, and succeeds without it. */
#define BAD_VALUE(side, state, field, value, code) ({ \
    struct ibv_qp_attr good_ = (side)->attr; \
    (side)->attr.field = (value); \
    note("%s", #field); \
    errno = 0; \
    CHECK_EQ(step_to(side, state), code); \
    CHECK_EQ(errno, code); \
    (side)->attr = good_; })

CASE(attribute_values_are_checked_and_can_be_queried) {
    struct side a, b;
    open_pair(&a, &b);
    aim_pair(&a, &b, IBV_QPT_RC);
    BAD_VALUE(&a, IBV_QPS_INIT, port_num, 0, EINVAL);
    BAD_VALUE(&a, IBV_QPS_INIT, port_num, 2, EINVAL);
    BAD_VALUE(&a, IBV_QPS_INIT, pkey_index, a.port.pkey_tbl_len, EINVAL);
    move_to(&a, IBV_QPS_INIT);
    if (a.attr.ah_attr.is_global) BAD_VALUE(&a, IBV_QPS_RTR, ah_attr.is_global, 0, EINVAL);
    a.attr.ah_attr.is_global = 1;
    BAD_VALUE(&a, IBV_QPS_RTR, ah_attr.port_num, 0, EINVAL);
    BAD_VALUE(&a, IBV_QPS_RTR, ah_attr.grh.sgid_index, a.port.gid_tbl_len, EINVAL);
    BAD_VALUE(&a, IBV_QPS_RTR, ah_attr.grh.sgid_index, a.port.gid_tbl_len - 1, ENODATA);
    BAD_VALUE(&a, IBV_QPS_RTR, path_mtu, 0, EINVAL);
    BAD_VALUE(&a, IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1, EINVAL);
    BAD_VALUE(&a, IBV_QPS_RTR, max_dest_rd_atomic, 17, EINVAL);
    move_to(&a, IBV_QPS_RTR);
    BAD_VALUE(&a, IBV_QPS_RTS, max_rd_atomic, 17, EINVAL);
    BAD_VALUE(&a, IBV_QPS_RTS, timeout, 32, EINVAL);
    move_to(&a, IBV_QPS_RTS);

    struct ibv_qp_attr got = {};
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(a.qp, &got, IBV_QP_AV | IBV_QP_CAP, &init));
#define SAME(field) CHECK_EQ(got.field, a.attr.field)
    SAME(qp_state), SAME(path_mtu), SAME(rq_psn), SAME(sq_psn), SAME(dest_qp_num), SAME(qp_access_flags), SAME(timeout);
    SAME(retry_cnt), SAME(rnr_retry), SAME(min_rnr_timer), SAME(max_rd_atomic), SAME(port_num), SAME(ah_attr.dlid);
    OK(memcmp(&got.ah_attr.grh.dgid, &b.self.gid, 16) || memcmp(&init.cap, &a.init.cap, sizeof init.cap));
}

static struct ibv_srq *make_srq(struct ibv_pd *pd, uint32_t max_wr, uint32_t max_sge) {
    return ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {max_wr, max_sge}});
}

/* Makes objects until the device refuses, counts them with the `used` ones, and sees a destroyed one make room. */
#define LIMITED(limit, used, make, destroy) ({ \
    __auto_type last_ = MADE(make); \
    for (int count_ = (used) + 1; count_ < (limit); count_++) last_ = MADE(make); \
    REFUSED(make, ENOMEM); \
    OK(destroy(last_)); \
    MADE(make); })

CASE(the_numbers_of_objects_are_limited_across_contexts) {
    struct side a;
    struct ibv_device_attr device;
    open_side(&a, "small");
    OK(ibv_query_device(a.context, &device));
    aim(&a, &a.self);
    a.init.qp_type = IBV_QPT_RC;
    LIMITED(device.max_pd, 1, ibv_alloc_pd(a.context), ibv_dealloc_pd);
    LIMITED(device.max_cq, 2, ibv_create_cq(a.context, 1, NULL, NULL, 0), ibv_destroy_cq);
    LIMITED(device.max_mr, 1, ibv_reg_mr(a.pd, a.buffer, 8, 0), ibv_dereg_mr);
    LIMITED(device.max_mw, 0, ibv_alloc_mw(a.pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
    LIMITED(device.max_ah, 0, ibv_create_ah(a.pd, &a.attr.ah_attr), ibv_destroy_ah);
    LIMITED(device.max_srq, 0, make_srq(a.pd, 1, 1), ibv_destroy_srq);
    LIMITED(device.max_qp, 0, ibv_create_qp_ex(a.context, &a.init), ibv_destroy_qp);
    struct ibv_context *other = open_device("small");
    REFUSED(ibv_alloc_pd(other), ENOMEM);
    OK(ibv_close_device(a.context));
    EVENTUALLY(ibv_alloc_pd(other));
}

CASE(the_sizes_of_objects_end_at_the_reported_limits) {
    struct side a;
    struct ibv_device_attr device;
    open_side(&a, NULL);
    OK(ibv_query_device(a.context, &device));
    a.init.qp_type = IBV_QPT_RC;
    struct ibv_qp_cap *cap = &a.init.cap, usual = *cap;
    const struct {
        uint32_t *field, most;
    } rows[] = {
        {&cap->max_send_wr, device.max_qp_wr}, {&cap->max_send_sge, device.max_sge},
        {&cap->max_recv_wr, device.max_qp_wr}, {&cap->max_recv_sge, device.max_sge},
    };
    EACH(row, rows) {
        *cap = usual, *row->field = row->most + 1;
        REFUSED(ibv_create_qp_ex(a.context, &a.init), EINVAL);
        *row->field = row->most;
        MADE(ibv_create_qp_ex(a.context, &a.init));
        CHECK_EQ(*row->field, row->most);
    }
    CHECK(MADE(ibv_create_cq(a.context, device.max_cqe, NULL, NULL, 0))->cqe >= device.max_cqe);
    REFUSED(ibv_create_cq(a.context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(a.context, 0, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(a.context, 1, NULL, NULL, a.context->num_comp_vectors), EINVAL);
    MADE(make_srq(a.pd, device.max_srq_wr, device.max_srq_sge));
    REFUSED(make_srq(a.pd, device.max_srq_wr + 1, 1), EINVAL);
    REFUSED(make_srq(a.pd, 1, device.max_srq_sge + 1), EINVAL);
    CHECK_EQ(ibv_query_port(a.context, device.phys_port_cnt + 1, &a.port), EINVAL);
}

/* Open MPI halves from 1 MiB with no send requests until it gets a QP; libfabric doubles until it gets none. */
CASE(the_inline_limit_can_be_found_by_probing) {
    struct side a;
    open_side(&a, NULL);
    a.init.qp_type = IBV_QPT_RC;
    uint32_t size = 1 << 20;
    for (;; size /= 2) {
        a.init.cap = (struct ibv_qp_cap){.max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = size};
        if (ibv_create_qp_ex(a.context, &a.init)) break;
        CHECK(errno == EINVAL && size > 236);
    }
    CHECK(size < 1 << 20 && a.init.cap.max_inline_data >= size);
}

CASE(what_is_in_use_can_not_be_destroyed) {
    struct side a, b;
    open_pair(&a, &b);
    b.init.srq = MADE(make_srq(b.pd, 4, 1));
    aim_pair(&a, &b, IBV_QPT_RC);
    start_pair(&a, &b);
    CHECK_EQ(ibv_destroy_cq(b.send_cq), EBUSY);
    CHECK_EQ(ibv_destroy_cq(b.recv_cq), EBUSY);
    CHECK_EQ(ibv_destroy_srq(b.init.srq), EBUSY);
    CHECK_EQ(ibv_destroy_comp_channel(b.channel), EBUSY);
    CHECK_EQ(ibv_dealloc_pd(b.pd), EBUSY);
    post_recv(&b, 0, 8);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);

    struct ibv_pd *pd = a.init.pd = MADE(ibv_alloc_pd(a.context));
#define HOLDS_PD(make, destroy) \
    ({ __auto_type held_ = MADE(make); CHECK_EQ(ibv_dealloc_pd(pd), EBUSY); OK(destroy(held_)); })
    HOLDS_PD(ibv_reg_mr(pd, a.buffer, 8, 0), ibv_dereg_mr);
    HOLDS_PD(ibv_alloc_mw(pd, IBV_MW_TYPE_2), ibv_dealloc_mw);
    HOLDS_PD(ibv_create_ah(pd, &a.attr.ah_attr), ibv_destroy_ah);
    HOLDS_PD(make_srq(pd, 1, 1), ibv_destroy_srq);
    HOLDS_PD(ibv_create_qp_ex(a.context, &a.init), ibv_destroy_qp);
    OK(ibv_dealloc_pd(pd));
}

/* The call fails while the object has this handle. */
#define WITH_HANDLE(object, wrong, call) ({ \
    uint32_t right_ = (object)->handle; \
    (object)->handle = (wrong); \
    CHECK((call) && (errno == ENOENT || errno == EINVAL)); \
    (object)->handle = right_; })

CASE(a_wrong_or_stale_handle_is_refused_and_harms_nothing) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    struct ibv_pd *gone = MADE(ibv_alloc_pd(a.context));
    uint32_t handles[] = {gone->handle, 0xdeadbeef, b.qp->handle, b.mr->handle, b.pd->handle, a.recv_cq->handle};
    OK(ibv_dealloc_pd(gone));
    EACH(handle, handles) {
        note("handle %td", handle - handles);
        WITH_HANDLE(a.pd, *handle, !ibv_reg_mr(a.pd, a.buffer, 8, 0));
        WITH_HANDLE(a.pd, *handle, !ibv_create_qp_ex(a.context, &a.init));
        WITH_HANDLE(a.pd, *handle, ibv_dealloc_pd(a.pd));
        WITH_HANDLE(a.mr, *handle, ibv_dereg_mr(a.mr));
        WITH_HANDLE(a.qp, *handle, step_to(&a, IBV_QPS_RESET));
        WITH_HANDLE(a.qp, *handle, ibv_destroy_qp(a.qp));
    }
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
}

CASE(objects_of_two_contexts_do_not_mix) {
    struct side a, b;
    open_side(&a, NULL);
    open_side(&b, NULL);
    a.init.qp_type = IBV_QPT_RC;
    struct ibv_qp_init_attr_ex mixed[] = {a.init, a.init, a.init, a.init};
    mixed[0].send_cq = b.send_cq, mixed[1].recv_cq = NULL, mixed[2].pd = b.pd;
    mixed[3].srq = MADE(make_srq(b.pd, 1, 1));
    EACH(init, mixed) REFUSED(ibv_create_qp_ex(a.context, init), EINVAL);
}

CASE(what_is_out_of_scope_is_unadvertised_and_unsupported) {
    struct side a;
    struct ibv_device_attr_ex device;
    open_side(&a, NULL);
    make_qp(&a, IBV_QPT_UD);
    OK(ibv_query_device_ex(a.context, NULL, &device));
    uint64_t missing = IBV_DEVICE_MANAGED_FLOW_STEERING | IBV_DEVICE_AUTO_PATH_MIG | IBV_DEVICE_SRQ_RESIZE;
    CHECK(!(device.device_cap_flags_ex & missing));
    CHECK(!device.tm_caps.max_num_tags && !device.tso_caps.max_tso && !device.raw_packet_caps);
    CHECK(!device.max_wq_type_rq && !device.cq_mod_caps.max_cq_count && !device.packet_pacing_caps.supported_qpts);

    a.init.qp_type = IBV_QPT_RAW_PACKET;
    REFUSED(ibv_create_qp_ex(a.context, &a.init), EOPNOTSUPP);
    a.init.qp_type = IBV_QPT_DRIVER;
    REFUSED(ibv_create_qp_ex(a.context, &a.init), EOPNOTSUPP);
    REFUSED(ibv_create_flow(a.qp, &(struct ibv_flow_attr){.port = 1}), EOPNOTSUPP);
    /* NCCL takes any other errno here for support. */
    REFUSED(ibv_create_wq(a.context, &(struct ibv_wq_init_attr){.max_wr = 1, .pd = a.pd, .cq = a.recv_cq}), EOPNOTSUPP);
    REFUSED(ibv_create_counters(a.context, &(struct ibv_counters_init_attr){}), EOPNOTSUPP);
    REFUSED(ibv_alloc_null_mr(a.pd), EOPNOTSUPP);
    REFUSED(ibv_import_pd(a.context, a.pd->handle), EOPNOTSUPP);
    struct ibv_srq_init_attr_ex tags = {.attr = {4, 1}, .srq_type = IBV_SRQT_TM, .pd = a.pd, .cq = a.recv_cq};
    tags.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM;
    REFUSED(ibv_create_srq_ex(a.context, &tags), EOPNOTSUPP);
    CHECK_EQ(ibv_modify_cq(a.send_cq, &(struct ibv_modify_cq_attr){.attr_mask = IBV_CQ_ATTR_MODERATE}), EOPNOTSUPP);
    CHECK_EQ(ibv_modify_qp_rate_limit(a.qp, &(struct ibv_qp_rate_limit_attr){}), EOPNOTSUPP);
}

CASE(a_feature_that_the_topology_takes_away_is_unadvertised_and_unsupported) {
    struct side a;
    struct ibv_device_attr_ex device;
    open_side(&a, "small");
    OK(ibv_query_device_ex(a.context, NULL, &device));
    CHECK(device.orig_attr.atomic_cap == IBV_ATOMIC_NONE && !device.odp_caps.general_caps);
    CHECK(!(device.device_cap_flags_ex & IBV_DEVICE_XRC));
    REFUSED(ibv_reg_mr(a.pd, a.buffer, 8, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
    struct ibv_xrcd_init_attr xrcd = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
    REFUSED(ibv_open_xrcd(a.context, &xrcd), EOPNOTSUPP);
    make_qp(&a, IBV_QPT_RC);
    aim(&a, &a.self);
    move_to(&a, IBV_QPS_RTS);
    struct request r = request(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
    CHECK_EQ(submit(&a, &r), EOPNOTSUPP);
}

CASE(a_device_without_atomics_does_not_serve_them) {
    struct side a, b;
    open_side(&a, NULL);
    open_side(&b, "small");
    aim_pair(&a, &b, IBV_QPT_RC);
    start_pair(&a, &b);
    post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
}

CASE(a_verb_that_succeeds_leaves_errno_alone) {
    struct side a, b;
    open_pair(&a, &b);
#define KEEPS_ERRNO(call) ({ errno = EDOM; call; CHECK_EQ(errno, EDOM); })
    KEEPS_ERRNO(aim_pair(&a, &b, IBV_QPT_RC));
    KEEPS_ERRNO(start_pair(&a, &b));
    KEEPS_ERRNO(OK(ibv_dereg_mr(MADE(ibv_reg_mr(a.pd, a.buffer, 8, 0)))));
    KEEPS_ERRNO(OK(ibv_req_notify_cq(b.recv_cq, 0)));
    KEEPS_ERRNO(post(&a, IBV_WR_RDMA_WRITE, 0, BUFFER_SIZE));
    KEEPS_ERRNO(post(&a, IBV_WR_SEND, 0, 8));
    KEEPS_ERRNO(post_recv(&b, 0, 8));
    KEEPS_ERRNO(COMPLETES(b.recv_cq, IBV_WC_SUCCESS));
    KEEPS_ERRNO(for (int i = 0; i < 5000; i++) OK(ibv_poll_cq(b.recv_cq, 1, &(struct ibv_wc){})));
    KEEPS_ERRNO(close_side(&b));
}

static int descriptors(void) {
    DIR *directory = MADE(opendir("/proc/self/fd"));
    int count = 0;
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

CASE(closing_a_device_closes_its_descriptors) {
    int before = 0;
    for (int round = 0; round < 3; round++) {
        struct side a, b;
        pair(&a, &b, IBV_QPT_RC);
        post(&a, IBV_WR_RDMA_WRITE, 0, 8);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        close_side(&a);
        close_side(&b);
        if (round) CHECK_EQ(descriptors(), before);
        before = descriptors();
    }
}
