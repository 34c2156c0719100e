//! A hash of what a request would send now.

use std::hash::Hasher;

use crate::address::Key;
use crate::client::Context;
use crate::engine::Sender;
use crate::shm::{Span, is_alias};
use crate::verbs::{Access, Sge};

const PIECE: u64 = 256 << 10;

/// A hash of a gather list's bytes, unless they can't be read.
pub(super) fn of(context: &Context, sender: &Sender, list: &[Sge]) -> Option<u64> {
    let (mut hasher, mut buffer) = (rustc_hash::FxHasher::default(), Vec::new());
    for sge in list {
        let entry = sender.side.keys().find(Key(sge.lkey)).ok()?;
        let span = entry.open(sge.span(), Access::empty(), sender.pd, None).ok().filter(|it| !is_alias(it.address))?;
        let is_plain =
            context.has_plain_memory() && !entry.access.contains(Access::ON_DEMAND) && !sender.side.shadows.lends();
        for start in (0..span.length).step_by(PIECE as usize) {
            let piece = Span::window(&[span], start, PIECE).next()?;
            if is_plain {
                // SAFETY: the piece is this process's registered memory, which stays mapped while it is posted.
                hasher.write(unsafe { std::slice::from_raw_parts(piece.address as *const u8, piece.length as usize) });
            } else {
                buffer.resize(piece.length as usize, 0);
                context.own_memory().read_into(&mut buffer, &[piece]).ok()?;
                hasher.write(&buffer);
            }
        }
    }
    Some(hasher.finish())
}
