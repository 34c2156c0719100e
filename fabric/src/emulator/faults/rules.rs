//! The armed faults that strike single verbs, requests, datagrams and connections.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::VerbError;
use crate::emulator::journal::Sites;
use crate::fault::{Census, CmCall, Effect, Injected, Mishap, Occasion, Place, Rule, Step, Trigger};
use crate::site::CallSite;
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

/// The call that a rule has struck.
pub struct Strike {
    pub pid: u32,
    pub site: CallSite,
}

pub struct Rules {
    sites: Sites,
    census: Option<Census>,
    first_strike: Option<Strike>,
    seed: u64,
    armed: Vec<Armed>,
    ever_armed: u64,
    random_rules: u64,
}

fn failure(errno: i32) -> Result<(), VerbError> {
    Err(VerbError::new(errno, "a fault was injected"))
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
    pub fn new(seed: u64, sites: Sites, takes_census: bool) -> Self {
        let census = takes_census.then(Census::default);
        Self { sites, census, first_strike: None, seed, armed: Vec::new(), ever_armed: 0, random_rules: 0 }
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

    pub fn first_strike(&self) -> Option<&Strike> {
        self.first_strike.as_ref()
    }

    pub fn into_places(self) -> Vec<Place> {
        self.census.map(Census::into_places).unwrap_or_default()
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
        let counted = Verb::ALL.iter().copied().filter(|_| self.census.is_some());
        counted.chain(self.armed.iter().filter_map(|armed| match armed.rule.effect {
            Effect::FailVerb(verb, _) => Some(verb),
            Effect::FailRequest(_) | Effect::Loss | Effect::Reorder | Effect::Packet(_) | Effect::Delay(_) => {
                Some(Verb::PostSend)
            }
            Effect::Connection(..) | Effect::FailCmCall(..) => None,
        }))
    }

    /// Counts an occasion for each rule that `select` takes, and gives what the first that strikes does.
    fn strike<T>(&mut self, node: NodeId, device: Option<usize>, select: impl Fn(Effect) -> Option<T>) -> Option<T> {
        let mut first = None;
        for armed in self.armed.iter_mut().filter(|armed| armed.rule.scope.covers(node, device)) {
            let struck = select(armed.rule.effect).filter(|_| armed.strikes(self.seed, node));
            first = first.or(struck);
        }
        if first.is_some() && self.first_strike.is_none() {
            self.first_strike = Some(Strike { pid: self.sites.process(), site: self.sites.current() });
        }
        first
    }

    fn count(&mut self, node: NodeId, occasion: Occasion) {
        if let Some(census) = &mut self.census {
            census.count(node, occasion, &self.sites.current());
        }
    }

    fn strike_device<T>(&mut self, device: DeviceId, select: impl Fn(Effect) -> Option<T>) -> Option<T> {
        self.strike(device.node, Some(device.index), select)
    }

    pub fn fail_verb(&mut self, device: DeviceId, verb: Verb) -> Result<(), VerbError> {
        self.count(device.node, Occasion::Verb(verb));
        let select =
            |effect| if let Effect::FailVerb(named, errno) = effect { (named == verb).then_some(errno) } else { None };
        self.strike_device(device, select).map_or(Ok(()), failure)
    }

    pub fn fail_cm_call(&mut self, node: NodeId, call: CmCall) -> Result<(), VerbError> {
        self.count(node, Occasion::CmCall(call));
        let select = |effect| {
            if let Effect::FailCmCall(named, errno) = effect { (named == call).then_some(errno) } else { None }
        };
        self.strike(node, None, select).map_or(Ok(()), failure)
    }

    pub fn fail_request(&mut self, device: DeviceId) -> Option<WcStatus> {
        self.count(device.node, Occasion::Request);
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

    /// What becomes of a reliable packet that a device sends.
    pub fn mishap(&mut self, device: DeviceId) -> Option<Mishap> {
        self.strike_device(device, |effect| if let Effect::Packet(mishap) = effect { Some(mishap) } else { None })
    }

    pub fn strikes_packets(&self) -> bool {
        self.armed.iter().any(|armed| matches!(armed.rule.effect, Effect::Packet(_)))
    }

    /// Whether each request must come to the head of its queue, to be counted, failed or delayed there.
    pub fn strikes_requests(&self) -> bool {
        let is_for_requests = |armed: &Armed| matches!(armed.rule.effect, Effect::FailRequest(_) | Effect::Delay(_));
        self.census.is_some() || self.armed.iter().any(is_for_requests)
    }

    pub fn connection_fault(&mut self, node: NodeId, step: Step) -> Option<Injected> {
        self.count(node, Occasion::Handshake(step));
        self.strike(node, None, |effect| {
            if let Effect::Connection(fault, at) = effect { (at == step).then_some(fault) } else { None }
        })
    }
}
