//! The responder: it takes packets in the order of their sequence numbers, and answers in that order.
//!
//! Sends and writes take effect as they arrive. A read or an atomic does only when its answer is made, so a later
//! request can overtake it. That is the liberty that a fence takes away.

use std::collections::VecDeque;
use std::time::Instant;

use super::session::{BUSY, Terms};
use super::{Body, Failure, Host, Incident, Nak, Packet, Request, Scheduler, Trouble};
use crate::verbs::{AsyncEvent, Opcode, WcStatus};

/// As many results as a requester can be waiting for.
const KEPT_RESULTS: usize = u8::MAX as usize;

/// An answer that has yet to go out.
enum Owed {
    Ack,
    Nak(Nak),
    /// To a read from `offset` on, or to an atomic.
    Data {
        request: Request,
        offset: u64,
        opens: bool,
        due: Instant,
    },
}

/// Part of a write to a region with relaxed ordering, which later parts and writes overtake.
struct Straggler {
    request: Request,
    offset: u64,
    data: Vec<u8>,
    due: Instant,
}

impl Straggler {
    /// Whether a write may land first. Two to the same bytes keep their order.
    fn yields_to(&self, other: &Request) -> bool {
        let (own, theirs) = (&self.request.work, &other.work);
        let is_apart = own.remote_address.saturating_add(self.request.length) <= theirs.remote_address
            || theirs.remote_address.saturating_add(other.length) <= own.remote_address;
        other.position == self.request.position || is_apart
    }
}

pub struct Responder {
    expected: u64,
    msn: u32,
    /// Each with its sequence number.
    owed: VecDeque<(u64, Owed)>,
    /// Whether it has said that `expected` is missing or must wait. Later packets are then dropped in silence.
    has_objected: bool,
    has_failed: bool,
    /// The results of its last atomics, for their duplicates.
    results: VecDeque<(u64, [u8; 8])>,
    straggler: Option<Straggler>,
}

impl Responder {
    pub fn new(psn: u64, msn: u32) -> Self {
        let (owed, results) = Default::default();
        Self { expected: psn, msn, owed, has_objected: false, has_failed: false, results, straggler: None }
    }

    /// When it next has something to do, if it has.
    pub fn resumes_at(&self, now: Instant) -> Option<Instant> {
        let answer = self.owed.front().map(|(_, owed)| if let Owed::Data { due, .. } = owed { *due } else { now });
        self.straggler.as_ref().map(|straggler| straggler.due).or(answer)
    }

    pub fn hurry(&mut self, now: Instant) {
        self.straggler.iter_mut().for_each(|straggler| straggler.due = now);
        for (_, owed) in &mut self.owed {
            if let Owed::Data { due, .. } = owed {
                *due = now;
            }
        }
    }

    /// Takes a request's packet. It fails only with [`Trouble::Busy`] and [`Trouble::Silent`], and is then unchanged.
    pub fn receive(
        &mut self,
        packet: &Packet,
        now: Instant,
        terms: &Terms,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) -> Result<(), Trouble> {
        let Body::Request { request, offset, .. } = &packet.body else { return Ok(()) };
        // An unreliable connection takes up any sequence number, and is past the rest of a message that it dropped.
        if !terms.is_reliable && *offset == 0 {
            self.expected = packet.psn;
        }
        if self.has_failed || !terms.is_reliable && packet.psn != self.expected {
            return Ok(());
        }
        match self.take(packet, now, terms, host, scheduler) {
            Err(Trouble::Silent(cause)) if !terms.is_reliable => host.account(request, Some(&cause)),
            Err(Trouble::NoReceive { timer, cause }) => {
                host.note(Incident::NoReceive);
                self.object(Nak::NotReady { timer, cause });
            }
            Err(Trouble::Fault(failure)) => self.fail(self.expected.min(packet.psn), failure, now),
            other => return other,
        }
        Ok(())
    }

    fn object(&mut self, nak: Nak) {
        self.has_objected = true;
        self.owed.push_back((self.expected, Owed::Nak(nak)));
    }

    /// The NAK goes after the answers that are owed already.
    fn fail(&mut self, psn: u64, failure: Failure, now: Instant) {
        self.has_failed = true;
        self.owed.retain(|(owed, _)| *owed < psn);
        self.owed.push_back((psn, Owed::Nak(Nak::Refused(failure))));
        self.hurry(now);
    }

    fn take(
        &mut self,
        packet: &Packet,
        now: Instant,
        terms: &Terms,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) -> Result<(), Trouble> {
        let Packet { psn, body: Body::Request { request, offset, data }, .. } = packet else { return Ok(()) };
        let room = host.reach(request)?;
        if *psn > self.expected {
            if !self.has_objected {
                host.note(Incident::OutOfSequence);
                self.object(Nak::Sequence);
            }
            return Ok(());
        }
        let is_new = packet.end() > self.expected;
        if *psn < self.expected {
            host.note(Incident::Duplicate);
        }
        if request.fetches() {
            if *psn < self.expected {
                self.do_owed_atomics(host)?;
            }
            // Asking again means that all from there on will be asked again.
            self.owed.retain(|(owed, _)| owed < psn);
            host.permit(request)?;
            if is_new && self.owed.iter().filter(|(_, owed)| matches!(owed, Owed::Data { .. })).count() >= room.into() {
                let cause =
                    format!("more reads and atomics were outstanding than the peer's max_dest_rd_atomic, {room}");
                let failure = Failure::of_responder(WcStatus::RemoteInvalidRequest, Some(AsyncEvent::QpReqErr), cause);
                return Err(Trouble::Fault(failure));
            }
            let due = now + scheduler.delay();
            self.owed.push_back((*psn, Owed::Data { request: *request, offset: *offset, opens: true, due }));
        } else {
            if is_new {
                let seen = (self.expected - psn) * terms.mtu;
                self.place(request, offset + seen, &data[seen as usize..], now, host, scheduler)?;
            }
            if terms.is_reliable {
                // One acknowledgement covers those before it.
                if self.owed.back().is_some_and(|(last, owed)| matches!(owed, Owed::Ack) && *last < packet.end()) {
                    self.owed.pop_back();
                }
                self.owed.push_back((packet.end() - 1, Owed::Ack));
            }
        }
        if is_new {
            self.expected = packet.end();
            self.has_objected = false;
            if request.fetches() || offset + data.len() as u64 == request.length {
                self.msn = request.position.wrapping_add(1);
                host.account(request, None);
            }
        }
        Ok(())
    }

    fn place(
        &mut self,
        request: &Request,
        offset: u64,
        data: &[u8],
        now: Instant,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) -> Result<(), Trouble> {
        let is_relaxed = request.work.opcode == Opcode::Write && host.is_relaxed(request);
        if self.straggler.as_ref().is_some_and(|straggler| !is_relaxed || !straggler.yields_to(request)) {
            self.land_straggler(host)?;
        }
        if !is_relaxed || offset != 0 || self.straggler.is_some() || !scheduler.coin() {
            return host.land(request, offset, data);
        }
        let (late, early) = data.split_at(if scheduler.coin() { data.len() / 2 } else { data.len() });
        host.land(request, late.len() as u64, early)?;
        self.straggler = Some(Straggler { request: *request, offset, data: late.into(), due: now + scheduler.pause() });
        Ok(())
    }

    /// Its key was good when it arrived. If that has gone since, so has the program's claim to the bytes.
    pub fn land_straggler(&mut self, host: &mut impl Host) -> Result<(), Trouble> {
        let Some(Straggler { request, offset, data, .. }) = &self.straggler else { return Ok(()) };
        if let Err(Trouble::Busy) = host.reach(request).and_then(|_| host.land(request, *offset, data)) {
            return Err(Trouble::Busy);
        }
        self.straggler = None;
        Ok(())
    }

    /// The next answer that is due.
    pub fn next_packet(
        &mut self,
        now: Instant,
        terms: &Terms,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) -> Option<Packet> {
        if self.resumes_at(now)? > now {
            return None;
        }
        if self.land_straggler(host).is_err() {
            self.straggler.iter_mut().for_each(|straggler| straggler.due = now + BUSY);
            return None;
        }
        if self.resumes_at(now)? > now {
            return None;
        }
        let (psn, owed) = self.owed.pop_front()?;
        let (count, body) = match owed {
            Owed::Ack => (1, Body::Ack),
            Owed::Nak(nak) => {
                if let Nak::Refused(failure) = &nak {
                    host.refuse(failure);
                }
                (1, Body::Nak(nak))
            }
            Owed::Data { request, offset, opens, .. } => {
                let answer = host.reach(&request).and_then(|_| match request.is_read() {
                    true => self.read(psn, (request, offset, opens), now, terms, host, scheduler),
                    false => self.modify(psn, &request, host).map(|old| (1, Body::AtomicAck(old))),
                });
                match answer {
                    Ok(answer) => answer,
                    Err(trouble) => {
                        match trouble {
                            Trouble::Busy => {
                                self.owed.push_front((psn, Owed::Data { request, offset, opens, due: now + BUSY }))
                            }
                            Trouble::Fault(failure) => self.fail(psn, failure, now),
                            _ => self.owed.clear(),
                        }
                        return None;
                    }
                }
            }
        };
        Some(Packet { psn, count, msn: self.msn, body })
    }

    fn read(
        &mut self,
        psn: u64,
        (request, offset, opens): (Request, u64, bool),
        now: Instant,
        terms: &Terms,
        host: &mut impl Host,
        scheduler: &mut Scheduler,
    ) -> Result<(u64, Body), Trouble> {
        let left = terms.packets(request.length - offset);
        let cut = if opens { scheduler.cut(left) } else { None };
        let count = cut.unwrap_or(left).min(terms.burst);
        let mut data = vec![0; (request.length - offset).min(count * terms.mtu) as usize];
        host.read(&request, offset, &mut data)?;
        if count < left {
            let (offset, due) = (offset + count * terms.mtu, if cut.is_some() { now + scheduler.pause() } else { now });
            self.owed.push_front((psn + count, Owed::Data { request, offset, opens: false, due }));
        }
        Ok((count, Body::ReadResponse { request, offset, opens, data }))
    }

    /// Atomics keep their order, although their answers may be dropped and asked for again in another.
    fn do_owed_atomics(&mut self, host: &mut impl Host) -> Result<(), Trouble> {
        for index in 0..self.owed.len() {
            if let (psn, Owed::Data { request, .. }) = self.owed[index]
                && !request.is_read()
                && let Err(Trouble::Busy) = self.modify(psn, &request, host)
            {
                return Err(Trouble::Busy);
            }
        }
        Ok(())
    }

    /// An atomic is done once, however often it is asked for.
    fn modify(&mut self, psn: u64, request: &Request, host: &mut impl Host) -> Result<[u8; 8], Trouble> {
        if let Some((_, old)) = self.results.iter().find(|(done, _)| *done == psn) {
            return Ok(*old);
        }
        let old = host.modify(request)?;
        self.results.truncate(KEPT_RESULTS);
        self.results.push_front((psn, old));
        Ok(old)
    }
}
