//! Finds out which paths concern a node, at almost no cost for the others.

use std::ffi::{c_char, c_int};
use std::io::Write;

use super::descriptor::DIRECTORIES;
use super::{Outcome, bytes, fail, keeping_errno, setting};
use crate::preload::entrance;
use crate::preload::overlay::{self, Located};

/// Small enough for a signal handler's stack.
pub const ROOM: usize = 2048;

/// A C string on the stack.
pub struct PathBuffer {
    bytes: [u8; ROOM],
    length: usize,
}

impl PathBuffer {
    pub fn new() -> Self {
        Self { bytes: [0; ROOM], length: 0 }
    }

    /// The fabric's directory, followed by `tail`.
    pub fn in_fabric(tail: &[u8]) -> Result<Self, c_int> {
        let mut path = Self::new();
        path.extend(setting::FABRIC.bytes())?;
        path.push(tail)?;
        Ok(path)
    }

    /// The directory of the node's own files, followed by `tail`.
    pub fn in_node(tail: &[u8]) -> Result<Self, c_int> {
        let mut path = Self::in_fabric(overlay::NODES)?;
        path.extend(setting::NODE.bytes())?;
        path.push(tail)?;
        Ok(path)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    pub fn as_ptr(&self) -> *const c_char {
        self.bytes.as_ptr().cast()
    }

    pub fn push(&mut self, tail: &[u8]) -> Result<(), c_int> {
        self.extend(tail.iter().copied())
    }

    fn extend(&mut self, tail: impl Iterator<Item = u8>) -> Result<(), c_int> {
        for byte in tail {
            *self.bytes[..ROOM - 1].get_mut(self.length).ok_or(libc::ENAMETOOLONG)? = byte;
            self.truncate(self.length + 1);
        }
        Ok(())
    }

    /// Appends text that is formatted without an allocation.
    pub fn format(&mut self, text: std::fmt::Arguments<'_>) -> Result<(), c_int> {
        let mut free = &mut self.bytes[self.length..ROOM - 1];
        free.write_fmt(text).map_err(|_| libc::ENAMETOOLONG)?;
        let length = ROOM - 1 - free.len();
        self.truncate(length);
        Ok(())
    }

    pub fn truncate(&mut self, length: usize) {
        (self.length, self.bytes[length]) = (length, 0);
    }

    /// Whether the host has this path.
    pub fn exists(&self) -> bool {
        // SAFETY: the buffer holds a C string.
        unsafe { exists(self.as_ptr()) }
    }

    /// The directory that the kernel has for `at`, a descriptor or `AT_FDCWD`.
    pub fn of_directory(at: c_int) -> Option<Self> {
        let mut path = Self::new();
        let length = if at == libc::AT_FDCWD {
            // SAFETY: the buffer has the size given.
            keeping_errno(|| unsafe { libc::syscall(libc::SYS_getcwd, path.bytes.as_mut_ptr(), ROOM) }) - 1
        } else {
            let mut link = [0; 32];
            write!(&mut link[..], "/proc/self/fd/{at}").ok()?;
            // SAFETY: the link's name ends with a zero.
            unsafe { read_link(link.as_ptr().cast(), &mut path.bytes[..ROOM - 1]) }.ok()?.len() as i64
        };
        path.truncate(length.try_into().ok()?);
        path.as_bytes().starts_with(b"/").then_some(path)
    }
}

/// Whether the host has a path.
///
/// # Safety
/// `path` is a C string.
pub unsafe fn exists(path: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    keeping_errno(|| unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, path, libc::F_OK) == 0 })
}

/// The host's `readlink`.
///
/// # Safety
/// `path` is a C string.
pub unsafe fn read_link(path: *const c_char, room: &mut [u8]) -> Result<&[u8], c_int> {
    let length = keeping_errno(|| {
        // SAFETY: the caller's promise, and the buffer has the size given.
        let result =
            unsafe { libc::syscall(libc::SYS_readlinkat, libc::AT_FDCWD, path, room.as_mut_ptr(), room.len()) };
        usize::try_from(result).map_err(|_| nix::errno::Errno::last_raw())
    })?;
    if length < room.len() { Ok(&room[..length]) } else { Err(libc::ENAMETOOLONG) }
}

/// The names in a path, without `.`.
pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Whether a path, taken from the root, starts where a node has files: in sysfs, `/dev` itself or `/dev/infiniband`.
#[inline]
pub fn starts_in_tree(path: &[u8]) -> bool {
    let mut names = components(path).skip_while(|name| *name == b"..");
    match names.next() {
        Some(b"sys") => true,
        Some(b"dev") => matches!(names.next(), None | Some(b"infiniband" | b"..")),
        _ => false,
    }
}

/// Whether a path may lead to a file of the node's.
#[inline]
pub fn may_concern_node(at: c_int, path: &[u8]) -> bool {
    match path {
        [] => false,
        [b'/', ..] => starts_in_tree(path),
        _ => !DIRECTORIES.is_ordinary(at) || starts_in_tree(path),
    }
}

/// The name that programs know for the directory `at`. Whether it is the node's is noted for the next time.
pub fn directory(at: c_int) -> Option<PathBuffer> {
    let mut path = PathBuffer::of_directory(at);
    if let Some(path) = &mut path {
        let hidden = path.length - overlay::visible(path.as_bytes()).len();
        if hidden > 0 && entrance::is_through_node(at) {
            path.bytes.copy_within(hidden..path.length, 0);
            path.truncate(path.length - hidden);
        }
    }
    DIRECTORIES.learn(at, path.as_ref().is_some_and(|path| starts_in_tree(path.as_bytes())));
    path
}

/// Runs `call` with what `path` leads to on the node, or with `None` if it is the host's business.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn locating<T: Outcome>(
    at: c_int,
    path: *const c_char,
    follow: bool,
    call: impl FnOnce(Option<&Located>) -> T,
) -> T {
    /// Keeps the buffers out of the hook's own frame.
    #[inline(never)]
    fn closely<T: Outcome>(at: c_int, path: &[u8], follow: bool, call: impl FnOnce(Option<&Located>) -> T) -> T {
        match &overlay::locate(at, path, follow) {
            Ok(located) => call(located.as_ref()),
            Err(errno) => fail(*errno),
        }
    }
    // SAFETY: the caller's promise.
    let name = if setting::preloading() { unsafe { bytes(path) } } else { &[] };
    if may_concern_node(at, name) { closely(at, name, follow, call) } else { call(None) }
}

/// Runs `call` with the path that the kernel must be given for `path`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn redirected<T: Outcome>(
    at: c_int,
    path: *const c_char,
    follow: bool,
    call: impl FnOnce(*const c_char) -> T,
) -> T {
    // SAFETY: the caller's promise.
    unsafe { locating(at, path, follow, |located| call(located.map_or(path, Located::real))) }
}
