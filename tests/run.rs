//! `run`, `exec` and `status`: what a command inherits, how it ends, and what is left afterwards.

mod support;

use support::{Fabric, ISOLATIONS, Listening, Outcome};

/// Runs a script in no fabric, once for each isolation, with `run` as a command for `fakeverbs run` in it.
fn in_each_isolation(script: &str) -> impl Iterator<Item = Outcome> {
    ISOLATIONS.into_iter().map(move |isolation| {
        let run = format!("run='fakeverbs run --isolation {}'", isolation.name());
        Fabric::new("ib-pair").file("family", FAMILY).outside(&format!("{run}\n{CLEAN}\n{script}"))
    })
}

/// Leaves a process on each node, one of them in a session of its own with no environment, and notes their ids.
const FAMILY: &str = r#"fakeverbs exec node2 -- sh -c 'setsid env -i sleep 600 & echo $! >>pids'
sleep 600 & echo $! >>pids
echo $$ $PPID >>pids
touch started
"#;

/// `clean`: whether the processes of [`FAMILY`] and the fabric's files are gone.
const CLEAN: &str = r#"clean() {
    for pid in $(cat pids); do if grep -qs '^State:.[^Z]' /proc/$pid/status; then return 1; fi; done
    test -z "$(ls -A tmp)"
}"#;

#[test]
fn the_commands_status_is_passed_on() {
    let script = r#"try() { "$@" || echo $?; }; touch plain
        for launcher in "$run" "$run fakeverbs exec node2"; do
            try $launcher -- sh -c 'exit 42'
            try $launcher -- sh -c 'kill -TERM $$'
            try $launcher -- no-such-program
            try $launcher -- ./plain
        done"#;
    for outcome in in_each_isolation(script) {
        outcome
            .assert_stdout(&"42\n143\n127\n126\n".repeat(2))
            .assert_printed("fakeverbs: no-such-program: command not found")
            .assert_printed("fakeverbs: ./plain: Permission denied");
    }
}

#[test]
fn a_command_inherits_from_its_caller_on_any_node() {
    let script = r#"mkdir 'a b'; cd 'a b'; umask 027; ulimit -Sn 200; trap '' HUP; export WORD=$'caf\xe9'
        show='pwd; umask; ulimit -Sn; grep -e SigIgn -e SigBlk /proc/self/status; echo "$WORD" | od -c; cat; ls /proc/self/fd; echo far >&7'
        echo input | sh -c "$show" >direct 7>&1
        echo input | $run -- sh -c "$show" >first 7>&1
        $run -- sh -c 'echo input | fakeverbs exec node2 -- sh -c "$0" 7>&1' "$show" >second
        diff direct first; diff direct second; cat direct"#;
    for outcome in in_each_isolation(script) {
        outcome.assert_success().assert_printed("a b\n0027\n200\n").assert_printed("input\n").assert_printed("far\n");
    }
}

#[test]
fn the_users_preloads_stay_in_front() {
    for outcome in in_each_isolation(
        r#"list=$(LD_PRELOAD='libm.so.6 libdl.so.2' $run -- fakeverbs exec node2 -- printenv LD_PRELOAD)
        test "$list" = "libm.so.6:libdl.so.2:$(fakeverbs lib)""#,
    ) {
        outcome.assert_success();
    }
}

#[test]
fn signals_reach_the_command() {
    let script = r#"$run -- fakeverbs exec node2 -- sh -c 'trap "exit 9" TERM; sleep 600 & touch ready; wait' &
        wait_until test -e ready; kill -TERM $!; wait $!"#;
    for outcome in in_each_isolation(script) {
        outcome.assert_code(9);
    }
}

#[test]
fn a_command_ends_with_the_exec_that_started_it() {
    for isolation in ISOLATIONS {
        Fabric::new("ib-pair")
            .isolation(isolation)
            .script(
                r#"fakeverbs exec node2 -- sh -c 'echo $$ >pid; exec sleep 600' &
                wait_until test -s pid; kill -KILL $!
                wait_until test ! -e "/proc/$(cat pid)""#,
            )
            .assert_success();
    }
}

#[test]
fn nothing_is_left_when_the_command_ends() {
    for outcome in in_each_isolation("$run -- sh family; test $(wc -w <pids) = 4; clean") {
        outcome.assert_success();
    }
}

#[test]
fn a_server_left_running_is_ended_silently() {
    let script = "$run -- sh -c 'fakeverbs exec node2 -- sh -c \"echo >fifo; exec sleep 600\" & read line <fifo'";
    for outcome in in_each_isolation(&format!("mkfifo fifo; {script}")) {
        assert_eq!(outcome.assert_success().output(), "");
    }
}

#[test]
fn ctrl_c_at_a_terminal_ends_the_command_and_leaves_nothing() {
    let script = r#"{ echo 'typed'; wait_until test -e started; printf '\003'; wait_until clean; } |
        script -qec "exec $run -- sh -c 'read line; echo got \$line; . ./family; exec sleep 600'" /dev/null"#;
    for outcome in in_each_isolation(script) {
        outcome.assert_code(130).assert_printed("got typed");
    }
}

#[test]
fn sigkill_of_fakeverbs_or_of_its_process_group_leaves_nothing() {
    let script = r#"for sign in '' -; do
            rm -f started pids
            setsid $run -- sh -c '. ./family; wait' &
            wait_until test -e started; kill -KILL -- $sign$!; wait_until clean
        done"#;
    for outcome in in_each_isolation(script) {
        outcome.assert_success();
    }
}

#[test]
fn sigkill_of_the_keeper_is_reported_and_leaves_nothing() {
    let script = r#"$run -- sh -c '. ./family; kill -KILL $PPID; wait' || echo $?; clean"#;
    for outcome in in_each_isolation(script) {
        outcome.assert_success().assert_stdout("2\n").assert_printed("the fabric ended under the command on node1");
    }
}

#[test]
fn the_next_run_clears_a_dead_fabrics_files_and_no_others() {
    Fabric::new("ib-pair")
        .outside(
            r#"mkdir -p tmp/.fakeverbs-fabric-dead/nodes tmp/other precious; touch precious/file
            ln -s ../precious tmp/.fakeverbs-fabric-link
            fakeverbs run -- sh -c 'fakeverbs run -- true && fakeverbs status >/dev/null'
            ls -A tmp precious"#,
        )
        .assert_success()
        .assert_stdout("precious:\nfile\n\ntmp:\n.fakeverbs-fabric-link\nother\n");
}

#[test]
fn ten_runs_at_once_each_have_their_own_fabric() {
    let script = r#"cat >job <<'END'
        ibv_rc_pingpong -n $1 >/dev/null &
        wait_for_server $! status_has INIT
        touch up-$1; all_up() { [ $(ls up-* | wc -l) = 10 ]; }; wait_until all_up
        wait_for_server $! fakeverbs exec node2 -- ibv_rc_pingpong -n $1 node1 >/dev/null 2>&1
        wait $! && fakeverbs status | awk -v n=$1 '$1 == "node1" { print $8 / n }'
END
        export -f wait_until wait_for_server status_has
        for n in {1..10}; do $run -- bash -e job $n & done; wait; ls -A tmp"#;
    for outcome in in_each_isolation(script) {
        outcome.assert_success().assert_stdout(&"4096\n".repeat(10));
    }
}

#[test]
fn only_its_owner_can_enter_a_fabrics_directory() {
    for outcome in in_each_isolation(r#"umask 0; $run -- sh -c 'stat -c %a "$FAKEVERBS_FABRIC"'"#) {
        outcome.assert_stdout("700\n");
    }
}

#[test]
fn a_fabric_in_dev_shm_is_reachable_from_its_nodes() {
    for outcome in in_each_isolation("TMPDIR=/dev/shm $run -- fakeverbs exec node2 -- ibv_devices") {
        outcome.assert_success().assert_printed("fake0");
    }
}

#[test]
fn bad_input_is_refused_with_the_cause_before_anything_runs() {
    let fabric = Fabric::new("ib-pair").file("bad.toml", "[[node]]\nname = 'a'\ncolour = 1\n");
    for (line, cause) in [
        ("fakeverbs run -f no-such -- touch ran", "roce-pair"),
        ("fakeverbs run -f bad.toml -- touch ran", "bad.toml:3"),
        ("fakeverbs run --node node9 -- touch ran", "node2"),
        ("fakeverbs run --trace no/such/file -- touch ran", "no/such/file"),
        ("fakeverbs run -- fakeverbs exec node9 -- touch ran", "node2"),
        ("TMPDIR=/no/such fakeverbs run -- touch ran", "/no/such"),
        ("fakeverbs exec node2 -- touch ran", "not in a fabric"),
        ("FAKEVERBS_FABRIC=/no/such fakeverbs status", "can't reach a fabric at /no/such"),
        ("fakeverbs run -- fakeverbs down", "not from `fakeverbs up`"),
    ] {
        fabric
            .outside(&format!("{line} || echo $?; test ! -e ran; ls -A tmp"))
            .assert_success()
            .assert_stdout("2\n")
            .assert_printed(cause);
    }
}

#[test]
fn a_fabric_out_of_descriptors_says_so() {
    Fabric::new("ib-pair")
        .outside(
            r#"cat >job <<'END'
            mkfifo started
            for _ in {1..100}; do
                { fakeverbs exec node2 -- sh -c 'echo yes; exec sleep 600' || echo no; } >started &
                read -r answer <started; test $answer = yes || exit 0
            done
END
            ulimit -n 64; fakeverbs run --isolation mount -- bash -e job; ls -A tmp"#,
        )
        .assert_success()
        .assert_stdout("")
        .assert_printed("open files");
}

#[test]
fn auto_takes_mount_isolation_and_falls_back_where_namespaces_are_forbidden() {
    let script = "fakeverbs run -- fakeverbs status | grep isolation";
    Fabric::new("ib-pair").outside(script).assert_stdout("isolation: mount\n");
    let forbidden = Fabric::new("ib-pair").without_namespaces();
    forbidden.outside(script).assert_stdout("isolation: preload\n");
    forbidden.outside("fakeverbs run --isolation mount -- true").assert_code(2).assert_printed("--isolation preload");
}

#[test]
fn status_shows_each_ports_netdev_and_the_live_queue_pairs() {
    Fabric::new("roce-pair")
        .script("ibv_rc_pingpong -g 3 & wait_for_server $! status_has INIT; fakeverbs status | tr -s ' '")
        .assert_success()
        .assert_printed("node2 fake0 1 roce active - eth1 0 0 198.51.100.2/24\n")
        .assert_printed("NODE DEVICE QP TYPE STATE PID PEER PEER_QP\nnode1 fake0 0x")
        .assert_printed(" RC INIT ");
}

#[test]
fn status_shows_what_listens_on_rdma_cm() {
    Fabric::new("roce-pair")
        .pair("rping -s -C 1", Listening::RdmaCm(7174), "fakeverbs status | tr -s ' '; rping -c -C 1 -a 198.51.100.1")
        .assert_success()
        .assert_printed("NODE LISTENING SPACE\nnode1 0.0.0.0:7174 tcp\n");
}

#[test]
fn the_man_pages_and_completions_describe_the_commands() {
    Fabric::new("ib-pair")
        .outside("fakeverbs man | grep '^.TH fakeverbs'; fakeverbs man pages; grep -q isolation pages/fakeverbs-run.1; fakeverbs completions bash >c; . ./c; complete -p fakeverbs")
        .assert_success();
}
