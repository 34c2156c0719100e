//! Small writes that wait one behind the other share a system call.

use super::{Engine, Route, Sender};
use crate::shm::{ShareId, Span};
use crate::verbs::{Access, MAX_SGE, Opcode, SendFlags, WcStatus};

/// Beyond this, copying a payload twice costs more than its share of the call saves.
const LONGEST: u64 = 1024;

/// The writes that are checked and not made yet.
#[derive(Default)]
pub(super) struct Staged {
    bytes: Vec<u8>,
    there: Vec<Span>,
}

impl Engine {
    /// Executes and completes two or more small writes from `first` on, and gives their count. `None` leaves them to
    /// [`Self::deliver`]. Only x86 keeps the order of the stores within one system call.
    #[inline]
    pub fn write_list(&mut self, sender: &Sender, route: &Route, first: u32, end: u32) -> Option<u32> {
        if !cfg!(target_arch = "x86_64") || end.wrapping_sub(first) < 2 || route.spec.transport.is_datagram() {
            return None;
        }
        self.staged.bytes.clear();
        self.staged.there.clear();
        let positions = (0..end.wrapping_sub(first)).map(|step| first.wrapping_add(step));
        let count = positions.clone().take_while(|position| self.stage(sender, route, *position).is_some()).count();
        if count < 2 {
            return None;
        }
        route.memory(false).write(&[Span::of(&self.staged.bytes)], &self.staged.there).ok()?;
        for request in positions.take(count).map(|position| sender.queue.read(position)) {
            let length = request.length();
            self.count(route, &request.work, length);
            self.complete(sender, &route.send_cq, &request, WcStatus::Success, (length, route.spec.packets(length)));
        }
        Some(count as u32)
    }

    fn stage(&mut self, sender: &Sender, route: &Route, position: u32) -> Option<()> {
        let request = sender.queue.read(position);
        let (work, length) = (&request.work, request.length());
        let is_plain = work.opcode == Opcode::Write && !work.flags.contains(SendFlags::UNFIT);
        let fits = (1..=LONGEST.min(route.spec.max_rdma.into())).contains(&length) && self.staged.there.len() < MAX_SGE;
        if !is_plain || !fits || work.destination != Default::default() || crate::shm::has_guarded_memory() {
            return None;
        }
        self.gather(sender, &request).ok()?;
        self.open_remote(route, work, Access::REMOTE_WRITE, None).ok()?;
        if self.remote_paged || self.remote_share != ShareId::NONE && self.views.find(self.remote_share).is_some() {
            return None;
        }
        let Staged { bytes, there } = &mut self.staged;
        let start = bytes.len();
        bytes.resize(start + length as usize, 0);
        if !self.payload.copy_small(sender, &mut bytes[start..]) {
            bytes.truncate(start);
            return None;
        }
        let body = length.saturating_sub(super::payload::TAIL);
        there.extend(Span::window(&self.remote, 0, body).chain(Span::window(&self.remote, body, length)));
        Some(())
    }
}
