//! Captures of `ibv_devinfo` alone, as people paste it.

use fabric::address::{Guid, Lid, Mtu};
use fabric::topology::{Device, GidType, Link};
use fabric::topology_file;

use super::*;

const VERBOSE: &str = "hca_id:\tmlx5_2
\ttransport:\t\t\tInfiniBand (0)
\tfw_ver:\t\t\t\t22.31.1014
\tnode_guid:\t\t\tb8ce:f603:0000:00a0
\tvendor_id:\t\t\t0x02c9
\tvendor_part_id:\t\t\t4125
\tboard_id:\t\t\tLAB_0001
\tphys_port_cnt:\t\t\t1
\tmax_qp:\t\t\t\t4096
\tdevice_cap_flags:\t\t0xed721c36
\t\t\t\t\tBAD_PKEY_CNTR
\t\t\t\t\tXRC
\t\tport:\t1
\t\t\tstate:\t\t\tPORT_ACTIVE (4)
\t\t\tactive_mtu:\t\t4096 (5)
\t\t\tlink_layer:\t\tEthernet
\t\t\tgid_tbl_len:\t\t255
\t\t\tactive_width:\t\t2X (16)
\t\t\tactive_speed:\t\t50.0 Gbps (64)
\t\t\tGID[  0]:\t\tfe80:0000:0000:0000:bace:f6ff:fe00:00a0, RoCE v1
\t\t\tGID[  1]:\t\tfe80::bace:f6ff:fe00:a0, RoCE v2
\t\t\tGID[  4]:\t\t0000:0000:0000:0000:0000:ffff:c633:6409, RoCE v1
\t\t\tGID[  5]:\t\t::ffff:198.51.100.9, RoCE v2
";

fn replay(text: &str) -> (Vec<Device>, String) {
    let capture = capture(Source::Devinfo(text), false).unwrap_or_else(|error| panic!("{error}:\n{text}"));
    (topology_file::parse(&capture.topology, "").unwrap().nodes.remove(0).devices, capture.notes.join("\n"))
}

#[test]
fn verbose_output_gives_the_card_its_limits_and_its_gids() {
    let (devices, notes) = replay(VERBOSE);
    let [Device { name, identity, node_guid, limits, ports, .. }] = &devices[..] else { panic!("{devices:?}") };
    assert_eq!([name, &identity.model, &identity.fw_ver], ["mlx5_2", "connectx-6-dx", "22.31.1014"]);
    assert_eq!((*node_guid, limits.max_qp, limits.xrc), (Guid(0xb8ce_f603_0000_00a0), 4096, true));
    let (port, netdev) = (&ports[0], ports[0].netdev.as_ref().unwrap());
    assert_eq!((port.link, port.active_mtu, port.rate().megabits()), (Link::Roce, Mtu::B4096, 100_000));
    assert_eq!((port.gid(3), port.gid(5).map(|entry| entry.kind)), (None, Some(GidType::RoceV2)));
    assert!(netdev.has([198, 51, 100, 9].into()) && netdev.mac == [0xb8, 0xce, 0xf6, 0, 0, 0xa0], "{netdev:?}");
    for note in ["assumed an mtu of 9000", "prefix lengths are guesses", "has its own: device_cap_flags"] {
        assert!(notes.contains(note), "{note:?} is not in\n{notes}");
    }
}

#[test]
fn every_way_of_pasting_gives_the_same_host() {
    let lines = |each: fn(&str) -> String| VERBOSE.lines().map(each).collect::<Vec<_>>().join("\n");
    for text in [
        lines(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")),
        lines(|line| format!("> {line}  ")),
        lines(|line| format!("gpu07: {line}")),
        lines(|line| format!("2025-03-01T10:00:00.1Z {line}")),
        lines(|line| format!("`{line}`<br>\n")),
        lines(|line| format!("\u{1b}[0;32m{line}\u{1b}[0m")),
        VERBOSE.replace('\n', " "),
        VERBOSE.replace('\n', "\r\n"),
        VERBOSE.replace('\t', "\u{a0}"),
        VERBOSE.replace('\t', ""),
        VERBOSE.replace('_', "\\_").replace("hca\\_id:", "**hca_id:**"),
        format!("\u{feff}{VERBOSE}"),
        format!("It fails on port: 2.\n```console\n[root@gpu07 ~]# ibv_devinfo -v\n{VERBOSE}$ \n```\nIts state: bad"),
        format!("$ ibv_devinfo\nhca_id: mlx5_2\nfw_ver: 22.31.1014\n$ ibv_devinfo -v\n{VERBOSE}"),
    ] {
        assert_eq!(replay(&text).0, replay(VERBOSE).0, "{text}");
    }
}

#[test]
fn short_output_keeps_the_models_limits_and_says_so() {
    let (devices, notes) =
        replay("hca_id: mlx4_0\nvendor_part_id: 4099\nphys_port_cnt: 2\nport: 1\nport_lid: 9\nsm_lid: x");
    assert_eq!((devices[0].identity.model.as_str(), devices[0].ports[0].lid), ("connectx-3", Lid(9)));
    assert!(devices[0].limits.xrc);
    for note in ["defaulted: limits", "it has 2 ports, and the text describes 1", "left out sm_lid: \"x\""] {
        assert!(notes.contains(note), "{note:?} is not in\n{notes}");
    }
}

#[test]
fn second_host_and_missing_start_are_noted() {
    let (devices, notes) = replay(&format!("{VERBOSE}{}", VERBOSE.replace("00a0", "00b0")));
    assert!(devices.len() == 1 && notes.contains("from line 24, where another host's mlx5_2 starts"), "{notes}");
    let (devices, notes) = replay(VERBOSE.split_once('\n').unwrap().1);
    assert!(devices[0].limits.max_qp == 4096 && notes.contains("the first device: defaulted: name"), "{notes}");
    assert!(matches!(capture(Source::Devinfo("No IB devices found"), false), Err(Error::NoDevinfo)));
}
