//! Many queue pairs and many peers, in a client with few descriptors.

mod support;

use std::time::Duration;

use support::Fabric;

#[test]
fn ten_thousand_connected_qps_fit_in_1024_descriptors() {
    Fabric::new("ib-pair")
        .client("many_qps")
        .deadline(Duration::from_secs(300))
        .script("ulimit -n 1024; many_qps 10000 $$")
        .assert_success()
        .assert_bytes_crossed("node1", "node1", 10_000 * 8);
}

#[test]
fn a_client_reaches_more_peers_than_it_has_descriptors_for() {
    Fabric::new("ib-pair")
        .client_with("scale_peers", "cc", &["rig.c", "-libverbs"])
        .script("scale_peers")
        .assert_success()
        .assert_bytes_crossed("node1", "node2", 100 * 5000)
        .assert_bytes_crossed("node2", "node1", 100 * 5000);
}
