//! The one way from a key to memory: the key's checks, and a look at whether that is still the program's memory.

use super::{KeyFault, Side, Stall};
use crate::address::{Key, Qpn};
use crate::ids::{ContextId, PdId};
use crate::shm::{Denial, Flaw, ShareId, Span, is_alias};
use crate::verbs::Access;

/// Where a request got a key from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRole {
    /// Its own list.
    Local,
    /// Its rkey, which has arrived at this QP.
    Remote(Qpn),
    /// The list of the receive that it consumes.
    Receive,
}

/// A range that a request is about to touch.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    pub role: KeyRole,
    pub key: Key,
    /// As the request names it.
    pub range: Span,
    pub needed: Access,
}

/// Where a [`Touch`] leads in its process.
#[derive(Clone, Copy)]
pub struct Reached {
    pub span: Span,
    /// Whether it is paged on demand, and so may be unmapped.
    pub paged: bool,
    pub share: ShareId,
}

/// A touch of memory that the program would not want touched. It goes ahead, as on a card.
#[derive(Clone, Copy, Debug)]
pub struct Misuse {
    /// Whose memory it is.
    pub context: ContextId,
    pub touch: Touch,
    pub flaw: Flaw,
}

/// Opens keys, and collects the misuse of the current request.
pub struct Opener {
    is_supervisors: bool,
    pub misuse: Vec<Misuse>,
}

impl Opener {
    pub fn new(is_supervisors: bool) -> Self {
        Self { is_supervisors, misuse: Vec::new() }
    }

    /// Opens a key of `side` to a queue of `pd`. The result holds until the hazard is left, or the supervisor's turn
    /// ends: after that the pages may move.
    #[inline]
    pub fn open(&mut self, side: &Side, pd: PdId, touch: Touch) -> Result<Reached, Stall> {
        let Touch { role, key, range, needed } = touch;
        let fault = |denial| match (role, KeyFault { key, range, denial }) {
            _ if denial == Denial::Moving => Stall::Busy,
            (KeyRole::Local, fault) => Stall::LocalKey(fault),
            (KeyRole::Remote(_), fault) => Stall::RemoteKey(fault),
            (KeyRole::Receive, fault) => Stall::ReceiveKey(fault),
        };
        let entry = side.keys().find(key).map_err(fault)?;
        let remote = if let KeyRole::Remote(qpn) = role { Some(qpn) } else { None };
        let span = entry.open(range, needed, pd, remote).map_err(fault)?;
        let reached = Reached { span, paged: entry.access.contains(Access::ON_DEMAND), share: entry.share };
        if side.shadows.is_any() || is_alias(span.address) {
            self.inspect(side, touch, reached)?;
        }
        Ok(reached)
    }

    /// A posting thread leaves a request to the supervisor if there is anything to report, or the pages have moved.
    #[cold]
    fn inspect(&mut self, side: &Side, touch: Touch, Reached { span, paged, .. }: Reached) -> Result<(), Stall> {
        let flaw = match &side.memory {
            Some(memory) if self.is_supervisors || !is_alias(span.address) => memory.inspect(span),
            // SAFETY: the span is pinned memory of this process.
            None if !paged && !is_alias(span.address) => unsafe { side.shadows.inspect_own(span) },
            _ => return Err(Stall::KernelOnly),
        };
        match flaw {
            Some(flaw) if self.is_supervisors => self.misuse.push(Misuse { context: side.id, touch, flaw }),
            Some(_) => return Err(Stall::KernelOnly),
            None => {}
        }
        Ok(())
    }
}
