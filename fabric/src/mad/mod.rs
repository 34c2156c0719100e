//! Management datagrams (MADs) as they are on the wire.

mod field;
pub mod file;
pub mod layout;

use std::fmt;

pub use field::Field;
use layout::{common, directed, rmpp};

use crate::address::Lid;

/// The bytes of one packet.
pub const SIZE: usize = 256;
/// The Q_Key of every port's QP 1.
pub const GSI_QKEY: u32 = 0x8001_0000;
/// Stands for "no LID" in a directed route.
pub const PERMISSIVE_LID: Lid = Lid(0xffff);

/// A management class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Class(pub u8);

impl Class {
    pub const SUBNET: Self = Self(0x01);
    pub const ADMINISTRATION: Self = Self(0x03);
    pub const PERFORMANCE: Self = Self(0x04);
    pub const DIRECTED: Self = Self(0x81);

    /// Whether its datagrams are subnet management packets (SMPs), which use QP 0.
    pub fn is_smp(self) -> bool {
        matches!(self, Self::SUBNET | Self::DIRECTED)
    }

    /// Whether several vendors share the class, each with its OUI in the header.
    pub fn has_oui(self) -> bool {
        (0x30..=0x4f).contains(&self.0)
    }

    /// The length of the headers that each segment repeats, if the class may span packets by RMPP.
    pub fn segment_header(self) -> Option<usize> {
        match self.0 {
            0x03 => Some(56),
            // Device management, device administration and boot information.
            0x06 | 0x10 | 0x12 => Some(64),
            _ => self.has_oui().then_some(40),
        }
    }
}

/// A method, without the bit that marks a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method(pub u8);

impl Method {
    pub const GET: Self = Self(0x01);
    pub const SET: Self = Self(0x02);
    pub const TRAP: Self = Self(0x05);
    pub const TRAP_REPRESS: Self = Self(0x07);
    pub const GET_TABLE: Self = Self(0x12);
    pub const DELETE: Self = Self(0x15);
}

/// Why an agent refuses a request. The discriminants are the status on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    BadVersion = 0x0004,
    BadMethod = 0x0008,
    BadAttribute = 0x000c,
    BadValue = 0x001c,
    NoResources = 0x0100,
    BadRequest = 0x0200,
    NoRecords = 0x0300,
    TooManyRecords = 0x0400,
    BadGid = 0x0500,
    TooFewComponents = 0x0600,
}

/// One message: a packet, or all the segments of an RMPP transfer with their headers once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// At least [`SIZE`] of them, so that every field of a packet can be read.
    bytes: Vec<u8>,
    length: usize,
}

impl Mad {
    /// A packet that starts with `bytes`. Those that do not fit are dropped.
    pub fn packet(bytes: &[u8]) -> Self {
        let mut bytes = bytes[..bytes.len().min(SIZE)].to_vec();
        bytes.resize(SIZE, 0);
        Self { bytes, length: SIZE }
    }

    /// A request with no data yet.
    pub fn request(class: Class, method: Method, attribute: u16, modifier: u32) -> Self {
        let mut mad = Self::packet(&[1, class.0, if class == Class::ADMINISTRATION { 2 } else { 1 }, method.0]);
        mad.set(common::ATTRIBUTE, attribute);
        mad.set(common::MODIFIER, modifier);
        mad
    }

    /// A whole RMPP transfer as its receiver reads it: the first segment's headers, then all the data.
    pub fn transfer(mut bytes: Vec<u8>, segment_header: usize) -> Self {
        const DATA: u8 = 1;
        const RMPP_HEADER_END: usize = 36;
        let length = bytes.len().max(segment_header);
        bytes.resize(length.max(SIZE), 0);
        let mut mad = Self { bytes, length };
        let data = length - segment_header;
        let segments = data.div_ceil(SIZE - segment_header).max(1);
        for field in [rmpp::VERSION, rmpp::ACTIVE, rmpp::FIRST, rmpp::SEGMENT] {
            mad.set(field, 1u8);
        }
        mad.set(rmpp::TYPE, DATA);
        mad.set(rmpp::LAST, segments == 1);
        mad.set(rmpp::PAYLOAD_LENGTH, (data + segments * (segment_header - RMPP_HEADER_END)) as u64);
        mad
    }

    /// The message itself.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.bytes)
    }

    pub fn set(&mut self, field: Field, value: impl Into<u64>) {
        field.set(&mut self.bytes, value);
    }

    pub fn part(&self, field: Field) -> &[u8] {
        field.bytes(&self.bytes)
    }

    pub fn part_mut(&mut self, field: Field) -> &mut [u8] {
        field.bytes_mut(&mut self.bytes)
    }

    pub fn class(&self) -> Class {
        Class(self.get(common::CLASS) as u8)
    }

    pub fn method(&self) -> Method {
        Method(self.get(common::METHOD) as u8)
    }

    pub fn attribute(&self) -> u16 {
        self.get(common::ATTRIBUTE) as u16
    }

    pub fn modifier(&self) -> u32 {
        self.get(common::MODIFIER) as u32
    }

    /// Whether it answers an earlier datagram, and so goes to whoever sent that.
    pub fn is_response(&self) -> bool {
        self.get(common::RESPONSE) != 0 || self.method() == Method::TRAP_REPRESS
    }

    /// Whether it is a request that gets a GetResp, even if nobody serves it.
    pub fn is_get_or_set(&self) -> bool {
        !self.is_response() && matches!(self.method(), Method::GET | Method::SET)
    }

    /// Turns a request into its response, with the data left as it is.
    pub fn respond(&mut self, outcome: Result<(), Refusal>) {
        if self.method() == Method::SET {
            self.set(common::METHOD, Method::GET.0);
        }
        self.set(common::RESPONSE, true);
        self.set(common::STATUS, outcome.err().map_or(0, |refusal| refusal as u16));
        if self.class() == Class::DIRECTED {
            self.set(directed::RETURNING, true);
        }
    }
}

impl fmt::Display for Mad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "class {:#04x} method {:#04x} attribute {:#06x}", self.class().0, self.bytes[3], self.attribute())
    }
}

/// A message with its addressing. `lid` and `qpn` are the far end's: the destination, or on arrival the source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub mad: Mad,
    pub lid: Lid,
    pub qpn: u32,
    pub qkey: u32,
    pub sl: u8,
    /// Which of the near port's LIDs it uses.
    pub path_bits: u8,
    /// Which of the near port's pkeys.
    pub pkey_index: u16,
}

impl Datagram {
    /// A message for the QP that serves its class at `lid`.
    pub fn to(lid: Lid, mad: Mad) -> Self {
        let (qpn, qkey) = if mad.class().is_smp() { (0, 0) } else { (1, GSI_QKEY) };
        Self { mad, lid, qpn, qkey, sl: 0, path_bits: 0, pkey_index: 0 }
    }
}
