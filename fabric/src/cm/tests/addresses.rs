//! Binding, port numbers, and the resolution of addresses and routes.

use libc::{EACCES, EADDRINUSE, EADDRNOTAVAIL, EINVAL, ENETUNREACH, ENODEV, ETIMEDOUT};

use super::*;
use crate::address::{Gid, Mtu, Pkey};

const TWO_RAILS: &str = r#"
[[node]]
name = "node[1-2]"
[[node.device]]
name = "wide"
port = [{ link = "roce", network = "a", addresses = ["10.1.0.{n}/16", "2001:db8::{n}/64"] }]
[[node.device]]
name = "narrow"
port = [{ link = "ib", network = "b", addresses = ["10.1.7.{n}/24", "10.2.0.{n}/24"] }]
"#;

#[test]
fn bind_needs_a_local_address_on_an_rdma_device() {
    let mut world = World::new("roce-pair");
    let id = world.socket(NODE1, PortSpace::Tcp);
    world.refused(id, binding(at("198.51.100.2:0")), EADDRNOTAVAIL, "of node1 are 198.51.100.1/24");
    world.refused(id, binding(at("192.0.2.1:0")), ENODEV, "eth0, which has no RDMA device");
    world.refused(id, binding(at("[fe80::1]:0")), EINVAL, "needs a scope id");
    world.refused(id, binding(at("198.51.100.1:987")), EACCES, "only root");
    world.act(id, binding(at("198.51.100.1:0")));
    let route = world.route(id);
    assert_eq!(route.device.unwrap().node_guid, world.kernel.network.topology().node(NODE1).devices[0].node_guid);
    assert!(route.source.unwrap().port() >= 32768);
    world.refused(id, binding(at("198.51.100.1:0")), EINVAL, "is bound");
}

#[test]
fn wildcard_and_loopback_bind_no_device() {
    let mut world = World::new("ib-pair");
    for address in ["0.0.0.0:0", "127.0.0.1:0", "[::]:0", "[::1]:0"] {
        let id = world.socket(NODE1, PortSpace::Tcp);
        world.act(id, binding(at(address)));
        assert!(world.route(id).device.is_none(), "{address}");
    }
}

#[test]
fn a_port_is_taken_only_in_its_space_on_its_node_and_until_destroyed() {
    let mut world = World::new("ib-pair");
    let holder = world.listener(SERVER);
    let second = world.socket(NODE1, PortSpace::Tcp);
    world.refused(second, binding(at(SERVER)), EADDRINUSE, SERVER);
    world.refused(second, binding(at("0.0.0.0:7471")), EADDRNOTAVAIL, "overlaps");
    for (node, space) in [(NODE1, PortSpace::Udp), (NODE2, PortSpace::Tcp)] {
        let other = world.socket(node, space);
        world.act(other, binding(at("0.0.0.0:7471")));
    }
    let listener = Listener { space: "tcp".into(), address: SERVER.into(), port: 7471 };
    assert_eq!([NODE1, NODE2].map(|node| world.manager.listeners(node)), [vec![listener], vec![]]);
    world.act(holder, Action::Destroy);
    world.act(second, binding(at(SERVER)));
}

#[test]
fn ids_that_reuse_an_address_cannot_listen_on_it() {
    let mut world = World::new("ib-pair");
    let ids = [(); 2].map(|()| world.socket(NODE1, PortSpace::Tcp));
    for id in ids {
        world.act(id, Action::Set(Setting::ReuseAddress(true)));
        world.act(id, binding(at(SERVER)));
    }
    world.refused(ids[0], Action::Listen { backlog: 0 }, EADDRINUSE, SERVER);
    world.act(ids[1], Action::Destroy);
    world.act(ids[0], Action::Listen { backlog: 0 });
}

#[test]
fn an_ipv6_wildcard_takes_ipv4_requests_unless_told_not_to() {
    let mut world = World::new("roce-pair");
    let both = world.listener("[::]:7471");
    let client = world.client(SERVER);
    world.connect(client);
    let server = world.finish(client, both);
    assert_eq!(world.route(server).source, Some(at(SERVER)));

    let only = world.socket(NODE1, PortSpace::Tcp);
    world.act(only, Action::Set(Setting::FamilyOnly(true)));
    world.listen_on(only, at("[::]:7472"), 0);
    let (ipv4, client) = (world.listener("0.0.0.0:7472"), world.client("198.51.100.1:7472"));
    world.connect(client);
    world.finish(client, ipv4);
}

#[test]
fn the_longest_prefix_chooses_the_device_and_the_source() {
    let mut world = World::new(TWO_RAILS);
    let listener = world.listener("[::]:7471");
    for (to, from, index) in [
        ("10.1.0.1:7471", "10.1.0.2", 0),
        ("10.1.7.1:7471", "10.1.7.2", 1),
        ("10.2.0.1:7471", "10.2.0.2", 1),
        ("[2001:db8::1]:7471", "2001:db8::2", 0),
    ] {
        let client = world.client(to);
        world.connect(client);
        let server = world.finish(client, listener);
        let (ours, theirs) = (world.route(client), world.route(server));
        assert_eq!((ip(ours.source).to_string().as_str(), ours.device.unwrap().index), (from, index));
        assert_eq!((theirs.source, theirs.destination), (ours.destination, ours.source));
        assert_eq!(theirs.device.unwrap().index, index);
    }
}

#[test]
fn a_link_local_address_is_reached_through_its_scope() {
    let mut world = World::new("roce-pair");
    let netdev = world.kernel.network.topology().port(first_port(NODE1)).netdev.clone().unwrap();
    let address = format!("[{}%{}]:7471", netdev.addresses.last().unwrap().address, netdev.ifindex);
    let (listener, client) = (world.listener(&address), world.client(&address));
    world.connect(client);
    let server = world.finish(client, listener);
    assert_eq!(world.route(server).source, Some(at(&address)));
    assert_eq!(world.attributes(server, 2).address.unwrap().grh.unwrap().sgid_index, 1);
}

#[test]
fn a_node_connects_to_its_own_address() {
    for fixture in PAIRS {
        let mut world = World::new(fixture);
        let (listener, client) = (world.listener("0.0.0.0:7471"), world.socket(NODE1, PortSpace::Tcp));
        world.resolve(client, at(SERVER));
        world.connect(client);
        let server = world.finish(client, listener);
        assert_eq!(ip(world.route(server).destination), ip(Some(at(SERVER))), "{fixture}");
    }
}

#[test]
fn localhost_resolves_but_does_not_connect() {
    for (fixture, status) in PAIRS.into_iter().zip([Some(28), None, Some(-libc::ECONNREFUSED)]) {
        let mut world = World::new(fixture);
        world.listener("0.0.0.0:7471");
        let client = world.socket(NODE1, PortSpace::Tcp);
        world.act(client, resolving(None, at("127.0.0.1:7471")));
        world.expect(client, EventKind::AddrResolved);
        let route = Action::ResolveRoute { timeout_ms: 1 };
        let Some(status) = status else {
            world.refused(client, route, ENODEV, "of node1 are 198.51.100.1/24");
            continue;
        };
        world.act(client, route);
        world.expect(client, EventKind::RouteResolved);
        world.connect(client);
        world.expect_failure(client, EventKind::Rejected, status, "127.0.0.1 is on no RDMA port");
    }
}

#[test]
fn each_kind_of_unusable_destination_fails_in_its_own_way() {
    let mut world = World::new("ib-pair");
    let id = world.socket(NODE2, PortSpace::Tcp);
    world.refused(id, resolving(None, at("203.0.113.9:1")), ENETUNREACH, "no route to 203.0.113.9");
    world.refused(id, resolving(None, at("[2001:db8::1]:1")), EINVAL, "different address families");
    world.act(id, resolving(None, at("192.0.2.1:1")));
    world.expect_failure(id, EventKind::AddrError, -ENODEV, "eth0, which has no RDMA device");

    world.act(id, resolving(None, at("198.51.100.77:1")));
    world.wait(Duration::from_millis(u64::from(TIMEOUT_MS) - 1));
    world.expect_nothing(id);
    world.wait(Duration::from_millis(1));
    world.expect_failure(id, EventKind::AddrError, -ETIMEDOUT, "has the address 198.51.100.77");
    world.resolve(id, at(SERVER));
    assert_eq!(world.manager.next_deadline(), None);
}

#[test]
fn a_bound_id_does_not_reach_another_network() {
    let mut world = World::new(TWO_RAILS);
    let id = world.socket(NODE2, PortSpace::Tcp);
    world.act(id, resolving(Some(at("10.1.0.2:0")), at("10.2.0.1:1")));
    world.wait(Duration::from_secs(2));
    world.expect_failure(id, EventKind::AddrError, -ETIMEDOUT, "belongs to node1/narrow/1 on network \"b\"");
}

#[test]
fn ipoib_needs_a_common_partition() {
    let mut world = World::new("ib-pair");
    world.alter(NODE1, |topology| topology.port_mut(first_port(NODE1)).pkeys = vec![Pkey(0x8001)]);
    let id = world.socket(NODE2, PortSpace::Tcp);
    world.act(id, resolving(None, at(SERVER)));
    world.wait(Duration::from_secs(2));
    world.expect_failure(id, EventKind::AddrError, -ETIMEDOUT, "(pkey 0x8001)");
}

#[test]
fn an_infiniband_path_has_both_lids_and_the_smaller_mtu() {
    let mut world = World::new("ib-pair");
    world.alter(NODE1, |topology| topology.port_mut(first_port(NODE1)).active_mtu = Mtu::B1024);
    let client = world.client(SERVER);
    let path = world.route(client).path.unwrap();
    let lids = [NODE2, NODE1].map(|node| world.kernel.network.topology().port(first_port(node)).lid);
    assert_eq!(([path.slid, path.dlid], path.mtu), (lids, Mtu::B1024));
}

#[test]
fn a_callers_own_path_replaces_route_resolution() {
    let mut world = World::new("ib-pair");
    let (listener, model) = (world.listener(SERVER), world.client(SERVER));
    let path = Path { sl: 5, ..world.route(model).path.unwrap() };
    let client = world.socket(NODE2, PortSpace::Tcp);
    world.act(client, resolving(None, at(SERVER)));
    world.expect(client, EventKind::AddrResolved);
    world.act(client, Action::Set(Setting::Path(path)));
    world.expect(client, EventKind::RouteResolved);
    world.connect(client);
    let server = world.finish(client, listener);
    assert_eq!(world.attributes(server, 2).address.unwrap().sl, 5);
}

#[test]
fn gids_connect_where_there_is_no_ip_address() {
    let mut world = World::new("back-to-back");
    let gid = world.kernel.network.topology().port(first_port(NODE1)).gid(0).unwrap().gid;
    let service = Endpoint::ib(gid, Pkey(0xffff), PortSpace::Ib.service(7471));
    let [listener, client, lost] = [NODE1, NODE2, NODE2].map(|node| world.socket(node, PortSpace::Ib));
    world.listen_on(listener, service, 0);
    world.resolve(client, service);
    let offer = Offer { private_data: vec![9; 92], ..world.offer() };
    world.act(client, Action::Connect(offer));
    let (server, request) = world.request(listener);
    assert_eq!(terms(request).private_data[1..], [9; 91]);
    assert_eq!(world.route(server).source, Some(service));

    let nobody = Gid((u128::from_be_bytes(gid.0) ^ 0xffff).to_be_bytes());
    world.act(lost, resolving(None, Endpoint::ib(nobody, Pkey(0xffff), ServiceId(1))));
    world.expect(lost, EventKind::AddrResolved);
    world.act(lost, Action::ResolveRoute { timeout_ms: 1 });
    world.expect_failure(lost, EventKind::RouteError, -EINVAL, "no path");
}
