//! Captures of trees that are whole, partial, old, odd or damaged.

use std::fs;
use std::os::unix::fs::symlink;

use fabric::address::{Guid, Lid, Mtu};
use fabric::topology::{Device, Link, Node, PortState};
use fabric::topology_file::{self, FIXTURES, MODELS};
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;

/// A tree with these files in `class/infiniband`.
fn tree<P: AsRef<Path>, C: AsRef<[u8]>>(files: impl IntoIterator<Item = (P, C)>) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = root.path().join("class/infiniband").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    root
}

fn tree_of(topology: &str) -> (Node, TempDir) {
    let (node, root) = (topology_file::parse(topology, "").unwrap().nodes.remove(0), tempfile::tempdir().unwrap());
    crate::sysfs::render(&node, root.path()).unwrap();
    (node, root)
}

fn replay(root: &TempDir, devinfo: Option<&str>, anonymise: bool) -> (Capture, Vec<Device>) {
    let capture = capture(Source::Tree { root: root.path(), devinfo }, anonymise).unwrap();
    let devices = topology_file::parse(&capture.topology, "").unwrap().nodes.remove(0).devices;
    (capture, devices)
}

#[track_caller]
fn assert_noted(capture: &Capture, text: &str) {
    assert!(capture.notes.iter().any(|note| note.contains(text)), "{text:?} is not in {:#?}", capture.notes);
}

#[test]
fn tree_of_each_fixture_and_model_gives_back_what_sysfs_shows() {
    let models = MODELS.iter().map(|model| format!("node = {{ name = 'node1', device.model = '{}' }}", model.name));
    for text in FIXTURES.iter().map(|fixture| fixture.text.to_owned()).chain(models) {
        let (node, root) = tree_of(&text);
        let (_, devices) = replay(&root, None, false);
        assert_eq!(devices.len(), node.devices.len());
        for (replayed, original) in devices.iter().zip(&node.devices) {
            let facts = |device: &Device| {
                let Device { name, node_type, node_guid, identity, pci, limits, ports, .. } = device.clone();
                let ports: Vec<_> = (ports.into_iter())
                    .map(|port| (port.rate(), port.state, port.lid, port.gids, port.pkeys, port.active_mtu))
                    .collect();
                (name, node_type, node_guid, identity, pci, limits, ports)
            };
            assert_eq!(facts(replayed), facts(original), "{text}");
        }
    }
}

#[test]
fn old_tree_without_gid_attrs_or_link_layer_is_read() {
    let root = tree([
        ("mlx4_0/hca_type", "MT4099\n"),
        ("mlx4_0/ports/1/lid", "0x3a4\n"),
        ("mlx4_0/ports/1/gids/0", "fe80:0000:0000:0000:0002:c903:0000:0001\n"),
        ("mlx4_0/ports/1/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000\n"),
    ]);
    let (capture, devices) = replay(&root, None, false);
    let port = &devices[0].ports[0];
    assert_eq!((devices[0].identity.model.as_str(), port.link, port.lid), ("connectx-3", Link::Infiniband, Lid(932)));
    assert_eq!((port.guid, port.gids.len(), port.gid_table_len), (Guid(0x0002_c903_0000_0001), 1, 2));
    assert_noted(&capture, "mlx4_0/1: defaulted: state, rate");
}

#[test]
fn ports_with_one_lid_go_on_different_networks() {
    let (_, devices) = replay(&tree([("a/ports/1/lid", "0x5"), ("b/ports/1/lid", "0x5")]), None, false);
    let [a, b] = [0, 1].map(|index| &devices[index].ports[0]);
    assert!(a.lid == Lid(5) && b.lid == Lid(5) && a.network != b.network);
}

#[test]
fn what_no_topology_can_hold_becomes_a_note() {
    let root = tree([
        ("a{n}/node_guid", "0002:c903:0000:0001"),
        ("a{n}/ports/1/rate", "800 Gb/sec (4X XDR)"),
        ("b/node_guid", "0002:c903:0000:0001"),
        ("b/ports/2/state", "3: ARMED"),
    ]);
    let (capture, devices) = replay(&root, None, false);
    assert_eq!(devices[1].ports[0].state, PortState::Init);
    for note in ["left out name", "left out rate", "b: left out node_guid: duplicate", "port 2 becomes port 1", "ARMED"]
    {
        assert_noted(&capture, note);
    }
}

#[test]
fn captured_guid_gives_way_to_another_ports_default() {
    let root = tree([("a/ports/1/gids/0", "fe80::2fa:6e00:1:101"), ("b/ports/1/lid", "0x1")]);
    assert_noted(&replay(&root, None, false).0, "a/1: left out guid: duplicate");
}

#[test]
fn text_from_a_tree_stays_text() {
    let text = "\"\"\"\\ ''' {n}\n[[node]]\nname = \"x\" # \u{1b}\u{7f}";
    let root =
        tree([("a\n[[node]]/node_desc", text), ("a\n[[node]]/fw_ver", text), ("a\n[[node]]/ports/1/rate", text)]);
    let (capture, devices) = replay(&root, None, false);
    assert_eq!((devices[0].node_desc.as_str(), devices[0].identity.fw_ver.as_str()), (text, text));
    assert_eq!(topology_file::parse(&capture.topology, "").unwrap().nodes.len(), 1);
    assert!(!capture.notes.concat().contains(char::is_control));
}

#[test]
fn links_out_of_a_copy_and_pipes_in_it_are_not_read() {
    let (root, outside) = (tree([("a/node_guid", "0002:c903:0000:0001")]), tree([("b/fw_ver", "private")]));
    let (device, foreign) = (root.path().join("class/infiniband/a"), outside.path().join("class/infiniband/b"));
    symlink(foreign.join("fw_ver"), device.join("fw_ver")).unwrap();
    symlink(foreign, device.with_file_name("b")).unwrap();
    nix::unistd::mkfifo(&device.join("board_id"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let (capture, devices) = replay(&root, None, false);
    assert!(devices.len() == 1 && !capture.topology.contains("private"), "{}", capture.topology);
}

#[test]
fn devinfo_supplies_limits_and_mtus_up_to_what_can_be_emulated() {
    let devinfo = "hca_id:\tother\n\tmax_qp:\t1\nhca_id:\ta\n\tvendor_id:\t\t0x119f\n\tmax_qp:\t\t77\n\tmax_sge:\t96\n\
                   \t\t\tXRC\n\tatomic_cap:\tATOMIC_NONE (0)\n\t\tport:\t1\n\t\t\tactive_mtu:\t2048 (4)\n";
    let root = tree([("a/ports/1/state", "4: ACTIVE")]);
    let (captured, devices) = replay(&root, Some(devinfo), false);
    let Device { identity, limits, ports, .. } = &devices[0];
    assert_eq!((identity.vendor_id, limits.max_qp, limits.max_sge, ports[0].active_mtu), (0x119f, 77, 32, Mtu::B2048));
    assert_eq!((limits.xrc, limits.atomics, limits.on_demand_paging), (true, false, false));
    assert_noted(&captured, "max_sge was 96");
    let foreign = capture(Source::Tree { root: root.path(), devinfo: Some("hca_id: b") }, false);
    assert!(matches!(foreign, Err(Error::ForeignDevinfo)));
}

#[test]
fn anonymising_hides_identifiers_and_keeps_how_they_relate() {
    let (_, root) = tree_of(
        "[[node]]
        name = 'payroll7'
        [[node.device]]
        node_guid = 'b859:9f03:00ab:cdef'
        port = [
            { guid = 'b859:9f03:00ab:cdef', subnet_prefix = 'fec0:0000:0000:cdef' },
            { link = 'roce', netdev = 'enxb8599fabcdef', mac = 'b8:59:9f:ab:cd:ef', addresses = [
                '172.31.4.8', '172.31.4.9', '172.31.5.8', 'fd12:cdef::8'] },
        ]
        [[node.device]]
        node_guid = 0
        port = { link = 'iwarp', mac = 'b8:59:9f:ab:cd:f0' }",
    );
    let (capture, devices) = replay(&root, None, true);
    for secret in ["payroll7", "b859", "b8:59", "cdef", "cd:ef", "172.31", "fd12", "gids"] {
        assert!(!capture.topology.contains(secret), "{secret} is in\n{}", capture.topology);
    }
    assert_eq!((devices[0].ports[0].guid, devices[1].node_guid), (devices[0].node_guid, Guid(0)));
    let netdev = devices[0].ports[1].netdev.as_ref().unwrap();
    let [link_local, first, neighbour, stranger, _] = netdev.addresses[..] else { panic!("{netdev:?}") };
    assert!(first != neighbour && first.contains(neighbour.address) && !first.contains(stranger.address));
    assert_eq!(link_local.address.to_string(), "fe80::ff:fe00:1");
}

const ATTRIBUTES: &str = "node_type node_guid fw_ver hca_type node_desc device/vendor device/device device/uevent
    device/numa_node device/net/eth0/address device/net/eth0/mtu device/net/eth0/bonding/slaves ports/0/lid ports/1/lid
    ports/1/lid_mask_count ports/1/state ports/1/rate ports/1/link_layer ports/1/gids/0 ports/1/gids/1 ports/1/gids/300
    ports/1/gid_attrs/types/0 ports/1/gid_attrs/ndevs/0 ports/1/pkeys/0 ports/1/pkeys/2000 ports/255/link_layer";

fn odd_content() -> impl Strategy<Value = Vec<u8>> {
    let plausible = "([0-7]|0x[0-9a-f]{1,4}|Ethernet|Ethernet|Ethernet|RoCE v2|eth0|lo|MT4099|PCI_SLOT_NAME=0:1:0.0|\
                     02:00:00:00:00:0[12]|02fa:6e00:0001:0[01]0[01]|fe80::2fa:6e00:1:[1-2]01|::ffff:(10|127|192|198).0.2.1|\
                     ::ffff:198.18.0.1|ff02::1|[0-9]{1,4})";
    prop_oneof![5 => plausible.prop_map(String::into_bytes), 1 => prop::collection::vec(any::<u8>(), 0..80)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: ProptestConfig::default().cases / 4,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_tree_with_a_device_gives_a_valid_topology(
        files in prop::collection::vec(
            ("(fake0|mlx4_0|a b)", prop::sample::select(ATTRIBUTES.split_whitespace().collect::<Vec<_>>()), odd_content()),
            0..60,
        ),
        anonymise: bool,
    ) {
        let files = files.into_iter().map(|(device, name, content)| (format!("{device}/{name}"), content));
        let (_, devices) = replay(&tree(files.chain([("fake0/fw_ver".into(), vec![])])), None, anonymise);
        prop_assert!(!devices.is_empty());
    }
}
