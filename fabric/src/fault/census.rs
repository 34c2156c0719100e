//! Counts the occasions on which a fault could strike, by where the program brings them about.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{CmCall, Step};
use crate::site::CallSite;
use crate::topology::NodeId;
use crate::verbs::Verb;

/// The occasions of one place that are remembered one by one. Of any more, only the last is.
const REMEMBERED: usize = 1000;

/// What a fault's `--nth` counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Occasion {
    Verb(Verb),
    CmCall(CmCall),
    /// A request of a send queue.
    Request,
    Handshake(Step),
}

/// The occasions of one kind that one place in a program brought about on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub node: NodeId,
    pub occasion: Occasion,
    pub site: CallSite,
    /// The `--nth` that strikes each, in order.
    pub numbers: Vec<u64>,
    pub total: u64,
}

#[derive(Default)]
pub struct Census {
    counts: FxHashMap<(NodeId, Occasion), u64>,
    indexes: FxHashMap<(NodeId, Occasion, CallSite), usize>,
    places: Vec<Place>,
}

impl Census {
    pub fn count(&mut self, node: NodeId, occasion: Occasion, site: &CallSite) {
        let number = self.counts.entry((node, occasion)).or_default();
        *number += 1;
        let index = *self.indexes.entry((node, occasion, site.clone())).or_insert_with(|| {
            self.places.push(Place { node, occasion, site: site.clone(), numbers: Vec::new(), total: 0 });
            self.places.len() - 1
        });
        let place = &mut self.places[index];
        place.numbers.truncate(REMEMBERED - 1);
        place.numbers.push(*number);
        place.total += 1;
    }

    /// In the order of their first occasions.
    pub fn into_places(self) -> Vec<Place> {
        self.places
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_share_their_nodes_numbering_and_a_busy_one_keeps_its_last_occasion() {
        let (mut census, sites) = (Census::default(), [CallSite::here(), CallSite::here()]);
        census.count(NodeId(0), Occasion::Request, &sites[0]);
        census.count(NodeId(1), Occasion::Request, &sites[0]);
        (0..5000).for_each(|_| census.count(NodeId(0), Occasion::Request, &sites[1]));
        let places = census.into_places();
        let summary: Vec<_> =
            places.iter().map(|it| (it.numbers[0], it.numbers[it.numbers.len() - 1], it.total)).collect();
        assert_eq!(summary, [(1, 1, 1), (1, 1, 1), (2, 5001, 5000)]);
        assert_eq!(places[2].numbers.len(), REMEMBERED);
    }
}
