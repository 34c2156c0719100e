//! perftest's latency and bandwidth tests pass from node2 to node1, on each transport that they apply to.

mod support;

use support::{Fabric, Listening};

const ITERATIONS: u64 = 50;

/// An operation, the size of its messages, and its transports.
const OPERATIONS: [(&str, u64, &[&str]); 4] = [
    ("send", 1024, &["RC", "UC", "UD", "XRC"]),
    ("write", 4096, &["RC", "UC", "XRC"]),
    ("read", 4096, &["RC", "XRC"]),
    ("atomic", 8, &["RC", "XRC"]),
];

fn passes(fixture: &str, measure: &str, options: &str, wanted: impl Fn(&str) -> bool) {
    let fabric = Fabric::new(fixture);
    for (operation, size, transports) in OPERATIONS {
        let sized = if operation == "atomic" { String::new() } else { format!("-s {size}") };
        let (from, to) = if matches!(operation, "read" | "atomic") { ("node1", "node2") } else { ("node2", "node1") };
        for transport in transports.iter().filter(|transport| wanted(transport)) {
            let command = format!("ib_{operation}_{measure} -F -c {transport} -n {ITERATIONS} {sized} {options}");
            fabric
                .pair(&command, Listening::Tcp(18515), &format!("{command} node1"))
                .assert_success()
                .assert_printed("#bytes")
                .assert_bytes_crossed(from, to, size * ITERATIONS);
        }
    }
}

#[test]
fn latency_tests_pass_on_infiniband() {
    passes("ib-pair", "lat", "", |_| true);
}

#[test]
fn bandwidth_tests_pass_on_infiniband() {
    passes("ib-pair", "bw", "", |_| true);
}

#[test]
fn bandwidth_tests_pass_on_roce() {
    passes("roce-pair", "bw", "-x 3", |transport| matches!(transport, "RC" | "UD"));
}

#[test]
fn an_unreadable_xrc_file_from_one_run_does_not_reach_the_next() {
    let fabric = Fabric::new("ib-pair");
    let command = "ib_send_bw -F -c XRC -n 5";
    let server = format!("{command}; touch /tmp/xrc_domain_server; chmod 0 /tmp/xrc_domain_server");
    for _ in 0..2 {
        fabric.pair(&server, Listening::Tcp(18515), &format!("{command} node1")).assert_success();
    }
}

#[test]
fn latency_tests_pass_when_they_sleep_on_events() {
    for command in ["ib_send_lat -F -e -s 8 -n 5000", "ib_read_lat -F -e -s 8 -n 5000"] {
        let outcome = Fabric::new("ib-pair").pair(command, Listening::Tcp(18515), &format!("{command} node1"));
        outcome.assert_success().assert_bytes_crossed("node1", "node2", 8 * 5000);
    }
}
