//! What may run anywhere: in a signal handler, after `vfork` or before any constructor.
//!
//! Nothing here takes a lock, allocates or passes through a hook.

pub mod credentials;
pub mod descriptor;
mod jump;
pub mod next;
mod old_stat;
mod outcome;
pub mod path;
pub mod setting;
mod string;

pub(crate) use jump::export_jump;
pub use outcome::{Outcome, fail, keeping_errno};
pub use string::{bytes, copy_out, fill};
