//! Netlink's framing, as the kernel does it for any family: dumps, acknowledgements and attributes.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// libmnl reads a page at a time, and loses the rest of a longer datagram.
const DATAGRAM_SIZE: usize = 4096;
/// Messages and attributes start at multiples of this.
const ALIGNMENT: usize = 4;

const REQUEST: u16 = libc::NLM_F_REQUEST as u16;
const MULTIPART: u16 = libc::NLM_F_MULTI as u16;
const ACKNOWLEDGE: u16 = libc::NLM_F_ACK as u16;
const DUMP: u16 = libc::NLM_F_DUMP as u16;

/// `nlmsghdr`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub length: u32,
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub port_id: u32,
}

/// `nlattr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AttributeHeader {
    length: u16,
    kind: u16,
}

/// The headers and payloads in `bytes`. Like the kernel, this stops without a word at one that is cut short.
fn framed<H: FromBytes>(mut bytes: &[u8], length_of: fn(&H) -> usize) -> impl Iterator<Item = (H, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = H::read_from_prefix(bytes).ok()?;
        let length = length_of(&header);
        let payload = bytes.get(size_of::<H>()..length)?;
        bytes = bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some((header, payload))
    })
}

/// The messages of a datagram, each with its payload.
pub fn messages(datagram: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    framed(datagram, |header: &Header| header.length as usize)
}

/// A run of attributes.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The value of an attribute. Of several of one kind, the kernel takes the last.
    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        let all = framed(self.0, |header: &AttributeHeader| header.length.into());
        all.filter(|(header, _)| header.kind & libc::NLA_TYPE_MASK as u16 == kind).last().map(|(_, value)| value)
    }

    /// An attribute that holds exactly a `T`.
    pub fn value<T: FromBytes>(self, kind: u16) -> Option<T> {
        T::read_from_bytes(self.get(kind)?).ok()
    }

    /// A string attribute, without its zero.
    pub fn text(self, kind: u16) -> Option<&'a [u8]> {
        self.get(kind)?.split(|byte| *byte == 0).next()
    }
}

/// The datagrams that answer one datagram from the socket at `port_id`. For each message in it, `serve` gets the
/// type, whether it asks for a dump, and the payload; it gives the replies with their type, or an errno.
pub fn exchange(
    request: &[u8],
    port_id: u32,
    serve: impl Fn(u16, bool, &[u8]) -> Result<(u16, Vec<Record>), i32>,
) -> Vec<Vec<u8>> {
    let mut datagrams = Vec::new();
    for (header, payload) in messages(request) {
        let mut replies = Replies { datagrams: &mut datagrams, port_id, request: header };
        let is_request = header.flags & REQUEST != 0 && header.kind >= libc::NLMSG_MIN_TYPE as u16;
        let is_dump = is_request && header.flags & DUMP != 0;
        match if is_request { serve(header.kind, is_dump, payload) } else { Ok((header.kind, Vec::new())) } {
            Ok((kind, records)) if is_dump => replies.dump(kind, &records),
            Ok((kind, records)) => {
                records.iter().for_each(|record| replies.send(kind, 0, &record.0));
                if header.flags & ACKNOWLEDGE != 0 {
                    replies.acknowledge(0, &[]);
                }
            }
            Err(errno) => replies.acknowledge(errno, payload),
        }
    }
    datagrams
}

/// The replies to one request.
struct Replies<'a> {
    datagrams: &'a mut Vec<Vec<u8>>,
    port_id: u32,
    request: Header,
}

impl Replies<'_> {
    fn send(&mut self, kind: u16, flags: u16, payload: &[u8]) {
        let length = (size_of::<Header>() + payload.len()).next_multiple_of(ALIGNMENT);
        let header = Header { length: length as u32, kind, flags, port_id: self.port_id, ..self.request };
        let mut message = [header.as_bytes(), payload].concat();
        message.resize(length, 0);
        match self.datagrams.last_mut() {
            Some(last) if flags & MULTIPART != 0 && continues(last, header) => last.extend(message),
            _ => self.datagrams.push(message),
        }
    }

    fn dump(&mut self, kind: u16, records: &[Record]) {
        records.iter().for_each(|record| self.send(kind, MULTIPART, &record.0));
        self.send(libc::NLMSG_DONE as u16, MULTIPART, 0_i32.as_bytes());
    }

    /// An acknowledgement repeats the request's header, and after a failure its payload too.
    fn acknowledge(&mut self, errno: i32, payload: &[u8]) {
        self.send(libc::NLMSG_ERROR as u16, 0, &[(-errno).as_bytes(), self.request.as_bytes(), payload].concat());
    }
}

/// Whether the message `next` may follow in a datagram: it belongs to the same dump, and fits.
fn continues(datagram: &[u8], next: Header) -> bool {
    let identity = |header: Header| (header.kind, header.flags, header.sequence);
    let is_same_dump = messages(datagram).next().is_some_and(|(first, _)| identity(first) == identity(next));
    is_same_dump && datagram.len() + next.length as usize <= DATAGRAM_SIZE
}

/// The payload of one reply: the family's fixed header, if it has one, then attributes.
#[derive(Default)]
pub struct Record(pub Vec<u8>);

impl Record {
    /// A record that starts with a fixed header.
    pub fn headed(header: impl IntoBytes + Immutable) -> Self {
        Self(header.as_bytes().into())
    }

    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        let length = size_of::<AttributeHeader>() + value.as_ref().len();
        self.0.extend(AttributeHeader { length: length as u16, kind }.as_bytes());
        self.0.extend(value.as_ref());
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn with_u32(self, kind: u16, value: impl Into<u32>) -> Self {
        self.with(kind, value.into().to_ne_bytes())
    }

    pub fn with_u64(self, kind: u16, value: impl Into<u64>) -> Self {
        self.with(kind, value.into().to_ne_bytes())
    }

    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, [text.as_bytes(), b"\0"].concat())
    }
}
