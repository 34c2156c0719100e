//! Readers that stop reading, and processes that are stopped: `status`, `fault` and SIGTERM still answer.

use crate::support::Fabric;

/// Fills the pipe that `options` names, whose reader takes nothing, and then uses the fabric.
fn answers_behind_a_full_pipe(options: &str, filler: &str) {
    let inside = format!(
        "for round in $(seq 12); do {filler}; done
        fakeverbs fault link-down node2
        fakeverbs status | grep -c down >answered
        exec sleep 100"
    );
    let fabric = Fabric::new("ib-pair").client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"]);
    let outcome = fabric.file("inside", inside).outside(&format!(
        "mkfifo pipe; exec 3<>pipe
        dd if=/dev/zero of=pipe oflag=nonblock status=none 2>/dev/null || true
        fakeverbs run {options} -- bash -e inside 3<&- &
        wait_for_server $! test -s answered
        kill -TERM $!
        wait $! || echo $? $(cat answered)"
    ));
    outcome.assert_success().assert_stdout("143 1\n");
}

#[test]
fn a_trace_that_nobody_reads_holds_up_no_command_of_fakeverbs() {
    answers_behind_a_full_pipe("--trace pipe", "ibv_devinfo >/dev/null");
}

#[test]
fn programs_wait_for_a_traces_late_reader_which_then_gets_all_of_it() {
    let fabric = Fabric::new("ib-pair").client("many_qps");
    let outcome = fabric.outside(
        r#"mkfifo pipe; exec 3<>pipe
        fakeverbs run --trace pipe -- sh -c 'echo "$FAKEVERBS_FABRIC" >site; many_qps 1000 $$ >/dev/null' 3<&- &
        run=$!
        qps() { FAKEVERBS_FABRIC=$(cat site) fakeverbs status | grep -c ' RC '; }
        stands_still() { before=$(qps) && sleep 0.2 && [ "$before" = "$(qps)" ]; }
        wait_for_server $run test -s site
        wait_for_server $run stands_still
        exec 4<pipe 3<&-
        grep -c '"name":"destroy_qp"' <&4
        wait $run"#,
    );
    outcome.assert_success().assert_stdout("1000\n");
}

#[test]
fn explanations_that_nobody_reads_hold_nothing_up() {
    answers_behind_a_full_pipe("--explain-all 2>pipe", "mistakes --only repeated_refusal");
}

#[test]
fn sigterm_ends_a_run_whose_command_is_stopped() {
    let script = "fakeverbs run -- sh -c 'echo $$ >pid; kill -STOP $$' &
        is_stopped() { test -s pid && grep -q '^State:.T' /proc/$(cat pid)/status; }
        wait_for_server $! is_stopped
        kill -TERM $!
        wait $! || echo $?";
    Fabric::new("ib-pair").outside(script).assert_success().assert_stdout("143\n");
}

#[test]
fn the_supervisors_log_names_each_request_when_asked() {
    let fabric = Fabric::new("ib-pair").env("FAKEVERBS_LOG", "trace");
    fabric.script("ibv_devinfo >/dev/null").assert_success().assert_printed("QueryPort(1)");
    fabric.env("FAKEVERBS_LOG", "loud").script("true").assert_code(2).assert_printed("FAKEVERBS_LOG is \"loud\"");
}
