//! The driver's callbacks: each converts from C, calls `fabric`, and converts back.
//!
//! Every callback is `unsafe` for one reason: its pointers are libibverbs', to objects that this module made, or the
//! program's, as the verb's manual page demands them.

mod address;
mod call;
mod context;
mod cq;
mod cq_ex;
mod cursor;
mod device;
mod dmabuf;
mod domain;
mod ece;
mod efadv;
mod memory;
mod object;
mod ops;
mod pinning;
mod post;
mod private;
mod qp;
mod sharing;
mod srq;
mod work_requests;

pub use context::{CONTEXT_TAIL, close_context, fatal_event_is_due, open_context};
pub use device::device_cap_flags;
pub use memory::{reg_dmabuf_mr, reg_mr};
pub use ops::{Op, callback};
pub use private::{QP_EXTENDED, QP_SIZE};
