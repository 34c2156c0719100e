//! The short way for the commonest request: a small send with no GRH, from one plain buffer into another.

use super::{Engine, Route, Sender, Side};
use crate::ids::PdId;
use crate::shm::{Cargo, Hazard, LastRegion, Next, Posted, SCATTER_MAX};
use crate::verbs::{Access, Opcode, SendFlags, Sge, Transport};

/// The regions that one route's small sends last went from and to.
#[derive(Default)]
pub struct Regions {
    source: LastRegion,
    sink: LastRegion,
}

/// Memory that has a shadow is inspected for each request, so it never takes this way.
#[inline]
fn find(region: &mut LastRegion, side: &Side, sge: Sge, needed: Access, pd: PdId) -> bool {
    !side.shadows.is_any() && region.find(side.keys(), sge, needed, pd)
}

/// Copies a small payload out of its slot or its one buffer, and gives its length.
#[inline(always)]
fn load(sender: &Sender, region: &mut LastRegion, request: &Posted<'_>, out: &mut [u8; SCATTER_MAX]) -> Option<usize> {
    if request.work.flags.contains(SendFlags::INLINE) {
        return (request.length() <= SCATTER_MAX as u64).then(|| request.read_inline(out));
    }
    let sge = request.only_entry().filter(|sge| sge.length as usize <= SCATTER_MAX)?;
    let registered = region.holds(sge) || find(region, &sender.side, sge, Access::empty(), sender.pd);
    // SAFETY: the span is this process's registered memory, which stays mapped while it is posted.
    registered.then(|| unsafe { sge.span().load(out) })
}

impl Engine {
    /// Does for the posting thread what [`Self::gather`] and [`Self::deliver`] would. `None` leaves the request to
    /// them, with nothing changed; otherwise this gives its length.
    #[inline(always)]
    pub fn send_small(
        &mut self,
        sender: &Sender,
        route: &Route,
        regions: &mut Regions,
        request: &Posted<'_>,
        hazard: &Hazard,
    ) -> Option<u64> {
        let (work, inbox) = (&request.work, &route.inbox);
        if !matches!(work.opcode, Opcode::Send | Opcode::SendWithImm) || route.spec.transport == Transport::Ud {
            return None;
        }
        route.spec.check_qkey(work).ok()?;
        let mut bytes = [0; SCATTER_MAX];
        let length = load(sender, &mut regions.source, request, &mut bytes)?;
        if length > route.spec.max_length as usize {
            return None;
        }
        let Next::Ready(claim) = inbox.queue.next() else { return None };
        let first = inbox.queue.first_entry(claim).filter(|first| first.length as usize >= length)?;
        let (used, sink) = (Sge { length: length as u32, ..first }, &mut regions.sink);
        if !(sink.holds(used) || find(sink, &route.peer, used, Access::LOCAL_WRITE, inbox.spec.pd)) {
            return None;
        }
        hazard.note(claim);
        if !inbox.queue.claim(claim, self.id) {
            return None;
        }
        let completion = Self::arrival(route, work, length as u64);
        self.finish_receive(
            inbox,
            claim,
            completion,
            Cargo { bytes: &bytes[..length], ..Cargo::default() },
            work.flags.contains(SendFlags::SOLICITED),
        );
        self.count(route, work, length as u64);
        Some(length as u64)
    }
}
