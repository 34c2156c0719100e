//! The atomics that shared memory is made of. In this crate's tests, loom can watch them.

#[cfg(not(test))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(test)]
pub use self::modelled::{AtomicU32, AtomicU64, fence};

#[cfg(test)]
pub mod modelled;
