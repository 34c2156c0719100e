//! What a verbs program sees of each fault. The cases are in `clients/faults.c`.

mod support;

use support::{Fabric, ISOLATIONS, Outcome};

const SUPERVISOR: &str = r#"$(fakeverbs status --json | sed -n 's/.*"supervisor_pid": \([0-9]*\).*/\1/p')"#;

fn fabric(fixture: &str) -> Fabric {
    Fabric::new(fixture).client_with("faults", "cc", &["rig.c", "-libverbs", "-pthread"])
}

/// Runs a case with its arguments, which must pass.
#[track_caller]
fn passes(fabric: &Fabric, case: &str) -> Outcome {
    let outcome = fabric.script(&format!("faults --only {case}"));
    outcome.assert_success();
    outcome
}

#[test]
fn a_flap_shorter_than_the_retry_budget_loses_nothing() {
    for (fixture, faults) in [
        ("ib-pair", "'link-down node1' 'link-up node1'"),
        ("roce-pair", "'link-down node2' 'link-up node2'"),
        ("ib-pair", "'partition node1 node2' heal"),
    ] {
        passes(&fabric(fixture), &format!("flap {faults}")).assert_bytes_crossed("node1", "node2", 8 * 1024);
    }
}

#[test]
fn an_outage_ends_a_request_after_its_queue_pairs_own_time_out() {
    let fabric = fabric("ib-pair");
    for (fault, timeout) in
        [("link-down node1", 8), ("partition node2 node1", 13), ("remove node2", 8), ("crash node2", 8)]
    {
        passes(&fabric, &format!("outage '{fault}' {timeout}"));
    }
}

#[test]
fn an_address_change_shows_in_events_queries_and_sysfs_and_breaks_old_connections() {
    for isolation in ISOLATIONS {
        for (fixture, case) in [("ib-pair", "lid_change"), ("roce-pair", "gid_change"), ("ib-pair", "pkey_change")] {
            passes(&fabric(fixture).isolation(isolation), case);
        }
    }
}

#[test]
fn after_removal_destroy_gives_eio_unless_the_program_allows_disassociation() {
    let refused = passes(&fabric("ib-pair").flags(&["--explain"]), &format!("removal {}", libc::EIO));
    refused.assert_printed("destroy_qp: EIO: the device was removed");
    passes(&fabric("ib-pair").env("RDMAV_ALLOW_DISASSOC_DESTROY", "1"), "removal 0");
}

#[test]
fn a_late_receive_is_status_13_with_rnr_retry_0_and_harmless_with_7() {
    let fabric = fabric("ib-pair").flags(&["--explain"]);
    let impatient = passes(&fabric, "late_receive 0");
    impatient.assert_stdout("status 13, ERR\n").assert_printed("has no receive posted, and rnr_retry is 0");
    passes(&fabric, "late_receive 7").assert_stdout("status 0, RTS\n");
}

#[test]
fn a_send_that_waits_seconds_for_a_receive_is_reported_and_still_completes() {
    fabric("ib-pair")
        .flags(&["--explain"])
        .script("wait_until grep -q waiting .stderr | faults --only late_receive 7")
        .assert_stdout("status 0, RTS\n")
        .assert_printed("SEND wr_id 0x1: waiting for ")
        .assert_printed("has no receive posted");
}

#[test]
fn only_the_nth_call_of_a_verb_fails_and_it_has_no_effect() {
    passes(&fabric("ib-pair"), "nth_verb");
}

#[test]
fn the_nth_request_fails_moves_nothing_and_flushes_the_rest() {
    let script = "fakeverbs fault fail-request node1 REM_ACCESS_ERR --nth 3; faults --only third_request";
    fabric("ib-pair").script(script).assert_success();
}

#[test]
fn datagrams_are_lost_and_reordered_without_a_word_to_the_sender() {
    let fabric = fabric("ib-pair");
    for (fault, arrivals) in [
        ("loss node2", "1 2 3 4 "),
        ("loss node1 --nth 2", "1 3 4 "),
        ("reorder node1/fake0 --nth 2", "1 3 2 4 "),
        ("reorder all --nth 4", "1 2 3 4 "),
    ] {
        let script = format!("fakeverbs fault {fault}; faults --only datagrams 4");
        fabric.script(&script).assert_success().assert_stdout(arrivals);
    }
}

#[test]
fn a_failing_run_prints_a_seed_that_gives_the_same_faults_again() {
    let script =
        "fakeverbs fault loss all --rate 30%; fakeverbs fault reorder all --rate 0.2; faults --only datagrams 200";
    let failed = fabric("ib-pair").script(&format!("{script}; false"));
    let seed = failed.assert_code(1).assert_printed("--seed ").stderr.split_whitespace().last().unwrap();
    let with_seed = |seed: &str| fabric("ib-pair").flags(&["--seed", seed]).script(script);
    with_seed(seed).assert_success().assert_stdout(&failed.stdout).assert_not_printed("--seed");

    let other = with_seed(&(1u64 << 40).to_string());
    assert_ne!(other.stdout, failed.stdout);
    let arrivals: Vec<u32> = other.stdout.split_whitespace().map(|number| number.parse().unwrap()).collect();
    assert!((115..=165).contains(&arrivals.len()) && !arrivals.is_sorted(), "{other}");
    fabric("ib-pair").script("false").assert_not_printed("--seed");
}

#[test]
fn down_prints_the_seed_of_a_job_that_had_random_faults() {
    let script = r#"eval "$(fakeverbs up --seed 41)"; fakeverbs fault loss all --rate 1%; fakeverbs down"#;
    Fabric::new("ib-pair").outside(script).assert_success().assert_printed("--seed 41");
}

#[test]
fn delay_exposes_a_buffer_that_is_reused_before_its_completion() {
    let fabric = fabric("ib-pair");
    passes(&fabric, "early_reuse").assert_stdout("gathered: old\ninline: old\n");
    passes(&fabric, "early_reuse 'delay node1 500ms --nth 1'").assert_stdout("gathered: new\ninline: old\n");
}

#[test]
fn once_no_rule_is_armed_traffic_needs_no_supervisor() {
    passes(&fabric("ib-pair"), &format!("fast_path_returns {SUPERVISOR}"));
}

#[test]
fn the_supervisors_death_is_a_fatal_event_and_errors_instead_of_a_hang() {
    fabric("ib-pair")
        .outside(&format!(
            r#"eval "$(fakeverbs up)"
            rping -s & server=$!
            wait_for_server $server status_has ':7174 '
            faults --only supervisor_dies {SUPERVISOR}
            fails wait $server; fails ibv_devinfo"#
        ))
        .assert_success();
}
