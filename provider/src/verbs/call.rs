//! The frames that callbacks run in: one for each of libibverbs' ways to report an error.

use std::ffi::c_int;
use std::sync::Arc;

use fabric::VerbError;
use fabric::client::Context;
use fabric::control::wire::Uncancellable;
use fabric::control::{Doorbell, EventCounts, Handle, Kind, Unacknowledged};
use fabric::verbs::Verb;

use super::context::client;
use super::object::{self, Public};
use crate::{edge, sys};

/// Runs a data-path verb, which reaches no cancellation point unguarded.
///
/// # Safety
/// `context` is open.
#[inline]
pub unsafe fn quick<T>(
    context: *mut sys::ibv_context,
    verb: Verb,
    object: Option<Handle>,
    body: impl FnOnce(&Arc<Context>) -> Result<T, VerbError>,
) -> Result<T, c_int> {
    // SAFETY: the caller's promise.
    let client = unsafe { client(context) };
    edge::guard(|| body(client).inspect_err(|error| client.report(verb, object, error)))
}

/// Runs a verb that returns 0 or an errno.
///
/// # Safety
/// `context` is open.
pub unsafe fn status(
    context: *mut sys::ibv_context,
    verb: Verb,
    object: Option<Handle>,
    body: impl FnOnce(&Arc<Context>) -> Result<(), VerbError>,
) -> c_int {
    let _uncancellable = Uncancellable::new();
    // SAFETY: the caller's promise.
    unsafe { quick(context, verb, object, body) }.err().unwrap_or(0)
}

/// Runs a verb that returns a new object or NULL.
///
/// # Safety
/// `context` is open.
pub unsafe fn create<P: Public>(
    context: *mut sys::ibv_context,
    verb: Verb,
    fill: impl FnOnce(&Arc<Context>, &mut P) -> Result<P::State, VerbError>,
) -> *mut P {
    let _uncancellable = Uncancellable::new();
    // SAFETY: the caller's promise.
    unsafe { quick(context, verb, None, |client| object::create(|public| fill(client, public))) }.unwrap_or_default()
}

/// After a device's removal the kernel fails every destructor, and these variables make a provider ignore that.
fn ignores_removal() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| value != "0");
    is_set("RDMAV_ALLOW_DISASSOC_DESTROY") || is_set("MLX5_DEVICE_FATAL_CLEANUP") || is_set("MLX4_DEVICE_FATAL_CLEANUP")
}

/// Frees an object once `destroy` has ended it in the kernel.
///
/// # Safety
/// `context` is open, and `public` is one of its objects, which is not used again if this succeeds.
pub unsafe fn destroy_by<P: Public>(
    context: *mut sys::ibv_context,
    public: *mut P,
    kind: Kind,
    handle: u32,
    destroy: impl FnOnce(&Context, Handle) -> Result<(), VerbError>,
) -> c_int {
    let body = |client: &Arc<Context>| match destroy(client, Handle(handle)) {
        Err(error) if error.errno != libc::EIO || !ignores_removal() => Err(error),
        _ => {
            // SAFETY: the caller's promise.
            unsafe { object::free(public) };
            Ok(())
        }
    };
    // SAFETY: the caller's promise.
    unsafe { status(context, kind.destructor(), Some(Handle(handle)), body) }
}

/// Destroys an object, and waits in `acknowledged` for the program to finish with its events.
///
/// # Safety
/// As for [`destroy_by`].
pub unsafe fn destroy_with_events<P: Public>(
    context: *mut sys::ibv_context,
    public: *mut P,
    kind: Kind,
    handle: u32,
    acknowledged: impl FnOnce(&Context, EventCounts),
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        destroy_by(context, public, kind, handle, |client, handle| {
            client.destroy(kind, handle).map(|events| acknowledged(client, events))
        })
    }
}

/// Destroys an object that has no events.
///
/// # Safety
/// As for [`destroy_with_events`].
pub unsafe fn destroy<P: Public>(context: *mut sys::ibv_context, public: *mut P, kind: Kind, handle: u32) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { destroy_with_events(context, public, kind, handle, |_, _| {}) }
}

/// Where libibverbs counts an object's acknowledged events.
pub struct Acknowledgements {
    pub mutex: *mut sys::pthread_mutex_t,
    pub condition: *mut sys::pthread_cond_t,
    pub completion: Option<*const u32>,
    pub asynchronous: *const u32,
}

impl Acknowledgements {
    /// Waits until the program has acknowledged the events that it `read`, as every provider does. The supervisor
    /// hears of a wait, for the report of a hang.
    ///
    /// # Safety
    /// The pointers are the fields of one live object.
    pub unsafe fn wait(self, client: &Context, kind: Kind, name: impl std::fmt::Display, read: EventCounts) {
        // SAFETY: the caller's promise; libibverbs changes the counters under the mutex, which is held for each call.
        let owed = || unsafe {
            EventCounts {
                completion: read.completion.wrapping_sub(self.completion.map_or(0, |count| count.read_volatile())),
                asynchronous: read.asynchronous.wrapping_sub(self.asynchronous.read_volatile()),
            }
        };
        let mut told = EventCounts::default();
        // SAFETY: the caller's promise.
        unsafe { libc::pthread_mutex_lock(self.mutex.cast()) };
        loop {
            let events = owed();
            if std::mem::replace(&mut told, events) != events {
                let (object, verb) = (format!("{} {name}", kind.name()), kind.destructor());
                client.tell_of_wait(Doorbell::Unacknowledged(Unacknowledged { object, verb, events }));
            }
            if events == EventCounts::default() {
                break;
            }
            // SAFETY: the caller's promise, and this thread holds the mutex.
            unsafe { libc::pthread_cond_wait(self.condition.cast(), self.mutex.cast()) };
        }
        // SAFETY: this thread holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.mutex.cast()) };
    }
}
