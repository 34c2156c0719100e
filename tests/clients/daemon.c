/* Gives up root, and only then opens a device and an rdma_cm id. */
#include <err.h>
#include <grp.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

int main(void) {
    static char buffer[64];
    if (setgroups(0, NULL) || setgid(1000) || setuid(1000)) err(2, "giving up root");
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices || !devices[0]) errx(1, "no device is listed");
    struct ibv_context *context = ibv_open_device(devices[0]);
    struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
    if (!pd || !ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE)) err(1, "using the device");
    struct rdma_cm_id *id;
    if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP)) err(1, "rdma_create_id");
}
