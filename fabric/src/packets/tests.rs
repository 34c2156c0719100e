//! Sessions on a virtual clock, between two arrays of bytes.

use std::time::{Duration, Instant};

use super::*;
use crate::address::Psn;
use crate::verbs::{Opcode, QpAttrs, SendFlags, Sge, WcStatus, Work};

const MTU: u32 = 256;
const SIZE: usize = 4096;

/// Each request uses the same offset on both sides.
#[derive(Default)]
struct World {
    requests: Vec<Request>,
    own: Vec<u8>,
    peers: Vec<u8>,
    receives: u32,
    room: u8,
    completed: Vec<WcStatus>,
    incidents: Vec<Incident>,
    sent: u32,
    /// The rate at which packets are lost, and at which they are doubled.
    noise: f64,
    dice: Option<fastrand::Rng>,
}

fn range(request: &Request, offset: u64, length: usize) -> std::ops::Range<usize> {
    let start = (request.work.remote_address + offset) as usize;
    start..start + length
}

impl Host for World {
    fn posted(&mut self, position: u32) -> Option<Request> {
        self.requests.get(position as usize).copied()
    }

    fn gather(&mut self, request: &Request, offset: u64, data: &mut [u8]) -> Result<(), Trouble> {
        data.copy_from_slice(&self.own[range(request, offset, data.len())]);
        Ok(())
    }

    fn scatter(&mut self, request: &Request, offset: u64, data: &[u8]) -> Result<(), Trouble> {
        self.own[range(request, offset, data.len())].copy_from_slice(data);
        Ok(())
    }

    fn complete(&mut self, request: &Request, result: Result<u32, Failure>) {
        assert_eq!(request.position as usize, self.completed.len());
        self.completed.push(result.map_or_else(|failure| failure.status, |_| WcStatus::Success));
    }

    fn wait(&mut self, _: &Request, _: &Trouble) -> Duration {
        Duration::ZERO
    }

    fn carry(&mut self, from: End, _: &Packet) -> Fate {
        self.sent += u32::from(from == End::Requester);
        match self.dice.as_mut().map_or(0.5, fastrand::Rng::f64) {
            roll if roll < self.noise => Fate::Lost("noise".into()),
            roll if roll < 2.0 * self.noise => Fate::ArrivesTwice,
            _ => Fate::Arrives,
        }
    }

    fn note(&mut self, incident: Incident) {
        self.incidents.push(incident);
    }

    fn reach(&mut self, _: &Request) -> Result<u8, Trouble> {
        Ok(self.room)
    }

    fn land(&mut self, request: &Request, offset: u64, data: &[u8]) -> Result<(), Trouble> {
        if request.work.opcode == Opcode::Send {
            let left = self.receives.checked_sub(1).ok_or(Trouble::NoReceive { timer: 14, cause: String::new() })?;
            self.receives = if offset + data.len() as u64 == request.length { left } else { self.receives };
        }
        self.peers[range(request, offset, data.len())].copy_from_slice(data);
        Ok(())
    }

    fn is_relaxed(&mut self, _: &Request) -> bool {
        true
    }

    fn permit(&mut self, _: &Request) -> Result<(), Trouble> {
        Ok(())
    }

    fn read(&mut self, request: &Request, offset: u64, data: &mut [u8]) -> Result<(), Trouble> {
        data.copy_from_slice(&self.peers[range(request, offset, data.len())]);
        Ok(())
    }

    fn modify(&mut self, _: &Request) -> Result<[u8; 8], Trouble> {
        self.peers[0] += 1;
        Ok([self.peers[0] - 1; 8])
    }

    fn account(&mut self, _: &Request, _: Option<&str>) {}

    fn refuse(&mut self, _: &Failure) {}
}

impl World {
    fn new() -> Self {
        Self { own: vec![1; SIZE], peers: vec![2; SIZE], room: 4, ..Self::default() }
    }

    fn post(&mut self, opcode: Opcode, flags: SendFlags, remote_address: u64, length: u64) {
        let work = Work { remote_address, ..Work::new(0, opcode, flags) };
        self.requests.push(Request { position: self.requests.len() as u32, work, length, sink: Sge::default() });
    }

    /// Runs until every request has ended or one has failed, and gives the time that took.
    fn run(&mut self, attrs: QpAttrs, mut scheduler: Scheduler) -> Duration {
        let (start, terms) = (Instant::now(), Terms::new(&attrs, true, MTU, true));
        let mut now = start;
        while let Some(first) = self.posted(self.completed.len() as u32) {
            let mut session = Session::new(first, Psn(0xff_fffd), now, &terms, &mut scheduler);
            loop {
                match session.run(now, &terms, self, &mut scheduler).0 {
                    Standing::Over => break,
                    Standing::Until(due) => now = now.max(due),
                    Standing::Stuck => panic!("the session is stuck"),
                }
            }
            if self.completed.last() != Some(&WcStatus::Success) {
                break;
            }
        }
        now - start
    }
}

fn attrs() -> QpAttrs {
    QpAttrs { timeout: 14, retry_cnt: 7, rnr_retry: 3, max_rd_atomic: 4, ..QpAttrs::default() }
}

#[test]
fn every_operation_happens_once_and_in_order_over_a_noisy_link() {
    let mut seen = Vec::new();
    for seed in 0..200 {
        let mut world = World { noise: 0.05, dice: Some(fastrand::Rng::with_seed(seed)), receives: 10, ..World::new() };
        for _ in 0..10 {
            world.post(Opcode::FetchAdd, SendFlags::empty(), 0, 8);
            world.post(Opcode::Send, SendFlags::empty(), 1024, 1000);
            world.post(Opcode::Read, SendFlags::empty(), 2048, 1024);
            world.post(Opcode::Write, SendFlags::empty(), 3072, 1024);
        }
        world.run(attrs(), Scheduler::seeded(seed, 0));
        assert_eq!(world.completed, [WcStatus::Success; 40], "seed {seed}");
        assert_eq!((world.peers[0], world.own[0], world.receives), (12, 11, 0), "seed {seed}");
        assert_eq!((&world.peers[1024..2024], &world.peers[3072..]), (&[1; 1000][..], &[1; 1024][..]));
        assert_eq!(world.own[2048..3072], [2; 1024]);
        seen.extend(world.incidents);
    }
    for incident in [Incident::Duplicate, Incident::SequenceNak, Incident::ImpliedNak, Incident::AckTimeout] {
        assert!(seen.contains(&incident), "{incident:?}");
    }
}

#[test]
fn a_silent_peer_is_tried_once_more_than_retry_cnt_and_each_try_takes_a_timeout() {
    let mut world = World { noise: 1.0, ..World::new() };
    world.post(Opcode::Write, SendFlags::empty(), 0, 8);
    assert_eq!(
        world.run(QpAttrs { retry_cnt: 2, ..attrs() }, Scheduler::default()),
        Duration::from_nanos(3 * (4096 << 14))
    );
    assert_eq!((world.completed, world.sent), (vec![WcStatus::RetryExceeded], 3));
}

#[test]
fn a_missing_receive_is_tried_once_more_than_rnr_retry_at_the_responders_pace() {
    let mut world = World::new();
    world.post(Opcode::Send, SendFlags::empty(), 0, 8);
    assert_eq!(world.run(attrs(), Scheduler::default()), Duration::from_micros(3 * 1280));
    assert_eq!((world.completed, world.sent), (vec![WcStatus::RnrRetryExceeded], 4));
}

#[test]
fn only_a_fence_keeps_a_write_from_overtaking_a_read() {
    let overtaken = |flags| {
        let sees_write = |seed: &u64| {
            let mut world = World::new();
            world.post(Opcode::Read, SendFlags::empty(), 0, 1024);
            world.post(Opcode::Write, flags, 1016, 8);
            world.run(attrs(), Scheduler::seeded(*seed, 0));
            world.own[1023] == 1
        };
        (0..100).filter(sees_write).count()
    };
    assert!(overtaken(SendFlags::empty()) > 20);
    assert_eq!(overtaken(SendFlags::FENCE), 0);
}

#[test]
fn more_reads_than_the_responder_has_room_for_are_an_invalid_request() {
    for (max_rd_atomic, last) in [(4, WcStatus::Success), (5, WcStatus::RemoteInvalidRequest)] {
        let mut world = World::new();
        (0..5).for_each(|_| world.post(Opcode::Read, SendFlags::empty(), 0, 8));
        world.run(QpAttrs { max_rd_atomic, ..attrs() }, Scheduler::default());
        assert_eq!(world.completed[3..], [WcStatus::Success, last]);
    }
}
