//! Keeps `fork` from copying the process while another thread holds a lock that the child may need.

use std::cell::UnsafeCell;

/// Threads take it for reading, and `fork` for writing.
struct Gate(UnsafeCell<libc::pthread_rwlock_t>, UnsafeCell<libc::pthread_once_t>);

// SAFETY: only libc's functions for threads touch the fields.
unsafe impl Sync for Gate {}

static GATE: Gate = Gate(UnsafeCell::new(libc::PTHREAD_RWLOCK_INITIALIZER), UnsafeCell::new(libc::PTHREAD_ONCE_INIT));

extern "C" fn close() {
    // SAFETY: the lock is initialised.
    unsafe { libc::pthread_rwlock_wrlock(GATE.0.get()) };
}

extern "C" fn open() {
    // SAFETY: this thread holds the lock.
    unsafe { libc::pthread_rwlock_unlock(GATE.0.get()) };
}

/// The child's thread has another id than the one that took the lock, so it can't unlock it.
extern "C" fn renew() {
    // SAFETY: the child has no other thread.
    unsafe { GATE.0.get().write(libc::PTHREAD_RWLOCK_INITIALIZER) };
}

extern "C" fn register() {
    // SAFETY: the handlers are this library's, which glibc forgets if that is unloaded.
    unsafe { libc::pthread_atfork(Some(close), Some(open), Some(renew)) };
}

/// While one exists, `fork` waits.
pub struct Deferral(());

impl Deferral {
    pub fn begin() -> Self {
        // SAFETY: both are initialised. Unlike Rust's `Once`, libc's survives a `fork` in its middle.
        unsafe {
            libc::pthread_once(GATE.1.get(), register);
            libc::pthread_rwlock_rdlock(GATE.0.get());
        }
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        open();
    }
}
