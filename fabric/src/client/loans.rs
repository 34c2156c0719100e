//! Has AddressSanitizer catch a program that touches a buffer while a request may be filling it.
//!
//! Under `--strict`, such a buffer is poisoned from the post until its completion is polled. A buffer that is being sent
//! is not, since the sanitizer can't allow reads and forbid writes.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use super::lock;
use crate::address::Key;
use crate::engine::Side;
use crate::ids::Handle;
use crate::shm::{Marks, Shadows, Span, is_alias};
use crate::site::CallSite;
use crate::verbs::{Access, Sge};

/// A work queue. A QP's two queues have one handle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    Send(Handle),
    Receive(Handle),
}

struct Loan {
    operation: &'static str,
    wr_id: u64,
    site: CallSite,
    buffers: Vec<(Key, Span)>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: the buffers were registered memory of this process.
        Marks::own().inspect(|marks| self.buffers.iter().for_each(|(_, buffer)| unsafe { marks.take_back(*buffer) }));
    }
}

/// By queue and slot.
type Loans = BTreeMap<(Queue, u32), Loan>;

static LOANS: Mutex<Loans> = Mutex::new(BTreeMap::new());

/// The loans, in a process that makes any. Others take no lock, which a fork could leave held.
fn loans() -> Option<MutexGuard<'static, Loans>> {
    Shadows::own().lends().then(|| lock(&LOANS))
}

/// Poisons the buffers of the request in a slot.
#[cold]
pub fn begin(side: &Side, place: (Queue, u32), operation: &'static str, wr_id: u64, list: impl Iterator<Item = Sge>) {
    let Some(marks) = Marks::own() else { return };
    let pinned = |sge: Sge| {
        let entry = side.keys().find(Key(sge.lkey)).ok().filter(|entry| !entry.access.contains(Access::ON_DEMAND))?;
        let span = entry.open(sge.span(), Access::LOCAL_WRITE, entry.pd, None).ok()?;
        (!is_alias(span.address)).then_some((entry.key, span))
    };
    let (mut buffers, site) = (Vec::from_iter(list.filter_map(pinned)), CallSite::here());
    let mut loans = lock(&LOANS);
    loans.remove(&place);
    // SAFETY: the buffers are registered memory of this process.
    buffers.retain(|(_, buffer)| unsafe { marks.lend(*buffer) });
    loans.insert(place, Loan { operation, wr_id, site, buffers });
}

/// The request's completion is being polled.
#[cold]
pub fn end(place: (Queue, u32)) {
    lock(&LOANS).remove(&place);
}

/// The queue is reset or destroyed.
pub fn end_in(queue: Queue) {
    let Some(mut loans) = loans() else { return };
    while let Some((&place, _)) = loans.range((queue, 0)..=(queue, u32::MAX)).next() {
        loans.remove(&place);
    }
}

/// The region with this key is gone; with `None`, all may be.
pub fn end_with(key: Option<Key>) {
    let Some(mut loans) = loans() else { return };
    loans.retain(|_, loan| loan.buffers.iter().all(|(used, _)| key.is_some_and(|key| key != *used)));
}

/// Says which request owns the byte at `address`, if one does.
pub fn describe_owner(address: u64) -> Option<String> {
    let owns =
        |loan: &&Loan| loan.buffers.iter().any(|(_, buffer)| buffer.overlap(Span { address, length: 1 }).is_some());
    let loans = loans()?;
    let Loan { operation, wr_id, site, .. } = loans.values().find(owns)?;
    let (touched, posted) = (CallSite::here().after(" in"), site.after("; posted in"));
    Some(format!(
        "the buffer of {operation} wr_id {wr_id:#x} was touched{touched} before its completion was polled{posted}"
    ))
}
