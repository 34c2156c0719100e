//! `fakeverbs sweep` finds the error paths that crash or hang, and passes those that don't.

use crate::support::Fabric;
use crate::{assert_line, place};

#[test]
fn an_unchecked_reg_mr_and_an_unhandled_accept_are_found_once_each_and_replay() {
    let fabric = Fabric::new("ib-pair").client("error_paths");
    // Nobody sees the status of a process in the background.
    let outcome = fabric.outside("fakeverbs sweep -j 8 --junit sweep.xml -- sh -c 'error_paths careless & wait'");
    assert_line(
        outcome.assert_code(1),
        &["crash after `fail-verb node1 reg_mr ENOMEM`", &place("error_paths.c", "= ibv_reg_mr")],
    );
    assert_line(&outcome, &["SIGSEGV in register_buffer", &place("error_paths.c", "mr->lkey")]);
    assert_line(&outcome, &["after `fail-verb node1 rdma_accept EINVAL`", &place("error_paths.c", "!rdma_accept")]);
    assert_line(&outcome, &["never answered", "has not called rdma_accept or rdma_reject"]);
    outcome.assert_printed("findings: 2\n").assert_printed("runs done");

    let junit = fabric.read("sweep.xml");
    assert!(junit.contains(r#"name="cm-disconnect node1 --at establish --nth 1""#), "{junit}");
    assert!(junit.contains(r#"<failure type="crash""#) && junit.contains(r#"<failure type="hang""#), "{junit}");
    let replay = outcome.stdout.lines().find_map(|line| line.strip_prefix("    replay: ")).unwrap();
    assert!(replay.contains("fail-verb node1 reg_mr ENOMEM --nth 1"), "{outcome}");
    fabric.outside(&replay.replace("careless & wait", "careless")).assert_code(128 + libc::SIGSEGV);
}

#[test]
fn the_corrected_twin_is_clean() {
    let outcome = Fabric::new("ib-pair").client("error_paths").outside("fakeverbs sweep -j 8 -- error_paths");
    outcome.assert_success().assert_printed("never reached: 0; findings: 0\n");
}

#[test]
fn a_command_that_fails_with_no_fault_is_refused_with_its_output() {
    let outcome = Fabric::new("ib-pair").outside("fakeverbs sweep -f roce-pair -- sh -c 'ibv_devinfo; exit 3'");
    outcome.assert_code(2).assert_printed("Ethernet").assert_printed("the command fails with no fault");
}

#[test]
fn a_script_that_waits_for_a_peer_that_gave_up_before_it_connected_has_no_finding() {
    let script = "fakeverbs sweep -j 8 --samples 1 -- sh -c 'ibv_devinfo || sleep 1000'";
    Fabric::new("ib-pair").outside(script).assert_success().assert_printed("waiting for a peer that had given up");
}
