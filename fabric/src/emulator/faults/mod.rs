//! Starts and ends faults.

mod netdevs;
mod rules;
mod schedule;
mod setting;

use std::time::Instant;

pub use netdevs::Transition;
pub use rules::Rules;
use rustc_hash::FxHashSet;
pub use schedule::Action;
use schedule::Planned;
use setting::Setting;
pub use setting::{Changer, Consequence};

use crate::VerbError;
use crate::fault::{self, Fault};
use crate::network::Partition;
use crate::topology::{GidEntry, GidType, Link, PortState, Topology};

/// The faults that are in force or planned.
pub struct Faults {
    pub rules: Rules,
    planned: Planned,
}

/// Where a fault comes from, which decides what its `--after` counts from.
#[derive(Clone, Copy)]
pub enum Origin {
    Topology,
    Request(Instant),
}

impl Faults {
    pub fn new(rules: Rules) -> Self {
        Self { rules, planned: Planned::default() }
    }

    /// Reads a fault in the words of `fakeverbs fault`, and plans it or gives what to do now.
    pub fn plan(&mut self, topology: &Topology, words: &[String], origin: Origin) -> Result<Option<Action>, VerbError> {
        let plan = fault::parse(words, topology).map_err(|error| VerbError::new(libc::EINVAL, error.to_string()))?;
        setting::check(topology, &plan.fault)?;
        match (plan.after, origin) {
            (None, _) => return Ok(Some(Action::Start(plan))),
            (Some(_), Origin::Topology) => self.planned.dormant.push((plan, words.join(" "))),
            (Some(_), Origin::Request(now)) => self.planned.add_start(now, plan, words.join(" ")),
        }
        Ok(None)
    }

    /// Starts the clock of the topology's faults, unless it runs already.
    pub fn start_clock(&mut self, now: Instant) {
        for (plan, text) in std::mem::take(&mut self.planned.dormant) {
            self.planned.add_start(now, plan, text);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.planned.next_due()
    }

    /// The next thing to do, with its words.
    pub fn take_due(&mut self, now: Instant) -> Option<(Action, String)> {
        self.planned.take_due(now)
    }

    pub fn act(
        &mut self,
        now: Instant,
        mut changer: Changer<'_>,
        action: Action,
        text: &str,
    ) -> Result<Vec<Consequence>, VerbError> {
        match action {
            Action::Start(plan) => {
                setting::check(changer.network.topology(), &plan.fault)?;
                if let Some((ending, lasting)) = self.start(&mut changer, plan.fault)?.zip(plan.lasting) {
                    self.planned.add(now + lasting, Action::End(ending), format!("end of {text}"));
                }
            }
            Action::End(Setting::Disarmed(rule)) => self.rules.disarm(Some(rule)),
            Action::End(setting) => _ = changer.set(setting),
        }
        Ok(changer.consequences)
    }

    /// Applies a fault, and gives what would end it.
    fn start(&mut self, changer: &mut Changer<'_>, fault: Fault) -> Result<Option<Setting>, VerbError> {
        let setting = match fault {
            Fault::Link(port, up) => Setting::State(port, if up { PortState::Active } else { PortState::Down }),
            Fault::Switch(switch, is_on) => Setting::Powered(switch, is_on),
            Fault::Degrade(end, left) => Setting::Abilities(end, left),
            Fault::Count(end, counter, amount) => {
                changer.network.count(end, counter, amount);
                return Ok(None);
            }
            Fault::CountInHardware(port, name, amount) => {
                changer.network.raise_hw_counter(port, name, amount);
                return Ok(None);
            }
            Fault::Netdev(port, vlan, change) => {
                let transition = Transition::of(changer.network.topology(), port, vlan, change);
                Setting::Netdevs(transition.map_err(|cause| VerbError::new(libc::EINVAL, cause))?)
            }
            Fault::Device(device, present) => Setting::Present(device, present),
            Fault::Lid(port, lid) => Setting::Lid(port, lid),
            Fault::Gid(id, index, gid) => {
                let port = changer.network.topology().port(id);
                let usual = if port.link == Link::Roce { GidType::RoceV2 } else { GidType::Ib };
                let kind = port.gid(index).map_or(usual, |old| old.kind);
                Setting::Gid(id, index, gid.map(|gid| GidEntry { gid, kind, vlan: None }))
            }
            Fault::Pkey(port, index, pkey) => Setting::Pkey(port, index, pkey),
            Fault::Crash(node) => Setting::Crashed(node, true),
            Fault::Boot(node) => Setting::Crashed(node, false),
            Fault::Partition(sides) => Setting::Parted(Partition(sides.map(FxHashSet::from_iter)), true),
            Fault::Rule(rule) => return Ok(Some(Setting::Disarmed(self.rules.arm(rule)))),
            Fault::Heal => {
                changer.network.heal();
                self.planned.forget_endings(|ending| matches!(ending, Setting::Parted(..)));
                return Ok(None);
            }
            Fault::Clear => {
                self.rules.disarm(None);
                self.planned.forget_starts();
                self.planned.forget_endings(|ending| matches!(ending, Setting::Disarmed(_)));
                return Ok(None);
            }
        };
        // The later of two faults on one thing decides when it ends, and the earlier what it returns to.
        let earlier = self.planned.forget_endings(|ending| ending.is_about_the_same_as(&setting));
        let old = changer.set(setting);
        Ok(Some(earlier.unwrap_or(old)))
    }
}
