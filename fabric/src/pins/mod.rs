//! A process's record of the memory that it has pinned, which the library consults when the program gives pages up.

mod index;
mod summary;

pub use index::{PinId, Pins};
use serde::{Deserialize, Serialize};
pub use summary::Summary;

use crate::shm::Move;
use crate::site::CallSite;

/// What the library tells the supervisor about the pages of a region.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PageNews {
    /// They are about to move, so requests must wait. The supervisor writes the ticket into the context's header once
    /// no copy is under way.
    Leaving {
        ticket: u64,
    },
    Moved(Move),
    /// Ends one [`Self::Leaving`].
    Settled,
    /// Under `--strict`: where the program gives some of them up.
    Losing(CallSite),
}
