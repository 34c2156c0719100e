/* The benchmark's reference: process_vm_writev between two processes on cores 0 and 1, and nothing else.
 * `latency` prints the median half round trip of 8 bytes in microseconds, `bandwidth` the MiB/s of 1 MiB writes. */

#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 200000, WRITES = 4000, MIB = 1 << 20 };

static volatile uint64_t inbox __attribute__((aligned(4096)));
static char block[MIB] __attribute__((aligned(4096)));
static double times[ROUNDS + 1];

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void pin(int core)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(core, &set);
    if (sched_setaffinity(0, sizeof set, &set))
        err(1, "pinning to core %d", core);
}

static void put(pid_t peer, const void *from, const volatile void *to, size_t length)
{
    struct iovec here = {(void *)from, length}, there = {(void *)to, length};
    if (process_vm_writev(peer, &here, 1, &there, 1, 0) != (ssize_t)length)
        err(1, "process_vm_writev");
}

static void await(uint64_t value)
{
    while (inbox != value)
        ;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void latency(pid_t peer)
{
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        times[round - 1] = microseconds();
        put(peer, &round, &inbox, sizeof round);
        await(round + 1);
    }
    times[ROUNDS] = microseconds();
    for (int round = 0; round < ROUNDS; round++)
        times[round] = times[round + 1] - times[round];
    qsort(times, ROUNDS, sizeof *times, ascending);
    printf("latency %f\n", times[ROUNDS / 2] / 2);
}

static void bandwidth(pid_t peer)
{
    double start = microseconds();
    for (int write = 0; write < WRITES; write++)
        put(peer, block, block, MIB);
    printf("bandwidth %f\n", WRITES / (microseconds() - start) * 1e6);
}

int main(int argc, char **argv)
{
    int timing_latency = argc > 1 && !strcmp(argv[1], "latency");
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    pid_t parent = getpid(), child = fork();
    if (child < 0)
        err(1, "fork");
    pin(child != 0);
    memset(block, 1, MIB);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (uint64_t next = 1; next <= (timing_latency ? ROUNDS + 1 : 1); next++) {
            await(next - 1);
            put(parent, &next, &inbox, sizeof next);
        }
        pause();
    }
    await(1);
    (timing_latency ? latency : bandwidth)(child);
    kill(child, SIGKILL);
    return waitpid(child, NULL, 0) != child;
}
