//! `--explain`: each failure has a line that names its true cause.

mod support;

use support::{Fabric, Listening, Outcome};

fn explained(fixture: &str) -> Fabric {
    Fabric::new(fixture).flags(&["--explain"])
}

fn mistake(case: &str) -> Outcome {
    let fabric = explained("ib-pair").client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"]);
    let outcome = fabric.script(&format!("mistakes --only {case}"));
    outcome.assert_success();
    outcome
}

fn pingpong(fixture: &str, server: &str, client: &str) -> Outcome {
    let command = "ibv_rc_pingpong -e -n 10";
    explained(fixture).pair(&format!("{command} {server}"), Listening::Tcp(18515), &format!("{command} {client} node1"))
}

/// Asserts that one explanation has all the parts.
#[track_caller]
fn assert_explains(outcome: &Outcome, parts: &[&str]) {
    let mut lines = outcome.stderr.lines().filter(|line| line.starts_with("fakeverbs: "));
    assert!(lines.any(|line| parts.iter().all(|part| line.contains(part))), "no line has {parts:?}\n{outcome}");
}

#[test]
fn a_refused_address_is_explained_by_the_port_that_refuses_it() {
    let roce = "modify to RTR: EINVAL: port 1 is RoCE, so the address needs a GRH (is_global is 0)";
    for (fixture, options, parts) in [
        ("netdev-name", "", ["node1/mlx4_0 qp 0x", roce]),
        ("vpi", "", ["node1/mlx4_0 qp 0x", roce]),
        ("grh-required", "", ["modify to RTR: EINVAL", "IBV_QPF_GRH_REQUIRED"]),
    ] {
        assert_explains(pingpong(fixture, options, options).assert_failure(), &parts);
    }
    let outcome = pingpong("gid-holes", "-g 3", "-g 9");
    assert_explains(
        outcome.assert_failure(),
        &["modify to RTR", "sgid_index 3 is an empty slot; port 1 uses 4, 5, 6, 7"],
    );
}

#[test]
fn roce_v1_against_v2_connects_and_then_fails_with_status_12() {
    let outcome = pingpong("roce-pair", "-g 2", "-g 3");
    outcome.assert_failure().assert_printed("remote address:").assert_printed("retry counter exceeded (12)");
    assert_explains(&outcome, &["node2/fake0 qp", "RETRY_EXC_ERR", "index 3 is RoCE v2", "2, is RoCE v1"]);
}

#[test]
fn a_run_without_failures_has_no_explanation() {
    for options in ["-g 2", "-g 3"] {
        let outcome = pingpong("roce-pair", options, options);
        outcome.assert_success().assert_bytes_crossed("node2", "node1", 40960).assert_not_printed("fakeverbs:");
    }
}

#[test]
fn low_memlock_is_named_for_a_cq_and_for_a_region() {
    let outcome = explained("low-memlock").script("fails ibv_rc_pingpong -r 4095; fails ibv_rc_pingpong -s 131072");
    assert_explains(outcome.assert_success(), &["create_cq: ENOMEM", "memlock", "65536"]);
    assert_explains(&outcome, &["reg_mr: ENOMEM", "memlock", "65536"]);
}

#[test]
fn rdma_cm_failures_name_the_missing_address_and_the_zero_guid() {
    let outcome = explained("back-to-back").script("fails rping -s -a node1; fails rping -c -a node2");
    assert_explains(outcome.assert_success(), &["node1", "bind", "ENODEV", "no RDMA device"]);
    assert_explains(&outcome, &["node1", "ADDR_ERROR", "no RDMA device"]);
    let outcome = explained("zero-guid").script("rping -c -a 198.51.100.2");
    assert_explains(outcome.assert_failure(), &["node1/fake0", "zero node_guid"]);
}

#[test]
fn a_port_that_is_not_up_is_named_when_a_request_times_out() {
    let fabric = explained("ports-not-up").client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"]);
    let outcome = fabric.script("mistakes --only changed_buffer");
    assert_explains(outcome.assert_failure(), &["RETRY_EXC_ERR", "port node1/fake0/1 is down"]);
}

#[test]
fn a_device_file_that_does_not_open_is_explained() {
    let fabric = Fabric::from_toml("[[node]]\nname = 'node1'\n[[node.device]]\nname = 'fake0'\ncdev = 'denied'\n");
    let outcome = fabric.flags(&["--explain"]).script("ibv_devinfo");
    assert_explains(outcome.assert_failure(), &["node1/fake0", "EACCES", "/dev/infiniband/uverbs0"]);
}

#[test]
fn an_error_completion_is_explained_at_both_ends_with_its_values() {
    let outcome = mistake("write_past_the_region");
    assert_explains(&outcome, &["RDMA_WRITE wr_id 0x1: REM_ACCESS_ERR", "9 bytes"]);
    assert_explains(&outcome, &["QP_ACCESS_ERR", "9 bytes"]);
}

#[test]
fn silent_drops_are_explained() {
    let outcome = mistake("dropped_datagrams");
    assert_explains(&outcome, &["SEND wr_id 0x1: dropped", "has no receive posted"]);
    assert_explains(&outcome, &["SEND wr_id 0x2: dropped", "0x2222", "0x11111111"]);
}

#[test]
fn repeats_are_folded_into_a_count() {
    let outcome = mistake("repeated_refusal");
    assert_eq!(outcome.stderr.lines().count(), 2, "{outcome}");
    assert_explains(&outcome, &["50 times in all", "post_recv: EINVAL: the QP is in RESET"]);
}

#[test]
fn nothing_is_explained_unless_asked() {
    let outcome = Fabric::new("low-memlock").script("ibv_rc_pingpong -r 4095");
    outcome.assert_failure().assert_printed("Couldn't create CQ").assert_not_printed("fakeverbs:");
}

#[test]
fn under_up_the_explanations_go_to_the_stderr_that_up_had() {
    Fabric::new("ib-pair")
        .outside(
            r#"eval "$(fakeverbs up -f low-memlock --explain 2>explain.log)"
            fails ibv_rc_pingpong -r 4095; fakeverbs down; cut -d: -f2-4 explain.log"#,
        )
        .assert_success()
        .assert_stdout(" node1/fake0: create_cq: ENOMEM\n");
}
