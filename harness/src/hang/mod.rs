//! Who waits for what, from two surveys of a fabric between which it did not move.

mod completions;
mod live;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use fabric::survey::{Awaiting, ContextUse, Handshake, Release, Survey, WaitingDestroy};
use fabric::verbs::QpState;

use self::completions::Standstill;
pub use self::live::{Hang, observe};

/// The waits of one kind that are spelled out. The rest are counted.
const SHOWN: usize = 8;

/// Why something waits, likeliest cause of a hang first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Unsignalled,
    OtherCq,
    NotArmed,
    Unacknowledged,
    NoReceive,
    NoAnswer,
    Handshake,
    // A correct program that is idle can look like any of the rest.
    PeerLost,
    MaybeUnsignalled,
    MaybeOtherCq,
    NothingPosted,
    Unpolled,
    Idle,
}

/// Which waits to report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those that look like a mistake.
    Suspects,
    /// Ordinary waits too, for a run that is known to take too long.
    All,
}

struct Wait {
    cause: Cause,
    line: String,
}

/// A line for each wait that lasted from `before` until `after`. Call sites are still markers.
fn report(before: &Survey, after: &Survey, scope: Scope) -> Vec<String> {
    let earlier: HashMap<_, _> = before.contexts.iter().map(|context| (context.id, context)).collect();
    let mut waits = Vec::new();
    for context in &after.contexts {
        let Some(earlier) = earlier.get(&context.id) else { continue };
        Standstill::new(earlier, context).explain(&mut waits);
        let lasting = context.destroys.iter().filter(|destroy| earlier.destroys.contains(destroy));
        waits.extend(lasting.map(|destroy| waiting_destroy(context, destroy)));
    }
    waits.extend(after.handshakes.iter().filter(|it| before.handshakes.contains(it)).map(handshake));
    waits.extend(after.releases.iter().filter(|it| before.releases.contains(it)).map(release));
    waits.retain(|wait| scope == Scope::All || wait.cause <= Cause::Handshake);
    waits.sort_by_key(|wait| wait.cause);
    let mut lines: Vec<_> = waits.chunk_by(|a, b| a.cause == b.cause).flat_map(abridge).collect();
    if lines.is_empty() && scope == Scope::All {
        lines.push(no_wait(before, after).into());
    }
    lines
}

/// Whether a second survey could show a suspect. If not, nobody needs to wait for one.
fn may_have_suspects(survey: &Survey) -> bool {
    let mut polled = survey.clone();
    for context in &mut polled.contexts {
        let fed = completions::fed_by_receives(context);
        let could_starve = context.cqs.iter_mut().filter(|cq| cq.fill.used == 0 && !fed.contains(&cq.handle));
        could_starve.for_each(|cq| cq.empty_polls += 1);
    }
    [&polled, survey].into_iter().any(|after| !report(survey, after, Scope::Suspects).is_empty())
}

/// Whether nothing in the fabric has got further than waiting for its first peer.
fn is_uncalled(survey: &Survey) -> bool {
    let mut qps = survey.contexts.iter().flat_map(|context| &context.qps);
    qps.all(|qp| qp.state <= QpState::Init) && survey.handshakes.iter().all(|it| it.awaiting == Awaiting::Request)
}

fn abridge(waits: &[Wait]) -> Vec<String> {
    let more =
        waits.len().checked_sub(SHOWN).filter(|more| *more != 0).map(|more| format!("and {more} more like these"));
    waits.iter().take(SHOWN).map(|wait| wait.line.clone()).chain(more).collect()
}

fn no_wait(before: &Survey, after: &Survey) -> &'static str {
    let progress = |survey: &Survey| {
        let queues = |context: &ContextUse| {
            let sends = context.qps.iter().map(|qp| qp.send.fill);
            sends.chain(context.cqs.iter().map(|cq| cq.fill)).collect::<Vec<_>>()
        };
        survey.contexts.iter().map(queues).collect::<Vec<_>>()
    };
    if after.contexts.is_empty() {
        "no RDMA device is open, so the command waits for something else"
    } else if progress(before) != progress(after) {
        "requests still complete, so the command may only need more time"
    } else {
        "nothing waits for a completion or a connection; the command computes, watches memory or waits for something else"
    }
}

fn subject(context: &ContextUse, object: impl std::fmt::Display) -> String {
    format!("{}/{} {object} of process {}", context.node, context.device, context.pid)
}

fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn waiting_destroy(context: &ContextUse, destroy: &WaitingDestroy) -> Wait {
    let kinds = [
        (destroy.completion_events, "completion event", "ibv_ack_cq_events"),
        (destroy.async_events, "asynchronous event", "ibv_ack_async_event"),
    ];
    let owed = kinds.into_iter().filter(|(number, ..)| *number != 0);
    let owed: Vec<_> = owed
        .map(|(number, noun, verb)| format!("{} (see {verb})", count(number, &format!("unacknowledged {noun}"))))
        .collect();
    let (subject, called) = (subject(context, &destroy.object), destroy.called.after("; called"));
    Wait {
        cause: Cause::Unacknowledged,
        line: format!("{subject}: ibv_{} waits for {}{called}", destroy.verb, owed.join(" and ")),
    }
}

fn handshake(Handshake { node, pid, id, awaiting, words, called }: &Handshake) -> Wait {
    let cause = match awaiting {
        Awaiting::Answer => Cause::Handshake,
        Awaiting::Nothing => Cause::PeerLost,
        Awaiting::Request => Cause::Idle,
    };
    Wait { cause, line: format!("{node} cm_id {id} of process {pid}: {words}{}", called.after("; last used")) }
}

fn release(Release { node, pid, id, called, .. }: &Release) -> Wait {
    let what = "rdma_destroy_id waits for an unacknowledged event (see rdma_ack_cm_event)";
    let line = format!("{node} cm_id {id} of process {pid}: {what}{}", called.after("; called"));
    Wait { cause: Cause::Unacknowledged, line }
}
