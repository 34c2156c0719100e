//! C strings, in and out.

use std::ffi::{CStr, c_char, c_int};

use super::outcome::fail;

/// The bytes of a C string; none for a null pointer.
///
/// # Safety
/// `string` is null or a C string that outlives the result.
pub unsafe fn bytes<'a>(string: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if string.is_null() { &[] } else { unsafe { CStr::from_ptr(string) }.to_bytes() }
}

/// Copies `text` and a zero into the caller's buffer, or fails with `errno` if they don't fit.
///
/// # Safety
/// `buffer` has `room` bytes.
pub unsafe fn copy_out(text: &[u8], buffer: *mut c_char, room: usize, errno: c_int) -> *mut c_char {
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
pub fn fill(field: &mut [c_char], text: impl Iterator<Item = u8>) {
    let padded = text.take(field.len() - 1).chain(std::iter::repeat(0));
    field.iter_mut().zip(padded).for_each(|(slot, byte)| *slot = byte as c_char);
}
