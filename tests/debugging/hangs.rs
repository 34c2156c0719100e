//! `run --timeout` and `status` say who waits for what.

use crate::support::{Fabric, ISOLATIONS};
use crate::{assert_line, place};

fn with_hangs() -> Fabric {
    Fabric::new("ib-pair").client_with("hangs", "cc", &["rig.c", "-libverbs", "-lrdmacm", "-pthread"])
}

fn start(role: &str) -> String {
    format!("hangs --only {role} >{role} & wait_until grep -q waiting {role}\n")
}

#[test]
fn status_names_each_kind_of_hang_and_its_place() {
    let fabric = with_hangs().flags(&["--strict"]);
    for (role, parts) in [
        ("unsignalled", ["only unsignalled requests", "3 requests", "polled in spin_on (hangs.c:"]),
        ("other_cq", ["another CQ has 1 unpolled completion", "created in open_side (rig.c:", "from other_cq"]),
        ("not_armed_again", ["not armed", "ibv_req_notify_cq was not called again", "created in open_side"]),
        ("solicited_only", ["ibv_req_notify_cq", "solicited_only = 1", "IBV_SEND_SOLICITED"]),
        ("unacknowledged", ["ibv_destroy_cq waits", "ibv_ack_cq_events", &place("hangs.c", "ibv_destroy_cq")]),
        ("no_receive", ["waits for a receive", "has no receive posted", "from no_receive (hangs.c:"]),
        ("unanswered", ["never answered", "has not called rdma_get_cm_event", &place("hangs.c", "rdma_connect")]),
        ("unacknowledged_cm_event", ["rdma_destroy_id", "rdma_ack_cm_event", &place("hangs.c", "rdma_destroy_id")]),
    ] {
        let outcome = fabric.script(
            &(start(role)
                + "has_hang() { fakeverbs status | grep hang:; }; wait_until has_hang >found; head -1 found; kill $!"),
        );
        assert_line(outcome.assert_success(), &[&["fakeverbs: hang: node1"], &parts[..]].concat());
    }
}

#[test]
fn a_program_that_waits_for_a_message_is_no_hang_and_status_shows_its_queues() {
    let outcome = with_hangs()
        .script(&(start("idle") + "fakeverbs status | tr -s ' '; fakeverbs status --json >json; kill $!; cat json"));
    outcome.assert_success().assert_not_printed("hang:").assert_printed("receive 16 5\n").assert_printed("send 16 0\n");
    let json: serde_json::Value = serde_json::from_str(&outcome.stdout[outcome.stdout.find('{').unwrap()..]).unwrap();
    let queues = json["queues"].as_array().unwrap().iter();
    let used: Vec<_> =
        queues.filter(|queue| queue["used"] != 0).map(|queue| (&queue["kind"], &queue["used"])).collect();
    assert_eq!((used, &json["hangs"]), (vec![(&"receive".into(), &5.into())], &serde_json::json!([])));
}

#[test]
fn a_wait_for_a_peer_that_is_gone_says_so() {
    let outcome = with_hangs()
        .script(&(start("peer_gone") + "says() { fakeverbs status --hang | grep polled; }; wait_until says; kill $!"));
    assert_line(outcome.assert_success(), &["1 receive posted, and no message comes", "node1/fake0 has no qp"]);
}

#[test]
fn a_run_past_its_time_ends_with_124_and_the_report() {
    for isolation in ISOLATIONS {
        let run = format!("fakeverbs run --isolation {} --timeout 3s -- hangs --only unsignalled", isolation.name());
        let outcome = with_hangs().outside(&run);
        assert_line(outcome.assert_code(124), &["fakeverbs: hang: ", "unsignalled", &place("hangs.c", "ibv_poll_cq")]);
    }
}

#[test]
fn a_time_limit_leaves_a_quick_run_alone_and_holds_without_any_device() {
    let fabric = Fabric::new("ib-pair");
    fabric.outside("fakeverbs run --timeout 50 -- sh -c 'exit 7'").assert_code(7).assert_not_printed("fakeverbs");
    let stubborn = "fakeverbs run --timeout 100ms -- sh -c 'trap \"\" TERM; sleep 1000 & kill -STOP $$' | cat; exit ${PIPESTATUS[0]}";
    fabric.outside(stubborn).assert_code(124).assert_printed("fakeverbs: hang: no RDMA device is open");
    fabric.outside("fakeverbs run --timeout soon -- true").assert_code(2).assert_printed("is no duration");
}
