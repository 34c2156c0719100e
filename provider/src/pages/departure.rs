//! One call's effect on pinned pages, from holding their requests back to letting them go on.
//!
//! The record is not locked during the call itself. Registration caches patch these calls, and deregister in them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric::pins::{PageNews, PinId};
use fabric::shm::{Loss, Marks, Move, Span};
use fabric::site::CallSite;

use super::maps::{self, Area};
use super::pages_of;
use super::parking::{self, Parked};
use super::record::{self, Regions, SUMMARY};
use crate::edge::serve;

/// A peer that is stopped in the middle of a copy must not hang the program's `munmap`.
const PATIENCE: Duration = Duration::from_secs(1);

/// Runs `body` on the record from a hook: it keeps errno, and neither a panic nor a cancellation passes.
pub fn in_hook<T>(body: impl FnOnce(&mut Regions) -> Option<T>) -> Option<T> {
    serve(|| Ok(record::with(body).flatten())).ok().flatten()
}

/// The pages in `range` that hold pinned bytes.
pub fn pinned_pages(regions: &Regions, range: Span) -> Vec<Span> {
    Span::union(regions.within(range).map(|(_, span)| pages_of(span)).collect())
}

/// What a call does to the pages behind a mapping.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// It takes the mapping away. Shared pages live on.
    Unmap,
    /// It drops the pages, shared ones too.
    Drop,
}

/// Regions whose requests wait until this is dropped.
#[derive(Default)]
pub struct Departure {
    /// Each region with its ticket. A region that is registered later, at the same address, is none of this call's.
    regions: Vec<(PinId, u64)>,
    parked: Vec<Parked>,
}

impl Departure {
    /// Holds the regions that have pages in `range`, if there are any.
    pub fn of(range: Span) -> Option<Self> {
        SUMMARY
            .may_overlap(range)
            .then(|| Self::of_chosen(|regions| regions.within(range).map(|(id, _)| id).collect()))?
    }

    /// Holds the regions that `choose` names, if it names any.
    pub fn of_chosen(choose: impl FnOnce(&mut Regions) -> Vec<PinId>) -> Option<Self> {
        let departure = in_hook(|regions| {
            let mut chosen = choose(regions);
            chosen.sort_unstable();
            chosen.dedup();
            let hold = |id| regions.get_mut(id).map(|(_, region)| (id, region.context.hold_requests(region.key)));
            let held: Vec<_> = chosen.into_iter().filter_map(hold).collect();
            (!held.is_empty()).then(|| Self { regions: held, parked: Vec::new() })
        })?;
        let _ = serve(|| {
            let start = Instant::now();
            while !departure.is_held() && start.elapsed() < PATIENCE {
                std::thread::sleep(start.elapsed() / 4);
            }
            Ok(())
        });
        Some(departure)
    }

    fn is_held(&self) -> bool {
        let all_held = record::with(|regions| {
            let mut tickets = self.regions.iter();
            tickets.all(|(id, ticket)| regions.get_mut(*id).is_none_or(|(_, region)| region.context.holds(*ticket)))
        });
        all_held.unwrap_or(true)
    }

    /// Moves the pinned pages of `range` aside.
    ///
    /// # Safety
    /// The program is giving `range` up.
    pub unsafe fn park(&mut self, range: Span, effect: Effect, loss: Loss) {
        in_hook(|regions| {
            for pages in pinned_pages(regions, range) {
                // The allocator's memory is private, which saves reading the list of mappings.
                let is_heap = matches!(loss, Loss::Freed | Loss::Reallocated);
                // SAFETY: the caller's promise.
                let parked = match is_heap.then(|| unsafe { Parked::by_moving(pages) }).flatten() {
                    Some(parked) => vec![parked],
                    // SAFETY: the caller's promise.
                    None => maps::overlapping(pages)
                        .ok()?
                        .filter_map(|area| unsafe { park_in(&area, pages, effect) })
                        .collect(),
                };
                parked.into_iter().for_each(|parked| self.adopt(regions, parked, loss));
            }
            Some(())
        });
    }

    /// Points the regions at pages that stand in for those of `parked.from`.
    pub fn adopt(&mut self, regions: &mut Regions, parked: Parked, loss: Loss) {
        for id in self.announce(regions, Move { from: parked.from, to: parked.place.address(), loss: Some(loss) }) {
            regions.get_mut(id).into_iter().for_each(|(_, region)| region.parked.push(Arc::clone(&parked.place)));
        }
        self.parked.push(parked);
    }

    /// Follows pages that the call has moved.
    pub fn follow(&self, change: Move) {
        in_hook(|regions| Some(self.announce(regions, change).len()));
    }

    /// Undoes the parking, because the call has failed.
    pub fn restore(&self) {
        in_hook(|regions| {
            for parked in &self.parked {
                parked.restore();
                let from = Span { address: parked.place.address(), ..parked.from };
                self.announce(regions, Move { from, to: parked.from.address, loss: None });
            }
            Some(())
        });
    }

    /// Records a move for the regions that it concerns, and names them.
    fn announce(&self, regions: &mut Regions, change: Move) -> Vec<PinId> {
        let mut moved: Vec<PinId> = regions.within(change.from).map(|(id, _)| id).collect();
        moved.sort_unstable();
        moved.dedup();
        moved.retain(|id| self.regions.binary_search_by_key(id, |(held, _)| *held).is_ok());
        for id in &moved {
            regions.apply(*id, change);
            if let Some((_, region)) = regions.get_mut(*id) {
                region.context.tell(region.key, PageNews::Moved(change));
                if change.loss.is_some() && Marks::own().is_some() {
                    region.context.tell(region.key, PageNews::Losing(CallSite::here()));
                }
            }
        }
        moved
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        in_hook(|regions| {
            self.parked = Vec::new();
            for (id, _) in std::mem::take(&mut self.regions) {
                if let Some((_, region)) = regions.get_mut(id) {
                    region.context.tell(region.key, PageNews::Settled);
                }
            }
            Some(())
        });
    }
}

/// Parks the part of `pages` that lies in one mapping, in the cheapest way that this kernel allows.
///
/// # Safety
/// The program is giving `pages` up.
unsafe fn park_in(area: &Area, pages: Span, effect: Effect) -> Option<Parked> {
    let pages = pages.overlap(area.span)?;
    let uncopied = match (area.shared, effect) {
        (true, Effect::Unmap) => Parked::by_sharing(pages),
        (true, Effect::Drop) => None,
        (false, Effect::Drop) if parking::is_locked(pages) => None,
        // SAFETY: the caller's promise.
        (false, _) => unsafe { Parked::by_moving(pages) },
    };
    uncopied.or_else(|| Parked::by_copying(pages, area))
}
