//! `--strict`: misuse that hardware lets pass by luck.

mod fence;
mod memory;

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hasher;

use rustc_hash::FxHashMap;

use super::environment::Report;
use super::journal::{Journal, RecordKind, Subject};
use super::objects::Objects;
use crate::address::Key;
use crate::engine::Sender;
use crate::ids::{AhId, Handle, Id, MrId, QpId};
use crate::network::Network;
use crate::shm::{ContextId, Posted, ReceiveQueue, Span};
use crate::verbs::{Access, PathId, QpState, SendFlags, Sge, Work};

/// The lines of each kind that a report keeps.
const MOST_LINES: usize = 100;

/// A request that the device still owns, as far as the program knows.
struct Unpolled {
    position: u32,
    work: Work,
    length: u64,
    list: Vec<Sge>,
    /// Of the bytes to send, when it was posted.
    digest: Option<u64>,
    /// The packets that its node had received by then.
    heard: u64,
}

impl Unpolled {
    fn is_signalled(&self) -> bool {
        self.work.flags.contains(SendFlags::SIGNALED)
    }

    fn shares_buffer(&self, list: &[Sge]) -> bool {
        self.list.iter().any(|own| list.iter().any(|other| own.span().overlap(other.span()).is_some()))
    }
}

/// A hash of a gather list's bytes, unless they can't be read.
fn digest(sender: &Sender, list: &[Sge]) -> Option<u64> {
    let (mut hasher, mut buffer) = (rustc_hash::FxHasher::default(), Vec::new());
    for sge in list {
        let range = Span { address: sge.address, length: sge.length.into() };
        let span = sender.side.keys().find(Key(sge.lkey)).ok()?.open(range, Access::empty(), sender.pd, None).ok()?;
        for start in (0..span.length).step_by(1 << 18) {
            let piece = Span::window(&[span], start, 1 << 18).next()?;
            buffer.resize(piece.length as usize, 0);
            sender.side.memory.as_ref()?.read_into(&mut buffer, &[piece]).ok()?;
            hasher.write(&buffer);
        }
    }
    Some(hasher.finish())
}

/// Adds a line about a subject that has none yet, since a loop repeats its mistake.
fn add_line(lines: &mut Vec<String>, subject: &str, what: &str) {
    let start = format!("{subject}: ");
    if lines.len() < MOST_LINES && !lines.iter().any(|line| line.starts_with(&start)) {
        lines.push(start + what);
    } else if lines.len() == MOST_LINES {
        lines.push("the report is cut short here".into());
    }
}

/// The first posted receive that names a key.
fn receive_with(queue: &ReceiveQueue, key: Key) -> Option<u64> {
    queue
        .waiting()
        .find(|claim| queue.list(*claim).any(|sge| sge.length != 0 && sge.lkey == key.0))
        .map(|claim| queue.wr_id(claim))
}

/// The checks, and what they have found.
pub struct Strict {
    enabled: bool,
    journal: Journal,
    unpolled: FxHashMap<QpId, VecDeque<Unpolled>>,
    misuse: Vec<String>,
    leaks: Vec<String>,
}

impl Strict {
    pub fn new(enabled: bool, journal: Journal) -> Self {
        Self { enabled, journal, unpolled: FxHashMap::default(), misuse: Vec::new(), leaks: Vec::new() }
    }

    pub fn add_to(self, report: &mut Report) {
        report.misuse.extend(self.misuse);
        report.warnings.extend(self.leaks);
    }

    /// Reports misuse, which makes the run fail. The line ends with the current call's site.
    pub fn accuse(&mut self, subject: Subject, what: &str) {
        let record = self.journal.on(RecordKind::Misuse, subject, what);
        add_line(
            &mut self.misuse,
            &format!("{} of process {}", record.subject(), record.pid.unwrap_or_default()),
            &format!("{what}{}", self.journal.sites().current_in_words()),
        );
        self.journal.misuse(subject, what);
    }

    /// The QP was reset or destroyed.
    pub fn forget(&mut self, qp_id: QpId) {
        self.unpolled.remove(&qp_id);
    }

    fn packets_heard(objects: &Objects, network: &Network, qp_id: QpId) -> u64 {
        let ports = network.topology().ports_of(objects.qp(qp_id).device.node);
        ports.map(|(port, _)| network.traffic(port).rx_packets).sum()
    }

    /// Reports a request whose bytes now have another digest.
    fn audit_buffer(
        &mut self,
        objects: &Objects,
        network: &Network,
        qp_id: QpId,
        request: &Unpolled,
        now: Option<u64>,
    ) {
        let changed = request.digest.zip(now).is_some_and(|(then, now)| then != now);
        if !changed || objects.qp(qp_id).state == QpState::Error {
            return;
        }
        let (qp, buffer) =
            (objects.subject(qp_id), format!("the buffer of {} wr_id {:#x}", request.work.opcode, request.work.wr_id));
        let posted = self.journal.sites().posted(qp_id, request.position).after("; posted");
        if request.is_signalled() {
            self.accuse(qp, &format!("{buffer} changed before its completion was polled{posted}"));
        } else if request.heard == Self::packets_heard(objects, network, qp_id) {
            // Any packet since might have been the peer's answer, which proves that the request has ended.
            self.accuse(
                qp,
                &format!("{buffer}, which is unsignalled, changed before a later completion was polled{posted}"),
            );
        }
    }

    pub fn audit_post(
        &mut self,
        objects: &Objects,
        network: &Network,
        qp_id: QpId,
        sender: &Sender,
        request: &Posted<'_>,
    ) {
        if !self.enabled {
            return;
        }
        let work = &request.work;
        let list: Vec<Sge> = request.list().filter(|sge| sge.length != 0).collect();
        // The device itself changes a buffer that an earlier read or atomic fills.
        let fills = |earlier: &Unpolled| earlier.work.opcode.fetches() && earlier.shares_buffer(&list);
        let awaits_answer = self.unpolled.get(&qp_id).is_some_and(|earlier| earlier.iter().any(fills));
        let unpolled = Unpolled {
            position: request.position,
            work: *work,
            length: request.length(),
            digest: if work.opcode.fetches() || awaits_answer { None } else { digest(sender, &list) },
            list,
            heard: Self::packets_heard(objects, network, qp_id),
        };
        let earlier = self.unpolled.entry(qp_id).or_default();
        let overtaken = fence::find(&unpolled, earlier).map(|(earlier, how)| (earlier.work, earlier.position, how));
        earlier.push_back(unpolled);
        if let Some((Work { opcode, wr_id, .. }, position, how)) = overtaken {
            let posted = self.journal.sites().posted(qp_id, position).after("; that was posted");
            let what = format!(
                "{} wr_id {:#x} {how} {opcode} wr_id {wr_id:#x}, whose completion is not polled, and has no fence \
                 (IBV_SEND_FENCE){posted}",
                work.opcode, work.wr_id
            );
            self.accuse(objects.subject(qp_id), &what);
        }
    }

    /// The program has polled a QP's requests before the position `end`.
    pub fn audit_polled(&mut self, objects: &Objects, network: &Network, qp_id: QpId, end: u32) {
        let Some(sender) = objects.find_qp(qp_id).and_then(|qp| qp.sender()) else { return };
        let Some(unpolled) = self.unpolled.get_mut(&qp_id) else { return };
        let polled = unpolled.iter().take_while(|request| (request.position.wrapping_sub(end) as i32) < 0).count();
        for request in unpolled.drain(..polled).collect::<Vec<_>>() {
            let now = request.digest.and_then(|_| digest(sender, &request.list));
            self.audit_buffer(objects, network, qp_id, &request, now);
        }
    }

    /// The program is destroying an object, which matters if it is a region or an address handle.
    pub fn audit_release(&mut self, objects: &Objects, id: ContextId, handle: Handle) {
        if !self.enabled {
            return;
        }
        let key = objects.region(MrId::of(handle)).map(|region| region.key);
        let path = objects.path_only_through(id, AhId::of(handle));
        if key.is_none() && path.is_none() {
            return;
        }
        let names_key = |sge: Sge| Some(Key(sge.lkey)) == key;
        let qps =
            objects.context(id).objects().map(QpId::of).filter_map(|qp_id| Some((qp_id, objects.find_qp(qp_id)?)));
        let user =
            qps.filter(|(_, qp)| !matches!(qp.state, QpState::Reset | QpState::Error)).find_map(|(qp_id, qp)| {
                let uses_path = |used: PathId| qp.transport.is_datagram() && Some(used) == path;
                let mut signalled =
                    self.unpolled.get(&qp_id).into_iter().flatten().filter(|request| request.is_signalled());
                let signalled = signalled.find(|request| {
                    request.list.iter().copied().any(names_key) || uses_path(request.work.destination.path)
                });
                let mut pending = qp.sender()?.queue.pending_requests();
                let pending =
                    pending.find(|request| request.list().any(names_key) || uses_path(request.work.destination.path));
                let send = signalled
                    .map(|request| (request.work.opcode.name(), request.work.wr_id))
                    .or(pending.map(|request| (request.work.opcode.name(), request.work.wr_id)));
                let (what, wr_id) = send.or_else(|| Some(("RECV", receive_with(objects.receives_of(qp)?, key?)?)))?;
                Some(format!("{what} wr_id {wr_id:#x} on qp {}", qp.qpn))
            });
        if let Some(user) = user {
            let done = if key.is_some() { "deregistered" } else { "destroyed" };
            self.accuse(objects.subject(handle), &format!("{done} while {user} still uses it"));
        }
    }

    /// The program is ending a context, perhaps with objects in it.
    pub fn audit_close(&mut self, objects: &Objects, network: &Network, id: ContextId) {
        let context = objects.context(id);
        if !self.enabled || context.objects().next().is_none() {
            return;
        }
        let mut counts = BTreeMap::<_, usize>::new();
        for kind in context.objects().filter_map(|handle| objects.kind_of(handle)) {
            *counts.entry(kind).or_default() += 1;
        }
        let oldest = context
            .objects()
            .min()
            .and_then(|handle| Some((objects.name_of(handle)?, self.journal.sites().created(handle))));
        let made =
            oldest.map(|(name, site)| site.after(&format!("; the oldest, {name}, was made"))).unwrap_or_default();
        let leaks: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {}", kind.name())).collect();
        let subject =
            format!("{} context {} of process {}", network.topology().device_name(context.device), id.0, context.pid);
        add_line(&mut self.leaks, &subject, &format!("leaked {}{made}", leaks.join(", ")));
    }
}
