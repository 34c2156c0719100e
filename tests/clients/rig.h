/* A rig for test cases on stock libibverbs. Link with rig.c, which has main().
 *
 *     CASE(a_send_arrives) {
 *         struct side a, b;
 *         pair(&a, &b, IBV_QPT_RC);
 *         post_recv(&b, 0, 64);
 *         post(&a, IBV_WR_SEND, 0, 64);
 *         COMPLETES(a.send_cq, IBV_WC_SUCCESS);
 *         COMPLETES(b.recv_cq, IBV_WC_SUCCESS);
 *     }
 *
 * `PROGRAM [GLOB...] [-GLOB...]` runs the cases that match (all by default) and are not excluded, each in a child
 * process, and prints "ok NAME" or "FAILED NAME". `PROGRAM --only NAME [ARGUMENT...]` runs one case or role in the
 * process itself. A failed check prints its line and exits with 1.
 */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Cases. A role is a case that runs only when named by `--only` or spawn(). */

void rig_register(const char *name, void (*body)(void), bool role);
#define RIG_ENTRY(name, role) \
    static void name(void); \
    __attribute__((constructor)) static void register_##name(void) { rig_register(#name, name, role); } \
    static void name(void)
#define CASE(name) RIG_ENTRY(name, false)
#define ROLE(name) RIG_ENTRY(name, true)

/* What follows `--only NAME`, ended by NULL. */
extern char **arguments;
/* Printed with a failure: the row of a table, for example. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Checks. */

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EACH(row, table) for (__typeof__(&(table)[0]) row = (table); row < (table) + COUNT(table); row++)

_Noreturn void rig_fail(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
#define FAIL(...) rig_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false (errno: %m)", #condition))
#define CHECK_EQ(actual, expected) ({ \
    long long got_ = (actual), wanted_ = (expected); \
    if (got_ != wanted_) FAIL("%s is %lld (%#llx), not %s (%lld)", #actual, got_, got_, #expected, wanted_); })
/* A verb that returns 0. */
#define OK(call) CHECK_EQ(call, 0)
/* A verb that returns an object; yields it. */
#define MADE(call) ({ __auto_type made_ = (call); if (!made_) FAIL("%s failed: %m", #call); made_; })
/* A verb that must return NULL and set errno. */
#define REFUSED(call, code) ({ \
    errno = 0; \
    if (call) FAIL("%s succeeded", #call); \
    if (errno != (code)) FAIL("%s failed with \"%m\", not %s", #call, #code); })

/* One end of a connection. */

enum { BUFFER_SIZE = 1 << 16, QKEY = 0x11111111, DEADLINE_MS = 20000 };
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)

/* What a peer needs to know. */
struct address {
    union ibv_gid gid;
    uint64_t buffer;
    uint32_t rkey, qpn, psn;
    uint16_t lid;
};

/* Each step reads the fields that the step before filled with defaults, so a case can change them in between:
 * open_side, [init], make_qp, [attr], aim, [attr], move_to.
 */
struct side {
    struct ibv_context *context;
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel; /* of both CQs */
    struct ibv_cq *send_cq, *recv_cq; /* 256 entries each */
    uint8_t *buffer;                  /* BUFFER_SIZE zeroes, page-aligned */
    struct ibv_mr *mr;                /* the buffer, with FULL_ACCESS and MW_BIND */
    struct ibv_qp_init_attr_ex init;  /* 16 requests of 4 entries each way, 128 bytes inline */
    struct ibv_qp *qp;
    struct ibv_qp_attr attr;          /* MTU 1024, timeout 14, 7 retries, endless RNR retries */
    struct ibv_ah *ah;                /* UD: leads to the peer */
    struct address self, peer;
    uint64_t posted;                  /* the wr_id of the last request or receive; the first is 1 */
};

/* NULL is the first device. */
struct ibv_context *open_device(const char *name);
/* Uses port 1, and on RoCE GID index 3. */
void open_side(struct side *side, const char *device);
/* Makes the QP, in RESET. */
void make_qp(struct side *side, enum ibv_qp_type type);
/* Fills the attributes that name the peer. */
void aim(struct side *side, const struct address *peer);
/* The attributes that the step up to `state` requires. */
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state);
/* One ibv_modify_qp with the required attributes; returns its result. */
int step_to(struct side *side, enum ibv_qp_state state);
/* Every step from the QP's state up to INIT, RTR or RTS; one step to any other state. */
void move_to(struct side *side, enum ibv_qp_state state);
/* Opens the devices that RIG_DEVICE_A and RIG_DEVICE_B name (default: the first). */
void open_pair(struct side *a, struct side *b);
/* make_qp and aim, for two open sides. */
void aim_pair(struct side *a, struct side *b, enum ibv_qp_type type);
/* Moves both to RTS. */
void start_pair(struct side *a, struct side *b);
/* open_pair, aim_pair and start_pair. */
void pair(struct side *a, struct side *b, enum ibv_qp_type type);
/* Destroys all that the rig made, and checks each result. */
void close_side(struct side *side);
enum ibv_qp_state state_of(struct ibv_qp *qp);

/* Other processes. */

/* In a spawned role: the socket to its parent. */
extern int parent;
/* Runs a role of this program on a node (NULL: this one), and returns a socket to it. On this node `*pid`, if
 * wanted, is the role's own; on another it is that of `fakeverbs exec`.
 */
int spawn(const char *node, const char *role, pid_t *pid);
/* Waits for a child, which must exit with 0. */
void reap(pid_t pid);
void tell(int socket, const void *data, size_t size);
void hear(int socket, void *data, size_t size);
/* Returns once the other end has called it too. */
void meet(int socket);
/* Both ends call it on an open side: make_qp, swap addresses, move to RTS, meet. */
void connect_over(int socket, struct side *side, enum ibv_qp_type type);

/* Work. */

/* Holds its own scatter entry: submit() points `wr.sg_list` at `sge` unless a case has set it. */
struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sge;
};

/* A signalled request on `length` bytes at `offset` of this side's buffer, and of the peer's. */
struct request request(struct side *side, enum ibv_wr_opcode opcode, size_t offset, uint32_t length);
/* These two return the verb's result. */
int submit(struct side *side, struct request *request);
int submit_recv(struct side *side, struct ibv_sge sge);
struct ibv_sge span(const struct side *side, size_t offset, uint32_t length);
/* These two must succeed, and return the wr_id. A receive goes to `init.srq` if there is one. */
uint64_t post(struct side *side, enum ibv_wr_opcode opcode, size_t offset, uint32_t length);
uint64_t post_recv(struct side *side, size_t offset, uint32_t length);
/* Sends the pattern of `seed`, waits for both completions and checks what arrived. */
void send_checked(struct side *from, struct side *to, uint32_t length, unsigned seed);

/* A pattern without zeroes, which depends on the seed and the position. */
void fill(void *data, size_t size, unsigned seed);
bool is_filled(const void *data, size_t size, unsigned seed);
bool is_zero(const void *data, size_t size);

/* Waiting. */

double now_ms(void);
bool readable_within(int descriptor, int ms);
bool poll_within(struct ibv_cq *cq, struct ibv_wc *wc, int ms);
/* Acknowledges the event. */
bool event_within(struct ibv_context *context, struct ibv_async_event *event, int ms);

struct ibv_wc rig_completes(const char *file, int line, struct ibv_cq *cq, enum ibv_wc_status status);
struct ibv_async_event rig_raises(const char *file, int line, struct ibv_context *context, enum ibv_event_type type);
/* The next completion must come, with this status; yields it. */
#define COMPLETES(cq, status) rig_completes(__FILE__, __LINE__, cq, status)
/* The next asynchronous event must come, of this type; yields it. */
#define RAISES(context, type) rig_raises(__FILE__, __LINE__, context, type)
#define NO_COMPLETION(cq, ms) ({ \
    struct ibv_wc wc_; \
    if (poll_within(cq, &wc_, ms)) FAIL("%s got \"%s\"", #cq, ibv_wc_status_str(wc_.status)); })
#define NO_EVENT(context, ms) ({ \
    struct ibv_async_event event_; \
    if (event_within(context, &event_, ms)) FAIL("%s got \"%s\"", #context, ibv_event_type_str(event_.event_type)); })
#define EVENTUALLY(condition) ({ \
    for (double end_ = now_ms() + DEADLINE_MS; !(condition); usleep(500)) \
        if (now_ms() > end_) FAIL("%s never held", #condition); })
