//! The regions of peers that one posting thread has mapped, and which to map next.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::address::Key;
use crate::shm::{ShareId, View};

const MOST_VIEWS: usize = 4;
/// Mapping a region costs about as much as this many system calls.
const FIRST_PATIENCE: u32 = 64;

#[derive(Default)]
pub struct Views {
    open: VecDeque<Arc<View>>,
    /// The region without a view that was used last, and how often in a row.
    missed: (ShareId, u32),
    /// Each wish doubles the wait for the next, so that a QP that roams over many regions loses little.
    wishes: u32,
    wish: Option<Key>,
}

impl Views {
    #[inline]
    pub(super) fn find(&self, share: ShareId) -> Option<&View> {
        self.open.iter().find(|view| view.spec.id == share).map(Arc::as_ref)
    }

    /// A request uses a region that can be mapped.
    #[inline]
    pub(super) fn note_use(&mut self, share: ShareId, key: Key) {
        if self.find(share).is_some() {
            return;
        }
        let count = if self.missed.0 == share { self.missed.1 + 1 } else { 1 };
        self.missed = (share, count);
        if count >= FIRST_PATIENCE << self.wishes.min(16) {
            self.missed.1 = 0;
            self.wishes += 1;
            self.wish = Some(key);
        }
    }

    /// The key of a region that is now worth mapping.
    #[inline(always)]
    pub fn take_wish(&mut self) -> Option<Key> {
        self.wish.inspect(|_| self.wish = None)
    }

    pub fn add(&mut self, view: Arc<View>) {
        self.open.truncate(MOST_VIEWS - 1);
        self.open.push_front(view);
    }
}
