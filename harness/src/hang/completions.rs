//! Why the completions that one context waits for don't come.

use std::collections::{HashMap, HashSet};

use fabric::shm::Arming;
use fabric::survey::{ChannelUse, ContextUse, CqUse, QpUse, SendUse};

use super::{Cause, Wait, count, subject};

/// The work queues that complete on one CQ.
#[derive(Default)]
struct Feeders<'a> {
    senders: Vec<(&'a QpUse, &'a SendUse)>,
    receivers: Vec<&'a QpUse>,
}

/// The CQs on which a posted receive would complete.
pub fn fed_by_receives(context: &ContextUse) -> HashSet<u32> {
    let stocked: HashMap<_, _> =
        context.srqs.iter().filter(|srq| srq.fill.used != 0).map(|srq| (srq.handle, srq.cq)).collect();
    let has_receives = |qp: &&QpUse| {
        qp.receive.is_some_and(|fill| fill.used != 0) || qp.srq.is_some_and(|srq| stocked.contains_key(&srq))
    };
    context
        .qps
        .iter()
        .filter(has_receives)
        .filter_map(|qp| qp.recv_cq)
        .chain(stocked.values().flatten().copied())
        .collect()
}

/// What did not change in a context between two surveys.
pub struct Standstill<'a> {
    context: &'a ContextUse,
    /// The CQs that nothing has entered or left, nor their send queues.
    still: Vec<&'a CqUse>,
    /// Those of them that a thread found empty meanwhile.
    polled: HashSet<u32>,
    stalled: Vec<(&'a QpUse, &'a SendUse)>,
    feeders: HashMap<u32, Feeders<'a>>,
}

impl<'a> Standstill<'a> {
    pub fn new(before: &ContextUse, context: &'a ContextUse) -> Self {
        let sends: HashMap<_, _> = before.qps.iter().map(|qp| (qp.qpn, &qp.send)).collect();
        let (mut feeders, mut moving, mut stalled) = (HashMap::<_, Feeders<'_>>::new(), HashSet::new(), Vec::new());
        for qp in &context.qps {
            qp.recv_cq.into_iter().for_each(|cq| feeders.entry(cq).or_default().receivers.push(qp));
            let send = &qp.send;
            feeders.entry(send.cq).or_default().senders.push((qp, send));
            match sends.get(&qp.qpn) {
                Some(earlier) if (earlier.fill, earlier.unfinished) == (send.fill, send.unfinished) => {
                    stalled.extend(send.stall.as_ref().map(|_| (qp, send)));
                }
                _ => drop(moving.insert(send.cq)),
            }
        }
        let cqs: HashMap<_, _> = before.cqs.iter().map(|cq| (cq.handle, cq)).collect();
        let is_still = |cq: &&CqUse| {
            !moving.contains(&cq.handle)
                && cqs.get(&cq.handle).is_some_and(|it| (it.fill, it.channel) == (cq.fill, cq.channel))
        };
        let still: Vec<_> = context.cqs.iter().filter(is_still).collect();
        let polled =
            still.iter().filter(|cq| cq.empty_polls != cqs[&cq.handle].empty_polls).map(|cq| cq.handle).collect();
        Self { context, still, polled, stalled, feeders }
    }

    pub fn explain(&self, waits: &mut Vec<Wait>) {
        waits.extend(self.stalled.iter().filter_map(|(qp, send)| self.stall(qp, send)));
        let (full, empty): (Vec<&CqUse>, Vec<_>) = self.still.iter().partition(|cq| cq.fill.used != 0);
        let is_awaited =
            |cq: &&CqUse| self.polled.contains(&cq.handle) || cq.channel.is_some_and(|it| it.arming.is_some());
        let awaited: Vec<_> = empty.into_iter().filter(is_awaited).collect();
        // A program that waits for a message may well poll its other CQs meanwhile.
        let fed = fed_by_receives(self.context);
        let expects_message = awaited.iter().any(|cq| fed.contains(&cq.handle));
        waits.extend(awaited.iter().filter_map(|cq| self.awaited(cq, &full, expects_message)));
        // A thread that polls need not be asleep on a channel, and its line has named such a CQ.
        let doubt = |wait| if self.polled.is_empty() { wait } else { Wait { cause: Cause::Unpolled, ..wait } };
        let unpolled = full.iter().filter(|cq| self.polled.is_empty() || cq.channel.is_some());
        waits.extend(unpolled.map(|cq| doubt(self.unpolled(cq))));
    }

    fn about(&self, cq: &CqUse) -> String {
        subject(self.context, format_args!("cq {}", cq.handle))
    }

    fn stall(&self, qp: &QpUse, send: &SendUse) -> Option<Wait> {
        let stall = send.stall.as_ref()?;
        let (cause, awaited) =
            if stall.needs_receive { (Cause::NoReceive, "a receive (RNR)") } else { (Cause::NoAnswer, "an answer") };
        let (subject, posted) = (subject(self.context, format_args!("qp {}", qp.qpn)), stall.posted.after("; posted"));
        let poller = self.still.iter().find(|cq| cq.handle == send.cq && self.polled.contains(&cq.handle));
        let poller = poller.map(|cq| cq.polled.after("; its CQ is polled")).unwrap_or_default();
        Some(Wait {
            cause,
            line: format!("{subject}: {} waits for {awaited}: {}{posted}{poller}", stall.request, stall.cause),
        })
    }

    /// The receives that could complete on a CQ.
    fn receives(&self, cq: &CqUse, feeders: &Feeders<'_>) -> u32 {
        let shared: HashSet<_> = feeders.receivers.iter().filter_map(|qp| qp.srq).collect();
        let shared = self
            .context
            .srqs
            .iter()
            .filter(|srq| shared.contains(&srq.handle) || srq.cq == Some(cq.handle))
            .map(|srq| srq.fill);
        feeders.receivers.iter().filter_map(|qp| qp.receive).chain(shared).map(|fill| fill.used).sum()
    }

    /// An empty CQ that is polled or armed. `full` are the context's CQs whose completions nobody takes.
    fn awaited(&self, cq: &CqUse, full: &[&CqUse], expects_message: bool) -> Option<Wait> {
        let nothing = Feeders::default();
        let feeders = self.feeders.get(&cq.handle).unwrap_or(&nothing);
        if feeders.senders.iter().any(|(_, send)| send.unfinished != 0) {
            return None;
        }
        let (receives, is_polled) = (self.receives(cq, feeders), self.polled.contains(&cq.handle));
        let unsignalled = feeders.senders.iter().find(|(_, send)| send.unsignalled != 0).map(|(qp, send)| {
            let (requests, posted) = (count(send.unsignalled, "request"), send.last_post.after(", the last"));
            format!(
                "qp {} has only unsignalled requests, which give no completion: {requests} posted without IBV_SEND_SIGNALED{posted}",
                qp.qpn
            )
        });
        let elsewhere = full.first().filter(|_| is_polled).map(|other| {
            let created = other.created.after(", which was created");
            format!("another CQ has {}: cq {}{created}", count(other.fill.used, "unpolled completion"), other.handle)
        });
        let lost =
            feeders.receivers.iter().find_map(|qp| Some(format!("qp {}: {}", qp.qpn, qp.peer_trouble.as_ref()?)));
        let is_sure = is_polled && !expects_message;
        let cause = match (&unsignalled, &elsewhere, &lost) {
            (Some(_), ..) if is_sure => Cause::Unsignalled,
            (_, Some(_), _) if is_sure => Cause::OtherCq,
            (.., Some(_)) if receives != 0 => Cause::PeerLost,
            (Some(_), ..) => Cause::MaybeUnsignalled,
            (_, Some(_), _) => Cause::MaybeOtherCq,
            _ if receives == 0 => Cause::NothingPosted,
            _ => Cause::Idle,
        };
        let first = match receives {
            0 => (cause == Cause::NothingPosted).then(|| "nothing that would complete on it is posted".into()),
            _ => Some(format!("{} posted, and no message comes", count(receives, "receive"))),
        };
        let causes: Vec<_> = [first, unsignalled, elsewhere, lost].into_iter().flatten().collect();
        let (how, place) = match is_polled {
            true => ("polled in vain", cq.polled.after("; polled")),
            false => ("armed in vain", cq.created.after("; created")),
        };
        Some(Wait { cause, line: format!("{}: {how}: {}{place}", self.about(cq), causes.join("; ")) })
    }

    /// A CQ that has completions, in a context where nobody polls.
    fn unpolled(&self, cq: &CqUse) -> Wait {
        let (cause, why) = match cq.channel {
            None => (Cause::Unpolled, "nobody polls it".into()),
            Some(ChannelUse { is_unread: true, .. }) => (Cause::Unpolled, "nobody reads its completion channel".into()),
            Some(ChannelUse { arming: Some(Arming::Any), .. }) => (Cause::Unpolled, "nobody polls it".into()),
            Some(ChannelUse { arming: Some(Arming::Solicited), .. }) => (
                Cause::NotArmed,
                "no event comes: ibv_req_notify_cq armed it with solicited_only = 1, and what arrived is no error and \
                 was not sent with IBV_SEND_SOLICITED"
                    .into(),
            ),
            Some(ChannelUse { events, .. }) => {
                let since = if events == 0 { "was never called" } else { "was not called again after the last event" };
                (Cause::NotArmed, format!("no event comes: it is not armed, because ibv_req_notify_cq {since}"))
            }
        };
        let (completions, created) = (count(cq.fill.used, "unpolled completion"), cq.created.after("; created"));
        Wait { cause, line: format!("{}: has {completions}, and {why}{created}", self.about(cq)) }
    }
}
