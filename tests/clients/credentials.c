/* Prints which calls still work after each change of credentials. It needs only one RDMA device, so it also runs on a
 * real kernel. The rows that change the user are left out for those who can't.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define NEED(x) ((x) ? (void)0 : (perror(#x), exit(2)))

static struct rdma_event_channel *channel;
static struct ibv_context *context;
static const char *change;

static const char *outcome(int failed) { return !failed ? "ok" : errno == EACCES ? "EACCES" : strerror(errno); }

static const char *make_id(struct rdma_event_channel *on) {
    struct rdma_cm_id *id;
    return outcome(!on || rdma_create_id(on, &id, NULL, RDMA_PS_TCP));
}

static int use_verbs(void) {
    static char buffer[64];
    struct ibv_port_attr port;
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_comp_channel *events = ibv_create_comp_channel(context);
    struct ibv_cq *cq = events ? ibv_create_cq(context, 4, NULL, events, 0) : NULL;
    if (!pd || !cq) return -1;
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE);
    return !qp || !mr || ibv_query_port(context, 1, &port) || ibv_modify_qp(qp, &reset, IBV_QP_STATE) ||
           ibv_destroy_qp(qp) || ibv_dereg_mr(mr) || ibv_destroy_cq(cq) || ibv_dealloc_pd(pd);
}

static void *report(void *unused) {
    struct rdma_cm_event *event;
    printf("%s: create_id %s", change, make_id(channel));
    printf(", get_event %s", outcome(rdma_get_cm_event(channel, &event) && errno != EAGAIN));
    printf(", new channel %s", make_id(rdma_create_event_channel()));
    printf(", verbs %s\n", context ? outcome(use_verbs()) : "closed");
    return unused;
}

static int set_same_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    int capset(void *header, void *sets);
    return syscall(SYS_capget, &header, sets) || capset(&header, sets);
}

static int drop_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    return syscall(SYS_capset, &header, none);
}

#define IS(name) (!strcmp(change, name))

static void try_change(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    NEED(devices && *devices && (context = ibv_open_device(*devices)) && (channel = rdma_create_event_channel()));
    NEED(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    if (IS("another thread")) {
        pthread_t thread;
        NEED(!pthread_create(&thread, NULL, report, NULL) && !pthread_join(thread, NULL));
        return;
    }
    if (IS("exec")) {
        char descriptor[16];
        sprintf(descriptor, "%d", dup(channel->fd));
        NEED(!execl("/proc/self/exe", "credentials", "--channel", descriptor, NULL));
    }
    if (IS("dup")) NEED((channel->fd = dup(channel->fd)) >= 0);
    if (IS("parent of a fork")) NEED(!system("true"));
    if (IS("fork") && fork()) exit(wait(NULL) < 0);
    if (IS("setuid to itself")) NEED(!setuid(getuid()));
    if (IS("setgid to itself")) NEED(!setgid(getgid()));
    if (IS("seteuid to itself")) NEED(!seteuid(geteuid()));
    if (IS("setegid to itself")) NEED(!setegid(getegid()));
    if (IS("setreuid to itself")) NEED(!setreuid(getuid(), geteuid()));
    if (IS("capset to the same")) NEED(!set_same_capabilities());
    if (IS("failed setuid")) NEED(setuid(-1));
    if (IS("seteuid and back")) NEED(!seteuid(65534) && !seteuid(0));
    if (IS("setegid and back")) NEED(!setegid(65534) && !setegid(0));
    if (IS("setgroups")) NEED(!setgroups(0, NULL));
    if (IS("no capabilities")) NEED(!drop_capabilities());
    report(NULL);
}

int main(int argc, char **argv) {
    static const char *const changes[] = {
        "nothing", "another thread", "dup", "parent of a fork", "fork", "exec", "setuid to itself", "setgid to itself",
        "seteuid to itself", "setegid to itself", "setreuid to itself", "capset to the same", "failed setuid",
        "seteuid and back", "setegid and back", "setgroups", "no capabilities",
    };
    enum { UNPRIVILEGED = 13, ALL = sizeof changes / sizeof *changes };
    setlinebuf(stdout);
    if (argc == 3) {
        change = "exec";
        channel = &(struct rdma_event_channel){.fd = atoi(argv[2])};
        return report(NULL) != NULL;
    }
    for (int index = 0, status; index < (geteuid() ? UNPRIVILEGED : ALL); index++) {
        change = changes[index];
        if (!fork()) try_change(), exit(0);
        NEED(wait(&status) > 0 && status == 0);
    }
}
