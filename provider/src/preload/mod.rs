//! Preload isolation: a node made by the library alone.
//!
//! A shell keeps the fabric's variables after `fakeverbs down`, so everything here gives way to the host once the
//! fabric's directory is gone.

pub mod endpoint;
pub mod entrance;
mod files;
pub mod identity;
mod ifaddrs;
pub mod ifreq;
pub mod listing;
mod names;
pub mod netdev;
pub mod overlay;
mod ports;
pub mod routing;
pub mod sockets;
mod table;

use std::ffi::{c_char, c_int};

use crate::hooks::path::PathBuffer;
use crate::hooks::{fail, setting};

/// Whether the library makes this process's node, and the fabric is still there.
pub fn is_active() -> bool {
    setting::preloading() && PathBuffer::in_node(b"").is_ok_and(|root| root.exists())
}

/// Copies `text` and a zero into the caller's buffer, or fails with `errno` if they don't fit.
///
/// # Safety
/// `buffer` has `room` bytes.
unsafe fn copy_out(text: &[u8], buffer: *mut c_char, room: usize, errno: c_int) -> *mut c_char {
    if text.len() >= room {
        return fail(errno);
    }
    // SAFETY: the caller's promise.
    unsafe {
        buffer.copy_from(text.as_ptr().cast(), text.len());
        buffer.add(text.len()).write(0);
    }
    buffer
}

/// Fills an array of C characters with as much of `text` as leaves room for a zero.
fn fill(field: &mut [c_char], text: impl Iterator<Item = u8>) {
    let padded = text.take(field.len() - 1).chain(std::iter::repeat(0));
    field.iter_mut().zip(padded).for_each(|(slot, byte)| *slot = byte as c_char);
}
