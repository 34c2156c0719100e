//! The libc functions that the library interposes.
//!
//! A hook runs in every process of a job, perhaps in a signal handler, after `vfork` or before any constructor. So
//! until it knows that a call concerns RDMA it takes no lock and allocates nothing. A thread may be cancelled inside
//! the function that a hook forwards to, which unwinds through the hook: hence the `C-unwind` ABI, and no call that
//! may block inside [`serve`].

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64")))]
compile_error!("the hooks need a 64-bit ABI that passes variadic integers like named ones");

/// Exports functions in place of libc's. Each name before the parameters is one spelling of the same function, and
/// the body gets the definition that it hides as `next`.
macro_rules! define_hooks {
    ($(fn $($name:ident),+ ($($parameters:tt)*) -> $result:ty = |$next:ident| $body:expr;)+) => {
        $($crate::hooks::interpose!(@each $($name)+, ($($parameters)*) $result, $next, $body);)+
    };
    (@each $($name:ident)+, $parameters:tt $result:ty, $next:ident, $body:expr) => {
        $($crate::hooks::interpose!(@one $name $parameters $result, $next, $body);)+
    };
    (@one $name:ident ($($parameter:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            static HIDDEN: $crate::hooks::next::Symbol = $crate::hooks::next::Symbol::new(stringify!($name));
            let Some(address) = HIDDEN.address() else { return $crate::hooks::fail(libc::ENOSYS) };
            // SAFETY: the hidden function has this signature, and the arguments are the caller's promise to libc.
            unsafe {
                let $next = std::mem::transmute::<usize, unsafe extern "C-unwind" fn($($type),*) -> $result>(address);
                $body
            }
        }
    };
}
pub(crate) use define_hooks as interpose;

pub mod descriptor;
mod device;
pub mod next;
mod open;
pub mod path;
pub mod setting;
mod socket;
pub mod stand_in;
pub mod stat;

use std::ffi::{CStr, c_char, c_int};

use fabric::VerbError;
use nix::errno::Errno;

/// What a libc function returns, with its way to say that it failed.
pub trait Outcome: Copy + PartialEq {
    const FAILED: Self;
}

impl Outcome for c_int {
    const FAILED: Self = -1;
}

impl Outcome for isize {
    const FAILED: Self = -1;
}

impl Outcome for i64 {
    const FAILED: Self = -1;
}

impl Outcome for u32 {
    const FAILED: Self = 0;
}

impl Outcome for () {
    const FAILED: Self = ();
}

impl<T> Outcome for *mut T {
    const FAILED: Self = std::ptr::null_mut();
}

/// Fails as libc does.
pub fn fail<T: Outcome>(errno: c_int) -> T {
    Errno::set_raw(errno);
    T::FAILED
}

/// Runs system calls of the hooks' own, which must not show in the caller's errno.
pub fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    let saved = Errno::last_raw();
    let result = body();
    Errno::set_raw(saved);
    result
}

/// Runs code that is free to allocate, panic and talk to the supervisor. A cancellation waits until it is over,
/// because one that met `catch_unwind` would abort the process.
pub fn serve<T>(body: impl FnOnce() -> Result<T, VerbError>) -> Result<T, c_int> {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C-unwind" {
        fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
    }
    let mut state = 0;
    // SAFETY: the state is a valid one, and so is the pointer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = crate::edge::guard(body);
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

/// Tells the driver that the program has started to look for devices.
fn announce_discovery() {
    let _ = serve(|| {
        crate::driver::on_discovery();
        Ok(())
    });
}

/// The bytes of a C string; none for a null pointer.
///
/// # Safety
/// `string` is null or a C string that outlives the result.
pub unsafe fn bytes<'a>(string: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if string.is_null() { &[] } else { unsafe { CStr::from_ptr(string) }.to_bytes() }
}

/// AddressSanitizer refuses to start behind a preloaded library, lest that hide its `malloc`. This one doesn't.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
