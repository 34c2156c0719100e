//! What the environment says about this process, read without a lock or an allocation.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU8, Ordering};

use fabric::control::{FABRIC_VARIABLE, ISOLATION_VARIABLE, NODE_VARIABLE};

use super::bytes;

const UNKNOWN: u8 = 0;
const OUTSIDE: u8 = 1;
const MOUNT: u8 = 2;
const PRELOAD: u8 = 3;

static MODE: AtomicU8 = AtomicU8::new(UNKNOWN);

/// The fabric's directory.
pub static FABRIC: Remembered<{ libc::PATH_MAX as usize }> = Remembered::new();
/// The node's name.
pub static NODE: Remembered<256> = Remembered::new();

/// A copy of a variable, because programs that set their title overwrite the environment. Threads that race to
/// fill it write the same bytes.
pub struct Remembered<const SIZE: usize>([AtomicU8; SIZE]);

impl<const SIZE: usize> Remembered<SIZE> {
    const fn new() -> Self {
        Self([const { AtomicU8::new(0) }; SIZE])
    }

    fn set(&self, value: &[u8]) {
        self.0.iter().zip(value).for_each(|(slot, byte)| slot.store(*byte, Ordering::Relaxed));
    }

    /// The value, once [`in_fabric`] has been true.
    pub fn bytes(&self) -> impl Iterator<Item = u8> + Clone {
        self.0.iter().map(|byte| byte.load(Ordering::Relaxed)).take_while(|byte| *byte != 0)
    }
}

/// False until libc has started.
pub fn is_known() -> bool {
    mode();
    MODE.load(Ordering::Acquire) != UNKNOWN
}

/// Whether the process is on a node.
#[inline]
pub fn in_fabric() -> bool {
    mode() >= MOUNT
}

/// Whether the process is on a node that this library alone makes.
#[inline]
pub fn preloading() -> bool {
    mode() == PRELOAD
}

#[inline]
fn mode() -> u8 {
    match MODE.load(Ordering::Acquire) {
        UNKNOWN => read(),
        mode => mode,
    }
}

/// Reads `environ` itself: bash exports a `getenv` of its own, which is not ready for every caller.
#[cold]
fn read() -> u8 {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // SAFETY: a plain read of libc's variable.
    let entries = unsafe { environ };
    if entries.is_null() {
        // libc has not started yet: ask again later.
        return OUTSIDE;
    }
    let variable = |name: &str| {
        // SAFETY: `environ` is an array of C strings that ends with a null pointer.
        let all = (0..).map_while(|index| unsafe { (*entries.add(index)).as_ref().map(|entry| bytes(entry)) });
        all.into_iter().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    };
    let mode = match (variable(FABRIC_VARIABLE), variable(NODE_VARIABLE)) {
        (Some(fabric @ [_, ..]), Some(node)) => {
            FABRIC.set(fabric);
            NODE.set(node);
            if variable(ISOLATION_VARIABLE) == Some(b"preload") { PRELOAD } else { MOUNT }
        }
        _ => OUTSIDE,
    };
    MODE.store(mode, Ordering::Release);
    mode
}
