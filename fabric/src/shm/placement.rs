//! Where a region's pages are, once the program has taken some of them from the addresses that it registered.
//!
//! A card goes on using the pages that it pinned. Here the library moves them aside within the process, and the
//! region's keys get an *alias*: a range of addresses that no process has. The supervisor translates an alias in each
//! copy, so the rest of it handles such a region like any other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Span;

/// No process has an address from here on.
const FIRST_ALIAS: u64 = 1 << 63;
/// An alias keeps its region's offset in a page of any size.
const ALIAS_ALIGNMENT: u64 = 64 << 10;

/// Whether an address needs [`Aliases`] to be reached.
#[inline]
pub fn is_alias(address: u64) -> bool {
    address >= FIRST_ALIAS
}

/// How a program lost memory that it had registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    Freed,
    Reallocated,
    Unmapped,
    MappedOver,
    Discarded,
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Freed => "freed",
            Self::Reallocated => "freed by realloc",
            Self::Unmapped => "unmapped",
            Self::MappedOver => "unmapped by a new mapping in its place",
            Self::Discarded => "discarded by madvise",
        })
    }
}

/// The pages of `from` are now at `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub from: Span,
    pub to: u64,
    /// `None` if the program still has the pages, at their new address.
    pub loss: Option<Loss>,
}

/// A part of a region that is contiguous in its process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub span: Span,
    pub loss: Option<Loss>,
}

/// A region's pieces, in the order of its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement(Vec<Piece>);

impl Placement {
    /// A region that is where it was registered.
    pub fn new(span: Span) -> Self {
        Self(vec![Piece { span, loss: None }])
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(|piece| piece.span.length).sum()
    }

    /// Each piece, with its offset in the region.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, Piece)> {
        self.0.iter().scan(0, |offset, piece| Some((std::mem::replace(offset, *offset + piece.span.length), *piece)))
    }

    /// The pieces that hold `length` bytes from `offset` on, cut to size.
    fn part(&self, offset: u64, length: u64) -> impl Iterator<Item = Piece> {
        self.pieces().filter_map(move |(start, piece)| {
            let held = Span { address: start, length: piece.span.length }.overlap(Span { address: offset, length })?;
            Some(Piece { span: Span { address: piece.span.address + (held.address - start), ..held }, ..piece })
        })
    }

    pub fn apply(&mut self, change: Move) {
        let mut pieces: Vec<Piece> = Vec::new();
        for piece in self.0.iter().flat_map(|piece| piece.after(change)).filter(|piece| piece.span.length != 0) {
            match pieces.last_mut() {
                Some(last) if last.span.end() == piece.span.address && last.loss == piece.loss => {
                    last.span.length += piece.span.length;
                }
                _ => pieces.push(piece),
            }
        }
        self.0 = pieces;
    }
}

impl Piece {
    /// What lies before the moved pages, what lies in them, and what lies behind. Any may be empty.
    fn after(self, Move { from, to, loss }: Move) -> [Self; 3] {
        let moved = self.span.overlap(from).unwrap_or(Span { address: self.span.end(), length: 0 });
        let address = to.wrapping_add(moved.address.wrapping_sub(from.address));
        [
            Self { span: Span::between(self.span.address, moved.address), ..self },
            Self { span: Span { address, ..moved }, loss },
            Self { span: Span::between(moved.end(), self.span.end()), ..self },
        ]
    }
}

/// The aliases of one process's regions.
#[derive(Default)]
pub struct Aliases {
    /// No alias is given twice.
    used: u64,
    regions: BTreeMap<u64, Placement>,
}

impl Aliases {
    /// Gives a region an alias, unless those have run out.
    fn add(&mut self, region: Span) -> Option<u64> {
        let alias = FIRST_ALIAS.checked_add(self.used)?.checked_add(region.address % ALIAS_ALIGNMENT)?;
        self.used = alias.checked_add(region.length)?.checked_next_multiple_of(ALIAS_ALIGNMENT)? - FIRST_ALIAS;
        self.regions.insert(alias, Placement::new(region));
        Some(alias)
    }

    pub fn remove(&mut self, alias: u64) {
        self.regions.remove(&alias);
    }

    /// Notes a move of some of a region's pages, and gives the address that its keys have from now on. That is an alias
    /// unless the pages are all the program's, and in one place. A move to where no process has pages is ignored.
    pub fn follow(&mut self, region: Span, change: Move) -> Option<u64> {
        if is_alias(change.to.saturating_add(change.from.length)) {
            return None;
        }
        let alias = if is_alias(region.address) { region.address } else { self.add(region)? };
        let placement = self.regions.get_mut(&alias)?;
        placement.apply(change);
        let [Piece { span, loss: None }] = placement.0[..] else { return Some(alias) };
        self.remove(alias);
        Some(span.address)
    }

    /// Where the bytes of `span` are. What is not within one alias stays as it is.
    pub fn resolve(&self, span: Span) -> Vec<Piece> {
        let region = self.regions.range(..=span.address).next_back();
        match region.filter(|(alias, placement)| span.end() - **alias <= placement.length()) {
            Some((alias, placement)) => placement.part(span.address - alias, span.length).collect(),
            None => vec![Piece { span, loss: None }],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REGION: Span = Span { address: 0x1_0100, length: 0x3000 };
    const SECOND_PAGE: Span = Span { address: 0x1_1000, length: 0x1000 };

    #[test]
    fn a_range_across_a_moved_page_resolves_to_three_pieces() {
        let mut aliases = Aliases::default();
        let alias =
            aliases.follow(REGION, Move { from: SECOND_PAGE, to: 0x9_0000, loss: Some(Loss::Unmapped) }).unwrap();
        let pieces = aliases.resolve(Span { address: alias + 0xef0, length: 0x1020 });
        let pieces: Vec<_> = pieces.iter().map(|piece| (piece.span.address, piece.span.length, piece.loss)).collect();
        assert_eq!(pieces, [(0x1_0ff0, 0x10, None), (0x9_0000, 0x1000, Some(Loss::Unmapped)), (0x1_2000, 0x10, None)]);
    }

    #[test]
    fn a_move_that_is_undone_needs_no_alias() {
        let mut aliases = Aliases::default();
        let away = Move { from: SECOND_PAGE, to: 0x9_0000, loss: Some(Loss::MappedOver) };
        let back = Move { from: Span { address: away.to, ..SECOND_PAGE }, to: SECOND_PAGE.address, loss: None };
        let alias = aliases.follow(REGION, away).unwrap();
        assert_eq!(aliases.follow(Span { address: alias, ..REGION }, back), Some(REGION.address));
        assert!(aliases.regions.is_empty());
    }

    #[test]
    fn a_range_past_its_alias_reaches_no_memory() {
        let mut aliases = Aliases::default();
        let beyond = Span { address: aliases.add(REGION).unwrap() + 1, length: REGION.length };
        assert!(aliases.resolve(beyond).iter().all(|piece| is_alias(piece.span.address)));
    }
}
