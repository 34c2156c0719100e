//! Finds the copies of libibverbs that the process has loaded, and their symbols.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix;

/// A reference to a libibverbs that was loaded already.
pub struct Library(unix::Library);

/// The path of every loaded libibverbs.
pub fn loaded() -> Vec<CString> {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _size: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid object with a C string for a name, and `found` is the vector below.
        let (path, found) = unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *found.cast::<Vec<CString>>()) };
        let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        // Bundled copies have names like `libibverbs-1a2b3c.so.1`.
        if file.starts_with(b"libibverbs.") || file.starts_with(b"libibverbs-") {
            found.push(path.to_owned());
        }
        0
    }
    let mut found = Vec::<CString>::new();
    // SAFETY: `visit` takes the vector that it is given, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

impl Library {
    /// Refers to the library at `path` without loading anything.
    pub fn open(path: &CStr) -> Option<Self> {
        let path = OsStr::from_bytes(path.to_bytes());
        // SAFETY: with RTLD_NOLOAD no constructor runs.
        unsafe { unix::Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok().map(Self)
    }

    /// The library's own definition of a function, in its default version. A failure leaves nothing in `dlerror`,
    /// where the program would mistake it for its own.
    ///
    /// # Safety
    /// `F` is the function's pointer type, and the function is not called once the library may be gone.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, which holds a null address as `None`.
        *unsafe { self.0.get::<Option<F>>(name.as_bytes()) }.ok()?
    }

    /// Keeps the library loaded for good, since the program's `dlclose` would lose a registration.
    pub fn keep_loaded(self) {
        self.0.into_raw();
    }
}
