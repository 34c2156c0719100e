/* For the benchmark: `references memcpy` prints MiB/s, `wake` and `register` the microseconds of one. */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 5000, MIB = 1 << 20 };

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void pin(int core) {
    cpu_set_t set = {};
    CPU_SET(core, &set);
    if (sched_setaffinity(0, sizeof set, &set)) abort();
}

static double copy(void) {
    static char from[MIB], to[MIB];
    memset(from, 1, MIB), memset(to, 2, MIB);
    double start = microseconds();
    for (int i = 0; i < ROUNDS; i++) __asm__ volatile("" : : "r"(memcpy(to, from, MIB)) : "memory");
    return ROUNDS * 1e6 / (microseconds() - start);
}

/* Half of a round trip between two cores. */
static double wake(void) {
    int there[2], back[2];
    char byte = 0;
    if (pipe(there) || pipe(back)) abort();
    if (!fork()) {
        pin(0), close(there[1]);
        while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1) continue;
        _exit(0);
    }
    pin(1);
    double start = microseconds();
    for (int i = 0; i < ROUNDS; i++)
        if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1) abort();
    return (microseconds() - start) / ROUNDS / 2;
}

/* The mean of the two verbs. */
static double registration(void) {
    static char page[4096];
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
    double start = microseconds();
    for (int i = 0; i < ROUNDS; i++)
        if (ibv_dereg_mr(ibv_reg_mr(pd, page, sizeof page, IBV_ACCESS_LOCAL_WRITE))) abort();
    return (microseconds() - start) / ROUNDS / 2;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    printf("%s %f\n", argv[1], !strcmp(argv[1], "memcpy") ? copy() : !strcmp(argv[1], "wake") ? wake() : registration());
}
