//! The requests that consume a receive.

use super::{Engine, Inbox, KeyRole, News, PATIENCE, Reached, Route, Sender, Stall, Touch, spin};
use crate::address::Key;
use crate::ids::QueueId;
use crate::shm::{Cargo, Claim, CopyError, Entry, Hazard, Next, PARCEL_SIZE, SCATTER_MAX, Span, has_guarded_memory};
use crate::verbs::{
    Access, Completion, GRH_SIZE, Opcode, SendFlags, Transport, WcFlags, WcOpcode, WcStatus, Work, device_clock,
};

/// A receive whose scatter list was checked.
struct Opened {
    /// Whether its first buffer takes the whole message, at the address that the program gave.
    plain: bool,
    only_key: Option<Key>,
}

impl Engine {
    #[inline]
    pub(super) fn send(
        &mut self,
        sender: &Sender,
        route: &Route,
        work: &Work,
        hazard: Option<&Hazard>,
    ) -> Result<(), Stall> {
        let (spec, length) = (&route.spec, self.payload.length);
        let datagram = spec.transport == Transport::Ud;
        let reserved = if datagram { GRH_SIZE } else { 0 };
        let grh = spec.grh.map(|grh| grh.bytes(length));
        let prefix = grh.as_ref().map_or(&[][..], |grh| grh);
        let (skip, needed) = ((reserved - prefix.len()) as u64, reserved as u64 + length);

        let (claim, opened) =
            self.take_receive(route, hazard, |engine, claim| engine.open_receive(route, claim, skip, needed))?;
        let mut small = [0; SCATTER_MAX];
        let (mut scattered, mut parcel) = (prefix.len() + length as usize, None);
        if opened.plain
            && scattered <= SCATTER_MAX
            && self.payload.copy_small(sender, &mut small[prefix.len()..scattered])
        {
            if let Some(grh) = &grh {
                small[..GRH_SIZE].copy_from_slice(grh);
            }
        } else if let Some(packed) = opened.plain.then(|| self.pack(sender, route, prefix)).flatten() {
            (scattered, parcel) = (0, Some(packed));
        } else {
            scattered = 0;
            hazard.zip(opened.only_key).inspect(|(hazard, key)| hazard.narrow(*key));
            if let Err(error) = self.payload.write(sender, route.memory(self.remote_paged), &self.remote, prefix, 0) {
                let stall = if error == CopyError::There { Stall::ReceiveMemory } else { Stall::of_remote_copy(error) };
                return Err(self.give_up(route, claim, stall));
            }
        }

        let mut completion = Self::arrival(route, work, needed);
        completion.flags.set(WcFlags::GRH, grh.is_some());
        let solicited = work.flags.contains(SendFlags::SOLICITED);
        let cargo = Cargo { offset: skip as u8, bytes: &small[..scattered], parcel };
        self.finish_receive(&route.inbox, claim, completion, cargo, solicited);
        Ok(())
    }

    /// Puts `prefix` and the payload into one of the responder's parcels. Memory that a checker watches is copied
    /// directly, so that what the checker sees does not depend on the pool.
    #[inline]
    fn pack(&self, sender: &Sender, route: &Route, prefix: &[u8]) -> Option<u8> {
        let length = prefix.len() as u64 + self.payload.length;
        if length > PARCEL_SIZE as u64 || self.is_kernel() || route.peer.shadows.is_any() || has_guarded_memory() {
            return None;
        }
        let parcels = &route.peer.parcels;
        let parcel = parcels.take(route.inbox.spec.owner)?;
        let span = parcels.span(parcel, length);
        // SAFETY: the parcel is mapped while the route is open, and is this thread's until the completion is out.
        let bytes = unsafe { std::slice::from_raw_parts_mut(span.address as *mut u8, span.length as usize) };
        let (front, rest) = bytes.split_at_mut(prefix.len());
        front.copy_from_slice(prefix);
        if !self.payload.copy_small(sender, rest) {
            parcels.free(parcel);
            return None;
        }
        Some(parcel)
    }

    pub(super) fn write_with_immediate(
        &mut self,
        sender: &Sender,
        route: &Route,
        work: &Work,
        hazard: Option<&Hazard>,
    ) -> Result<(), Stall> {
        self.open_remote(route, work, Access::REMOTE_WRITE, hazard)?;
        let (claim, ()) = self.take_receive(route, hazard, |_, _| Ok(()))?;
        if let Err(error) = self.write_payload(sender, route) {
            return Err(self.give_up(route, claim, Stall::of_remote_copy(error)));
        }
        let completion = Self::arrival(route, work, self.payload.length);
        self.finish_receive(
            &route.inbox,
            claim,
            completion,
            Cargo::default(),
            work.flags.contains(SendFlags::SOLICITED),
        );
        Ok(())
    }

    /// The completion of the receive that a request takes.
    #[inline(always)]
    pub(super) fn arrival(route: &Route, work: &Work, length: u64) -> Completion {
        let spec = &route.spec;
        let (opcode, flags, immediate) = match work.opcode {
            Opcode::WriteWithImm => (WcOpcode::RecvWriteWithImm, WcFlags::WITH_IMM, work.immediate),
            Opcode::SendWithImm => (WcOpcode::Recv, WcFlags::WITH_IMM, work.immediate),
            Opcode::SendWithInv => (WcOpcode::Recv, WcFlags::WITH_INV, work.rkey.0),
            _ => (WcOpcode::Recv, WcFlags::empty(), 0),
        };
        Completion {
            flags,
            immediate,
            byte_len: length as u32,
            source_qpn: spec.own_qpn,
            slid: spec.slid,
            sl: spec.sl,
            dlid_path_bits: spec.dlid_path_bits,
            ..Completion::new(WcStatus::Success, opcode, spec.qpn)
        }
    }

    /// Claims the next receive if `check` passes it. Only the kernel claims one that fails, to complete it in error.
    #[inline]
    pub(super) fn take_receive<T>(
        &mut self,
        route: &Route,
        hazard: Option<&Hazard>,
        check: impl Fn(&mut Self, Claim) -> Result<T, Stall>,
    ) -> Result<(Claim, T), Stall> {
        let queue = &route.inbox.queue;
        for _ in 0..if self.is_kernel() { 16 } else { PATIENCE } {
            let claim = match queue.next() {
                Next::Ready(claim) => claim,
                Next::Empty => return Err(Stall::NoReceive),
                Next::Busy(_) => {
                    spin::<()>();
                    continue;
                }
            };
            let checked = match check(self, claim) {
                Err(stall) if !self.is_kernel() || stall == Stall::Busy => return Err(stall),
                checked => checked,
            };
            hazard.inspect(|hazard| hazard.note(claim));
            if queue.claim(claim, self.id) {
                return checked.map(|checked| (claim, checked)).map_err(|stall| self.give_up(route, claim, stall));
            }
        }
        Err(Stall::Busy)
    }

    /// Checks as much of a scatter list as `needed` bytes use, and leaves those after `skip` in `self.remote`.
    #[inline]
    fn open_receive(&mut self, route: &Route, claim: Claim, skip: u64, needed: u64) -> Result<Opened, Stall> {
        let mut opened = Opened { plain: false, only_key: None };
        let mut room = 0;
        // Another sender may have taken the receive that was checked before.
        self.opener.misuse.retain(|misuse| misuse.touch.role != KeyRole::Receive);
        self.remote_paged = false;
        self.remote.clear();
        for (index, sge) in route.inbox.queue.list(claim).enumerate() {
            let (key, range) =
                (Key(sge.lkey), Span { address: sge.address, length: u64::from(sge.length).min(needed - room) });
            if range.length == 0 {
                continue;
            }
            let touch = Touch { role: KeyRole::Receive, key, range, needed: Access::LOCAL_WRITE };
            let Reached { span, paged, .. } = self.opener.open(&route.peer, route.inbox.spec.pd, touch)?;
            self.remote_paged |= paged;
            opened.plain = index == 0 && span == range && !paged && !route.peer.shadows.lends();
            opened.only_key = (room == 0).then_some(key);
            self.remote.extend(Span::window(&[span], skip.saturating_sub(room), u64::MAX));
            room += range.length;
        }
        if room < needed {
            return Err(Stall::ReceiveShort { needed, room, datagram: route.spec.transport == Transport::Ud });
        }
        Ok(opened)
    }

    /// Ends a claim that can't succeed.
    #[cold]
    pub(super) fn give_up(&mut self, route: &Route, claim: Claim, stall: Stall) -> Stall {
        match stall.receive_status().filter(|_| self.is_kernel()) {
            Some(status) => {
                let completion = Completion::new(status, WcOpcode::Recv, route.spec.qpn);
                self.finish_receive(&route.inbox, claim, completion, Cargo::default(), true);
            }
            None => self.return_receive(&route.inbox, claim),
        }
        stall
    }

    /// Makes a claimed receive available again.
    pub fn return_receive(&mut self, inbox: &Inbox, claim: Claim) {
        if inbox.queue.abandon(claim) {
            self.publish(&inbox.cq, Entry::new(inbox.spec.tag, claim.slot, claim.position), true);
            inbox.queue.pass(claim.position);
        }
    }

    /// Completes a claimed receive.
    #[inline(always)]
    pub fn finish_receive(
        &mut self,
        inbox: &Inbox,
        claim: Claim,
        mut completion: Completion,
        cargo: Cargo<'_>,
        solicited: bool,
    ) {
        let queue = &inbox.queue;
        if inbox.cq.spec.timestamps {
            completion.timestamp = device_clock();
        }
        if self.is_kernel() {
            self.received = Some(Completion { wr_id: queue.wr_id(claim), ..completion });
        }
        if let QueueId::Srq(srq) = inbox.spec.owner
            && queue.reached_limit(claim)
        {
            self.news.push(News::SrqLimit(srq));
        }
        // Any earlier, and the polling receiver would take the line back before it is written.
        inbox.cq.prefetch();
        queue.finish(claim, &completion, cargo);
        self.publish(&inbox.cq, Entry::new(inbox.spec.tag, claim.slot, claim.position), solicited);
        queue.pass(claim.position);
    }
}
