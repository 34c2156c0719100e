//! Registers the driver with the process's own libibverbs.

mod callbacks;
mod layout;
mod legacy;
mod library;
mod quiet;

use std::ffi::{CStr, CString};
use std::sync::{Mutex, PoisonError};

use crate::{edge, membership};
use library::Library;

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
        match layout::measure(&library, callbacks::DEVICE_OPS_HEAD) {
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
