//! The armed faults that strike single verbs, requests, datagrams and connections.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::VerbError;
use crate::fault::Injected;
use crate::fault::{Effect, Rule, Trigger};
use crate::topology::{DeviceId, NodeId};
use crate::verbs::{Verb, WcStatus};

/// Names an armed rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleId(u64);

struct Armed {
    id: RuleId,
    rule: Rule,
    occasions: u64,
    /// Its place among the random rules, so that arming a rule of another kind does not change its dice.
    stream: u64,
    /// A stream for each node, so that how the nodes interleave does not change what each one gets.
    dice: FxHashMap<NodeId, fastrand::Rng>,
}

pub struct Rules {
    seed: u64,
    armed: Vec<Armed>,
    ever_armed: u64,
    random_rules: u64,
}

impl Armed {
    fn strikes(&mut self, seed: u64, node: NodeId) -> bool {
        self.occasions += 1;
        match self.rule.trigger {
            Trigger::Always => true,
            Trigger::Nth(nth) => self.occasions == nth,
            Trigger::Chance(rate) => {
                let stream = fastrand::Rng::with_seed(seed).u64(..)
                    ^ (self.stream << 32 | node.0 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                self.dice.entry(node).or_insert_with(|| fastrand::Rng::with_seed(stream)).f64() < rate
            }
        }
    }
}

impl Rules {
    pub fn new(seed: u64) -> Self {
        Self { seed, armed: Vec::new(), ever_armed: 0, random_rules: 0 }
    }

    pub fn arm(&mut self, rule: Rule) -> RuleId {
        self.ever_armed += 1;
        self.random_rules += u64::from(matches!(rule.trigger, Trigger::Chance(_)));
        let id = RuleId(self.ever_armed);
        self.armed.push(Armed { id, rule, occasions: 0, stream: self.random_rules, dice: FxHashMap::default() });
        id
    }

    /// Disarms one rule, or all.
    pub fn disarm(&mut self, id: Option<RuleId>) {
        self.armed.retain(|armed| id.is_some_and(|id| id != armed.id));
    }

    pub fn used_chance(&self) -> bool {
        self.random_rules != 0
    }

    /// Drops the `--nth` rules that have struck, which would keep programs off the fast path. True if there were any.
    pub fn take_spent(&mut self) -> bool {
        let is_spent = |armed: &mut Armed| matches!(armed.rule.trigger, Trigger::Nth(nth) if armed.occasions >= nth);
        self.armed.extract_if(.., is_spent).count() != 0
    }

    /// The verbs that the supervisor must hear of for the rules to work.
    pub fn watched(&self) -> impl Iterator<Item = Verb> {
        self.armed.iter().filter_map(|armed| match armed.rule.effect {
            Effect::FailVerb(verb, _) => Some(verb),
            Effect::FailRequest(_) | Effect::Loss | Effect::Reorder | Effect::Delay(_) => Some(Verb::PostSend),
            Effect::Connection(_) => None,
        })
    }

    /// Counts an occasion for each rule that `select` takes, and gives what the first that strikes does.
    fn strike<T>(&mut self, node: NodeId, device: Option<usize>, select: impl Fn(Effect) -> Option<T>) -> Option<T> {
        let mut first = None;
        for armed in self.armed.iter_mut().filter(|armed| armed.rule.scope.covers(node, device)) {
            let struck = select(armed.rule.effect).filter(|_| armed.strikes(self.seed, node));
            first = first.or(struck);
        }
        first
    }

    fn strike_device<T>(&mut self, device: DeviceId, select: impl Fn(Effect) -> Option<T>) -> Option<T> {
        self.strike(device.node, Some(device.index), select)
    }

    pub fn fail_verb(&mut self, device: DeviceId, verb: Verb) -> Result<(), VerbError> {
        let select =
            |effect| if let Effect::FailVerb(named, errno) = effect { (named == verb).then_some(errno) } else { None };
        self.strike_device(device, select).map_or(Ok(()), |errno| Err(VerbError::new(errno, "a fault was injected")))
    }

    pub fn fail_request(&mut self, device: DeviceId) -> Option<WcStatus> {
        self.strike_device(device, |effect| if let Effect::FailRequest(status) = effect { Some(status) } else { None })
    }

    pub fn delay(&mut self, device: DeviceId) -> Option<Duration> {
        self.strike_device(device, |effect| if let Effect::Delay(delay) = effect { Some(delay) } else { None })
    }

    pub fn loses(&mut self, device: DeviceId) -> bool {
        self.strike_device(device, |effect| (effect == Effect::Loss).then_some(())).is_some()
    }

    pub fn reorders(&mut self, device: DeviceId) -> bool {
        self.strike_device(device, |effect| (effect == Effect::Reorder).then_some(())).is_some()
    }

    pub fn connection_fault(&mut self, node: NodeId) -> Option<Injected> {
        self.strike(node, None, |effect| if let Effect::Connection(fault) = effect { Some(fault) } else { None })
    }
}
