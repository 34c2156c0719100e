//! Enhanced connection establishment. A QP keeps its options, which librdmacm carries to the peer; none has an effect.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use fabric::client::Context;
use fabric::control::Handle;
use fabric::topology::Features;
use fabric::verbs::Verb;
use fabric::{VerbError, require};

use super::{call, object};
use crate::sys::ibv_qp;

/// `ibv_ece`, which is newer than the oldest headers.
#[repr(C)]
pub struct Ece {
    vendor_id: u32,
    options: u32,
    comp_mask: u32,
}

fn vendor(client: &Context) -> Result<u32, VerbError> {
    client.need(Features::ECE)?;
    Ok(client.pci_vendor().into())
}

pub unsafe extern "C" fn query_ece(qp: *mut ibv_qp, ece: *mut Ece) -> c_int {
    // SAFETY: `qp` is a live object of this driver; the caller lends `ece` for the call.
    unsafe {
        // librdmacm asks on every device, so a lack is no failure worth explaining.
        if !super::context::client((*qp).context).has(Features::ECE) {
            nix::errno::Errno::EOPNOTSUPP.set();
            return libc::EOPNOTSUPP;
        }
        call::status((*qp).context, Verb::QueryQp, Some(Handle((*qp).handle)), |client| {
            *ece = Ece { vendor_id: vendor(client)?, options: object::state(qp).ece.load(Relaxed), comp_mask: 0 };
            Ok(())
        })
    }
}

pub unsafe extern "C" fn set_ece(qp: *mut ibv_qp, ece: *mut Ece) -> c_int {
    // SAFETY: `qp` is a live object of this driver; the caller lends `ece` for the call.
    unsafe {
        call::status((*qp).context, Verb::ModifyQp, Some(Handle((*qp).handle)), |client| {
            let (asked, own) = ((*ece).vendor_id, vendor(client)?);
            require!((*ece).comp_mask == 0, EINVAL, "comp_mask {:#x} has unknown bits", (*ece).comp_mask);
            require!(asked == own, EINVAL, "the options are vendor {asked:#x}'s, and this device is {own:#x}'s");
            object::state(qp).ece.store((*ece).options, Relaxed);
            Ok(())
        })
    }
}
