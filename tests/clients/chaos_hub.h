/* A hub and its workers, under traffic of every kind in which each byte is checked.
 *
 * The hub has one CQ for everything, an RC QP for each worker, and two UD QPs. All but one UD QP share an SRQ.
 * One worker is steady: nothing is done to it, and all its requests must succeed.
 */
#pragma once
#include "rig.h"

#include <semaphore.h>
#include <stdatomic.h>

/* Lane 0 is the steady worker's. */
enum { LANES = 4 };

/* What a worker is told to do. */
struct orders {
    unsigned lane, seed;
    /* The signal that it gets at a random moment; 0 for none. */
    int signal;
    bool without_atomics;
    uint32_t datagram_qpns[2];
};

/* One end of the connection between the hub and a worker. */
struct lane {
    struct side side;
    struct orders orders;
    pid_t pid;
    int socket;
    uint32_t sent;
    uint64_t added;
    atomic_uint qpn, received;
    sem_t completed;
    enum ibv_wc_status status;
};

extern struct lane lanes[LANES];

/* Starts the hub and the steady worker. With `events` the hub sleeps on its completion channel. */
void start_hub(bool events);
/* Ends the steady worker, and checks that no receive was lost. */
void finish_hub(void);
/* Returns once the hub has had `count` more messages from the steady worker. */
void await_steady_messages(unsigned count);

/* Starts a worker, and connects it to the hub. */
struct lane *start_worker(struct orders orders);
/* Makes one random request of the other end, checks its bytes, and returns its status. */
enum ibv_wc_status exercise(struct lane *lane);
/* Reaps a worker, which must have ended with this wait status, and destroys its QP as an SRQ's owner should. */
void bury_worker(struct lane *lane, int status);

/* Has the system send this process `signal` within `most` microseconds. */
void schedule_signal(int signal, unsigned most, unsigned *seed);
