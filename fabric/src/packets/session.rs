//! A requester, its responder and the link between them, for as long as requests are under way.

use std::time::{Duration, Instant};

use super::requester::Requester;
use super::responder::Responder;
use super::{End, Fate, Host, Packet, Request, Scheduler, Trouble};
use crate::address::Psn;
use crate::verbs::QpAttrs;

/// How soon to try again what was busy.
pub(super) const BUSY: Duration = Duration::from_micros(50);
/// The bytes that go from one end to the other at once, which bounds a session's memory.
const BURST_BYTES: u64 = 128 << 10;
/// What a session may do before others have their turn. A packet without data counts as a page.
const TURN_BYTES: u64 = 1 << 20;
const LEAST_COST: u64 = 4096;

/// The requester's attributes.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub is_reliable: bool,
    pub mtu: u64,
    /// The packets that go at once.
    pub burst: u64,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub max_rd_atomic: u8,
}

impl Terms {
    /// With `singly`, each packet meets the link by itself.
    pub fn new(attrs: &QpAttrs, is_reliable: bool, mtu: u32, singly: bool) -> Self {
        let QpAttrs { timeout, retry_cnt, rnr_retry, max_rd_atomic, .. } = *attrs;
        let burst = if singly { 1 } else { BURST_BYTES / u64::from(mtu) };
        Self { is_reliable, mtu: mtu.into(), burst, timeout, retry_cnt, rnr_retry, max_rd_atomic }
    }

    pub(super) fn packets(&self, length: u64) -> u64 {
        length.div_ceil(self.mtu).max(1)
    }

    /// `None` is for ever.
    pub(super) fn ack_timeout(&self) -> Option<Duration> {
        (self.timeout != 0).then(|| Duration::from_nanos(4096 << self.timeout))
    }

    /// What a request has tried once it gives up.
    pub fn describe_retries(&self) -> String {
        let Self { timeout, retry_cnt, .. } = *self;
        let budget = self.ack_timeout().unwrap_or_default() * (u32::from(retry_cnt) + 1);
        format!("no answer in {budget:.1?} (timeout {timeout}, retry_cnt {retry_cnt})")
    }
}

/// Where a session stands after its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Every request that it started has ended, or one has failed.
    Over,
    Until(Instant),
    /// It waits for an answer that will not come, and has no time-out.
    Stuck,
}

pub struct Session {
    requester: Requester,
    responder: Responder,
}

impl Session {
    /// Starts with `first`, whose sequence number the responder expects.
    pub fn new(first: Request, psn: Psn, now: Instant, terms: &Terms, scheduler: &mut Scheduler) -> Self {
        let mut requester = Requester::new(psn.0.into(), first.position);
        requester.start(first, now, terms, scheduler);
        Self { requester, responder: Responder::new(psn.0.into(), first.position) }
    }

    /// Cancels the scheduler's pauses. The timers of the transport run on.
    pub fn hurry(&mut self, now: Instant) {
        self.requester.hurry();
        self.responder.hurry(now);
    }

    /// Does a bounded amount of what is due, and gives the bytes that this cost. The requester goes first, as far as
    /// it can, so that as much as possible is outstanding.
    pub fn run(
        &mut self,
        now: Instant,
        terms: &Terms,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) -> (Standing, u64) {
        let mut cost = 0;
        while cost < TURN_BYTES && !self.requester.is_idle() {
            let packet = if let Some(packet) = self.requester.next_packet(now, terms, host, scheduler) {
                self.forward(&packet, now, terms, host, scheduler);
                packet
            } else if let Some(packet) = self.responder.next_packet(now, terms, host, scheduler) {
                for _ in 0..self.copies(End::Responder, &packet, host) {
                    self.requester.receive(&packet, now, terms, host);
                }
                packet
            } else {
                let pauses = [self.requester.resumes_at(), self.responder.resumes_at(now)];
                let next =
                    pauses.into_iter().flatten().min().or_else(|| self.requester.await_timeout(now, terms, host));
                if self.requester.is_idle() {
                    break;
                }
                return (next.map_or(Standing::Stuck, Standing::Until), cost);
            };
            cost += (packet.data().len() as u64).max(LEAST_COST);
        }
        if !self.requester.is_idle() {
            return (Standing::Until(now), cost);
        }
        let _ = self.responder.land_straggler(host);
        (Standing::Over, cost)
    }

    fn copies(&mut self, from: End, packet: &Packet, host: &mut impl Host) -> u8 {
        match host.carry(from, packet) {
            Fate::Arrives => 1,
            Fate::ArrivesTwice => 2,
            Fate::Lost(cause) => {
                self.requester.loss = cause;
                0
            }
        }
    }

    fn forward(
        &mut self,
        packet: &Packet,
        now: Instant,
        terms: &Terms,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) {
        for _ in 0..self.copies(End::Requester, packet, host) {
            match self.responder.receive(packet, now, terms, host, scheduler) {
                Err(Trouble::Silent(cause)) => self.requester.loss = cause,
                Err(_) => return self.requester.take_back(packet.psn, now, host),
                Ok(()) => {}
            }
        }
        if !terms.is_reliable {
            self.requester.advance(packet.end(), host);
        }
    }
}
