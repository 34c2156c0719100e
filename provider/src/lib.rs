//! `libfakeverbs.so`: a libibverbs driver, and the kernel's side of the RDMA device files.

mod boundary;
mod edge;
mod membership;
mod sys;
mod verbs;
