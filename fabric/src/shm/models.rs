//! Loom's models of the races in shared memory. Each holds as the code stands, and fails with a weaker ordering.

use std::sync::atomic::Ordering::Relaxed;

use loom::thread;

use super::atomic::AtomicU64;
use super::atomic::modelled::Access::{Fence, Load, Store, Update};
use super::atomic::modelled::{Weakening, always};
use super::*;
use crate::address::{Key, Qpn};
use crate::ids::{Handle, Id, PdId};
use crate::verbs::{Access, Completion, QpState, Sge, WcOpcode, WcStatus};

const SENDERS: [ContextId; 2] = [ContextId(3), ContextId(4)];
const ENTRY_SLOT: u32 = 1;

/// One context's shared memory. A model never writes the real bytes, so every execution finds them zeroed.
struct World {
    arena: Arena,
    header: Ref<Header>,
    gate: Ref<Gate>,
    /// Stands for the program's own memory.
    buffer: Ref<AtomicU64>,
    rings: [CompletionRing; 2],
    receives: ReceiveQueue,
}

impl World {
    fn new() -> Self {
        let (arena, block) = (Arena::create().unwrap(), |number: u64| number << 16);
        let ring = |offset| CqSpec { handle: Id::of(Handle(1)), offset, capacity: 4, timestamps: false };
        let receives = RqSpec { offset: block(5), capacity: 2, max_sge: 1, shared: true };
        Self {
            header: arena.one(block(0)).unwrap(),
            gate: arena.one(block(1)).unwrap(),
            buffer: arena.one(block(2)).unwrap(),
            rings: [3, 4].map(|number| CompletionRing::open(&arena, ring(block(number))).unwrap()),
            receives: ReceiveQueue::open(&arena, receives).unwrap(),
            arena,
        }
    }

    /// The key table, with room for a key.
    fn keys(&self) -> KeyTable<'_> {
        KeyTable { arena: &self.arena, header: &self.header, context: SENDERS[0] }
    }

    fn make_room_for_keys(&self) {
        self.header.key_chunks[0].store(6 << 16, Relaxed);
    }

    fn region(&self, address: u64) -> KeyEntry {
        let key = self.keys().key(0, 1);
        KeyEntry {
            key,
            kind: KeyKind::Region,
            pd: PdId(1),
            access: Access::empty(),
            iova: address,
            length: 8,
            address,
            share: Default::default(),
        }
    }

    /// Does `work` as a posting thread does: inside a hazard.
    fn posting<T>(&self, work: impl FnOnce() -> T) -> T {
        let _hazard = self.header.enter(0, SENDERS[0], 1).unwrap();
        work()
    }

    fn await_hazards(&self) {
        while self.header.hazards()[0].presence().is_some() {
            thread::yield_now();
        }
    }
}

fn check(model: fn(&'static World) -> bool, weakenings: &[Weakening]) {
    let world: &World = Box::leak(Box::new(World::new()));
    assert!(always(None, move || model(world)));
    for weakening in weakenings {
        assert!(!always(Some(*weakening), move || model(world)), "the model still holds with {weakening:?} relaxed");
    }
}

fn push(ring: &CompletionRing, slot: u32) -> Pushed {
    ring.push(Entry::new(Tag(1), slot, slot), false, SENDERS[0])
}

#[test]
fn two_producers_get_a_cell_each_and_a_polled_completion_is_whole() {
    let model = |world: &'static World| {
        let (ring, claim) = (&world.rings[0], |slot| Claim { position: slot, slot });
        let producers = [0, 1].map(|slot| {
            thread::spawn(move || {
                let completion = Completion::new(WcStatus::Success, WcOpcode::Recv, Qpn(7));
                world.receives.finish(claim(slot), &completion, super::Cargo::default());
                push(ring, slot);
            })
        });
        let poller = thread::spawn(move || {
            ring.at(0).is_none_or(|entry| {
                let outcome = world.receives.outcome(claim(entry.slot()));
                matches!(outcome, Some(Outcome::Completed { completion, .. }) if completion.qpn == Qpn(7))
            })
        });
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        let is_whole = poller.join().unwrap();
        let slots = [0, 1].map(|position| ring.at(position).map(Entry::slot));
        is_whole && slots.contains(&Some(0)) && slots.contains(&Some(1))
    };
    // The report has a release and an acquire of its own, so it takes both files.
    check(model, &[("q.rs", Load)]);
}

#[test]
fn a_completion_that_races_with_arming_raises_one_event() {
    let model = |world: &'static World| {
        let ring = &world.rings[0];
        let producer = thread::spawn(|| push(ring, ENTRY_SLOT));
        ring.trigger().arm(Arming::Any);
        let owner_tells = ring.at(0).is_some() && ring.trigger().fire(false, SENDERS[1]);
        let producer_tells = producer.join().unwrap() == Pushed::Notify;
        (owner_tells || producer_tells) && ring.trigger().collect() && !ring.trigger().collect()
    };
    check(model, &[("trigger.rs", Update), ("cq.rs", Update)]);
}

#[test]
fn a_completion_that_races_with_a_resize_is_kept_with_its_event() {
    let model = |world: &'static World| {
        let [old, new] = &world.rings;
        old.trigger().arm(Arming::Any);
        let producer =
            thread::spawn(move || world.posting(|| (world.gate.stamp() == 0).then(|| push(old, ENTRY_SLOT))).is_some());
        old.trigger().hand_over(new.trigger());
        world.gate.set(1, QpState::Rts);
        world.await_hazards();
        old.trigger().finish_hand_over(new.trigger());
        let was_read = old.at(0).is_some();
        // A producer whose route is stale leaves its request to the supervisor.
        if !producer.join().unwrap() {
            push(new, ENTRY_SLOT);
        }
        was_read != new.at(0).is_some() && new.trigger().collect() && !new.trigger().collect()
    };
    check(model, &[("header.rs", Update), ("header.rs", Store)]);
}

#[test]
fn a_receive_goes_to_one_sender_with_its_buffer() {
    let model = |world: &'static World| {
        let (queue, posted) = (&world.receives, Claim { position: 0, slot: 1 });
        let senders = SENDERS.map(|sender| {
            thread::spawn(move || {
                let Next::Ready(claim) = queue.next() else { return None };
                let buffer = queue.first_entry(claim).map(|sge| sge.address);
                queue.claim(claim, sender).then_some(buffer)
            })
        });
        queue.post(posted, 9, &[Sge { address: 0x1000, length: 8, lkey: 1 }]);
        let taken: Vec<_> = senders.into_iter().filter_map(|sender| sender.join().unwrap()).collect();
        taken == [Some(0x1000)] || taken.is_empty() && queue.next() == Next::Ready(posted)
    };
    check(model, &[("rq.rs", Store), ("rq.rs", Load)]);
}

/// Whether nothing is written once the supervisor has taken leave away by `withdraw` and waited for the hazards.
fn no_late_write(world: &'static World, is_allowed: fn(&World) -> bool, withdraw: impl FnOnce()) -> bool {
    let writer = thread::spawn(move || world.posting(|| is_allowed(world).then(|| world.buffer.store(1, Relaxed))));
    withdraw();
    world.await_hazards();
    let on_return = world.buffer.load(Relaxed);
    writer.join().unwrap();
    on_return == world.buffer.load(Relaxed)
}

#[test]
fn nothing_is_written_through_a_qp_once_it_is_destroyed() {
    let model = |world| no_late_write(world, |world| world.gate.stamp() == 0, || world.gate.set(1, QpState::Error));
    check(model, &[("header.rs", Update), ("header.rs", Store), ("header.rs", Load)]);
}

#[test]
fn nothing_is_written_to_a_region_once_it_is_deregistered() {
    fn key(world: &World) -> Key {
        world.region(0).key
    }
    let model = |world: &'static World| {
        world.make_room_for_keys();
        world.keys().grant(&world.region(0x1000));
        no_late_write(world, |world| world.keys().find(key(world)).is_ok(), || world.keys().revoke(key(world)))
    };
    check(model, &[("header.rs", Update), ("keys.rs", Store)]);
}

#[test]
fn a_key_that_is_registered_anew_is_never_read_half_changed() {
    let model = |world: &'static World| {
        let regions = [0x1000, 0x2000].map(|address| world.region(address));
        world.make_room_for_keys();
        world.keys().grant(&regions[0]);
        let reader = thread::spawn(move || world.keys().find(regions[0].key).ok());
        world.keys().grant(&regions[1]);
        reader.join().unwrap().is_none_or(|entry| regions.contains(&entry))
    };
    check(model, &[("keys.rs", Fence), ("keys.rs", Load)]);
}
