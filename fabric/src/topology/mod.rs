//! The cluster: its nodes, devices and ports, and what joins them.

mod counter;
mod features;
mod model;
mod rate;
mod wiring;

pub use counter::{Counter, Counters};
pub use features::{Dialect, Features};
pub use model::*;
pub use rate::Rate;
pub use wiring::{Cable, End, Manager, Switch, SwitchId, Wiring};
