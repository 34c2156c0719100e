//! iWARP: TCP streams that carry MPA, DDP and RDMAP, after RFCs 5044, 5041 and 5040.

use std::net::SocketAddr;

use etherparse::PacketBuilder;
use fabric::cm::{Endpoint, Message, Transmission};
use fabric::packets::{Body, Nak, Packet};
use fabric::tap::{Content, Envelope, Station};
use fabric::verbs::{Opcode, SendFlags};
use rustc_hash::FxHashMap;

use super::{fields, pieces};

const WRITE: u8 = 0;
const READ_REQUEST: u8 = 1;
const READ_RESPONSE: u8 = 2;
const SEND: u8 = 3;
const TERMINATE: u8 = 7;

/// A sender and its receiver.
type Way = (SocketAddr, SocketAddr);

#[derive(Clone, Copy, PartialEq)]
enum Segment {
    Open,
    Data,
    Close,
}

/// One direction of a connection.
#[derive(Default)]
struct Flow {
    sequence: u32,
    /// The messages sent to DDP's queues for sends, read requests and terminations.
    messages: [u32; 3],
}

#[derive(Default)]
pub struct Streams {
    flows: FxHashMap<Way, Flow>,
    /// The way that each connected QP sends.
    ways: FxHashMap<Station, Way>,
}

fn socket_address(endpoint: Option<Endpoint>) -> Option<SocketAddr> {
    if let Endpoint::Ip { address, port, .. } = endpoint? { Some(SocketAddr::new(address, port)) } else { None }
}

impl Streams {
    pub fn segments(&mut self, envelope: &Envelope, content: &Content) -> Vec<Vec<u8>> {
        match content {
            Content::Cm(sent) => self.handshake(envelope, sent),
            Content::Connected { mtu, packet, .. } => self.ways.get(&envelope.from).copied().map(|way| {
                let units = units(packet, *mtu, &mut self.flows.entry(way).or_default().messages);
                units.iter().map(|unit| self.segment(envelope, way, Segment::Data, unit)).collect()
            }),
            Content::Datagram { .. } => None,
        }
        .unwrap_or_default()
    }

    fn handshake(&mut self, envelope: &Envelope, sent: &Transmission) -> Option<Vec<Vec<u8>>> {
        const REJECTED: u8 = 0x20;
        let (own, other) = (socket_address(sent.endpoints[0])?, socket_address(sent.endpoints[1])?);
        let way = if sent.is_incoming { (other, own) } else { (own, other) };
        let (out, back) = ((*envelope, way), (envelope.reversed(), (way.1, way.0)));
        let frame = |key: &str, flags: u8, data: &[u8]| {
            [key.as_bytes(), &fields![flags, 1_u8, data.len() as u16], data].concat()
        };
        let (none, own_data) = (Vec::new, &sent.offers[0].private_data);
        let mut steps = match &sent.message {
            Message::Request => vec![
                (out, Segment::Open, none()),
                (back, Segment::Open, none()),
                (out, Segment::Data, none()),
                (out, Segment::Data, frame("MPA ID Req Frame", 0, own_data)),
            ],
            Message::Reply => vec![(out, Segment::Data, frame("MPA ID Rep Frame", 0, own_data))],
            Message::Reject(it) => vec![(out, Segment::Data, frame("MPA ID Rep Frame", REJECTED, &it.private_data))],
            _ if !self.flows.contains_key(&way) => return None,
            _ => Vec::new(),
        };
        let is_over = !matches!(sent.message, Message::Request | Message::Reply);
        if is_over {
            steps.extend([(out, Segment::Close, none()), (back, Segment::Close, none()), (out, Segment::Data, none())]);
        } else {
            self.ways.insert(Station { qpn: sent.offers[0].qpn, ..envelope.from }, way);
        }
        let segments =
            steps.iter().map(|((envelope, way), kind, data)| self.segment(envelope, *way, *kind, data)).collect();
        if is_over {
            self.flows.remove(&out.1);
            self.flows.remove(&back.1);
            self.ways.retain(|_, known| ![out.1, back.1].contains(known));
        }
        Some(segments)
    }

    fn segment(&mut self, envelope: &Envelope, (from, to): Way, kind: Segment, data: &[u8]) -> Vec<u8> {
        const HOP_LIMIT: u8 = 64;
        let acknowledged = self.flows.get(&(to, from)).map(|flow| flow.sequence);
        let flow = self.flows.entry((from, to)).or_default();
        let ethernet = PacketBuilder::ethernet2(envelope.from.mac, envelope.to.mac);
        let ip = match (from, to) {
            (SocketAddr::V4(from), SocketAddr::V4(to)) => {
                ethernet.ipv4(from.ip().octets(), to.ip().octets(), HOP_LIMIT)
            }
            _ => {
                let [from, to] = [from, to].map(|end| fabric::address::Gid::from_ip(end.ip()).0);
                ethernet.ipv6(from, to, HOP_LIMIT)
            }
        };
        let tcp = ip.tcp(from.port(), to.port(), flow.sequence, u16::MAX);
        let tcp = if let Some(number) = acknowledged { tcp.ack(number) } else { tcp };
        let tcp = match kind {
            Segment::Open => tcp.syn(),
            Segment::Close => tcp.fin(),
            Segment::Data => tcp,
        };
        flow.sequence = flow.sequence.wrapping_add(data.len() as u32 + u32::from(kind != Segment::Data));
        let mut bytes = Vec::new();
        tcp.write(&mut bytes, data).expect("a segment fits in an IP packet");
        bytes
    }
}

/// The framed units of a packet. TCP acknowledges them, so an acknowledgement is an empty one.
fn units(packet: &Packet, mtu: u64, messages: &mut [u32; 3]) -> Vec<Vec<u8>> {
    let control = |is_tagged: bool, is_last: bool, opcode: u8| {
        [u8::from(is_tagged) << 7 | u8::from(is_last) << 6 | 1, 0x40 | opcode]
    };
    let tagged =
        |opcode, is_last, tag: u32, offset: u64| [&control(true, is_last, opcode)[..], &fields![tag, offset]].concat();
    let mut untagged = |opcode, is_last, tag: u32, queue: usize, offset: u64| {
        messages[queue] += u32::from(offset == 0);
        [&control(false, is_last, opcode)[..], &fields![tag, queue as u32, messages[queue], offset as u32]].concat()
    };
    let unit = |(piece, index): (&[u8], u64)| {
        let place =
            |offset: u64, length: u64| (offset + index * mtu, offset + index * mtu + piece.len() as u64 == length);
        let header = match &packet.body {
            Body::Request { request, offset, .. } => {
                let ((offset, is_last), work, sink) = (place(*offset, request.length), &request.work, request.sink);
                let send = SEND + 2 * u8::from(work.flags.contains(SendFlags::SOLICITED));
                match work.opcode {
                    Opcode::Write => tagged(WRITE, is_last, work.rkey.0, work.remote_address.wrapping_add(offset)),
                    Opcode::Read => {
                        let wanted =
                            fields![sink.lkey, sink.address, request.length as u32, work.rkey.0, work.remote_address];
                        [untagged(READ_REQUEST, true, 0, 1, 0), wanted].concat()
                    }
                    Opcode::SendWithInv => untagged(send + 1, is_last, work.rkey.0, 0, offset),
                    _ => untagged(send, is_last, 0, 0, offset),
                }
            }
            Body::ReadResponse { request, offset, .. } => {
                let (offset, is_last) = place(*offset, request.length);
                tagged(READ_RESPONSE, is_last, request.sink.lkey, request.sink.address.wrapping_add(offset))
            }
            // RDMAP's layer, a remote operation error, and no particular one.
            Body::Nak(Nak::Refused(_)) => [untagged(TERMINATE, true, 0, 2, 0), fields![0x02ff_0000_u32]].concat(),
            _ => return Vec::new(),
        };
        let mut framed = [&fields![(header.len() + piece.len()) as u16], &header, piece].concat();
        // The CRC is not in use, and its place stays.
        framed.resize(framed.len().next_multiple_of(4) + 4, 0);
        framed
    };
    pieces(packet.data(), mtu).into_iter().zip(0..).map(unit).collect()
}
