//! Finds the copies of libibverbs that the process has loaded, and their symbols.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

/// A reference to a libibverbs that was loaded already.
pub struct Library(NonNull<c_void>);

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
        // SAFETY: with RTLD_NOLOAD no constructor runs.
        found(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    /// The library's own definition of a function, in its default version.
    ///
    /// # Safety
    /// `F` is the function's pointer type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open.
        let address = found(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })?;
        // SAFETY: the caller vouches for the type.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }

    /// Keeps the library loaded for good, since the program's `dlclose` would lose a registration.
    pub fn keep_loaded(self) {
        std::mem::forget(self);
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and this is its only owner.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// The loader's answer. A failure is taken out of `dlerror`, where the program would mistake it for its own.
fn found(answer: *mut c_void) -> Option<NonNull<c_void>> {
    if answer.is_null() {
        // SAFETY: `dlerror` has no preconditions.
        unsafe { libc::dlerror() };
    }
    NonNull::new(answer)
}
