//! Looking up datagram services, and multicast.

use super::*;
use crate::address::AddressVector;

fn bound(world: &mut World, node: NodeId) -> Socket {
    let id = world.socket(node, PortSpace::Udp);
    world.act(id, binding(at(&format!("198.51.100.{}:0", node.0 + 1))));
    id
}

fn join(world: &mut World, id: Socket, group: &str) -> (Handle, AddressVector) {
    let Response::Created(membership) = world.act(id, Action::Join { uid: 77, group: at(group) }) else { panic!() };
    let event = world.expect(id, EventKind::MulticastJoin);
    let Detail::Datagram { qpn: Qpn::MULTICAST, qkey: 0x0123_4567, address, .. } = event.detail else { panic!() };
    assert_eq!((event.uid, event.id), (77, membership));
    (membership, address)
}

#[test]
fn a_service_answers_with_its_queue_pair_and_only_the_client_hears() {
    let mut world = World::new("ib-pair");
    let [listener, early, refused, client] =
        [NODE1, NODE2, NODE2, NODE2].map(|node| world.socket(node, PortSpace::Udp));
    for id in [early, refused, client] {
        world.resolve(id, at(SERVER));
    }
    world.connect(early);
    world.expect_failure(early, EventKind::Unreachable, 1, "port 7471 of RDMA_PS_UDP");

    world.listen_on(listener, at(SERVER), 0);
    world.connect(refused);
    let (server, _) = world.request(listener);
    world.act(server, Action::Reject { reason: 0, private_data: Vec::new() });
    world.expect_failure(refused, EventKind::Unreachable, 2, "rdma_reject");

    world.connect(client);
    let (server, request) = world.request(listener);
    assert_eq!(request.detail, exchange::datagram_data(vec![0; 180]));
    assert_eq!(world.attributes(server, 1).qkey, Some(0x0123_4567));
    world.act(server, Action::Accept { uid: 1, offer: Offer { qpn: Qpn(80), ..Offer::default() } });
    let Detail::Datagram { qpn, qkey, address, private_data } = world.expect(client, EventKind::Established).detail
    else {
        panic!()
    };
    assert_eq!((qpn, qkey, private_data.len()), (Qpn(80), 0x0123_4567, 136));
    assert_eq!(address.dlid, world.kernel.network.topology().port(first_port(NODE1)).lid);
    world.expect_nothing(server);
    assert_eq!(world.manager.next_deadline(), None);
}

#[test]
fn every_node_derives_the_kernels_group_from_an_address() {
    for (fixture, mgid) in [("ib-pair", "ff12:4001:ffff::f01:101"), ("roce-pair", "::ffff:239.1.1.1")] {
        let mut world = World::new(fixture);
        let [first, second] = [NODE1, NODE2].map(|node| {
            let id = bound(&mut world, node);
            world.act(id, resolving(None, at("239.1.1.1:0")));
            world.expect(id, EventKind::AddrResolved);
            join(&mut world, id, "239.1.1.1:0").1
        });
        assert_eq!(first, second);
        assert_eq!(first.grh.unwrap().dgid.to_string(), mgid);
        assert_eq!(first.dlid.is_multicast(), fixture == "ib-pair");
    }
}

#[test]
fn the_subnet_manager_names_a_new_group_that_others_can_join() {
    let mut world = World::new("ib-pair");
    let [first, second] = [NODE1, NODE2].map(|node| bound(&mut world, node));
    let (_, made) = join(&mut world, first, "0.0.0.0:0");
    assert_eq!(join(&mut world, second, &format!("[{}]:0", made.grh.unwrap().dgid)).1, made);
    assert_ne!(join(&mut world, second, "0.0.0.0:0").1, made);
}

#[test]
fn leaving_counts_the_memberships_fetched_events() {
    let mut world = World::new("ib-pair");
    let id = bound(&mut world, NODE1);
    let (membership, _) = join(&mut world, id, "239.1.1.1:0");
    world.alter(NODE1, |topology| topology.port_mut(first_port(NODE1)).state = PortState::Down);
    assert!(world.is_readable(id.file), "MULTICAST_ERROR waits");
    let left = world.command(id.file, Command::Leave { membership });
    assert!(matches!(left, Ok(Response::Released { events_reported: 1, .. })), "{left:?}");
    world.expect_nothing(id);
    assert_eq!(world.command(id.file, Command::Leave { membership }).unwrap_err().errno, libc::ENOENT);
}

#[test]
fn iwarp_has_no_multicast() {
    let mut world = World::new("iwarp-pair");
    let id = bound(&mut world, NODE1);
    world.refused(id, Action::Join { uid: 1, group: at("239.1.1.1:0") }, libc::ENOSYS, "iWARP");
}
