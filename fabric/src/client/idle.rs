//! Gives the CPU away in a long run of empty polls, because CI machines run more ranks than they have cores.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Some tens of microseconds of polling: longer than any answer takes from a peer that has a core.
const PATIENT: u32 = 2048;
/// The run that is enough while others are waiting for this core.
const CROWDED: u32 = 16;
/// A yield that takes longer than this let somebody else run.
const HANDED_OVER: Duration = Duration::from_micros(3);

struct Idle {
    empty_polls: Cell<u32>,
    limit: Cell<u32>,
    yields: Cell<u32>,
}

thread_local! {
    static IDLE: Idle = const { Idle { empty_polls: Cell::new(0), limit: Cell::new(PATIENT), yields: Cell::new(0) } };
}

/// The thread got something done.
#[inline]
pub fn reset() {
    IDLE.with(|idle| idle.empty_polls.set(0));
}

/// The thread found nothing. True now and then, when it has time to check on the supervisor.
#[inline]
pub fn tick() -> bool {
    IDLE.with(|idle| {
        idle.empty_polls.set(idle.empty_polls.get() + 1);
        idle.empty_polls.get() >= idle.limit.get() && step_aside(idle)
    })
}

#[cold]
fn step_aside(idle: &Idle) -> bool {
    let before = Instant::now();
    std::thread::yield_now();
    let limit = if before.elapsed() > HANDED_OVER { CROWDED } else { (idle.limit.get() * 2).min(PATIENT) };
    idle.limit.set(limit);
    idle.empty_polls.set(0);
    idle.yields.set(idle.yields.get().wrapping_add(1));
    idle.yields.get().is_multiple_of(64)
}
