/* Forks while other threads list directories and look for devices. Each child does both too. */
#include "rig.h"
#include <dirent.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <sys/socket.h>

static void list(void) {
    DIR *directory = MADE(opendir("/sys/class"));
    while (readdir(directory)) {}
    closedir(directory);
}

/* How libibverbs starts its search. */
static void discover(void) { close(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA)); }

static void *keep_listing(void *unused) { for (;;) list(); return unused; }
static void *keep_discovering(void *unused) { for (;;) discover(); return unused; }

CASE(no_child_hangs) {
    pthread_t thread;
    ibv_free_device_list(MADE(ibv_get_device_list(NULL)));
    OK(pthread_create(&thread, NULL, keep_listing, NULL) || pthread_create(&thread, NULL, keep_discovering, NULL));
    for (int round = 0; round < 300; round++) {
        pid_t child = fork();
        if (child == 0) alarm(10), list(), discover(), _exit(0);
        reap(child);
    }
}
