//! What the transport adds to the ports' `hw_counters`.

use super::Turn;
use crate::ids::QpId;
use crate::packets::Incident;
use crate::topology::Tally;
use crate::verbs::WcStatus;

impl Turn<'_> {
    pub(super) fn tally(&self, qp_id: QpId, tally: Tally, times: u64) {
        self.objects.find_qp(qp_id).inspect(|qp| self.network.tally(qp.port(), tally, times));
    }

    pub(super) fn tally_send(&self, qp_id: QpId, status: WcStatus) {
        let particular = match status {
            WcStatus::Success => return,
            WcStatus::Flushed => Some(Tally::SendFlushed),
            WcStatus::RemoteAccess => Some(Tally::HeardAccessError),
            WcStatus::RemoteInvalidRequest => Some(Tally::HeardInvalidRequest),
            WcStatus::RetryExceeded => Some(Tally::RetriesExceeded),
            WcStatus::RnrRetryExceeded => Some(Tally::RnrRetriesExceeded),
            _ => None,
        };
        particular.into_iter().chain([Tally::SendFailed]).for_each(|tally| self.tally(qp_id, tally, 1));
    }

    pub(super) fn tally_receive(&self, qp_id: QpId, status: WcStatus) {
        let particular = match status {
            WcStatus::Success => return,
            WcStatus::Flushed => Some(Tally::ReceiveFlushed),
            WcStatus::LocalLength => Some(Tally::ReceiveTooShort),
            _ => None,
        };
        particular.into_iter().chain([Tally::ReceiveFailed]).for_each(|tally| self.tally(qp_id, tally, 1));
    }

    pub(super) fn tally_incident(&self, requester: QpId, responder: Option<QpId>, incident: Incident) {
        let (own, theirs) = match incident {
            Incident::Duplicate => (None, Some(Tally::Duplicate)),
            Incident::OutOfSequence => (None, Some(Tally::OutOfSequence)),
            Incident::NoReceive => (Some(Tally::HeardRnrNak), Some(Tally::NoReceive)),
            Incident::SequenceNak => (Some(Tally::HeardSequenceNak), None),
            Incident::ImpliedNak => (Some(Tally::ImpliedNak), None),
            Incident::AckTimeout => (Some(Tally::AckTimeout), None),
        };
        for (qp_id, tally) in own.map(|own| (requester, own)).into_iter().chain(responder.zip(theirs)) {
            self.tally(qp_id, tally, 1);
        }
    }
}
