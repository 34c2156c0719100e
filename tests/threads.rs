//! Many threads on the same queues. docs/robustness.md says how to run this under the sanitizers.

mod support;

use support::Fabric;

#[test]
fn eight_threads_share_queue_pairs_an_srq_and_a_cq() {
    Fabric::new("ib-pair")
        .client_with("threads", "cc", &["rig.c", "-libverbs", "-pthread"])
        .script("threads --only shared_queues 200 1")
        .assert_success()
        .assert_bytes_crossed("node1", "node1", 8 * 200 * 8);
}
