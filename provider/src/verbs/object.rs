//! The objects handed to C: the public structure, room for libibverbs' private fields, and then our own state.

use std::mem::MaybeUninit;

use fabric::{VerbError, verb_error};

use super::private::PRIVATE_TAIL;

/// A public libibverbs structure that this driver makes.
pub trait Public: Sized {
    /// What callers may take the structure for: itself, or its extended form. Zero bytes are a valid value.
    type Room;
    type State;
    const NAME: &str;
}

#[repr(C)]
struct Object<P: Public> {
    public: P::Room,
    tail: [u8; PRIVATE_TAIL],
    state: MaybeUninit<P::State>,
}

/// Makes a zeroed object, which `fill` completes and gives its state.
pub fn create<P: Public>(fill: impl FnOnce(&mut P) -> Result<P::State, VerbError>) -> Result<*mut P, VerbError> {
    // SAFETY: a C structure may be zeroed, and the state is not taken for initialised.
    let object = Box::into_raw(Box::new(unsafe { std::mem::zeroed::<Object<P>>() }));
    // SAFETY: the object is new, and starts with its public structure.
    unsafe {
        let state = fill(&mut *object.cast()).inspect_err(|_| drop(Box::from_raw(object)))?;
        (*object).state.write(state);
    }
    Ok(object.cast())
}

/// What an object's events carry: its address.
pub fn cookie<P: Public>(public: &mut P) -> u64 {
    std::ptr::from_mut(public) as u64
}

/// An object's state.
///
/// # Safety
/// `public` came from [`create`], and is not freed while the state is used.
#[inline]
pub unsafe fn state<'a, P: Public>(public: *const P) -> &'a P::State {
    // SAFETY: the caller's promise.
    unsafe { (*public.cast::<Object<P>>()).state.assume_init_ref() }
}

/// An object that the program passed, and its state; `None` for NULL.
///
/// # Safety
/// As for [`state`], unless `public` is NULL.
#[inline]
pub unsafe fn optional<'a, P: Public>(public: *const P) -> Option<(&'a P, &'a P::State)> {
    // SAFETY: the caller's promise.
    unsafe { public.as_ref().map(|reference| (reference, state(public))) }
}

/// As [`optional`], where NULL is an error.
///
/// # Safety
/// As for [`optional`].
#[inline]
pub unsafe fn required<'a, P: Public>(public: *const P) -> Result<(&'a P, &'a P::State), VerbError> {
    // SAFETY: the caller's promise.
    unsafe { optional(public) }.ok_or_else(|| verb_error!(EINVAL, "the {} is NULL", P::NAME))
}

/// Drops an object's state and frees it.
///
/// # Safety
/// `public` came from [`create`], and is not used again.
pub unsafe fn free<P: Public>(public: *mut P) {
    // SAFETY: the caller's promise.
    unsafe { Box::from_raw(public.cast::<Object<P>>()).state.assume_init_drop() };
}

/// Declares a structure's room and state.
macro_rules! public {
    ($public:ty, $name:literal, $room:ty, $state:ty) => {
        impl $crate::verbs::object::Public for $public {
            type Room = $room;
            type State = $state;
            const NAME: &str = $name;
        }
    };
}
pub(super) use public;
