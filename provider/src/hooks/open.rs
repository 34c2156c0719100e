//! The `open` family, and what opening a path sets off.

use std::ffi::{c_char, c_int, c_uint};

use fabric::control::Request;
use libc::{AT_FDCWD, DIR, FILE};

use super::redirect::{locating, redirected};
use super::{announce_discovery, device, interpose};
use crate::edge::serve;
use crate::ground::descriptor::DIRECTORIES;
use crate::ground::path::{self, PathBuffer, components};
use crate::ground::{Outcome, bytes, fail, keeping_errno, setting};
use crate::membership;
use crate::preload::overlay::{self, Located, Owner};
use crate::preload::{entrance, identity, listing};

/// What an open file is to the caller.
trait Handle: Outcome {
    /// # Safety
    /// The handle is open.
    unsafe fn descriptor(self) -> c_int;
}

impl Handle for c_int {
    unsafe fn descriptor(self) -> c_int {
        self
    }
}

impl Handle for *mut FILE {
    unsafe fn descriptor(self) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { libc::fileno(self) }
    }
}

impl Handle for *mut DIR {
    unsafe fn descriptor(self) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { libc::dirfd(self) }
    }
}

/// How to carry out one call.
enum Way {
    /// Open this path, which lives as long as the call.
    Forward(*const c_char),
    /// Hand over this descriptor, which the library has opened.
    Adopt(c_int),
}

fn contains(path: &[u8], part: &[u8]) -> bool {
    path.windows(part.len()).any(|window| window == part)
}

fn is_directory(fd: c_int) -> bool {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the kernel fills the buffer if it succeeds.
    keeping_errno(|| unsafe {
        libc::syscall(libc::SYS_fstat, fd, status.as_mut_ptr()) == 0
            && status.assume_init().st_mode & libc::S_IFMT == libc::S_IFDIR
    })
}

/// Opens `path` with the `flags` of `open`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn open_path<T: Handle>(at: c_int, path: *const c_char, flags: c_int, call: impl FnOnce(Way) -> T) -> T {
    // SAFETY: the caller's promise.
    let name = unsafe { bytes(path) };
    // libibverbs before rdma-core 25 starts with one of these.
    let directory = name.strip_suffix(b"/abi_version").unwrap_or(name);
    if directory.ends_with(b"class/infiniband_verbs") {
        announce_discovery();
    }
    if !setting::in_fabric() {
        return call(Way::Forward(path));
    }
    // librdmacm would ask the host's ibacm about the fabric's addresses. And when a device file can't be opened,
    // libibverbs tries the link for its number, which is that of /dev/null.
    if name.ends_with(b"run/ibacm.port") || name == b"/dev/char/1:3" {
        return fail(libc::ENOENT);
    }
    if let Some(opened) = identity::open(name, flags) {
        return if opened < 0 { T::FAILED } else { call(Way::Adopt(opened)) };
    }
    if !path::may_concern_node(at, name) {
        return call(Way::Forward(path));
    }
    // SAFETY: the caller's promise.
    unsafe { open_on_node(at, path, flags, call) }
}

/// # Safety
/// `path` is a C string.
#[inline(never)]
unsafe fn open_on_node<T: Handle>(at: c_int, path: *const c_char, flags: c_int, call: impl FnOnce(Way) -> T) -> T {
    let open = |located: Option<&Located>| match located {
        Some(located) => open_visible(located.visible(), located.real(), located.owner(), flags, call),
        None if setting::preloading() => call(Way::Forward(path)),
        // SAFETY: the caller's promise.
        None => match unsafe { mounted(at, path) } {
            Some(visible) => open_visible(visible.as_bytes(), path, Owner::Host, flags, call),
            None => call(Way::Forward(path)),
        },
    };
    let follow =
        flags & libc::O_NOFOLLOW == 0 && flags & (libc::O_CREAT | libc::O_EXCL) != libc::O_CREAT | libc::O_EXCL;
    // SAFETY: the caller's promise.
    unsafe { locating(at, path, follow, open) }
}

/// The absolute form of a path that exists in one of the trees of a node made of mounts.
///
/// # Safety
/// `path` is a C string.
unsafe fn mounted(at: c_int, path: *const c_char) -> Option<PathBuffer> {
    // SAFETY: the caller's promise.
    let name = unsafe { bytes(path) };
    let mut absolute = if name.starts_with(b"/") { PathBuffer::new() } else { overlay::directory(at)? };
    for name in components(name) {
        let parent = absolute.as_bytes().iter().rposition(|byte| *byte == b'/').unwrap_or(0);
        if name == b".." {
            absolute.truncate(parent);
        } else {
            absolute.push(if absolute.as_bytes() == b"/" { b"" } else { b"/" }).and(absolute.push(name)).ok()?;
        }
    }
    (path::starts_in_tree(absolute.as_bytes()) && absolute.exists()).then_some(absolute)
}

/// Opens the file that programs know as `visible`, and the kernel as `real`.
fn open_visible<T: Handle>(
    visible: &[u8],
    real: *const c_char,
    owner: Owner,
    flags: c_int,
    call: impl FnOnce(Way) -> T,
) -> T {
    let wants_content = flags & (libc::O_PATH | libc::O_DIRECTORY) == 0;
    if let Some(kind) = visible.strip_prefix(b"/dev/infiniband/").and_then(device::named).filter(|_| wants_content) {
        let opened = device::open(kind, flags);
        return if opened < 0 { T::FAILED } else { call(Way::Adopt(opened)) };
    }
    if owner == Owner::Node && wants_content && flags & (libc::O_ACCMODE | libc::O_TRUNC) != libc::O_RDONLY {
        return fail(libc::EACCES);
    }
    let is_counter = wants_content && visible.starts_with(b"/sys/") && contains(visible, b"counters/");
    if let Some(node) = is_counter.then(membership::current).flatten() {
        let _ = keeping_errno(|| serve(|| node.ask(&Request::RefreshCounters)));
    }
    let handle = call(Way::Forward(real));
    // SAFETY: the call has just opened the handle.
    if let Some(fd) = (handle != T::FAILED).then(|| unsafe { handle.descriptor() }).filter(|fd| is_directory(*fd)) {
        DIRECTORIES.suspect(fd);
        entrance::note(fd, owner != Owner::Host);
    }
    handle
}

/// Opens a descriptor through `next`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn open_file(at: c_int, path: *const c_char, flags: c_int, next: impl FnOnce(*const c_char) -> c_int) -> c_int {
    let call = |way| match way {
        Way::Forward(path) => next(path),
        Way::Adopt(fd) => fd,
    };
    // SAFETY: the caller's promise.
    unsafe { open_path(at, path, flags, call) }
}

/// Opens a stream through `next`.
///
/// # Safety
/// `path` and `mode` are null or C strings.
#[inline]
unsafe fn open_stream(
    path: *const c_char,
    mode: *const c_char,
    next: impl FnOnce(*const c_char) -> *mut FILE,
) -> *mut FILE {
    // SAFETY: the caller's promise, and an adopted descriptor is the library's to close.
    unsafe {
        let letters = bytes(mode);
        let access = if letters.starts_with(b"r") && !letters.contains(&b'+') { libc::O_RDONLY } else { libc::O_RDWR };
        let flags = access | if letters.contains(&b'e') { libc::O_CLOEXEC } else { 0 };
        open_path(AT_FDCWD, path, flags, |way| match way {
            Way::Forward(path) => next(path),
            Way::Adopt(fd) => {
                let stream = libc::fdopen(fd, mode);
                if stream.is_null() {
                    keeping_errno(|| libc::syscall(libc::SYS_close, fd));
                }
                stream
            }
        })
    }
}

interpose! {
    fn open, open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |next| open_file(AT_FDCWD, path, flags, |path| next(path, flags, mode));
    fn __open_2, __open64_2(path: *const c_char, flags: c_int) -> c_int =
        |next| open_file(AT_FDCWD, path, flags, |path| next(path, flags));
    fn openat, openat64(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |next| open_file(at, path, flags, |path| next(at, path, flags, mode));
    fn __openat_2, __openat64_2(at: c_int, path: *const c_char, flags: c_int) -> c_int =
        |next| open_file(at, path, flags, |path| next(at, path, flags));
    fn fopen, fopen64(path: *const c_char, mode: *const c_char) -> *mut FILE =
        |next| open_stream(path, mode, |path| next(path, mode));
    fn freopen, freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE =
        |next| match bytes(mode) {
            [b'r', rest @ ..] if !rest.contains(&b'+') => {
                redirected(AT_FDCWD, path, true, |path| next(path, mode, stream))
            }
            _ => next(path, mode, stream),
        };
    fn opendir(path: *const c_char) -> *mut DIR = |next| {
        listing::attach(open_path(AT_FDCWD, path, libc::O_DIRECTORY, |way| match way {
            Way::Forward(path) => next(path),
            Way::Adopt(_) => fail(libc::ENOTDIR),
        }))
    };
}
