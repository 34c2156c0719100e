/* Under Yama's ptrace_scope 1: whom a process with an open device lets copy from it directly. */
#include "rig.h"
#include <sys/prctl.h>
#include <sys/uio.h>

static void show_a_word(void) {
    static long word = 42;
    struct iovec place = {&word, sizeof word};
    pid_t self = getpid();
    tell(parent, &self, sizeof self), tell(parent, &place, sizeof place);
    meet(parent);
}

ROLE(bystander) { show_a_word(); }

ROLE(user_of_a_device) {
    open_device(NULL);
    show_a_word();
}

ROLE(chooser) {
    OK(prctl(PR_SET_PTRACER, 0));
    open_device(NULL);
    show_a_word();
}

/* The reader is a new child, and so no ancestor of the role. */
static bool can_read(const char *role) {
    int socket = spawn(NULL, role, NULL), answer[2];
    pid_t target;
    long word = 0;
    struct iovec here = {&word, sizeof word}, there;
    hear(socket, &target, sizeof target), hear(socket, &there, sizeof there);
    OK(pipe(answer));
    if (fork() == 0) {
        process_vm_readv(target, &here, 1, &there, 1, 0);
        _exit(write(answer[1], &word, sizeof word) != sizeof word);
    }
    CHECK_EQ(read(answer[0], &word, sizeof word), sizeof word);
    meet(socket);
    return word == 42;
}

CASE(the_fabrics_processes_reach_one_that_has_a_device) { CHECK(can_read("user_of_a_device")); }
CASE(others_stay_closed) { CHECK(!can_read("bystander")); }
CASE(a_programs_own_choice_stands) { CHECK(!can_read("chooser")); }
