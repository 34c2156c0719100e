//! A link's rate: so many lanes at one of InfiniBand's signalling speeds.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The `active_width` codes with their lanes, the most common first.
const WIDTHS: [(u8, u32); 5] = [(2, 4), (1, 1), (16, 2), (4, 8), (8, 12)];

/// The `active_speed` codes with their names and the Mb/s of one lane.
const SPEEDS: [(u8, &str, u32); 8] = [
    (1, "SDR", 2_500),
    (2, "DDR", 5_000),
    (4, "QDR", 10_000),
    (8, "FDR10", 10_000),
    (16, "FDR", 14_000),
    (32, "EDR", 25_000),
    (64, "HDR", 50_000),
    (128, "NDR", 100_000),
];

/// A width and a speed, in the codes of `ibv_port_attr`. It displays as sysfs does: `56 Gb/sec (4X FDR)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub width: u8,
    pub speed: u8,
}

impl Rate {
    pub fn lanes(self) -> u32 {
        WIDTHS.iter().find(|(code, _)| *code == self.width).map_or(1, |(_, lanes)| *lanes)
    }

    /// The kernel takes an unknown speed for SDR.
    fn lane(self) -> (&'static str, u32) {
        let (_, name, megabits) = SPEEDS.into_iter().find(|(code, ..)| *code == self.speed).unwrap_or(SPEEDS[0]);
        (name, megabits)
    }

    /// The width and the speed as `ibnetdiscover` prints them: `4xEDR`.
    pub fn short_name(self) -> String {
        format!("{}x{}", self.lanes(), self.lane().0)
    }

    /// The Mb/s of all lanes together.
    pub fn megabits(self) -> u32 {
        self.lanes() * self.lane().1
    }

    /// Reads a rate in Gb/s (`100`, `100G`, `100 Gb/s`), by name (`EDR`, `2X HDR`, `HDR100`), or both as sysfs has it.
    /// Of the combinations that fit, the one with the most common width wins.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_uppercase().replace("HDR100", "HDR 100").replace("NDR200", "NDR 200");
        let text = text.replace('X', "X ");
        let (mut lanes, mut name, mut megabits) = (None, None, None);
        for word in text.split([' ', '(', ')']).filter(|word| !word.is_empty()) {
            let repeated = if let Some(count) = word.strip_suffix('X') {
                lanes.replace(count.parse::<u32>().ok()?).is_some()
            } else if SPEEDS.iter().any(|(_, known, _)| *known == word) {
                name.replace(word).is_some()
            } else {
                let (number, unit) = word.split_at(word.find('G').unwrap_or(word.len()));
                if !["", "G", "GB", "GBE", "GBIT", "GBPS", "GB/S", "GBIT/S", "GB/SEC"].contains(&unit) {
                    return None;
                }
                !number.is_empty() && megabits.replace(number.parse::<f64>().ok()? * 1000.0).is_some()
            };
            if repeated {
                return None;
            }
        }
        if name.is_none() && megabits.is_none() {
            return None;
        }
        let mut all = WIDTHS.iter().flat_map(|&(width, _)| SPEEDS.map(|(speed, ..)| Self { width, speed }));
        all.find(|rate| {
            lanes.is_none_or(|lanes| lanes == rate.lanes())
                && name.is_none_or(|name| name == rate.lane().0)
                && megabits.is_none_or(|megabits| megabits == f64::from(rate.megabits()))
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (whole, half) = (self.megabits() / 1000, if self.megabits().is_multiple_of(1000) { "" } else { ".5" });
        write!(f, "{whole}{half} Gb/sec ({}X {})", self.lanes(), self.lane().0)
    }
}
