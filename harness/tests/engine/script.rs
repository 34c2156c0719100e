//! Random work for one RC connection, and the layout of the memory that it names.

use std::ops::Range;
use std::sync::LazyLock;

use fabric::verbs::Opcode;
use proptest::collection::vec;
use proptest::prelude::*;

pub const MAX_REQUESTS: usize = 24;
pub const MAX_SGE: usize = 3;
pub const MAX_INLINE: usize = 100;
/// The most that one gather entry takes. It is past the sizes at which the engine changes its way of copying.
const MAX_PIECE: usize = 9000;

/// The range that requests work on. Each side registers it twice; the memory around it is not registered.
pub const WINDOW: Range<usize> = 200..200 + 4 * MAX_PIECE;
/// Each receive has a slot of its own, because a small message lands only when it is polled.
const SLOT: usize = MAX_SGE * MAX_PIECE + 64;
pub const INBOX: Range<usize> = WINDOW.end + 200..WINDOW.end + 200 + MAX_REQUESTS * SLOT;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyChoice {
    Writable,
    ReadOnly,
    Unknown,
}

/// The start of a range of one side's memory, and the key given for it.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub offset: usize,
    pub key: KeyChoice,
}

#[derive(Clone, Debug)]
pub enum Buffers {
    List(Vec<(Place, usize)>),
    Inline(Vec<u8>),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub opcode: Opcode,
    pub signalled: bool,
    pub buffers: Buffers,
    pub remote: Place,
    pub operands: [u64; 2],
    /// The scatter list of the receive that it consumes, if it does.
    pub receive: [usize; 2],
    /// Whether that is posted only once the request waits for it.
    pub receive_is_late: bool,
    /// Whether it is posted in one call with the next.
    pub chained: bool,
}

impl Buffers {
    pub fn length(&self) -> usize {
        match self {
            Self::List(list) => list.iter().map(|(_, length)| length).sum(),
            Self::Inline(data) => data.len(),
        }
    }
}

impl Request {
    pub fn consumes_receive(&self) -> bool {
        matches!(self.opcode, Opcode::Send | Opcode::SendWithImm | Opcode::WriteWithImm)
    }

    /// The buffers of the receive for request `index`, with a gap between them.
    pub fn receive_ranges(&self, index: usize) -> [Range<usize>; 2] {
        let (start, [first, second]) = (INBOX.start + index * SLOT, self.receive);
        [start..start + first, start + first + 8..start + first + 8 + second]
    }
}

/// Each side's memory before the script. A third of the words are small, so that a compare-and-swap can match.
pub static INITIAL_MEMORIES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    [0, 1].map(|side| {
        let mut random = fastrand::Rng::with_seed(side);
        let word = |index| if index % 3 == 0 { random.u64(..2) } else { random.u64(..) };
        (0..INBOX.end / 8).map(word).flat_map(u64::to_ne_bytes).collect()
    })
});

/// A place for `length` bytes: often at an edge of the window, and now and then just past one or with a bad key.
fn place(length: usize, alignment: usize) -> impl Strategy<Value = Place> {
    let last = WINDOW.end - length;
    let offset = prop_oneof![
        100 => (WINDOW.start..=last).prop_map(move |offset| offset - offset % alignment),
        30 => prop::sample::select(vec![WINDOW.start, last]),
        1 => prop::sample::select(vec![WINDOW.start - 1, last + 1, WINDOW.start - 8, last + 8]),
    ];
    let key =
        prop_oneof![200 => Just(KeyChoice::Writable), 4 => Just(KeyChoice::ReadOnly), 1 => Just(KeyChoice::Unknown)];
    (offset, key).prop_map(|(offset, key)| Place { offset, key })
}

fn buffers(opcode: Opcode) -> BoxedStrategy<Buffers> {
    let entry = |length: usize| (place(length, 1), Just(length));
    let lengths = prop_oneof![3 => 0..=70usize, 1 => 4090..=4100usize, 1 => 0..=MAX_PIECE];
    let list = vec(lengths.prop_flat_map(entry), 0..=MAX_SGE).prop_map(Buffers::List);
    match opcode {
        Opcode::CompareSwap | Opcode::FetchAdd => entry(8).prop_map(|entry| Buffers::List(vec![entry])).boxed(),
        Opcode::Read => list.boxed(),
        _ => prop_oneof![3 => list, 1 => vec(any::<u8>(), 0..=MAX_INLINE).prop_map(Buffers::Inline)].boxed(),
    }
}

fn request() -> impl Strategy<Value = Request> {
    use Opcode::*;
    let opcodes = prop::sample::select(vec![Send, SendWithImm, Write, WriteWithImm, Read, CompareSwap, FetchAdd]);
    opcodes.prop_flat_map(|opcode| (Just(opcode), buffers(opcode))).prop_flat_map(|(opcode, buffers)| {
        let length = buffers.length();
        let room = prop_oneof![20 => Just(length), 20 => length..length + 50, 1 => Just(length.saturating_sub(1))];
        let receive = room.prop_flat_map(|room| prop_oneof![Just(room), 0..=room].prop_map(move |n| [n, room - n]));
        let remote = place(length, if opcode.is_atomic() { 8 } else { 1 });
        (remote, receive, (0..2u64, any::<u64>()), any::<[bool; 3]>()).prop_map(
            move |(remote, receive, operands, [signalled, receive_is_late, chained])| {
                let (buffers, operands) = (buffers.clone(), operands.into());
                Request { opcode, signalled, buffers, remote, operands, receive, receive_is_late, chained }
            },
        )
    })
}

/// Every fourth request and the last are signalled, so that the send queue drains and the end can be seen.
pub fn scripts() -> impl Strategy<Value = Vec<Request>> {
    vec(request(), 1..=MAX_REQUESTS).prop_map(|mut script| {
        script.iter_mut().rev().step_by(4).for_each(|request| request.signalled = true);
        script
    })
}
