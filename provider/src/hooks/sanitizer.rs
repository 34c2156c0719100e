//! The functions that AddressSanitizer's runtime calls if a program has them.

use std::ffi::{c_char, c_void};

use crate::edge::serve;

/// AddressSanitizer refuses to start behind a preloaded library, lest that hide its `malloc`. This one doesn't.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Runs before each of its reports, which can't say that a request owns the memory.
#[unsafe(no_mangle)]
extern "C" fn __asan_on_error() {
    let _ = serve(|| {
        // SAFETY: the name is a C string, and the runtime's function of that name has this type.
        let address = unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"__asan_get_report_address".as_ptr());
            std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> u64>>(symbol)
        };
        address.into_iter().for_each(|address| crate::pages::report_touch(address()));
        Ok(())
    });
}
