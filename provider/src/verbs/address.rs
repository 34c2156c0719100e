//! Address vectors, address handles and multicast groups.

use std::ffi::c_int;

use fabric::address::{AddressVector, Gid, GlobalRoute, Lid};
use fabric::control::{Call, Kind, PdId, QpId, Reply};
use fabric::expect_reply;
use fabric::verbs::{PathId, Verb};

use super::call;
use super::object::{self, public};
use crate::sys::{self, ibv_ah, ibv_ah_attr, ibv_gid, ibv_pd, ibv_qp};

public!(ibv_ah, "address handle", ibv_ah, Address);

pub struct Address {
    pub path: PathId,
    /// On EFA.
    pub number: u16,
}

fn gid_from(gid: &ibv_gid) -> Gid {
    // SAFETY: any bytes are a valid array.
    Gid(unsafe { gid.raw })
}

pub fn vector_from(attr: &ibv_ah_attr) -> AddressVector {
    let sys::ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
    AddressVector {
        grh: (attr.is_global != 0).then(|| GlobalRoute {
            dgid: gid_from(&dgid),
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
        }),
        dlid: Lid(attr.dlid),
        sl: attr.sl,
        src_path_bits: attr.src_path_bits,
        static_rate: attr.static_rate,
        port: attr.port_num,
    }
}

pub fn vector_to(av: &AddressVector) -> ibv_ah_attr {
    let GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class } = av.grh.unwrap_or_default();
    ibv_ah_attr {
        grh: sys::ibv_global_route { dgid: ibv_gid { raw: dgid.0 }, flow_label, sgid_index, hop_limit, traffic_class },
        dlid: av.dlid.0,
        sl: av.sl,
        src_path_bits: av.src_path_bits,
        static_rate: av.static_rate,
        is_global: av.grh.is_some().into(),
        port_num: av.port,
    }
}

pub unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: `pd` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        call::create((*pd).context, Verb::CreateAh, |client, ah: &mut ibv_ah| {
            let reply = client.call(Call::CreateAh { pd: PdId((*pd).handle), av: vector_from(&*attr) })?;
            let made = expect_reply!(reply, Reply::Addressed)?;
            *ah = ibv_ah { context: (*pd).context, pd, handle: made.handle.0 };
            client.count_handle(made.number, true);
            Ok(Address { path: made.path, number: made.number })
        })
    }
}

pub unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: `ah` is a live object of this driver.
    unsafe {
        let number = object::state(ah).number;
        call::destroy_by((*ah).context, ah, Kind::Ah, (*ah).handle, |client, handle| {
            client.destroy(Kind::Ah, handle).map(|_| client.count_handle(number, false))
        })
    }
}

/// # Safety
/// `qp` is a live object of this driver, and `gid` can be read.
unsafe fn change_membership(qp: *mut ibv_qp, gid: *const ibv_gid, request: impl FnOnce(QpId, Gid) -> Call) -> c_int {
    // SAFETY: the caller's promise; programs pass GIDs from packed buffers.
    unsafe {
        let request = request(QpId((*qp).handle), gid_from(&gid.read_unaligned()));
        let (verb, object) = request.subject();
        call::status((*qp).context, verb, object, |client| client.call(request).map(drop))
    }
}

pub unsafe extern "C" fn attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    // SAFETY: `qp` is a live object of this driver; the caller lends `gid` for the call.
    unsafe { change_membership(qp, gid, |qp, gid| Call::AttachMcast { qp, gid, lid: Lid(lid) }) }
}

pub unsafe extern "C" fn detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    // SAFETY: `qp` is a live object of this driver; the caller lends `gid` for the call.
    unsafe { change_membership(qp, gid, |qp, gid| Call::DetachMcast { qp, gid, lid: Lid(lid) }) }
}
