/* Mistakes for --explain, --trace and --strict to find, and the correct code that is closest to each. */
#include "rig.h"

#include <signal.h>

enum { SIZE = 1024 };

static struct side a, b;

/* With the argument `mended`, a case does `step` in time. Otherwise it does the misuse first. */
#define IN_EITHER_ORDER(step, misuse) ({ \
    if (arguments[0]) { step; misuse; } else { misuse; step; } \
    close_side(&a); \
    close_side(&b); })

static void deregister(struct side *side) {
    OK(ibv_dereg_mr(side->mr));
    side->mr = NULL;
}

static void post_unsignalled(enum ibv_wr_opcode opcode) {
    struct request made = request(&a, opcode, 0, SIZE);
    made.wr.send_flags = 0;
    OK(submit(&a, &made));
}

CASE(changed_buffer) {
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_RDMA_WRITE, 0, SIZE);
    IN_EITHER_ORDER(COMPLETES(a.send_cq, IBV_WC_SUCCESS), a.buffer[SIZE - 1]++);
}

ROLE(idle_peer) {
    open_side(&b, NULL);
    connect_over(parent, &b, IBV_QPT_RC);
    meet(parent);
    close_side(&b);
}

CASE(changed_unsignalled_buffer) {
    pid_t pid;
    int peer = spawn("node2", "idle_peer", &pid);
    open_side(&a, NULL);
    open_side(&b, NULL);
    connect_over(peer, &a, IBV_QPT_RC);
    post_unsignalled(IBV_WR_RDMA_WRITE);
    IN_EITHER_ORDER((post(&a, IBV_WR_RDMA_WRITE, SIZE, 8), COMPLETES(a.send_cq, IBV_WC_SUCCESS)), a.buffer[0]++);
    meet(peer);
    reap(pid);
}

CASE(deregistered_under_send) {
    pair(&a, &b, IBV_QPT_RC);
    post(&a, IBV_WR_RDMA_READ, 0, SIZE);
    IN_EITHER_ORDER(COMPLETES(a.send_cq, IBV_WC_SUCCESS), deregister(&a));
}

CASE(deregistered_under_receive) {
    pair(&a, &b, IBV_QPT_RC);
    post_recv(&b, 0, SIZE);
    IN_EITHER_ORDER(move_to(&b, IBV_QPS_ERR), deregister(&b));
}

CASE(destroyed_address_handle) {
    pair(&a, &b, IBV_QPT_UD);
    post(&a, IBV_WR_SEND, 0, 8);
    IN_EITHER_ORDER(COMPLETES(a.send_cq, IBV_WC_SUCCESS), (OK(ibv_destroy_ah(a.ah)), a.ah = NULL));
}

/* An inline send is copied at once, and an answer proves that an unsignalled send has ended. */
CASE(lawful_reuse) {
    pair(&a, &b, IBV_QPT_RC);
    struct request copied = request(&a, IBV_WR_RDMA_WRITE, 0, 8);
    copied.wr.send_flags |= IBV_SEND_INLINE;
    OK(submit(&a, &copied));
    a.buffer[0]++;
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);

    post_recv(&a, SIZE, 8);
    post_recv(&b, 0, SIZE);
    post_unsignalled(IBV_WR_SEND);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    post(&b, IBV_WR_SEND, 0, 8);
    COMPLETES(a.recv_cq, IBV_WC_SUCCESS);
    a.buffer[0]++;
    post(&a, IBV_WR_RDMA_WRITE, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    close_side(&a);
    close_side(&b);
}

CASE(leak) {
    pair(&a, &b, IBV_QPT_RC);
    close_side(&b);
}

CASE(repeated_refusal) {
    open_side(&a, NULL);
    make_qp(&a, IBV_QPT_RC);
    for (int i = 0; i < 50; i++) CHECK_EQ(submit_recv(&a, span(&a, 0, 8)), EINVAL);
}

CASE(write_past_the_region) {
    pair(&a, &b, IBV_QPT_RC);
    a.peer.buffer += BUFFER_SIZE - 8;
    post(&a, IBV_WR_RDMA_WRITE, 0, 9);
    COMPLETES(a.send_cq, IBV_WC_REM_ACCESS_ERR);
}

CASE(dropped_datagrams) {
    pair(&a, &b, IBV_QPT_UD);
    post(&a, IBV_WR_SEND, 0, 8);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    post_recv(&b, 0, SIZE);
    struct request stranger = request(&a, IBV_WR_SEND, 0, 8);
    stranger.wr.wr.ud.remote_qkey = 0x2222;
    OK(submit(&a, &stranger));
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    NO_COMPLETION(b.recv_cq, 0);
}

/* Writes 100 times, and then kills the process that the argument names (0: none) and itself. */
CASE(crash) {
    pair(&a, &b, IBV_QPT_RC);
    for (int i = 0; i < 100; i++) {
        post(&a, IBV_WR_RDMA_WRITE, 0, SIZE);
        COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    }
    if (atoi(arguments[0])) OK(kill(atoi(arguments[0]), SIGKILL));
    raise(SIGKILL);
}

/* Buffers change before their sends are polled: by a message from the peer, and then after word of arrival. */
ROLE(answered_sends) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    post_recv(&a, 0, 1000), post_recv(&b, 2000, 1000);
    fill(b.buffer, 1000, 1);
    post(&a, IBV_WR_SEND, 0, 1000), post(&b, IBV_WR_SEND, 0, 1000);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS), COMPLETES(b.send_cq, IBV_WC_SUCCESS);
    COMPLETES(a.recv_cq, IBV_WC_SUCCESS), COMPLETES(b.recv_cq, IBV_WC_SUCCESS);

    post_recv(&b, 2000, 1000);
    post(&a, IBV_WR_SEND, 4000, 1000);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    fill(a.buffer + 4000, 1000, 2);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    close_side(&a), close_side(&b);
}
