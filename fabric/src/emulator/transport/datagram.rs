//! Delivers datagrams, with their silent drops.

use std::time::{Duration, Instant};

use super::Turn;
use super::execute::{Awaited, Step};
use crate::address::Qpn;
use crate::engine::{Route, Sender, Stall};
use crate::ids::QpId;
use crate::shm::Posted;
use crate::tap::{Content, Frame};
use crate::topology::{Counter, End, Tally};
use crate::verbs::Work;

/// How long a reordered datagram waits for another to overtake it.
const HOLD: Duration = Duration::from_millis(10);

/// A datagram that a fault holds back.
pub struct Overtaken {
    work: Work,
    payload: Vec<u8>,
    due: Instant,
}

impl Turn<'_> {
    pub(super) fn send_datagram(&mut self, qp_id: QpId, sender: &Sender, request: &Posted<'_>, length: u64) -> Step {
        let (work, device) = (&request.work, self.objects.qp(qp_id).device);
        let recipients = if let Some(stalled) = &mut self.progress(qp_id).stalled {
            Ok(std::mem::take(&mut stalled.remaining))
        } else {
            let qp = self.objects.qp(qp_id);
            let av = self.objects.address_of(qp, work.destination).unwrap_or_default();
            self.count_sent(qp_id, av.dlid, length, 1);
            if av.is_multicast() {
                self.network.count(End::Host(qp.port()), Counter::MulticastXmitPackets, 1);
            }
            let is_lost = self.rules.loses(device);
            if !is_lost {
                self.capture_datagram(qp_id, sender, work);
            }
            if is_lost {
                Err("a fault was injected".into())
            } else if self.progress(qp_id).overtaken.is_none() && self.rules.reorders(device) {
                let late = Overtaken { work: *work, payload: self.queues.engine.capture(), due: self.now + HOLD };
                self.progress(qp_id).overtaken = Some(late);
                return self.complete(qp_id, sender, request, Ok((length, 1)));
            } else {
                self.objects.recipients(self.network, self.objects.qp(qp_id), work.destination)
            }
        };
        let (remaining, busy): (Vec<_>, Vec<_>) =
            self.deliver_datagram(qp_id, sender, work, recipients).into_iter().unzip();
        if let Some(route) = busy.first() {
            self.stall(qp_id, request, Awaited::Sender).0.remaining = remaining;
            return self.wait_for_sender(qp_id, request, Some(route));
        }
        self.complete(qp_id, sender, request, Ok((length, 1)));
        self.release_overtaken(qp_id, sender);
        Step::Finished
    }

    fn capture_datagram(&self, qp_id: QpId, sender: &Sender, work: &Work) {
        let qp = self.objects.qp(qp_id);
        let is_sent = self.queues.tap.is_on()
            && !self.network.topology().device(qp.device).is_efa()
            && self.network.check_up(qp.port()).is_ok();
        let Some(Ok(av)) = is_sent.then(|| self.objects.address_of(qp, work.destination)) else { return };
        let (psn, qkey, data) = (sender.queue.psn().0, work.qkey(qp.attrs.qkey), self.queues.engine.capture());
        let envelope = qp.envelope(self.network, &av, Qpn(work.destination.number));
        self.queues.tap.record(|| Frame { envelope, content: Content::Datagram { work: *work, psn, qkey, data } });
    }

    /// Delivers the engine's payload, and gives the recipients that another sender was busy with.
    fn deliver_datagram(
        &mut self,
        qp_id: QpId,
        sender: &Sender,
        work: &Work,
        recipients: Result<Vec<QpId>, String>,
    ) -> Vec<(QpId, Route)> {
        let mut busy = Vec::new();
        for responder in recipients
            .inspect_err(|cause| self.queues.journal.dropped(self.objects.subject(qp_id), work, cause))
            .unwrap_or_default()
        {
            if self.objects.find_qp(responder).is_none_or(|responder| !responder.state.receives()) {
                continue;
            }
            let route = match self.objects.open_route(self.network, qp_id, responder, work.destination) {
                Ok(route) => route,
                Err(unrouted) => {
                    self.queues.journal.dropped(self.objects.subject(qp_id), work, &unrouted.into_cause());
                    continue;
                }
            };
            match self.queues.engine.deliver(sender, &route, work, None) {
                Ok(()) => {
                    if self
                        .objects
                        .address_of(self.objects.qp(qp_id), work.destination)
                        .is_ok_and(|av| av.is_multicast())
                    {
                        let port = self.objects.qp(responder).port();
                        self.network.count(End::Host(port), Counter::MulticastRcvPackets, 1);
                    }
                    self.report_misuse(qp_id, work);
                    self.record_receive(responder, "");
                }
                Err(Stall::Busy) => busy.push((responder, route)),
                Err(stall) => {
                    self.tally(responder, Tally::NoReceive, (stall == Stall::NoReceive).into());
                    let cause = self.describe(stall, qp_id, responder);
                    self.record_receive(responder, &cause);
                    match stall.receive_status() {
                        Some(status) => {
                            _ = self.objects.fail_qp(responder, None, &format!("a receive ended with {status}"))
                        }
                        None => self.queues.journal.dropped(self.objects.subject(qp_id), work, &cause),
                    }
                }
            }
            self.hear_engine();
        }
        busy
    }

    fn release_overtaken(&mut self, qp_id: QpId, sender: &Sender) {
        let Some(late) = self.progress(qp_id).overtaken.take() else { return };
        self.queues.engine.restore(&late.payload);
        let recipients = self.objects.recipients(self.network, self.objects.qp(qp_id), late.work.destination);
        if !self.deliver_datagram(qp_id, sender, &late.work, recipients).is_empty() {
            self.progress(qp_id).overtaken = Some(Overtaken { due: self.now + HOLD, ..late });
        }
    }

    pub(super) fn release_overtaken_if_due(&mut self, qp_id: QpId, sender: &Sender) {
        let now = self.now;
        if self.progress(qp_id).overtaken.as_ref().is_some_and(|late| late.due <= now) {
            self.release_overtaken(qp_id, sender);
        }
        if let Some(due) = self.progress(qp_id).overtaken.as_ref().map(|late| late.due) {
            self.queues.wake_at(qp_id, due);
        }
    }
}
