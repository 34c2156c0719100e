//! Completion queues.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use fabric::VerbError;
use fabric::client::{CompletionQueue, Context, lock};
use fabric::control::{CqId, Kind, NewCq};
use fabric::shm::Arming;
use fabric::topology::Features;
use fabric::verbs::{Completion, Verb, WcOpcode, WcStatus};

use super::call;
use super::cursor::Cursor;
use super::object::{self, public};
use crate::sys::{self, ibv_context, ibv_cq};

pub struct Cq {
    pub queue: Arc<CompletionQueue>,
    pub cursor: Cursor,
    pub efa: super::efadv::CqCallbacks,
    resizing: Mutex<()>,
}

public!(ibv_cq, "CQ", sys::ibv_cq_ex, Cq);

/// Makes the queue of a new `ibv_cq`. libibverbs fills in most of the structure.
///
/// # Safety
/// `channel` is NULL or live.
pub unsafe fn make(
    client: &Arc<Context>,
    cq: &mut ibv_cq,
    new: NewCq,
    channel: *mut sys::ibv_comp_channel,
) -> Result<Cq, VerbError> {
    // SAFETY: the caller's promise; the descriptor is only asked about.
    let status = unsafe { channel.as_ref().map(|channel| nix::sys::stat::fstat(BorrowedFd::borrow_raw(channel.fd))) };
    let status = status.transpose().map_err(|errno| VerbError::system("the completion channel", errno))?;
    let new = NewCq { channel: status.map(|status| status.st_ino), cookie: object::cookie(cq), ..new };
    let queue = CompletionQueue::create(client, new)?;
    (cq.handle, cq.cqe) = (queue.handle.0, queue.entries() as c_int);
    Ok(Cq { queue, cursor: Cursor::default(), efa: super::efadv::CqCallbacks::of(cq), resizing: Mutex::new(()) })
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    channel: *mut sys::ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let new = NewCq { entries: cqe as u32, vector: vector as u32, ..NewCq::default() };
    // SAFETY: `context` and `channel` are live objects of this driver.
    unsafe { call::create(context, Verb::CreateCq, |client, cq| make(client, cq, new, channel)) }
}

pub unsafe extern "C" fn resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    // SAFETY: `cq` is a live object of this driver.
    unsafe {
        let (handle, queue) = (CqId((*cq).handle), &object::state(cq).queue);
        call::status((*cq).context, Verb::ResizeCq, Some(handle.into()), |client| {
            client.need(Features::RESIZE_CQ)?;
            queue.resize(handle, cqe as u32)?;
            // Of two threads that resize one queue, the later must also be the later to write its size.
            let _turn = lock(&object::state(cq).resizing);
            (*cq).cqe = queue.entries() as c_int;
            Ok(())
        })
    }
}

pub unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: `cq` is a live object of this driver.
    unsafe {
        call::destroy_with_events((*cq).context, cq, Kind::Cq, (*cq).handle, |client, events| {
            let counts = call::Acknowledgements {
                mutex: &raw mut (*cq).mutex,
                condition: &raw mut (*cq).cond,
                completion: Some(&raw const (*cq).comp_events_completed),
                asynchronous: &raw const (*cq).async_events_completed,
            };
            counts.wait(client, Kind::Cq, (*cq).handle, events);
        })
    }
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    let arming = if solicited_only == 0 { Arming::Any } else { Arming::Solicited };
    // SAFETY: `cq` is a live object of this driver.
    unsafe {
        let queue = &object::state(cq).queue;
        call::quick((*cq).context, Verb::ReqNotifyCq, Some(queue.handle.into()), |_| queue.arm(arming))
            .err()
            .unwrap_or(0)
    }
}

/// `ibv_get_cq_event` calls this for each event that it hands out.
pub unsafe extern "C" fn cq_event(cq: *mut ibv_cq) {
    // SAFETY: `cq` is a live object of this driver: its destructor waits for the event's acknowledgement.
    let queue = unsafe { &object::state(cq).queue };
    let _ = crate::edge::guard(|| {
        queue.note_event();
        Ok(())
    });
}

/// After an error only `wr_id`, `status`, `qp_num` and `vendor_err` are valid, and a ConnectX leaves the opcode out.
#[inline]
fn work_completion(completion: &Completion) -> sys::ibv_wc {
    sys::ibv_wc {
        wr_id: completion.wr_id,
        status: completion.status as _,
        opcode: if completion.status == WcStatus::Success || completion.vendor_err != 0 {
            completion.opcode as _
        } else {
            0
        },
        vendor_err: completion.vendor_err.into(),
        byte_len: completion.byte_len,
        __bindgen_anon_1: sys::ibv_wc__bindgen_ty_1 { imm_data: completion.immediate },
        qp_num: completion.qpn.0,
        src_qp: completion.source_qpn.0,
        wc_flags: completion.flags.bits().into(),
        pkey_index: 0,
        slid: completion.slid.0,
        sl: completion.sl,
        dlid_path_bits: completion.dlid_path_bits,
    }
}

/// Writes a completion as mlx5 does, which leaves the fields that it doesn't define as they were.
///
/// # Safety
/// `out` is the caller's to write.
#[inline(never)]
unsafe fn write_defined_fields(out: *mut sys::ibv_wc, completion: &Completion) {
    let whole = work_completion(completion);
    macro_rules! copy {
        // SAFETY: the caller's promise.
        ($($field:ident),+) => { unsafe { $((*out).$field = whole.$field;)+ } };
    }
    copy!(wr_id, status, qp_num, wc_flags);
    match completion.opcode {
        _ if completion.status != WcStatus::Success => copy!(vendor_err),
        WcOpcode::Read | WcOpcode::CompareSwap | WcOpcode::FetchAdd => copy!(opcode, byte_len),
        WcOpcode::Recv | WcOpcode::RecvWriteWithImm => {
            copy!(opcode, byte_len, __bindgen_anon_1, src_qp, pkey_index, slid, sl, dlid_path_bits)
        }
        _ => copy!(opcode),
    }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, limit: c_int, out: *mut sys::ibv_wc) -> c_int {
    // SAFETY: `cq` is a live object of this driver; the caller lends `out` for the call.
    // `out` has room for `limit` entries.
    unsafe {
        let queue = &object::state(cq).queue;
        let polled = call::quick((*cq).context, Verb::PollCq, Some(queue.handle.into()), |client| {
            queue.poll(limit.max(0) as usize, |index, completion| match out.add(index) {
                // The garbage of `--chaos` is in the completion already.
                out if client.is_chaotic() => {
                    out.write(sys::ibv_wc { opcode: completion.opcode as _, ..work_completion(completion) })
                }
                out if client.is_mlx5() => write_defined_fields(out, completion),
                out => out.write(work_completion(completion)),
            })
        });
        polled.map_or_else(|errno| -errno, |count| count as c_int)
    }
}
