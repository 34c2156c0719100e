//! What crosses the wire, for `--pcap`.

use std::sync::mpsc;

use crate::address::{AddressVector, GlobalRoute, Lid, Pkey, Qpn};
use crate::cm::Transmission;
use crate::engine::GrhSpec;
use crate::network::Network;
use crate::packets::Packet;
use crate::topology::{Link, PortId};
use crate::verbs::{Transport, Work};

/// A packet, or several of one message.
pub struct Frame {
    pub envelope: Envelope,
    pub content: Content,
}

pub enum Content {
    Connected { transport: Transport, mtu: u64, packet: Packet, is_corrupt: bool },
    Datagram { work: Work, psn: u32, qkey: u32, data: Vec<u8> },
    Cm(Box<Transmission>),
}

/// One end of a packet's way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Station {
    pub lid: Lid,
    pub mac: [u8; 6],
    pub qpn: Qpn,
}

/// What a packet's headers say of its way.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub link: Link,
    pub from: Station,
    pub to: Station,
    pub grh: Option<GrhSpec>,
    pub sl: u8,
    pub pkey: Pkey,
}

impl Envelope {
    /// Of a packet from the first QP to the second. `far` is the port that it is for, if any has its address.
    pub fn new(
        network: &Network,
        (near, far): (PortId, Option<PortId>),
        av: &AddressVector,
        pkey: Pkey,
        qpns: [Qpn; 2],
    ) -> Self {
        let port = network.topology().port(near);
        let mac = |port: PortId| network.topology().port(port).netdev.as_ref().map(|netdev| netdev.mac);
        let source = network.source_gid(near, av).ok().flatten();
        Self {
            link: port.link,
            from: Station {
                lid: Lid(port.lid.0 | u16::from(av.src_path_bits)),
                mac: mac(near).unwrap_or_default(),
                qpn: qpns[0],
            },
            to: Station { lid: av.dlid, mac: far.and_then(mac).unwrap_or([0xff; 6]), qpn: qpns[1] },
            grh: source.zip(av.grh).map(|(source, route)| GrhSpec { source: source.gid, kind: source.kind, route }),
            sl: av.sl & 0xf,
            pkey,
        }
    }

    /// Of the answer.
    pub fn reversed(self) -> Self {
        let back = |grh: GrhSpec| GrhSpec {
            source: grh.route.dgid,
            route: GlobalRoute { dgid: grh.source, ..grh.route },
            ..grh
        };
        Self { from: self.to, to: self.from, grh: self.grh.map(back), ..self }
    }
}

/// Takes frames, if anybody wants them. Its copies write to one queue.
#[derive(Clone, Default)]
pub struct Tap(Option<mpsc::Sender<Frame>>);

impl Tap {
    pub fn new(is_on: bool) -> (Self, mpsc::Receiver<Frame>) {
        let (sender, frames) = mpsc::channel();
        (Self(is_on.then_some(sender)), frames)
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub fn record(&self, frame: impl FnOnce() -> Frame) {
        self.0.iter().zip([frame]).for_each(|(queue, frame)| _ = queue.send(frame()));
    }
}
