//! `ibv_wr_*`: requests built call by call, and posted all or not at all.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard};

use fabric::address::Key;
use fabric::client::{Context, SendBatch, lock};
use fabric::verbs::{Opcode, SendFlags, Sge, Transport, Verb, Work};
use fabric::{VerbError, require, verb_error};

use super::{call, object, post};
use crate::edge;
use crate::sys::{self, ibv_qp, ibv_qp_ex, newer};

/// The bit of `send_ops_flags` for each operation.
const OPERATIONS: [(u32, Opcode); 11] = [
    (sys::IBV_QP_EX_WITH_RDMA_WRITE, Opcode::Write),
    (sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, Opcode::WriteWithImm),
    (sys::IBV_QP_EX_WITH_SEND, Opcode::Send),
    (sys::IBV_QP_EX_WITH_SEND_WITH_IMM, Opcode::SendWithImm),
    (sys::IBV_QP_EX_WITH_RDMA_READ, Opcode::Read),
    (sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, Opcode::CompareSwap),
    (sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, Opcode::FetchAdd),
    (sys::IBV_QP_EX_WITH_LOCAL_INV, Opcode::LocalInv),
    (sys::IBV_QP_EX_WITH_BIND_MW, Opcode::BindMw),
    (sys::IBV_QP_EX_WITH_SEND_WITH_INV, Opcode::SendWithInv),
    (newer::IBV_QP_EX_WITH_ATOMIC_WRITE, Opcode::AtomicWrite),
];

/// `send_ops_flags` as a bit for the code of each opcode.
pub fn opcodes(operations: u64) -> u32 {
    let asked = OPERATIONS.iter().filter(|(bit, _)| operations & u64::from(*bit) != 0);
    asked.fold(0, |all, (_, opcode)| all | 1 << *opcode as u32)
}

/// A queue pair's unfinished batch.
pub struct Builder {
    turn: Mutex<()>,
    /// Belongs to the thread that has the turn.
    session: UnsafeCell<Session>,
}

#[derive(Default)]
struct Session {
    /// The batch, or the first error, from `ibv_wr_start` on.
    batch: Option<Result<SendBatch<'static>, VerbError>>,
    turn: Option<MutexGuard<'static, ()>>,
    /// The request that the setters are filling in, and its buffers.
    work: Option<Work>,
    list: Vec<Sge>,
    inline: Vec<u8>,
}

impl Builder {
    /// Checks that the queue pair can do the operations of `send_ops_flags`.
    pub fn new(client: &Context, transport: Transport, operations: u64) -> Result<Self, VerbError> {
        // An XRC_RECV QP has no send queue, and a ConnectX ignores what it asks for.
        let possible = OPERATIONS
            .iter()
            .filter(|(_, opcode)| transport == Transport::XrcRecv || client.check_opcode(*opcode, transport).is_ok());
        let refused = possible.fold(operations, |rest, (bit, _)| rest & !u64::from(*bit));
        require!(refused == 0, EOPNOTSUPP, "this {transport} QP can't do the send_ops_flags {refused:#x}");
        Ok(Self { turn: Mutex::new(()), session: UnsafeCell::default() })
    }
}

impl Session {
    /// Adds the request that was being filled in.
    #[inline]
    fn push(&mut self) -> Result<(), VerbError> {
        let (Some(work), Some(Ok(batch))) = (self.work.take(), &mut self.batch) else { return Ok(()) };
        if work.flags.contains(SendFlags::INLINE) {
            batch.push_inline(work, &self.inline)
        } else {
            batch.push(work, &self.list)
        }
    }

    #[inline]
    fn work(&mut self) -> Result<&mut Work, VerbError> {
        self.work.as_mut().ok_or_else(|| verb_error!(EINVAL, "an ibv_wr_set call came before any operation"))
    }
}

/// Runs one step of a batch. Its error is kept for `ibv_wr_complete`.
///
/// # Safety
/// `qp` is live, and this thread has called `ibv_wr_start`.
#[inline]
unsafe fn step(qp: *mut ibv_qp_ex, body: impl FnOnce(&mut Session) -> Result<(), VerbError>) {
    // SAFETY: the caller's promise.
    let session = unsafe { &mut *object::state(qp.cast::<ibv_qp>()).builder.session.get() };
    let _ = edge::guard(|| {
        if matches!(session.batch, Some(Ok(_)))
            && let Err(error) = body(session)
        {
            session.batch = Some(Err(error));
        }
        Ok(())
    });
}

/// Begins a request.
///
/// # Safety
/// As for [`step`].
#[inline]
unsafe fn begin(qp: *mut ibv_qp_ex, opcode: Opcode, fill: impl FnOnce(&mut Work) -> Result<(), VerbError>) {
    // SAFETY: the caller's promise.
    unsafe {
        step(qp, |session| {
            session.push()?;
            session.list.clear();
            fill(session.work.insert(Work::new(
                (*qp).wr_id,
                opcode,
                post::send_flags((*qp).wr_flags)? - SendFlags::INLINE,
            )))
        });
    }
}

/// Begins a request that names remote memory.
///
/// # Safety
/// As for [`step`].
#[inline]
unsafe fn begin_remote(
    qp: *mut ibv_qp_ex,
    opcode: Opcode,
    (rkey, address): (u32, u64),
    immediate: u32,
    operands: [u64; 2],
) {
    let fill = |work: &mut Work| {
        (work.rkey, work.remote_address, work.immediate, work.operands) = (Key(rkey), address, immediate, operands);
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { begin(qp, opcode, fill) }
}

/// # Safety
/// As for [`step`], and each piece can be read.
#[inline]
unsafe fn set_inline(qp: *mut ibv_qp_ex, pieces: &[sys::ibv_data_buf]) {
    // SAFETY: the caller's promise.
    unsafe {
        step(qp, |session| {
            session.work()?.flags |= SendFlags::INLINE;
            session.inline.clear();
            for piece in pieces.iter().filter(|piece| piece.length != 0) {
                if let Some(Ok(batch)) = &session.batch {
                    batch.check_inline(session.inline.len().saturating_add(piece.length))?;
                }
                session.inline.extend_from_slice(std::slice::from_raw_parts(piece.addr.cast(), piece.length));
            }
            Ok(())
        });
    }
}

/// # Safety
/// As for [`step`].
#[inline]
unsafe fn set_list(qp: *mut ibv_qp_ex, list: Result<&[Sge], VerbError>) {
    // SAFETY: the caller's promise.
    unsafe {
        step(qp, |session| {
            session.work()?;
            session.list.clear();
            list.map(|list| session.list.extend_from_slice(list))
        });
    }
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: `qp` is a live object of this driver.
    // The session is this thread's once it has the turn, and ends before the QP does.
    unsafe {
        let state = object::state(qp.cast::<ibv_qp>());
        let turn = lock(&state.builder.turn);
        let session = &mut *state.builder.session.get();
        session.turn = Some(turn);
        // A QP that isn't ready gives EINVAL here on every model.
        let not_ready =
            |error: VerbError| if error.from_kernel { error } else { VerbError { errno: libc::EINVAL, ..error } };
        session.batch = edge::guard(|| Ok(state.pair.post_send().map_err(not_ready))).ok();
    }
}

/// Ends the session, and gives the turn up last.
///
/// # Safety
/// As for [`step`].
#[inline]
unsafe fn finish<T>(qp: *mut ibv_qp_ex, body: impl FnOnce(Option<Result<SendBatch<'_>, VerbError>>) -> T) -> T {
    // SAFETY: the caller's promise.
    let session = unsafe { &mut *object::state(qp.cast::<ibv_qp>()).builder.session.get() };
    session.work = None;
    let _turn = session.turn.take();
    body(session.batch.take())
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: `qp` is a live object of this driver.
    unsafe {
        step(qp, Session::push);
        let handle = object::state(qp.cast::<ibv_qp>()).pair.handle;
        let commit = |batch: Option<Result<SendBatch<'_>, VerbError>>| {
            call::quick((*qp).qp_base.context, Verb::PostSend, Some(handle.into()), |_| {
                batch.ok_or_else(|| verb_error!(EINVAL, "ibv_wr_complete came without ibv_wr_start"))??.commit()
            })
        };
        finish(qp, commit).err().unwrap_or(0)
    }
}

unsafe extern "C" fn wr_abort(qp: *mut ibv_qp_ex) {
    // SAFETY: `qp` is a live object of this driver.
    unsafe { finish(qp, |_| {}) }
}

unsafe extern "C" fn wr_atomic_write(qp: *mut ibv_qp_ex, rkey: u32, at: u64, value: *const c_void) {
    // SAFETY: the program has called `ibv_wr_start` on the live QP, and `value` points to its 8 bytes.
    unsafe { begin_remote(qp, Opcode::AtomicWrite, (rkey, at), 0, [value.cast::<u64>().read_unaligned(), 0]) }
}

/// Fills in the functions of an `ibv_qp_ex`.
///
/// # Safety
/// `qp` is a new queue pair of this driver, which has room for the structure of any release.
pub unsafe fn install(qp: *mut ibv_qp_ex) {
    // SAFETY: the caller's promise.
    let qp = unsafe {
        newer::wr_atomic_write(qp).write(Some(wr_atomic_write));
        &mut *qp
    };
    macro_rules! functions {
        ($($name:ident($this:ident $(, $argument:ident: $kind:ty)*) => $body:expr;)+) => {$(
            unsafe extern "C" fn $name($this: *mut ibv_qp_ex $(, $argument: $kind)*) {
                // SAFETY: `this` is a live object of this driver.
                unsafe { $body }
            }
            qp.$name = Some($name);
        )+};
    }
    const NOWHERE: (u32, u64) = (0, 0);
    functions! {
        wr_send(this) => begin(this, Opcode::Send, |_| Ok(()));
        wr_send_imm(this, data: u32) => begin_remote(this, Opcode::SendWithImm, NOWHERE, data, [0; 2]);
        wr_send_inv(this, rkey: u32) => begin_remote(this, Opcode::SendWithInv, (rkey, 0), 0, [0; 2]);
        wr_local_inv(this, rkey: u32) => begin_remote(this, Opcode::LocalInv, (rkey, 0), 0, [0; 2]);
        wr_rdma_read(this, rkey: u32, at: u64) => begin_remote(this, Opcode::Read, (rkey, at), 0, [0; 2]);
        wr_rdma_write(this, rkey: u32, at: u64) => begin_remote(this, Opcode::Write, (rkey, at), 0, [0; 2]);
        wr_rdma_write_imm(this, rkey: u32, at: u64, data: u32) =>
            begin_remote(this, Opcode::WriteWithImm, (rkey, at), data, [0; 2]);
        wr_atomic_cmp_swp(this, rkey: u32, at: u64, compare: u64, swap: u64) =>
            begin_remote(this, Opcode::CompareSwap, (rkey, at), 0, [compare, swap]);
        wr_atomic_fetch_add(this, rkey: u32, at: u64, add: u64) =>
            begin_remote(this, Opcode::FetchAdd, (rkey, at), 0, [add, 0]);
        wr_bind_mw(this, mw: *mut sys::ibv_mw, rkey: u32, info: *const sys::ibv_mw_bind_info) =>
            begin(this, Opcode::BindMw, |work| post::describe_bind(work, mw, sys::IBV_MW_TYPE_2, rkey, &*info));
        wr_set_ud_addr(this, ah: *mut sys::ibv_ah, qpn: u32, qkey: u32) =>
            step(this, |session| post::address_datagram(session.work()?, &(*this).qp_base, ah, qpn, qkey));
        wr_set_xrc_srqn(this, number: u32) => step(this, |session| {
            session.work().map(|work| if !work.opcode.is_local() { work.destination.number = number })
        });
        wr_set_sge(this, lkey: u32, address: u64, length: u32) => set_list(this, Ok(&[Sge { address, length, lkey }]));
        wr_set_sge_list(this, count: usize, list: *const sys::ibv_sge) =>
            set_list(this, post::list(list, count.try_into().unwrap_or(-1)));
        wr_set_inline_data(this, addr: *mut c_void, length: usize) =>
            set_inline(this, &[sys::ibv_data_buf { addr, length }]);
        wr_set_inline_data_list(this, count: usize, list: *const sys::ibv_data_buf) =>
            set_inline(this, if count == 0 { &[] } else { std::slice::from_raw_parts(list, count) });
    }
    qp.wr_start = Some(wr_start);
    qp.wr_complete = Some(wr_complete);
    qp.wr_abort = Some(wr_abort);
}
