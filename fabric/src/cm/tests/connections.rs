//! Setting up, refusing and ending connections.

use libc::{ECONNREFUSED, EINVAL, EISCONN, ETIMEDOUT};

use super::*;
use crate::cm::timers::{HEAD_START, PATIENCE};

const INIT: u32 = 1;
const RTR: u32 = 2;
const RTS: u32 = 3;

#[test]
fn each_side_gets_attributes_that_match_the_other() {
    for fixture in ["ib-pair", "roce-pair"] {
        let mut world = World::new(fixture);
        let (listener, client) = (world.listener(SERVER), world.client(SERVER));
        assert_eq!(world.attributes(client, INIT).access, Some(RemoteAccess::default()));
        let depths = Offer { responder_resources: 1, initiator_depth: 4, ..Offer::default() };
        world.act(client, Action::Connect(Offer { qpn: Qpn(70), retry_count: 15, rnr_retry_count: 2, ..depths }));
        world.refused(client, Action::QpAttributes { state: RTR }, EINVAL, "waits for the answer");

        let (server, request) = world.request(listener);
        let asked = terms(request);
        assert_eq!((asked.qpn, asked.responder_resources, asked.initiator_depth), (Qpn(70), 4, 1));
        let [server_rtr, server_rts] = [RTR, RTS].map(|state| world.attributes(server, state));
        let offer = Offer { qpn: Qpn(80), responder_resources: 3, rnr_retry_count: 6, ..Offer::default() };
        world.act(server, Action::Accept { uid: 99, offer });
        world.expect(client, EventKind::ConnectResponse);
        let [client_init, client_rtr, client_rts] = [INIT, RTR, RTS].map(|state| world.attributes(client, state));

        assert_eq!((client_rtr.dest_qpn, server_rtr.dest_qpn), (Some(Qpn(80)), Some(Qpn(70))));
        assert_eq!((client_rts.sq_psn, server_rts.sq_psn), (server_rtr.rq_psn, client_rtr.rq_psn));
        assert_ne!(client_rts.sq_psn, server_rts.sq_psn);
        assert_eq!((client_rts.retry_count, server_rts.retry_count), (Some(7), Some(7)));
        assert_eq!((client_rts.rnr_retry, server_rts.rnr_retry), (Some(6), Some(2)));
        assert_eq!((client_rts.max_rd_atomic, client_rtr.max_dest_rd_atomic), (Some(3), Some(0)));
        assert_eq!(client_init.access, Some(RemoteAccess { write: true, read: false, atomic: false }));
        let address = client_rtr.address.unwrap();
        assert_eq!(address.dlid, world.kernel.network.topology().port(first_port(NODE1)).lid);
        let grh = address.grh.map(|grh| (grh.sgid_index, grh.dgid.to_ip()));
        assert_eq!(grh, (fixture == "roce-pair").then(|| (3, ip(Some(at(SERVER))))));

        world.expect_nothing(server);
        world.act(client, Action::Establish);
        assert_eq!(world.expect(server, EventKind::Established).uid, 99);
        world.expect_nothing(client);
        assert_eq!(world.manager.next_deadline(), None);
    }
}

#[test]
fn the_address_vector_follows_the_ports() {
    for (fixture, indices) in [("gid-holes", [9, 7]), ("grh-required", [0, 0])] {
        let mut world = World::new(fixture);
        let ends: [Socket; 2] = world.connected().into();
        assert_eq!(ends.map(|end| world.attributes(end, RTR).address.unwrap().grh.unwrap().sgid_index), indices);
    }
}

#[test]
fn private_data_is_limited_and_padded_except_on_iwarp() {
    for (fixture, request_room, reply_room) in [("ib-pair", 56, 196), ("iwarp-pair", 3, 3)] {
        let mut world = World::new(fixture);
        let (listener, client) = (world.listener(SERVER), world.client(SERVER));
        let with = |length| Offer { qpn: Qpn(5), private_data: vec![7; length], ..Offer::default() };
        if fixture == "ib-pair" {
            world.refused(
                client,
                Action::Connect(with(57)),
                EINVAL,
                "57 bytes of private data, but the message holds 56",
            );
        }
        world.act(client, Action::Connect(with(3)));
        let (server, request) = world.request(listener);
        assert_eq!(terms(request).private_data, exchange::padded(&[7; 3], request_room));
        world.act(server, Action::Accept { uid: 1, offer: with(3) });
        assert_eq!(terms(world.poll(client.file).unwrap()).private_data, exchange::padded(&[7; 3], reply_room));
    }
}

#[test]
fn a_failed_accept_rejects_the_peer() {
    let mut world = World::new("ib-pair");
    let (listener, client) = (world.listener(SERVER), world.client(SERVER));
    world.connect(client);
    let (server, _) = world.request(listener);
    let offer = Offer { private_data: vec![0; 197], ..world.offer() };
    world.refused(server, Action::Accept { uid: 1, offer }, EINVAL, "holds 196");
    world.expect_failure(client, EventKind::Rejected, 28, "rdma_accept failed");
}

#[test]
fn between_connected_nodes_a_request_waits_briefly_for_its_listener() {
    for (fixture, nobody) in PAIRS.into_iter().zip([8, 8, -ECONNREFUSED]) {
        let mut world = World::new(fixture);
        world.connected();
        let [early, misdirected] = ["198.51.100.1:7472", "198.51.100.1:7473"].map(|server| world.client(server));
        world.connect(early);
        world.connect(misdirected);
        world.wait(HEAD_START / 2);
        let listener = world.listener("198.51.100.1:7472");
        world.finish(early, listener);
        world.expect_nothing(misdirected);
        world.wait(HEAD_START / 2);
        world.expect_failure(misdirected, EventKind::Rejected, nobody, "nothing on node1 listens on port 7473");
        world.expect_nothing(early);
    }
}

#[test]
fn without_grace_a_request_that_beats_its_listener_is_rejected_at_once() {
    let mut world = World::new("ib-pair");
    world.manager.is_unforgiving = true;
    world.connected();
    let early = world.client("198.51.100.1:7472");
    world.connect(early);
    world.expect_failure(early, EventKind::Rejected, 8, "nothing on node1 listens on port 7472");
}

#[test]
fn refusals_have_the_status_of_their_link() {
    for (fixture, nobody, refused) in
        [("ib-pair", 8, 28), ("roce-pair", 8, 28), ("iwarp-pair", -ECONNREFUSED, -ECONNREFUSED)]
    {
        let mut world = World::new(fixture);
        let [early, rejected, dropped, unfetched] = [(); 4].map(|()| world.client(SERVER));
        world.connect(early);
        world.expect_failure(
            early,
            EventKind::Rejected,
            nobody,
            "nothing on node1 listens on port 7471 of RDMA_PS_TCP",
        );

        let listener = world.listener(SERVER);
        world.connect(rejected);
        let (server, _) = world.request(listener);
        world.act(server, Action::Reject { reason: 0, private_data: b"busy".into() });
        let event = world.expect_failure(rejected, EventKind::Rejected, refused, "called rdma_reject");
        assert!(terms(event).private_data.starts_with(b"busy"));

        world.connect(dropped);
        let (server, _) = world.request(listener);
        world.act(server, Action::Destroy);
        world.expect_failure(dropped, EventKind::Rejected, refused, "was destroyed");

        world.connect(unfetched);
        world.act(listener, Action::Destroy);
        world.expect_failure(unfetched, EventKind::Rejected, refused, "was destroyed");
        world.expect_nothing(listener);
    }
}

#[test]
fn a_listener_on_another_address_is_named() {
    let mut world = World::new("roce-pair");
    let listener = world.socket(NODE1, PortSpace::Tcp);
    world.act(listener, Action::Set(Setting::FamilyOnly(true)));
    world.listen_on(listener, at("[::]:7471"), 0);
    let client = world.client(SERVER);
    world.connect(client);
    world.expect_failure(client, EventKind::Rejected, 28, "node1 listens on [::]:7471, not on 198.51.100.1:7471");
}

#[test]
fn accepting_a_withdrawn_request_says_why_it_fails() {
    let mut world = World::new("ib-pair");
    let (listener, client) = (world.listener(SERVER), world.client(SERVER));
    world.connect(client);
    let (server, _) = world.request(listener);
    world.close(client.file);
    world.expect_nothing(server);
    world.refused(server, Action::Accept { uid: 1, offer: Offer::default() }, EINVAL, "its process ended");
}

#[test]
fn a_queue_pair_in_a_connection_cannot_ask_for_a_second() {
    let mut world = World::new("ib-pair");
    world.listener(SERVER);
    let clients = [(); 2].map(|()| world.client(SERVER));
    for client in clients {
        world.act(client, Action::Connect(Offer { qpn: Qpn(9), ..Offer::default() }));
    }
    world.expect_nothing(clients[0]);
    world.expect_failure(clients[1], EventKind::Rejected, 10, "qp 0x9 is in the connection");
}

#[test]
fn a_request_beyond_the_backlog_waits_its_turn() {
    let mut world = World::new("ib-pair");
    let listener = world.socket(NODE1, PortSpace::Tcp);
    world.listen_on(listener, at(SERVER), 1);
    let clients = [(); 3].map(|()| world.client(SERVER)).map(|client| world.connect(client));
    assert_eq!(world.manager.ids.keys().len(), 5, "one passive id beside the listener and the clients");
    world.wait(PATIENCE / 2);
    for client in clients {
        let (server, _) = world.request(listener);
        assert_eq!(world.route(server).destination, world.route(client).source);
    }
}

#[test]
fn a_listener_that_never_answers_is_unreachable_after_a_minute() {
    let mut world = World::new("ib-pair");
    world.listener(SERVER);
    let client = world.client(SERVER);
    world.connect(client);
    world.wait(Duration::from_secs(60));
    world.expect_nothing(client);
    world.wait(Duration::from_secs(10));
    world.expect_failure(client, EventKind::Unreachable, -ETIMEDOUT, "did not call rdma_accept");
}

#[test]
fn the_side_that_disconnects_hears_of_it_once_its_peer_has() {
    let mut world = World::new("roce-pair");
    let (client, server) = world.connected();
    world.act(client, Action::Disconnect);
    world.expect(server, EventKind::Disconnected);
    world.expect_nothing(client);
    world.act(server, Action::Disconnect);
    world.expect(client, EventKind::Disconnected);
    world.act(client, Action::Disconnect);
    world.wait(Duration::from_secs(1));
    for end in [client, server] {
        world.expect(end, EventKind::TimewaitExit);
        world.expect_nothing(end);
    }
}

#[test]
fn a_process_that_dies_disconnects() {
    for fixture in PAIRS {
        let mut world = World::new(fixture);
        let (client, server) = world.connected();
        world.close(client.file);
        world.expect(server, EventKind::Disconnected);
        world.act(server, Action::Disconnect);
        assert!(world.kernel.streams.is_empty());
    }
}

#[test]
fn early_data_establishes_the_passive_side_once() {
    let mut world = World::new("ib-pair");
    let (listener, client) = (world.listener(SERVER), world.client(SERVER));
    world.connect(client);
    let (server, _) = world.request(listener);
    world.accept(server);
    world.act(server, Action::Notify { event: 4 });
    world.expect(server, EventKind::Established);
    world.act(client, Action::Establish);
    world.expect_nothing(server);
    world.refused(server, Action::Notify { event: 4 }, EISCONN, "already");
}

#[test]
fn xrc_connects_a_sender_to_a_receiver_and_nothing_else() {
    let mut world = World::new("ib-pair");
    let files = [NODE1, NODE2].map(|node| world.open(node));
    let listener = world.create(files[0], PortSpace::Ib, Transport::XrcRecv);
    world.listen_on(listener, at(SERVER), 0);
    let [plain, sender] = [Transport::Rc, Transport::XrcSend].map(|kind| world.create(files[1], PortSpace::Ib, kind));
    world.resolve(plain, at(SERVER));
    world.connect(plain);
    world.expect_failure(plain, EventKind::Rejected, 28, "takes XrcRecv queue pairs, not Rc");
    world.resolve(sender, at(SERVER));
    world.connect(sender);
    let receiver = world.finish(sender, listener);
    let serves_reads = [sender, receiver].map(|end| world.attributes(end, RTR).max_dest_rd_atomic.is_some());
    let retries = [sender, receiver].map(|end| world.attributes(end, RTS).retry_count.is_some());
    assert_eq!((serves_reads, retries), ([false, true], [true, false]));
}

#[test]
fn iwarp_connects_the_queue_pairs_and_follows_them_down() {
    let mut world = World::new("iwarp-pair");
    let (listener, client) = (world.listener(SERVER), world.client(SERVER));
    world.refused(client, Action::Connect(Offer::default()), EINVAL, "qp 0x0 is not ready");
    world.act(client, Action::Connect(Offer { qpn: Qpn(70), ..Offer::default() }));
    let (server, _) = world.request(listener);
    assert_eq!(world.attributes(server, RTS), QpAttributes { port: Some(1), ..QpAttributes::default() });
    world.accept(server);
    for end in [client, server] {
        world.expect(end, EventKind::Established);
    }
    assert_eq!(world.kernel.streams.len(), 2);

    world.manager.iwarp_closed(first_port(NODE2), Qpn(70), &mut world.kernel);
    world.act(client, Action::Disconnect);
    world.wait(PATIENCE);
    for end in [client, server] {
        world.expect(end, EventKind::Disconnected);
        world.expect_nothing(end);
    }
    assert!(world.kernel.streams.is_empty());
}

#[test]
fn a_thousand_nodes_make_ten_thousand_connections() {
    let mut text = String::new();
    for rack in 0..4 {
        text += &format!(
            "[[node]]\nname = 'rack{rack}-[1-250]'\n\
             device = [{{ name = 'fake0', port = [{{ addresses = ['10.0.{rack}.{{n}}/16'] }}] }}]\n"
        );
    }
    let mut world = World::new(&text);
    let listener = world.listener("10.0.0.1:7471");
    let clients: Vec<_> = (0..10_000).map(|index| world.socket(NodeId(index % 1000), PortSpace::Tcp)).collect();
    for &client in &clients {
        world.resolve(client, at("10.0.0.1:7471"));
        world.connect(client);
    }
    for _ in &clients {
        let (server, _) = world.request(listener);
        world.accept(server);
    }
    for &client in &clients {
        world.expect(client, EventKind::ConnectResponse);
        world.act(client, Action::Establish);
    }
    world.close(listener.file);
    for &client in &clients {
        world.expect(client, EventKind::Disconnected);
    }
}
