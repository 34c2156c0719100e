/* Compiled with one release's headers: the library must stay inside the structures of that release. */
#include "rig.h"

#define STAYS_INSIDE(type, call) ({ \
    struct { type out; uint8_t after[64]; } guarded; \
    memset(&guarded, 0, sizeof guarded); \
    fill(guarded.after, sizeof guarded.after, 1); \
    type *out = &guarded.out; \
    OK(call); \
    CHECK(is_filled(guarded.after, sizeof guarded.after, 1)); \
    guarded.out; })

CASE(queries_stay_inside_their_structures) {
    struct side a, b;
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;
    pair(&a, &b, IBV_QPT_RC);
    CHECK_EQ(STAYS_INSIDE(struct ibv_port_attr, ibv_query_port(a.context, 1, out)).state, IBV_PORT_ACTIVE);
    CHECK_EQ(STAYS_INSIDE(struct ibv_device_attr, ibv_query_device(a.context, out)).phys_port_cnt, 1);
    CHECK(STAYS_INSIDE(struct ibv_device_attr_ex, ibv_query_device_ex(a.context, NULL, out)).max_dm_size != 0);
    CHECK_EQ(STAYS_INSIDE(struct ibv_qp_attr, ibv_query_qp(a.qp, out, IBV_QP_STATE, &init)).qp_state, IBV_QPS_RTS);
    CHECK_EQ(STAYS_INSIDE(struct ibv_qp_init_attr, ibv_query_qp(a.qp, &attr, IBV_QP_CAP, out)).qp_type, IBV_QPT_RC);
    send_checked(&a, &b, 9000, 1);
}
