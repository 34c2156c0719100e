//! What an RDMA network does, with no libibverbs types and no namespaces.

pub mod abi;
pub mod address;
pub mod client;
pub mod cm;
pub mod control;
pub mod crash;
pub mod emulator;
pub mod engine;
mod error;
pub mod fault;
pub mod ids;
pub mod loopback;
pub mod mad;
pub mod network;
pub mod packets;
pub mod pins;
pub mod resources;
pub mod shm;
pub mod site;
pub mod spelling;
pub mod subnet;
pub mod survey;
pub mod tap;
pub mod topology;
#[cfg(feature = "topology-files")]
pub mod topology_file;
pub mod verbs;

pub use error::VerbError;

/// Identifies the sources that this crate was built from. Library and supervisor must agree on it.
pub const BUILD_ID: &str = env!("FAKEVERBS_BUILD_ID");
