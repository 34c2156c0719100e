//! Random commands in random states: the supervisor relies on none of them panicking or leaking.

use fastrand::Rng;

use super::*;

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn random_action(rng: &mut Rng) -> Action {
    let addresses = [SERVER, "198.51.100.2:7471", "0.0.0.0:7471", "[::]:7471", "127.0.0.1:7471", "239.1.1.1:0"];
    let address = at(pick(rng, &addresses));
    let private_data = vec![0x40; pick(rng, &[0, 0, 0, 56, 255, 4000])];
    let offer = Offer { qpn: Qpn(rng.u32(..40)), private_data: private_data.clone(), ..Offer::default() };
    match rng.u8(..20) {
        0 => Action::Destroy,
        1 => binding(address),
        2 => resolving(None, address),
        3 => Action::ResolveRoute { timeout_ms: rng.u32(..) },
        4 => Action::Listen { backlog: rng.u32(..3) },
        5..=7 => Action::Connect(offer),
        8..=10 => Action::Accept { uid: rng.u64(..9), offer },
        11 | 12 => Action::Establish,
        13 => Action::Reject { reason: 0, private_data },
        14 | 15 => Action::Disconnect,
        16 => Action::QpAttributes { state: rng.u32(..8) },
        17 => Action::Set(pick(rng, &[Setting::AckTimeout(255), Setting::AckTimeout(0), Setting::ReuseAddress(true)])),
        18 => Action::Join { uid: 1, group: address },
        _ => pick(rng, &[Action::Notify { event: 4 }, Action::Query]),
    }
}

fn step(world: &mut World, rng: &mut Rng, files: &mut [FileId; 4]) {
    let slot = rng.usize(..files.len());
    let (file, node) = (files[slot], NodeId(slot % 2));
    let id = rng.u32(..12);
    match rng.u8(..100) {
        0..=7 => {
            let space = pick(rng, &[PortSpace::Tcp, PortSpace::Tcp, PortSpace::Udp]);
            let id = world.create(file, space, Transport::Rc).id;
            let opening = if rng.u8(..3) == 0 {
                [binding(at("0.0.0.0:7471")), Action::Listen { backlog: 1 }]
            } else {
                [resolving(None, at(SERVER)), Action::ResolveRoute { timeout_ms: TIMEOUT_MS }]
            };
            opening.into_iter().for_each(|action| _ = world.command(file, Command::On(id, action)));
        }
        8..=17 => _ = world.poll(file),
        18 | 19 => _ = world.command(file, Command::Migrate { id, from: pick(rng, files) }),
        20 => _ = world.command(file, Command::Leave { membership: rng.u32(..3) }),
        21 => world.wait(Duration::from_secs(pick(rng, &[1, 3, 70]))),
        22 => world.partition(rng.u8(..3) == 0),
        23 => world.alter(node, |topology| topology.device_mut(first_port(node).device).present = rng.u8(..8) != 0),
        24 => world.manager.iwarp_closed(first_port(node), Qpn(rng.u32(..40)), &mut world.kernel),
        25 if rng.bool() => {
            world.close(file);
            files[slot] = world.open(node);
        }
        _ => _ = world.command(file, Command::On(id, random_action(rng))),
    }
}

#[test]
fn any_sequence_keeps_files_readable_exactly_while_events_wait_and_leaks_nothing() {
    for seed in 0..150 {
        println!("seed {seed}");
        let (mut world, mut rng) = (World::new(PAIRS[seed % 3]), Rng::with_seed(seed as u64));
        let mut files = [NODE1, NODE2, NODE1, NODE2].map(|node| world.open(node));
        for _ in 0..2000 {
            step(&mut world, &mut rng, &mut files);
            assert!(files.iter().all(|file| world.kernel.bytes.get(file).is_none_or(|bytes| *bytes <= 1)));
        }
        files.into_iter().for_each(|file| world.close(file));
        let manager = &world.manager;
        assert!(manager.ids.keys().is_empty() && manager.timers.is_empty() && manager.offered.is_empty());
        assert!([NODE1, NODE2].iter().all(|node| manager.holders(*node, PortSpace::Tcp.service(7471)).is_empty()));
    }
}
