//! Every finding says where in the program it comes from.

use crate::support::Fabric;
use crate::{assert_line, place};

#[test]
fn misuse_and_leaks_name_their_calls() {
    let fabric =
        Fabric::new("ib-pair").flags(&["--strict"]).client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"]);
    let outcome =
        fabric.script("for case in changed_buffer deregistered_under_send leak; do mistakes --only $case; done");
    assert_line(
        &outcome,
        &["changed before", "; posted in submit (rig.c:", "from changed_buffer (mistakes.c:", "; polled in "],
    );
    assert_line(&outcome, &["deregistered while", "; called in deregister", &place("mistakes.c", "ibv_dereg_mr")]);
    assert_line(&outcome, &["leaked", "the oldest, pd ", "was made in open_side (rig.c:"]);
}

#[test]
fn a_failed_verb_request_and_rdma_cm_call_name_their_places() {
    let fabric = Fabric::new("ib-pair").client("error_paths");
    for (fault, line, code) in [
        ("fail-verb node1 reg_mr ENOMEM", "reg_mr: ENOMEM", "= ibv_reg_mr"),
        ("fail-request node1 RETRY_EXC_ERR", "SEND wr_id 0x0: RETRY_EXC_ERR", "ibv_post_send"),
        ("fail-verb node1 rdma_accept EINVAL", "rdma_accept: EINVAL", "!rdma_accept"),
        ("cm-reject node1", "REJECTED", "rdma_connect"),
    ] {
        let outcome = fabric.outside(&format!("fakeverbs run --explain --fault '{fault}' -- error_paths"));
        assert_line(outcome.assert_code(1), &[line, &place("error_paths.c", code)]);
    }
}
