//! `--chaos` breaks the programs that a card would, and no others. The bugs are in `clients/liberties.c`.

use std::time::Duration;

use crate::support::{Fabric, Listening};

/// scripts/test-clients asks for 20.
fn seeds() -> u32 {
    std::env::var("FAKEVERBS_TEST_SEEDS").map_or(1, |count| count.parse().unwrap())
}

fn with_client(name: &str) -> Fabric {
    Fabric::new("ib-pair")
        .client_with(name, "cc", &["rig.c", "-libverbs", "-pthread"])
        .deadline(Duration::from_secs(600))
}

fn check_liberty(name: &str) {
    let run = |twin| format!("fakeverbs run --chaos --seed $seed -- liberties --only {name} {twin}");
    let (buggy, correct) = (run("buggy"), run("correct"));
    let script = format!("for seed in $(seq {}); do {correct}; {buggy} || echo caught; done", seeds());
    let outcome = with_client("liberties").outside(&script);
    let caught = outcome.assert_success().stdout.matches("caught").count() as u32;
    println!("{name}: caught on {caught} of {} seeds", seeds());
    assert!(caught >= seeds() - seeds() / 20, "{outcome}");
    outcome.assert_printed("come again with --seed ");
}

macro_rules! liberties {
    ($($name:ident,)+) => {$(
        #[test]
        fn $name() {
            check_liberty(stringify!($name));
        }
    )+};
}

liberties! {
    a_buffer_is_read_late,
    an_unreliable_buffer_is_read_late,
    a_datagram_is_read_late,
    a_buffer_is_read_again,
    qps_interleave,
    a_completion_comes_long_after_the_data,
    the_senders_completion_comes_after_the_receivers,
    a_write_overtakes_a_read,
    a_write_overtakes_an_atomic,
    a_write_reads_its_buffer_before_a_read_has_filled_it,
    a_write_lands_in_pieces,
    a_relaxed_write_lands_in_any_order,
    a_send_has_no_byte_len,
    a_failure_has_no_opcode,
    a_poll_comes_back_short,
    an_event_comes_after_its_completion,
}

#[test]
fn strict_names_each_missing_fence_and_accuses_no_fenced_twin() {
    let fabric = with_client("liberties").flags(&["--strict"]);
    for (name, words) in [
        ("a_write_overtakes_a_read", "changes remote bytes of RDMA_READ"),
        ("a_write_overtakes_an_atomic", "changes remote bytes of ATOMIC_FETCH_AND_ADD"),
        ("a_write_reads_its_buffer_before_a_read_has_filled_it", "sends from the buffer of RDMA_READ"),
    ] {
        let outcome = fabric.script(&format!("liberties --only {name} buggy"));
        outcome
            .assert_code(1)
            .assert_printed(words)
            .assert_printed("has no fence")
            .assert_printed("post_both (liberties.c:");
        fabric.script(&format!("liberties --only {name} correct")).assert_success();
    }
}

#[test]
fn transfers_survive_packets_that_are_lost_corrupted_and_doubled() {
    let faults = ["loss", "corruption", "duplication"].map(|kind| format!("--fault=packet-{kind} all --rate 1%"));
    let fabric = Fabric::new("ib-pair").flags(&faults.each_ref().map(String::as_str));
    let rping = "rping -V -C 10 -S 9000";
    let outcome = fabric.pair(&format!("{rping} -s"), Listening::RdmaCm(7174), &format!("{rping} -c -a 198.51.100.1"));
    outcome.assert_success().assert_not_printed("data mismatch").assert_bytes_crossed("node2", "node1", 90_000);
}

#[test]
fn a_link_that_loses_every_packet_times_out_with_that_cause() {
    let fabric = Fabric::new("ib-pair").flags(&["--explain", "--fault=packet-loss node2"]);
    let outcome = fabric.pair("ibv_rc_pingpong", Listening::Tcp(18515), "ibv_rc_pingpong node1");
    outcome.assert_failure().assert_printed("(timeout 14, retry_cnt 7): the fault packet-loss was injected");
}
