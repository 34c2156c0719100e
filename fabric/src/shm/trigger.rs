//! Whether a completion raises an event, and the events that are owed.
//!
//! A producer that disarms a queue then tells the kernel, and can be stopped in between. So the event is first written
//! down as owed, and the next producer from another context tells the kernel too.

use std::sync::atomic::Ordering::SeqCst;

use super::ContextId;
use super::atomic::AtomicU64;
use super::mapping::{pack, unpack};

/// Which completions raise an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Arming {
    Solicited = 1,
    Any = 2,
}

const ARMING: u32 = 0b11;
const ONE_OWED: u32 = 0b100;

/// The last context that undertook to tell the kernel; then the count of owed events, above the [`Arming`] bits.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Trigger(AtomicU64);

impl Trigger {
    pub fn arm(&self, arming: Arming) {
        self.0.fetch_or(arming as u64, SeqCst);
    }

    pub fn arming(&self) -> Option<Arming> {
        let state = unpack(self.0.load(SeqCst)).1;
        [Arming::Any, Arming::Solicited].into_iter().find(|arming| state & *arming as u32 != 0)
    }

    /// Notes a completion. If this is true, `producer` must tell the kernel.
    #[inline]
    pub fn fire(&self, solicited: bool, producer: ContextId) -> bool {
        let least = if solicited { Arming::Solicited } else { Arming::Any };
        let fired = self.0.fetch_update(SeqCst, SeqCst, |word| match unpack(word) {
            (_, state) if state & ARMING >= least as u32 => {
                Some(pack(producer.0, (state & !ARMING).wrapping_add(ONE_OWED)))
            }
            (teller, state) if state >= ONE_OWED && teller != producer.0 => Some(pack(producer.0, state)),
            _ => None,
        });
        fired.is_ok()
    }

    /// Takes one owed event, if there is one. Kernel only.
    pub fn collect(&self) -> bool {
        let fewer = |word| {
            let (teller, state) = unpack(word);
            Some(pack(teller, state.checked_sub(ONE_OWED)?))
        };
        self.0.fetch_update(SeqCst, SeqCst, fewer).is_ok()
    }

    /// Gives the owed events to the queue that replaces this one, and arms it alike. This one stays armed for the
    /// producers that have yet to learn of the change. Supervisor only.
    pub fn hand_over(&self, successor: &Self) {
        successor.0.store(self.0.fetch_and(ARMING.into(), SeqCst), SeqCst);
    }

    /// Ends a hand-over, once every producer has left this queue. If one of them fired it, the successor now owes the
    /// event, unless it has fired for the same arming. Supervisor only.
    pub fn finish_hand_over(&self, successor: &Self) {
        if self.collect() {
            successor.fire(true, ContextId::KERNEL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: ContextId = ContextId(3);
    const SECOND: ContextId = ContextId(4);

    #[test]
    fn only_a_solicited_completion_wakes_a_queue_armed_for_those() {
        let trigger = Trigger::default();
        trigger.arm(Arming::Solicited);
        assert_eq!([false, true, true].map(|solicited| trigger.fire(solicited, FIRST)), [false, true, false]);
    }

    #[test]
    fn another_producer_reports_the_event_of_one_that_is_stopped() {
        let trigger = Trigger::default();
        trigger.arm(Arming::Any);
        assert_eq!([FIRST, SECOND, SECOND].map(|producer| trigger.fire(false, producer)), [true, true, false]);
        assert_eq!([trigger.collect(), trigger.collect()], [true, false]);
        assert!(!trigger.fire(false, FIRST));
    }

    #[test]
    fn an_arming_that_is_handed_over_gives_one_event_whichever_queue_fires() {
        for (on_old, on_new) in [(true, false), (false, true), (true, true)] {
            let (old, new) = (Trigger::default(), Trigger::default());
            old.arm(Arming::Any);
            old.hand_over(&new);
            assert_eq!([on_old && old.fire(false, FIRST), on_new && new.fire(false, SECOND)], [on_old, on_new]);
            old.finish_hand_over(&new);
            assert_eq!([new.collect(), new.collect()], [true, false]);
        }
    }

    #[test]
    fn each_arming_gives_its_own_event_however_late_the_kernel_is() {
        let trigger = Trigger::default();
        for _ in 0..2 {
            trigger.arm(Arming::Any);
            assert!(trigger.fire(false, FIRST));
        }
        assert_eq!([(); 3].map(|()| trigger.collect()), [true, true, false]);
    }
}
