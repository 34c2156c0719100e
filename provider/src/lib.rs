//! `libfakeverbs.so`: a libibverbs driver, and the kernel's side of the RDMA device files.

mod boundary;
mod driver;
mod edge;
mod hooks;
mod membership;
mod preload;
mod sys;
mod verbs;
