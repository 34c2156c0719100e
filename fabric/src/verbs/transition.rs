//! The kernel's table of queue pair transitions.

use super::{AttrMask as M, QpState, Transport, flag_names};
use crate::{VerbError, require, verb_error};

/// The attributes that a transition requires, and those that it allows besides.
type Rule = (M, M);

const NONE: M = M::empty();
const PLACE: M = M::PKEY_INDEX.union(M::PORT);
const PEER: M = M::AV.union(M::PATH_MTU).union(M::DEST_QPN).union(M::RQ_PSN);
const RESPONDER: M = M::MAX_DEST_RD_ATOMIC.union(M::MIN_RNR_TIMER);
const REQUESTER: M = M::TIMEOUT.union(M::RETRY_CNT).union(M::RNR_RETRY).union(M::MAX_QP_RD_ATOMIC);
const PATH: M = M::ALT_PATH.union(M::ACCESS_FLAGS);
const LIVE: M = PATH.union(M::CUR_STATE).union(M::PATH_MIG_STATE);
const DRAINED: M = PATH.union(M::AV).union(M::PKEY_INDEX).union(M::PATH_MIG_STATE);

fn rule(from: QpState, to: QpState, transport: Transport) -> Option<Rule> {
    use QpState::*;
    use Transport::*;
    Some(match (from, to, transport) {
        (_, Reset, _) => (NONE, NONE),
        (Reset, Error, _) => return None,
        (_, Error, _) => (NONE, NONE),

        (Reset, Init, Ud | Srd) => (PLACE | M::QKEY, NONE),
        (Reset, Init, _) => (PLACE | M::ACCESS_FLAGS, NONE),
        (Init, Init, Ud | Srd) => (NONE, PLACE | M::QKEY),
        (Init, Init, _) => (NONE, PLACE | M::ACCESS_FLAGS),

        (Init, Rtr, Ud | Srd) => (NONE, M::PKEY_INDEX | M::QKEY),
        (Init, Rtr, Uc | XrcSend) => (PEER, PATH | M::PKEY_INDEX),
        (Init, Rtr, Rc | XrcRecv) => (PEER | RESPONDER, PATH | M::PKEY_INDEX),

        (Rtr, Rts, Ud) => (M::SQ_PSN, M::CUR_STATE | M::QKEY),
        (Rtr, Rts, Srd) => (M::SQ_PSN, M::CUR_STATE | M::QKEY | M::RNR_RETRY),
        (Rtr, Rts, Uc) => (M::SQ_PSN, LIVE),
        (Rtr, Rts, Rc) => (M::SQ_PSN | REQUESTER, LIVE | M::MIN_RNR_TIMER),
        (Rtr, Rts, XrcSend) => (M::SQ_PSN | REQUESTER, LIVE),
        (Rtr, Rts, XrcRecv) => (M::SQ_PSN | M::TIMEOUT, LIVE | M::MIN_RNR_TIMER),

        (Rts | Sqd | Sqe, Rts, Ud | Srd) => (NONE, M::CUR_STATE | M::QKEY),
        (Rts | Sqd, Rts, Uc | XrcSend) => (NONE, LIVE),
        (Rts | Sqd, Rts, Rc | XrcRecv) => (NONE, LIVE | M::MIN_RNR_TIMER),
        (Sqe, Rts, Uc) => (NONE, M::CUR_STATE | M::ACCESS_FLAGS),
        (Sqe, Rts, _) => (NONE, NONE),

        (Rts, Sqd, _) => (NONE, M::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd, Ud | Srd) => (NONE, M::PKEY_INDEX | M::QKEY),
        (Sqd, Sqd, Uc) => (NONE, DRAINED),
        (Sqd, Sqd, Rc) => (NONE, DRAINED | M::PORT | REQUESTER | RESPONDER),
        (Sqd, Sqd, XrcSend) => (NONE, DRAINED | M::PORT | REQUESTER),
        (Sqd, Sqd, XrcRecv) => (NONE, DRAINED | M::PORT | M::TIMEOUT | RESPONDER),
        _ => return None,
    })
}

/// Checks one step and its attribute mask.
pub fn check(from: QpState, to: QpState, transport: Transport, mask: M) -> Result<(), VerbError> {
    let (required, optional) =
        rule(from, to, transport).ok_or_else(|| verb_error!(EINVAL, "a QP can't go from {from} to {to}"))?;
    let missing = required - mask;
    require!(missing.is_empty(), EINVAL, "{from} to {to} on {transport} needs {} in the mask", flag_names(&missing));
    let extra = mask - required - optional - M::STATE;
    require!(extra.is_empty(), EINVAL, "{from} to {to} on {transport} does not take {}", flag_names(&extra));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_attribute_is_named() {
        let error = check(QpState::Init, QpState::Rtr, Transport::Rc, PEER | M::MIN_RNR_TIMER).unwrap_err();
        assert_eq!(error.to_string(), "EINVAL: INIT to RTR on RC needs MAX_DEST_RD_ATOMIC in the mask");
    }

    #[test]
    fn an_attribute_of_another_transport_is_refused() {
        let error = check(QpState::Init, QpState::Rtr, Transport::Uc, PEER | M::MIN_RNR_TIMER).unwrap_err();
        assert_eq!(error.to_string(), "EINVAL: INIT to RTR on UC does not take MIN_RNR_TIMER");
    }

    #[test]
    fn steps_can_not_be_skipped_or_repeated() {
        for (from, to) in
            [(QpState::Reset, QpState::Rtr), (QpState::Rtr, QpState::Rtr), (QpState::Reset, QpState::Error)]
        {
            assert!(check(from, to, Transport::Ud, M::STATE).is_err(), "{from} to {to}");
        }
    }
}
