/* Runs a command without what gVisor lacks: NETLINK_USERSOCK, and punching holes in files. */
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(value, skipped) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skipped)
#define ANSWER(action) BPF_STMT(BPF_RET | BPF_K, action)

int main(int argc, char **argv) {
    struct sock_filter steps[] = {
        LOAD(nr),
        UNLESS(SYS_fallocate, 1), ANSWER(SECCOMP_RET_ERRNO | EOPNOTSUPP),
        UNLESS(SYS_socket, 5),
        LOAD(args[0]), UNLESS(AF_NETLINK, 3),
        LOAD(args[2]), UNLESS(NETLINK_USERSOCK, 1), ANSWER(SECCOMP_RET_ERRNO | EPROTONOSUPPORT),
        ANSWER(SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) err(2, "seccomp");
    execvp(argv[1], argv + 1);
    err(2, "%s", argv[1]);
}
