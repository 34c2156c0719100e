//! Encodes the answers of `rdma_user_cm.h`, which go to a buffer that the command points to.

use std::mem::offset_of;

use fabric::address::AddressVector;
use fabric::cm::{Detail, Endpoint, Event, QpAttributes, RemoteAccess, Response, Route};
use fabric::{VerbError, require};

use super::{path, sockaddr};
use crate::sys::{self, rdma_ucm_event_resp, rdma_ucm_query_addr_resp, rdma_ucm_query_route_resp};

/// The structure that a command is answered with.
#[derive(Clone, Copy)]
pub enum Format {
    /// A handle, or a count of events.
    Number,
    Event,
    Route,
    Addresses,
    Gids,
    Paths,
    QpAttributes {
        state: u32,
    },
}

/// The caller's memory for an answer.
pub struct Buffer {
    address: *mut u8,
    length: usize,
    format: Format,
}

/// The count and padding that precede the records of `rdma_ucm_query_path_resp`.
const PATHS_HEADER: usize = 8;

impl Buffer {
    /// Checks that there is room for the format's oldest version.
    pub fn new(address: u64, length: u16, format: Format) -> Result<Self, VerbError> {
        let least = match format {
            Format::Number => size_of::<u32>(),
            Format::Event => offset_of!(rdma_ucm_event_resp, reserved),
            Format::Route => offset_of!(rdma_ucm_query_route_resp, ibdev_index),
            Format::Addresses | Format::Gids => offset_of!(rdma_ucm_query_addr_resp, ibdev_index),
            Format::Paths => PATHS_HEADER,
            Format::QpAttributes { .. } => size_of::<sys::ib_uverbs_qp_attr>(),
        };
        require!(usize::from(length) >= least, ENOSPC, "the answer needs {least} bytes, not {length}");
        require!(address != 0, EFAULT, "the pointer for the answer is NULL");
        Ok(Self { address: address as *mut u8, length: length.into(), format })
    }

    /// # Safety
    /// The buffer is writable.
    pub unsafe fn fill(&self, response: &Response) {
        let bytes = match (response, self.format) {
            (Response::Created(number) | Response::Released { events_reported: number, .. }, _) => bytes_of(number),
            (Response::Event(Some(event)), _) => bytes_of(&encode_event(event)),
            (Response::Route(route), Format::Route) => encode_route(route),
            (Response::Route(route), Format::Addresses) => encode_addresses(route, [route.source, route.destination]),
            (Response::Route(route), Format::Gids) => encode_addresses(route, as_gids(route)),
            (Response::Route(route), _) => {
                let record =
                    route.path.as_ref().map(path::pack).filter(|record| PATHS_HEADER + record.len() <= self.length);
                [bytes_of(&[u32::from(route.path.is_some()), 0]), record.unwrap_or_default()].concat()
            }
            (Response::QpAttributes(attributes), Format::QpAttributes { state }) => {
                bytes_of(&encode_qp_attributes(attributes, state))
            }
            _ => Vec::new(),
        };
        // SAFETY: the caller's promise covers `self.length` bytes.
        unsafe { self.address.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(self.length)) };
    }
}

/// For integers and the kernel's structures only, which spell out their padding.
fn bytes_of<T: Copy>(value: &T) -> Vec<u8> {
    // SAFETY: the value is that long, and has no padding that could be uninitialized.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(value).cast::<u8>(), size_of::<T>()) }.to_vec()
}

fn private_data(data: &[u8]) -> ([u8; 256], u8) {
    (std::array::from_fn(|index| data.get(index).copied().unwrap_or(0)), data.len() as u8)
}

fn encode_event(event: &Event) -> rdma_ucm_event_resp {
    let Event { uid, id, kind, status, .. } = *event;
    let mut encoded = rdma_ucm_event_resp { uid, id, event: kind as u32, status: status as u32, ..Default::default() };
    match &event.detail {
        Detail::None => {}
        Detail::Connection(offer) => {
            let (private_data, private_data_len) = private_data(&offer.private_data);
            encoded.ece = sys::rdma_ucm_ece { vendor_id: offer.ece.0, attr_mod: offer.ece.1 };
            encoded.param.conn = sys::rdma_ucm_conn_param {
                qp_num: offer.qpn.0,
                private_data,
                private_data_len,
                srq: offer.srq.into(),
                responder_resources: offer.responder_resources,
                initiator_depth: offer.initiator_depth,
                flow_control: offer.flow_control.into(),
                retry_count: offer.retry_count,
                rnr_retry_count: offer.rnr_retry_count,
                ..Default::default()
            };
        }
        Detail::Datagram { qpn, qkey, address, private_data: data } => {
            let (private_data, private_data_len) = private_data(data);
            let (qp_num, qkey, ah_attr) = (qpn.0, *qkey, encode_address_vector(address));
            encoded.param.ud =
                sys::rdma_ucm_ud_param { qp_num, qkey, ah_attr, private_data, private_data_len, reserved: [0; 7] };
        }
        Detail::Argument(argument) => {
            // It overlays the first two words of either parameter block.
            let [a, b, c, d, e, f, g, h] = argument.to_ne_bytes();
            encoded.param.conn.qp_num = u32::from_ne_bytes([a, b, c, d]);
            encoded.param.conn.qkey = u32::from_ne_bytes([e, f, g, h]);
        }
    }
    encoded
}

fn encode_address_vector(address: &AddressVector) -> sys::ib_uverbs_ah_attr {
    let grh = address.grh.unwrap_or_default();
    sys::ib_uverbs_ah_attr {
        grh: sys::ib_uverbs_global_route {
            dgid: grh.dgid.0,
            flow_label: grh.flow_label,
            sgid_index: grh.sgid_index,
            hop_limit: grh.hop_limit,
            traffic_class: grh.traffic_class,
            reserved: 0,
        },
        dlid: address.dlid.0,
        sl: address.sl,
        src_path_bits: address.src_path_bits,
        static_rate: address.static_rate,
        is_global: address.grh.is_some().into(),
        port_num: address.port,
        reserved: 0,
    }
}

/// Writes an address over the field at `offset`, as far as its `room` goes.
fn put_address(structure: &mut [u8], offset: usize, room: usize, endpoint: Option<Endpoint>) {
    let address = endpoint.map(sockaddr::encode).unwrap_or_default();
    structure[offset..offset + room].iter_mut().zip(&address).for_each(|(to, from)| *to = *from);
}

fn encode_route(route: &Route) -> Vec<u8> {
    let device = route.device.unwrap_or_default();
    let ends = sys::ib_user_path_rec {
        sgid: device.sgid.0,
        dgid: device.dgid.0,
        pkey: device.pkey.0.to_be(),
        ..Default::default()
    };
    let mut bytes = bytes_of(&rdma_ucm_query_route_resp {
        node_guid: device.node_guid.0.to_be(),
        ib_route: [route.path.as_ref().map_or(ends, path::to_user), Default::default()],
        num_paths: route.path.is_some().into(),
        port_num: device.port,
        ibdev_index: device.index,
        ..Default::default()
    });
    put_address(&mut bytes, offset_of!(rdma_ucm_query_route_resp, src_addr), sockaddr::IPV6_SIZE, route.source);
    put_address(&mut bytes, offset_of!(rdma_ucm_query_route_resp, dst_addr), sockaddr::IPV6_SIZE, route.destination);
    bytes
}

/// Both ends as `sockaddr_ib`, whatever their family.
fn as_gids(route: &Route) -> [Option<Endpoint>; 2] {
    let device = route.device.unwrap_or_default();
    [(route.source, device.sgid), (route.destination, device.dgid)].map(|(end, gid)| match end {
        Some(Endpoint::Ib { .. }) => end,
        _ => Some(Endpoint::ib(gid, device.pkey, end.map(|end| end.service(route.space)).unwrap_or_default())),
    })
}

fn encode_addresses(route: &Route, [source, destination]: [Option<Endpoint>; 2]) -> Vec<u8> {
    let device = route.device.unwrap_or_default();
    let size = |end: Option<Endpoint>| end.map_or(0, |end| sockaddr::encode(end).len() as u16);
    let mut bytes = bytes_of(&rdma_ucm_query_addr_resp {
        node_guid: device.node_guid.0.to_be(),
        port_num: device.port,
        pkey: device.pkey.0.to_be(),
        src_size: size(source),
        dst_size: size(destination),
        ibdev_index: device.index,
        ..Default::default()
    });
    put_address(&mut bytes, offset_of!(rdma_ucm_query_addr_resp, src_addr), sockaddr::STORAGE_SIZE, source);
    put_address(&mut bytes, offset_of!(rdma_ucm_query_addr_resp, dst_addr), sockaddr::STORAGE_SIZE, destination);
    bytes
}

fn encode_qp_attributes(attributes: &QpAttributes, state: u32) -> sys::ib_uverbs_qp_attr {
    let mut encoded = sys::ib_uverbs_qp_attr { qp_state: state, ..Default::default() };
    if attributes.changes_state {
        encoded.qp_attr_mask = sys::IBV_QP_STATE;
    }
    let access_flags = |RemoteAccess { write, read, atomic }| {
        let flag = |allowed: bool, flag: u32| if allowed { flag } else { 0 };
        flag(write, sys::IBV_ACCESS_REMOTE_WRITE)
            | flag(read, sys::IBV_ACCESS_REMOTE_READ)
            | flag(atomic, sys::IBV_ACCESS_REMOTE_ATOMIC)
    };
    macro_rules! carry {
        ($($bit:ident: $field:ident = $value:expr;)+) => {$(
            if let Some(value) = $value {
                encoded.$field = value;
                encoded.qp_attr_mask |= sys::$bit;
            }
        )+};
    }
    carry! {
        IBV_QP_ACCESS_FLAGS: qp_access_flags = attributes.access.map(access_flags);
        IBV_QP_PKEY_INDEX: pkey_index = attributes.pkey_index;
        IBV_QP_PORT: port_num = attributes.port;
        IBV_QP_QKEY: qkey = attributes.qkey;
        IBV_QP_AV: ah_attr = attributes.address.as_ref().map(encode_address_vector);
        IBV_QP_PATH_MTU: path_mtu = attributes.path_mtu.map(|mtu| mtu as u32);
        IBV_QP_DEST_QPN: dest_qp_num = attributes.dest_qpn.map(|qpn| qpn.0);
        IBV_QP_RQ_PSN: rq_psn = attributes.rq_psn.map(|psn| psn.0);
        IBV_QP_SQ_PSN: sq_psn = attributes.sq_psn.map(|psn| psn.0);
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = attributes.max_dest_rd_atomic;
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = attributes.max_rd_atomic;
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer = attributes.min_rnr_timer;
        IBV_QP_TIMEOUT: timeout = attributes.timeout;
        IBV_QP_RETRY_CNT: retry_cnt = attributes.retry_count;
        IBV_QP_RNR_RETRY: rnr_retry = attributes.rnr_retry;
    }
    encoded
}
