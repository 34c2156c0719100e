//! The tools with which operators watch a host.

use crate::support::{Fabric, Isolation, require};

/// Leaves node2 writing to this node, with queue pairs that rdma_cm has connected.
const TRAFFIC: &str = "ib_write_bw -R -F --run_infinitely -s 64 >/dev/null &
    wait_until status_has :18515
    fakeverbs exec node2 -- ib_write_bw -R -F --run_infinitely -s 64 198.51.100.1 >/dev/null &\n";

#[test]
fn rdma_shows_a_running_perftests_objects_and_traffic() {
    for isolation in [Isolation::Mount, Isolation::Preload] {
        let outcome = Fabric::new("roce-pair").isolation(isolation).script(&format!(
            "{TRAFFIC} is_written() {{ rdma statistic show | grep -q 'rx_write_requests [1-9]'; }}; wait_until is_written
            rdma resource; for kind in qp cm_id cq mr pd ctx srq; do rdma resource show $kind; done; kill %1 %2"
        ));
        for text in [
            "fake0: pd ",
            "type RC state RTS",
            "state CONNECT ps TCP",
            "src-addr 198.51.100.1:18515",
            "mrlen 8192",
            "cqe ",
            "comm ib_write_bw",
        ] {
            outcome.assert_success().assert_printed(text);
        }
    }
}

/// It is written in Go, so the library does not see it read.
#[test]
fn node_exporter_sees_the_traffic_grow() {
    require("prometheus-node-exporter", "prometheus-node-exporter");
    let outcome = Fabric::new("roce-pair").isolation(Isolation::Mount).script(&format!(
        "prometheus-node-exporter --collector.disable-defaults --collector.infiniband --web.listen-address 127.0.0.1:9100 &
        {TRAFFIC} received() {{ curl -s --noproxy '*' 127.0.0.1:9100/metrics | grep '^node_infiniband_port_data_received_bytes.* [1-9]'; }}
        first=$(wait_until received); has_grown() {{ [ \"$(received)\" != \"$first\" ]; }}; wait_until has_grown
        received; kill %1 %2 %3"
    ));
    outcome.assert_success().assert_printed("{device=\"fake0\",port=\"1\"}");
}

#[test]
fn hw_counters_count_failures_and_follow_faults() {
    let outcome = Fabric::new("ib-pair").script(
        "fakeverbs fault packet-duplication node1 --nth 2; fakeverbs fault fail-request node1 REM_ACCESS_ERR --nth 5
        fakeverbs fault count node1 np_cnp_sent 9
        fakeverbs exec node2 -- ibv_rc_pingpong -r 10 >/dev/null & wait_until listens_on_tcp node2 18515
        fails ibv_rc_pingpong -r 10 node2 >/dev/null; kill %1; cd /sys/class/infiniband/fake0/ports/1/hw_counters
        cat req_cqe_error req_remote_access_errors np_cnp_sent; fakeverbs exec node2 -- cat $PWD/duplicate_request",
    );
    outcome.assert_success().assert_stdout("1\n1\n9\n1\n");
}

#[test]
fn each_model_has_only_its_drivers_counters() {
    for (model, groups) in [("connectx-6", "counters\nhw_counters\n"), ("efa", "hw_counters\n"), ("qib", "counters\n")]
    {
        let fabric = Fabric::from_toml(&format!("node = {{ name = 'a', device.model = '{model}' }}"));
        fabric.script("ls /sys/class/infiniband/*/ports/1 | grep counters").assert_stdout(groups);
    }
}

#[test]
fn ethtool_shows_the_cards_driver_and_speed() {
    require("ethtool", "ethtool");
    for isolation in [Isolation::Mount, Isolation::Preload] {
        let outcome = Fabric::new("gpu-rails").isolation(isolation).script("ethtool -i rail1; ethtool rail1");
        for text in ["driver: mlx5_core", "bus-info: fa6e:3c:00.0", "Speed: 400000Mb/s", "Link detected: yes"] {
            outcome.assert_success().assert_printed(text);
        }
    }
}
