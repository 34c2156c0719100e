//! Extended completion queues.

use std::ffi::{c_int, c_uint};

use fabric::client::lock;
use fabric::control::{NewCq, PdId};
use fabric::require;
use fabric::topology::Features;
use fabric::verbs::{Completion, Verb, device_clock};

use super::cq::Cq;
use super::{call, cq, object};
use crate::sys::{self, ibv_context, ibv_cq, ibv_cq_ex, newer};

/// # Safety
/// `cq` is live, and stays so while the result is used.
#[inline]
unsafe fn state(cq: *mut ibv_cq_ex) -> &'static Cq {
    // SAFETY: the caller's promise; the plain structure is a prefix of the extended one.
    unsafe { object::state(cq.cast::<ibv_cq>()) }
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut sys::ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    const TIMESTAMPS: u32 =
        sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    // Fields that `comp_mask` does not name may lie past the caller's structure.
    unsafe {
        let cq = call::create(context, Verb::CreateCq, |client, cq: &mut ibv_cq| {
            client.need(Features::EXTENDED_CQ)?;
            let (comp_mask, wc_flags) = ((*attr).comp_mask, (*attr).wc_flags);
            let known = sys::IBV_CQ_INIT_ATTR_MASK_FLAGS | newer::IBV_CQ_INIT_ATTR_MASK_PD;
            require!(comp_mask & !known == 0, EINVAL, "comp_mask {comp_mask:#x} has unknown bits");
            let unsupported = wc_flags & !u64::from(sys::IBV_WC_STANDARD_FLAGS | TIMESTAMPS);
            require!(unsupported == 0, EOPNOTSUPP, "the wc_flags {unsupported:#x} are not supported");
            if wc_flags & u64::from(TIMESTAMPS) != 0 {
                client.need(Features::CLOCK)?;
            }
            let flags = if comp_mask & sys::IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 { 0 } else { (*attr).flags };
            require!(
                flags & !sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0,
                EOPNOTSUPP,
                "of the flags, only SINGLE_THREADED is supported"
            );
            let parent = (comp_mask & newer::IBV_CQ_INIT_ATTR_MASK_PD != 0)
                .then(|| object::required(*newer::parent_domain(attr)));
            let new = NewCq {
                entries: (*attr).cqe,
                vector: (*attr).comp_vector,
                timestamps: wc_flags & u64::from(TIMESTAMPS) != 0,
                parent_domain: parent.transpose()?.map(|(pd, _)| PdId(pd.handle)),
                ..NewCq::default()
            };
            cq::make(client, cq, new, (*attr).channel)
        });
        if let Some(cq) = cq.cast::<ibv_cq_ex>().as_mut() {
            install(cq);
        }
        cq.cast()
    }
}

fn install(cq: &mut ibv_cq_ex) {
    macro_rules! readers {
        ($($name:ident -> $result:ty = |$current:ident| $value:expr;)+) => {$(
            unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $result {
                // SAFETY: `cq` is a live object of this driver.
                let $current = unsafe { state(cq) }.cursor.current.get();
                $value
            }
            cq.$name = Some($name);
        )+};
    }
    readers! {
        read_opcode -> sys::ibv_wc_opcode = |current| current.opcode as _;
        read_vendor_err -> u32 = |current| current.vendor_err.into();
        read_byte_len -> u32 = |current| current.byte_len;
        read_imm_data -> u32 = |current| current.immediate;
        read_qp_num -> u32 = |current| current.qpn.0;
        read_src_qp -> u32 = |current| current.source_qpn.0;
        read_wc_flags -> c_uint = |current| current.flags.bits().into();
        read_slid -> u32 = |current| current.slid.0.into();
        read_sl -> u8 = |current| current.sl;
        read_dlid_path_bits -> u8 = |current| current.dlid_path_bits;
        read_completion_ts -> u64 = |current| current.timestamp;
        read_completion_wallclock_ns -> u64 = |current| wall_clock(current.timestamp);
    }
    cq.start_poll = Some(start_poll);
    cq.next_poll = Some(next_poll);
    cq.end_poll = Some(end_poll);
}

fn wall_clock(timestamp: u64) -> u64 {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    now.wrapping_sub(device_clock().wrapping_sub(timestamp))
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut sys::ibv_poll_cq_attr) -> c_int {
    // SAFETY: `cq` is a live object of this driver; the caller lends `attr` for the call.
    // `held` is this thread's while it has the turn, and `end_poll` gives that up.
    unsafe {
        if attr.as_ref().is_some_and(|attr| attr.comp_mask != 0) {
            return libc::EINVAL;
        }
        let cursor = &state(cq).cursor;
        let turn = lock(&cursor.turn);
        let result = next_poll(cq);
        if result == 0 {
            *cursor.held.get() = Some(turn);
        }
        result
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: `cq` is a live object of this driver.
    // This thread has the turn.
    unsafe {
        let Cq { queue, cursor, .. } = state(cq);
        let store = |_, completion: &Completion| {
            cursor.current.set(*completion);
            ((*cq).wr_id, (*cq).status) = (completion.wr_id, completion.status as _);
        };
        match call::quick((*cq).context, Verb::PollCq, Some(queue.handle.into()), |_| queue.poll(1, store)) {
            Ok(0) => libc::ENOENT,
            Ok(_) => 0,
            Err(errno) => errno,
        }
    }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: `cq` is a live object of this driver.
    // This thread has the turn, and is done with `held` before the guard drops.
    drop(unsafe { (*state(cq).cursor.held.get()).take() });
}
