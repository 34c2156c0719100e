//! The driver for libibverbs 1.x, whose `ibv_register_driver` is public and works. It serves quiet mode only.
//!
//! It claims nothing, so that real providers get their turn and no dead device is listed. It only tells libibverbs
//! that a quiet device has a driver, which keeps the warning away even where another library has taken `fprintf`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::{Mutex, PoisonError};

use super::library::Library;
use super::quiet;
use crate::{edge, sys};

/// `ibv_sysfs_dev`, the same from libibverbs 1.1.8 to rdma-core 12.
#[repr(C)]
struct Candidate {
    names: [[u8; sys::IBV_SYSFS_NAME_MAX as usize]; 2],
    sysfs_path: [u8; sys::IBV_SYSFS_PATH_MAX as usize],
    ibdev_path: [u8; sys::IBV_SYSFS_PATH_MAX as usize],
    next: *mut Candidate,
    abi_version: c_int,
    have_driver: c_int,
}

/// Registers, if the library is a 1.x.
pub fn register(library: &Library) -> bool {
    type Offer = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
    // From rdma-core 13 on the function is an empty stub with no default version, which this doesn't find.
    // SAFETY: this is its signature in `infiniband/driver.h`.
    let register = unsafe { library.function::<unsafe extern "C" fn(*const c_char, Offer)>("ibv_register_driver") };
    // SAFETY: the name is static.
    register.map(|register| unsafe { register(c"fakeverbs".as_ptr(), offer) }).is_some()
}

/// libibverbs offers a device once before it loads the providers, and once after if nobody took it.
unsafe extern "C" fn offer(sysfs_path: *const c_char, abi_version: c_int) -> *mut c_void {
    static OFFERED: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let _ = edge::guard(|| {
        // SAFETY: libibverbs passes a C string.
        let path = unsafe { CStr::from_ptr(sysfs_path) }.to_owned();
        let mut offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner);
        if !offered.contains(&path) {
            offered.push(path);
        } else if quiet::hides(&path) {
            // SAFETY: the path is a member of an `ibv_sysfs_dev`, which nothing else uses meanwhile.
            let candidate =
                unsafe { &mut *sysfs_path.byte_sub(offset_of!(Candidate, sysfs_path)).cast::<Candidate>().cast_mut() };
            let uverbs = CStr::from_bytes_until_nul(&candidate.names[0]).unwrap_or(c"\n");
            // A vendor's fork may have another layout, which is then left alone.
            if path.to_bytes().ends_with(uverbs.to_bytes()) && candidate.abi_version == abi_version {
                candidate.have_driver = 1;
            }
        }
        Ok(())
    });
    std::ptr::null_mut()
}
