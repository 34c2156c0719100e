//! `--strict` in the posting process: follows each request from its post until its completion is polled.

mod digest;
mod fence;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Context;
use crate::control::{self, Accusation, QpId, Reply, Request};
use crate::engine::Sender;
use crate::shm::Posted;
use crate::site::Stack;
use crate::verbs::{SendFlags, Sge, Work};

/// The receives that this process has polled. Any of them may be an answer, which proves that an earlier request has been read.
static RECEIVES: AtomicU64 = AtomicU64::new(0);

/// The program has polled a receive.
pub fn note_receive() {
    RECEIVES.fetch_add(1, Relaxed);
}

/// A request that the device still owns, as far as the program knows.
struct Unpolled {
    position: u32,
    work: Work,
    length: u64,
    list: Vec<Sge>,
    /// Of the bytes to send, when it was posted.
    digest: Option<u64>,
    /// The packets that its node had received by then, if that is wanted or costs nothing.
    heard: Option<u64>,
    /// [`RECEIVES`] by then.
    receives: u64,
    posted: Option<Arc<Stack>>,
}

impl Unpolled {
    fn shares_buffer(&self, list: &[Sge]) -> bool {
        self.list.iter().any(|own| list.iter().any(|other| own.span().overlap(other.span()).is_some()))
    }

    fn site_after(&self, words: &str) -> String {
        self.posted.as_ref().map(|stack| stack.site().after(words)).unwrap_or_default()
    }
}

/// The unpolled requests of one send queue, oldest first.
#[derive(Default)]
pub struct Audit {
    unpolled: VecDeque<Unpolled>,
    /// How many of them are reads or atomics. Without one, no request can depend on another.
    fetches: usize,
}

impl Audit {
    /// Notes a request before it is executed, and says what is wrong with it.
    pub fn post(&mut self, context: &Context, sender: &Sender, request: &Posted<'_>) -> Option<String> {
        let (work, position) = (request.work, request.position);
        let list: Vec<Sge> = request.list().filter(|sge| sge.length != 0).collect();
        // The device itself changes a buffer that an earlier read or atomic fills.
        let fills = |earlier: &Unpolled| earlier.work.opcode.fetches() && earlier.shares_buffer(&list);
        let is_steady =
            !(work.opcode.fetches() || list.is_empty() || self.fetches != 0 && self.unpolled.iter().any(fills));
        let digest = is_steady.then(|| digest::of(context, sender, &list)).flatten();
        let is_counted = !work.flags.contains(SendFlags::SIGNALED) || context.opened.node_meters.is_some();
        let heard = digest.filter(|_| is_counted).and_then(|_| context.packets_heard());
        let new = Unpolled {
            position,
            work,
            length: request.length(),
            list,
            digest,
            heard,
            receives: RECEIVES.load(Relaxed),
            posted: None,
        };
        let finding = (self.fetches != 0).then(|| fence::find(&new, &self.unpolled)).flatten().map(|(earlier, how)| {
            let (Work { opcode, wr_id, .. }, posted) = (earlier.work, earlier.site_after("; that was posted"));
            format!(
                "{} wr_id {:#x} {how} {opcode} wr_id {wr_id:#x}, whose completion is not polled, and has no fence \
                 (IBV_SEND_FENCE){posted}",
                work.opcode, work.wr_id
            )
        });
        self.fetches += usize::from(work.opcode.fetches());
        self.unpolled.push_back(new);
        finding
    }

    /// Says where the latest requests were posted.
    pub fn place(&mut self, stack: &Arc<Stack>) {
        let latest = self.unpolled.iter_mut().rev().take_while(|request| request.posted.is_none());
        latest.for_each(|request| request.posted = Some(Arc::clone(stack)));
    }

    /// Ends the requests that the program has polled by now, and names the first whose buffer it has changed.
    pub fn poll(&mut self, context: &Context, sender: &Sender) -> Option<String> {
        let (end, mut finding, mut heard) = (sender.queue.retired(), None, None);
        while self.unpolled.front().is_some_and(|request| (request.position.wrapping_sub(end) as i32) < 0) {
            let request = self.unpolled.pop_front()?;
            let Work { opcode, wr_id, flags, .. } = request.work;
            self.fetches -= usize::from(opcode.fetches());
            let mut has_heard = || request.heard != *heard.get_or_insert_with(|| context.packets_heard());
            let differs = |then| digest::of(context, sender, &request.list).is_some_and(|now| now != then);
            let (is_misuse, when) = if flags.contains(SendFlags::SIGNALED) {
                // A program may have the answer received into the buffer that it sends from.
                let mut is_answer = || has_heard() && request.list.iter().any(|sge| context.receives_into(*sge));
                let is_unanswered = request.receives == RECEIVES.load(Relaxed);
                (is_unanswered && request.digest.is_some_and(differs) && !is_answer(), " changed before its")
            } else {
                // Any packet since might have been the peer's answer, which proves that the request has ended.
                let is_changed = request.digest.is_some_and(|then| !has_heard() && differs(then));
                (is_changed, ", which is unsignalled, changed before a later")
            };
            if is_misuse && finding.is_none() {
                let posted = request.site_after("; posted");
                finding = Some(format!("the buffer of {opcode} wr_id {wr_id:#x}{when} completion was polled{posted}"));
            }
        }
        finding
    }
}

impl Context {
    /// The packets that this node has received.
    fn packets_heard(&self) -> Option<u64> {
        match self.opened.node_meters {
            Some((first, end)) => Some((first..end).map(|meter| self.board.traffic(meter).rx_packets).sum()),
            None => match control::call_briefly(self.connection(), &Request::Heard) {
                Ok(Reply::Count(packets)) => Some(packets),
                _ => None,
            },
        }
    }

    /// Reports misuse of a QP by the current call.
    #[cold]
    pub(super) fn accuse(&self, qp: QpId, is_poll: bool, what: String) {
        let _ = control::call(self.connection(), &Request::Accuse(Accusation { qp, is_poll, what }));
    }
}
