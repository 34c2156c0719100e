//! What a script must do: its requests one after another on two arrays, until the first failure flushes the rest.

use std::ops::Range;

use fabric::verbs::{Opcode, WcStatus};

use crate::script::{Buffers, INITIAL_MEMORIES, KeyChoice, Place, Request, WINDOW};

/// The end of a script. Completions go by the index of their request.
pub struct Outcome {
    pub sent: Vec<(usize, WcStatus)>,
    /// With `byte_len`.
    pub received: Vec<(usize, WcStatus, usize)>,
    /// The requester's and the responder's.
    pub memories: [Vec<u8>; 2],
}

/// The range at a place, if its key opens it. An empty one needs no key.
fn open(place: Place, length: usize, writing: bool) -> Option<Range<usize>> {
    let range = place.offset..place.offset + length;
    let allowed = place.key == KeyChoice::Writable || place.key == KeyChoice::ReadOnly && !writing;
    (length == 0 || allowed && WINDOW.start <= range.start && range.end <= WINDOW.end).then_some(range)
}

fn scatter(memory: &mut [u8], ranges: &[Range<usize>], mut bytes: &[u8]) {
    for range in ranges {
        let (now, later) = bytes.split_at(range.len().min(bytes.len()));
        memory[range.start..][..now.len()].copy_from_slice(now);
        bytes = later;
    }
}

/// Executes request `index`, or changes nothing and gives the requester's status.
fn execute(index: usize, request: &Request, [here, there]: &mut [Vec<u8>; 2]) -> Result<(), WcStatus> {
    let (opcode, length) = (request.opcode, request.buffers.length());
    let (own, payload) = match &request.buffers {
        Buffers::Inline(data) => (Vec::new(), data.clone()),
        Buffers::List(list) => {
            let own: Option<Vec<_>> = list.iter().map(|&(place, size)| open(place, size, opcode.fetches())).collect();
            let own = own.ok_or(WcStatus::LocalProtection)?;
            let payload = Vec::from_iter(own.iter().map(|range| &here[range.clone()])).concat();
            (own, payload)
        }
    };
    let remote = open(request.remote, length, opcode != Opcode::Read).ok_or(WcStatus::RemoteAccess);
    match opcode {
        Opcode::Send | Opcode::SendWithImm if length > request.receive.iter().sum() => {
            return Err(WcStatus::RemoteInvalidRequest);
        }
        Opcode::Send | Opcode::SendWithImm => scatter(there, &request.receive_ranges(index), &payload),
        Opcode::Write | Opcode::WriteWithImm => there[remote?].copy_from_slice(&payload),
        Opcode::Read => scatter(here, &own, &there[remote?]),
        _ if !request.remote.offset.is_multiple_of(8) => return Err(WcStatus::RemoteInvalidRequest),
        _ => {
            let (word, [first, second]) = (&mut there[remote?], request.operands);
            scatter(here, &own, word);
            let old = u64::from_ne_bytes(word.try_into().unwrap());
            let new = match opcode {
                Opcode::FetchAdd => old.wrapping_add(first),
                _ if old == first => second,
                _ => old,
            };
            word.copy_from_slice(&new.to_ne_bytes());
        }
    }
    Ok(())
}

pub fn run(script: &[Request]) -> Outcome {
    let mut outcome = Outcome { sent: Vec::new(), received: Vec::new(), memories: INITIAL_MEMORIES.clone() };
    let mut failure = None;
    for (index, request) in script.iter().enumerate() {
        let result =
            if failure.is_some() { Err(WcStatus::Flushed) } else { execute(index, request, &mut outcome.memories) };
        failure = failure.or(result.err());
        if request.signalled || result.is_err() {
            outcome.sent.push((index, result.err().unwrap_or(WcStatus::Success)));
        }
        match result {
            _ if !request.consumes_receive() => {}
            Ok(()) => outcome.received.push((index, WcStatus::Success, request.buffers.length())),
            // The responder never hears of a local failure.
            Err(_) if failure == Some(WcStatus::LocalProtection) => {}
            Err(WcStatus::RemoteInvalidRequest) => outcome.received.push((index, WcStatus::LocalLength, 0)),
            Err(_) => outcome.received.push((index, WcStatus::Flushed, 0)),
        }
    }
    outcome
}
