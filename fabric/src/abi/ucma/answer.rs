//! Encodes the answers of `rdma_user_cm.h`, which go to a buffer that the command points to.

use std::mem::offset_of;

use zerocopy::{FromZeros, IntoBytes};

use super::layout::{
    AddressAnswer, AhAttr, ConnParam, Ece, EventAnswer, PathData, PathsAnswer, QpAttr, RouteAnswer, UdParam, UserPath,
    read,
};
use super::{path, sockaddr};
use crate::address::AddressVector;
use crate::cm::{Detail, Endpoint, Event, QpAttributes, RemoteAccess, Response, Route};
use crate::verbs::{Access, AttrMask};
use crate::{VerbError, require};

/// The structure that a command is answered with.
#[derive(Clone, Copy)]
pub(super) enum Format {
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
    pub address: u64,
    length: usize,
    format: Format,
}

impl Buffer {
    /// Checks that there is room for the format's oldest version.
    pub(super) fn new(address: u64, length: u16, format: Format) -> Result<Self, VerbError> {
        let least = match format {
            Format::Number => size_of::<u32>(),
            Format::Event => offset_of!(EventAnswer, reserved),
            Format::Route => offset_of!(RouteAnswer, device_index),
            Format::Addresses | Format::Gids => offset_of!(AddressAnswer, device_index),
            Format::Paths => size_of::<PathsAnswer>(),
            Format::QpAttributes { .. } => size_of::<QpAttr>(),
        };
        require!(usize::from(length) >= least, ENOSPC, "the answer needs {least} bytes, not {length}");
        require!(address != 0, EFAULT, "the pointer for the answer is NULL");
        Ok(Self { address, length: length.into(), format })
    }

    /// The bytes to write at the address. They are no more than the caller has room for.
    pub fn encode(&self, response: &Response) -> Vec<u8> {
        let mut bytes = match (response, self.format) {
            (Response::Created(number) | Response::Released { events_reported: number, .. }, _) => {
                number.as_bytes().into()
            }
            (Response::Event(Some(event)), _) => encode_event(event).as_bytes().into(),
            (Response::Route(route), Format::Route) => encode_route(route).as_bytes().into(),
            (Response::Route(route), Format::Addresses) => encode_addresses(route, [route.source, route.destination]),
            (Response::Route(route), Format::Gids) => encode_addresses(route, as_gids(route)),
            (Response::Route(route), _) => {
                let header = PathsAnswer { count: route.path.is_some().into(), reserved: 0 };
                let has_room = self.length >= size_of::<PathsAnswer>() + size_of::<PathData>();
                let record = route.path.as_ref().filter(|_| has_room).map(path::pack);
                [header.as_bytes(), record.as_slice().as_bytes()].concat()
            }
            (Response::QpAttributes(attributes), Format::QpAttributes { state }) => {
                encode_qp_attributes(attributes, state).as_bytes().into()
            }
            _ => Vec::new(),
        };
        bytes.truncate(self.length);
        bytes
    }
}

fn encode_event(event: &Event) -> EventAnswer {
    let Event { uid, id, kind, status, .. } = *event;
    let mut encoded = EventAnswer { uid, id, event: kind as u32, status, ..FromZeros::new_zeroed() };
    match &event.detail {
        Detail::None => {}
        Detail::Connection(offer) => {
            let param = ConnParam {
                qp_num: offer.qpn.0,
                private_data: read(&offer.private_data),
                private_data_len: offer.private_data.len() as u8,
                srq: offer.srq.into(),
                responder_resources: offer.responder_resources,
                initiator_depth: offer.initiator_depth,
                flow_control: offer.flow_control.into(),
                retry_count: offer.retry_count,
                rnr_retry_count: offer.rnr_retry_count,
                ..FromZeros::new_zeroed()
            };
            encoded.param = read(param.as_bytes());
            encoded.ece = Ece { vendor_id: offer.ece.0, attr_mod: offer.ece.1 };
        }
        Detail::Datagram { qpn, qkey, address, private_data } => {
            let param = UdParam {
                qp_num: qpn.0,
                qkey: *qkey,
                ah_attr: encode_address_vector(address),
                private_data: read(private_data),
                private_data_len: private_data.len() as u8,
                reserved: [0; 7],
            };
            encoded.param = read(param.as_bytes());
        }
        Detail::Argument(argument) => encoded.param = read(argument.as_bytes()),
    }
    encoded
}

fn encode_address_vector(address: &AddressVector) -> AhAttr {
    let grh = address.grh.unwrap_or_default();
    AhAttr {
        dgid: grh.dgid.0,
        flow_label: grh.flow_label,
        sgid_index: grh.sgid_index,
        hop_limit: grh.hop_limit,
        traffic_class: grh.traffic_class,
        dlid: address.dlid.0,
        sl: address.sl,
        src_path_bits: address.src_path_bits,
        static_rate: address.static_rate,
        is_global: address.grh.is_some().into(),
        port_num: address.port,
        ..FromZeros::new_zeroed()
    }
}

fn encode_route(route: &Route) -> RouteAnswer {
    let device = route.device.unwrap_or_default();
    let ends =
        UserPath { sgid: device.sgid.0, dgid: device.dgid.0, pkey: device.pkey.0.into(), ..FromZeros::new_zeroed() };
    RouteAnswer {
        node_guid: device.node_guid.0.into(),
        paths: [route.path.as_ref().map_or(ends, path::to_user), FromZeros::new_zeroed()],
        source: read(&sockaddr::encode(route.source)),
        destination: read(&sockaddr::encode(route.destination)),
        path_count: route.path.is_some().into(),
        port: device.port,
        device_index: device.index,
        ..FromZeros::new_zeroed()
    }
}

/// Both ends as `sockaddr_ib`, whatever their family.
fn as_gids(route: &Route) -> [Option<Endpoint>; 2] {
    let device = route.device.unwrap_or_default();
    [(route.source, device.sgid), (route.destination, device.dgid)].map(|(end, gid)| match end {
        Some(Endpoint::Ib { .. }) => end,
        _ => Some(Endpoint::ib(gid, device.pkey, end.map(|end| end.service(route.space)).unwrap_or_default())),
    })
}

fn encode_addresses(route: &Route, ends: [Option<Endpoint>; 2]) -> Vec<u8> {
    let device = route.device.unwrap_or_default();
    let [source, destination] = ends.map(sockaddr::encode);
    let answer = AddressAnswer {
        node_guid: device.node_guid.0.into(),
        port: device.port,
        pkey: device.pkey.0.into(),
        source_size: source.len() as u16,
        destination_size: destination.len() as u16,
        source: read(&source),
        destination: read(&destination),
        device_index: device.index,
        ..FromZeros::new_zeroed()
    };
    answer.as_bytes().into()
}

fn encode_qp_attributes(attributes: &QpAttributes, state: u32) -> QpAttr {
    let mut encoded = QpAttr { qp_state: state, ..FromZeros::new_zeroed() };
    if attributes.changes_state {
        encoded.mask = AttrMask::STATE.bits();
    }
    let access_flags = |RemoteAccess { write, read, atomic }| {
        let flag = |allowed: bool, flag: Access| if allowed { flag.bits() } else { 0 };
        flag(write, Access::REMOTE_WRITE) | flag(read, Access::REMOTE_READ) | flag(atomic, Access::REMOTE_ATOMIC)
    };
    macro_rules! carry {
        ($($bit:ident: $field:ident = $value:expr;)+) => {$(
            if let Some(value) = $value {
                encoded.$field = value;
                encoded.mask |= AttrMask::$bit.bits();
            }
        )+};
    }
    carry! {
        ACCESS_FLAGS: qp_access_flags = attributes.access.map(access_flags);
        PKEY_INDEX: pkey_index = attributes.pkey_index;
        PORT: port_num = attributes.port;
        QKEY: qkey = attributes.qkey;
        AV: ah_attr = attributes.address.as_ref().map(encode_address_vector);
        PATH_MTU: path_mtu = attributes.path_mtu.map(|mtu| mtu as u32);
        DEST_QPN: dest_qp_num = attributes.dest_qpn.map(|qpn| qpn.0);
        RQ_PSN: rq_psn = attributes.rq_psn.map(|psn| psn.0);
        SQ_PSN: sq_psn = attributes.sq_psn.map(|psn| psn.0);
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = attributes.max_dest_rd_atomic;
        MAX_QP_RD_ATOMIC: max_rd_atomic = attributes.max_rd_atomic;
        MIN_RNR_TIMER: min_rnr_timer = attributes.min_rnr_timer;
        TIMEOUT: timeout = attributes.timeout;
        RETRY_CNT: retry_cnt = attributes.retry_count;
        RNR_RETRY: rnr_retry = attributes.rnr_retry;
    }
    encoded
}
