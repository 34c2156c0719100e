//! The libc functions that the library interposes.
//!
//! A hook runs in every process of a job, perhaps in a signal handler, after `vfork` or before any constructor. So
//! until it knows that a call concerns RDMA it takes no lock and allocates nothing. A thread may be cancelled inside
//! the function that a hook forwards to, which unwinds through the hook: hence the `C-unwind` ABI, and no call that
//! may block inside [`serve`].
//!
//! A sanitizer calls `dlsym` and `sigaction` before instrumented code can run, so `cfg(sanitized)` leaves their hooks out.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64")))]
compile_error!("the hooks need a 64-bit ABI that passes variadic integers like named ones");

/// Exports functions in place of libc's. Each name before the parameters is one spelling of the same function, and
/// the body gets the definition that it hides as `next`.
macro_rules! define_hooks {
    ($(fn $($name:ident),+ ($($parameters:tt)*) -> $result:ty = |$next:ident| $body:expr;)+) => {
        $($crate::hooks::interpose!(@each [unsafe(no_mangle)] $($name)+, ($($parameters)*) $result, $next, $body);)+
    };
    (behind_jumps: $(fn $($name:ident),+ ($($parameters:tt)*) -> $result:ty = |$next:ident| $body:expr;)+) => {
        $($crate::hooks::interpose!(@each [inline(never)] $($name)+, ($($parameters)*) $result, $next, $body);)+
        mod exported {
            $($($crate::ground::export_jump!($name => super::$name);)+)+
        }
    };
    (@each $attribute:tt $($name:ident)+, $parameters:tt $result:ty, $next:ident, $body:expr) => {
        $($crate::hooks::interpose!(@one $attribute $name $parameters $result, $next, $body);)+
    };
    (@one [$($attribute:tt)+] $name:ident ($($parameter:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        #[$($attribute)+]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            static HIDDEN: $crate::ground::next::Symbol = $crate::ground::next::Symbol::new(stringify!($name));
            let Some(address) = HIDDEN.address() else { return $crate::ground::fail(libc::ENOSYS) };
            // SAFETY: the hidden function has this signature, and the arguments are the caller's promise to libc.
            unsafe {
                let $next = std::mem::transmute::<usize, unsafe extern "C-unwind" fn($($type),*) -> $result>(address);
                $body
            }
        }
    };
}
pub(crate) use define_hooks as interpose;

mod allocator;
mod device;
mod directory;
mod duplicate;
mod files;
mod hostname;
mod ifaddrs;
#[cfg(not(sanitized))]
mod lookup;
mod memory;
mod names;
mod open;
mod redirect;
mod sanitizer;
#[cfg(not(sanitized))]
mod signals;
mod socket;
mod spinning;
mod stand_in;
mod stat;
mod user;

use crate::edge::serve;

/// Tells the driver that the program has started to look for devices.
fn announce_discovery() {
    let _ = serve(|| {
        crate::driver::on_discovery();
        Ok(())
    });
}
