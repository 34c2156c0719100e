//! rdma-core's own examples pass from node2 to node1.

mod support;

use support::{Fabric, Listening};

const ITERATIONS: u64 = 100;

/// A program with its options, and the size of its messages.
const RUNS: [(&str, u64); 11] = [
    ("ibv_rc_pingpong -c", 4096),
    ("ibv_rc_pingpong -c -e", 4096),
    ("ibv_rc_pingpong -c", 65536),
    ("ibv_rc_pingpong -c -N", 4096),
    ("ibv_rc_pingpong -c -t", 4096),
    ("ibv_rc_pingpong -c -o -P", 4096),
    ("ibv_rc_pingpong -c -j", 4096),
    ("ibv_uc_pingpong -c", 4096),
    ("ibv_ud_pingpong -c", 1024),
    ("ibv_srq_pingpong -c -q 4", 4096),
    ("ibv_xsrq_pingpong", 4096),
];

fn every_pingpong_passes(fixture: &str, options: &str) {
    let fabric = Fabric::new(fixture);
    for (program, size) in RUNS {
        let command = format!("{program} -s {size} -n {ITERATIONS} {options}");
        fabric
            .pair(&command, Listening::Tcp(18515), &format!("{command} node1"))
            .assert_success()
            .assert_not_printed("invalid data")
            .assert_bytes_crossed("node2", "node1", size * ITERATIONS)
            .assert_bytes_crossed("node1", "node2", size * ITERATIONS);
    }
}

#[test]
fn every_pingpong_passes_on_infiniband() {
    every_pingpong_passes("ib-pair", "");
}

#[test]
fn every_pingpong_passes_on_roce() {
    every_pingpong_passes("roce-pair", "-g 3");
}

#[test]
fn the_stock_tools_show_an_active_device() {
    let fabric = Fabric::new("ib-pair");
    fabric.script("ibv_devinfo -v").assert_success().assert_printed("hca_id:\tfake0").assert_printed("PORT_ACTIVE");
    fabric.script("ibstat").assert_success().assert_printed("CA 'fake0'").assert_printed("State: Active");
}
