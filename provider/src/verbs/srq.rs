//! Shared receive queues.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use fabric::client::SharedReceiveQueue;
use fabric::control::{Call, CqId, Kind, NewSrq, PdId, Reply, SrqId};
use fabric::verbs::Verb;
use fabric::{expect_reply, require};

use super::call;
use super::object::{self, public};
use crate::sys::{self, ibv_context, ibv_pd, ibv_srq, ibv_srq_attr};

pub struct Srq {
    pub queue: SharedReceiveQueue,
    xrc: bool,
}

public!(ibv_srq, "SRQ", ibv_srq, Srq);

pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, attr: *mut sys::ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: `pd` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        let (srq_context, comp_mask) = ((*attr).srq_context, sys::IBV_SRQ_INIT_ATTR_PD);
        let mut extended =
            sys::ibv_srq_init_attr_ex { srq_context, attr: (*attr).attr, comp_mask, pd, ..Default::default() };
        let srq = create_srq_ex((*pd).context, &mut extended);
        (*attr).attr = extended.attr;
        srq
    }
}

pub unsafe extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    attr: *mut sys::ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    // Fields that `comp_mask` does not name may lie past the caller's structure.
    unsafe {
        call::create(context, Verb::CreateSrq, |client, srq: &mut ibv_srq| {
            let has = |bit: c_uint| (*attr).comp_mask & bit != 0;
            let kind = if has(sys::IBV_SRQ_INIT_ATTR_TYPE) { (*attr).srq_type } else { sys::IBV_SRQT_BASIC };
            require!(
                kind <= sys::IBV_SRQT_XRC && (*attr).comp_mask < sys::IBV_SRQ_INIT_ATTR_TM,
                EOPNOTSUPP,
                "there is no tag matching"
            );
            require!(has(sys::IBV_SRQ_INIT_ATTR_PD), EINVAL, "comp_mask lacks IBV_SRQ_INIT_ATTR_PD");
            let (pd, _) = object::required((*attr).pd)?;
            let (mut xrc, mut queue) = (None, None);
            if kind == sys::IBV_SRQT_XRC {
                require!(
                    has(sys::IBV_SRQ_INIT_ATTR_XRCD) && has(sys::IBV_SRQ_INIT_ATTR_CQ),
                    EINVAL,
                    "an XRC SRQ needs an XRC domain and a CQ"
                );
                let (cq, state) = object::required((*attr).cq)?;
                (xrc, queue) =
                    (Some((*object::required((*attr).xrcd)?.1, CqId(cq.handle))), Some(Arc::clone(&state.queue)));
            }
            let ibv_srq_attr { max_wr, max_sge, .. } = (*attr).attr;
            let new =
                NewSrq { pd: PdId(pd.handle), max_wr, max_sge, xrc, cookie: object::cookie(srq), ..NewSrq::default() };
            let queue = SharedReceiveQueue::create(client, new, queue)?;
            ((*attr).attr.max_wr, (*attr).attr.max_sge) = (queue.max_wr, queue.max_sge);
            (srq.context, srq.srq_context, srq.pd, srq.handle) =
                (context, (*attr).srq_context, (*attr).pd, queue.handle.0);
            Ok(Srq { queue, xrc: xrc.is_some() })
        })
    }
}

pub unsafe extern "C" fn modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: c_int) -> c_int {
    let has = |bit: c_uint| mask as c_uint & bit != 0;
    // SAFETY: `srq` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        let handle = SrqId((*srq).handle);
        let (limit, max_wr) =
            (has(sys::IBV_SRQ_LIMIT).then(|| (*attr).srq_limit), has(sys::IBV_SRQ_MAX_WR).then(|| (*attr).max_wr));
        call::status((*srq).context, Verb::ModifySrq, Some(handle.into()), |client| {
            client.call(Call::ModifySrq { srq: handle, limit, max_wr }).map(drop)
        })
    }
}

pub unsafe extern "C" fn query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: `srq` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        let (handle, queue) = (SrqId((*srq).handle), &object::state(srq).queue);
        call::status((*srq).context, Verb::QuerySrq, Some(handle.into()), |client| {
            let srq_limit = expect_reply!(client.call(Call::QuerySrq(handle))?, Reply::SrqLimit)?;
            attr.write(ibv_srq_attr { max_wr: queue.max_wr, max_sge: queue.max_sge, srq_limit });
            Ok(())
        })
    }
}

pub unsafe extern "C" fn get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: `srq` is a live object of this driver; the caller lends `number` for the call.
    unsafe {
        let Srq { queue, xrc } = object::state(srq);
        call::status((*srq).context, Verb::QuerySrq, Some(queue.handle.into()), |_| {
            require!(*xrc, EOPNOTSUPP, "only an XRC SRQ has a number");
            number.write(queue.number);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: `srq` is a live object of this driver.
    unsafe {
        call::destroy_with_events((*srq).context, srq, Kind::Srq, (*srq).handle, |client, events| {
            let counts = call::Acknowledgements {
                mutex: &raw mut (*srq).mutex,
                condition: &raw mut (*srq).cond,
                completion: None,
                asynchronous: &raw const (*srq).events_completed,
            };
            counts.wait(client, Kind::Srq, (*srq).handle, events);
        })
    }
}
