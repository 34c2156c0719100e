// Deregisters a buffer that a posted receive still uses. Every call succeeds, as on hardware.

#include <assert.h>
#include <infiniband/verbs.h>

int main(void)
{
	static char buffer[64];
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_cq *cq = ibv_create_cq(context, 2, NULL, NULL, 0);
	struct ibv_qp_init_attr shape = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
	struct ibv_qp *qp = ibv_create_qp(pd, &shape);
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	assert(!ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));

	struct ibv_sge range = {(uintptr_t)buffer, sizeof buffer, mr->lkey};
	struct ibv_recv_wr receive = {.sg_list = &range, .num_sge = 1}, *refused;
	assert(!ibv_post_recv(qp, &receive, &refused));
	return ibv_dereg_mr(mr);
}
