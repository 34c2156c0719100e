//! The cluster: its nodes, devices and ports.

mod features;
mod model;
mod rate;

pub use features::{Dialect, Features};
pub use model::*;
pub use rate::Rate;
