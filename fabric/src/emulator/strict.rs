//! `--strict`: misuse that hardware lets pass by luck.

use std::collections::BTreeMap;
use std::hash::Hasher;

use super::{Emulator, RecordKind};
use crate::address::Key;
use crate::control::Handle;
use crate::engine::Sender;
use crate::shm::{ContextId, Posted, ReceiveQueue, Span};
use crate::verbs::{Access, Opcode, PathId, QpState, SendFlags, Sge, Transport};

/// The lines of each kind that a report keeps.
const MOST_LINES: usize = 100;

/// A request that the device still owns, as far as the program knows.
pub struct Unpolled {
    position: u32,
    wr_id: u64,
    opcode: Opcode,
    list: Vec<Sge>,
    path: PathId,
    /// Of the bytes to send, when it was posted.
    digest: Option<u64>,
    signalled: bool,
    /// The packets that its node had received by then.
    heard: u64,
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

impl Emulator {
    fn misuse(&mut self, object: Handle, what: &str) {
        let record = self.on_object(RecordKind::Misuse, object, what);
        let subject = format!("{} of process {}", record.subject(), record.pid.unwrap_or_default());
        add_line(&mut self.report.misuse, &subject, what);
        self.record_misuse(object, what);
    }

    fn packets_heard(&self, key: Handle) -> u64 {
        let ports = self.topology().ports_of(self.qps[&key].device.node);
        ports.map(|(port, _)| self.board.traffic(self.network.port_index(port)).rx_packets).sum()
    }

    /// Reports a request whose bytes now have another digest.
    fn audit_buffer(&mut self, key: Handle, request: &Unpolled, now: Option<u64>) {
        let changed = request.digest.zip(now).is_some_and(|(then, now)| then != now);
        if !changed || self.qps[&key].state == QpState::Error {
            return;
        }
        let buffer = format!("the buffer of {} wr_id {:#x}", request.opcode, request.wr_id);
        if request.signalled {
            self.misuse(key, &format!("{buffer} changed before its completion was polled"));
        } else if request.heard == self.packets_heard(key) {
            // Any packet since might have been the peer's answer, which proves that the request has ended.
            self.misuse(key, &format!("{buffer}, which is unsignalled, changed before a later completion was polled"));
        }
    }

    pub(super) fn audit_post(&mut self, key: Handle, sender: &Sender, request: &Posted<'_>) {
        let work = &request.work;
        if self.settings.strict {
            let list: Vec<Sge> = request.list().filter(|sge| sge.length != 0).collect();
            let digest = if work.opcode.fetches() { None } else { digest(sender, &list) };
            let unpolled = Unpolled {
                position: request.position,
                wr_id: work.wr_id,
                opcode: work.opcode,
                list,
                path: work.destination.path,
                digest,
                signalled: work.flags.contains(SendFlags::SIGNALED),
                heard: self.packets_heard(key),
            };
            self.qp_mut(key).progress.unpolled.push_back(unpolled);
        }
    }

    /// The program has polled each QP's requests before the position.
    pub(super) fn audit_polled(&mut self, id: ContextId, queues: &[(Handle, u32)]) {
        for &(key, end) in queues.iter().filter(|(key, _)| self.objects.owner(*key) == Some(id)).collect::<Vec<_>>() {
            let Some(sender) = self.qps.get(&key).and_then(|qp| Some(qp.queues.as_ref()?.sender.clone())) else {
                continue;
            };
            let is_polled = |first: &Unpolled| (first.position.wrapping_sub(end) as i32) < 0;
            while self.qps[&key].progress.unpolled.front().is_some_and(is_polled) {
                let Some(request) = self.qp_mut(key).progress.unpolled.pop_front() else { break };
                let now = request.digest.and_then(|_| digest(&sender, &request.list));
                self.audit_buffer(key, &request, now);
            }
        }
    }

    /// The program is destroying a region or an address handle.
    pub(super) fn audit_release(&mut self, id: ContextId, handle: Handle) {
        if !self.settings.strict {
            return;
        }
        let context = &self.contexts[&id];
        let (key, path) = (self.regions.get(&handle).map(|region| region.key), context.paths.only_through(handle));
        let names_key = |sge: Sge| Some(Key(sge.lkey)) == key;
        let live = context
            .objects
            .iter()
            .filter_map(|object| self.qps.get(object))
            .filter(|qp| !matches!(qp.state, QpState::Reset | QpState::Error));
        let user = live.into_iter().find_map(|qp| {
            let queues = qp.queues.as_ref()?;
            let uses_path = |used: PathId| qp.transport == Transport::Ud && Some(used) == path;
            let signalled = qp
                .progress
                .unpolled
                .iter()
                .filter(|request| request.signalled)
                .find(|request| request.list.iter().copied().any(names_key) || uses_path(request.path));
            let (first, end) = queues.sender.queue.pending();
            let mut pending =
                (0..end.wrapping_sub(first)).map(|step| queues.sender.queue.read(first.wrapping_add(step)));
            let pending =
                pending.find(|request| request.list().any(names_key) || uses_path(request.work.destination.path));
            let send = signalled
                .map(|request| (request.opcode.name(), request.wr_id))
                .or(pending.map(|request| (request.work.opcode.name(), request.work.wr_id)));
            let receives = queues.receive.as_ref().or_else(|| Some(&self.srqs.get(&queues.srq?)?.queue));
            let (what, wr_id) = send.or_else(|| Some(("RECV", receive_with(receives?, key?)?)))?;
            Some(format!("{what} wr_id {wr_id:#x} on qp {}", qp.qpn))
        });
        if let Some(user) = user {
            let done = if key.is_some() { "deregistered" } else { "destroyed" };
            self.misuse(handle, &format!("{done} while {user} still uses it"));
        }
    }

    /// A context is ending with objects in it.
    pub(super) fn note_leaks(&mut self, id: ContextId) {
        let context = &self.contexts[&id];
        if !self.settings.strict || context.objects.is_empty() {
            return;
        }
        let mut counts = BTreeMap::<_, usize>::new();
        for object in context.objects.iter().filter_map(|handle| self.objects.get(*handle)) {
            *counts.entry(object.kind).or_default() += 1;
        }
        let leaks: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {}", kind.name())).collect();
        let subject =
            format!("{} context {} of process {}", self.topology().device_name(context.device), id.0, context.pid);
        add_line(&mut self.report.warnings, &subject, &format!("leaked {}", leaks.join(", ")));
    }
}
