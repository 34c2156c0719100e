//! What topology files mean, how they may be spelled, and what is refused.

mod wiring;

use proptest::prelude::*;

use super::*;
use crate::address::{Guid, Lid, Mtu, Pkey};
use crate::topology::{Device, GidType, Link, NodeType, Port, PortState, Rate};

fn valid(text: &str) -> Topology {
    parse(text, "lab.toml").unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn refusal(text: &str) -> String {
    parse(text, "lab.toml").map(drop).expect_err(text).to_string()
}

/// One node, whose device's keys start on line 4.
fn with_device(keys: &str) -> String {
    format!("[[node]]\nname = 'a'\n[[node.device]]\n{keys}\n")
}

/// One node, whose port's keys start on line 5.
fn with_port(keys: &str) -> String {
    with_device(&format!("[[node.device.port]]\n{keys}"))
}

fn device(keys: &str) -> Device {
    valid(&with_device(keys)).nodes.remove(0).devices.remove(0)
}

fn port(keys: &str) -> Port {
    valid(&with_port(keys)).nodes.remove(0).devices.remove(0).ports.remove(0)
}

fn gids(port: &Port) -> Vec<String> {
    port.gids.iter().map(|slot| slot.map_or("-".into(), |slot| format!("{} {:?}", slot.gid, slot.kind))).collect()
}

#[test]
fn every_file_in_sysfs_fixtures_is_built_in() {
    for (folder, builtins) in [("", FIXTURES), ("models", MODELS)] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../sysfs-fixtures").join(folder);
        let names = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut files: Vec<_> = names.filter_map(|name| Some(name.strip_suffix(".toml")?.to_owned())).collect();
        let mut listed: Vec<_> = builtins.iter().map(|builtin| builtin.name).collect();
        files.sort();
        listed.sort_unstable();
        assert_eq!(files, listed);
    }
}

#[test]
fn every_fixture_has_node1_and_node2() {
    for fixture in FIXTURES {
        let names: Vec<_> = load(fixture.name).unwrap().nodes.into_iter().map(|node| node.name).collect();
        assert_eq!(names[..2], ["node1", "node2"], "{}", fixture.name);
    }
}

#[test]
fn every_model_works_on_each_of_its_links() {
    for (model, link) in MODELS.iter().flat_map(|model| Hardware::of(model).links.iter().map(move |link| (model, link)))
    {
        let device = device(&format!("model = '{}'\nport.link = '{}'", model.name, link.name()));
        assert_eq!((device.identity.model.as_str(), device.ports[0].link), (model.name, *link));
        assert_eq!(device.identity.vendor_part_id, device.pci.device.into());
        assert!(device.ports[0].gid(0).is_some());
    }
}

#[test]
fn bare_device_has_one_active_infiniband_port() {
    let device = device("");
    let [port] = &device.ports[..] else { panic!("{device:?}") };
    assert_eq!((device.name.as_str(), port.link, port.state), ("fake0", Link::Infiniband, PortState::Active));
    assert_eq!((port.lid, port.sm_lid, &port.pkeys[..], &port.netdev), (Lid(1), Lid(1), &[Pkey(0xffff)][..], &None));
    assert_eq!(port.gid(0).unwrap().gid.0[8..], port.guid.0.to_be_bytes());
}

#[test]
fn roce_table_has_v1_then_v2_for_each_address_with_link_local_first() {
    let port = port("link = 'roce'\nmac = '00:02:c9:01:02:03'\naddresses = ['198.51.100.7/24']\nfirst_gid_index = 1");
    let (local, ipv4) = ("fe80::202:c9ff:fe01:203", "::ffff:198.51.100.7");
    let expected =
        [format!("{local} RoceV1"), format!("{local} RoceV2"), format!("{ipv4} RoceV1"), format!("{ipv4} RoceV2")];
    assert_eq!((&gids(&port)[0], &gids(&port)[1..]), (&"-".to_owned(), &expected[..]));
}

#[test]
fn listed_link_local_address_keeps_its_place() {
    let port = port("link = 'roce'\ngid_types = 'v2'\naddresses = ['198.51.100.7', 'fe80::7']");
    assert_eq!(gids(&port), ["::ffff:198.51.100.7 RoceV2", "fe80::7 RoceV2"]);
}

#[test]
fn listed_gids_replace_the_derived_table_which_grows_to_hold_them() {
    let port = port("link = 'roce'\ngids = [{ index = 40, gid = '198.51.100.7', type = 'RoCE v1' }, 'fe80::7']");
    assert_eq!((port.gid_table_len, port.gids.iter().flatten().count()), (42, 2));
    assert_eq!([40, 41].map(|index| port.gid(index).unwrap().kind), [GidType::RoceV1, GidType::RoceV2]);
}

#[test]
fn active_mtu_leaves_room_for_roce_headers() {
    for (mtu, active) in [(1119, Mtu::B512), (1500, Mtu::B1024), (4096, Mtu::B2048), (4192, Mtu::B4096)] {
        assert_eq!(port(&format!("link = 'roce'\nmtu = {mtu}")).active_mtu, active);
    }
}

#[test]
fn iwarp_device_is_an_rnic_without_multicast_xrc_or_atomics() {
    let Device { node_type, limits, .. } = device("port.link = 'iwarp'");
    assert_eq!((node_type, limits.max_mcast_grp, limits.xrc, limits.atomics), (NodeType::Rnic, 0, false, false));
}

#[test]
fn derived_lids_avoid_stated_ones_and_wait_for_the_subnet_manager() {
    let ports = device("port = [{ state = 'init' }, { lmc = 2 }, { lid = 1 }, { lid = 5 }]").ports;
    assert_eq!(ports.iter().map(|port| port.lid.0).collect::<Vec<_>>(), [0, 8, 1, 5]);
    assert_eq!(ports[0].reserved_lid, Lid(2));
}

#[test]
fn management_network_gives_way_to_the_ports() {
    let node = valid(&with_port("link = 'roce'\nnetdev = 'eth0'\naddresses = '192.0.2.9/24'")).nodes.remove(0);
    assert_eq!((&*node.management.name, &*node.management.addresses[0].to_string()), ("mgmt0", "198.18.0.1/15"));
}

#[test]
fn ranges_keep_their_padding_and_give_n() {
    let topology = valid("[[node]]\nname = 'gpu[008-010, 300]-a'\ndevice.port.addresses = '10.0.{n/256}.{n%256}/16'");
    let address = |node: &crate::topology::Node| node.devices[0].ports[0].netdev.as_ref().unwrap().addresses[0];
    let nodes: Vec<_> = topology.nodes.iter().map(|node| format!("{} {}", node.name, address(node))).collect();
    assert_eq!(
        nodes,
        ["gpu008-a 10.0.0.8/16", "gpu009-a 10.0.0.9/16", "gpu010-a 10.0.0.10/16", "gpu300-a 10.0.1.44/16"]
    );
}

#[test]
fn files_from_windows_read_the_same() {
    let text = format!("\u{feff}{}", fixture("vpi").unwrap().text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        assert_eq!(valid(&decode(bytes, "lab.toml").unwrap()), load("vpi").unwrap());
    }
}

#[test]
fn enumerated_values_take_any_case_and_the_usual_synonyms() {
    for (text, link) in [("IB", Link::Infiniband), ("InfiniBand", Link::Infiniband), ("Ethernet", Link::Roce)] {
        assert_eq!(port(&format!("link = '{text}'\nstate = 'DOWN'")).link, link);
    }
    assert_eq!(device("model = 'Chelsio'\nport.link = 'ethernet'").ports[0].link, Link::Iwarp);
    assert_eq!(device("model = 'ConnectX6'").identity.model, "connectx-6");
}

#[test]
fn guids_take_the_spellings_of_the_tools() {
    for text in [
        "'f002:c903:00f9:bfa0'",
        "'F002:C903:F9:BFA0'",
        "'0xf002c90300f9bfa0'",
        "'f002c90300f9bfa0'",
        "'f0:02:c9:03:00:f9:bf:a0'",
        "'F0-02-C9-03-00-F9-BF-A0'",
        "0xf002_c903_00f9_bfa0",
    ] {
        assert_eq!(device(&format!("node_guid = {text}")).node_guid, Guid(0xf002_c903_00f9_bfa0), "{text}");
    }
}

#[test]
fn pkeys_and_sizes_take_the_usual_spellings() {
    assert_eq!(port("pkeys = [0x8001, 32769, '0x8001', '8001', '32769']").pkeys, [Pkey(0x8001); 5]);
    let memlock = |text| valid(&format!("node = {{ name = 'a', memlock = {text} }}")).nodes[0].memlock;
    for text in ["65536", "'65536'", "'64k'", "'64 KB'", "'64KiB'", "'0.0625 MiB'", "'0x10000'"] {
        assert_eq!(memlock(text), Some(65536), "{text}");
    }
    assert_eq!(["'Unlimited'", "-1"].map(memlock), [None; 2]);
}

#[test]
fn rates_take_the_usual_spellings() {
    for text in ["100", "'100G'", "'100 Gb/s'", "'100Gbps'", "'100GbE'", "'edr'", "'4xEDR'", "'100 Gb/sec (4X EDR)'"] {
        assert_eq!(port(&format!("rate = {text}")).rate().to_string(), "100 Gb/sec (4X EDR)", "{text}");
    }
    for (text, rate) in
        [("2.5", "2.5 Gb/sec (1X SDR)"), ("HDR100", "100 Gb/sec (2X HDR)"), ("25G", "25 Gb/sec (1X EDR)")]
    {
        assert_eq!(Rate::parse(text).unwrap().to_string(), rate);
    }
}

#[test]
fn refusals_give_the_line_and_the_cause() {
    let pair = |keys| format!("[[node]]\nname = 'n[1-2]'\n[[node.device]]\n{keys}");
    for (text, expected) in [
        (String::new(), "1: the topology has no nodes"),
        ("version = 2".into(), "1: version must be 1"),
        ("[[nodes]]".into(), "1: unknown key \"nodes\"; did you mean \"node\"?"),
        ("[[node]]\nname = a".into(), "2: string values must be quoted"),
        ("\n[[node]]".into(), "2: a node needs a name"),
        ("[[node]]\nname = 'n[2-1]'".into(), "2: the range \"2-1\" runs backwards"),
        ("[[node]]\nname = 'n[1-2]'\n[[node]]\nname = 'N2'".into(), "4: duplicate node name"),
        (with_device("model = 'conectx-6'"), "4: unknown model \"conectx-6\"; did you mean \"connectx-6\"?"),
        (with_device("limits.max_qps = 1"), "4: unknown limit \"max_qps\"; did you mean \"max_qp\"?"),
        (with_device("limits.max_sge = 33"), "4: max_sge must be a number from 0 to 32, not 33"),
        (with_device("[[node.device]]\nname = 'fake0'"), "5: duplicate device name \"fake0\""),
        (with_device("model = 'qib'\nport.link = 'roce'"), "5: model \"qib\" has no roce ports"),
        (with_device("port = [{},\n{ link = 'iwarp' }]"), "5: either all ports of a device are iWARP"),
        (with_device("port = [{ network = 'x' },\n{ link = 'roce', network = 'x' }]"), "5: this port is roce"),
        (with_port("adresses = []"), "5: unknown port key \"adresses\"; did you mean \"addresses\"?"),
        (with_port("addresses = [\n'198.51.100.256']"), "6: addresses must be IP addresses"),
        (with_port("addresses = '127.0.0.1'"), "5: 127.0.0.1 can't be a port's address"),
        (with_port("addresses = '10.0.0.{m}'"), "5: can't work out"),
        (with_port("rate = '100 Gb/sec (4X FDR)'"), "5: rate must be"),
        (with_port("lid = 0xc000"), "5: an active InfiniBand port's lid"),
        (with_port("pkeys = [1, 2]\npkey_table_len = 1"), "6: pkey_table_len is 1, but the entries need 2"),
        (pair("port.addresses = '10.0.0.1/8'"), "4: duplicate address 10.0.0.1 on n1/fake0/1 and n2/fake0/1"),
        (with_device("port = [{ guid = '02fa:6e00:0001:0002' },\n{}]"), "4: duplicate port GUID"),
        (with_port("\naddresses = ['192.0.2.1', '198.19.0.1']"), "6: this subnet overlaps 198.18.0.0/15"),
        (format!("faults = ['heal',\n'link-dwon a/fake0/1']\n{}", with_device("")), "2: unknown fault"),
        (with_port("faults = []"), "5: faults belongs to the top level"),
        (pair("port.lid = 7"), "4: duplicate LID 7"),
        (pair("node_guid = 7"), "4: duplicate node GUID"),
    ] {
        let message = refusal(&text);
        assert!(message.starts_with(&format!("lab.toml:{expected}")), "{message}\n{text}");
    }
}

#[test]
fn names_that_would_escape_the_tree_are_refused() {
    for name in ["..", "../x", "a/b", "/etc", "", "-rf", "a\\nb", "a b"] {
        let keys = ["name", "kernel_driver", "pci.driver", "port.netdev", "port.bond"];
        let texts = keys.map(|key| with_device(&format!("{key} = \"{name}\"")));
        for text in texts.iter().chain([&format!("node.name = \"{name}\"")]) {
            assert!(refusal(text).contains("letters, digits"), "{text}");
        }
    }
}

#[test]
fn largest_topology_is_accepted_and_a_larger_one_is_refused_unexpanded() {
    let cluster = |nodes: u64, ports| format!("[[node]]\nname = 'n[1-{nodes}]'\ndevice.port = {ports}");
    let topology = valid(&cluster(MAX_NODES as u64, "[{}, {}]"));
    assert_eq!((topology.ports().count(), topology.ports().last().unwrap().1.lid), (MAX_PORTS, Lid(MAX_PORTS as u16)));
    assert!(refusal(&cluster(4_000_000_000, "{}")).contains("4000000000 nodes; at most 16384"));
    assert!(refusal(&cluster(16000, "[{}, {}, {}]")).contains("48000 ports; at most 32768"));
}

#[test]
fn unknown_fixture_and_node_list_the_valid_ones() {
    assert!(load("roce").unwrap_err().to_string().contains("ib-pair, roce-pair, iwarp-pair"));
    let error = load("ib-pair").unwrap().node_named("node3").unwrap_err();
    assert_eq!(error.to_string(), "unknown node \"node3\"; the nodes are node1, node2");
}

/// A value that is valid for some key, or nearly so.
fn odd_value() -> impl Strategy<Value = String> {
    prop_oneof![
        prop::sample::select(
            &["0", "1", "7", "255", "256", "49151", "65535", "-1", "1e9", "nan", "true", "[]", "{}"][..]
        )
        .prop_map(str::to_owned),
        "(0x[0-9a-f]{1,17}|[0-9]{1,40})",
        "'[0-9a-fxXgGkKn.:/ {}%*+,\\[\\]é-]{0,12}'",
        "'(roce|iwarp|ib|down|init|usnic|efa|v1|unspecified|fe80::1|10.0.0.\\{n[-+*/%][0-9]{1,21}\\}(/[0-9]{1,3})?)'",
        "'n\\[[0-9]{1,2}-[0-9]{1,2}(,[0-9]{1,11})?\\]'",
        "\\[\\{ index = [0-9]{1,3}, gid = '::[01]' \\}, '::2'\\]",
    ]
}

fn odd_keys(keys: &'static str) -> impl Strategy<Value = String> {
    let key = prop::sample::select(keys.split_whitespace().collect::<Vec<_>>());
    prop::collection::btree_map(key, odd_value(), 0..3)
        .prop_map(|keys| keys.iter().map(|(key, value)| format!("{key} = {value}\n")).collect())
}

/// A topology is either refused at one of its lines, or keeps what the rest of the program relies on.
fn check_outcome(text: &str) {
    match parse(text, "") {
        Err(Error::Invalid { line, .. }) => assert!((1..=text.split('\n').count()).contains(&line)),
        Err(other) => panic!("{other}"),
        Ok(topology) => topology.ports().for_each(|(_, port)| {
            assert!(port.gids.len() <= port.gid_table_len as usize && port.pkeys.len() <= port.pkey_table_len.into());
            assert!(port.active_mtu <= port.max_mtu && (port.link == Link::Infiniband || port.netdev.is_some()));
        }),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn odd_values_are_refused_or_give_a_sound_topology(
        name in prop_oneof![4 => Just("'n[1-2]'".to_owned()), 1 => odd_value()],
        node in prop_oneof![4 => Just(String::new()), 1 => odd_keys("memlock")],
        device in odd_keys("name model cdev node_type node_guid fw_ver pci.address pci.device limits.max_pkeys"),
        port in odd_keys(
            "link network state pkeys guid sm_lid netdev addresses mtu mac bond first_gid_index gids subnet_prefix
             rate max_mtu active_mtu gid_table_len gid_types pkey_table_len lmc lid"
        ),
    ) {
        check_outcome(&format!("[[node]]\nname = {name}\n{node}[[node.device]]\n{device}[[node.device.port]]\n{port}"));
    }

    #[test]
    fn damaged_fixtures_are_refused_or_give_a_sound_topology(
        fixture in 0..FIXTURES.len(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), "[\\[\\]{}=\"'.,/0-9n\n\ré-]{0,2}"), 1..4),
    ) {
        let mut pieces: Vec<_> = FIXTURES[fixture].text.chars().map(String::from).collect();
        for (at, replacement) in edits {
            *at.get_mut(&mut pieces) = replacement;
        }
        check_outcome(&pieces.concat());
    }
}
