/* Connects argv[1] RC queue pairs in pairs across two contexts, sends a message each way over each, and destroys them.
 * Prints the time of it all, and the memory that they took while idle: in this process and the supervisor, argv[2]. */

#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MUST(value) ((value) ? (void)0 : err(1, "%s", #value))

struct side {
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    uint64_t words[2];
};

static long field(const char *path, const char *format)
{
    char line[128];
    long value = -1;
    FILE *file = fopen(path, "r");
    MUST(file);
    while (fgets(line, sizeof line, file) && sscanf(line, format, &value) != 1)
        ;
    fclose(file);
    return value;
}

/* Pss divides a page among its mappings. A node may not read the supervisor's, so its pages count in full. */
static long kilobytes(const char *supervisor)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%s/status", supervisor);
    return field("/proc/self/smaps_rollup", "Pss: %ld") + field(path, "VmRSS: %ld");
}

static void connect_to(struct ibv_qp *qp, uint16_t lid, uint32_t qpn)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qpn,
                               .ah_attr = {.dlid = lid, .port_num = 1}, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7};
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                       IBV_QP_MAX_QP_RD_ATOMIC));
}

static void complete(struct side *side)
{
    struct ibv_wc wc;
    int count;
    while ((count = ibv_poll_cq(side->cq, 1, &wc)) == 0)
        ;
    MUST(count == 1 && wc.status == IBV_WC_SUCCESS);
}

static void transfer(struct side *from, struct ibv_qp *sender, struct side *to, struct ibv_qp *receiver)
{
    struct ibv_sge out = {(uintptr_t)&from->words[0], 8, from->mr->lkey}, in = {(uintptr_t)&to->words[1], 8, to->mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &in, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
    from->words[0] = sender->qp_num;
    MUST(!ibv_post_recv(receiver, &receive, &bad_receive) && !ibv_post_send(sender, &send, &bad));
    complete(from);
    complete(to);
    MUST(to->words[1] == sender->qp_num);
}

int main(int argc, char **argv)
{
    MUST(argc == 3);
    int count = atoi(argv[1]);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_qp **qps = calloc(count, sizeof *qps);
    struct ibv_port_attr port;
    static struct side sides[2];
    MUST(devices && devices[0] && qps);
    for (struct side *side = sides; side < sides + 2; side++) {
        struct ibv_context *context = ibv_open_device(devices[0]);
        MUST(context && !ibv_query_port(context, 1, &port));
        MUST((side->pd = ibv_alloc_pd(context)) && (side->cq = ibv_create_cq(context, 64, NULL, NULL, 0)));
        MUST((side->mr = ibv_reg_mr(side->pd, side->words, sizeof side->words, IBV_ACCESS_LOCAL_WRITE)));
    }

    long before = kilobytes(argv[2]);
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int index = 0; index < count; index++) {
        struct side *side = &sides[index % 2];
        struct ibv_qp_init_attr attr = {.send_cq = side->cq, .recv_cq = side->cq, .qp_type = IBV_QPT_RC, .cap = {128, 128, 1, 1, 64}};
        MUST((qps[index] = ibv_create_qp(side->pd, &attr)));
    }
    for (int index = 0; index < count; index++)
        connect_to(qps[index], port.lid, qps[index ^ 1]->qp_num);
    for (int index = 0; index < count; index++)
        transfer(&sides[index % 2], qps[index], &sides[!(index % 2)], qps[index ^ 1]);
    printf("kilobytes %ld\n", kilobytes(argv[2]) - before);
    for (int index = 0; index < count; index++)
        MUST(!ibv_destroy_qp(qps[index]));
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("milliseconds %f\n", (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
    return 0;
}
