//! What the two ends send each other.

use super::Failure;
use crate::verbs::{Opcode, Sge, Work};

/// A posted request.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Its place in the send queue.
    pub position: u32,
    pub work: Work,
    pub length: u64,
    /// Its first buffer, which iWARP names in a read.
    pub sink: Sge,
}

impl Request {
    /// Whether the responder answers it with data.
    pub fn fetches(&self) -> bool {
        self.work.opcode.fetches()
    }

    pub fn is_read(&self) -> bool {
        self.work.opcode == Opcode::Read
    }
}

/// One packet, or several of one message that follow each other.
#[derive(Clone, Debug)]
pub struct Packet {
    /// It never wraps here. The wire has its low 24 bits.
    pub psn: u64,
    /// The sequence numbers that it takes. A read request takes those of its responses.
    pub count: u64,
    /// In a response: the messages that the responder has finished.
    pub msn: u32,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub enum Body {
    /// The bytes of a send or write from `offset` on, an atomic, or a request for the rest of a read.
    Request {
        request: Request,
        offset: u64,
        data: Vec<u8>,
    },
    Ack,
    Nak(Nak),
    /// `opens` if it is the first that answers its request.
    ReadResponse {
        request: Request,
        offset: u64,
        opens: bool,
        data: Vec<u8>,
    },
    /// With the word's old bytes.
    AtomicAck([u8; 8]),
}

/// Why the packet with a NAK's sequence number was not taken.
#[derive(Clone, Debug)]
pub enum Nak {
    /// It is missing, and a later one has come.
    Sequence,
    /// It needs a receive. The timer is the responder's `min_rnr_timer`.
    NotReady {
        timer: u8,
        cause: String,
    },
    Refused(Failure),
}

impl Packet {
    /// The sequence number after its last.
    pub fn end(&self) -> u64 {
        self.psn + self.count
    }

    /// Its payload.
    pub fn data(&self) -> &[u8] {
        match &self.body {
            Body::Request { data, .. } | Body::ReadResponse { data, .. } => data,
            _ => &[],
        }
    }
}
