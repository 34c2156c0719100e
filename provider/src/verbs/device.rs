//! Queries of the device and its ports.

use std::ffi::{c_char, c_int};

use fabric::client::Context;
use fabric::control::{Call, Reply};
use fabric::topology::{Device, Features, Link, Port};
use fabric::verbs::{Verb, device_clock};
use fabric::{VerbError, expect_reply, require};

use super::call;
use crate::sys::{self, ibv_context, newer};

/// The device's clock ticks in nanoseconds; this is in kHz.
const CLOCK_RATE: u64 = 1_000_000;

fn is_iwarp(device: &Device) -> bool {
    device.ports.iter().any(|port| port.link == Link::Iwarp)
}

/// `ibv_device_attr.device_cap_flags`: what the engine does, whatever more the real model could.
pub fn device_cap_flags(device: &Device) -> u64 {
    let limits = &device.limits;
    let windows = sys::IBV_DEVICE_MEM_WINDOW | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B | sys::IBV_DEVICE_MEM_MGT_EXTENSIONS;
    let flags = [
        (sys::IBV_DEVICE_PORT_ACTIVE_EVENT | sys::IBV_DEVICE_SYS_IMAGE_GUID, true),
        (sys::IBV_DEVICE_RC_RNR_NAK_GEN | sys::IBV_DEVICE_CHANGE_PHY_PORT, limits.max_qp != 0 && !is_iwarp(device)),
        (windows, limits.max_mw != 0),
        (sys::IBV_DEVICE_XRC, limits.xrc),
    ];
    flags.iter().filter(|(_, offered)| *offered).fold(0, |all, (flag, _)| all | u64::from(*flag))
}

fn describe(device: &Device) -> sys::ibv_device_attr {
    let (identity, limits) = (&device.identity, &device.limits);
    let int = |limit: u32| limit.min(c_int::MAX as u32) as c_int;
    let mut fw_ver = [0; 64];
    fw_ver.iter_mut().zip(identity.fw_ver.bytes().take(63)).for_each(|(place, byte)| *place = byte as c_char);
    sys::ibv_device_attr {
        fw_ver,
        node_guid: device.node_guid.0.to_be(),
        sys_image_guid: device.sys_image_guid.0.to_be(),
        max_mr_size: limits.max_mr_size,
        page_size_cap: limits.page_size_cap,
        vendor_id: identity.vendor_id,
        vendor_part_id: identity.vendor_part_id,
        hw_ver: identity.hw_ver,
        max_qp: int(limits.max_qp),
        max_qp_wr: int(limits.max_qp_wr),
        device_cap_flags: device_cap_flags(device) as u32,
        max_sge: int(limits.max_sge),
        max_sge_rd: int(limits.max_sge_rd),
        max_cq: int(limits.max_cq),
        max_cqe: int(limits.max_cqe),
        max_mr: int(limits.max_mr),
        max_pd: int(limits.max_pd),
        max_qp_rd_atom: int(limits.max_qp_rd_atom),
        max_res_rd_atom: int(limits.max_res_rd_atom),
        max_qp_init_rd_atom: int(limits.max_qp_init_rd_atom),
        atomic_cap: if limits.atomics { sys::IBV_ATOMIC_HCA } else { sys::IBV_ATOMIC_NONE },
        max_mw: int(limits.max_mw),
        max_mcast_grp: int(limits.max_mcast_grp),
        max_mcast_qp_attach: int(limits.max_mcast_qp_attach),
        max_total_mcast_qp_attach: int(limits.max_total_mcast_qp_attach),
        max_ah: int(limits.max_ah),
        max_srq: int(limits.max_srq),
        max_srq_wr: int(limits.max_srq_wr),
        max_srq_sge: int(limits.max_srq_sge),
        max_pkeys: device.ports.iter().map(|port| port.pkey_table_len).max().unwrap_or(0),
        local_ca_ack_delay: if is_iwarp(device) { 0 } else { 16 },
        phys_port_cnt: device.ports.len() as u8,
        ..Default::default()
    }
}

fn describe_extended(device: &Device) -> sys::ibv_device_attr_ex {
    let limits = &device.limits;
    let has_clock = !limits.lacks.contains(Features::CLOCK);
    let mut attr = sys::ibv_device_attr_ex {
        orig_attr: describe(device),
        completion_timestamp_mask: if has_clock { u64::MAX >> 1 } else { 0 },
        hca_core_clock: if has_clock { CLOCK_RATE } else { 0 },
        device_cap_flags_ex: device_cap_flags(device),
        max_dm_size: limits.max_dm_size,
        ..Default::default()
    };
    if limits.on_demand_paging {
        let messages = sys::IBV_ODP_SUPPORT_SEND | sys::IBV_ODP_SUPPORT_SRQ_RECV;
        let atomics = if limits.atomics { sys::IBV_ODP_SUPPORT_ATOMIC } else { 0 };
        let reliable = messages | sys::IBV_ODP_SUPPORT_WRITE | sys::IBV_ODP_SUPPORT_READ | atomics;
        attr.odp_caps.general_caps = (sys::IBV_ODP_SUPPORT | sys::IBV_ODP_SUPPORT_IMPLICIT).into();
        attr.odp_caps.per_transport_caps.rc_odp_caps = reliable | sys::IBV_ODP_SUPPORT_RECV;
        attr.odp_caps.per_transport_caps.ud_odp_caps = if is_iwarp(device) { 0 } else { sys::IBV_ODP_SUPPORT_SEND };
        attr.xrc_odp_caps = if limits.xrc { reliable } else { 0 };
    }
    attr
}

fn describe_port(device: &Device, port: &Port) -> sys::ibv_port_attr {
    let infiniband = port.link == Link::Infiniband;
    let needs_grh = port.grh_required || port.link == Link::Roce;
    sys::ibv_port_attr {
        state: port.state as _,
        max_mtu: port.max_mtu as _,
        active_mtu: port.active_mtu as _,
        gid_tbl_len: port.gid_table_len as c_int,
        port_cap_flags: port.cap_flags,
        max_msg_sz: device.limits.max_msg_sz,
        pkey_tbl_len: port.pkey_table_len,
        lid: port.lid.0,
        sm_lid: port.sm_lid.0,
        lmc: port.lmc,
        max_vl_num: if infiniband { 3 } else { 0 },
        subnet_timeout: if infiniband { 18 } else { 0 },
        active_width: port.active_width,
        active_speed: port.active_speed,
        phys_state: port.phys_state(),
        link_layer: device.link_layer(port) as u8,
        flags: if needs_grh { sys::IB_UVERBS_QPF_GRH_REQUIRED as u8 } else { 0 },
        ..Default::default()
    }
}

pub fn ask(client: &Context, call: Call) -> Result<Box<Device>, VerbError> {
    expect_reply!(client.call(call)?, Reply::Device)
}

pub unsafe extern "C" fn query_device(context: *mut ibv_context, attr: *mut sys::ibv_device_attr) -> c_int {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    unsafe { query_device_ex(context, std::ptr::null(), attr.cast(), size_of::<sys::ibv_device_attr>()) }
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: *const sys::ibv_query_device_ex_input,
    attr: *mut sys::ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // SAFETY: `context` is a live object of this driver; the caller lends `input` and `attr` for the call.
    // The caller's structure has `size` bytes, which may be fewer or more than ours.
    unsafe {
        call::status(context, Verb::QueryDevice, None, |client| {
            require!(input.as_ref().is_none_or(|input| input.comp_mask == 0), EINVAL, "input.comp_mask must be 0");
            require!(size >= size_of::<sys::ibv_device_attr>(), EINVAL, "{size} bytes can't hold an ibv_device_attr");
            let device = ask(client, Call::QueryDevice)?;
            let mut ours = describe_extended(&device);
            newer::phys_port_cnt_ex(&mut ours).write(device.ports.len() as u32);
            attr.cast::<u8>().write_bytes(0, size);
            attr.cast::<u8>().copy_from_nonoverlapping((&raw const ours).cast(), size.min(size_of_val(&ours)));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn query_port(context: *mut ibv_context, number: u8, attr: *mut sys::ibv_port_attr) -> c_int {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        call::status(context, Verb::QueryPort, None, |client| {
            let device = ask(client, Call::QueryPort(number))?;
            if let Some(ours) = device.port(number).map(|port| describe_port(&device, port)) {
                attr.cast::<u8>().copy_from_nonoverlapping((&raw const ours).cast(), newer::PORT_ATTR_SIZE);
            }
            Ok(())
        })
    }
}

pub unsafe extern "C" fn query_rt_values(context: *mut ibv_context, values: *mut sys::ibv_values_ex) -> c_int {
    // SAFETY: libibverbs passes an open context and whole values.
    let (client, values) = unsafe { (super::context::client(context), &mut *values) };
    if !client.has(Features::CLOCK) {
        return libc::EOPNOTSUPP;
    }
    values.comp_mask &= sys::IBV_VALUES_MASK_RAW_CLOCK;
    if values.comp_mask != 0 {
        // A ConnectX puts its whole count of ticks in the nanoseconds.
        (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, device_clock() as _);
    }
    0
}
