//! InfiniBand subnets under the stock diagnostics and OpenSM.

mod diagnostics;
mod opensm;
#[path = "../support/mod.rs"]
mod support;
