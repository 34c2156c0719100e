//! What the kernel would answer on its RDMA descriptors.

pub mod ethtool;
pub mod netlink;
pub mod rdma_cm;
pub mod umad;
pub mod uverbs;
