/* What a verbs program sees of each fault. A fault outlasts its process, so each case needs a fresh fabric. */
#include "rig.h"

#include <endian.h>
#include <signal.h>

enum { MESSAGES = 8, SIZE = 1024 };

static void fault(const char *words) {
    char command[200];
    snprintf(command, sizeof command, "fakeverbs fault %s", words);
    OK(system(command));
}

static void port_file_reads(const char *name, const char *expected) {
    char path[200], text[100] = "";
    snprintf(path, sizeof path, "/sys/class/infiniband/fake0/ports/1/%s", name);
    FILE *file = MADE(fopen(path, "r"));
    CHECK(fscanf(file, "%99[^\n]", text) == 1);
    fclose(file);
    if (strcmp(text, expected)) FAIL("%s reads %s, not %s", name, text, expected);
}

static void writes(struct side *side, enum ibv_wc_status status) {
    post(side, IBV_WR_RDMA_WRITE, 0, SIZE);
    COMPLETES(side->send_cq, status);
}

/* A pair that gives up after 4 ms, and whose route is in use. */
static void impatient_pair(struct side *a, struct side *b) {
    open_pair(a, b);
    aim_pair(a, b, IBV_QPT_RC);
    a->attr.timeout = 7;
    start_pair(a, b);
    writes(a, IBV_WC_SUCCESS);
}

ROLE(receiver) {
    struct side side;
    open_side(&side, NULL);
    connect_over(parent, &side, IBV_QPT_RC);
    for (int i = 0; i <= MESSAGES; i++) post_recv(&side, i * SIZE, SIZE);
    meet(parent);
    char token;
    if (read(parent, &token, 1) != 1) return;
    for (int i = 0; i < MESSAGES; i++) {
        CHECK_EQ(COMPLETES(side.recv_cq, IBV_WC_SUCCESS).wr_id, i + 1);
        CHECK(is_filled(side.buffer + i * SIZE, SIZE, i));
    }
    NO_COMPLETION(side.recv_cq, 0);
}

static int connect_to_receiver(struct side *side, int timeout, pid_t *pid) {
    int peer = spawn("node2", "receiver", pid);
    open_side(side, NULL);
    side->attr.timeout = timeout;
    connect_over(peer, side, IBV_QPT_RC);
    meet(peer);
    return peer;
}

/* Arguments: a fault, and the fault that ends it. */
CASE(flap) {
    struct side side;
    pid_t pid;
    int peer = connect_to_receiver(&side, 20, &pid);
    for (int i = 0; i < MESSAGES; i++) fill(side.buffer + i * SIZE, SIZE, i);
    post(&side, IBV_WR_SEND, 0, SIZE);
    COMPLETES(side.send_cq, IBV_WC_SUCCESS);
    fault(arguments[0]);
    for (int i = 1; i < MESSAGES; i++) post(&side, IBV_WR_SEND, i * SIZE, SIZE);
    NO_COMPLETION(side.send_cq, 30);
    fault(arguments[1]);
    for (int i = 1; i < MESSAGES; i++) CHECK_EQ(COMPLETES(side.send_cq, IBV_WC_SUCCESS).wr_id, i + 1);
    CHECK_EQ(state_of(side.qp), IBV_QPS_RTS);
    tell(peer, "", 1);
    reap(pid);
}

/* Arguments: a fault, and the QP's timeout attribute. */
CASE(outage) {
    struct side side;
    int timeout = atoi(arguments[1]);
    connect_to_receiver(&side, timeout, NULL);
    writes(&side, IBV_WC_SUCCESS);
    fault(arguments[0]);
    double start = now_ms();
    post(&side, IBV_WR_SEND, 0, SIZE);
    post(&side, IBV_WR_SEND, 0, SIZE);
    COMPLETES(side.send_cq, IBV_WC_RETRY_EXC_ERR);
    CHECK(now_ms() - start >= (side.attr.retry_cnt + 1) * 4.096e-3 * (1 << timeout));
    COMPLETES(side.send_cq, IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(state_of(side.qp), IBV_QPS_ERR);
}

CASE(lid_change) {
    struct side a, b;
    impatient_pair(&a, &b);
    fault("lid node1 0x77");
    CHECK_EQ(RAISES(a.context, IBV_EVENT_LID_CHANGE).element.port_num, 1);
    port_file_reads("lid", "0x77");
    OK(system("rdma link | grep -q ' lid 119 '"));
    writes(&a, IBV_WC_RETRY_EXC_ERR);
    impatient_pair(&a, &b);
    CHECK_EQ(a.port.lid, 0x77);
}

CASE(gid_change) {
    struct side a, b;
    impatient_pair(&a, &b);
    fault("gid node1 3 198.51.100.9");
    CHECK_EQ(RAISES(a.context, IBV_EVENT_GID_CHANGE).element.port_num, 1);
    port_file_reads("gids/3", "0000:0000:0000:0000:0000:ffff:c633:6409");
    writes(&a, IBV_WC_RETRY_EXC_ERR);
    impatient_pair(&a, &b);
    CHECK_EQ(a.self.gid.raw[15], 9);

    fault("gid node1 2 none --for 1ms");
    RAISES(a.context, IBV_EVENT_GID_CHANGE);
    RAISES(a.context, IBV_EVENT_GID_CHANGE);
    port_file_reads("gids/2", "0000:0000:0000:0000:0000:ffff:c633:6401");
    port_file_reads("gid_attrs/types/2", "IB/RoCE v1");
}

CASE(pkey_change) {
    struct side side;
    __be16 pkey;
    connect_to_receiver(&side, 7, NULL);
    writes(&side, IBV_WC_SUCCESS);
    fault("pkey node1 0 0x8001");
    CHECK_EQ(RAISES(side.context, IBV_EVENT_PKEY_CHANGE).element.port_num, 1);
    port_file_reads("pkeys/0", "0x8001");
    OK(ibv_query_pkey(side.context, 1, 0, &pkey));
    CHECK_EQ(be16toh(pkey), 0x8001);
    writes(&side, IBV_WC_RETRY_EXC_ERR);
}

/* Argument: what a destructor must return. */
CASE(removal) {
    struct side a, b;
    int expected = atoi(arguments[0]);
    impatient_pair(&a, &b);
    fault("remove node1");
    RAISES(a.context, IBV_EVENT_DEVICE_FATAL);
    REFUSED(ibv_alloc_pd(a.context), EIO);
    CHECK_EQ(ibv_destroy_qp(a.qp), expected);
    CHECK_EQ(ibv_dereg_mr(a.mr), expected);
    CHECK_EQ(ibv_destroy_cq(a.send_cq), expected);
    CHECK_EQ(ibv_dealloc_pd(a.pd), expected);
    OK(ibv_close_device(a.context));

    fault("add node1");
    REFUSED(ibv_alloc_pd(b.context), EIO);
    impatient_pair(&a, &b);
    close_side(&a);
}

/* Argument: rnr_retry. The receive is posted once the standard input has ended. */
CASE(late_receive) {
    struct side a, b;
    open_pair(&a, &b);
    aim_pair(&a, &b, IBV_QPT_RC);
    a.attr.rnr_retry = atoi(arguments[0]);
    start_pair(&a, &b);
    post(&a, IBV_WR_SEND, 0, SIZE);
    char token;
    CHECK_EQ(read(STDIN_FILENO, &token, 1), 0);
    struct ibv_wc wc;
    if (!poll_within(a.send_cq, &wc, a.attr.rnr_retry ? 30 : DEADLINE_MS)) {
        post_recv(&b, 0, SIZE);
        wc = COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    }
    printf("status %d, %s\n", wc.status, state_of(a.qp) == IBV_QPS_ERR ? "ERR" : "RTS");
}

static int errno_unless(const void *made) { return made ? 0 : errno; }

/* The second of three calls must fail. */
#define SECOND_FAILS(verb, call) ({ \
    fault("fail-verb node1 " verb " EXDEV --nth 2"); \
    for (int nth = 1; nth <= 3; nth++) { \
        note("call %d", nth); \
        CHECK_EQ(call, nth == 2 ? EXDEV : 0); \
    } })

CASE(nth_verb) {
    struct side a, b;
    struct ibv_device_attr device;
    struct ibv_qp_attr timer = {.min_rnr_timer = 2};
    pair(&a, &b, IBV_QPT_RC);
    struct request write = request(&a, IBV_WR_RDMA_WRITE, 0, SIZE);
    fault("fail-verb node2 alloc_pd EIO");
    SECOND_FAILS("open_device", errno_unless(ibv_open_device(a.context->device)));
    SECOND_FAILS("query_device", ibv_query_device(a.context, &device));
    SECOND_FAILS("query_port", ibv_query_port(a.context, 1, &a.port));
    SECOND_FAILS("alloc_pd", errno_unless(ibv_alloc_pd(a.context)));
    SECOND_FAILS("reg_mr", errno_unless(ibv_reg_mr(a.pd, a.buffer, SIZE, 0)));
    SECOND_FAILS("create_comp_channel", errno_unless(ibv_create_comp_channel(a.context)));
    SECOND_FAILS("create_cq", errno_unless(ibv_create_cq(a.context, 1, NULL, NULL, 0)));
    SECOND_FAILS("create_qp", errno_unless(ibv_create_qp_ex(a.context, &a.init)));
    SECOND_FAILS("modify_qp", ibv_modify_qp(a.qp, &timer, IBV_QP_MIN_RNR_TIMER));
    SECOND_FAILS("req_notify_cq", ibv_req_notify_cq(a.recv_cq, 0));
    SECOND_FAILS("post_recv", submit_recv(&b, span(&b, 0, SIZE)));
    SECOND_FAILS("post_send", submit(&a, &write));

    struct ibv_wc wc;
    fault("fail-verb node1 poll_cq EIO --nth 1");
    EVENTUALLY(ibv_poll_cq(a.send_cq, 1, &wc) < 0);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    NO_COMPLETION(a.send_cq, 0);

    fault("fail-verb node1 destroy_qp EBUSY --nth 1");
    CHECK_EQ(ibv_destroy_qp(a.qp), EBUSY);
    writes(&a, IBV_WC_SUCCESS);
    OK(ibv_destroy_qp(a.qp));
}

/* For `fail-request node1 REM_ACCESS_ERR --nth 3`. */
CASE(third_request) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    fill(a.buffer, 4 * SIZE, 1);
    for (int i = 0; i < 4; i++) post(&a, IBV_WR_RDMA_WRITE, i * SIZE, SIZE);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    CHECK_EQ(COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR).wr_id, 3);
    COMPLETES(a.send_cq, IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(state_of(a.qp), IBV_QPS_ERR);
    CHECK(is_filled(b.buffer, 2 * SIZE, 1) && is_zero(b.buffer + 2 * SIZE, 2 * SIZE));
    impatient_pair(&a, &b);
}

/* Sends datagrams numbered from 1 to the argument, and prints those that arrive. */
CASE(datagrams) {
    struct side a, b;
    uint32_t count = atoi(arguments[0]);
    struct ibv_send_wr list[200], *bad;
    CHECK(count <= COUNT(list));
    open_pair(&a, &b);
    a.init.cap.max_send_wr = b.init.cap.max_recv_wr = count;
    aim_pair(&a, &b, IBV_QPT_UD);
    start_pair(&a, &b);
    for (uint32_t i = 0; i < count; i++) {
        post_recv(&b, 0, 40);
        list[i] = request(&a, IBV_WR_SEND_WITH_IMM, 0, 0).wr;
        list[i].num_sge = 0;
        list[i].imm_data = i + 1;
        list[i].next = i + 1 < count ? &list[i + 1] : NULL;
    }
    OK(ibv_post_send(a.qp, list, &bad));
    for (uint32_t i = 0; i < count; i++) COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    for (struct ibv_wc wc; poll_within(b.recv_cq, &wc, 100);) printf("%u ", wc.imm_data);
}

/* Prints what arrives of a buffer that is overwritten straight after the post. */
CASE(early_reuse) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    writes(&a, IBV_WC_SUCCESS);
    for (int is_inline = 0; is_inline <= 1; is_inline++) {
        struct request send = request(&a, IBV_WR_SEND, 0, 4);
        send.wr.send_flags |= is_inline ? IBV_SEND_INLINE : 0;
        post_recv(&b, 0, 4);
        if (arguments[0]) fault(arguments[0]);
        memcpy(a.buffer, "old", 4);
        OK(submit(&a, &send));
        memcpy(a.buffer, "new", 4);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
        printf("%s: %s\n", is_inline ? "inline" : "gathered", b.buffer);
    }
}

/* Argument: the supervisor's pid. */
CASE(fast_path_returns) {
    struct side a, b;
    impatient_pair(&a, &b);
    fault("delay all 1ms");
    writes(&a, IBV_WC_SUCCESS);
    fault("clear");
    fault("fail-verb all post_recv EIO --nth 1");
    CHECK_EQ(submit_recv(&b, span(&b, 0, 8)), EIO);
    writes(&a, IBV_WC_SUCCESS);
    CHECK_EQ(state_of(a.qp), IBV_QPS_RTS);
    OK(kill(atoi(arguments[0]), SIGSTOP));
    for (int i = 0; i < 100; i++) {
        post_recv(&b, 0, 8);
        post(&a, IBV_WR_SEND, 0, 8);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    }
    OK(kill(atoi(arguments[0]), SIGCONT));
}

/* Argument: the supervisor's pid. */
CASE(supervisor_dies) {
    struct side a, b;
    struct ibv_async_event event;
    struct ibv_cq *cq;
    struct ibv_wc wc;
    void *cookie;
    impatient_pair(&a, &b);
    OK(ibv_req_notify_cq(a.send_cq, 0));
    post(&a, IBV_WR_SEND, 0, SIZE);
    OK(kill(atoi(arguments[0]), SIGKILL));
    RAISES(a.context, IBV_EVENT_DEVICE_FATAL);
    CHECK(ibv_get_async_event(a.context, &event) && errno == EIO);
    CHECK(ibv_get_cq_event(a.channel, &cq, &cookie));
    for (double end = now_ms() + DEADLINE_MS; ibv_poll_cq(a.send_cq, 1, &wc) >= 0;) CHECK(now_ms() < end);
    REFUSED(ibv_alloc_pd(a.context), EIO);
    CHECK_EQ(ibv_destroy_qp(a.qp), EIO);
    OK(ibv_close_device(a.context));
}
