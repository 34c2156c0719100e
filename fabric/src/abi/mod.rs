//! Linux's binary interfaces for RDMA and networking, from bytes and to bytes.
//!
//! The layouts and numbers are written out here, so they don't depend on the build machine's kernel headers. Nothing
//! here does I/O or follows a pointer.

#![forbid(unsafe_code)]

pub mod interface;
pub mod netlink;
pub mod nldev;
pub mod rtnetlink;
pub mod ucma;
pub mod uverbs;

#[cfg(test)]
mod tests;
