//! The commands that librdmacm writes to `/dev/infiniband/rdma_cm`, and their answers.

mod answer;
mod layout;
mod path;
mod request;
mod sockaddr;

pub use answer::Buffer;
pub use request::{Caller, Request, decode};
pub use sockaddr::encode as encode_address;

/// `RDMA_USER_CM_ABI_VERSION`.
pub const ABI_VERSION: u32 = 4;
