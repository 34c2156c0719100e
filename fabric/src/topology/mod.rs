//! The cluster: its nodes, devices and ports.

mod model;

pub use model::*;
