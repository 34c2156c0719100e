//! An RDMA cluster for a `#[test]`.

#[doc(hidden)]
pub mod library;
