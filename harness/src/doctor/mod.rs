//! Finds out why RDMA does not work on a host.
