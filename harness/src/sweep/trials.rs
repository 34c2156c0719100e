//! The faults that a sweep tries, from the census of a run without any.

use std::time::Duration;

use fabric::cm;
use fabric::fault::{CmCall, Injected, Occasion};
use fabric::topology::Topology;
use fabric::verbs::Verb;

use crate::supervisor::{Calls, Located};

/// One run with one fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trial {
    /// In the words of `fakeverbs fault`.
    pub fault: String,
    /// The same without its number.
    pub kind: String,
    /// Where it would have struck the first run.
    pub aim: Located,
    /// How long the fault itself keeps a correct program waiting.
    pub delay: Duration,
    /// A program can't get rid of an object whose destructor fails, so what it then frees is no misuse.
    pub excuses_misuse: bool,
}

/// The trials for `calls`: up to `samples` for each place and fault, spread from its first occasion to its last.
pub fn trials(calls: &[Calls], topology: &Topology, samples: usize) -> Vec<Trial> {
    let mut trials = Vec::new();
    for Calls { place, located } in calls {
        for (kind, delay) in faults(place.occasion, &topology.node(place.node).name) {
            trials.extend(spread(&place.numbers, samples).map(|nth| Trial {
                fault: format!("{kind} --nth {nth}"),
                kind: kind.clone(),
                aim: located.clone(),
                delay,
                excuses_misuse: is_teardown(place.occasion),
            }));
        }
    }
    trials
}

fn spread(numbers: &[u64], samples: usize) -> impl Iterator<Item = u64> {
    let samples = samples.min(numbers.len());
    (0..samples).map(move |sample| numbers[sample * (numbers.len() - 1) / (samples - 1).max(1)])
}

fn faults(occasion: Occasion, node: &str) -> Vec<(String, Duration)> {
    let at_once = |words| vec![(words, Duration::ZERO)];
    match occasion {
        Occasion::Verb(verb) => at_once(format!("fail-verb {node} {verb} {}", verb_errno(verb))),
        Occasion::CmCall(call) => at_once(format!("fail-verb {node} {call} {}", cm_errno(call))),
        Occasion::Request => at_once(format!("fail-request {node} RETRY_EXC_ERR")),
        Occasion::Handshake(step) => {
            let faults = Injected::ALL.iter().filter(|fault| fault.steps().contains(&step));
            let delay = |fault| if fault == Injected::Timeout { cm::SILENCE } else { Duration::ZERO };
            faults.map(|&fault| (format!("{fault} {node} --at {step}"), delay(fault))).collect()
        }
    }
}

fn is_destructor(verb: Verb) -> bool {
    ["destroy_", "dealloc_", "dereg_", "free_", "close_", "detach_"].iter().any(|start| verb.name().starts_with(start))
}

fn is_teardown(occasion: Occasion) -> bool {
    match occasion {
        Occasion::Verb(verb) => is_destructor(verb) || verb == Verb::ModifyQp,
        Occasion::CmCall(call) => call == CmCall::Disconnect,
        _ => false,
    }
}

/// How the verb fails on a card: for lack of memory or room, or because the device has failed.
fn verb_errno(verb: Verb) -> &'static str {
    let only_asks = verb.name().starts_with("query_") || matches!(verb, Verb::PollCq | Verb::ReqNotifyCq);
    if only_asks || is_destructor(verb) { "EIO" } else { "ENOMEM" }
}

fn cm_errno(call: CmCall) -> &'static str {
    match call {
        CmCall::CreateEventChannel => "EMFILE",
        CmCall::BindAddr | CmCall::Listen => "EADDRINUSE",
        CmCall::GetCmEvent => "EINTR",
        CmCall::Accept | CmCall::Establish | CmCall::Disconnect | CmCall::Reject | CmCall::InitQpAttr => "EINVAL",
        _ => "ENOMEM",
    }
}

#[cfg(test)]
mod tests {
    use fabric::fault::{self, Step};

    use super::*;

    #[test]
    fn samples_reach_from_the_first_call_to_the_last() {
        let numbers: Vec<_> = (11..=19).collect();
        let spread = |samples| spread(&numbers, samples).collect::<Vec<_>>();
        assert_eq!([spread(1), spread(3), spread(100)], [vec![11], vec![11, 15, 19], numbers.clone()]);
    }

    #[test]
    fn every_occasion_has_faults_that_can_be_typed() {
        let topology = fabric::topology_file::load("ib-pair").unwrap();
        let verbs = Verb::ALL.iter().copied().map(Occasion::Verb);
        let calls = CmCall::ALL.iter().copied().map(Occasion::CmCall);
        for occasion in
            verbs.chain(calls).chain(Step::ALL.iter().copied().map(Occasion::Handshake)).chain([Occasion::Request])
        {
            let faults = faults(occasion, "node2");
            assert!(!faults.is_empty(), "{occasion:?}");
            faults.iter().for_each(|(words, _)| drop(fault::parse(&fault::split(words), &topology).unwrap()));
        }
    }
}
