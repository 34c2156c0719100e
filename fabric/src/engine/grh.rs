//! The 40 bytes that precede a datagram in its receive buffer.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::address::{Gid, GlobalRoute};
use crate::topology::GidType;
use crate::verbs::GRH_SIZE;

const NEXT_HEADER_BTH: u8 = 0x1b;
const NEXT_HEADER_UDP: u8 = 17;
/// The base transport header, the datagram header and the invariant CRC.
const TRANSPORT_OVERHEAD: u16 = 12 + 8 + 4;
const UDP_HEADER: u16 = 8;
const IPV4_HEADER: usize = 20;

/// A datagram's global header, without its length.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GrhSpec {
    pub source: Gid,
    pub kind: GidType,
    pub route: GlobalRoute,
}

impl GrhSpec {
    /// What a ConnectX reports as the SL of a RoCE datagram: its kind of network header.
    pub fn packet_type(&self) -> Option<u8> {
        match (self.kind, self.source.to_ip()) {
            (GidType::Ib, _) => None,
            (GidType::RoceV1, _) => Some(0),
            (GidType::RoceV2, IpAddr::V6(_)) => Some(1),
            (GidType::RoceV2, IpAddr::V4(_)) => Some(2),
        }
    }

    /// The header of a datagram with `payload` bytes. RoCE v2 over IPv4 has its IP header in the second half.
    pub fn bytes(&self, payload: u64) -> [u8; GRH_SIZE] {
        self.before(payload.next_multiple_of(4) as u16 + TRANSPORT_OVERHEAD)
    }

    /// The same for any packet that has `length` bytes from its base transport header to its invariant CRC.
    pub fn before(&self, length: u16) -> [u8; GRH_SIZE] {
        let GlobalRoute { dgid, flow_label, hop_limit, traffic_class, .. } = self.route;
        let over_udp = self.kind == GidType::RoceV2;
        let length = length + if over_udp { UDP_HEADER } else { 0 };
        let mut header = [0; GRH_SIZE];
        if let (true, IpAddr::V4(source), IpAddr::V4(destination)) = (over_udp, self.source.to_ip(), dgid.to_ip()) {
            let ip = &mut header[GRH_SIZE - IPV4_HEADER..];
            let [high, low] = (length + IPV4_HEADER as u16).to_be_bytes();
            ip[..10].copy_from_slice(&[0x45, traffic_class, high, low, 0, 0, 0x40, 0, hop_limit, NEXT_HEADER_UDP]);
            ip[12..16].copy_from_slice(&source.octets());
            ip[16..].copy_from_slice(&destination.octets());
            let sum: u32 = ip.as_chunks().0.iter().map(|pair| u32::from(u16::from_be_bytes(*pair))).sum();
            let folded = (sum & 0xffff) + (sum >> 16);
            ip[10..12].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
        } else {
            header[..4]
                .copy_from_slice(&(6 << 28 | u32::from(traffic_class) << 20 | flow_label & 0xf_ffff).to_be_bytes());
            header[4..6].copy_from_slice(&length.to_be_bytes());
            header[6..8].copy_from_slice(&[if over_udp { NEXT_HEADER_UDP } else { NEXT_HEADER_BTH }, hop_limit]);
            header[8..24].copy_from_slice(&self.source.0);
            header[24..].copy_from_slice(&dgid.0);
        }
        header
    }
}
