//! Makes every choice of `--chaos` for one QP.
//!
//! It prefers the extremes to even noise: a step comes at once or much later, and a message goes whole or parts next
//! to one of its ends. A QP's first requests all meet that. Later ones meet it in storms, so that long runs end.

use std::time::Duration;

use fastrand::Rng;

/// The choices of a QP's first storm, and of each later spell.
const FIRST_SPELL: u32 = 768;
const SPELL: u32 = 32;
/// One in this many later spells is a storm.
const SPELLS_PER_STORM: u32 = 8;

/// The default one takes no liberty.
#[derive(Default)]
pub struct Scheduler(Option<Weather>);

struct Weather {
    dice: Rng,
    is_stormy: bool,
    left: u32,
}

impl Scheduler {
    /// `stream` tells apart the QPs of one fabric.
    pub fn seeded(seed: u64, stream: u64) -> Self {
        let dice = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ stream.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        Self(Some(Weather { dice, is_stormy: true, left: FIRST_SPELL }))
    }

    /// The dice, if this choice falls in a storm.
    fn storm(&mut self) -> Option<&mut Rng> {
        let weather = self.0.as_mut()?;
        if weather.left == 0 {
            weather.is_stormy = weather.dice.u32(..SPELLS_PER_STORM) == 0;
            weather.left = SPELL;
        }
        weather.left -= 1;
        weather.is_stormy.then_some(&mut weather.dice)
    }

    /// Whether to take a liberty.
    pub fn coin(&mut self) -> bool {
        self.storm().is_some_and(Rng::bool)
    }

    /// How long to put a step off.
    pub fn delay(&mut self) -> Duration {
        if self.coin() { self.pause() } else { Duration::ZERO }
    }

    /// Long enough for a program to notice: one that polls, one that sleeps, or one that must wait for a core.
    pub fn pause(&mut self) -> Duration {
        let microseconds = self.0.as_mut().map_or(0, |Weather { dice, .. }| match dice.u32(..100) {
            0..70 => dice.u64(100..300),
            70..97 => dice.u64(1000..2000),
            _ => 12_000,
        });
        Duration::from_micros(microseconds)
    }

    /// How many of a message's remaining `packets` go before a pause, if any do.
    pub fn cut(&mut self, packets: u64) -> Option<u64> {
        let dice = (packets > 1).then(|| self.storm())??;
        [None, None, Some(1), Some(packets - 1)][dice.usize(..4)]
    }

    /// Any number.
    pub fn garbage(&mut self) -> Option<u64> {
        self.0.as_mut().map(|weather| weather.dice.u64(..))
    }
}
