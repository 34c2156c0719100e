//! A thread's place in an extended completion queue.

use std::cell::{Cell, UnsafeCell};
use std::sync::{Mutex, MutexGuard};

use fabric::address::Qpn;
use fabric::verbs::{Completion, WcOpcode, WcStatus};

/// The completion that a thread is at, between `ibv_start_poll` and `ibv_end_poll`.
///
/// It has a lock of its own, because the program may call verbs in between that take the queue's.
pub struct Cursor {
    pub turn: Mutex<()>,
    /// These two belong to the thread that has the turn.
    pub held: UnsafeCell<Option<MutexGuard<'static, ()>>>,
    pub current: Cell<Completion>,
}

impl Default for Cursor {
    fn default() -> Self {
        let current = Cell::new(Completion::new(WcStatus::Success, WcOpcode::Send, Qpn(0)));
        Self { turn: Mutex::new(()), held: UnsafeCell::new(None), current }
    }
}
