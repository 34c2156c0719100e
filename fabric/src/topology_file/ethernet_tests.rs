//! Gateways, routes, VLANs and SR-IOV in topology files.

use super::{load, parse};
use crate::topology::{Sriov, Topology, VlanId};

/// A node for each entry, with these keys on one RoCE port. Those of the first are on line 6.
fn hosts(ports: &[&str]) -> Result<Topology, String> {
    let node =
        |(keys, n)| format!("[[node]]\nname = 'n{n}'\n[[node.device]]\n[[node.device.port]]\nlink = 'roce'\n{keys}\n");
    parse(&ports.iter().zip(1..).map(node).collect::<String>(), "lab.toml").map_err(|error| error.to_string())
}

#[test]
fn gateway_is_a_default_route_and_an_interface_of_the_router() {
    let topology = hosts(&["addresses = ['10.{n}.0.1', 'fd00::1']\ngateway = ['10.{n}.0.254', 'fe80::1']
        routes = { to = '10.8.0.0/16', via = '10.1.0.253', hop_limit = 9, metric = 5 }"])
    .unwrap();
    let routes = &topology.nodes[0].port_netdevs().next().unwrap().routes;
    assert_eq!(
        routes.iter().map(ToString::to_string).collect::<Vec<_>>(),
        [
            "default via 10.1.0.254 metric 100",
            "default via fe80::1 metric 100",
            "10.8.0.0/16 via 10.1.0.253 metric 5 hoplimit 9"
        ]
    );
    let gateways: Vec<_> = topology.gateways.iter().map(|it| format!("{} {}", it.address, it.subnet)).collect();
    assert_eq!(gateways, ["10.1.0.254 10.1.0.0/24", "fe80::1 fd00::/64", "10.1.0.253 10.1.0.0/24"]);
}

#[test]
fn routed_subnets_are_segments_of_their_own_and_the_others_share_one() {
    let topology = hosts(&[
        "addresses = '10.1.0.1/24'\ngateway = '10.1.0.254'",
        "addresses = '10.2.0.2/24'\ngateway = '10.2.0.254'",
        "addresses = '10.1.0.3/24'",
        "addresses = '10.2.0.4/8'",
        "addresses = '10.2.0.5/8'\ngateway = '10.2.0.254'",
        "addresses = '172.16.0.6/24'",
        "addresses = '172.17.0.7/24'",
    ]);
    let segments: Vec<_> = topology.unwrap().ports().map(|(_, port)| port.segment).collect();
    assert_eq!(segments, [1, 2, 1, 2, 2, 0, 0]);
}

#[test]
fn vlans_have_their_own_netdevs_and_gids() {
    let topology = load("vlan").unwrap();
    let port = &topology.nodes[0].devices[0].ports[0];
    let netdevs: Vec<_> = port.netdevs().map(|netdev| (netdev.name.as_str(), netdev.ifindex)).collect();
    assert_eq!(netdevs, [("eth1", 3), ("eth1.100", 4), ("eth1.200", 5)]);
    let entries = port.gids.iter().flatten().step_by(2);
    let entries: Vec<_> = entries.map(|entry| (entry.gid.to_ip().is_ipv4(), entry.vlan)).collect();
    let [first, second] = [100, 200].map(|id| Some(VlanId(id)));
    assert_eq!(entries, [(false, None), (false, first), (true, first), (false, second), (true, second)]);
}

#[test]
fn impossible_routes_and_vlans_are_refused_with_their_line() {
    for (keys, cause) in [
        ("gateway = '10.2.0.254'", "the gateway 10.2.0.254 is outside the subnets of eth1 (10.1.0.0/24)"),
        ("gateway = '10.1.0.1'", "eth1's own address"),
        ("gateway = '10.1.0.255'", "no host's address"),
        ("gateway = '10.1.0.254/24'", "gateway must be an IP address"),
        ("gateway = ['10.1.0.254', '10.1.0.253']", "two routes to 0.0.0.0/0"),
        ("routes = { via = '10.1.0.254' }", "needs a destination"),
        ("routes = { to = '10.2.0.1/24', via = '10.1.0.254' }", "has host bits; the subnet is 10.2.0.0/24"),
        ("routes = { to = 'fd00::/64', via = '10.1.0.254' }", "other IP version"),
        ("routes = { to = '10.2.0.0/24', hop_limit = 0 }", "from 1 to 255"),
        ("vlan = { id = 4095 }", "from 1 to 4094"),
        ("vlan = { addresses = '10.3.0.1' }", "needs an id"),
        ("vlan = [{ id = 7 }, { id = 7, netdev = 'seven' }]", "duplicate VLAN 7"),
        ("vlan = { id = 7, mtu = 9000 }", "can't be above that of eth1, 1500"),
        ("vlan = { id = 7, netdev = 'x', gateway = '10.1.0.254' }", "outside the subnets of x"),
        ("vlan = { id = 7, addresses = '10.1.0.1' }", "duplicate address"),
        ("gids = { gid = '10.1.0.1', vlan = 7 }", "no VLAN 7"),
    ] {
        let refusal = hosts(&[&format!("addresses = '10.1.0.1/24'\n{keys}")]).expect_err(keys);
        assert!(refusal.starts_with("lab.toml:7: ") && refusal.contains(cause), "{keys}: {refusal}");
    }
    let taken = hosts(&["addresses = '10.1.0.1'", "addresses = '10.1.0.2'\ngateway = '10.1.0.1'"]).unwrap_err();
    assert!(taken.starts_with("lab.toml:6: 10.1.0.1 is a gateway"), "{taken}");
    let infiniband = parse("node = { name = 'a', device.port.vlan.id = 7 }", "lab.toml").unwrap_err();
    assert!(infiniband.to_string().contains("vlan is for Ethernet ports"), "{infiniband}");
}

#[test]
fn virtual_functions_follow_their_card_on_its_bus() {
    let topology = load("sriov").unwrap();
    let [card, _, second] = &topology.nodes[0].devices[..] else { panic!() };
    let Sriov::Physical { total_vfs: 8, functions } = &card.pci.sriov else { panic!("{card:?}") };
    assert_eq!(functions.iter().map(|at| (at.bus, at.function)).collect::<Vec<_>>(), [(1, 1), (1, 2), (1, 3), (1, 4)]);
    assert_eq!((second.pci.address, second.identity.vendor_part_id), (functions[1], 0x101e));
    assert_eq!(second.identity.model, "connectx-6-dx");
}

#[test]
fn impossible_functions_are_refused() {
    for (devices, cause) in [
        ("{ physfn = 'fake1' }, {}", "must come before"),
        ("{}, { physfn = 'fake9' }", "unknown earlier device \"fake9\""),
        ("{}, { physfn = 'fake0' }, { physfn = 'fake1' }", "itself a virtual function"),
        ("{ sriov_numvfs = 0 }, { physfn = 'fake0' }", "the virtual functions need 1"),
        ("{ sriov_numvfs = 3, sriov_totalvfs = 2 }", "sriov_numvfs is 3"),
        ("{}, { physfn = 'fake0', sriov_numvfs = 1 }", "is for a physical function"),
        ("{ virtfn = 1 }", "is for a device with a physfn"),
        ("{}, { physfn = 'fake0' }, { physfn = 'fake0', virtfn = 0 }", "already is virtfn0"),
        ("{ sriov_numvfs = 9, pci.address = '01:1f.0' }", "no room"),
    ] {
        let refusal = parse(&format!("[[node]]\nname = 'a'\ndevice = [{devices}]"), "lab.toml").expect_err(devices);
        assert!(refusal.to_string().starts_with("lab.toml:3: ") && refusal.to_string().contains(cause), "{refusal}");
    }
}
