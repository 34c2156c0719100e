//! Finds out which paths concern a node, at almost no cost for the others.

use std::ffi::{c_char, c_int};
use std::io::Write;

use super::descriptor::DIRECTORIES;
use super::{keeping_errno, setting};

/// Small enough for a signal handler's stack.
pub const ROOM: usize = 2048;

/// What lies between the fabric's directory and a node's name in `fabric::control::node_root`.
pub const NODES: &[u8] = b"/nodes/";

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
        let mut path = Self::in_fabric(NODES)?;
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

    /// Drops the first `count` bytes.
    pub fn drop_front(&mut self, count: usize) {
        self.bytes.copy_within(count..self.length, 0);
        self.truncate(self.length - count);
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
