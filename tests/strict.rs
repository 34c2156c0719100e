//! `--strict` catches each misuse in `clients/mistakes.c`, and passes correct programs.

mod support;

use support::{Fabric, Listening};

fn with_mistakes(flags: &[&str]) -> Fabric {
    Fabric::new("ib-pair").flags(flags).client_with("mistakes", "cc", &["rig.c", "-libverbs", "-pthread"])
}

#[test]
fn each_misuse_works_by_luck_fails_under_strict_and_passes_once_mended() {
    let (lenient, strict) = (with_mistakes(&[]), with_mistakes(&["--strict"]));
    let cases = [
        ("changed_buffer", "the buffer of RDMA_WRITE wr_id 0x1 changed before its completion was polled"),
        ("changed_unsignalled_buffer", "wr_id 0x1, which is unsignalled, changed before a later completion"),
        ("deregistered_under_send", "deregistered while RDMA_READ wr_id 0x1 on qp"),
        ("deregistered_under_receive", "deregistered while RECV wr_id 0x1 on qp"),
        ("destroyed_address_handle", "destroyed while SEND wr_id 0x1 on qp"),
    ];
    for (case, report) in cases {
        let outcome = strict.script(&format!("mistakes --only {case}; echo passed"));
        outcome.assert_code(1).assert_stdout("passed\n").assert_printed("fakeverbs: misuse: node1/fake0 ");
        assert_eq!(outcome.assert_printed(report).stderr.lines().count(), 1, "{outcome}");
    }
    let all = |argument| cases.map(|(case, _)| format!("mistakes --only {case} {argument}\n")).concat();
    lenient.script(&all("")).assert_success().assert_not_printed("fakeverbs:");
    let lawful = "mistakes --only lawful_reuse; mistakes --only answered_sends";
    strict.script(&(all("mended") + lawful)).assert_success().assert_not_printed("fakeverbs:");
}

#[test]
fn an_unsignalled_buffer_is_followed_through_switches_too() {
    let fabric = Fabric::new("fat-tree").flags(&["--strict"]).client_with("mistakes", "cc", &["rig.c", "-libverbs"]);
    fabric.script("mistakes --only lawful_reuse").assert_success().assert_not_printed("fakeverbs:");
    fabric.script("mistakes --only changed_unsignalled_buffer").assert_code(1).assert_printed("which is unsignalled");
}

#[test]
fn leaks_are_warnings_that_do_not_fail_the_run() {
    let outcome = with_mistakes(&["--strict"]).script("mistakes --only leak");
    outcome
        .assert_success()
        .assert_printed("fakeverbs: warning: node1/fake0")
        .assert_printed("leaked 1 pd, 1 mr, 2 cq, 1 qp");
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome}");
}

#[test]
fn down_reports_the_misuse_of_a_whole_job() {
    with_mistakes(&[])
        .outside(r#"eval "$(fakeverbs up --strict)"; mistakes --only changed_buffer; echo passed; fakeverbs down"#)
        .assert_code(1)
        .assert_stdout("passed\n")
        .assert_printed("changed before its completion");
}

#[test]
fn perftest_passes() {
    let fabric = Fabric::new("ib-pair").flags(&["--strict"]);
    for test in ["ib_send_bw -n 200", "ib_write_bw -b -n 200", "ib_read_bw -n 200", "ib_write_lat -n 20"] {
        let command = format!("{test} -F -s 1024");
        let outcome = fabric.pair(&command, Listening::Tcp(18515), &format!("{command} node1"));
        outcome.assert_success().assert_not_printed("misuse");
        assert!(outcome.tx_bytes("node1") + outcome.tx_bytes("node2") >= 20 * 1024, "{outcome}");
    }
}

#[test]
fn rping_passes() {
    for fixture in ["ib-pair", "iwarp-pair"] {
        Fabric::new(fixture)
            .flags(&["--strict"])
            .pair("rping -s", Listening::When("status_has ':7174 '"), "rping -c -V -C 50 -a 198.51.100.1")
            .assert_success()
            .assert_not_printed("misuse")
            .assert_bytes_crossed("node2", "node1", 50 * 64);
    }
}
