//! EFA's scalable reliable datagrams: each request has its own destination, and none waits for another.
//!
//! Requests behind one that must wait are delivered *ahead*, and complete in their turn. Meanwhile the supervisor keeps
//! the send queue, so that its owner does not deliver them again.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Turn;
use super::execute::{Awaited, Step};
use super::packets::LONGEST_WHOLE;
use super::verdict::status_of;
use crate::address::Qpn;
use crate::emulator::grace::backoff;
use crate::engine::{Piece, Route, Sender, Stall};
use crate::ids::QpId;
use crate::packets::{Incident, Scheduler};
use crate::shm::Posted;
use crate::topology::{Tally, efa};
use crate::verbs::{WcStatus, rnr_delay};

/// How long a peer may be silent. The card's own time is not public.
const PATIENCE: Duration = Duration::from_millis(500);
/// The code of the time between two tries to find a receive: 0.64 ms.
const RNR_TIMER: u8 = 12;
/// Posts don't ring while the supervisor has the queue, so it looks for them at least this often.
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// How far past the head it looks.
const WINDOW: u32 = 64;
const PIECE: u64 = 1 << 20;

/// How a request ended.
type Ending = Result<(u64, u32), (WcStatus, String)>;

#[derive(Default)]
pub struct Flights {
    ahead: FxHashMap<u32, Ending>,
    /// How much of the head has been moved, if it is too long for one turn.
    moved: u64,
}

impl Flights {
    pub fn is_empty(&self) -> bool {
        self.ahead.is_empty() && self.moved == 0
    }
}

enum Try {
    Ended(Ending),
    Unfinished,
    Waits(Awaited, String),
}

fn failed(status: WcStatus, cause: String) -> Try {
    Try::Ended(Err((status, cause)))
}

impl Turn<'_> {
    pub(super) fn send_srd(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>) -> Step {
        let ahead = self.progress(qp_id).flights.ahead.remove(&request.position);
        let ending = match ahead.map_or_else(|| self.try_srd(qp_id, sender, request), Try::Ended) {
            Try::Ended(ending) => ending,
            Try::Unfinished => return Step::Retry(self.now),
            Try::Waits(awaited, cause) => match self.await_srd(qp_id, request, awaited, cause) {
                Ok(due) => return Step::Retry(due),
                Err(failure) => Err(failure),
            },
        };
        self.progress(qp_id).flights.moved = 0;
        match ending {
            Ok(done) => self.complete(qp_id, sender, request, Ok(done)),
            Err((status, cause)) => self.fail_request(qp_id, sender, request, status, &cause),
        }
    }

    /// When to try the head again, or how it fails.
    fn await_srd(
        &mut self,
        qp_id: QpId,
        request: &Posted<'_>,
        awaited: Awaited,
        cause: String,
    ) -> Result<Instant, (WcStatus, String)> {
        let (age, tries) = (self.note_wait(qp_id, request, awaited, &cause), self.objects.qp(qp_id).attrs.rnr_retry);
        match awaited {
            Awaited::Receive if tries != 7 && age >= rnr_delay(RNR_TIMER) * u32::from(tries) => {
                Err((WcStatus::RnrRetryExceeded, format!("{cause}, and rnr_retry is {tries}")))
            }
            Awaited::Answer if age >= PATIENCE => {
                self.tally(qp_id, Tally::AckTimeout, 1);
                self.tally(qp_id, Tally::RetriesExceeded, 1);
                Err((WcStatus::ResponseTimeout, format!("no answer in {PATIENCE:?}: {cause}")))
            }
            _ => Ok(self.now + backoff(age, LOOK_EVERY)),
        }
    }

    /// Delivers what can be of the requests behind the head, which waits or has been put off.
    pub(super) fn overtake(&mut self, qp_id: QpId, sender: &Sender, head: u32, end: u32) {
        if self.rules.strikes_requests() || self.progress(qp_id).flights.moved != 0 {
            return;
        }
        for position in (1..end.wrapping_sub(head).min(WINDOW)).map(|step| head.wrapping_add(step)) {
            let request = sender.queue.read(position);
            let is_done = self.progress(qp_id).flights.ahead.contains_key(&position);
            if is_done || request.length() > PIECE || self.choose(Scheduler::coin) {
                continue;
            }
            let _call = self.during_request(qp_id, position);
            if let Try::Ended(ending) = self.try_srd(qp_id, sender, &request) {
                self.progress(qp_id).flights.ahead.insert(position, ending);
            }
        }
    }

    fn try_srd(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>) -> Try {
        let (work, qp) = (&request.work, self.objects.qp(qp_id));
        let most =
            if work.opcode.remote_access().is_empty() { qp.max_message(self.network) } else { efa::MAX_RDMA_SIZE };
        let length = match self.queues.engine.gather(sender, request) {
            Ok(length) if length > most.into() => {
                return failed(
                    WcStatus::LocalLength,
                    format!("{length} bytes exceed the {most} of an SRD {}", work.opcode),
                );
            }
            Ok(length) => length,
            Err(Stall::Busy) => return Try::Waits(Awaited::Sender, Stall::Busy.to_string()),
            Err(stall) => return failed(status_of(stall), stall.to_string()),
        };
        let (responder, route) = match self.srd_route(qp_id, request) {
            Ok(found) => found,
            Err(outcome) => return outcome,
        };
        self.queues.spent += length.min(PIECE);
        let result = match length > LONGEST_WHOLE {
            true => self.move_piece(qp_id, sender, request, &route, length),
            false => self.queues.engine.deliver(sender, &route, work, None).map(|()| true),
        };
        let cause = match result {
            Ok(_) => String::new(),
            Err(Stall::QpAccess(_)) => {
                format!("{} has no address handle for this port", self.objects.qp(responder).name(self.network))
            }
            Err(stall) => self.describe(stall, qp_id, responder),
        };
        match result {
            Ok(_) => self.report_misuse(qp_id, work),
            Err(_) => self.queues.engine.opener.misuse.clear(),
        }
        self.record_receive(responder, &cause);
        self.hear_engine();
        match result {
            Ok(true) => Try::Ended(Ok((length, route.spec.packets(length)))),
            Ok(false) => Try::Unfinished,
            Err(Stall::Busy) => Try::Waits(Awaited::Sender, cause),
            Err(Stall::Gone) => Try::Waits(Awaited::Answer, cause),
            Err(Stall::NoReceive) => {
                self.tally_incident(qp_id, Some(responder), Incident::NoReceive);
                Try::Waits(Awaited::Receive, cause)
            }
            Err(Stall::QpAccess(_)) => failed(WcStatus::RemoteOperation, cause),
            Err(Stall::Qkey { .. }) => failed(WcStatus::RemoteInvalidRdRequest, cause),
            Err(Stall::ReceiveKey(_) | Stall::ReceiveMemory) => failed(WcStatus::RemoteAbort, cause),
            Err(stall) => failed(status_of(stall), cause),
        }
    }

    fn srd_route(&mut self, qp_id: QpId, request: &Posted<'_>) -> Result<(QpId, Route), Try> {
        let (destination, qp, network) = (request.work.destination, self.objects.qp(qp_id), self.network);
        let av = self.objects.address_of(qp, destination).map_err(|cause| failed(WcStatus::LocalQpOperation, cause))?;
        let port = network.deliver(qp.port(), &av).map_err(|cause| Try::Waits(Awaited::Answer, cause))?;
        let responder = self.objects.responder_at(network, qp, port, Qpn(destination.number));
        self.objects.note_answer(qp_id, destination.path, true);
        let responder = responder.map_err(|cause| failed(WcStatus::RemoteInvalidRdRequest, cause))?;
        let route = self.objects.open_route(network, qp_id, responder, destination);
        Ok((responder, route.map_err(|unrouted| Try::Waits(Awaited::Answer, unrouted.into_cause()))?))
    }

    /// Moves the next part of a long read or write, and gives whether that was the last.
    fn move_piece(
        &mut self,
        qp_id: QpId,
        sender: &Sender,
        request: &Posted<'_>,
        route: &Route,
        total: u64,
    ) -> Result<bool, Stall> {
        let (offset, work) = (self.progress(qp_id).flights.moved, &request.work);
        let (engine, piece) = (&mut self.queues.engine, Piece { offset, total });
        let mut data = vec![0; PIECE.min(total.saturating_sub(offset)) as usize];
        route.spec.check_qkey(work)?;
        engine.garbage = None;
        if work.opcode.fetches() {
            engine.read_remote(route, work, piece, &mut data)?;
            engine.write_own(sender, request, offset, &data)?;
        } else {
            engine.read_own(sender, request, offset, &mut data)?;
            engine.write_remote(route, work, piece, &data)?;
        }
        let is_last = offset + PIECE >= total;
        if is_last {
            engine.count(route, work, total);
        }
        self.progress(qp_id).flights.moved += PIECE;
        Ok(is_last)
    }
}
