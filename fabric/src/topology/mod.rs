//! The cluster: its nodes, devices and ports.

#[cfg(feature = "topology-files")]
mod file;
mod model;
mod rate;

#[cfg(feature = "topology-files")]
pub use file::*;
pub use model::*;
pub use rate::Rate;
