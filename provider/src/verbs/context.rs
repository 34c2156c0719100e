//! Open devices.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64, Ordering::SeqCst};

use fabric::VerbError;
use fabric::client::Context;
use fabric::control::COMPLETION_VECTORS;
use fabric::control::wire::Uncancellable;

use crate::{pages, ptracer, sys};

/// The zeroed bytes that the driver must leave after `ibv_context` for this module.
pub const CONTEXT_TAIL: usize = 64;

struct Tail {
    client: Arc<Context>,
    events: &'static EventFile,
    /// Where `comp_mask` lies in the `verbs_qp` of the libibverbs that opened the context.
    qp_mask_offset: usize,
}

const _: () = assert!(size_of::<Tail>() <= CONTEXT_TAIL);

/// A context's `async_fd`, in a list that only grows, so that a signal handler's `read` can search it.
struct EventFile {
    /// -1 while the entry is free.
    fd: AtomicI32,
    inode: AtomicU64,
    context: AtomicPtr<Context>,
    fatal_reported: AtomicBool,
    next: Option<&'static EventFile>,
}

static EVENT_FILES: AtomicPtr<EventFile> = AtomicPtr::new(std::ptr::null_mut());

fn event_files() -> impl Iterator<Item = &'static EventFile> {
    // SAFETY: entries are leaked, and complete before they are linked.
    std::iter::successors(unsafe { EVENT_FILES.load(SeqCst).as_ref() }, |file| file.next)
}

fn inode_of(fd: c_int) -> u64 {
    // SAFETY: the descriptor is only asked about.
    nix::sys::stat::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).map_or(0, |status| status.st_ino)
}

fn list_event_file(fd: c_int, context: &Arc<Context>) -> &'static EventFile {
    let file =
        event_files().find(|file| file.fd.compare_exchange(-1, fd, SeqCst, SeqCst).is_ok()).unwrap_or_else(|| {
            let (inode, context, fatal_reported) = Default::default();
            let new = Box::into_raw(Box::new(EventFile {
                fd: AtomicI32::new(fd),
                inode,
                context,
                fatal_reported,
                next: None,
            }));
            // SAFETY: nobody else sees the entry until the exchange succeeds, and it is never freed.
            unsafe {
                let _ = EVENT_FILES.fetch_update(SeqCst, SeqCst, |first| {
                    (*new).next = first.as_ref();
                    Some(new)
                });
                &*new
            }
        });
    file.context.store(Arc::as_ptr(context).cast_mut(), SeqCst);
    file.fatal_reported.store(false, SeqCst);
    file.inode.store(inode_of(fd), SeqCst);
    file
}

/// For a context's `async_fd` that has reached its end: whether the program has yet to hear that the device is gone.
/// `None` for any other descriptor.
pub fn fatal_event_is_due(fd: c_int) -> Option<bool> {
    let file = event_files().find(|file| file.fd.load(SeqCst) == fd && file.inode.load(SeqCst) == inode_of(fd))?;
    // SAFETY: the context lives until it is closed, which a program doesn't do while it reads its events.
    let removed = unsafe { file.context.load(SeqCst).as_ref() }?.is_removed();
    Some(!removed && !file.fatal_reported.swap(true, SeqCst))
}

/// Sets up a new context on the open uverbs file `cmd_fd`, with its `async_fd` and `num_comp_vectors`.
///
/// # Safety
/// `context` is initialised by libibverbs and is followed by [`CONTEXT_TAIL`] bytes.
pub unsafe fn open_context(
    context: *mut sys::ibv_context,
    cmd_fd: c_int,
    qp_mask_offset: usize,
) -> Result<(), VerbError> {
    let _uncancellable = Uncancellable::new();
    pages::blocks::prepare();
    // SAFETY: libibverbs closes the file after the context; objects that outlive that are never used again.
    let file = unsafe { BorrowedFd::borrow_raw(cmd_fd) };
    ptracer::name_supervisor(file);
    let (client, events) = Context::open(file)?;
    let tail = Tail { events: list_event_file(events.as_raw_fd(), &client), client, qp_mask_offset };
    // SAFETY: the caller's promise.
    unsafe {
        (*context).async_fd = events.into_raw_fd();
        (*context).num_comp_vectors = COMPLETION_VECTORS as c_int;
        context.add(1).cast::<Tail>().write(tail);
    }
    Ok(())
}

/// Undoes [`open_context`]. It closes neither `cmd_fd` nor `async_fd`: libibverbs does.
///
/// # Safety
/// `context` was opened, and nothing uses it any more.
pub unsafe fn close_context(context: *mut sys::ibv_context) {
    let _uncancellable = Uncancellable::new();
    // SAFETY: the caller's promise.
    let tail = unsafe { context.add(1).cast::<Tail>().read() };
    tail.events.inode.store(0, SeqCst);
    tail.events.fd.store(-1, SeqCst);
    tail.client.close();
    pages::forget_context(&tail.client);
}

/// The context behind libibverbs' own.
///
/// # Safety
/// `context` is open, and stays so while the result is used.
#[inline]
pub unsafe fn client<'a>(context: *mut sys::ibv_context) -> &'a Arc<Context> {
    // SAFETY: the caller's promise.
    unsafe { &(*context.add(1).cast::<Tail>()).client }
}

/// The offset that [`open_context`] was given.
///
/// # Safety
/// `context` is open.
pub unsafe fn qp_mask_offset(context: *mut sys::ibv_context) -> usize {
    // SAFETY: the caller's promise.
    unsafe { (*context.add(1).cast::<Tail>()).qp_mask_offset }
}
