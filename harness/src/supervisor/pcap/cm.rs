//! The management datagrams of InfiniBand's connection manager, after chapter 12 of the specification.

use fabric::cm::{Message, Offer, Transmission, Transport};

use super::fields;

const MAD_SIZE: usize = 256;
/// Linux's, as a power of two of 4.096 µs.
const RESPONSE_TIMEOUT: u32 = 20;
const MOST_RETRIES: u8 = 15;

pub fn datagram(sent: &Transmission) -> Vec<u8> {
    let Transmission { offers: [ours, theirs], ids, .. } = sent;
    let [local, remote] = if sent.is_incoming { [ids[1], ids[0]] } else { *ids };
    let (both, is_lookup) = (fields![local, remote], sent.transport == Transport::Ud);
    let lookup_reply = |status: u8, Offer { qpn, qkey, .. }: &Offer, data: &[u8]| {
        [&fields![remote, u32::from(status) << 24, qpn.0 << 8, sent.service.0, qkey], &[0; 72][..], data].concat()
    };
    let (attribute, body): (u16, Vec<u8>) = match &sent.message {
        Message::Request if is_lookup => {
            let pkey = sent.path.map_or(0, |path| path.pkey.0);
            (0x17, [fields![local, pkey, 0_u16, sent.service.0], sent.request_data.clone()].concat())
        }
        Message::Reply if is_lookup => (0x18, lookup_reply(0, ours, &ours.private_data)),
        Message::Reject(rejection) if is_lookup => (0x18, lookup_reply(2, &Offer::default(), &rejection.private_data)),
        Message::Request => (0x10, request(sent)),
        Message::Reject(rejection) => {
            (0x12, [both, fields![rejection.reason as u32], vec![0; 72], rejection.private_data.clone()].concat())
        }
        Message::Reply => {
            let flags = [u8::from(ours.flow_control), ours.rnr_retry_count << 5 | u8::from(ours.srq) << 4];
            let queue_pair = fields![0_u32, ours.qpn.0 << 8, 0_u32, sent.psn.0 << 8];
            let terms = fields![ours.responder_resources, ours.initiator_depth, flags[0], flags[1], sent.guid.0];
            (0x13, [both, queue_pair, terms, ours.private_data.clone()].concat())
        }
        Message::ReadyToUse => (0x14, both),
        Message::DisconnectRequest | Message::Close => (0x15, [both, fields![theirs.qpn.0 << 8]].concat()),
        Message::DisconnectReply => (0x16, both),
    };
    // Version 1, the class of the connection manager, its version 2, and the method Send.
    let mut mad = [fields![0x0107_0203_u32, 0_u32, u64::from(local ^ remote), attribute, 0_u16, 0_u32], body].concat();
    mad.resize(MAD_SIZE, 0);
    mad
}

fn request(sent: &Transmission) -> Vec<u8> {
    let (offer, Some(path)) = (&sent.offers[0], sent.path) else { return Vec::new() };
    let (service_type, extension) = match sent.transport {
        Transport::Uc => (1, 0),
        Transport::XrcSend => (3, 1),
        _ => (0, 0),
    };
    let terms = fields![
        sent.ids[0],
        0_u32,
        sent.service.0,
        sent.guid.0,
        0_u64,
        offer.qpn.0 << 8 | u32::from(offer.responder_resources),
        u32::from(offer.initiator_depth),
        RESPONSE_TIMEOUT << 3 | service_type << 1 | u32::from(offer.flow_control),
        sent.psn.0 << 8 | RESPONSE_TIMEOUT << 3 | u32::from(offer.retry_count),
        path.pkey.0,
        (path.mtu as u8) << 4 | offer.rnr_retry_count,
        MOST_RETRIES << 4 | u8::from(offer.srq) << 3 | extension,
    ];
    let is_local = u8::from(path.hop_limit <= 1);
    let way = fields![
        path.flow_label << 12,
        path.traffic_class,
        path.hop_limit,
        path.sl << 4 | is_local << 3,
        sent.ack_timeout << 3
    ];
    let primary = [&fields![path.slid.0, path.dlid.0][..], &path.sgid.0, &path.dgid.0, &way].concat();
    let alternate = vec![0; primary.len()];
    [terms, primary, alternate, sent.request_data.clone()].concat()
}
