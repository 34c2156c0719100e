//! Posting lists of work requests.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;

use fabric::address::Key;
use fabric::client::{ReceiveBatch, SendBatch};
use fabric::verbs::{Access, Destination, MAX_INLINE, Opcode, SendFlags, Sge, Verb, Work};
use fabric::{VerbError, require, verb_error};

use super::{call, context, object};
use crate::sys::{self, ibv_mw, ibv_qp, ibv_recv_wr, ibv_send_wr};

const _: () = assert!(size_of::<Sge>() == size_of::<sys::ibv_sge>());

/// A program's scatter/gather list.
///
/// # Safety
/// `list` has `count` entries, which outlive the result.
#[inline]
pub unsafe fn list<'a>(list: *const sys::ibv_sge, count: c_int) -> Result<&'a [Sge], VerbError> {
    require!(count == 0 || count > 0 && !list.is_null(), EINVAL, "sg_list is NULL or num_sge negative: {count}");
    // SAFETY: the caller's promise, and `Sge` has the same layout.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(list.cast(), count as usize) } })
}

#[inline]
pub fn send_flags(flags: c_uint) -> Result<SendFlags, VerbError> {
    require!(flags & sys::IBV_SEND_IP_CSUM == 0, EINVAL, "the device has no checksum offload for IBV_SEND_IP_CSUM");
    Ok(SendFlags::from_bits_truncate(flags as u8) - SendFlags::UNFIT)
}

/// Adds a request with the bytes of `pieces` inline.
///
/// # Safety
/// Each piece is an address and a length that can be read.
#[inline(always)]
pub unsafe fn push_inline(
    batch: &mut SendBatch<'_>,
    work: Work,
    pieces: impl Iterator<Item = (u64, usize)> + Clone,
) -> Result<(), VerbError> {
    let length = pieces.clone().fold(0, |length: usize, (_, piece)| length.saturating_add(piece));
    batch.check_inline(length)?;
    let mut buffer = [MaybeUninit::<u8>::uninit(); MAX_INLINE];
    let start = buffer[..length].as_mut_ptr().cast::<u8>();
    // SAFETY: the caller's promise, and the pieces fill exactly `length` bytes of the buffer.
    let data = unsafe {
        let mut end = start;
        for (address, piece) in pieces.filter(|(_, piece)| *piece != 0) {
            if piece == length {
                return batch.push_inline(work, std::slice::from_raw_parts(address as *const u8, length));
            }
            end.copy_from_nonoverlapping(address as *const u8, piece);
            end = end.add(piece);
        }
        std::slice::from_raw_parts(start, length)
    };
    batch.push_inline(work, data)
}

/// Fills in a bind of `mw`, which must be of type `kind`.
///
/// # Safety
/// The window and the region are NULL or live.
pub unsafe fn describe_bind(
    work: &mut Work,
    mw: *const ibv_mw,
    kind: sys::ibv_mw_type,
    rkey: u32,
    info: &sys::ibv_mw_bind_info,
) -> Result<(), VerbError> {
    // SAFETY: the caller's promise.
    let ((mw, ()), mr) = unsafe { (object::required(mw)?, info.mr.as_ref()) };
    require!(
        mw.type_ == kind,
        EINVAL,
        "a type 1 window is bound by ibv_bind_mw, and a type 2 window by a work request"
    );
    require!(mr.is_some() || info.length == 0, EINVAL, "bind_info.mr is NULL");
    // SAFETY: the window is live, and so is its context.
    if unsafe { context::client(mw.context) }.is_mlx5() {
        require!(info.length <= 1 << 31, EOPNOTSUPP, "a window can have 2 GiB, not {} bytes", info.length);
        let is_zero_based = Access::from_caller(info.mw_access_flags).contains(Access::ZERO_BASED);
        require!(kind != sys::IBV_MW_TYPE_1 || !is_zero_based, EINVAL, "a type 1 window can't be ZERO_BASED");
    } else {
        require!(mr.is_none_or(|mr| mr.pd == mw.pd), EPERM, "the window and the region belong to different PDs");
    }
    (work.rkey, work.remote_address, work.immediate) = (Key(rkey), info.addr, mr.map_or(0, |mr| mr.lkey));
    (work.operands, work.destination.number) = ([info.length, info.mw_access_flags.into()], mw.handle);
    Ok(())
}

/// Addresses a datagram.
///
/// # Safety
/// `ah` is NULL or live.
#[inline]
pub unsafe fn address_datagram(
    work: &mut Work,
    qp: &ibv_qp,
    ah: *const sys::ibv_ah,
    qpn: u32,
    qkey: u32,
) -> Result<(), VerbError> {
    // SAFETY: the caller's promise.
    let (ah, address) = unsafe { object::required(ah) }?;
    require!(ah.context == qp.context, EINVAL, "the address handle belongs to another context");
    (work.destination, work.operands[0]) = (Destination { path: address.path, number: qpn & 0xff_ffff }, qkey.into());
    Ok(())
}

/// # Safety
/// `wr` is valid for its opcode and the QP's type.
#[inline(always)]
unsafe fn push(batch: &mut SendBatch<'_>, qp: &ibv_qp, wr: *const ibv_send_wr) -> Result<(), VerbError> {
    // SAFETY: the caller's promise. Only the members that the opcode uses are read, as old programs lack the last ones.
    unsafe {
        let opcode = Opcode::from_code((*wr).opcode).filter(|opcode| *opcode != Opcode::AtomicWrite);
        let opcode = opcode.ok_or_else(|| verb_error!(EINVAL, "ibv_post_send has no opcode {}", (*wr).opcode))?;
        let mut work = Work::new((*wr).wr_id, opcode, send_flags((*wr).send_flags)?);
        match opcode {
            Opcode::Write | Opcode::WriteWithImm | Opcode::Read => {
                (work.remote_address, work.rkey) = ((*wr).wr.rdma.remote_addr, Key((*wr).wr.rdma.rkey));
            }
            Opcode::CompareSwap | Opcode::FetchAdd => {
                let atomic = (*wr).wr.atomic;
                (work.remote_address, work.rkey, work.operands) =
                    (atomic.remote_addr, Key(atomic.rkey), [atomic.compare_add, atomic.swap]);
            }
            Opcode::SendWithInv | Opcode::LocalInv => work.rkey = Key((*wr).__bindgen_anon_1.invalidate_rkey),
            Opcode::BindMw => {
                let bind = &(*wr).__bindgen_anon_2.bind_mw;
                describe_bind(&mut work, bind.mw, sys::IBV_MW_TYPE_2, bind.rkey, &bind.bind_info)?;
            }
            _ => {}
        }
        if matches!(opcode, Opcode::SendWithImm | Opcode::WriteWithImm) {
            work.immediate = (*wr).__bindgen_anon_1.imm_data;
        }
        match qp.qp_type {
            _ if opcode.is_local() => return batch.push(work, &[]),
            sys::IBV_QPT_UD | sys::IBV_QPT_DRIVER if matches!(opcode, Opcode::Send | Opcode::SendWithImm) => {
                address_datagram(&mut work, qp, (*wr).wr.ud.ah, (*wr).wr.ud.remote_qpn, (*wr).wr.ud.remote_qkey)?;
            }
            sys::IBV_QPT_DRIVER => return Err(verb_error!(EINVAL, "on SRD an {opcode} is posted by ibv_wr_*")),
            sys::IBV_QPT_XRC_SEND => work.destination.number = (*wr).qp_type.xrc.remote_srqn,
            _ => {}
        }
        let list = list((*wr).sg_list, (*wr).num_sge)?;
        if work.flags.contains(SendFlags::INLINE) && !list.is_empty() {
            push_inline(batch, work, list.iter().map(|sge| (sge.address, sge.length as usize)))
        } else {
            batch.push(work, list)
        }
    }
}

pub unsafe extern "C" fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
    let mut wr = first;
    // SAFETY: `qp` is a live object of this driver; the caller lends `first` and `bad` for the call.
    unsafe {
        let pair = &object::state(qp).pair;
        let result = call::quick((*qp).context, Verb::PostSend, Some(pair.handle.into()), |_| {
            let (mut batch, mut pushed) = (pair.post_send()?, Ok(()));
            while !wr.is_null() && pushed.is_ok() {
                pushed = push(&mut batch, &*qp, wr).map(|()| wr = (*wr).next);
            }
            batch.commit().inspect_err(|_| wr = first).and(pushed)
        });
        conclude(result, wr, bad)
    }
}

/// # Safety
/// `bad` is NULL or valid.
#[inline]
unsafe fn conclude<T>(result: Result<(), c_int>, failed: *mut T, bad: *mut *mut T) -> c_int {
    let Err(errno) = result else { return 0 };
    if !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(failed) };
    }
    errno
}

pub unsafe extern "C" fn bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut sys::ibv_mw_bind) -> c_int {
    // SAFETY: `qp` and `mw` are live objects of this driver; the caller lends `bind` for the call.
    unsafe {
        let pair = &object::state(qp).pair;
        call::status((*qp).context, Verb::PostSend, Some(pair.handle.into()), |_| {
            let rkey = (*mw).rkey & !0xff | (*mw).rkey.wrapping_add(1) & 0xff;
            let mut work = Work::new((*bind).wr_id, Opcode::BindMw, send_flags((*bind).send_flags)?);
            describe_bind(&mut work, mw, sys::IBV_MW_TYPE_1, rkey, &(*bind).bind_info)?;
            let mut batch = pair.post_send()?;
            batch.push(work, &[])?;
            batch.commit().map(|()| (*mw).rkey = rkey)
        })
    }
}

/// Posts a list of receives, and leaves `wr` at the first that failed.
///
/// # Safety
/// The list is valid.
#[inline(always)]
unsafe fn push_receives(mut batch: ReceiveBatch<'_>, wr: &mut *mut ibv_recv_wr) -> Result<(), VerbError> {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(request) = wr.as_ref() {
            batch.push(request.wr_id, list(request.sg_list, request.num_sge)?)?;
            *wr = request.next;
        }
    }
    Ok(())
}

pub unsafe extern "C" fn post_recv(qp: *mut ibv_qp, mut wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
    // SAFETY: `qp` is a live object of this driver; the caller lends `wr` and `bad` for the call.
    unsafe {
        let pair = &object::state(qp).pair;
        let result = call::quick((*qp).context, Verb::PostRecv, Some(pair.handle.into()), |_| {
            push_receives(pair.post_recv()?, &mut wr)
        });
        conclude(result, wr, bad)
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut sys::ibv_srq,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: `srq` is a live object of this driver; the caller lends `wr` and `bad` for the call.
    unsafe {
        let queue = &object::state(srq).queue;
        let result = call::quick((*srq).context, Verb::PostSrqRecv, Some(queue.handle.into()), |_| {
            push_receives(queue.post()?, &mut wr)
        });
        conclude(result, wr, bad)
    }
}
