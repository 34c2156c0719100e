/* The rig for test cases on stock libibverbs: see rig.h. */
#include "rig.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

enum { CASE_SECONDS = 50, ROCE_V2_IPV4 = 3 };

static struct entry {
    const char *name;
    void (*body)(void);
    bool role;
} entries[256];
static size_t entry_count;
static const char *running = "";
static char last_note[200];
char **arguments;
int parent = -1;

void rig_register(const char *name, void (*body)(void), bool role) {
    CHECK(entry_count < COUNT(entries));
    entries[entry_count++] = (struct entry){name, body, role};
}

void note(const char *format, ...) {
    va_list list;
    va_start(list, format);
    vsnprintf(last_note, sizeof last_note, format, list);
    va_end(list);
}

void rig_fail(const char *file, int line, const char *format, ...) {
    char text[500];
    va_list list;
    va_start(list, format);
    vsnprintf(text, sizeof text, format, list);
    va_end(list);
    fprintf(stderr, "%s:%d: %s [%s]: %s\n", file, line, running, last_note, text);
    fflush(NULL);
    _exit(1);
}

struct ibv_context *open_device(const char *name) {
    struct ibv_device **list = MADE(ibv_get_device_list(NULL)), **device = list;
    while (*device && name && strcmp(ibv_get_device_name(*device), name)) device++;
    if (!*device) FAIL("no device %s", name ? name : "at all");
    struct ibv_context *context = MADE(ibv_open_device(*device));
    ibv_free_device_list(list);
    return context;
}

void open_side(struct side *side, const char *device) {
    *side = (struct side){.context = open_device(device)};
    OK(ibv_query_port(side->context, 1, &side->port));
    side->pd = MADE(ibv_alloc_pd(side->context));
    side->channel = MADE(ibv_create_comp_channel(side->context));
    side->send_cq = MADE(ibv_create_cq(side->context, 256, side, side->channel, 0));
    side->recv_cq = MADE(ibv_create_cq(side->context, 256, side, side->channel, 0));
    side->buffer = mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(side->buffer != MAP_FAILED);
    bool iwarp = side->context->device->transport_type == IBV_TRANSPORT_IWARP;
    bool roce = !iwarp && side->port.link_layer == IBV_LINK_LAYER_ETHERNET;
    side->mr = MADE(ibv_reg_mr(side->pd, side->buffer, BUFFER_SIZE, FULL_ACCESS | IBV_ACCESS_MW_BIND));
    side->init = (struct ibv_qp_init_attr_ex){
        .send_cq = side->send_cq,
        .recv_cq = side->recv_cq,
        .cap = {.max_send_wr = 16, .max_recv_wr = 16, .max_send_sge = 4, .max_recv_sge = 4, .max_inline_data = 128},
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = side->pd,
    };
    side->attr = (struct ibv_qp_attr){
        .port_num = 1,
        .qkey = QKEY,
        .qp_access_flags = REMOTE_ACCESS,
        .path_mtu = IBV_MTU_1024,
        .ah_attr = {.port_num = 1, .is_global = roce, .grh = {.sgid_index = roce ? ROCE_V2_IPV4 : 0, .hop_limit = 64}},
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 1,
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    side->self = (struct address){.buffer = (uintptr_t)side->buffer, .rkey = side->mr->rkey, .lid = side->port.lid};
    OK(ibv_query_gid(side->context, 1, side->attr.ah_attr.grh.sgid_index, &side->self.gid));
}

void make_qp(struct side *side, enum ibv_qp_type type) {
    side->init.qp_type = type;
    side->qp = MADE(ibv_create_qp_ex(side->context, &side->init));
    side->self.qpn = side->qp->qp_num;
    side->attr.sq_psn = side->self.psn = (side->qp->qp_num * 4099 + side->self.lid) & 0xffffff;
}

void aim(struct side *side, const struct address *peer) {
    side->peer = *peer;
    side->attr.dest_qp_num = peer->qpn;
    side->attr.rq_psn = peer->psn;
    side->attr.ah_attr.dlid = peer->lid;
    side->attr.ah_attr.grh.dgid = peer->gid;
}

int required_mask(enum ibv_qp_type type, enum ibv_qp_state state) {
    bool datagram = type == IBV_QPT_UD;
    bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT) mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR && !datagram) mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (state == IBV_QPS_RTR && responds) mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (state == IBV_QPS_RTS) mask |= IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0);
    if (state == IBV_QPS_RTS && requests) mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return mask;
}

int step_to(struct side *side, enum ibv_qp_state state) {
    side->attr.qp_state = state;
    return ibv_modify_qp(side->qp, &side->attr, required_mask(side->qp->qp_type, state));
}

void move_to(struct side *side, enum ibv_qp_state state) {
    if (state == IBV_QPS_RESET || state > IBV_QPS_RTS) {
        OK(step_to(side, state));
        return;
    }
    while (side->qp->state < state) OK(step_to(side, side->qp->state + 1));
    CHECK_EQ(side->qp->state, state);
    if (side->qp->qp_type == IBV_QPT_UD && side->peer.qpn && !side->ah)
        side->ah = MADE(ibv_create_ah(side->pd, &side->attr.ah_attr));
}

void open_pair(struct side *a, struct side *b) {
    open_side(a, getenv("RIG_DEVICE_A"));
    open_side(b, getenv("RIG_DEVICE_B"));
}

void aim_pair(struct side *a, struct side *b, enum ibv_qp_type type) {
    make_qp(a, type);
    make_qp(b, type);
    aim(a, &b->self);
    aim(b, &a->self);
}

void start_pair(struct side *a, struct side *b) {
    move_to(a, IBV_QPS_RTS);
    move_to(b, IBV_QPS_RTS);
}

void pair(struct side *a, struct side *b, enum ibv_qp_type type) {
    open_pair(a, b);
    aim_pair(a, b, type);
    start_pair(a, b);
}

void close_side(struct side *side) {
    if (side->qp) OK(ibv_destroy_qp(side->qp));
    if (side->ah) OK(ibv_destroy_ah(side->ah));
    if (side->mr) OK(ibv_dereg_mr(side->mr));
    OK(ibv_destroy_cq(side->send_cq));
    OK(ibv_destroy_cq(side->recv_cq));
    OK(ibv_destroy_comp_channel(side->channel));
    OK(ibv_dealloc_pd(side->pd));
    OK(ibv_close_device(side->context));
    OK(munmap(side->buffer, BUFFER_SIZE));
}

enum ibv_qp_state state_of(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
    return attr.qp_state;
}

int spawn(const char *node, const char *role, pid_t *pid) {
    char program[PATH_MAX] = "", number[16];
    int ends[2];
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child) {
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        snprintf(number, sizeof number, "%d", dup(ends[1]));
        setenv("RIG_PARENT", number, 1);
        if (node) execlp("fakeverbs", "fakeverbs", "exec", node, "--", program, "--only", role, NULL);
        else execl(program, program, "--only", role, NULL);
        FAIL("can't start %s: %m", role);
    }
    close(ends[1]);
    if (pid) *pid = child;
    return ends[0];
}

void reap(pid_t pid) {
    int status;
    CHECK_EQ(waitpid(pid, &status, 0), pid);
    CHECK_EQ(status, 0);
}

void tell(int socket, const void *data, size_t size) { CHECK_EQ(send(socket, data, size, MSG_NOSIGNAL), size); }

void hear(int socket, void *data, size_t size) { CHECK_EQ(recv(socket, data, size, MSG_WAITALL), size); }

void meet(int socket) {
    char token = 0;
    tell(socket, &token, 1);
    hear(socket, &token, 1);
}

void connect_over(int socket, struct side *side, enum ibv_qp_type type) {
    struct address peer;
    make_qp(side, type);
    tell(socket, &side->self, sizeof side->self);
    hear(socket, &peer, sizeof peer);
    aim(side, &peer);
    move_to(side, IBV_QPS_RTS);
    meet(socket);
}

struct ibv_sge span(const struct side *side, size_t offset, uint32_t length) {
    return (struct ibv_sge){(uintptr_t)side->buffer + offset, length, side->mr->lkey};
}

struct request request(struct side *side, enum ibv_wr_opcode opcode, size_t offset, uint32_t length) {
    struct request made = {
        .wr = {.wr_id = ++side->posted, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED},
        .sge = span(side, offset, length),
    };
    if (side->qp->qp_type == IBV_QPT_UD) {
        made.wr.wr.ud.ah = side->ah;
        made.wr.wr.ud.remote_qpn = side->peer.qpn;
        made.wr.wr.ud.remote_qkey = QKEY;
    } else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        made.wr.wr.atomic.remote_addr = side->peer.buffer + offset;
        made.wr.wr.atomic.rkey = side->peer.rkey;
        made.wr.wr.atomic.compare_add = 1;
    } else {
        made.wr.wr.rdma.remote_addr = side->peer.buffer + offset;
        made.wr.wr.rdma.rkey = side->peer.rkey;
    }
    return made;
}

int submit(struct side *side, struct request *request) {
    struct ibv_send_wr wr = request->wr, *bad = NULL;
    if (!wr.sg_list) wr.sg_list = &request->sge;
    int result = ibv_post_send(side->qp, &wr, &bad);
    CHECK(!result || bad);
    return result;
}

int submit_recv(struct side *side, struct ibv_sge sge) {
    struct ibv_recv_wr wr = {.wr_id = ++side->posted, .sg_list = &sge, .num_sge = 1}, *bad = NULL;
    int result = side->init.srq ? ibv_post_srq_recv(side->init.srq, &wr, &bad) : ibv_post_recv(side->qp, &wr, &bad);
    CHECK(!result || bad == &wr);
    return result;
}

uint64_t post(struct side *side, enum ibv_wr_opcode opcode, size_t offset, uint32_t length) {
    struct request made = request(side, opcode, offset, length);
    OK(submit(side, &made));
    return made.wr.wr_id;
}

uint64_t post_recv(struct side *side, size_t offset, uint32_t length) {
    OK(submit_recv(side, span(side, offset, length)));
    return side->posted;
}

void send_checked(struct side *from, struct side *to, uint32_t length, unsigned seed) {
    fill(from->buffer, length, seed);
    post_recv(to, 0, length);
    post(from, IBV_WR_SEND, 0, length);
    COMPLETES(from->send_cq, IBV_WC_SUCCESS);
    COMPLETES(to->recv_cq, IBV_WC_SUCCESS);
    CHECK(is_filled(to->buffer, length, seed));
}

static uint8_t pattern(size_t position, unsigned seed) { return 1 + (position * 7 + position / 255 + seed * 31) % 255; }

void fill(void *data, size_t size, unsigned seed) {
    for (size_t i = 0; i < size; i++) ((uint8_t *)data)[i] = pattern(i, seed);
}

bool is_filled(const void *data, size_t size, unsigned seed) {
    for (size_t i = 0; i < size; i++)
        if (((const volatile uint8_t *)data)[i] != pattern(i, seed)) return false;
    return true;
}

bool is_zero(const void *data, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (((const volatile uint8_t *)data)[i]) return false;
    return true;
}

double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

bool readable_within(int descriptor, int ms) {
    struct pollfd wanted = {.fd = descriptor, .events = POLLIN};
    return TEMP_FAILURE_RETRY(poll(&wanted, 1, ms)) == 1;
}

bool poll_within(struct ibv_cq *cq, struct ibv_wc *wc, int ms) {
    for (double end = now_ms() + ms;; usleep(200)) {
        bool late = now_ms() >= end;
        int count = ibv_poll_cq(cq, 1, wc);
        CHECK(count >= 0);
        if (count || late) return count;
    }
}

bool event_within(struct ibv_context *context, struct ibv_async_event *event, int ms) {
    if (!readable_within(context->async_fd, ms)) return false;
    OK(ibv_get_async_event(context, event));
    ibv_ack_async_event(event);
    return true;
}

struct ibv_wc rig_completes(const char *file, int line, struct ibv_cq *cq, enum ibv_wc_status status) {
    struct ibv_wc wc;
    const char *wanted = ibv_wc_status_str(status);
    if (!poll_within(cq, &wc, DEADLINE_MS)) rig_fail(file, line, "no completion; expected \"%s\"", wanted);
    if (wc.status != status) rig_fail(file, line, "\"%s\", not \"%s\"", ibv_wc_status_str(wc.status), wanted);
    return wc;
}

struct ibv_async_event rig_raises(const char *file, int line, struct ibv_context *context, enum ibv_event_type type) {
    struct ibv_async_event event;
    const char *wanted = ibv_event_type_str(type);
    if (!event_within(context, &event, DEADLINE_MS)) rig_fail(file, line, "no event; expected \"%s\"", wanted);
    if (event.event_type != type)
        rig_fail(file, line, "\"%s\", not \"%s\"", ibv_event_type_str(event.event_type), wanted);
    return event;
}

static bool is_selected(const char *name, char **globs) {
    bool any = false, matched = false;
    for (; *globs; globs++) {
        if (**globs != '-') any = true, matched |= !fnmatch(*globs, name, 0);
        else if (!fnmatch(*globs + 1, name, 0)) return false;
    }
    return matched || !any;
}

static bool passes_in_child(const struct entry *entry) {
    int status;
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child) {
        alarm(CASE_SECONDS);
        running = entry->name;
        entry->body();
        exit(0);
    }
    CHECK_EQ(waitpid(child, &status, 0), child);
    if (WIFSIGNALED(status)) fprintf(stderr, "%s: %s\n", entry->name, strsignal(WTERMSIG(status)));
    printf("%s %s\n", status ? "FAILED" : "ok", entry->name);
    return !status;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    arguments = argv + argc;
    if (argc >= 3 && !strcmp(argv[1], "--only")) {
        running = argv[2];
        arguments = argv + 3;
        if (getenv("RIG_PARENT")) parent = atoi(getenv("RIG_PARENT"));
        for (struct entry *entry = entries; entry < entries + entry_count; entry++) {
            if (strcmp(entry->name, running)) continue;
            entry->body();
            return 0;
        }
        FAIL("no such case");
    }
    int ran = 0, failed = 0;
    for (struct entry *entry = entries; entry < entries + entry_count; entry++)
        if (!entry->role && is_selected(entry->name, argv + 1)) ran++, failed += !passes_in_child(entry);
    if (!ran) FAIL("no case matches");
    return failed > 0;
}
