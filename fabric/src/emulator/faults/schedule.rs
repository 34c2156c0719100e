//! When faults start and end.

use std::collections::BTreeMap;
use std::time::Instant;

use super::setting::Setting;
use crate::fault::Plan;

pub enum Action {
    Start(Plan),
    End(Setting),
}

/// The faults that are still to start or to end, each with its words.
#[derive(Default)]
pub struct Planned {
    actions: BTreeMap<(Instant, u64), (Action, String)>,
    count: u64,
    /// The topology's faults with `--after`. Their clock starts when a device is first opened, because the program
    /// under test may come minutes after the fabric: in a later step of a job, or once it is compiled.
    pub dormant: Vec<(Plan, String)>,
}

impl Planned {
    pub fn add(&mut self, due: Instant, action: Action, text: String) {
        self.count += 1;
        self.actions.insert((due, self.count), (action, text));
    }

    pub fn add_start(&mut self, now: Instant, plan: Plan, text: String) {
        self.add(now + plan.after.unwrap_or_default(), Action::Start(plan), text);
    }

    pub fn take_due(&mut self, now: Instant) -> Option<(Action, String)> {
        self.actions.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.actions.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn forget_starts(&mut self) {
        self.dormant.clear();
        self.actions.retain(|_, (action, _)| matches!(action, Action::End(_)));
    }

    /// Drops some endings, and gives one of them.
    pub fn forget_endings(&mut self, unwanted: impl Fn(&Setting) -> bool) -> Option<Setting> {
        let mut forgotten = None;
        for (due, (action, text)) in std::mem::take(&mut self.actions) {
            match action {
                Action::End(setting) if unwanted(&setting) => forgotten = Some(setting),
                action => _ = self.actions.insert(due, (action, text)),
            }
        }
        forgotten
    }
}
