//! Finds the regions that have pages in a range of addresses.

use std::collections::BTreeMap;

use super::Summary;
use crate::shm::{Move, Placement, Span};

/// A region, in the order of registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PinId(pub u64);

/// A piece's place in the index. Pieces are grouped by the power of two of their length, which bounds how far before
/// a range an overlapping one can start.
type Place = (u32, u64, PinId);

/// A process's pinned regions, each with an owner of type `T`.
pub struct Pins<'a, T> {
    regions: BTreeMap<PinId, (Placement, T)>,
    lengths: BTreeMap<Place, u64>,
    summary: &'a Summary,
    /// The changes since the summary was last made exact.
    changes: usize,
}

fn place(id: PinId, span: Span) -> Place {
    (span.length.ilog2(), span.address, id)
}

impl<'a, T> Pins<'a, T> {
    /// An empty record, which keeps `summary` current.
    pub fn new(summary: &'a Summary) -> Self {
        summary.replace(&[]);
        Self { regions: BTreeMap::new(), lengths: BTreeMap::new(), summary, changes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    pub fn get_mut(&mut self, id: PinId) -> Option<(&Placement, &mut T)> {
        self.regions.get_mut(&id).map(|(placement, owner)| (&*placement, owner))
    }

    pub fn iter(&self) -> impl Iterator<Item = (PinId, &Placement, &T)> {
        self.regions.iter().map(|(id, (placement, owner))| (*id, placement, owner))
    }

    /// Adds a region, which is not empty.
    pub fn insert(&mut self, id: PinId, span: Span, owner: T) {
        self.enter(id, Placement::new(span), owner);
    }

    pub fn remove(&mut self, id: PinId) -> Option<T> {
        let (_, owner) = self.take(id)?;
        self.note_change();
        Some(owner)
    }

    /// Notes that pages of a region have moved.
    pub fn apply(&mut self, id: PinId, change: Move) {
        if let Some((mut placement, owner)) = self.take(id) {
            placement.apply(change);
            self.enter(id, placement, owner);
        }
    }

    /// The pinned parts of `range`, each with its region.
    pub fn within(&self, range: Span) -> impl Iterator<Item = (PinId, Span)> {
        let class_from = |least| self.lengths.range((least, 0, PinId(0))..).next().map(|((class, ..), _)| *class);
        std::iter::successors(class_from(0), move |class| class_from(class + 1)).flat_map(move |class| {
            let earliest = range.address.saturating_sub(2u64.saturating_pow(class + 1));
            let near = self.lengths.range((class, earliest, PinId(0))..(class, range.end(), PinId(0)));
            near.filter_map(move |(&(_, address, id), &length)| Some((id, range.overlap(Span { address, length })?)))
        })
    }

    fn enter(&mut self, id: PinId, placement: Placement, owner: T) {
        for (_, piece) in placement.pieces() {
            self.lengths.insert(place(id, piece.span), piece.span.length);
            self.summary.widen(piece.span);
        }
        self.regions.insert(id, (placement, owner));
        self.note_change();
    }

    fn take(&mut self, id: PinId) -> Option<(Placement, T)> {
        let (placement, owner) = self.regions.remove(&id)?;
        placement.pieces().for_each(|(_, piece)| _ = self.lengths.remove(&place(id, piece.span)));
        Some((placement, owner))
    }

    /// Makes the summary exact, as seldom as keeps the cost of a change independent of the number of regions.
    fn note_change(&mut self) {
        self.changes += 1;
        if self.changes * 16 >= self.lengths.len() {
            let spans = self.lengths.iter().map(|(&(_, address, _), &length)| Span { address, length });
            self.summary.replace(&Span::union(spans.collect()));
            self.changes = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_span(random: &mut fastrand::Rng) -> Span {
        let most = 1 << random.u32(1..16);
        Span { address: random.u64(1..1 << 24), length: random.u64(1..most) }
    }

    #[test]
    fn a_search_finds_what_a_scan_would_and_the_summary_hides_none_of_it() {
        let (summary, mut random) = (Summary::new(), fastrand::Rng::with_seed(1));
        let (mut pins, mut all) = (Pins::new(&summary), Vec::new());
        for round in 0..3000 {
            if all.is_empty() || random.u8(..3) != 0 {
                all.push((PinId(round), random_span(&mut random)));
                pins.insert(PinId(round), all[all.len() - 1].1, ());
            } else {
                pins.remove(all.remove(random.usize(..all.len())).0);
            }
            let range = random_span(&mut random);
            let expected: Vec<_> = all.iter().filter_map(|(id, span)| Some((*id, span.overlap(range)?))).collect();
            let mut found: Vec<_> = pins.within(range).collect();
            found.sort_by_key(|(id, _)| *id);
            assert_eq!(found, expected);
            assert!(summary.may_overlap(range) || expected.is_empty());
        }
    }

    #[test]
    fn a_moved_region_is_found_at_its_new_address_alone() {
        let (summary, old) = (Summary::new(), Span { address: 0x1000, length: 0x1000 });
        let (mut pins, new) = (Pins::new(&summary), Span { address: 0x9000, ..old });
        pins.insert(PinId(1), old, ());
        pins.apply(PinId(1), Move { from: old, to: new.address, loss: None });
        assert_eq!((pins.within(old).count(), pins.within(new).count()), (0, 1));
        assert!(!summary.may_overlap(old) && summary.may_overlap(new));
    }
}
