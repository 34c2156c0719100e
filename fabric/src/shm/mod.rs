//! Memory that several processes share.
//!
//! Any of them can be killed or stopped at any instruction, or scribble. So every shared word is an atomic, every
//! index read from one is masked or checked, and a queue's geometry comes from the kernel's messages, never from the
//! memory itself.

mod arena;
pub(crate) mod atomic;
mod board;
mod cq;
mod header;
mod keys;
mod mapping;
mod marks;
mod memory;
#[cfg(test)]
mod models;
mod parcels;
mod placement;
mod rescue;
mod rq;
mod shadow;
mod span;
mod sq;
mod trigger;
mod view;

pub use crate::ids::ContextId;
pub use arena::{Allocator, Arena, Block};
pub use board::{Board, BoardSpec, Traffic, WordLock};
pub use cq::{CompletionRing, CqSpec, Entry, Pushed, Tag};
pub use header::{Gate, Hazard, Header, Presence};
pub use keys::{Denial, KeyEntry, KeyKind, KeyTable, LastRegion};
pub use mapping::{Hint, Mapping, Ref, Shared, Slice, page_size, prefetch_for_write};
pub(crate) use mapping::{create_file, load_bytes, store_bytes};
pub use marks::Marks;
pub use memory::{Canary, CopyError, Memory, MemorySpec, Target};
pub use parcels::{PARCEL_SIZE, Parcels, has_guarded_memory, note_guarded_memory};
pub use placement::{Aliases, Loss, Move, Placement, is_alias};
pub use rescue::note_signal_change;
pub use rq::{Cargo, Claim, Next, Outcome, ReceiveQueue, RqSpec, SCATTER_MAX};
pub use shadow::{Flaw, Shadows};
pub use span::Span;
pub use sq::{Holder, Posted, SendQueue, SqSpec};
pub use trigger::{Arming, Trigger};
pub use view::{ShareId, ShareSpec, View};
