//! The requester's side of a copy: inline data, this process's buffers, or in the kernel another process's.

use std::sync::atomic::{Ordering::Release, fence};

use super::{KeyRole, Opener, Sender, Stall, Touch};
use crate::address::Key;
use crate::shm::{CopyError, Posted, Span, Target, has_guarded_memory};
use crate::verbs::{Access, MAX_INLINE, Opcode, SendFlags};

/// The kernel reads a payload of up to a datagram's size at once.
const EAGER: usize = 4096;
/// It moves longer ones through a buffer of this size.
const BOUNCE: usize = 256 << 10;
/// The end of a write that lands in a write of its own, for programs that poll it.
pub(super) const TAIL: u64 = 8;

/// A request's checked buffers.
#[derive(Default)]
pub struct Payload {
    pub length: u64,
    /// Whether the bytes are at the start of `buffer`, rather than at `spans`.
    buffered: bool,
    /// Whether `spans` may be unmapped, as on-demand paging allows.
    pageable: bool,
    buffer: Vec<u8>,
    spans: Vec<Span>,
    here: Vec<Span>,
    there: Vec<Span>,
}

impl Payload {
    #[inline]
    fn buffer(&mut self, size: usize) -> &mut [u8] {
        if self.buffer.len() < size {
            self.buffer.resize(size, 0);
        }
        &mut self.buffer[..size]
    }

    #[inline]
    pub fn gather(&mut self, opener: &mut Opener, sender: &Sender, request: &Posted<'_>) -> Result<(), Stall> {
        self.open(opener, sender, request)?;
        let opcode = request.work.opcode;
        match &sender.side.memory {
            _ if self.buffered || opcode == Opcode::AtomicWrite => Ok(()),
            None if self.pageable && opcode.is_atomic() => Err(Stall::KernelOnly),
            Some(memory) if !opcode.fetches() && self.length <= EAGER as u64 => {
                self.read_eagerly(memory.target(self.pageable))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn open(&mut self, opener: &mut Opener, sender: &Sender, request: &Posted<'_>) -> Result<(), Stall> {
        let work = &request.work;
        self.spans.clear();
        (self.length, self.buffered, self.pageable) = (0, false, false);
        if work.opcode == Opcode::AtomicWrite {
            self.length = 8;
            return Ok(());
        }
        if work.flags.contains(SendFlags::INLINE) && !work.opcode.fetches() {
            let buffer: &mut [u8; MAX_INLINE] =
                self.buffer(MAX_INLINE).try_into().expect("the buffer has the size that was asked for");
            (self.length, self.buffered) = (request.read_inline(buffer) as u64, true);
            return Ok(());
        }
        let needed = match work.opcode {
            Opcode::Read => sender.reads.sink_access,
            opcode if opcode.fetches() => Access::LOCAL_WRITE,
            _ => Access::empty(),
        };
        // A ConnectX leaves empty entries out, so their keys don't matter.
        for sge in request.list().filter(|sge| sge.length != 0).map(|sge| sender.reads.entry(work.opcode, sge)) {
            let touch = Touch { role: KeyRole::Local, key: Key(sge.lkey), range: sge.span(), needed };
            let reached = opener.open(&sender.side, sender.pd, touch)?;
            self.spans.push(reached.span);
            self.pageable |= reached.paged;
            self.length += reached.span.length;
        }
        if work.opcode.is_atomic() && self.length != 8 {
            return Err(Stall::AtomicLength(self.length));
        }
        if work.opcode == Opcode::Read && self.spans.len() > sender.reads.max_sge as usize {
            return Err(Stall::ReadList(sender.reads.max_sge));
        }
        Ok(())
    }

    fn read_eagerly(&mut self, memory: Target<'_>) -> Result<(), Stall> {
        self.buffer(EAGER);
        self.buffered = true;
        memory.read_into(&mut self.buffer[..self.length as usize], &self.spans).map_err(|_| Stall::LocalMemory)
    }

    pub fn restore(&mut self, bytes: &[u8]) {
        self.buffer(bytes.len()).copy_from_slice(bytes);
        (self.length, self.buffered) = (bytes.len() as u64, true);
    }

    /// Whether a posting thread can reach the request's buffers with its own loads and stores.
    #[inline]
    pub fn is_plain(&self) -> bool {
        !self.pageable && !has_guarded_memory()
    }

    /// The bytes, if they are at hand.
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        self.buffered.then(|| &self.buffer[..self.length as usize])
    }

    /// Copies a payload that fills `out` there, if that takes no system call.
    #[inline]
    pub fn copy_small(&self, sender: &Sender, out: &mut [u8]) -> bool {
        if let Some(bytes) = self.bytes() {
            out.copy_from_slice(bytes);
        } else if sender.side.memory.is_none() && !self.pageable {
            let mut done = 0;
            for span in &self.spans {
                // SAFETY: the span is this process's registered memory, which stays mapped while it is posted.
                done += unsafe { span.load(&mut out[done..]) };
            }
        } else {
            return false;
        }
        true
    }

    /// Copies `prefix` and then the payload to `there`, with the last `tail` bytes in a write of their own.
    #[inline]
    pub fn write(
        &mut self,
        sender: &Sender,
        to: Target<'_>,
        there: &[Span],
        prefix: &[u8],
        tail: u64,
    ) -> Result<(), CopyError> {
        match (self.bytes().map(Span::of), &sender.side.memory) {
            (Some(span), _) => self.copy_out(&[span], to, there, prefix, tail),
            (None, Some(from)) => self.relay(from.target(self.pageable), to, there, true),
            (None, None) => {
                let spans = std::mem::take(&mut self.spans);
                let copied = self.copy_out(&spans, to, there, prefix, tail);
                self.spans = spans;
                copied
            }
        }
    }

    #[inline]
    fn copy_out(
        &mut self,
        source: &[Span],
        to: Target<'_>,
        there: &[Span],
        prefix: &[u8],
        tail: u64,
    ) -> Result<(), CopyError> {
        if prefix.is_empty() && tail == 0 {
            return to.write(source, there);
        }
        let body = self.length - tail;
        // Only x86 keeps the order of the stores within one system call.
        if tail != 0 && !cfg!(target_arch = "x86_64") {
            for (skip, take) in [(0, body), (body, tail)] {
                fence(Release);
                to.write(
                    &Vec::from_iter(Span::window(source, skip, take)),
                    &Vec::from_iter(Span::window(there, skip, take)),
                )?;
            }
            return Ok(());
        }
        self.here.clear();
        self.here.extend(Span::window(&[Span::of(prefix)], 0, u64::MAX));
        self.here.extend(Span::window(source, 0, body).chain(Span::window(source, body, tail)));
        let body = body + prefix.len() as u64;
        self.there.clear();
        self.there.extend(Span::window(there, 0, body).chain(Span::window(there, body, tail)));
        to.write(&self.here, &self.there)
    }

    /// Copies the payload of an RDMA write.
    #[inline]
    pub fn write_in_order(&mut self, sender: &Sender, to: Target<'_>, there: &[Span]) -> Result<(), CopyError> {
        self.write(sender, to, there, &[], if self.length > TAIL { TAIL } else { 0 })
    }

    /// Copies part of an RDMA write, from the caller's buffer.
    pub fn write_bytes(&mut self, to: Target<'_>, there: &[Span], bytes: &[u8]) -> Result<(), CopyError> {
        self.length = bytes.len() as u64;
        self.copy_out(&[Span::of(bytes)], to, there, &[], if self.length > TAIL { TAIL } else { 0 })
    }

    /// Fills the request's buffers from `there`.
    pub fn fetch(&mut self, sender: &Sender, from: Target<'_>, there: &[Span]) -> Result<(), CopyError> {
        match &sender.side.memory {
            // SAFETY: the spans are memory that the program registered for writing, and posted.
            None => unsafe { from.read(&self.spans, there) },
            Some(own) => self.relay(own.target(self.pageable), from, there, false),
        }
    }

    /// Fills the request's buffers with `bytes`.
    pub fn store(&mut self, sender: &Sender, mut bytes: &[u8]) -> Result<(), CopyError> {
        if let Some(own) = &sender.side.memory {
            return own.target(self.pageable).write(&[Span::of(bytes)], &self.spans);
        }
        for span in &self.spans {
            let (now, later) = bytes.split_at(span.length as usize);
            // SAFETY: the span is memory that the program registered for writing, and posted.
            unsafe { span.store(0, now) };
            bytes = later;
        }
        Ok(())
    }

    /// Copies between two other processes, through this one. The last bytes make a round of their own.
    fn relay(&mut self, own: Target<'_>, peer: Target<'_>, there: &[Span], outward: bool) -> Result<(), CopyError> {
        self.buffer(BOUNCE);
        let mut done = 0;
        while done < self.length {
            let left = self.length - done;
            let step = if left > TAIL { (left - TAIL).min(BOUNCE as u64) } else { left };
            self.here.clear();
            self.here.extend(Span::window(&self.spans, done, step));
            self.there.clear();
            self.there.extend(Span::window(there, done, step));
            let bytes = &mut self.buffer[..step as usize];
            if outward {
                own.read_into(bytes, &self.here).map_err(|_| CopyError::Here)?;
                fence(Release);
                peer.write(&[Span::of(bytes)], &self.there)?;
            } else {
                peer.read_into(bytes, &self.there)?;
                own.write(&[Span::of(bytes)], &self.here).map_err(|_| CopyError::Here)?;
            }
            done += step;
        }
        Ok(())
    }
}
