//! The cluster: its nodes, devices and ports, and what joins them.

mod change;
mod counter;
mod features;
mod follow;
mod hw_counters;
mod model;
mod netdev;
mod rate;
mod wiring;

pub use change::{NetdevChange, undo};
pub use counter::{Counter, Counters};
pub use features::{Dialect, EfaRdma, Features, efa};
pub use follow::{GID_SLOTS, ROCE_HEADERS};
pub use hw_counters::{HwCounters, Source, Tally};
pub use model::*;
pub use netdev::*;
pub use rate::Rate;
pub use wiring::{Cable, End, Manager, Switch, SwitchId, Wiring};
