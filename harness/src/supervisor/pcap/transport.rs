//! InfiniBand's transport headers, which RoCE shares: from the base transport header to the padded payload.

use fabric::packets::{Body, Nak, Packet, Request};
use fabric::tap::{Content, Envelope};
use fabric::verbs::{Opcode, SendFlags, Transport, WcStatus, Work};

use super::{cm, fields, pieces};

/// What each transport adds to RC's opcodes.
const UC: u8 = 0x20;
const UD: u8 = 0x60;
const XRC: u8 = 0xa0;

const WRITE: u8 = 6;
const READ: u8 = 12;
const READ_RESPONSE: u8 = 13;
const ACK: u8 = 17;
const ATOMIC_ACK: u8 = 18;
const COMPARE_SWAP: u8 = 19;
const FETCH_ADD: u8 = 20;
const SEND_LAST_WITH_INVALIDATE: u8 = 22;
const ATOMIC_WRITE: u8 = 29;

/// An acknowledgement that grants no credit count.
const ACK_SYNDROME: u8 = 0x1f;
const MANAGEMENT_QKEY: u32 = 0x8001_0000;

#[derive(Default)]
struct Header {
    opcode: u8,
    psn: u64,
    is_solicited: bool,
    asks_for_ack: bool,
    extensions: Vec<u8>,
}

impl Header {
    fn before(self, envelope: &Envelope, payload: &[u8]) -> Vec<u8> {
        const MIGRATED: u8 = 0x40;
        let pad = payload.len().next_multiple_of(4) - payload.len();
        let flags = u8::from(self.is_solicited) << 7 | MIGRATED | (pad as u8) << 4;
        let sequence = u32::from(self.asks_for_ack) << 31 | self.psn as u32 & 0xff_ffff;
        let base = fields![self.opcode, flags, envelope.pkey.0, envelope.to.qpn.0, sequence];
        [&base, &self.extensions, payload, &[0; 3][..pad]].concat()
    }
}

pub fn packets(envelope: &Envelope, content: &Content) -> Vec<Vec<u8>> {
    let datagram = |qkey: u32, psn: u32, work: Option<&Work>, data| {
        let (mut opcode, mut extensions) = (UD + 4, fields![qkey, envelope.from.qpn.0]);
        if let Some(work) = work.filter(|work| work.opcode == Opcode::SendWithImm) {
            opcode += 1;
            extensions.extend(work.immediate.to_ne_bytes());
        }
        let is_solicited = work.is_some_and(|work| work.flags.contains(SendFlags::SOLICITED));
        vec![Header { opcode, psn: psn.into(), is_solicited, extensions, ..Header::default() }.before(envelope, data)]
    };
    match content {
        Content::Cm(message) => datagram(MANAGEMENT_QKEY, 0, None, &cm::datagram(message)),
        Content::Datagram { work, psn, qkey, data } => datagram(*qkey, *psn, Some(work), data),
        Content::Connected { transport, mtu, packet, .. } => {
            let pieces = pieces(packet.data(), *mtu).into_iter().zip(0..);
            pieces
                .map(|(piece, index)| {
                    connected(*transport, packet, index, index * mtu, piece.len()).before(envelope, piece)
                })
                .collect()
        }
    }
}

/// The header of the packet at `index` in a burst, which has `length` bytes after the burst's first `skipped`.
fn connected(transport: Transport, packet: &Packet, index: u64, skipped: u64, length: usize) -> Header {
    let acknowledging = |opcode, syndrome: u8| Header {
        opcode,
        extensions: fields![u32::from(syndrome) << 24 | packet.msn & 0xff_ffff],
        ..Header::default()
    };
    let mut header = match &packet.body {
        Body::Request { request, offset, .. } => of_request(transport, request, offset + skipped, length),
        Body::Ack => acknowledging(ACK, ACK_SYNDROME),
        Body::Nak(nak) => acknowledging(ACK, syndrome(nak)),
        Body::AtomicAck(old) => {
            let mut header = acknowledging(ATOMIC_ACK, ACK_SYNDROME);
            header.extensions.extend(u64::from_ne_bytes(*old).to_be_bytes());
            header
        }
        Body::ReadResponse { request, offset, opens, .. } => {
            match (*opens && index == 0, offset + skipped + length as u64 == request.length) {
                (true, false) => acknowledging(READ_RESPONSE, ACK_SYNDROME),
                (false, false) => Header { opcode: READ_RESPONSE + 1, ..Header::default() },
                (false, true) => acknowledging(READ_RESPONSE + 2, ACK_SYNDROME),
                (true, true) => acknowledging(READ_RESPONSE + 3, ACK_SYNDROME),
            }
        }
    };
    header.psn = packet.psn + index;
    header.opcode += match transport {
        Transport::Uc => UC,
        Transport::XrcSend => XRC,
        _ => 0,
    };
    header
}

fn syndrome(nak: &Nak) -> u8 {
    match nak {
        Nak::NotReady { timer, .. } => 0x20 | timer,
        Nak::Sequence => 0x60,
        Nak::Refused(failure) if failure.status == WcStatus::RemoteAccess => 0x62,
        Nak::Refused(failure) if failure.status == WcStatus::RemoteOperation => 0x63,
        Nak::Refused(_) => 0x61,
    }
}

fn of_request(transport: Transport, request: &Request, offset: u64, length: usize) -> Header {
    let work = &request.work;
    let (is_first, is_last) = (offset == 0, request.fetches() || offset + length as u64 == request.length);
    let range = fields![work.remote_address.wrapping_add(offset), work.rkey.0, (request.length - offset) as u32];
    let atomic = |swap_or_add: u64, compare: u64| fields![work.remote_address, work.rkey.0, swap_or_add, compare];
    // First, middle, last and only, each of the last two with a twin that has immediate data.
    let place = [[1, 2], [0, 4]][usize::from(is_first)][usize::from(is_last)];
    let first_range = if is_first { range.clone() } else { Vec::new() };
    let immediate = work.immediate.to_ne_bytes().to_vec();
    let (opcode, extensions) = match work.opcode {
        Opcode::Read => (READ, range),
        Opcode::CompareSwap => (COMPARE_SWAP, atomic(work.operands[1], work.operands[0])),
        Opcode::FetchAdd => (FETCH_ADD, atomic(work.operands[0], 0)),
        Opcode::AtomicWrite => (ATOMIC_WRITE, range),
        Opcode::WriteWithImm if is_last => (WRITE + place + 1, [first_range, immediate].concat()),
        Opcode::Write | Opcode::WriteWithImm => (WRITE + place, first_range),
        Opcode::SendWithImm if is_last => (place + 1, immediate),
        Opcode::SendWithInv if is_last => (SEND_LAST_WITH_INVALIDATE + u8::from(is_first), fields![work.rkey.0]),
        _ => (place, Vec::new()),
    };
    let srq = if transport == Transport::XrcSend { fields![work.destination.number] } else { Vec::new() };
    Header {
        opcode,
        psn: 0,
        is_solicited: is_last && work.flags.contains(SendFlags::SOLICITED),
        asks_for_ack: is_last && transport.is_reliable(),
        extensions: [srq, extensions].concat(),
    }
}
