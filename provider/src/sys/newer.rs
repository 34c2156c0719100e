//! What `verbs.h` has gained since rdma-core 28.
//!
//! Its structures grow only at their ends, so a newer member is found from the last one that 28 has.

use std::ffi::c_void;
use std::mem::offset_of;

use super::generated::{ibv_cq_init_attr_ex, ibv_device_attr_ex, ibv_dm, ibv_pd, ibv_port_attr, ibv_qp_ex};

pub const IBV_CQ_INIT_ATTR_MASK_PD: u32 = 1 << 1;
pub const IBV_DM_MASK_HANDLE: u32 = 1 << 0;
pub const IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC: u32 = 1 << 2;
pub const IBV_QP_EX_WITH_ATOMIC_WRITE: u32 = 1 << 12;
pub const IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT: u32 = 2;

/// The bytes of an `ibv_port_attr` that every libibverbs has room for. It has zeroed any that follow.
pub const PORT_ATTR_SIZE: usize = offset_of!(ibv_port_attr, port_cap_flags2) + size_of::<u16>();

type AtomicWrite = unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, *const c_void);

/// Defines, for each member, a function that gives its address in a structure.
macro_rules! members {
    ($($structure:ident.$name:ident: $type:ty, after $last:ident: $last_type:ty;)+) => {$(
        pub fn $name(structure: *mut $structure) -> *mut $type {
            let end = offset_of!($structure, $last) + size_of::<$last_type>();
            structure.wrapping_byte_add(end.next_multiple_of(align_of::<$type>())).cast()
        }
    )+};
}

members! {
    ibv_cq_init_attr_ex.parent_domain: *mut ibv_pd, after flags: u32;
    ibv_qp_ex.wr_atomic_write: Option<AtomicWrite>, after wr_abort: usize;
    // These two lie in what was padding.
    ibv_device_attr_ex.phys_port_cnt_ex: u32, after xrc_odp_caps: u32;
    ibv_dm.handle: u32, after comp_mask: u32;
}
