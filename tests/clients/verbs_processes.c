/* What takes more than one process: passive targets, XRC, atomics on shared memory, fork and exec. */
#include "rig.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* Posts a receive, calls no verb until it is told to, and then finds what use_target() has left. */
ROLE(target) {
    struct side b;
    open_side(&b, NULL);
    fill(b.buffer + 8192, 8192, 2);
    connect_over(parent, &b, IBV_QPT_RC);
    post_recv(&b, 20000, 1000);
    meet(parent);
    meet(parent);
    CHECK(is_filled(b.buffer, 8192, 1) && *(uint64_t *)(b.buffer + 30000) == 1);
    COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(b.buffer + 20000, 1000, 1));
}

static int connect_to_target(struct side *a, const char *node, pid_t *pid) {
    int socket = spawn(node, "target", pid);
    open_side(a, NULL);
    connect_over(socket, a, IBV_QPT_RC);
    meet(socket);
    return socket;
}

static void use_target(struct side *a) {
    fill(a->buffer, 8192, 1);
    post(a, IBV_WR_RDMA_WRITE, 0, 8192);
    post(a, IBV_WR_RDMA_READ, 8192, 8192);
    post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 30000, 8);
    post(a, IBV_WR_SEND, 0, 1000);
    for (int i = 0; i < 4; i++) COMPLETES(a->send_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(a->buffer + 8192, 8192, 2));
}

CASE(a_target_that_calls_no_verb_is_served) {
    struct side a;
    pid_t pid;
    int socket = connect_to_target(&a, "node2", &pid);
    use_target(&a);
    meet(socket);
    reap(pid);
}

CASE(a_stopped_target_is_served) {
    struct side a;
    pid_t pid;
    int socket = connect_to_target(&a, NULL, &pid), status;
    OK(kill(pid, SIGSTOP));
    CHECK(waitpid(pid, &status, WUNTRACED) == pid && WIFSTOPPED(status));
    use_target(&a);
    OK(kill(pid, SIGCONT));
    meet(socket);
    reap(pid);
}

static void exchange(struct side *a, struct side *b, unsigned seed) {
    fill(a->buffer, 5000, seed);
    post_recv(b, 0, 5000);
    post(a, IBV_WR_SEND, 0, 5000);
    COMPLETES(a->send_cq, IBV_WC_SUCCESS);
    COMPLETES(b->recv_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(b->buffer, 5000, seed));
}

CASE(a_connection_outlives_fork_and_system) {
    for (int prepared = 1; prepared >= 0; prepared--) {
        pid_t pid = fork();
        if (pid) {
            reap(pid);
            continue;
        }
        struct side a, b;
        if (prepared) OK(ibv_fork_init());
        pair(&a, &b, IBV_QPT_RC);
        exchange(&a, &b, 1);
        CHECK_EQ(system("exit 3"), 3 << 8);
        exchange(&a, &b, 2);
        if (!(pid = fork())) exit(ibv_close_device(b.context));
        reap(pid);
        exchange(&a, &b, 3);
        exit(0);
    }
}

CASE(a_child_does_not_see_what_arrives_after_the_fork) {
    struct side a, b;
    int ends[2];
    pair(&a, &b, IBV_QPT_RC);
    exchange(&a, &b, 1);
    OK(pipe(ends));
    pid_t pid = fork();
    if (!pid) _exit(read(ends[0], &(char){0}, 1) != 1 || !is_filled(b.buffer, 5000, 1));
    exchange(&a, &b, 2);
    CHECK_EQ(write(ends[1], "", 1), 1);
    reap(pid);
}

CASE(a_child_can_open_the_device_for_itself) {
    struct side a, b;
    pair(&a, &b, IBV_QPT_RC);
    pid_t pid = fork();
    if (!pid) pair(&a, &b, IBV_QPT_RC);
    exchange(&a, &b, pid);
    if (!pid) exit(0);
    reap(pid);
}

/* A daemon that changes its user is in this state, as Ceph's are. */
CASE(a_process_that_is_not_dumpable_can_use_the_device) {
    struct side a, b;
    OK(prctl(PR_SET_DUMPABLE, 0));
    pair(&a, &b, IBV_QPT_RC);
    exchange(&a, &b, 1);
    CHECK_EQ(prctl(PR_GET_DUMPABLE), 0);
}

enum { ADDERS = 3, ADDITIONS = 300 };

/* The ranks of one MPI node each register a shared window, at their own address. */
CASE(atomics_from_several_processes_lose_no_update) {
    int file = memfd_create("word", 0);
    OK(ftruncate(file, 4096));
    pid_t adders[ADDERS];
    uint64_t *word = NULL;
    EACH(pid, adders) {
        word = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if ((*pid = fork())) continue;
        struct side a, b;
        pair(&a, &b, IBV_QPT_RC);
        a.peer.buffer = (uintptr_t)word, a.peer.rkey = MADE(ibv_reg_mr(b.pd, word, 8, FULL_ACCESS))->rkey;
        __atomic_add_fetch(&word[1], 1, __ATOMIC_SEQ_CST);
        EVENTUALLY(__atomic_load_n(&word[1], __ATOMIC_SEQ_CST) == ADDERS);
        for (int done = 0; done < ADDITIONS; done += 10) {
            for (int i = 0; i < 10; i++) post(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 8);
            for (int i = 0; i < 10; i++) COMPLETES(a.send_cq, IBV_WC_SUCCESS);
        }
        exit(0);
    }
    EACH(pid, adders) reap(*pid);
    CHECK_EQ(*word, ADDERS * ADDITIONS);
}

static struct ibv_xrcd *open_domain(struct side *side, const char *path, int flags) {
    int file = open(path, O_CREAT | O_RDONLY, 0600);
    CHECK(file >= 0);
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags};
    return ibv_open_xrcd(side->context, &attr);
}

/* Joins a domain with an SRQ that has one receive, and returns the SRQ's number. */
static uint32_t join_domain(struct side *side, const char *path) {
    side->init.xrcd = MADE(open_domain(side, path, O_CREAT));
    side->init.comp_mask = IBV_QP_INIT_ATTR_XRCD;
    struct ibv_srq_init_attr_ex attr = {.attr = {4, 1}, .srq_type = IBV_SRQT_XRC, .pd = side->pd, .cq = side->recv_cq};
    attr.xrcd = side->init.xrcd;
    attr.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    side->init.srq = MADE(ibv_create_srq_ex(side->context, &attr));
    post_recv(side, 0, 1000);
    uint32_t number;
    OK(ibv_get_srq_num(side->init.srq, &number));
    return number;
}

static void post_xrc(struct side *side, enum ibv_wr_opcode opcode, size_t offset, uint32_t srq) {
    struct request r = request(side, opcode, offset, 1000);
    r.wr.qp_type.xrc.remote_srqn = srq;
    OK(submit(side, &r));
}

/* Makes the domain's receiving QP, takes a message, and leaves. */
ROLE(xrc_creator) {
    struct side b;
    open_side(&b, NULL);
    uint32_t srq = join_domain(&b, "domain");
    connect_over(parent, &b, IBV_QPT_XRC_RECV);
    tell(parent, &srq, sizeof srq);
    CHECK_EQ(COMPLETES(b.recv_cq, IBV_WC_SUCCESS).qp_num, b.self.qpn);
    CHECK(is_filled(b.buffer, 1000, 1));
}

/* Opens that QP, which keeps it alive, and takes a write and a message. */
ROLE(xrc_joiner) {
    struct side c;
    open_side(&c, NULL);
    uint32_t srq = join_domain(&c, "domain");
    struct ibv_qp_open_attr attr = {.xrcd = c.init.xrcd, .qp_type = IBV_QPT_XRC_RECV};
    attr.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    hear(parent, &attr.qp_num, sizeof attr.qp_num);
    c.qp = MADE(ibv_open_qp(c.context, &attr));
    tell(parent, &srq, sizeof srq);
    tell(parent, &c.self, sizeof c.self);
    COMPLETES(c.recv_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(c.buffer, 2000, 1));
    CHECK_EQ(ibv_close_xrcd(c.init.xrcd), EBUSY);
    meet(parent);
    CHECK(RAISES(c.context, IBV_EVENT_QP_REQ_ERR).element.qp == c.qp);
    OK(ibv_destroy_qp(c.qp) || ibv_destroy_srq(c.init.srq) || ibv_close_xrcd(c.init.xrcd));
}

CASE(one_xrc_connection_reaches_every_process_of_a_domain) {
    struct side a;
    pid_t creator, joiner;
    uint32_t first, second;
    int to_creator = spawn("node2", "xrc_creator", &creator), to_joiner = spawn("node2", "xrc_joiner", &joiner);
    open_side(&a, NULL);
    connect_over(to_creator, &a, IBV_QPT_XRC_SEND);
    hear(to_creator, &first, sizeof first);
    tell(to_joiner, &a.peer.qpn, sizeof a.peer.qpn);
    hear(to_joiner, &second, sizeof second);
    hear(to_joiner, &a.peer, sizeof a.peer);
    fill(a.buffer, 2000, 1);
    post_xrc(&a, IBV_WR_SEND, 0, first);
    COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    reap(creator);
    post_xrc(&a, IBV_WR_RDMA_WRITE, 1000, second);
    post_xrc(&a, IBV_WR_SEND, 0, second);
    for (int i = 0; i < 2; i++) COMPLETES(a.send_cq, IBV_WC_SUCCESS);
    meet(to_joiner);
    post_xrc(&a, IBV_WR_SEND, 0, second + 1000);
    COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
    reap(joiner);
}

CASE(xrc_domains_are_named_by_files_and_kept_apart) {
    struct side a, b, stranger;
    open_pair(&a, &b);
    stranger = b;
    REFUSED(open_domain(&b, "first", 0), EAGAIN);
    join_domain(&b, "first");
    REFUSED(open_domain(&b, "first", O_CREAT | O_EXCL), EINVAL);
    uint32_t foreign = join_domain(&stranger, "second");
    make_qp(&a, IBV_QPT_XRC_SEND);
    make_qp(&b, IBV_QPT_XRC_RECV);
    aim(&a, &b.self);
    aim(&b, &a.self);
    start_pair(&a, &b);
    post_xrc(&a, IBV_WR_SEND, 0, foreign);
    COMPLETES(a.send_cq, IBV_WC_REM_INV_REQ_ERR);
    NO_COMPLETION(stranger.recv_cq, 0);
}

/* From here on, any system call but an exit kills the process with SIGSYS. */
static void forbid_system_calls(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}));
}

enum { MESSAGES = 1000 };

/* Sends a number, and takes its completion without an empty poll: a long run of those yields the CPU. */
static void send_number(struct side *side, uint64_t number, unsigned flags) {
    struct ibv_wc wc;
    *(uint64_t *)side->buffer = number;
    struct request r = request(side, IBV_WR_SEND, 0, 8);
    r.wr.send_flags |= flags;
    OK(submit(side, &r));
    CHECK(ibv_poll_cq(side->send_cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
}

/* Both ends warm up. Then, under the filter, each sends its messages, waits for the other's, and takes them. */
static void talk_silently(int socket) {
    struct side side;
    struct ibv_wc wc;
    open_side(&side, NULL);
    side.init.cap.max_recv_wr = MESSAGES + 1;
    side.init.recv_cq = side.recv_cq = MADE(ibv_create_cq(side.context, MESSAGES + 1, NULL, NULL, 0));
    connect_over(socket, &side, IBV_QPT_RC);
    uint64_t *numbers = (uint64_t *)side.buffer + 1;
    for (int i = 0; i <= MESSAGES; i++) post_recv(&side, 8 + 8 * i, 8);
    int file = open("progress", O_CREAT | O_RDWR, 0600);
    OK(ftruncate(file, sizeof(int)));
    int *finished = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    /* The supervisor looks at a QP after each change, and has done so by the time that it serves a new file. */
    open_device(NULL);
    meet(socket);
    post(&side, IBV_WR_SEND, 0, 8);
    COMPLETES(side.send_cq, IBV_WC_SUCCESS);
    COMPLETES(side.recv_cq, IBV_WC_SUCCESS);
    meet(socket);
    alarm(DEADLINE_MS / 1000);

    forbid_system_calls();
    for (int i = 1; i <= MESSAGES; i++) send_number(&side, i, i % 2 ? IBV_SEND_INLINE : 0);
    __atomic_add_fetch(finished, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(finished, __ATOMIC_SEQ_CST) < 2) continue;
    for (unsigned i = 1; i <= MESSAGES; i++) {
        CHECK(ibv_poll_cq(side.recv_cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS && numbers[i] == i);
        post_recv(&side, 0, 8);
    }
    _exit(0);
}

ROLE(pong_without_system_calls) { talk_silently(parent); }

ROLE(ping_without_system_calls) {
    pid_t pong, ping;
    int socket = spawn("node2", "pong_without_system_calls", &pong);
    if (!(ping = fork())) talk_silently(socket);
    reap(ping);
    reap(pong);
}
