/* What single calls cost, for the benchmark. Each role prints "cost" and a time in microseconds. */
#include "rig.h"
#include <rdma/rdma_cma.h>

static struct side a, b;
static struct rdma_event_channel *channel;

static void *make_pd(void) { return MADE(ibv_alloc_pd(a.context)); }
static void *make_mr(void) { return MADE(ibv_reg_mr(a.pd, MADE(malloc(64)), 64, FULL_ACCESS)); }
static void *make_mw(void) { return MADE(ibv_alloc_mw(a.pd, IBV_MW_TYPE_2)); }
static void *make_cq(void) { return MADE(ibv_create_cq(a.context, 4, NULL, a.channel, 0)); }
static void *make_srq(void) { return MADE(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {4, 1}})); }

static void *make_ah(void) {
    static unsigned made;
    return MADE(ibv_create_ah(a.pd, &(struct ibv_ah_attr){.dlid = 1 + made++ % 40000, .port_num = 1}));
}

/* The responder stays in RTR, so it has an event that nobody reads. */
static void *make_qps(void) {
    aim_pair(&a, &b, IBV_QPT_RC);
    move_to(&a, IBV_QPS_RTS);
    move_to(&b, IBV_QPS_RTR);
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    b.qp->qp_context = a.qp;
    return b.qp;
}

static int destroy_qps(struct ibv_qp *responder) { return ibv_destroy_qp(responder->qp_context) ?: ibv_destroy_qp(responder); }

static void *make_id(void) {
    struct rdma_cm_id *id;
    OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(id, (struct sockaddr *)&(struct sockaddr_in){.sin_family = AF_INET}));
    return id;
}

/* Arguments: a kind, and how many to keep. The oldest is destroyed and a new one made, again and again. */
ROLE(one_among) {
    const struct {
        const char *name;
        void *(*make)(void);
        void *destroy;
    } kinds[] = {{"PD", make_pd, ibv_dealloc_pd}, {"MR", make_mr, ibv_dereg_mr},      {"MW", make_mw, ibv_dealloc_mw},
                 {"CQ", make_cq, ibv_destroy_cq}, {"SRQ", make_srq, ibv_destroy_srq}, {"AH", make_ah, ibv_destroy_ah},
                 {"QP", make_qps, destroy_qps},   {"id", make_id, rdma_destroy_id}};
    int count = atoi(arguments[1]), turns = 500;
    void **objects = MADE(calloc(count, sizeof *objects));
    open_pair(&a, &b);
    channel = MADE(rdma_create_event_channel());
    EACH(kind, kinds) {
        if (strcmp(kind->name, arguments[0])) continue;
        for (int i = 0; i < count; i++) objects[i] = kind->make();
        double start = now_ms();
        for (int i = 0; i < turns; i++) {
            OK(((int (*)(void *))kind->destroy)(objects[i % count]));
            objects[i % count] = kind->make();
        }
        printf("cost %f\n", (now_ms() - start) * 1000 / turns);
    }
}

/* Argument: how many heap blocks to register first. With none it opens no device. */
ROLE(malloc_and_free) {
    int regions = atoi(arguments[0]), turns = 20000000;
    void *volatile blocks[64] = {0};
    if (regions) open_side(&a, NULL);
    for (int i = 0; i < regions; i++) make_mr();
    double start = now_ms();
    for (int i = 0; i < turns; i++) {
        free(blocks[i % 64]);
        blocks[i % 64] = malloc(16 + i % 61 * 8);
    }
    printf("cost %f\n", (now_ms() - start) * 1000 / turns);
}
