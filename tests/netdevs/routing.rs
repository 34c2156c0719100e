//! What crosses routers and VLANs, and what is said of that which doesn't.

use crate::support::{Fabric, Isolation, Listening, Outcome};

fn pingpong(fixture: &str, server: &str, client: &str) -> Outcome {
    let (server, client) = (format!("ibv_rc_pingpong -n 10 {server}"), format!("ibv_rc_pingpong -n 10 {client} node1"));
    Fabric::new(fixture).flags(&["--explain"]).pair(&server, Listening::Tcp(18515), &client)
}

#[test]
fn only_a_global_v2_gid_crosses_a_router() {
    pingpong("routed-roce", "-g 3", "-g 3").assert_success().assert_bytes_crossed("node2", "node1", 40_960);
    pingpong("routed-roce", "-g 2", "-g 2").assert_failure().assert_printed("is RoCE v1, which can't cross the router");
    pingpong("routed-roce", "-g 1", "-g 1").assert_failure().assert_printed("which only a router reaches");
}

#[test]
fn a_route_with_a_hop_limit_of_1_ends_at_the_router() {
    let fabric = Fabric::new("routed-roce");
    let fabric = fabric.flags(&["--explain", "--fault=route-add node2/eth1 198.51.100.1 via 203.0.113.254 hoplimit 1"]);
    let outcome = fabric.pair("ibv_rc_pingpong -g 3", Listening::Tcp(18515), "ibv_rc_pingpong -g 3 node1");
    outcome.assert_failure().assert_printed("the hop limit is 1, so the packet ends at the router 203.0.113.254");
}

#[test]
fn rdma_cm_and_tcp_cross_routers_and_vlans_in_both_isolations() {
    for isolation in [Isolation::Mount, Isolation::Preload] {
        for fixture in ["routed-roce", "vlan"] {
            let fabric = Fabric::new(fixture).isolation(isolation);
            let outcome = fabric.pair("rping -s -C 3", Listening::RdmaCm(7174), "rping -c -C 3 -a 198.51.100.1");
            outcome.assert_success().assert_bytes_crossed("node2", "node1", 3 * 64);
            let command = format!("ibv_rc_pingpong -n 1 -g {}", if fixture == "vlan" { 5 } else { 3 });
            fabric.pair(&command, Listening::Tcp(18515), &format!("{command} 198.51.100.1")).assert_success();
        }
    }
}

#[test]
fn the_wrong_vlan_and_the_wrong_rail_are_named() {
    pingpong("vlan", "-g 9", "-g 5").assert_failure().assert_printed("on VLAN 100, and the frames are on VLAN 200");
    let outcome = pingpong("gpu-rails", "-d mlx5_0 -g 3", "-d mlx5_1 -g 3");
    outcome.assert_failure().assert_printed("rail0 has no route to 198.19.1.2").assert_printed("on network \"rail1\"");
}

#[test]
fn doctor_says_what_keeps_a_port_from_a_peer() {
    for (fixture, peer, words) in [
        ("gpu-rails", "198.19.1.2", ["is on another rail", "use mlx5_1/1"]),
        ("routed-roce", "203.0.113.2", ["behind the router 198.51.100.254", "GID index 3"]),
        ("vlan", "198.51.100.2", ["is on VLAN 100", "GID index 5"]),
    ] {
        let outcome = Fabric::new(fixture).script(&format!("fakeverbs doctor --peer {peer}"));
        outcome.assert_code(1).assert_printed(words[0]).assert_printed(words[1]);
    }
    Fabric::new("roce-pair").script("fakeverbs doctor --peer 198.51.100.2").assert_success();
}

#[test]
fn mpi_runs_over_ucx_between_two_subnets() {
    let outcome = Fabric::new("routed-roce").client_with("mpi_collectives", "mpicc.openmpi", &["-O2"]).script(
        "mpirun.openmpi --host node1,node2 --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \
            -x UCX_TLS=rc_v,self mpi_collectives 65536",
    );
    outcome
        .assert_success()
        .assert_bytes_crossed("node1", "node2", 65536)
        .assert_bytes_crossed("node2", "node1", 65536);
}
