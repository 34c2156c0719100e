//! The connection manager: the kernel's side of `/dev/infiniband/rdma_cm`.

mod host;

pub use host::{Host, Injected, IwarpEnd};

/// A command on an `rdma_cm` file.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Command {}

/// The answer to a [`Command`].
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Response {}
