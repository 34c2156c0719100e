//! Queue pairs.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use fabric::address::{Psn, Qpn};
use fabric::client::{Attachments, Context, QueuePair};
use fabric::control::{Call, CqId, Handle, Kind, NewQp, QpId, Reply, SrqId};
use fabric::topology::Features;
use fabric::verbs::{Access, AttrMask, QpAttrs, QpCaps, Transport, Verb};
use fabric::{VerbError, expect_reply, require, verb_error};

use super::object::{self, public};
use super::private::{self, QP_SIZE};
use super::work_requests::{self, Builder};
use super::{address, call};
use crate::ground::credentials::{self, CAP_NET_RAW};
use crate::sys::{self, ibv_context, ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr, ibv_qp_init_attr_ex};

pub struct Qp {
    pub builder: Builder,
    pub pair: QueuePair,
    signal_all: bool,
    /// The options of enhanced connection establishment.
    pub ece: AtomicU32,
}

public!(ibv_qp, "QP", [u64; QP_SIZE / 8], Qp);

fn caps_to(caps: QpCaps) -> ibv_qp_cap {
    let QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = caps;
    ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: `pd` is a live object of this driver; the caller lends `attr` for the call.
    unsafe { create_in(pd, attr, Door::Verbs) }
}

/// Which function a program has called. SRD is made only by EFA's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    Verbs,
    Efadv,
}

/// # Safety
/// As for `ibv_create_qp`, with a PD of this driver.
pub unsafe fn create_in(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr, door: Door) -> *mut ibv_qp {
    // SAFETY: the caller's promise.
    unsafe {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
        let comp_mask = sys::IBV_QP_INIT_ATTR_PD;
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask,
            pd,
            ..Default::default()
        };
        let qp = create_extended((*pd).context, &mut extended, door);
        (*attr).cap = extended.cap;
        qp
    }
}

/// Refuses what the extended attributes ask for beyond a PD, an XRC domain and `ibv_wr_*`.
///
/// # Safety
/// `attr` has the fields that its `comp_mask` names.
unsafe fn check_extensions(attr: *const ibv_qp_init_attr_ex) -> Result<(), VerbError> {
    use sys::{IBV_QP_INIT_ATTR_CREATE_FLAGS as FLAGS, IBV_QP_INIT_ATTR_MAX_TSO_HEADER as TSO};
    // SAFETY: the caller's promise.
    unsafe {
        let mask = (*attr).comp_mask;
        let known =
            sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_XRCD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS | FLAGS | TSO;
        require!(mask & !known == 0, EOPNOTSUPP, "the comp_mask bits {:#x} are not supported", mask & !known);
        require!(
            mask & FLAGS == 0 || (*attr).create_flags == 0,
            EOPNOTSUPP,
            "the create_flags {:#x} are not supported",
            (*attr).create_flags
        );
        require!(mask & TSO == 0 || (*attr).max_tso_header == 0, EOPNOTSUPP, "there is no TSO");
    }
    Ok(())
}

/// # Safety
/// `attr` has the fields that its `comp_mask` names, and its objects are live.
unsafe fn make(client: &Arc<Context>, qp: &mut ibv_qp, attr: *mut ibv_qp_init_attr_ex) -> Result<Qp, VerbError> {
    // SAFETY: the caller's promise.
    unsafe {
        let (qp_type, has) = ((*attr).qp_type, |bit: c_uint| (*attr).comp_mask & bit != 0);
        let transport = Transport::from_code(qp_type)
            .ok_or_else(|| verb_error!(EOPNOTSUPP, "QP type {qp_type} is not supported"))?;
        check_extensions(attr)?;
        let operations = if has(sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) { (*attr).send_ops_flags } else { 0 };
        let is_extended = has(sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        if is_extended {
            client.need(Features::EXTENDED_QP)?;
        }
        let builder = Builder::new(client, transport, operations)?;
        let mut attachments = Attachments::default();
        let domain = if transport == Transport::XrcRecv {
            require!(has(sys::IBV_QP_INIT_ATTR_XRCD), EINVAL, "an XRC_RECV QP needs an XRC domain");
            // librdmacm takes its own PD back from here.
            qp.pd = if has(sys::IBV_QP_INIT_ATTR_PD) { (*attr).pd } else { std::ptr::null_mut() };
            Handle::from(*object::required((*attr).xrcd)?.1)
        } else {
            require!(has(sys::IBV_QP_INIT_ATTR_PD), EINVAL, "comp_mask lacks IBV_QP_INIT_ATTR_PD");
            let (pd, domain) = object::required((*attr).pd)?;
            (qp.pd, qp.send_cq) = ((*attr).pd, (*attr).send_cq);
            if transport != Transport::XrcSend {
                (qp.recv_cq, qp.srq) = ((*attr).recv_cq, (*attr).srq);
            }
            attachments = Attachments {
                send_cq: object::optional(qp.send_cq).map(|(_, cq)| &cq.queue),
                recv_cq: object::optional(qp.recv_cq).map(|(_, cq)| &cq.queue),
                srq: object::optional(qp.srq).map(|(_, srq)| &srq.queue),
                pd: *domain,
            };
            Handle(pd.handle)
        };
        let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = (*attr).cap;
        let new = NewQp {
            transport,
            domain,
            send_cq: qp.send_cq.as_ref().map(|cq| CqId(cq.handle)),
            recv_cq: qp.recv_cq.as_ref().map(|cq| CqId(cq.handle)),
            srq: qp.srq.as_ref().map(|srq| SrqId(srq.handle)),
            caps: QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data },
            signal_all: (*attr).sq_sig_all != 0,
            opcodes: is_extended.then(|| work_requests::opcodes(operations)),
            cookie: object::cookie(qp),
            send_tag: Default::default(),
            receive_tag: Default::default(),
        };
        let pair = QueuePair::create(client, new, attachments)?;
        (*attr).cap = caps_to(pair.caps);
        (qp.qp_context, qp.qp_type, qp.handle, qp.qp_num) = ((*attr).qp_context, qp_type, pair.handle.0, pair.qpn.0);
        Ok(Qp { builder, pair, signal_all: new.signal_all, ece: AtomicU32::new(0) })
    }
}

pub unsafe extern "C" fn create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    unsafe { create_extended(context, attr, Door::Verbs) }
}

/// # Safety
/// As for `ibv_create_qp_ex`, with a context of this driver.
pub unsafe fn create_extended(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex, door: Door) -> *mut ibv_qp {
    // SAFETY: the caller's promise, and the object has room for an `ibv_qp_ex`.
    unsafe {
        let qp = call::create(context, Verb::CreateQp, |client, qp: &mut ibv_qp| {
            qp.context = context;
            let is_driver_type = (*attr).qp_type == sys::IBV_QPT_DRIVER;
            require!(is_driver_type || door == Door::Verbs, EINVAL, "efadv makes only QPs of type IBV_QPT_DRIVER");
            require!(!is_driver_type || door == Door::Efadv, EOPNOTSUPP, "only efadv makes QPs of type IBV_QPT_DRIVER");
            make(client, qp, attr)
        });
        if !qp.is_null() && (*attr).comp_mask & sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            work_requests::install(qp.cast());
            private::mark_extended(qp);
        }
        qp
    }
}

pub unsafe extern "C" fn open_qp(context: *mut ibv_context, attr: *mut sys::ibv_qp_open_attr) -> *mut ibv_qp {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        call::create(context, Verb::OpenQp, |client, qp: &mut ibv_qp| {
            let sys::ibv_qp_open_attr { comp_mask, qp_num, xrcd, qp_context, qp_type } = *attr;
            require!(
                comp_mask < sys::IBV_QP_OPEN_ATTR_RESERVED,
                EOPNOTSUPP,
                "comp_mask {comp_mask:#x} has unknown bits"
            );
            let needed = sys::IBV_QP_OPEN_ATTR_NUM | sys::IBV_QP_OPEN_ATTR_XRCD | sys::IBV_QP_OPEN_ATTR_TYPE;
            require!(comp_mask & needed == needed, EINVAL, "comp_mask needs the number, the XRC domain and the type");
            require!(qp_type == sys::IBV_QPT_XRC_RECV, EINVAL, "only an XRC_RECV QP can be opened");
            let pair = QueuePair::open(client, *object::required(xrcd)?.1, Qpn(qp_num), object::cookie(qp))?;
            (qp.context, qp.qp_context, qp.qp_type, qp.handle, qp.qp_num) =
                (context, qp_context, qp_type, pair.handle.0, qp_num);
            Ok(Qp {
                builder: Builder::new(client, Transport::XrcRecv, 0)?,
                pair,
                signal_all: false,
                ece: AtomicU32::new(0),
            })
        })
    }
}

/// Reads only what the mask names: the rest may be uninitialised.
fn attrs_from(attr: &ibv_qp_attr, mask: AttrMask) -> QpAttrs {
    let mut attrs = QpAttrs::default();
    macro_rules! read {
        ($($bit:ident: $field:ident = $value:expr;)+) => {$(
            if mask.contains(AttrMask::$bit) {
                attrs.$field = $value;
            }
        )+};
    }
    read! {
        STATE: state = attr.qp_state;
        CUR_STATE: cur_state = attr.cur_qp_state;
        EN_SQD_ASYNC_NOTIFY: notify_drained = attr.en_sqd_async_notify != 0;
        ACCESS_FLAGS: access = Access::from_caller(attr.qp_access_flags) - Access::RELAXED_ORDERING;
        PKEY_INDEX: pkey_index = attr.pkey_index;
        PORT: port = attr.port_num;
        QKEY: qkey = attr.qkey;
        AV: av = address::vector_from(&attr.ah_attr);
        PATH_MTU: path_mtu = attr.path_mtu;
        TIMEOUT: timeout = attr.timeout;
        RETRY_CNT: retry_cnt = attr.retry_cnt;
        RNR_RETRY: rnr_retry = attr.rnr_retry;
        RQ_PSN: rq_psn = Psn(attr.rq_psn);
        MAX_QP_RD_ATOMIC: max_rd_atomic = attr.max_rd_atomic;
        MIN_RNR_TIMER: min_rnr_timer = attr.min_rnr_timer;
        SQ_PSN: sq_psn = Psn(attr.sq_psn);
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = attr.max_dest_rd_atomic;
        PATH_MIG_STATE: path_mig_state = attr.path_mig_state;
        DEST_QPN: dest_qpn = Qpn(attr.dest_qp_num);
    }
    attrs
}

pub unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    let mask = AttrMask::from_bits_retain(mask as u32);
    // SAFETY: `qp` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        let (handle, pair) = (QpId((*qp).handle), &object::state(qp).pair);
        call::status((*qp).context, Verb::ModifyQp, Some(handle.into()), |_| {
            let privileged = mask.contains(AttrMask::QKEY) && credentials::has_capability(CAP_NET_RAW);
            pair.modify(handle, attrs_from(&*attr, mask), mask, privileged)
        })
    }
}

fn attrs_to(attrs: &QpAttrs, cap: ibv_qp_cap) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: attrs.state,
        cur_qp_state: attrs.cur_state,
        path_mtu: attrs.path_mtu,
        qkey: attrs.qkey,
        rq_psn: attrs.rq_psn.0,
        sq_psn: attrs.sq_psn.0,
        dest_qp_num: attrs.dest_qpn.0,
        qp_access_flags: attrs.access.bits(),
        cap,
        ah_attr: address::vector_to(&attrs.av),
        pkey_index: attrs.pkey_index,
        sq_draining: attrs.sq_draining.into(),
        max_rd_atomic: attrs.max_rd_atomic,
        max_dest_rd_atomic: attrs.max_dest_rd_atomic,
        min_rnr_timer: attrs.min_rnr_timer,
        port_num: attrs.port,
        timeout: attrs.timeout,
        retry_cnt: attrs.retry_cnt,
        rnr_retry: attrs.rnr_retry,
        ..Default::default()
    }
}

pub unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: `qp` is a live object of this driver; the caller lends `attr` and `init` for the call.
    // Programs from before `rate_limit` have no room for it.
    unsafe {
        let (handle, state) = (QpId((*qp).handle), object::state(qp));
        call::status((*qp).context, Verb::QueryQp, Some(handle.into()), |client| {
            require!(mask as c_uint & sys::IBV_QP_RATE_LIMIT == 0, EOPNOTSUPP, "there is no packet pacing");
            let cap = caps_to(state.pair.caps);
            let ours = attrs_to(&expect_reply!(client.call(Call::QueryQp(handle))?, Reply::QpAttrs)?, cap);
            attr.cast::<u8>()
                .copy_from_nonoverlapping((&raw const ours).cast(), std::mem::offset_of!(ibv_qp_attr, rate_limit));
            let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
            if !init.is_null() {
                init.write(ibv_qp_init_attr {
                    qp_context,
                    send_cq,
                    recv_cq,
                    srq,
                    cap,
                    qp_type,
                    sq_sig_all: state.signal_all.into(),
                });
            }
            Ok(())
        })
    }
}

/// Only the last bytes of a write are sure to land last, so no operation's data is in order throughout.
pub unsafe extern "C" fn query_qp_data_in_order(_qp: *mut ibv_qp, _opcode: sys::ibv_wr_opcode, _flags: u32) -> c_int {
    0
}

pub unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: `qp` is a live object of this driver.
    unsafe {
        call::destroy_with_events((*qp).context, qp, Kind::Qp, (*qp).handle, |client, events| {
            let counts = call::Acknowledgements {
                mutex: &raw mut (*qp).mutex,
                condition: &raw mut (*qp).cond,
                completion: None,
                asynchronous: &raw const (*qp).events_completed,
            };
            counts.wait(client, Kind::Qp, Qpn((*qp).qp_num), events);
        })
    }
}
