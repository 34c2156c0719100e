//! `--pcap`: what crosses the wire, in a file that Wireshark reads.

mod cm;
mod iwarp;
mod network;
mod transport;

use std::io;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use fabric::tap::{Content, Frame};
use fabric::topology::{Link, Topology};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{DataLink, Endianness, TsResolution};

use super::outlet::Outlet;

/// Above the largest packet.
const SNAP_LENGTH: u32 = 0xffff;

pub struct Capture {
    outlet: Outlet,
    /// Wireshark reads InfiniBand only inside Endace's records, which can hold Ethernet too.
    uses_erf: bool,
    streams: iwarp::Streams,
}

impl Capture {
    pub fn create(path: &Path, topology: &Topology) -> io::Result<Self> {
        let uses_erf = topology.ports().any(|(_, port)| port.link == Link::Infiniband);
        let header = PcapHeader {
            snaplen: SNAP_LENGTH,
            datalink: if uses_erf { DataLink::ERF } else { DataLink::ETHERNET },
            ts_resolution: TsResolution::NanoSecond,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        let header = PcapWriter::with_header(Vec::new(), header).map_err(io::Error::other)?.into_writer();
        Ok(Self { outlet: Outlet::create("the capture", path, &header)?, uses_erf, streams: iwarp::Streams::default() })
    }

    pub fn write(&mut self, Frame { envelope, content }: &Frame) {
        if !self.outlet.is_open() {
            return;
        }
        let is_corrupt = matches!(content, Content::Connected { is_corrupt: true, .. });
        let packets = match envelope.link {
            Link::Iwarp => self.streams.segments(envelope, content),
            _ => {
                transport::packets(envelope, content).iter().map(|it| network::wrap(envelope, it, is_corrupt)).collect()
            }
        };
        let (now, mut records) = (UNIX_EPOCH.elapsed().unwrap_or_default(), Vec::new());
        for packet in packets {
            let packet = if self.uses_erf { erf_record(now, envelope.link, &packet) } else { packet };
            PcapPacket::new(now, packet.len() as u32, &packet)
                .write_to::<_, byteorder_slice::LittleEndian>(&mut records, TsResolution::NanoSecond, SNAP_LENGTH)
                .expect("a packet is shorter than the snap length");
        }
        self.outlet.write(&records);
    }
}

fn erf_record(time: Duration, link: Link, packet: &[u8]) -> Vec<u8> {
    const VARYING_LENGTH: u8 = 4;
    let (kind, padding): (u8, &[u8]) = if link == Link::Infiniband { (21, &[]) } else { (2, &[0, 0]) };
    let time = (time.as_secs() << 32) + (u64::from(time.subsec_nanos()) << 32) / 1_000_000_000;
    let lengths = [16 + padding.len() + packet.len(), 0, packet.len()].map(|length| (length as u16).to_be_bytes());
    [&time.to_le_bytes()[..], &[kind, VARYING_LENGTH], lengths.as_flattened(), padding, packet].concat()
}

/// The fields of a header, each in network order.
macro_rules! fields {
    ($($field:expr),+ $(,)?) => { [$(&$field.to_be_bytes()[..]),+].concat() };
}
use fields;

/// The pieces of a payload, which has one even if it is empty.
fn pieces(data: &[u8], mtu: u64) -> Vec<&[u8]> {
    if data.is_empty() { vec![data] } else { data.chunks(mtu as usize).collect() }
}
