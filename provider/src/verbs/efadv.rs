//! libefa's `efadv_*`. They are exported without versions, which satisfies a reference to any version.
//!
//! An object that is not this driver's goes to the real libefa. That refuses ours in the functions that are not here.

use std::ffi::{CStr, c_int, c_void};

use fabric::client::Context;
use fabric::control::Call;
use fabric::topology::{EfaRdma, efa};
use fabric::verbs::Verb;
use fabric::{VerbError, require};

use super::qp::Door;
use super::{call, context, device, object, post, qp};
use crate::ground::next;
use crate::sys::{self, ibv_ah, ibv_context, ibv_cq, ibv_cq_ex, ibv_mr, ibv_pd, ibv_qp};

/// `EFADV_DEVICE_ATTR_CAPS_*`.
const CAPS_RDMA_READ: u32 = 1 << 0;
const CAPS_RNR_RETRY: u32 = 1 << 1;
const CAPS_CQ_WITH_SGID: u32 = 1 << 2;
const CAPS_RDMA_WRITE: u32 = 1 << 3;
const WC_WITH_SGID: u64 = 1 << 0;
const WR_WITH_PROCESSING_HINTS: u64 = 1 << 0;

/// `efadv_cq`, and after it the queue that it belongs to.
#[repr(C)]
pub struct CqCallbacks {
    comp_mask: u64,
    wc_read_sgid: unsafe extern "C" fn(*mut Self, *mut [u8; 16]) -> c_int,
    wc_is_unsolicited: extern "C" fn(*mut Self) -> bool,
    cq: *mut ibv_cq,
}

impl CqCallbacks {
    pub fn of(cq: &mut ibv_cq) -> Self {
        extern "C" fn never(_: *mut CqCallbacks) -> bool {
            false
        }
        Self { comp_mask: 0, wc_read_sgid: read_sgid, wc_is_unsolicited: never, cq }
    }
}

unsafe extern "C" fn read_sgid(callbacks: *mut CqCallbacks, gid: *mut [u8; 16]) -> c_int {
    // SAFETY: the table lies in a live CQ, at whose completion this thread is; the caller lends `gid` for the call.
    unsafe {
        let cq = (*callbacks).cq;
        let Some(number) = object::state(cq).cursor.current.get().stranger else { return -libc::ENOENT };
        -call::status((*cq).context, Verb::PollCq, None, |client| client.gid_of(number).map(|it| gid.write(it.0)))
    }
}

/// `efadv_qp`. A hint changes nothing here.
#[repr(C)]
struct QpCallbacks(u64, extern "C" fn(*mut c_void, u32));

extern "C" fn ignore_hints(_: *mut c_void, _: u32) {}
static QP_CALLBACKS: QpCallbacks = QpCallbacks(0, ignore_hints);

/// A caller's structure of `inlen` bytes, which may be shorter or longer than the one that is known here.
struct Attributes(*mut u8, u32);

impl Attributes {
    fn need(&self, client: &Context, least: u32) -> Result<(), VerbError> {
        require!(client.is_efa(), EOPNOTSUPP, "the device is no EFA");
        require!(self.1 >= least, EINVAL, "inlen is {}, and must be {least} at least", self.1);
        Ok(())
    }

    /// Its first `N` words, with zeros for those that it lacks. All that follows them must be zero.
    ///
    /// # Safety
    /// The structure can be read.
    unsafe fn read<const N: usize>(&self) -> Result<[u64; N], VerbError> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(self.0, self.1 as usize) };
        require!(bytes.iter().skip(8 * N).all(|byte| *byte == 0), EINVAL, "the attributes have unknown members");
        let byte = |index: usize| bytes.get(index).copied().unwrap_or(0);
        let words: [u64; N] =
            std::array::from_fn(|word| u64::from_le_bytes(std::array::from_fn(|at| byte(8 * word + at))));
        require!(words[0] == 0, EINVAL, "comp_mask {:#x} has unknown bits", words[0]);
        Ok(words)
    }

    /// Writes a `comp_mask` of 0, as many of `fields` as fit whole, and then zeros.
    ///
    /// # Safety
    /// The structure can be written.
    unsafe fn write(&self, fields: &[&[u8]]) {
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.0, self.1 as usize) };
        bytes.fill(0);
        fields.iter().fold(size_of::<u64>(), |start, field| {
            bytes.get_mut(start..start + field.len()).into_iter().for_each(|place| place.copy_from_slice(field));
            start + field.len()
        });
    }
}

/// # Safety
/// `context` is open in any provider.
unsafe fn is_ours(context: *mut ibv_context) -> bool {
    // SAFETY: the caller's promise.
    unsafe { (*context).ops.post_send }.is_some_and(|it| it as usize == post::post_send as *const () as usize)
}

/// Exports functions. Each names its object's context, and what it returns after setting errno if there is no libefa.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),+) -> $result:ty, in $context:expr, else $failure:expr => $body:expr;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),+) -> $result {
            // SAFETY: the arguments are those of libefa's function of this name, which has this signature.
            unsafe {
                if is_ours($context) {
                    return $body;
                }
                let name = CStr::from_bytes_with_nul_unchecked(concat!(stringify!($name), "\0").as_bytes());
                match next::in_library(b"libefa", name) {
                    Some(real) => std::mem::transmute::<usize, unsafe extern "C" fn($($type),+) -> $result>(real)($($argument),+),
                    None => {
                        nix::errno::Errno::EOPNOTSUPP.set();
                        $failure
                    }
                }
            }
        }
    )+};
}

/// # Safety
/// The arguments are those of `efadv_query_device`.
unsafe fn query_device(client: &Context, attributes: &Attributes) -> Result<(), VerbError> {
    attributes.need(client, 22)?;
    let limits = device::ask(client, Call::QueryDevice)?.limits;
    let (caps, size) = match limits.efa_rdma {
        EfaRdma::None => (0, 0),
        EfaRdma::Read => (CAPS_RDMA_READ, efa::MAX_RDMA_SIZE),
        EfaRdma::ReadAndWrite => (CAPS_RDMA_READ | CAPS_RDMA_WRITE, efa::MAX_RDMA_SIZE),
    };
    let [sq, rq, caps, size] =
        [limits.max_qp_wr, efa::MAX_RECV_WR, caps | CAPS_RNR_RETRY | CAPS_CQ_WITH_SGID, size].map(u32::to_ne_bytes);
    let [send, receive, inline] =
        [limits.max_sge, efa::MAX_RECV_SGE, limits.max_inline_data].map(|it| (it as u16).to_ne_bytes());
    // SAFETY: the caller's promise.
    unsafe { attributes.write(&[&sq, &rq, &send, &receive, &inline, &inline, &caps, &size]) };
    Ok(())
}

/// Answers `efadv_get_max_sq_depth` or `efadv_get_max_rq_depth`: the depth, or a negative errno.
///
/// # Safety
/// The arguments are those of that function.
unsafe fn depth(context: *mut ibv_context, attributes: Attributes, is_send: bool) -> c_int {
    let answer = |client: &Context| {
        attributes.need(client, if is_send { 24 } else { 12 })?;
        let limits = device::ask(client, Call::QueryDevice)?.limits;
        // SAFETY: the caller's promise, and the structure has this many bytes.
        let [_, first, second] = unsafe { Attributes(attributes.0, if is_send { 24 } else { 12 }).read() }?;
        let asked = [first as u32, (first >> 32) as u32, second as u32, (second >> 32) as u32];
        let most = if is_send { [0, limits.max_sge, 1, limits.max_inline_data] } else { [efa::MAX_RECV_SGE, 0, 0, 0] };
        require!(
            asked.iter().zip(most).all(|(asked, most)| *asked <= most),
            EINVAL,
            "{asked:?} exceed the limits {most:?}"
        );
        Ok(if is_send { limits.max_qp_wr } else { efa::MAX_RECV_WR } as c_int)
    };
    // SAFETY: the caller's promise.
    unsafe { call::quick(context, Verb::QueryDevice, None, |client| answer(client)) }.unwrap_or_else(|errno| -errno)
}

/// Makes an object by `create` if `check` passes.
///
/// # Safety
/// `context` is open.
unsafe fn checked<T>(
    context: *mut ibv_context,
    verb: Verb,
    check: impl FnOnce(&Context) -> Result<(), VerbError>,
    create: impl FnOnce() -> *mut T,
) -> *mut T {
    // SAFETY: the caller's promise.
    if unsafe { call::status(context, verb, None, |client| check(client)) } == 0 {
        create()
    } else {
        std::ptr::null_mut()
    }
}

fn check_srd(client: &Context, kind: u32, flags: u16) -> Result<(), VerbError> {
    require!(client.is_efa(), EOPNOTSUPP, "the device is no EFA");
    require!(kind == 0, EOPNOTSUPP, "driver_qp_type {kind} is not SRD");
    require!(flags == 0, EOPNOTSUPP, "the flags {flags:#x} are not supported");
    Ok(())
}

export! {
    fn efadv_query_device(context: *mut ibv_context, attr: *mut u8, inlen: u32) -> c_int, in context, else libc::EOPNOTSUPP => {
        // Programs ask of every device, so a refusal is no failure worth explaining.
        if !context::client(context).is_efa() {
            return libc::EOPNOTSUPP;
        }
        call::status(context, Verb::QueryDevice, None, |client| query_device(client, &Attributes(attr, inlen)))
    };
    fn efadv_get_max_sq_depth(context: *mut ibv_context, attr: *mut u8, inlen: u32) -> c_int, in context, else -libc::EOPNOTSUPP =>
        depth(context, Attributes(attr, inlen), true);
    fn efadv_get_max_rq_depth(context: *mut ibv_context, attr: *mut u8, inlen: u32) -> c_int, in context, else -libc::EOPNOTSUPP =>
        depth(context, Attributes(attr, inlen), false);
    fn efadv_query_ah(ah: *mut ibv_ah, attr: *mut u8, inlen: u32) -> c_int, in (*ah).context, else libc::EOPNOTSUPP =>
        call::status((*ah).context, Verb::CreateAh, None, |client| {
            let attributes = Attributes(attr, inlen);
            attributes.need(client, 10).map(|()| attributes.write(&[&object::state(ah).number.to_ne_bytes()]))
        });
    fn efadv_query_mr(mr: *mut ibv_mr, attr: *mut u8, inlen: u32) -> c_int, in (*mr).context, else libc::EOPNOTSUPP =>
        call::status((*mr).context, Verb::RegMr, None, |client| {
            // No interconnect is valid.
            let attributes = Attributes(attr, inlen);
            attributes.need(client, 16).map(|()| attributes.write(&[]))
        });
    fn efadv_create_driver_qp(pd: *mut ibv_pd, attr: *mut sys::ibv_qp_init_attr, kind: u32) -> *mut ibv_qp,
        in (*pd).context, else std::ptr::null_mut() =>
        checked((*pd).context, Verb::CreateQp, |client| check_srd(client, kind, 0), || qp::create_in(pd, attr, Door::Efadv));
    fn efadv_create_qp_ex(context: *mut ibv_context, attr: *mut sys::ibv_qp_init_attr_ex, own: *mut u8, inlen: u32) -> *mut ibv_qp,
        in context, else std::ptr::null_mut() => {
        let check = |client: &Context| {
            Attributes(own, inlen).need(client, 12)?;
            let [_, kind, wr_flags] = Attributes(own, inlen).read()?;
            require!(kind >> 56 == 0, EINVAL, "the reserved byte is set");
            require!(wr_flags & !WR_WITH_PROCESSING_HINTS == 0, EOPNOTSUPP, "the wr_flags {wr_flags:#x} are not supported");
            check_srd(client, kind as u32, (kind >> 32) as u16)
        };
        checked(context, Verb::CreateQp, check, || qp::create_extended(context, attr, Door::Efadv))
    };
    fn efadv_create_cq(context: *mut ibv_context, attr: *mut sys::ibv_cq_init_attr_ex, own: *mut u8, inlen: u32) -> *mut ibv_cq_ex,
        in context, else std::ptr::null_mut() => {
        let check = |client: &Context| {
            Attributes(own, inlen).need(client, 16)?;
            let [_, wc_flags, flags, ..] = Attributes(own, inlen).read::<7>()?;
            require!(wc_flags & !WC_WITH_SGID == 0 && flags == 0, EOPNOTSUPP, "of the flags, only WITH_SGID is supported");
            Ok(())
        };
        // As `ibv_create_cq_ex` does: libibverbs fills in the queue's public part on the way back.
        let whole = context.byte_sub(std::mem::offset_of!(sys::verbs_context, context)).cast::<sys::verbs_context>();
        checked(context, Verb::CreateCq, check, || (*whole).create_cq_ex.map_or(std::ptr::null_mut(), |create| create(context, attr)))
    };
    fn efadv_cq_from_ibv_cq_ex(cq: *mut ibv_cq_ex) -> *const CqCallbacks, in (*cq).context, else std::ptr::null() =>
        &object::state(cq.cast::<ibv_cq>()).efa;
    fn efadv_qp_from_ibv_qp_ex(qp: *mut ibv_qp) -> *const QpCallbacks, in (*qp).context, else std::ptr::null() =>
        &QP_CALLBACKS;
}
