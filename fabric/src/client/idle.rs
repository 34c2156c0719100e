//! Gives the CPU away in a long run of empty polls, because CI machines run more ranks than they have cores.

use std::cell::Cell;
use std::time::Duration;

use crate::verbs::device_clock;

/// Some tens of microseconds of polling: longer than any answer takes from a peer that has a core.
const PATIENT: u32 = 2048;
/// The run that is enough while others are waiting for this core.
const CROWDED: u32 = 16;
/// A yield that takes longer than this let somebody else run.
const HANDED_OVER: Duration = Duration::from_micros(3);
/// A thread that polls more often than this does nothing else.
const SPINNING: Duration = Duration::from_micros(2);
/// Spinners that only yield still take their share from the threads with work to do. So after some yields in vain a
/// spinner on a crowded core naps, longer each time.
const YIELDS_BEFORE_NAPS: u32 = 8;
const NAP_STEP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
struct History {
    limit: u32,
    pauses: u32,
    in_vain: u32,
    resumed: u64,
}

struct Idle {
    empty_polls: Cell<u32>,
    progressed: Cell<bool>,
    history: Cell<History>,
}

thread_local! {
    static IDLE: Idle = const {
        let history = Cell::new(History { limit: PATIENT, pauses: 0, in_vain: 0, resumed: 0 });
        Idle { empty_polls: Cell::new(0), progressed: Cell::new(false), history }
    };
}

/// The thread got something done.
#[inline]
pub fn reset() {
    IDLE.with(|idle| {
        idle.empty_polls.set(0);
        idle.progressed.set(true);
    });
}

/// The thread found nothing. If it pauses for that, this gives how often it has.
#[inline]
pub fn tick() -> Option<u32> {
    IDLE.with(|idle| {
        idle.empty_polls.set(idle.empty_polls.get() + 1);
        (idle.empty_polls.get() >= idle.history.get().limit).then(|| pause(idle))
    })
}

#[cold]
fn pause(idle: &Idle) -> u32 {
    let (mut history, before) = (idle.history.get(), device_clock());
    let spinning = Duration::from_nanos(before.wrapping_sub(history.resumed)) < SPINNING * idle.empty_polls.take();
    std::thread::yield_now();
    let crowded = Duration::from_nanos(device_clock().wrapping_sub(before)) > HANDED_OVER;
    history.in_vain =
        if !idle.progressed.take() && crowded && spinning { history.in_vain.saturating_add(1) } else { 0 };
    if let Some(naps) = history.in_vain.checked_sub(YIELDS_BEFORE_NAPS) {
        let _uncancellable = crate::control::wire::Uncancellable::new();
        std::thread::sleep((NAP_STEP * (naps + 1)).min(LONGEST_NAP));
    }
    history.limit = if crowded { CROWDED } else { (history.limit * 2).min(PATIENT) };
    (history.pauses, history.resumed) = (history.pauses.wrapping_add(1), device_clock());
    idle.history.set(history);
    history.pauses
}
