//! The calls that use a path without opening it, and the working directory.

use std::ffi::{c_char, c_int, c_void};

use libc::AT_FDCWD;

use super::interpose;
use super::redirect::{follows, locating, redirected};
use crate::ground::descriptor::DIRECTORIES;
use crate::ground::path::{self, PathBuffer};
use crate::ground::{bytes, copy_out, fail, setting};
use crate::preload::entrance;
use crate::preload::overlay::{self, Located, Owner};

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// Hands over `text` as `getcwd` and `realpath` do: in the caller's buffer, or else in one from `malloc`.
///
/// # Safety
/// `buffer` is null or has `room` bytes.
unsafe fn hand_over(text: &[u8], buffer: *mut c_char, room: usize) -> *mut c_char {
    // SAFETY: the caller's promise, or a new allocation of the size given.
    unsafe {
        if !buffer.is_null() {
            return copy_out(text, buffer, room, libc::ERANGE);
        }
        let room = room.max(text.len() + 1);
        let buffer = libc::malloc(room).cast::<c_char>();
        if buffer.is_null() { buffer } else { copy_out(text, buffer, room, libc::ERANGE) }
    }
}

/// # Safety
/// The arguments are those of a call to `realpath`.
unsafe fn canonical(
    path: *const c_char,
    buffer: *mut c_char,
    next: impl FnOnce(*const c_char) -> *mut c_char,
) -> *mut c_char {
    let resolve = |located: Option<&Located>| match located {
        Some(located) if located.owner() != Owner::Host => {
            let visible = located.visible();
            // SAFETY: a buffer for `realpath` has this size.
            unsafe { hand_over(visible.strip_suffix(b"/").unwrap_or(visible), buffer, PATH_MAX) }
        }
        _ => next(located.map_or(path, Located::real)),
    };
    // SAFETY: the caller's promise.
    unsafe { locating(AT_FDCWD, path, true, resolve) }
}

/// # Safety
/// The arguments are those of a call to `readlinkat`.
unsafe fn link_target(
    at: c_int,
    path: *const c_char,
    (buffer, room): (*mut u8, usize),
    next: impl FnOnce(*const c_char) -> isize,
) -> isize {
    let read = |located: Option<&Located>| match located {
        Some(located) if located.is_special() => fail(libc::EINVAL),
        _ => next(located.map_or(path, Located::real)),
    };
    // SAFETY: the caller's promise.
    unsafe {
        let length = locating(at, path, false, read);
        let is_magic = length > 0 && setting::preloading() && bytes(path).starts_with(b"/proc/");
        is_magic.then(|| visible_target(path, std::slice::from_raw_parts_mut(buffer, room))).flatten().unwrap_or(length)
    }
}

/// Reads a link of `/proc` again if it leads into a node's tree, as that for the working directory may.
///
/// # Safety
/// `path` is a C string.
#[inline(never)]
unsafe fn visible_target(path: *const c_char, buffer: &mut [u8]) -> Option<isize> {
    let mut room = [0; path::ROOM];
    // SAFETY: the caller's promise.
    let real = unsafe { path::read_link(path, &mut room) }.ok()?;
    let visible = Some(overlay::visible(real)).filter(|visible| visible.len() < real.len())?;
    Some(buffer.iter_mut().zip(visible).map(|(slot, byte)| *slot = *byte).count() as isize)
}

/// # Safety
/// The arguments are those of a call to `getcwd`.
#[inline]
unsafe fn working_directory(buffer: *mut c_char, room: usize, next: impl FnOnce() -> *mut c_char) -> *mut c_char {
    if !setting::preloading() || DIRECTORIES.is_ordinary(AT_FDCWD) {
        return next();
    }
    match overlay::directory(AT_FDCWD) {
        // SAFETY: the caller's promise.
        Some(known) if path::starts_in_tree(known.as_bytes()) => unsafe { hand_over(known.as_bytes(), buffer, room) },
        _ => next(),
    }
}

/// Takes note of a change of the working directory. `as_node` says whether the way led through the node's view.
fn moved(result: c_int, as_node: impl FnOnce() -> bool) -> c_int {
    if result == 0 && setting::in_fabric() {
        // A `vfork` child shares the note with its parent, so it changes only where it matters.
        let real = PathBuffer::of_directory(AT_FDCWD);
        if real.is_some_and(|real| overlay::visible(real.as_bytes()).len() < real.as_bytes().len()) {
            entrance::note(AT_FDCWD, as_node());
        }
        overlay::directory(AT_FDCWD);
    }
    result
}

/// Runs a call that changes `path`, unless that is the node's: it would reach the host's file of the same name.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn changing(at: c_int, path: *const c_char, call: impl FnOnce() -> c_int) -> c_int {
    let is_nodes = |located: Option<&Located>| c_int::from(located.is_some_and(|it| it.owner() == Owner::Node));
    // SAFETY: the caller's promise.
    match unsafe { locating(at, path, false, is_nodes) } {
        0 => call(),
        1 => fail(libc::EACCES),
        failed => failed,
    }
}

interpose! {
    fn access, eaccess, euidaccess(path: *const c_char, mode: c_int) -> c_int =
        |next| redirected(AT_FDCWD, path, true, |path| next(path, mode));
    fn faccessat(at: c_int, path: *const c_char, mode: c_int, flags: c_int) -> c_int =
        |next| redirected(at, path, follows(flags), |path| next(at, path, mode, flags));
    fn statfs, statfs64, statvfs, statvfs64(path: *const c_char, status: *mut c_void) -> c_int =
        |next| redirected(AT_FDCWD, path, true, |path| next(path, status));
    fn pathconf(path: *const c_char, name: c_int) -> i64 =
        |next| redirected(AT_FDCWD, path, true, |path| next(path, name));
    fn inotify_add_watch(fd: c_int, path: *const c_char, mask: u32) -> c_int =
        |next| redirected(AT_FDCWD, path, mask & libc::IN_DONT_FOLLOW == 0, |path| next(fd, path, mask));
    fn getxattr(path: *const c_char, name: *const c_char, value: *mut c_void, room: usize) -> isize =
        |next| redirected(AT_FDCWD, path, true, |path| next(path, name, value, room));
    fn lgetxattr(path: *const c_char, name: *const c_char, value: *mut c_void, room: usize) -> isize =
        |next| redirected(AT_FDCWD, path, false, |path| next(path, name, value, room));
    fn listxattr(path: *const c_char, list: *mut c_char, room: usize) -> isize =
        |next| redirected(AT_FDCWD, path, true, |path| next(path, list, room));
    fn llistxattr(path: *const c_char, list: *mut c_char, room: usize) -> isize =
        |next| redirected(AT_FDCWD, path, false, |path| next(path, list, room));

    fn readlink(path: *const c_char, buffer: *mut u8, room: usize) -> isize =
        |next| link_target(AT_FDCWD, path, (buffer, room), |path| next(path, buffer, room));
    fn __readlink_chk(path: *const c_char, buffer: *mut u8, room: usize, size: usize) -> isize =
        |next| link_target(AT_FDCWD, path, (buffer, room), |path| next(path, buffer, room, size));
    fn readlinkat(at: c_int, path: *const c_char, buffer: *mut u8, room: usize) -> isize =
        |next| link_target(at, path, (buffer, room), |path| next(at, path, buffer, room));
    fn __readlinkat_chk(at: c_int, path: *const c_char, buffer: *mut u8, room: usize, size: usize) -> isize =
        |next| link_target(at, path, (buffer, room), |path| next(at, path, buffer, room, size));
    fn realpath(path: *const c_char, buffer: *mut c_char) -> *mut c_char =
        |next| canonical(path, buffer, |path| next(path, buffer));
    fn __realpath_chk(path: *const c_char, buffer: *mut c_char, size: usize) -> *mut c_char = |next| {
        // glibc reports a buffer that is too small.
        if size < PATH_MAX { next(path, buffer, size) } else { canonical(path, buffer, |path| next(path, buffer, size)) }
    };
    fn canonicalize_file_name(path: *const c_char) -> *mut c_char =
        |next| canonical(path, std::ptr::null_mut(), |path| next(path));

    fn unlink, remove(path: *const c_char) -> c_int = |next| changing(AT_FDCWD, path, || next(path));
    fn unlinkat(at: c_int, path: *const c_char, flags: c_int) -> c_int =
        |next| changing(at, path, || next(at, path, flags));
    fn chmod(path: *const c_char, mode: libc::mode_t) -> c_int = |next| changing(AT_FDCWD, path, || next(path, mode));
    fn fchmodat(at: c_int, path: *const c_char, mode: libc::mode_t, flags: c_int) -> c_int =
        |next| changing(at, path, || next(at, path, mode, flags));
    fn chown(path: *const c_char, user: libc::uid_t, group: libc::gid_t) -> c_int =
        |next| changing(AT_FDCWD, path, || next(path, user, group));
    fn fchownat(at: c_int, path: *const c_char, user: libc::uid_t, group: libc::gid_t, flags: c_int) -> c_int =
        |next| changing(at, path, || next(at, path, user, group, flags));
    fn rename(from: *const c_char, to: *const c_char) -> c_int = |next| changing(AT_FDCWD, from, || next(from, to));
    fn renameat(at: c_int, from: *const c_char, to_at: c_int, to: *const c_char) -> c_int =
        |next| changing(at, from, || next(at, from, to_at, to));
    fn renameat2(at: c_int, from: *const c_char, to_at: c_int, to: *const c_char, flags: u32) -> c_int =
        |next| changing(at, from, || next(at, from, to_at, to, flags));

    fn chdir(path: *const c_char) -> c_int = |next| {
        locating(AT_FDCWD, path, true, |located| moved(next(located.map_or(path, Located::real)), || located.is_some()))
    };
    fn fchdir(fd: c_int) -> c_int = |next| moved(next(fd), || entrance::is_through_node(fd));
    fn getcwd(buffer: *mut c_char, room: usize) -> *mut c_char =
        |next| working_directory(buffer, room, || next(buffer, room));
    fn __getcwd_chk(buffer: *mut c_char, room: usize, size: usize) -> *mut c_char =
        |next| working_directory(buffer, room.min(size), || next(buffer, room, size));
    fn get_current_dir_name() -> *mut c_char = |next| working_directory(std::ptr::null_mut(), 0, || next());
}
