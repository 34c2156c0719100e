//! The hardware models: how stock tools see them, that their limits hold, and that data moves on them.

mod support;

use fabric::topology::Link;
use fabric::topology_file::{Hardware, MODELS};
use support::{Fabric, ISOLATIONS, Listening};

const PINGPONG: Listening = Listening::Tcp(18515);

/// Two nodes, each with one device that has these keys.
fn pair_of(device: &str) -> Fabric {
    Fabric::from_toml(&format!(
        "[[node]]\nname = 'node[1-2]'\n[[node.device]]\nport.addresses = '198.51.100.{{n}}/24'\n{device}"
    ))
}

#[test]
fn devinfo_shows_a_models_identity_and_limits() {
    let shown = pair_of("model = 'connectx-3'").script("ibv_devinfo -v | tr -s '\\t' ' '");
    for line in [
        "hca_id: mlx4_0",
        "fw_ver: 2.42.5000",
        "vendor_id: 0x02c9",
        "vendor_part_id: 4099",
        "max_qp: 393144",
        "max_qp_wr: 16351",
        "gid_tbl_len: 128",
        "active_speed: 14.0 Gbps",
    ] {
        shown.assert_printed(line);
    }
}

#[test]
fn every_model_with_queue_pairs_carries_data_on_each_of_its_links() {
    let usable = MODELS.iter().map(Hardware::of).filter(|model| model.has_provider && model.limits.max_qp > 0);
    for (model, link) in usable.flat_map(|model| model.links.iter().map(|link| (&model.identity.model, *link))) {
        let fabric = pair_of(&format!("model = '{model}'\nport.link = '{}'", link.name()));
        let outcome = if link == Link::Iwarp {
            let listening = Listening::Printed("rdma_listen");
            fabric.pair("stdbuf -oL rping -s -d -C 10 -S 4096", listening, "rping -c -a 198.51.100.1 -V -C 10 -S 4096")
        } else if model == "efa" {
            fabric.pair("ibv_ud_pingpong -g 0 -c -n 40", PINGPONG, "ibv_ud_pingpong -g 0 -c -n 40 node1")
        } else {
            let command = format!("ibv_rc_pingpong -c -n 10 {}", if link == Link::Roce { "-g 3" } else { "" });
            fabric.pair(&command, PINGPONG, &format!("{command} node1"))
        };
        outcome.assert_success().assert_bytes_crossed("node2", "node1", 10 * 4096);
    }
}

#[test]
fn limits_are_enforced_exactly() {
    for (device, within, beyond, refusal) in [
        ("model = 'e810'", "rc_pingpong -g 3 -r 8127", "rc_pingpong -g 3 -r 8128", "Couldn't create QP"),
        ("limits.max_cqe = 100", "rc_pingpong -r 99", "rc_pingpong -r 100", "Couldn't create CQ"),
        ("limits.max_mr_size = '8 KiB'", "rc_pingpong -s 8192", "rc_pingpong -s 8193", "Couldn't register MR"),
        ("limits.max_qp = 4", "srq_pingpong -q 4", "srq_pingpong -q 5", "Couldn't create QP[4]"),
    ] {
        pair_of(device)
            .pair(&format!("ibv_{beyond} || ibv_{within} -n 10"), PINGPONG, &format!("ibv_{within} -n 10 node1"))
            .assert_success()
            .assert_printed(refusal)
            .assert_bytes_crossed("node2", "node1", 4096);
    }
}

#[test]
fn lstopo_shows_the_device_under_its_pci_parent() {
    for isolation in ISOLATIONS {
        let outcome =
            pair_of("model = 'connectx-6'\npci.address = '82:00.1'").isolation(isolation).script("lstopo-no-graphics");
        let indent = |line: &str| line.len() - line.trim_start().len();
        let mut lines = outcome.stdout.lines().skip_while(|line| !line.ends_with("PCI fa6e:82:00.1 (InfiniBand)"));
        let parent = lines.next().unwrap_or_else(|| panic!("no PCI function\n{outcome}"));
        let children: Vec<_> = lines.take_while(|line| indent(line) > indent(parent)).map(str::trim).collect();
        assert_eq!(children, ["Net \"ib0\"", "OpenFabrics \"mlx5_0\""], "{outcome}");
    }
}

#[test]
fn lspci_shows_the_card_and_its_driver() {
    pair_of("model = 'connectx-5'")
        .script("lspci -nk -s fa6e:01:")
        .assert_printed("fa6e:01:00.0 0207: 15b3:1017")
        .assert_printed("Kernel driver in use: mlx5_core");
}

#[test]
fn perftest_moves_data_on_mlx5_0() {
    for (link, test) in [("infiniband", "ib_write_bw"), ("roce", "ib_send_bw")] {
        let command = format!("{test} -d mlx5_0 -F -s 65536 -n 200");
        pair_of(&format!("model = 'connectx-6'\nport.link = '{link}'"))
            .pair(&command, PINGPONG, &format!("{command} node1"))
            .assert_success()
            .assert_printed("ibv_wr* API     : ON")
            .assert_bytes_crossed("node2", "node1", 200 * 65536);
    }
}

fn assert_ucx_moves_data(fabric: Fabric) {
    fabric
        .env("UCX_TLS", "rc")
        .env("UCX_NET_DEVICES", "mlx5_0:1")
        .pair("ucx_perftest", Listening::Tcp(13337), "ucx_perftest node1 -t tag_bw -s 65536 -n 100 -w 1")
        .assert_success()
        .assert_bytes_crossed("node2", "node1", 100 * 65536);
}

#[test]
fn ucx_moves_data_on_mlx5_0() {
    assert_ucx_moves_data(pair_of("model = 'connectx-6'"));
}

#[test]
#[cfg_attr(without_conda, ignore = "needs conda-forge packages: see scripts/install-test-deps")]
fn newest_ucx_moves_data_on_mlx5_0() {
    assert_ucx_moves_data(pair_of("model = 'connectx-6-dx'").conda("newest"));
}

#[test]
fn sysfs_counters_follow_the_traffic() {
    let counters = "(cd /sys/class/infiniband/fake0/ports/1/counters; cat port_{xmit,rcv}_{data,packets}) | xargs";
    for isolation in ISOLATIONS {
        let client = format!("{counters}; ibv_rc_pingpong -s 1024 -n 100 node1 >/dev/null; {counters}");
        Fabric::new("ib-pair")
            .isolation(isolation)
            .pair("ibv_rc_pingpong -s 1024 -n 100", PINGPONG, &client)
            .assert_stdout("0 0 0 0\n25600 100 25600 100\n");
    }
}

#[test]
fn ece_is_carried_by_the_models_that_have_it() {
    let run = |model| {
        let fabric = pair_of(&format!("model = '{model}'"));
        fabric.client_with("ece", "cc", &["rig.c", "-libverbs", "-lrdmacm", "-pthread"]).script("ece")
    };
    run("connectx-7").assert_success().assert_printed("ok options_reach_the_listener");
    run("connectx-5").assert_failure().assert_printed("ibv_query_ece(side.qp, &ece) is 95");
}
