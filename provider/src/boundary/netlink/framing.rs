//! Netlink's framing, as the kernel does it for any family: dumps, acknowledgements and attributes.

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_MULTIPART, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader,
};

/// libmnl reads a page at a time, and loses the rest of a longer datagram.
const DATAGRAM_SIZE: usize = 4096;

/// The size of `nlmsghdr`.
const HEADER_SIZE: usize = 16;

/// The datagrams that answer one datagram from the socket at `port_id`. For each message in it, `serve` gets the
/// type, whether it asks for a dump, and the payload; it gives the replies with their type, or an errno.
pub fn exchange(
    request: &[u8],
    port_id: u32,
    serve: impl Fn(u16, bool, &[u8]) -> Result<(u16, Vec<Record>), i32>,
) -> Vec<Vec<u8>> {
    let mut datagrams = Vec::new();
    let mut rest = request;
    // Like the kernel, stop without a word at a message that is cut short.
    while let Ok(message) = NetlinkBuffer::new_checked(rest) {
        let (whole, flags) = (&rest[..message.length() as usize], message.flags());
        let mut replies = Replies { datagrams: &mut datagrams, port_id, sequence: message.sequence_number() };
        let is_dump = flags & NLM_F_DUMP != 0;
        let outcome = match flags & NLM_F_REQUEST {
            0 => Ok((message.message_type(), Vec::new())),
            _ => serve(message.message_type(), is_dump, &whole[HEADER_SIZE..]),
        };
        match outcome {
            Ok((kind, records)) if is_dump => replies.dump(kind, &records),
            Ok((kind, records)) => {
                records.iter().for_each(|record| replies.send(kind, 0, &record.0));
                if flags & NLM_F_ACK != 0 {
                    replies.acknowledge(0, &whole[..HEADER_SIZE]);
                }
            }
            Err(errno) => replies.acknowledge(errno, whole),
        }
        rest = rest.get(whole.len().next_multiple_of(4)..).unwrap_or_default();
    }
    datagrams
}

/// The replies to one request.
struct Replies<'a> {
    datagrams: &'a mut Vec<Vec<u8>>,
    port_id: u32,
    sequence: u32,
}

impl Replies<'_> {
    fn send(&mut self, kind: u16, flags: u16, payload: &[u8]) {
        let mut header = NetlinkHeader::default();
        header.length = (HEADER_SIZE + payload.len()) as u32;
        (header.message_type, header.flags) = (kind, flags);
        (header.sequence_number, header.port_number) = (self.sequence, self.port_id);
        let mut message = vec![0; HEADER_SIZE];
        header.emit(&mut message);
        message.extend(payload);
        match self.datagrams.last_mut() {
            Some(last) if flags & NLM_F_MULTIPART != 0 && continues(last, &message) => last.extend(message),
            _ => self.datagrams.push(message),
        }
    }

    fn dump(&mut self, kind: u16, records: &[Record]) {
        records.iter().for_each(|record| self.send(kind, NLM_F_MULTIPART, &record.0));
        self.send(NLMSG_DONE, NLM_F_MULTIPART, &0_i32.to_ne_bytes());
    }

    fn acknowledge(&mut self, errno: i32, request: &[u8]) {
        self.send(NLMSG_ERROR, 0, &[&(-errno).to_ne_bytes(), request].concat());
    }
}

/// Whether `message` may follow in a datagram: it belongs to the same dump, and fits.
fn continues(datagram: &[u8], message: &[u8]) -> bool {
    let identity = |bytes| {
        let first = NetlinkBuffer::new(bytes);
        (first.message_type(), first.flags(), first.sequence_number())
    };
    identity(datagram) == identity(message) && datagram.len() + message.len() <= DATAGRAM_SIZE
}

/// The payload of one reply: the family's fixed header, if it has one, then attributes.
#[derive(Default)]
pub struct Record(pub Vec<u8>);

impl Record {
    pub fn with(mut self, kind: u32, value: impl AsRef<[u8]>) -> Self {
        let attribute = DefaultNla::new(kind as u16, value.as_ref().to_vec());
        let start = self.0.len();
        self.0.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.0[start..]);
        self
    }

    pub fn with_u32(self, kind: u32, value: impl Into<u32>) -> Self {
        self.with(kind, value.into().to_ne_bytes())
    }

    pub fn with_u64(self, kind: u32, value: impl Into<u64>) -> Self {
        self.with(kind, value.into().to_ne_bytes())
    }

    pub fn with_text(self, kind: u32, text: &str) -> Self {
        self.with(kind, [text.as_bytes(), b"\0"].concat())
    }
}
