//! What the kernel would answer on its RDMA descriptors.
