//! `fakeverbs capture`: a captured host replays as the original, to stock tools.

mod support;

use support::{Fabric, ISOLATIONS, Isolation};

/// Runs `observe` in `original`, captures there, and runs it again in the replay. Returns what both printed.
#[track_caller]
fn assert_replays(original: &Fabric, observe: &str) -> String {
    let observe = format!("{{ {observe}; }} 2>&1");
    let before = original.script(&format!("fakeverbs capture >captured.toml; {observe}"));
    before.assert_success();
    Fabric::from_toml(&original.read("captured.toml")).script(&observe).assert_success().assert_stdout(&before.stdout);
    before.stdout
}

#[test]
fn every_fixture_replays_with_the_same_devinfo() {
    for fixture in fabric::topology_file::FIXTURES {
        let seen = assert_replays(&Fabric::new(fixture.name), "ibv_devinfo -v || echo failed; ibstat");
        let expected = if fixture.name == "missing-provider" { "No IB devices found" } else { "max_qp_wr:" };
        assert!(seen.contains(expected), "{}:\n{seen}", fixture.name);
    }
}

#[test]
fn replay_keeps_what_sysfs_does_not_show() {
    let topology = "
        [[node]]
        name = 'gpu17'
        memlock = '1 MiB'
        [[node.device]]
        model = 'connectx-7'
        vendor_id = 0x119f
        limits = { max_qp = 64, max_mr_size = '8 GiB', atomic_cap = 'none', xrc = false, max_dm_size = 0 }
        port = { active_mtu = 2048, grh_required = true, addresses = '203.0.113.17/26' }
        [[node.device]]
        cdev = 'denied'";
    for isolation in ISOLATIONS {
        let original = Fabric::from_toml(topology).isolation(isolation);
        assert_replays(&original, "hostname; ibv_devinfo -v -d mlx5_0");
        let node = fabric::topology_file::parse(&original.read("captured.toml"), "").unwrap().nodes.remove(0);
        let port = &node.devices[0].ports[0];
        assert_eq!(port.netdev.as_ref().unwrap().addresses[0].to_string(), "203.0.113.17/26");
        assert_eq!((node.memlock, port.grh_required), (Some(1 << 20), true));
        assert_eq!(node.devices[1].cdev, fabric::topology::Cdev::Denied);
    }
}

#[test]
fn both_isolations_capture_the_same() {
    let [mount, preload] = [Isolation::Mount, Isolation::Preload]
        .map(|isolation| Fabric::new("bond").isolation(isolation).script("fakeverbs capture"));
    preload.assert_success().assert_printed("bond = [").assert_stdout(&mount.stdout);
}

#[test]
fn partial_copy_of_an_old_host_replays_for_ibstat() {
    let files = [
        ("hca_type", "MT4099"),
        ("fw_ver", "2.11.500"),
        ("node_guid", "0002:c903:0012:3450"),
        ("ports/1/lid", "0x3a4"),
        ("ports/1/rate", "56 Gb/sec (4X FDR)"),
    ];
    let add =
        |lab: Fabric, (name, text)| lab.file(&format!("copy/class/infiniband/mlx4_0/{name}"), format!("{text}\n"));
    let lab = files.into_iter().fold(Fabric::new("./captured.toml"), add);
    lab.outside("fakeverbs capture --sysfs copy >captured.toml").assert_success().assert_printed("defaulted: state");
    lab.script("ibstat")
        .assert_printed("Node GUID: 0x0002c90300123450")
        .assert_printed("Base lid: 932")
        .assert_printed("Rate: 56")
        .assert_printed("Firmware version: 2.11.500");
}

#[test]
fn anonymised_capture_hides_the_host_and_still_connects() {
    let original =
        Fabric::from_toml("node = { name = 'payroll', device.port = { link = 'roce', addresses = '203.0.113.9' } }");
    let captured = original.script("fakeverbs capture --anonymise");
    captured.assert_success().assert_not_printed("payroll").assert_not_printed("203.0.113").assert_not_printed("02fa");
    Fabric::from_toml(&captured.stdout)
        .script(
            "ibv_rc_pingpong -g 3 -n 10 & wait_for_server $! listens_on_tcp node1 18515
            ibv_rc_pingpong -g 3 -n 10 localhost; wait $!",
        )
        .assert_success()
        .assert_printed("GID ::ffff:10.0.0.1")
        .assert_bytes_crossed("node1", "node1", 10 * 4096);
}

#[test]
fn tree_without_devices_is_refused() {
    let lab = Fabric::new("ib-pair").file("copy/class/net/eth0/mtu", "1500\n");
    lab.outside("fakeverbs capture --sysfs copy")
        .assert_failure()
        .assert_stdout("")
        .assert_printed("no RDMA device in copy");
    lab.outside("fakeverbs capture --sysfs typo").assert_failure().assert_printed("typo: No such file");
}
