//! Registers the driver with the process's own libibverbs.

mod callbacks;
mod layout;
mod legacy;
mod library;
mod quiet;

use std::ffi::{CStr, CString};
use std::sync::{Mutex, PoisonError};

use fabric::abi::nldev::DRIVER_ID;

use crate::{edge, forks, membership};
use library::Library;

/// Called when a program starts to look for RDMA devices, in a fabric or not.
pub fn on_discovery() {
    // A process can hold several copies of libibverbs: Python wheels bundle their own.
    static MET: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let _ = edge::guard(|| {
        let _forks = forks::Deferral::begin();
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
