/* One context that talks to more contexts than its descriptor limit would let it attach to. */
#include "rig.h"

#include <sys/resource.h>

enum { PEERS = 100, LIMIT = 64, LENGTH = 5000 };

ROLE(peers) {
    static struct side sides[PEERS];
    EACH(side, sides) {
        open_side(side, NULL);
        connect_over(parent, side, IBV_QPT_RC);
        post_recv(side, 0, LENGTH);
    }
    EACH(side, sides) {
        COMPLETES(side->recv_cq, IBV_WC_SUCCESS);
        CHECK(is_filled(side->buffer, LENGTH, side - sides));
        meet(parent);
    }
    meet(parent);
}

CASE(every_peer_is_reached) {
    static struct side own, sides[PEERS];
    pid_t pid;
    int socket = spawn("node2", "peers", &pid);
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    open_side(&own, NULL);
    EACH(side, sides) {
        *side = own;
        connect_over(socket, side, IBV_QPT_RC);
    }
    EACH(side, sides) {
        fill(own.buffer, LENGTH, side - sides);
        post(side, IBV_WR_SEND, 0, LENGTH);
        COMPLETES(own.send_cq, IBV_WC_SUCCESS);
        meet(socket);
        memset(own.buffer, 0, LENGTH);
        post(side, IBV_WR_RDMA_READ, 0, LENGTH);
        COMPLETES(own.send_cq, IBV_WC_SUCCESS);
        CHECK(is_filled(own.buffer, LENGTH, side - sides));
    }
    meet(socket);
    reap(pid);
    for (int i = 0; i < LIMIT / 2; i++) CHECK(dup(0) >= 0);
}
