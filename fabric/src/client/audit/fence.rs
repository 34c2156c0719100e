//! Finds the requests that depend on an earlier read or atomic of their QP, and have no fence.

use std::collections::VecDeque;

use super::Unpolled;
use crate::shm::Span;
use crate::verbs::{Opcode, SendFlags};

impl Unpolled {
    fn remote(&self) -> Option<Span> {
        let length = if self.work.opcode.is_atomic() { 8 } else { self.length };
        (!self.work.opcode.remote_access().is_empty()).then_some(Span { address: self.work.remote_address, length })
    }

    /// How it depends on `earlier`, a read or an atomic, if it does. The specification keeps reads in order behind
    /// both, and cards keep atomics in order too.
    fn dependence(&self, earlier: &Self) -> Option<&'static str> {
        let (own, theirs) = (&self.work, &earlier.work);
        let is_same_place = own.rkey == theirs.rkey && own.destination == theirs.destination;
        let is_ordered = own.opcode == Opcode::Read || own.opcode.fetches() && theirs.opcode.is_atomic();
        let overlaps = || self.remote().zip(earlier.remote()).is_some_and(|(a, b)| a.overlap(b).is_some());
        if is_same_place && !is_ordered && overlaps() {
            Some("changes remote bytes of")
        } else if is_same_place && own.opcode == Opcode::SendWithInv {
            Some("invalidates the rkey of")
        } else {
            (!own.opcode.fetches() && earlier.shares_buffer(&self.list)).then_some("sends from the buffer of")
        }
    }
}

/// The request in `earlier` that `new` can overtake although it depends on it, and how it does.
pub(super) fn find<'a>(new: &Unpolled, earlier: &'a VecDeque<Unpolled>) -> Option<(&'a Unpolled, &'static str)> {
    let is_fenced = |request: &Unpolled| request.work.flags.contains(SendFlags::FENCE);
    if is_fenced(new) {
        return None;
    }
    // A fence waits for all that came before it, and so does everything behind it.
    let exposed = earlier.range(earlier.iter().rposition(is_fenced).unwrap_or(0)..);
    exposed
        .filter(|request| request.work.opcode.fetches())
        .find_map(|request| Some((request, new.dependence(request)?)))
}
