//! The requester: it cuts requests into packets, sends them again until they are acknowledged, and completes them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::session::{BUSY, Terms};
use super::{Body, Failure, Host, Incident, Nak, Packet, Request, Scheduler, Trouble};
use crate::verbs::{SendFlags, WcStatus, rnr_delay};

/// The packets that may go out with no answer heard.
const WINDOW: u64 = 256;
/// An `rnr_retry` that never runs out.
const ENDLESS: u8 = 7;
/// How rare endless retries become after a long wait, which spares the processor and the capture.
const SLOWEST_RNR: Duration = Duration::from_millis(10);

/// A request that has its sequence numbers, and has not ended.
#[derive(Clone, Copy)]
struct Flight {
    request: Request,
    psn: u64,
    end: u64,
}

pub struct Requester {
    flights: VecDeque<Flight>,
    /// The place in the send queue, and the sequence number, of the next request to start.
    position: u32,
    end: u64,
    /// The first packet that is not acknowledged, and the next to send.
    acknowledged: u64,
    next: u64,
    unheard: u64,
    /// Where the scheduler has it pause in the current message.
    cut: Option<u64>,
    /// The tries that have failed since the last progress.
    retries: u8,
    rnr_retries: u8,
    /// Whether it has gone back to `acknowledged`. More signs of that one gap change nothing.
    has_gone_back: bool,
    dawdles_until: Option<Instant>,
    waits_until: Option<Instant>,
    ack_deadline: Option<Instant>,
    /// Why the last packet that was lost was.
    pub loss: String,
}

impl Requester {
    pub fn new(psn: u64, position: u32) -> Self {
        Self {
            flights: VecDeque::new(),
            position,
            end: psn,
            acknowledged: psn,
            next: psn,
            unheard: 0,
            cut: None,
            retries: 0,
            rnr_retries: 0,
            has_gone_back: false,
            dawdles_until: None,
            waits_until: None,
            ack_deadline: None,
            loss: String::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    /// When it sends again, if it is pausing.
    pub fn resumes_at(&self) -> Option<Instant> {
        self.dawdles_until.max(self.waits_until)
    }

    pub fn hurry(&mut self) {
        self.dawdles_until = None;
    }

    /// Gives a request its sequence numbers. Its buffers may be read much later.
    pub fn start(&mut self, request: Request, now: Instant, terms: &Terms, scheduler: &mut Scheduler) {
        let (psn, packets) = (self.end, terms.packets(request.length));
        self.end += packets;
        self.position = request.position.wrapping_add(1);
        self.flights.push_back(Flight { request, psn, end: self.end });
        self.cut = scheduler.cut(if request.fetches() { 1 } else { packets }).map(|packets| psn + packets);
        self.dawdles_until = Some(now + scheduler.delay());
    }

    /// The next posted request, unless a fence or `max_rd_atomic` holds it back.
    fn successor(&self, terms: &Terms, host: &mut impl Host) -> Option<Request> {
        let request = host.posted(self.position)?;
        let fetching = || self.flights.iter().filter(|flight| flight.request.fetches()).count();
        let is_fenced = request.work.flags.contains(SendFlags::FENCE) && fetching() != 0;
        let has_room = !request.fetches() || fetching() < terms.max_rd_atomic.max(1).into();
        (has_room && !is_fenced).then_some(request)
    }

    fn is_pausing(&mut self, now: Instant) -> bool {
        self.dawdles_until.take_if(|until| *until <= now);
        self.waits_until.take_if(|until| *until <= now);
        self.resumes_at().is_some()
    }

    pub fn next_packet(
        &mut self,
        now: Instant,
        terms: &Terms,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) -> Option<Packet> {
        if !self.is_pausing(now) && self.next == self.end && self.unheard < WINDOW {
            self.start(self.successor(terms, host)?, now, terms, scheduler);
        }
        if self.is_pausing(now) || self.unheard >= WINDOW {
            return None;
        }
        let index = self.flights.partition_point(|flight| flight.end <= self.next);
        let Flight { request, psn: first, end } = *self.flights.get(index)?;
        let (psn, offset) = (self.next, (self.next - first) * terms.mtu);
        let (mut count, mut data) = (end - psn, Vec::new());
        if !request.fetches() {
            count = self.cut.filter(|cut| *cut > psn).unwrap_or(end).min(end).min(psn + terms.burst) - psn;
            data.resize((request.length - offset).min(count * terms.mtu) as usize, 0);
            match host.gather(&request, offset, &mut data) {
                Ok(()) => {}
                // The requests before it end first.
                Err(Trouble::Fault(_)) if index != 0 => return None,
                Err(trouble) => return self.meet(trouble, now, host).and(None),
            }
        }
        self.next += count;
        self.unheard += if request.fetches() { 1 } else { count };
        if self.cut.take_if(|cut| *cut == self.next).is_some() {
            self.dawdles_until = Some(now + scheduler.pause());
        }
        Some(Packet { psn, count, msn: 0, body: Body::Request { request, offset, data } })
    }

    /// Its own buffers are faulty, or busy.
    fn meet(&mut self, trouble: Trouble, now: Instant, host: &mut impl Host) -> Option<()> {
        match trouble {
            Trouble::Fault(failure) => self.fail(failure, host),
            _ => self.waits_until = Some(now + BUSY),
        }
        None
    }

    /// Takes back a packet that the responder was too busy to look at.
    pub fn take_back(&mut self, psn: u64, now: Instant, host: &mut impl Host) {
        let age = self.flights.front().map(|head| host.wait(&head.request, &Trouble::Busy)).unwrap_or_default();
        self.next = psn.max(self.acknowledged);
        self.unheard = 0;
        self.waits_until = Some(now + (age / 4).clamp(BUSY, SLOWEST_RNR));
    }

    /// Ends the oldest request. The others are the send queue's to flush.
    fn fail(&mut self, failure: Failure, host: &mut impl Host) {
        self.flights.drain(..).take(1).for_each(|head| host.complete(&head.request, Err(failure.clone())));
    }

    /// Counts the packets before `end` as done, and completes the requests that are.
    pub fn advance(&mut self, end: u64, host: &mut impl Host) {
        if end <= self.acknowledged {
            return;
        }
        self.acknowledged = end;
        self.next = self.next.max(end);
        self.retries = 0;
        self.rnr_retries = 0;
        self.unheard = 0;
        self.has_gone_back = false;
        self.ack_deadline = None;
        while let Some(flight) = self.flights.front().copied().filter(|flight| flight.end <= end) {
            self.flights.pop_front();
            host.complete(&flight.request, Ok((flight.end - flight.psn) as u32));
        }
    }

    /// Every response acknowledges the packets before it. False if one of those is still owed an answer of its own,
    /// which must then have been lost.
    fn acknowledge(&mut self, end: u64, terms: &Terms, host: &mut impl Host) -> bool {
        let earlier = self.flights.iter().take_while(|flight| flight.psn < end);
        let unanswered = earlier.filter(|flight| flight.request.fetches()).map(|flight| flight.psn).next();
        self.advance(unanswered.unwrap_or(end), host);
        if self.acknowledged < end && !self.has_gone_back {
            host.note(Incident::ImpliedNak);
            self.retry(terms, host);
        }
        self.acknowledged >= end
    }

    fn go_back(&mut self) {
        self.next = self.acknowledged;
        self.unheard = 0;
        self.has_gone_back = true;
        self.ack_deadline = None;
    }

    fn retry(&mut self, terms: &Terms, host: &mut impl Host) {
        if self.retries == terms.retry_cnt {
            let cause = format!("{}: {}", terms.describe_retries(), self.loss);
            return self.fail(Failure::of_requester(WcStatus::RetryExceeded, cause), host);
        }
        self.retries += 1;
        self.go_back();
    }

    pub fn receive(&mut self, packet: &Packet, now: Instant, terms: &Terms, host: &mut impl Host) {
        let Packet { psn, body, .. } = packet;
        let covered = if matches!(body, Body::Ack) { psn + 1 } else { *psn };
        if !self.acknowledge(covered, terms, host) || self.acknowledged != *psn {
            return;
        }
        let Some(Flight { request, psn: first, .. }) = self.flights.front().copied() else { return };
        let answer = match body {
            Body::ReadResponse { data, .. } => &data[..],
            Body::AtomicAck(old) => &old[..],
            Body::Nak(nak) => return self.hear_nak(nak, &request, now, terms, host),
            Body::Ack | Body::Request { .. } => return,
        };
        match host.scatter(&request, (psn - first) * terms.mtu, answer) {
            Ok(()) => self.advance(packet.end(), host),
            Err(trouble) => {
                self.go_back();
                self.meet(trouble, now, host);
            }
        }
    }

    fn hear_nak(&mut self, nak: &Nak, request: &Request, now: Instant, terms: &Terms, host: &mut impl Host) {
        match nak {
            Nak::Sequence => {
                host.note(Incident::SequenceNak);
                if self.next != self.acknowledged {
                    self.retry(terms, host);
                }
            }
            Nak::Refused(failure) => self.fail(failure.clone(), host),
            Nak::NotReady { .. } if self.waits_until.is_some() => {}
            Nak::NotReady { cause, .. } if self.rnr_retries == terms.rnr_retry && terms.rnr_retry != ENDLESS => {
                let cause = format!("{cause}, and rnr_retry is {}", terms.rnr_retry);
                self.fail(Failure::of_requester(WcStatus::RnrRetryExceeded, cause), host);
            }
            Nak::NotReady { timer, cause } => {
                let age = host.wait(request, &Trouble::NoReceive { timer: *timer, cause: cause.clone() });
                let least = if terms.rnr_retry == ENDLESS { (age / 4).min(SLOWEST_RNR) } else { Duration::ZERO };
                self.waits_until = Some(now + rnr_delay(*timer).max(least));
                self.rnr_retries = self.rnr_retries.saturating_add(1);
                // The responder is there, so earlier silences are forgiven.
                self.retries = 0;
                self.go_back();
            }
        }
    }

    /// Nothing is on its way in either direction, so only the timer can help. Gives when to ask again.
    pub fn await_timeout(&mut self, now: Instant, terms: &Terms, host: &mut impl Host) -> Option<Instant> {
        host.wait(&self.flights.front()?.request, &Trouble::Silent(self.loss.clone()));
        let deadline = *self.ack_deadline.get_or_insert(now + terms.ack_timeout()?);
        if deadline <= now {
            host.note(Incident::AckTimeout);
            self.retry(terms, host);
        }
        Some(deadline)
    }
}
