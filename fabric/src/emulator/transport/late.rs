//! Under `--chaos`: the completions and completion events that are made, and that programs can't see yet.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Turn;
use crate::engine::News;
use crate::ids::{ContextId, CqId};
use crate::shm::{Entry, Pushed, Tag};

enum Item {
    /// With the further delay of its event.
    Completion {
        cq: CqId,
        entry: Entry,
        solicited: bool,
        event_delay: Duration,
    },
    Event(CqId),
}

#[derive(Default)]
pub struct Late {
    items: BTreeMap<(Instant, u64), Item>,
    count: u64,
    /// The last completion of each work queue that has any here. Those of one queue keep their order.
    lasts: FxHashMap<(CqId, Tag), (Instant, u64)>,
}

impl Late {
    pub fn next_due(&self) -> Option<Instant> {
        self.items.first_key_value().map(|((due, _), _)| *due)
    }

    fn add(&mut self, due: Instant, item: Item) -> (Instant, u64) {
        self.count += 1;
        self.items.insert((due, self.count), item);
        (due, self.count)
    }
}

impl Turn<'_> {
    /// Takes the completions that the engine has made, and publishes those that are due.
    pub(super) fn delay_completions(&mut self) {
        let Some(made) = self.queues.engine.unpublished.as_mut().map(std::mem::take) else { return };
        for (cq, entry, solicited) in made {
            let (delay, event_delay) = self.choose(|scheduler| (scheduler.delay(), scheduler.delay()));
            let late = &mut self.queues.late;
            let due = late.lasts.get(&(cq, entry.tag())).map_or(self.now, |(due, _)| *due).max(self.now + delay);
            let place = late.add(due, Item::Completion { cq, entry, solicited, event_delay });
            late.lasts.insert((cq, entry.tag()), place);
        }
        self.publish_late(self.queues.is_hurried);
    }

    /// Publishes what is due, or with `all` everything.
    pub(super) fn publish_late(&mut self, all: bool) {
        while let Some(first) = self.queues.late.items.first_entry().filter(|first| all || first.key().0 <= self.now) {
            let (place, item) = first.remove_entry();
            let late = &mut self.queues.late;
            let (cq, pushed) = match item {
                Item::Event(cq) => (cq, Pushed::Notify),
                Item::Completion { cq, entry, solicited, event_delay } => {
                    if late.lasts.get(&(cq, entry.tag())) == Some(&place) {
                        late.lasts.remove(&(cq, entry.tag()));
                    }
                    let Some(ring) = self.objects.working_ring(cq) else { continue };
                    match ring.push(entry, solicited, ContextId::KERNEL) {
                        Pushed::Notify => {
                            late.add(self.now + event_delay, Item::Event(cq));
                            continue;
                        }
                        other => (cq, other),
                    }
                }
            };
            self.objects.hear(News::Pushed(cq, pushed));
        }
    }
}
