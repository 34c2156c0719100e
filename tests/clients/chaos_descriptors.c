/* Verbs when this process, or the supervisor, has few descriptors left. */
#include "rig.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

/* When a device file fails to open, libibverbs looks in /dev/char and leaves that errno. */
static bool is_shortage(int error) { return error == EMFILE || error == ENOENT; }

static void set_limit(rlim_t soft) {
    struct rlimit limit;
    OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = soft;
    OK(setrlimit(RLIMIT_NOFILE, &limit));
}

CASE(opening_a_device_at_the_limit_fails_and_leaks_nothing) {
    struct ibv_device *device = *MADE(ibv_get_device_list(NULL));
    OK(ibv_close_device(MADE(ibv_open_device(device))));
    int used = open_descriptors(), first_free = dup(0), spare = 0;
    OK(close(first_free));
    for (;; spare++) {
        note("%d spare", spare);
        set_limit(first_free + spare);
        struct ibv_context *context = ibv_open_device(device);
        if (context) break;
        CHECK(is_shortage(errno));
        CHECK_EQ(open_descriptors(), used);
    }
    CHECK(spare > 0);
}

/* Linux also holds the descriptors that all of a user's processes have in flight against the sender's limit. */
CASE(descriptors_in_flight_are_a_shortage_too) {
    struct ibv_device *device = *MADE(ibv_get_device_list(NULL));
    struct ibv_context *context = MADE(ibv_open_device(device));
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    struct {
        struct cmsghdr head;
        int copies_of_stdin[32];
    } rights = {{sizeof rights, SOL_SOCKET, SCM_RIGHTS}};
    OK(sendmsg(ends[0], &(struct msghdr){.msg_control = &rights, .msg_controllen = sizeof rights}, 0));
    set_limit(COUNT(rights.copies_of_stdin) - 1);
    REFUSED(ibv_create_comp_channel(context), EMFILE);
    OK(ibv_dealloc_pd(MADE(ibv_alloc_pd(context))));
    OK(close(ends[1]));
}

CASE(sending_at_the_limit_needs_no_descriptor) {
    for (int spare = 0; spare < 5; spare++) {
        struct side a, b;
        note("%d spare", spare);
        set_limit(1024);
        int before = open_descriptors();
        pair(&a, &b, IBV_QPT_RC);
        int taken[1024], count = 0;
        while ((taken[count] = dup(0)) >= 0) count++;
        REFUSED(ibv_create_comp_channel(a.context), EMFILE);
        for (int i = 0; i < spare; i++) close(taken[--count]);
        send_checked(&a, &b, 5000, spare);
        while (count) close(taken[--count]);
        close_side(&a);
        close_side(&b);
        CHECK_EQ(open_descriptors(), before);
    }
}

CASE(verbs_that_need_no_descriptor_on_linux_need_none) {
    struct side a, b;
    open_pair(&a, &b);
    set_limit(64);
    while (dup(0) >= 0) {}
    OK(ibv_query_port(a.context, 1, &a.port));
    OK(ibv_dereg_mr(MADE(ibv_reg_mr(a.pd, a.buffer, 64, FULL_ACCESS))));
    OK(ibv_destroy_cq(MADE(ibv_create_cq(a.context, 16, NULL, NULL, 0))));
    aim_pair(&a, &b, IBV_QPT_RC);
    start_pair(&a, &b);
    send_checked(&a, &b, 5000, 1);
    close_side(&a);
    close_side(&b);
}

/* For a supervisor with a low limit. Each filler has the same limit, so it takes several to fill the supervisor. */
ROLE(filler) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
    int channels = 0;
    while (context && channels < 16 && ibv_create_comp_channel(context)) channels++;
    /* Discovery needs the supervisor too, and ends with an empty list. */
    int error = channels == 16 ? 0 : devices && *devices ? errno : EMFILE;
    if (error) fputs("refused\n", stderr);
    tell(parent, &error, sizeof error);
    readable_within(parent, DEADLINE_MS);
}

ROLE(fill_the_supervisor) {
    struct side a, b;
    pid_t pids[32];
    int sockets[COUNT(pids)], refusals = 0, count = 0, error;
    pair(&a, &b, IBV_QPT_RC);
    for (; refusals < 3; count++) {
        CHECK(count < COUNT(pids));
        sockets[count] = spawn(NULL, "filler", &pids[count]);
        hear(sockets[count], &error, sizeof error);
        if (error) CHECK(is_shortage(error)), refusals++;
    }
    send_checked(&a, &b, 5000, 1);
    while (count--) close(sockets[count]), reap(pids[count]);
    pair(&a, &b, IBV_QPT_RC);
    send_checked(&a, &b, 5000, 2);
}

/* Keeps asking for descriptors of the supervisor, and says when it was first refused. */
ROLE(hoarder) {
    struct ibv_context *context = open_device(NULL);
    meet(parent);
    meet(parent);
    while (ibv_create_comp_channel(context)) {}
    tell(parent, "!", 1);
    while (!readable_within(parent, 0)) ibv_create_comp_channel(context);
}

ROLE(stand_by) {
    struct side a, b;
    pid_t pids[8];
    int sockets[COUNT(pids)];
    char refused;
    pair(&a, &b, IBV_QPT_RC);
    for (int i = 0; i < COUNT(pids); i++) meet(sockets[i] = spawn(NULL, "hoarder", &pids[i]));
    EACH(socket, sockets) meet(*socket);
    EACH(socket, sockets) hear(*socket, &refused, 1);
    for (int round = 0; round < 300; round++) OK(ibv_dealloc_pd(MADE(ibv_alloc_pd(a.context))));
    send_checked(&a, &b, 5000, 1);
    EACH(socket, sockets) tell(*socket, "!", 1);
    EACH(pid, pids) reap(*pid);
}
