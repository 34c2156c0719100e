//! `--strict`: misuse that hardware lets pass by luck.

use std::collections::BTreeMap;
use std::hash::Hasher;

use super::{Kernel, RecordKind};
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

fn add_line(lines: &mut Vec<String>, line: String) {
    if lines.len() < MOST_LINES && !lines.contains(&line) {
        lines.push(line);
    }
}

/// The first posted receive that names a key.
fn receive_with(queue: &ReceiveQueue, key: Key) -> Option<u64> {
    queue
        .waiting()
        .find(|claim| queue.list(*claim).any(|sge| sge.length != 0 && sge.lkey == key.0))
        .map(|claim| queue.wr_id(claim))
}

impl Kernel {
    fn misuse(&mut self, object: Handle, what: &str) {
        let line = format!("{}: {what}", self.on_object(RecordKind::Verb, object, "").subject());
        add_line(&mut self.report.misuse, line);
    }

    /// An unsignalled request is left out: a program may know from the peer's answer that it has ended.
    pub(super) fn audit_post(&mut self, key: Handle, sender: &Sender, request: &Posted<'_>) {
        let work = &request.work;
        if self.settings.strict && work.flags.contains(SendFlags::SIGNALED) {
            let list: Vec<Sge> = request.list().filter(|sge| sge.length != 0).collect();
            let digest = if work.opcode.fetches() { None } else { digest(sender, &list) };
            let unpolled = Unpolled {
                position: request.position,
                wr_id: work.wr_id,
                opcode: work.opcode,
                list,
                path: work.destination.path,
                digest,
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
                let changed = request.digest.zip(digest(&sender, &request.list)).is_some_and(|(then, now)| then != now);
                if changed && self.qps[&key].state != QpState::Error {
                    let Unpolled { opcode, wr_id, .. } = request;
                    self.misuse(
                        key,
                        &format!("the buffer of {opcode} wr_id {wr_id:#x} changed before its completion was polled"),
                    );
                }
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
        let line = format!(
            "{}: process {} leaked {}",
            self.topology().device_name(context.device),
            context.pid,
            leaks.join(", ")
        );
        add_line(&mut self.report.warnings, line);
    }
}
