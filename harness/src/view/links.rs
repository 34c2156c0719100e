//! Ties events together: a message to the end that it went to, and a request to its completion.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::trace::{Event, Trace};

/// The rdma_cm calls that send a message, each with the event that it raises at the other end.
const HANDSHAKE: [(&str, &str); 7] = [
    ("rdma_connect", "CONNECT_REQUEST"),
    ("rdma_accept", "CONNECT_RESPONSE"),
    ("rdma_accept", "ESTABLISHED"),
    ("rdma_establish", "ESTABLISHED"),
    ("rdma_reject", "REJECTED"),
    ("rdma_disconnect", "DISCONNECTED"),
    ("rdma_destroy_id", "DISCONNECTED"),
];

/// For each event, the other end of its message.
///
/// A line may name it. The first release's lines never do, but it ran a message's two halves in one step, so they are
/// neighbours in the trace.
pub(super) fn peers(trace: &Trace) -> Vec<Option<usize>> {
    let mut peers: Vec<_> = trace.events.iter().map(|event| trace.facts(event).peer).collect();
    let names_peers = peers.iter().any(Option::is_some);
    // The one receiver that each queue pair has been seen to reach. A datagram QP may have reached several.
    let mut receivers: FxHashMap<Option<usize>, Option<usize>> = FxHashMap::default();
    for (index, pair) in trace.events.windows(2).enumerate() {
        let [first, second] = [&pair[0], &pair[1]].map(|event| trace.facts(event));
        if first.end == second.end || peers[index].is_some() {
            continue;
        }
        if !names_peers && first.is_post() && second.is_receive() && second.cause.is_none() {
            peers[index] = second.end;
            let receiver = receivers.entry(first.end).or_insert(second.end);
            *receiver = receiver.filter(|&known| Some(known) == second.end);
        }
        // A call is recorded when it returns, so the event that it raised comes first.
        if HANDSHAKE.contains(&(&second.name, &first.name)) {
            peers[index] = second.end;
        }
    }
    for (peer, event) in peers.iter_mut().zip(&trace.events) {
        let facts = trace.facts(event);
        if peer.is_none() && facts.is_post() && !matches!(facts.detail.as_deref(), Some("LOCAL_INV" | "BIND_MW")) {
            *peer = receivers.get(&facts.end).copied().flatten();
        }
    }
    peers
}

/// For each event that completes a send request, the index of its `post_send`.
pub(super) fn posts(trace: &Trace) -> Vec<Option<usize>> {
    let mut outstanding: FxHashMap<(Option<usize>, u64), VecDeque<usize>> = FxHashMap::default();
    let post_of = |(index, event): (usize, &Event)| {
        let facts = trace.facts(event);
        let key = (facts.end, event.wr_id?);
        if facts.is_post() {
            let posts = outstanding.entry(key).or_default();
            // Programs reuse a wr_id. Only a request known to be signalled is sure of a completion of its own.
            if posts.back().is_some_and(|&last| !is_signalled(trace, &trace.events[last])) {
                posts.pop_back();
            }
            posts.push_back(index);
        } else if facts.kind == "completion" && !facts.is_receive() {
            let posts = outstanding.get_mut(&key)?;
            let post = posts.pop_front();
            if posts.is_empty() {
                outstanding.remove(&key);
            }
            return post;
        }
        None
    };
    trace.events.iter().enumerate().map(post_of).collect()
}

fn is_signalled(trace: &Trace, post: &Event) -> bool {
    let flags = trace.arguments(post).find(|(name, _)| name == "send_flags");
    flags.and_then(|(_, flags)| flags.as_str()).is_some_and(|flags| flags.contains("SIGNALED"))
}
