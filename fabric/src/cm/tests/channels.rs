//! Handles, event queues, and the counts that librdmacm waits on.

use super::*;

fn reported(response: Response) -> u32 {
    let Response::Released { events_reported, .. } = response else { panic!("{response:?}") };
    events_reported
}

#[test]
fn a_handle_is_unique_in_its_node_and_works_only_in_its_file() {
    let mut world = World::new("ib-pair");
    let [first, second] = [(); 2].map(|()| world.socket(NODE1, PortSpace::Tcp));
    assert_ne!(first.id, second.id);
    world.refused(Socket { id: first.id, ..second }, Action::Query, libc::EINVAL, "another event channel");
    world.act(first, Action::Destroy);
    world.refused(first, Action::Query, libc::ENOENT, "no id 0");
    assert_eq!(world.socket(NODE1, PortSpace::Tcp).id, first.id);
}

#[test]
fn destroy_counts_fetched_events_and_drops_the_rest() {
    let mut world = World::new("ib-pair");
    let client = world.client(SERVER);
    world.connect(client);
    assert!(world.is_readable(client.file));
    assert_eq!(reported(world.act(client, Action::Destroy)), 2);
    world.expect_nothing(client);
}

#[test]
fn a_request_counts_against_its_listener() {
    let mut world = World::new("ib-pair");
    let (listener, client) = (world.listener(SERVER), world.client(SERVER));
    world.connect(client);
    let (server, _) = world.request(listener);
    assert_eq!([server, listener].map(|id| reported(world.act(id, Action::Destroy))), [0, 1]);
}

#[test]
fn migration_moves_waiting_events_with_their_new_ids() {
    let mut world = World::new("ib-pair");
    let (listener, client) = (world.listener(SERVER), world.client(SERVER));
    world.connect(client);
    let file = world.open(NODE1);
    assert_eq!(reported(world.command(file, Command::Migrate { id: listener.id, from: listener.file }).unwrap()), 0);
    world.expect_nothing(listener);
    world.close(listener.file);
    world.finish(client, Socket { file, ..listener });
}

#[test]
fn a_program_can_queue_only_its_own_kind_of_event() {
    let mut world = World::new("ib-pair");
    let id = world.socket(NODE1, PortSpace::Tcp);
    let write = |kind| Action::WriteEvent { kind, status: 0, argument: 42 };
    world.refused(id, write(EventKind::Established), libc::EINVAL, "only the kernel");
    world.act(id, write(EventKind::User));
    assert_eq!(world.expect(id, EventKind::User).detail, Detail::Argument(42));
}
