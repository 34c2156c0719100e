//! The libc hooks: device files behave as the kernel's do, and other calls as if there were no library.

mod support;

use support::{Fabric, ISOLATIONS, Isolation};

fn check(name: &str) {
    for isolation in ISOLATIONS {
        let fabric = Fabric::new("ib-pair").isolation(isolation).client("device_files");
        fabric.script(&format!("device_files {name}")).assert_success();
    }
}

#[test]
fn every_spelling_of_open_gives_a_character_device_with_its_flags() {
    check("spellings");
}

#[test]
fn a_device_file_survives_dup_vfork_fork_and_exec() {
    check("copies");
}

#[test]
fn a_descriptor_closed_behind_the_librarys_back_captures_no_other() {
    check("stale");
}

#[test]
fn a_thread_is_cancelled_in_any_blocked_call() {
    check("cancellation");
}

#[test]
fn a_signal_interrupts_the_wait_for_an_event_unless_it_restarts_calls() {
    check("interruption");
}

#[test]
fn hooks_work_before_constructors_and_leave_errno_and_dlerror_alone() {
    check("invisibility");
}

#[test]
fn the_hosts_ibacm_is_hidden() {
    check("ibacm");
}

#[test]
fn a_counter_is_current_however_its_path_is_spelled() {
    for isolation in ISOLATIONS {
        let script = "counters=/sys/class/infiniband/fake0/ports/1/counters
            exchange() {
                ibv_rc_pingpong -p $1 -n 10 >/dev/null &
                wait_for_server $! listens_on_tcp node1 $1
                fakeverbs exec node2 -- ibv_rc_pingpong -p $1 -n 10 node1 >/dev/null
                wait $!
            }
            exchange 7001
            first=$(cat $counters/port_xmit_data)
            exchange 7002
            cd $counters
            test $first -gt 0
            test $(cat port_xmit_data) = $((2 * first))";
        Fabric::new("ib-pair").isolation(isolation).script(script).assert_success();
    }
}

#[test]
fn a_compiler_and_a_shell_give_the_same_results_on_a_node() {
    let build = "set -e; mkdir -p $1/sys/class; cd $1
        cc -O1 -o sum ../sum.c; ./sum | tee sys/class/net | cat /dev/stdin <(echo piped)
        ls -R sys; cat ./sys/../sys/class/net; cksum <sum";
    let sum = "#include <stdio.h>\nint main(void) { printf(\"%d\\n\", 2 + 3); }\n";
    let fabric = Fabric::new("ib-pair").isolation(Isolation::Preload).file("build", build).file("sum.c", sum);
    let (bare, on_node) = (fabric.outside("bash build bare"), fabric.script("bash build node"));
    bare.assert_success().assert_printed("5\npiped\n");
    on_node.assert_success().assert_stdout(&bare.stdout);
    assert_eq!(on_node.stderr, "");
}

#[test]
fn a_thread_that_waits_for_a_spin_lock_yields_on_a_node_alone() {
    let fabric = Fabric::new("ib-pair").client_with("spin_lock", "cc", &["-pthread"]);
    let command = "strace -f -e trace=sched_yield spin_lock";
    fabric.script(command).assert_success().assert_printed("sched_yield");
    fabric.outside(&format!("fakeverbs quiet -- {command}")).assert_success().assert_not_printed("sched_yield");
}
