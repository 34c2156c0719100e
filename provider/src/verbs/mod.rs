//! The driver's callbacks: each converts from C, calls `fabric`, and converts back.

mod ops;

pub use ops::Op;
