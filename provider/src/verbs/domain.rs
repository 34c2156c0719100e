//! Protection, thread, parent and XRC domains.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use fabric::client::Context;
use fabric::control::{Call, Id, Kind, PdId, Reply, TdId, XrcdId};
use fabric::topology::Features;
use fabric::verbs::Verb;
use fabric::{VerbError, expect_reply, require};

use super::call;
use super::object::{self, public};
use crate::sys::{self, ibv_context, ibv_pd, ibv_td, ibv_xrcd, newer};

// A PD's state is the PD that it stands for: itself, unless it is a parent domain.
public!(ibv_pd, "PD", ibv_pd, PdId);
public!(ibv_td, "thread domain", ibv_td, TdId);
public!(ibv_xrcd, "XRC domain", ibv_xrcd, XrcdId);

pub fn allocate<I: Id>(client: &Context, call: Call) -> Result<I, VerbError> {
    expect_reply!(client.call(call)?, Reply::Handle).map(I::of)
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: `context` is a live object of this driver.
    unsafe {
        call::create(context, Verb::AllocPd, |client, pd: &mut ibv_pd| {
            allocate(client, Call::AllocPd).inspect(|handle: &PdId| *pd = ibv_pd { context, handle: handle.0 })
        })
    }
}

/// The queues live in shared memory, so the program's allocators are accepted and have nothing to allocate.
pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut sys::ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        call::create(context, Verb::AllocParentDomain, |client, parent: &mut ibv_pd| {
            client.need(Features::PARENT_DOMAIN)?;
            let known = sys::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
                | sys::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
                | newer::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
            require!((*attr).comp_mask & !known == 0, EINVAL, "comp_mask {:#x} has unknown bits", (*attr).comp_mask);
            let (pd, domain) = object::required((*attr).pd)?;
            let td = object::optional((*attr).td).map(|(_, handle)| *handle);
            let handle: PdId = allocate(client, Call::AllocParentDomain { pd: PdId(pd.handle), td })?;
            *parent = ibv_pd { context, handle: handle.0 };
            Ok(*domain)
        })
    }
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: `pd` is a live object of this driver.
    unsafe { call::destroy((*pd).context, pd, Kind::Pd, (*pd).handle) }
}

pub unsafe extern "C" fn alloc_td(context: *mut ibv_context, attr: *mut sys::ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        call::create(context, Verb::AllocTd, |client, td: &mut ibv_td| {
            client.need(Features::PARENT_DOMAIN)?;
            require!((*attr).comp_mask == 0, EINVAL, "comp_mask must be 0");
            td.context = context;
            allocate(client, Call::AllocTd)
        })
    }
}

pub unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: `td` is a live object of this driver.
    unsafe { call::destroy((*td).context, td, Kind::Td, object::state(td).0) }
}

pub unsafe extern "C" fn open_xrcd(context: *mut ibv_context, attr: *mut sys::ibv_xrcd_init_attr) -> *mut ibv_xrcd {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    // The descriptor is only asked about.
    unsafe {
        call::create(context, Verb::OpenXrcd, |client, xrcd: &mut ibv_xrcd| {
            let sys::ibv_xrcd_init_attr { comp_mask, fd, oflags } = *attr;
            require!(
                comp_mask < sys::IBV_XRCD_INIT_ATTR_RESERVED,
                EOPNOTSUPP,
                "comp_mask {comp_mask:#x} has unknown bits"
            );
            let both = sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS;
            require!(comp_mask == both, EINVAL, "comp_mask needs IBV_XRCD_INIT_ATTR_FD and IBV_XRCD_INIT_ATTR_OFLAGS");
            let status = (fd != -1).then(|| nix::sys::stat::fstat(BorrowedFd::borrow_raw(fd))).transpose();
            let status = status.map_err(|errno| VerbError::system("the domain's file", errno))?;
            let file = status.map(|status| (status.st_dev, status.st_ino));
            xrcd.context = context;
            allocate(
                client,
                Call::OpenXrcd { file, create: oflags & libc::O_CREAT != 0, exclusive: oflags & libc::O_EXCL != 0 },
            )
        })
    }
}

pub unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: `xrcd` is a live object of this driver.
    unsafe { call::destroy((*xrcd).context, xrcd, Kind::Xrcd, object::state(xrcd).0) }
}
