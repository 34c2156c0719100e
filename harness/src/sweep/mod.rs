//! `fakeverbs sweep`: which faults to try on a command, and what their runs show. The caller starts the runs.

mod findings;
mod junit;
mod trials;

use serde::{Deserialize, Serialize};

pub use self::findings::{Finding, Verdict, findings};
pub use self::junit::write_junit;
pub use self::trials::{Trial, trials};
use crate::hang::Hang;
use crate::supervisor::Report;

/// All that one run tells the sweep that started it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ending {
    /// The command's wait status, unless it ran out of time.
    pub status: Option<i32>,
    /// The hang report, if it did.
    pub hang: Hang,
    pub report: Report,
}
