//! When faults start and end.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Emulator, Setting};
use crate::VerbError;
use crate::fault::{self, Plan};
use crate::shm::ContextId;

enum Action {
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
    dormant: Vec<(Plan, String)>,
}

impl Planned {
    fn add(&mut self, due: Instant, action: Action, text: String) {
        self.count += 1;
        self.actions.insert((due, self.count), (action, text));
    }

    fn add_start(&mut self, now: Instant, plan: Plan, text: String) {
        self.add(now + plan.after.unwrap_or_default(), Action::Start(plan), text);
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.actions.first_key_value().map(|((due, _), _)| *due)
    }

    pub(super) fn forget_starts(&mut self) {
        self.dormant.clear();
        self.actions.retain(|_, (action, _)| matches!(action, Action::End(_)));
    }

    /// Drops some endings, and gives one of them.
    pub(super) fn forget_endings(&mut self, unwanted: impl Fn(&Setting) -> bool) -> Option<Setting> {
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

impl Emulator {
    /// Applies or plans a fault, given in the words of `fakeverbs fault`.
    pub(in crate::emulator) fn fault(&mut self, words: &[String]) -> Result<(), VerbError> {
        let plan =
            fault::parse(words, self.topology()).map_err(|error| VerbError::new(libc::EINVAL, error.to_string()))?;
        self.check_fault(&plan.fault)?;
        let text = words.join(" ");
        // Any other fault has come over a connection.
        let from_topology = self.files.is_empty();
        match plan.after {
            None => return self.act(Action::Start(plan), &text),
            Some(_) if from_topology => self.planned.dormant.push((plan, text)),
            Some(_) => self.planned.add_start(Instant::now(), plan, text),
        }
        Ok(())
    }

    pub(in crate::emulator) fn run_planned_faults(&mut self, now: Instant) {
        if self.rules.take_spent() {
            self.update_watch();
        }
        if self.last_context != ContextId::KERNEL.0 {
            for (plan, text) in std::mem::take(&mut self.planned.dormant) {
                self.planned.add_start(now, plan, text);
            }
        }
        while let Some(first) = self.planned.actions.first_entry().filter(|first| first.key().0 <= now) {
            let (action, text) = first.remove();
            if let Err(error) = self.act(action, &text) {
                self.record_fault(&text, Some(error.cause.clone()));
                self.report.warnings.push(format!("the fault \"{text}\" failed: {}", error.cause));
            }
        }
    }

    fn act(&mut self, action: Action, text: &str) -> Result<(), VerbError> {
        if let Action::Start(plan) = &action {
            self.check_fault(&plan.fault)?;
        }
        self.record_fault(text, None);
        let mut shown = Ok(());
        match action {
            Action::Start(plan) => {
                if let Some((ending, lasting)) = self.apply(plan.fault, &mut shown).zip(plan.lasting) {
                    self.planned.add(Instant::now() + lasting, Action::End(ending), format!("end of {text}"));
                }
            }
            Action::End(setting) => _ = self.set(setting, &mut shown),
        }
        self.spread_change();
        shown.map_err(|error| VerbError::system("the fault is in effect, but sysfs does not show it", error))
    }
}
