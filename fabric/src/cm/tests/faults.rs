//! Connections while the fabric breaks and heals.

use libc::{ENXIO, ETIMEDOUT};

use super::*;
use crate::cm::timers::SILENCE;

fn set_present(world: &mut World, node: NodeId, present: bool) {
    world.alter(node, |topology| topology.device_mut(first_port(node).device).present = present);
}

#[test]
fn a_flap_at_every_step_loses_nothing() {
    let mut world = World::new("ib-pair");
    let (listener, client) = (world.listener(SERVER), world.socket(NODE2, PortSpace::Tcp));
    let server = Socket { id: 1, ..listener };
    for (sender, action, receiver, kind) in [
        (client, resolving(None, at(SERVER)), client, EventKind::AddrResolved),
        (client, Action::ResolveRoute { timeout_ms: TIMEOUT_MS }, client, EventKind::RouteResolved),
        (client, Action::Connect(world.offer()), listener, EventKind::ConnectRequest),
        (server, Action::Accept { uid: 9, offer: world.offer() }, client, EventKind::ConnectResponse),
        (client, Action::Establish, server, EventKind::Established),
        (client, Action::Disconnect, server, EventKind::Disconnected),
        (server, Action::Disconnect, client, EventKind::Disconnected),
    ] {
        world.partition(true);
        world.act(sender, action);
        world.wait(Duration::from_millis(400));
        world.expect_nothing(receiver);
        world.partition(false);
        world.expect(receiver, kind);
        if receiver.file != client.file || kind == EventKind::ConnectResponse {
            world.wait(SILENCE * 2);
        }
    }
}

#[test]
fn a_partition_times_out_a_request_whether_or_not_it_arrived() {
    for fixture in PAIRS {
        let mut world = World::new(fixture);
        world.listener(SERVER);
        let [before, after] = [(); 2].map(|()| world.client(SERVER));
        world.connect(before);
        world.partition(true);
        world.connect(after);
        world.wait(SILENCE);
        for client in [before, after] {
            world.expect_failure(client, EventKind::Unreachable, -ETIMEDOUT, "partition");
        }
    }
}

#[test]
fn a_crashed_peer_says_nothing_and_disconnecting_from_it_times_out() {
    let mut world = World::new("roce-pair");
    let (client, server) = world.connected();
    world.partition(true);
    world.close(server.file);
    world.wait(SILENCE);
    world.expect_nothing(client);
    world.act(client, Action::Disconnect);
    world.wait(SILENCE);
    world.expect_failure(client, EventKind::Disconnected, -ETIMEDOUT, "partition");
}

#[test]
fn a_rebooted_peer_confirms_a_disconnection() {
    let mut world = World::new("roce-pair");
    let (client, server) = world.connected();
    world.partition(true);
    world.close(server.file);
    world.partition(false);
    world.act(client, Action::Disconnect);
    world.expect(client, EventKind::Disconnected);
}

#[test]
fn device_removal_ends_bound_ids_and_spares_a_wildcard_listener() {
    for fixture in PAIRS {
        let mut world = World::new(fixture);
        let (listener, client) = (world.listener("0.0.0.0:7471"), world.client(SERVER));
        world.connect(client);
        let server = world.finish(client, listener);
        set_present(&mut world, NODE1, false);
        assert_eq!(world.expect(server, EventKind::DeviceRemoval).id, server.id);
        world.expect(client, EventKind::Disconnected);
        world.refused(server, Action::Disconnect, ENXIO, "can only be destroyed");
        set_present(&mut world, NODE1, true);
        world.expect_nothing(server);
        world.act(server, Action::Destroy);

        let client = world.client(SERVER);
        world.connect(client);
        world.finish(client, listener);
    }
}

#[test]
fn a_lost_gid_is_one_address_change() {
    let mut world = World::new("roce-pair");
    let (client, server) = world.connected();
    world.alter(NODE2, |topology| topology.port_mut(first_port(NODE2)).gids[3] = None);
    world.partition(false);
    world.expect_failure(client, EventKind::AddrChange, 0, "no longer has the GID ::ffff:198.51.100.2");
    world.expect_nothing(client);
    world.expect_nothing(server);
}

#[test]
fn an_injected_fault_takes_one_request_and_the_listener_never_sees_it() {
    let mut world = World::new("ib-pair");
    let listener = world.listener(SERVER);
    for (fault, kind, status) in
        [(Injected::Reject, EventKind::Rejected, 28), (Injected::Timeout, EventKind::Unreachable, -ETIMEDOUT)]
    {
        let client = world.client(SERVER);
        world.kernel.fault = Some((fault, Step::Connect));
        world.connect(client);
        world.partition(false);
        world.wait(SILENCE);
        world.expect_failure(client, kind, status, "injected");
        world.expect_nothing(listener);
    }
}

#[test]
fn an_injected_time_out_loses_one_resolution() {
    let mut world = World::new("ib-pair");
    let client = world.socket(NODE2, PortSpace::Tcp);
    for (step, action, failure, success) in [
        (Step::Address, resolving(None, at(SERVER)), EventKind::AddrError, EventKind::AddrResolved),
        (Step::Route, Action::ResolveRoute { timeout_ms: TIMEOUT_MS }, EventKind::RouteError, EventKind::RouteResolved),
    ] {
        world.kernel.fault = Some((Injected::Timeout, step));
        world.act(client, action.clone());
        world.expect_nothing(client);
        world.wait(SILENCE);
        world.expect_failure(client, failure, -ETIMEDOUT, "injected");
        world.act(client, action);
        world.expect(client, success);
    }
}

#[test]
fn both_ends_hear_of_a_fault_after_the_request() {
    use EventKind::{ConnectError, ConnectResponse, Disconnected, Established, Rejected, Unreachable};
    let cases: [(_, _, _, &[EventKind], &[EventKind]); 6] = [
        ("ib-pair", Injected::Reject, Step::Accept, &[ConnectError], &[Rejected]),
        ("ib-pair", Injected::Timeout, Step::Accept, &[Unreachable], &[Unreachable]),
        ("ib-pair", Injected::Disconnect, Step::Accept, &[ConnectResponse, Disconnected], &[Disconnected]),
        ("iwarp-pair", Injected::Disconnect, Step::Accept, &[Established, Disconnected], &[Established, Disconnected]),
        ("roce-pair", Injected::Timeout, Step::Establish, &[ConnectResponse, Rejected], &[Unreachable]),
        (
            "roce-pair",
            Injected::Disconnect,
            Step::Establish,
            &[ConnectResponse, Disconnected],
            &[Established, Disconnected],
        ),
    ];
    for (fixture, fault, step, active, passive) in cases {
        let mut world = World::new(fixture);
        let (listener, client) = (world.listener(SERVER), world.client(SERVER));
        world.kernel.fault = Some((fault, step));
        world.connect(client);
        let (server, _) = world.request(listener);
        world.accept(server);
        let mut heard = [Vec::new(), Vec::new()];
        for _ in 0..3 {
            for (end, heard) in [client, server].into_iter().zip(&mut heard) {
                heard.extend(world.poll(end.file).map(|event| event.kind));
            }
            if heard[0] == [ConnectResponse] {
                world.act(client, Action::Establish);
            }
            world.wait(SILENCE);
        }
        assert_eq!(heard, [active, passive], "{fault} at {step} on {fixture}");
    }
}
