//! Keeps a region's keys on its pinned pages while the program's library moves those aside.

use super::Objects;
use super::users::{Settling, Users};
use crate::address::Key;
use crate::ids::{ContextId, Id, MrId, MwId};
use crate::pins::PageNews;
use crate::shm::{KeyEntry, Move, Span, is_alias};
use crate::site::CallSite;

/// What has happened to a region's pages since it was registered.
#[derive(Default)]
pub struct Pages {
    /// The moves that are under way. Requests wait until there is none.
    moves: u32,
    /// Where the program last gave some of them up, under `--strict`.
    lost_at: CallSite,
}

impl Objects {
    /// Follows what a context's library does with its pinned pages.
    pub fn hear_of_pages(&mut self, id: ContextId, key: Key, news: PageNews) {
        if let Some(mr) = self.region_with(id, key) {
            let pages = self.pages.entry(mr).or_default();
            match news {
                PageNews::Leaving { .. } => pages.moves += 1,
                PageNews::Settled => pages.moves = pages.moves.saturating_sub(1),
                PageNews::Losing(site) => return pages.lost_at = site,
                PageNews::Moved(change) => self.follow_move(id, mr, change),
            }
            self.publish_region(id, mr);
        }
        if let PageNews::Leaving { ticket } = news {
            // Every thread counts, whatever its key, so that no ticket is due before an earlier one.
            self.once_left(self.users(id, Users::All), Settling::Held(id, ticket));
        }
    }

    /// The region with this key, or the one that the window with this key is bound to.
    pub fn region_behind(&self, id: ContextId, key: Key) -> Option<MrId> {
        let window = || self.registry.parents(self.key_owner(id, key)?).get(1).copied().map(MrId::of);
        self.region_with(id, key).or_else(window)
    }

    fn region_with(&self, id: ContextId, key: Key) -> Option<MrId> {
        self.key_owner(id, key).map(MrId::of).filter(|mr| self.regions.get(mr).is_some_and(|region| region.key == key))
    }

    /// Where the program last gave up pages of a region.
    pub fn lost_at(&self, mr: MrId) -> CallSite {
        self.pages.get(&mr).map(|pages| pages.lost_at.clone()).unwrap_or_default()
    }

    /// A region whose pages are all the program's, and in one place, needs no alias. Posting threads reach it themselves.
    fn follow_move(&mut self, id: ContextId, mr: MrId, change: Move) {
        self.unshare(mr);
        let KeyEntry { address: old, length, .. } = self.regions[&mr];
        let Some(new) = self.contexts[&id].memory().aliases().follow(Span { address: old, length }, change) else {
            return;
        };
        self.regions.entry(mr).and_modify(|region| region.address = new);
        for (_, mw) in self.registry.children(mr) {
            if let Some(entry) = self.windows.get_mut(&MwId::of(mw)).and_then(|window| window.bound.as_mut()) {
                entry.address = new.wrapping_add(entry.address.wrapping_sub(old));
            }
        }
    }

    /// Writes the keys of a region and of its windows into the context's table.
    pub(super) fn publish_region(&self, id: ContextId, mr: MrId) {
        let windows = self.registry.children(mr).filter_map(|(_, mw)| self.windows.get(&MwId::of(mw))?.bound.as_ref());
        self.regions.get(&mr).into_iter().chain(windows).for_each(|entry| self.publish_key(id, mr, entry));
    }

    /// Makes a key of region `mr` valid, unless its pages are moving.
    pub(super) fn publish_key(&self, id: ContextId, mr: MrId, entry: &KeyEntry) {
        let keys = self.contexts[&id].side.keys();
        if self.pages.get(&mr).is_some_and(|pages| pages.moves != 0) { keys.hold(entry.key) } else { keys.grant(entry) }
    }

    /// The region that started at `address` has let its pages go.
    pub(super) fn forget_pages(&mut self, id: ContextId, mr: MrId, address: u64) {
        if self.pages.remove(&mr).is_some() && is_alias(address) {
            self.contexts[&id].memory().aliases().remove(address);
        }
    }
}
