//! `libfakeverbs.so`: a libibverbs driver, and the kernel's side of the RDMA device files.
//!
//! A module uses only those below it. From the top: `hooks`, `preload`, `boundary`, `driver`, `verbs`, `pages`,
//! `membership`, `edge`, `forks`, `ptracer`, and `ground` with `sys`.

mod boundary;
mod driver;
mod edge;
mod forks;
mod ground;
mod hooks;
mod membership;
mod pages;
mod preload;
mod ptracer;
mod sys;
mod verbs;
