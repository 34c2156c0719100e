//! Registers the driver with the process's own libibverbs.

mod callbacks;
mod layout;
mod legacy;
mod library;
mod quiet;

use std::ffi::{CStr, CString, c_int};
use std::sync::{Mutex, PoisonError};

use crate::{edge, membership, sys};
use library::Library;

/// The zeroed bytes that follow every object handed to libibverbs, for its private fields.
pub const PRIVATE_TAIL: usize = 64;

/// The room for an `ibv_qp_ex` and libibverbs' private fields after it, in any release.
pub const QP_SIZE: usize = 512;

/// The `rdma_driver_id` of every emulated device. No kernel driver has it, and a match on it outranks the match on a
/// PCI id by which a linked libmlx5 would take an emulated ConnectX.
pub const DRIVER_ID: u32 = u32::from_be_bytes(*b"fake");

/// Called when a program starts to look for RDMA devices, in a fabric or not.
pub fn on_discovery() {
    // A process can hold several copies of libibverbs: Python wheels bundle their own.
    static MET: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let _ = edge::guard(|| {
        let mut met = MET.lock().unwrap_or_else(PoisonError::into_inner);
        for path in library::loaded() {
            if !met.contains(&path)
                && let Some(library) = Library::open(&path)
            {
                meet(library, &path);
                met.push(path);
            }
        }
        Ok(())
    });
}

/// Registers with one libibverbs. Outside a fabric, rdma-core is left untouched.
fn meet(library: Library, path: &CStr) {
    let in_fabric = membership::current().is_some();
    if in_fabric {
        match layout::measure(&library) {
            Ok(layout) => callbacks::register(layout),
            Err(cause) => edge::complain(format_args!(
                "{} can't use emulated devices: {cause}; rdma-core 28 to 65 is known to work",
                path.to_string_lossy()
            )),
        }
    }
    if (quiet::is_on() && legacy::register(&library)) || in_fabric {
        library.keep_loaded();
    }
}

/// Makes `ibv_qp_to_qp_ex` accept a queue pair that starts a buffer of `QP_SIZE` bytes.
///
/// # Safety
/// `qp` points to such a buffer, and its context is set. So are its `wr_*` members, because the flag of an old
/// release lies where a newer one has the last of them.
pub unsafe fn mark_extended(qp: *mut sys::ibv_qp) {
    // SAFETY: the context is one of ours, and the measured offset is aligned and within `QP_SIZE`.
    unsafe {
        let layout = callbacks::layout_of((*(*qp).context).device);
        qp.byte_add(layout.qp_mask_offset).cast::<u32>().write(layout::QP_EXTENDED);
    }
}

/// Fills in the private fields by which libibverbs decides whether a region's pages need fork protection.
///
/// # Safety
/// `mr` is followed by [`PRIVATE_TAIL`] bytes.
pub unsafe fn describe_mr(mr: *mut sys::ibv_mr, is_host_memory: bool, access: c_int) {
    // `verbs_mr` adds `mr_type`, where 0 is a plain region and 1 a null one, and `access`.
    // SAFETY: the tail has room for both.
    unsafe { mr.add(1).cast::<[c_int; 2]>().write([c_int::from(!is_host_memory), access]) }
}
