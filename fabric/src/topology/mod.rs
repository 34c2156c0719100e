//! The cluster: its nodes, devices and ports.

mod model;
mod rate;

pub use model::*;
pub use rate::Rate;
