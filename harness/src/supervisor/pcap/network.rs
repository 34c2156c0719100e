//! What surrounds a transport packet on InfiniBand, RoCE v1 and RoCE v2.

use fabric::tap::Envelope;
use fabric::topology::{GidType, Link};
use fabric::verbs::GRH_SIZE;

use super::fields;

const ROCE_PORT: u16 = 4791;
const IPV4_HEADER: usize = 20;
const LOCAL_HEADER: usize = 8;
const CRC: usize = 4;

/// The whole frame. A corrupt one has a wrong invariant CRC.
pub fn wrap(envelope: &Envelope, packet: &[u8], is_corrupt: bool) -> Vec<u8> {
    let (length, Envelope { from, to, .. }) = ((packet.len() + CRC) as u16, envelope);
    // `changing` has the bits that routers may alter, which the CRC takes for ones.
    let (ether_type, mut header, mut changing): (u16, Vec<u8>, Vec<u8>) = match envelope.grh {
        None => (0, Vec::new(), Vec::new()),
        Some(grh) if grh.kind == GidType::RoceV2 && grh.source.to_ip().is_ipv4() => {
            let ip = grh.before(length)[GRH_SIZE - IPV4_HEADER..].to_vec();
            (0x0800, ip, fields![0x00ff_0000_0000_0000_u64, 0xff00_ffff_u32])
        }
        Some(grh) => {
            let ether_type = if grh.kind == GidType::RoceV2 { 0x86dd } else { 0x8915 };
            (ether_type, grh.before(length).to_vec(), fields![0x0fff_ffff_0000_00ff_u64])
        }
    };
    changing.resize(header.len(), 0);
    if envelope.grh.is_some_and(|grh| grh.kind == GidType::RoceV2) {
        let flow = 0xc000 | (from.qpn.0 ^ to.qpn.0) as u16;
        header.extend(fields![flow, ROCE_PORT, length + 8, 0_u16]);
        changing.extend(fields![0xffff_u64]);
    }

    let (before, after): (Vec<u8>, &[u8]) = if envelope.link == Link::Infiniband {
        let (next, words) = (if header.is_empty() { 2 } else { 3 }, (LOCAL_HEADER + header.len()) as u16 + length);
        // The link's own CRC is left at zero.
        (fields![0_u8, envelope.sl << 4 | next, to.lid.0, words / 4, from.lid.0], &[0, 0])
    } else {
        ([&to.mac[..], &from.mac, &ether_type.to_be_bytes()].concat(), &[])
    };
    let mut crc = crc32fast::Hasher::new();
    if header.is_empty() {
        crc.update(&[&[0xf0], &before[1..]].concat());
    } else {
        crc.update(&[0xff; LOCAL_HEADER]);
    }
    crc.update(&Vec::from_iter(header.iter().zip(changing).map(|(byte, changes)| byte | changes)));
    [&packet[..4], &[0xff], &packet[5..]].into_iter().for_each(|part| crc.update(part));
    let crc = if is_corrupt { !crc.finalize() } else { crc.finalize() };
    [&before[..], &header, packet, &crc.to_le_bytes(), after].concat()
}
