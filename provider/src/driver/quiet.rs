//! Quiet mode: drops libibverbs' warnings about drivers, their configuration, and the devices that it is told to.
//!
//! The warnings are recognised by their format strings on the way to `fprintf`. Discovery itself is left alone, so
//! the devices that a program gets can't change.

use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::ground::export_jump;
use crate::{edge, membership};

/// Comma-separated globs on the names of devices and of their kernel drivers.
const VARIABLE: &str = "FAKEVERBS_QUIET";

/// The globs in force. Quiet mode is off without any, which is the default in a fabric, so that a fixture shows what
/// the real host would.
fn globs() -> Vec<CString> {
    let default = || OsString::from(if membership::current().is_some() { "" } else { "usnic*" });
    let list = std::env::var_os(VARIABLE).unwrap_or_else(default);
    let globs = list.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    globs.filter(|glob| !glob.is_empty()).filter_map(|glob| CString::new(glob).ok()).collect()
}

/// Whether any warning is dropped.
pub fn is_on() -> bool {
    !globs().is_empty()
}

/// Whether the warnings about a device are dropped. They give its name or that of its `uverbsN`, or the path of either
/// in sysfs.
pub fn hides(device: &CStr) -> bool {
    let device = Path::new(OsStr::from_bytes(device.to_bytes()));
    let directory = if device.to_string_lossy().contains('/') {
        device.to_owned()
    } else {
        let sysfs = std::env::var_os("SYSFS_PATH").map_or_else(|| PathBuf::from("/sys"), PathBuf::from);
        let uverbs = sysfs.join("class/infiniband_verbs").join(device);
        if uverbs.exists() { uverbs } else { sysfs.join("class/infiniband").join(device) }
    };
    let name = match std::fs::read(directory.join("ibdev")) {
        Ok(name) => OsStr::from_bytes(name.trim_ascii()).to_owned(),
        Err(_) => device.file_name().unwrap_or_default().to_owned(),
    };
    let driver = std::fs::read_link(directory.join("device/driver")).unwrap_or_default();
    let globs = globs();
    let names = [Some(name.as_os_str()), driver.file_name()].into_iter().flatten();
    names.filter_map(|name| CString::new(name.as_bytes()).ok()).any(|name| {
        // SAFETY: both are C strings.
        globs.iter().any(|glob| unsafe { libc::fnmatch(glob.as_ptr(), name.as_ptr(), 0) } == 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn fakeverbs_hides_stale_drivers() -> bool {
    edge::guard(|| Ok(is_on())).unwrap_or(false)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fakeverbs_hides_device(device: *const c_char) -> bool {
    // SAFETY: it is the argument of a `%s`, and not null.
    edge::guard(|| Ok(hides(unsafe { CStr::from_ptr(device) }))).unwrap_or(false)
}

unsafe extern "C" {
    fn fakeverbs_fprintf();
    fn fakeverbs_fprintf_chk();
}

// A cdylib exports only what Rust defines, and a jump keeps the variadic arguments of `warnings.c` in place.
export_jump!(fprintf => fakeverbs_fprintf);
export_jump!(__fprintf_chk => fakeverbs_fprintf_chk);
