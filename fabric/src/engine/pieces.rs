//! A request's steps one by one, for the supervisor's packets. Keys are opened anew for each piece, because a region
//! may go or move between two.

use super::{Engine, KeyRole, Reached, Route, Sender, Side, Stall, Touch};
use crate::address::Key;
use crate::ids::PdId;
use crate::shm::{Cargo, Claim, CopyError, Next, Posted, Span};
use crate::verbs::{Access, Completion, MAX_INLINE, Opcode, SendFlags, Sge, WcOpcode, WcStatus, Work};

/// Which bytes of a message.
#[derive(Clone, Copy)]
pub struct Piece {
    pub offset: u64,
    /// The whole message's.
    pub total: u64,
}

impl Engine {
    /// Opens `length` bytes of a list from `offset` on, into `self.remote`. Gives the list's room, up to their end.
    fn open_list(
        &mut self,
        (side, pd): (&Side, PdId),
        (role, needed): (KeyRole, Access),
        list: impl Iterator<Item = Sge>,
        (offset, length): (u64, usize),
    ) -> Result<u64, Stall> {
        let (wanted, mut room) = (Span { address: offset, length: length as u64 }, 0);
        self.remote.clear();
        self.remote_paged = false;
        for sge in list {
            if let Some(part) = wanted.overlap(Span { address: room, length: sge.length.into() }) {
                let range = Span { address: sge.address.wrapping_add(part.address - room), ..part };
                let Reached { span, paged, .. } =
                    self.opener.open(side, pd, Touch { role, key: Key(sge.lkey), range, needed })?;
                self.remote.push(span);
                self.remote_paged |= paged;
            }
            room += u64::from(sge.length);
        }
        Ok(room)
    }

    /// Fills `data` from a request's own buffers.
    pub fn read_own(
        &mut self,
        sender: &Sender,
        request: &Posted<'_>,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), Stall> {
        let mut held = [0; MAX_INLINE];
        if request.work.opcode == Opcode::AtomicWrite {
            held[..8].copy_from_slice(&request.work.operands[0].to_ne_bytes());
        } else if request.work.flags.contains(SendFlags::INLINE) {
            request.read_inline(&mut held);
        } else {
            let place = (offset, data.len());
            self.open_list((&sender.side, sender.pd), (KeyRole::Local, Access::empty()), request.list(), place)?;
            let memory = sender.side.memory.as_ref().filter(|_| Span::total(&self.remote) == data.len() as u64);
            let read = memory.and_then(|memory| memory.target(self.remote_paged).read_into(data, &self.remote).ok());
            return read.ok_or(Stall::LocalMemory);
        }
        data.copy_from_slice(held.get(offset as usize..offset as usize + data.len()).ok_or(Stall::LocalMemory)?);
        Ok(())
    }

    /// Puts part of an answer into a request's own buffers.
    pub fn write_own(&mut self, sender: &Sender, request: &Posted<'_>, offset: u64, data: &[u8]) -> Result<(), Stall> {
        let list = request.list().map(|sge| sender.reads.entry(request.work.opcode, sge));
        self.open_list((&sender.side, sender.pd), (KeyRole::Local, Access::LOCAL_WRITE), list, (offset, data.len()))?;
        let memory = sender.side.memory.as_ref().filter(|_| Span::total(&self.remote) == data.len() as u64);
        let written =
            memory.and_then(|memory| memory.target(self.remote_paged).write(&[Span::of(data)], &self.remote).ok());
        written.ok_or(Stall::LocalMemory)
    }

    /// Checks what a responder checks in the first packet of an RDMA request or an atomic.
    pub fn permit(&mut self, route: &Route, work: &Work, length: u64) -> Result<(), Stall> {
        if work.opcode.is_atomic() && !work.remote_address.is_multiple_of(8) {
            return Err(Stall::Misaligned(work.remote_address));
        }
        self.payload.length = length;
        self.open_remote(route, work, work.opcode.remote_access(), None)
    }

    /// Leaves part of the remote range in `self.remote`.
    fn open_piece(&mut self, route: &Route, work: &Work, piece: Piece, length: usize) -> Result<(), Stall> {
        if piece.offset == 0 {
            self.permit(route, work, piece.total)?;
        }
        let remote_address = work.remote_address.wrapping_add(piece.offset);
        self.permit(route, &Work { remote_address, ..*work }, length as u64)
    }

    pub fn read_remote(&mut self, route: &Route, work: &Work, piece: Piece, data: &mut [u8]) -> Result<(), Stall> {
        self.open_piece(route, work, piece, data.len())?;
        route.memory(self.remote_paged).read_into(data, &self.remote).map_err(Stall::of_remote_copy)
    }

    /// Does an atomic at the responder, and gives the word's old bytes.
    pub fn modify_remote(&mut self, route: &Route, work: &Work) -> Result<[u8; 8], Stall> {
        self.permit(route, work, 8)?;
        self.modify_word(route, work)
    }

    /// Places part of a write. With immediate data, the last part takes a receive.
    pub fn write_remote(&mut self, route: &Route, work: &Work, piece: Piece, data: &[u8]) -> Result<(), Stall> {
        if work.opcode == Opcode::AtomicWrite {
            return self.modify_remote(route, work).map(drop);
        }
        self.open_piece(route, work, piece, data.len())?;
        let takes_receive = work.opcode == Opcode::WriteWithImm && piece.offset + data.len() as u64 == piece.total;
        let claim = takes_receive.then(|| self.take_receive(route, None, |_, _| Ok(()))).transpose()?;
        let written = self.payload.write_bytes(route.memory(self.remote_paged), &self.remote, data);
        match (claim, written.map_err(Stall::of_remote_copy)) {
            (Some((claim, ())), Ok(())) => self.conclude_receive(route, work, piece.total, claim),
            (Some((claim, ())), Err(stall)) => return Err(self.give_up(route, claim, stall)),
            (None, written) => written?,
        }
        Ok(())
    }

    /// Places part of a send. `taken` is the SRQ's receive that earlier parts went to. A QP's own receive stays at the
    /// head of its queue until the last part, so that a flush or a reset finds it there.
    pub fn fill_receive(
        &mut self,
        route: &Route,
        work: &Work,
        piece: Piece,
        data: &[u8],
        taken: &mut Option<Claim>,
    ) -> Result<(), Stall> {
        let (queue, end) = (&route.inbox.queue, piece.offset + data.len() as u64);
        if taken.is_none() && queue.spec.shared {
            *taken = Some(self.take_receive(route, None, |_, _| Ok(()))?.0);
        }
        let claim = match taken.map_or_else(|| queue.next(), Next::Ready) {
            Next::Ready(claim) => claim,
            Next::Empty => return Err(Stall::NoReceive),
            Next::Busy(_) => return Err(Stall::Busy),
        };
        let (owner, rights) = ((&*route.peer, route.inbox.spec.pd), (KeyRole::Receive, Access::LOCAL_WRITE));
        let placed = self.open_list(owner, rights, queue.list(claim), (piece.offset, data.len())).and_then(|room| {
            if room < end {
                return Err(Stall::ReceiveShort { needed: piece.total, room, datagram: false });
            }
            route.memory(self.remote_paged).write(&[Span::of(data)], &self.remote).map_err(|error| match error {
                CopyError::There => Stall::ReceiveMemory,
                other => Stall::of_remote_copy(other),
            })
        });
        if placed == Err(Stall::Busy) || placed.is_ok() && end < piece.total {
            return placed;
        }
        if taken.take().is_none() && !queue.claim(claim, self.id) {
            return Err(Stall::Busy);
        }
        placed
            .map(|()| self.conclude_receive(route, work, end, claim))
            .map_err(|stall| self.give_up(route, claim, stall))
    }

    fn conclude_receive(&mut self, route: &Route, work: &Work, length: u64, claim: Claim) {
        let mut completion = Self::arrival(route, work, length);
        if let Some(garbage) = self.garbage {
            completion.spoil_source(garbage);
        }
        self.finish_receive(
            &route.inbox,
            claim,
            completion,
            Cargo::default(),
            work.flags.contains(SendFlags::SOLICITED),
        );
    }

    /// Completes the next receive with an error. False if there is none.
    pub fn fail_receive(&mut self, route: &Route, status: WcStatus) -> bool {
        let Ok((claim, ())) = self.take_receive(route, None, |_, _| Ok(())) else { return false };
        let completion = Completion::new(status, WcOpcode::Recv, route.spec.qpn);
        self.finish_receive(&route.inbox, claim, completion, Cargo::default(), true);
        true
    }
}
