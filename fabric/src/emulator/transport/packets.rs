//! Runs a connected QP's requests as packets: the queues, keys and network that a session sees.

use std::sync::Arc;
use std::time::Duration;

use super::execute::{Awaited, LONG_WAIT, Step};
use super::verdict::{Contact, own_trouble};
use super::{Progress, Turn};
use crate::engine::{Engine, Inbox, InboxSpec, Piece, Route, Sender, Side, Stall};
use crate::fault::Mishap;
use crate::ids::{QpId, QueueId};
use crate::packets::{Blame, End, Failure, Fate, Host, Incident, Packet, Request, Session, Standing, Terms, Trouble};
use crate::shm::{Claim, Posted};
use crate::tap::{Content, Frame};
use crate::topology::PortId;
use crate::verbs::{Access, Opcode, QpState, SendFlags, Verb, Work};

/// A longer message would hold up the supervisor's other work, so it goes in pieces.
pub const LONGEST_WHOLE: u64 = 4 << 20;

/// A session, and what it keeps between turns.
pub struct Connection {
    pub session: Session,
    kept: Kept,
}

#[derive(Default)]
struct Kept {
    /// The QP that last took a packet, and its port.
    responder: Option<(QpId, PortId)>,
    /// The receive of an SRQ that holds the first part of a message.
    taken: Option<(Claim, InboxSpec, Arc<Side>)>,
}

struct Ends<'a, 'b> {
    turn: &'a mut Turn<'b>,
    qp_id: QpId,
    sender: &'a Sender,
    terms: Terms,
    kept: &'a mut Kept,
    /// What [`Host::reach`] last found.
    contact: Option<Contact>,
}

fn request_of(posted: &Posted<'_>, length: u64) -> Request {
    Request { position: posted.position, work: posted.work, length, sink: posted.list().next().unwrap_or_default() }
}

impl Turn<'_> {
    /// Whether a connected QP's request goes as packets.
    pub(super) fn needs_packets(&self, qp_id: QpId, length: u64) -> bool {
        self.queues.chaos.is_some() || self.queues.tap.is_on() || length > LONGEST_WHOLE || self.has_mishaps(qp_id)
    }

    /// TCP would hide them from iWARP.
    fn has_mishaps(&self, qp_id: QpId) -> bool {
        let qp = self.objects.qp(qp_id);
        self.rules.strikes_packets() && qp.transport.is_reliable() && qp.iwarp_peer.is_none()
    }

    pub(super) fn terms(&self, qp_id: QpId) -> Terms {
        let qp = self.objects.qp(qp_id);
        Terms::new(&qp.attrs, qp.transport.is_reliable(), qp.path_mtu().bytes(), self.has_mishaps(qp_id))
    }

    pub(super) fn start_session(&mut self, qp_id: QpId, sender: &Sender, posted: &Posted<'_>, length: u64) -> Step {
        let (terms, now, psn) = (self.terms(qp_id), self.now, sender.queue.psn());
        self.queues.engine.opener.misuse.clear();
        let session = self.choose(|scheduler| Session::new(request_of(posted, length), psn, now, &terms, scheduler));
        self.progress(qp_id).connection = Some(Box::new(Connection { session, kept: Kept::default() }));
        self.run_session(qp_id, sender)
    }

    pub(super) fn run_session(&mut self, qp_id: QpId, sender: &Sender) -> Step {
        let Some(mut connection) = self.progress(qp_id).connection.take() else { return Step::Finished };
        // The session's own choices must not depend on how many completions are delayed meanwhile.
        let mut scheduler = if self.queues.is_hurried { None } else { self.progress(qp_id).scheduler.take() };
        let (terms, now, Connection { session, kept }) = (self.terms(qp_id), self.now, &mut *connection);
        let mut ends = Ends { turn: self, qp_id, sender, terms, kept, contact: None };
        let (standing, cost) =
            session.run(now, &terms, &mut ends, scheduler.as_mut().unwrap_or(&mut Default::default()));
        self.queues.spent += cost;
        let progress = self.progress(qp_id);
        progress.scheduler = progress.scheduler.take().or(scheduler);
        progress.connection = Some(connection);
        match standing {
            Standing::Until(due) => Step::Retry(due.min(now + LONG_WAIT)),
            Standing::Stuck => Step::Retry(now + LONG_WAIT),
            Standing::Over => {
                self.end_session(qp_id);
                Step::Finished
            }
        }
    }

    /// Drops a QP's session, finished or not.
    pub(super) fn end_session(&mut self, qp_id: QpId) {
        let connection = self.queues.progress.get_mut(&qp_id).and_then(|Progress { connection, .. }| connection.take());
        connection.and_then(|mut connection| self.return_taken(&mut connection.kept));
    }

    /// Gives an SRQ the receive of a message that will never end, if the SRQ and the CQ are still there.
    fn return_taken(&mut self, kept: &mut Kept) -> Option<()> {
        let (claim, spec, side) = kept.taken.take()?;
        self.objects.owner(spec.owner)?;
        let inbox =
            Inbox::open(&side.arena, InboxSpec { cq: self.objects.working_ring(spec.cq.handle)?.spec, ..spec })?;
        self.queues.engine.return_receive(&inbox, claim);
        self.hear_engine();
        Some(())
    }

    /// A responder has failed or is going. What its requesters had begun in its SRQ goes back there.
    pub(super) fn leave_responder(&mut self, responder: QpId) {
        let has_begun = |connection: &Connection| {
            connection.kept.taken.is_some() && connection.kept.responder.is_some_and(|(id, _)| id == responder)
        };
        for qp_id in self.queues.midway.clone() {
            let Some(mut connection) = self.progress(qp_id).connection.take_if(|it| has_begun(it)) else { continue };
            self.return_taken(&mut connection.kept);
            self.progress(qp_id).connection = Some(connection);
        }
    }
}

impl Ends<'_, '_> {
    fn at_requester(&mut self, work: &Work, result: Result<(), Stall>) -> Result<(), Trouble> {
        self.turn.report_misuse(self.qp_id, work);
        result.map_err(own_trouble)
    }

    fn at_responder<T>(
        &mut self,
        request: &Request,
        step: impl FnOnce(&mut Engine, &Route) -> Result<T, Stall>,
    ) -> Result<T, Trouble> {
        let _call = self.turn.during_request(self.qp_id, request.position);
        let contact = self.contact.as_ref().ok_or(Trouble::Busy)?;
        self.turn.at_responder(contact, &request.work, |engine| step(engine, &contact.route))
    }

    fn capture(&self, from: End, packet: &Packet, is_corrupt: bool) {
        let (network, qp) = (self.turn.network, self.turn.objects.qp(self.qp_id));
        self.turn.queues.tap.record(|| {
            let outward = qp.envelope(network, &qp.attrs.av, qp.attrs.dest_qpn);
            let content =
                Content::Connected { transport: qp.transport, mtu: self.terms.mtu, packet: packet.clone(), is_corrupt };
            Frame { envelope: if from == End::Requester { outward } else { outward.reversed() }, content }
        });
    }
}

impl Host for Ends<'_, '_> {
    fn posted(&mut self, position: u32) -> Option<Request> {
        let (turn, (first, end)) = (&mut *self.turn, self.sender.queue.pending());
        let qp = turn.objects.qp(self.qp_id);
        let is_noted = !turn.queues.board.watches(Verb::PostSend) || turn.queues.progress[&self.qp_id].seen != position;
        let may_overlap = turn.queues.chaos.is_some() && qp.state == QpState::Rts && !turn.rules.strikes_requests();
        if !may_overlap || !is_noted || position.wrapping_sub(first) >= end.wrapping_sub(first) {
            return None;
        }
        let posted = self.sender.queue.read(position);
        if posted.work.opcode.is_local() || posted.work.flags.contains(SendFlags::UNFIT) {
            return None;
        }
        let length = turn.queues.engine.measure(self.sender, &posted);
        turn.queues.engine.opener.misuse.clear();
        Some(request_of(&posted, length.ok().filter(|length| *length <= qp.max_message(turn.network).into())?))
    }

    fn gather(&mut self, request: &Request, offset: u64, data: &mut [u8]) -> Result<(), Trouble> {
        let _call = self.turn.during_request(self.qp_id, request.position);
        let read =
            self.turn.queues.engine.read_own(self.sender, &self.sender.queue.read(request.position), offset, data);
        self.at_requester(&request.work, read)
    }

    fn scatter(&mut self, request: &Request, offset: u64, data: &[u8]) -> Result<(), Trouble> {
        let _call = self.turn.during_request(self.qp_id, request.position);
        let posted = self.sender.queue.read(request.position);
        let written = self.turn.queues.engine.write_own(self.sender, &posted, offset, data);
        self.at_requester(&request.work, written)
    }

    fn complete(&mut self, request: &Request, result: Result<u32, Failure>) {
        let _call = self.turn.during_request(self.qp_id, request.position);
        let (qp_id, posted) = (self.qp_id, self.sender.queue.read(request.position));
        self.turn.progress(qp_id).stalled = None;
        match result {
            Ok(packets) => self.turn.complete(qp_id, self.sender, &posted, Ok((request.length, packets))),
            Err(failure) => self.turn.fail_request(qp_id, self.sender, &posted, failure.status, &failure.cause),
        };
    }

    fn wait(&mut self, request: &Request, trouble: &Trouble) -> Duration {
        let _call = self.turn.during_request(self.qp_id, request.position);
        let posted = self.sender.queue.read(request.position);
        match trouble {
            Trouble::Silent(cause) => self.turn.note_wait(self.qp_id, &posted, Awaited::Answer, cause),
            Trouble::NoReceive { cause, .. } => self.turn.note_wait(self.qp_id, &posted, Awaited::Receive, cause),
            _ => self.turn.clear_the_way(self.qp_id, &posted, self.contact.as_ref().map(|contact| &contact.route)),
        }
    }

    fn carry(&mut self, from: End, packet: &Packet) -> Fate {
        let (network, qp) = (self.turn.network, self.turn.objects.qp(self.qp_id));
        let (port, way) = match self.kept.responder.filter(|_| from == End::Responder) {
            Some((_, far)) => (far, network.reachable(far, qp.port())),
            // The responder's checks find any other obstacle, and an unreliable message must be accounted for there.
            None => (qp.port(), Ok(())),
        };
        let mishap = self.turn.has_mishaps(self.qp_id).then(|| self.turn.rules.mishap(port.device)).flatten();
        let copies = match mishap {
            _ if network.check_up(port).is_err() => 0,
            Some(Mishap::Loss) => 0,
            Some(Mishap::Duplication) => 2,
            _ => 1,
        };
        (0..copies).for_each(|_| self.capture(from, packet, mishap == Some(Mishap::Corruption)));
        match (way, mishap) {
            (Err(cause), _) => Fate::Lost(cause),
            (_, None) => Fate::Arrives,
            (_, Some(Mishap::Duplication)) => Fate::ArrivesTwice,
            (_, Some(mishap)) => Fate::Lost(format!("the fault {mishap} was injected")),
        }
    }

    fn note(&mut self, incident: Incident) {
        self.turn.tally_incident(self.qp_id, self.kept.responder.map(|(responder, _)| responder), incident);
    }

    fn reach(&mut self, request: &Request) -> Result<u8, Trouble> {
        self.contact = None;
        let (contact, blamed) = match self.turn.contact(self.qp_id, request.work.destination) {
            Ok(contact) => (Ok(contact), None),
            Err((trouble, blamed)) => (Err(trouble), blamed),
        };
        if let Some(responder) = contact.as_ref().ok().map(|contact| contact.responder).or(blamed) {
            self.kept.responder = Some((responder, self.turn.objects.qp(responder).port()));
        }
        let room = self.turn.objects.qp(self.contact.insert(contact?).responder).attrs.max_dest_rd_atomic;
        self.at_responder(request, |_, route| match route.spec.max_length {
            limit if request.length > limit.into() => Err(Stall::TooLong { length: request.length, limit }),
            _ => Ok(room),
        })
    }

    fn land(&mut self, request: &Request, offset: u64, data: &[u8]) -> Result<(), Trouble> {
        let (work, piece) = (&request.work, Piece { offset, total: request.length });
        self.turn.queues.engine.garbage = self.turn.choose(|scheduler| scheduler.garbage());
        if !work.opcode.remote_access().is_empty() {
            return self.at_responder(request, |engine, route| engine.write_remote(route, work, piece, data));
        }
        let _call = self.turn.during_request(self.qp_id, request.position);
        let contact = self.contact.as_ref().ok_or(Trouble::Busy)?;
        let (route, spec) = (&contact.route, contact.route.inbox.spec);
        if offset == 0 {
            self.turn.return_taken(self.kept);
        }
        let mut taken = self.kept.taken.take().map(|(claim, ..)| claim);
        if offset != 0 && taken.is_none() && matches!(spec.owner, QueueId::Srq(_)) {
            return Err(Trouble::Silent("the peer has lost the start of the message".into()));
        }
        let has_receive = taken.is_some();
        let fill = |engine: &mut Engine| engine.fill_receive(route, work, piece, data, &mut taken);
        let result = match offset + data.len() as u64 == request.length {
            true => self.turn.conclude(contact, work, has_receive, fill),
            false => self.turn.at_responder(contact, work, fill),
        };
        self.kept.taken = taken.map(|claim| (claim, spec, route.peer.clone()));
        result
    }

    fn is_relaxed(&mut self, request: &Request) -> bool {
        let Some(Contact { route, .. }) = self.contact.as_ref().filter(|_| request.work.opcode == Opcode::Write) else {
            return false;
        };
        let (key, engine) = (route.peer.keys().find(request.work.rkey), &mut self.turn.queues.engine);
        key.is_ok_and(|key| key.access.contains(Access::RELAXED_ORDERING))
            && engine.permit(route, &request.work, request.length).is_ok()
    }

    fn permit(&mut self, request: &Request) -> Result<(), Trouble> {
        self.at_responder(request, |engine, route| engine.permit(route, &request.work, request.length))
    }

    fn read(&mut self, request: &Request, offset: u64, data: &mut [u8]) -> Result<(), Trouble> {
        let piece = Piece { offset, total: request.length };
        self.at_responder(request, |engine, route| engine.read_remote(route, &request.work, piece, data))
    }

    fn modify(&mut self, request: &Request) -> Result<[u8; 8], Trouble> {
        self.at_responder(request, |engine, route| engine.modify_remote(route, &request.work))
    }

    fn account(&mut self, request: &Request, dropped: Option<&str>) {
        match (dropped, &self.contact) {
            (Some(cause), _) => self.turn.drop_message(self.qp_id, &request.work, request.length, cause),
            (None, Some(contact)) => self.turn.queues.engine.count(&contact.route, &request.work, request.length),
            (None, None) => {}
        }
    }

    fn refuse(&mut self, failure: &Failure) {
        self.turn.return_taken(self.kept);
        if let (Blame::Responder(event), Some((responder, _))) = (failure.blame, self.kept.responder) {
            self.turn.fail_responder(responder, self.qp_id, event, &failure.cause);
        }
    }
}
