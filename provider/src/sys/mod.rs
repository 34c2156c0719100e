//! The C types of the build machine's `verbs.h`.
//!
//! The library must come out the same with the headers of any release from rdma-core 28 on. So it uses only what 28
//! declares, and [`newer`] for the rest.

pub mod newer;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/sys.rs"));
}

pub use generated::*;
