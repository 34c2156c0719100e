//! A context's table of memory keys. The kernel writes it; whoever executes a request reads it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::atomic::{AtomicU64, fence};
use super::mapping::{Ref, Shared, pack, unpack};
use super::{Allocator, Arena, ContextId, Header, ShareId, Span};
use crate::address::{Key, Qpn};
use crate::ids::PdId;
use crate::verbs::{Access, Sge};
use crate::{VerbError, require};

const FIRST_CHUNK: u32 = 256;
/// Chunks double in size; these cover nearly all of a key's 24-bit index.
pub const CHUNKS: usize = 16;
const INDEX_MASK: u32 = 0xff_ffff;
const VALID: u32 = 1 << 31;

#[repr(C, align(64))]
struct Slot {
    /// A count of changes with [`VALID`], and the key.
    identity: AtomicU64,
    domain_and_access: AtomicU64,
    /// The kind above the [`ShareId`], and the QP of a type 2 window.
    kind: AtomicU64,
    iova: AtomicU64,
    length: AtomicU64,
    address: AtomicU64,
}

// SAFETY: atomics alone.
unsafe impl Shared for Slot {}

/// What a key stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    Region,
    /// A type 1 window.
    Window,
    /// A type 2 window, which works only through the QP that bound it.
    WindowOf(Qpn),
}

/// A valid key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyEntry {
    pub key: Key,
    pub kind: KeyKind,
    pub pd: PdId,
    pub access: Access,
    /// Where the range starts for the device.
    pub iova: u64,
    pub length: u64,
    /// Where it starts in its process.
    pub address: u64,
    /// If peers can map its pages.
    pub share: ShareId,
}

/// Why a key does not open a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    Unknown,
    /// The key is held while its pages move.
    Moving,
    OtherDomain,
    Lacks(Access),
    Outside {
        iova: u64,
        length: u64,
    },
    NotAnLkey,
    OtherQp(Qpn),
}

impl KeyEntry {
    /// The process's addresses for `range`, if the key allows `needed` there to a QP of `pd`. `remote` is that QP's
    /// number if the key came over the wire.
    #[inline]
    pub fn open(&self, range: Span, needed: Access, pd: PdId, remote: Option<Qpn>) -> Result<Span, Denial> {
        match (self.kind, remote) {
            (KeyKind::Region, _) | (KeyKind::Window, Some(_)) => {}
            (KeyKind::WindowOf(bound), Some(qpn)) if bound == qpn => {}
            (KeyKind::WindowOf(bound), Some(_)) => return Err(Denial::OtherQp(bound)),
            (_, None) => return Err(Denial::NotAnLkey),
        }
        if self.pd != pd {
            return Err(Denial::OtherDomain);
        }
        if !self.access.contains(needed) {
            return Err(Denial::Lacks(needed - self.access));
        }
        match range.address.checked_sub(self.iova) {
            Some(offset) if offset <= self.length && range.length <= self.length - offset => {
                Ok(Span { address: self.address.wrapping_add(offset), length: range.length })
            }
            _ => Err(Denial::Outside { iova: self.iova, length: self.length }),
        }
    }
}

/// A view of a context's keys.
#[derive(Clone, Copy)]
pub struct KeyTable<'a> {
    pub arena: &'a Arena,
    pub header: &'a Header,
    pub context: ContextId,
}

impl KeyTable<'_> {
    /// Each context's indexes start elsewhere, so that a program that uses its own rkey for the peer's fails.
    #[inline]
    fn first_index(&self) -> u32 {
        self.context.0.wrapping_mul(0x9e37_79b1) >> 9 | 1
    }

    /// The key of slot `number`.
    pub fn key(&self, number: u32, variant: u8) -> Key {
        Key(((self.first_index() + number) & INDEX_MASK) << 8 | u32::from(variant))
    }

    /// The slot that a key would be in.
    #[inline]
    pub fn number(&self, key: Key) -> u32 {
        (key.0 >> 8).wrapping_sub(self.first_index()) & INDEX_MASK
    }

    /// The chunk of slot `number`, and its place there.
    #[inline]
    fn place(number: u32) -> (usize, u64) {
        let chunk = (number / FIRST_CHUNK + 1).ilog2();
        (chunk as usize, u64::from(number - FIRST_CHUNK * ((1 << chunk) - 1)))
    }

    #[inline]
    fn offset(&self, key: Key) -> Option<u64> {
        let (chunk, index) = Self::place(self.number(key));
        let start = Some(self.header.key_chunks.get(chunk)?.load(Acquire)).filter(|start| *start != 0)?;
        start.checked_add(index * size_of::<Slot>() as u64)
    }

    #[inline]
    fn slot(&self, key: Key) -> Option<&Slot> {
        self.arena.get(self.offset(key)?)
    }

    /// The entry of a valid key.
    #[inline]
    pub fn find(&self, key: Key) -> Result<KeyEntry, Denial> {
        let slot = self.slot(key).ok_or(Denial::Unknown)?;
        let identity = slot.identity.load(SeqCst);
        let (pd, access) = unpack(slot.domain_and_access.load(Relaxed));
        let (share, qpn) = unpack(slot.kind.load(Relaxed));
        let kind = match share / ShareId::COUNT {
            0 => KeyKind::Region,
            1 => KeyKind::Window,
            _ => KeyKind::WindowOf(Qpn(qpn)),
        };
        let share = ShareId(share % ShareId::COUNT);
        let (iova, length, address) = (slot.iova.load(Relaxed), slot.length.load(Relaxed), slot.address.load(Relaxed));
        fence(Acquire);
        let (changes, stored) = unpack(identity);
        if stored != key.0 || changes & VALID == 0 || slot.identity.load(Relaxed) != identity {
            let is_held = stored == key.0 && key.0 != 0 && changes & VALID == 0;
            return Err(if is_held { Denial::Moving } else { Denial::Unknown });
        }
        Ok(KeyEntry { key, kind, pd: PdId(pd), access: Access::from_bits_retain(access), iova, length, address, share })
    }

    /// Makes room for slot `number`, which is the first unused one. Kernel only.
    pub fn grow(&self, allocator: &mut Allocator, number: u32) -> Result<(), VerbError> {
        let (chunk, index) = Self::place(number);
        require!(chunk < CHUNKS - 1, ENOMEM, "one context can have {number} memory keys");
        if index == 0 {
            let block = allocator.allocate(self.arena, u64::from(FIRST_CHUNK << chunk) * size_of::<Slot>() as u64)?;
            self.header.key_chunks[chunk].store(block.offset, Release);
        }
        Ok(())
    }

    /// Invalidates whatever is in the key's slot. Kernel only.
    pub fn revoke(&self, key: Key) {
        self.close_slot(key, Key(0));
    }

    /// Has a key's requests wait until it is granted again. Kernel only.
    pub fn hold(&self, key: Key) {
        self.close_slot(key, key);
    }

    fn close_slot(&self, key: Key, held: Key) {
        if let Some(slot) = self.slot(key) {
            let (changes, _) = unpack(slot.identity.load(Relaxed));
            slot.identity.store(pack(changes.wrapping_add(1) & !VALID, held.0), SeqCst);
        }
    }

    /// Makes a key valid. Kernel only.
    pub fn grant(&self, entry: &KeyEntry) {
        self.revoke(entry.key);
        let Some(slot) = self.slot(entry.key) else { return };
        fence(Release);
        slot.domain_and_access.store(pack(entry.pd.0, entry.access.bits()), Relaxed);
        let (kind, qpn) = match entry.kind {
            KeyKind::Region => (0, 0),
            KeyKind::Window => (1, 0),
            KeyKind::WindowOf(qpn) => (2, qpn.0),
        };
        slot.kind.store(pack(kind * ShareId::COUNT + entry.share.0, qpn), Relaxed);
        slot.iova.store(entry.iova, Relaxed);
        slot.length.store(entry.length, Relaxed);
        slot.address.store(entry.address, Relaxed);
        let (changes, _) = unpack(slot.identity.load(Relaxed));
        slot.identity.store(pack(changes | VALID, entry.key.0), SeqCst);
    }
}

/// The plain region that a key last opened: one that is pinned, at the addresses that the program uses. Opening it
/// again costs one load. Each is for one table, one PD and one kind of access.
#[derive(Default)]
pub struct LastRegion {
    slot: Option<Ref<Slot>>,
    identity: u64,
    address: u64,
    length: u64,
}

impl LastRegion {
    /// Whether `sge` lies in the region, and its key is unchanged.
    #[inline(always)]
    pub fn holds(&self, sge: Sge) -> bool {
        let offset = sge.address.wrapping_sub(self.address);
        unpack(self.identity).1 == sge.lkey
            && offset <= self.length
            && u64::from(sge.length) <= self.length - offset
            && self.slot.as_ref().is_some_and(|slot| slot.identity.load(SeqCst) == self.identity)
    }

    /// Whether `sge` lies in a plain region of `pd` that allows `needed`. If so, that is remembered.
    #[inline(never)]
    pub fn find(&mut self, keys: KeyTable<'_>, sge: Sge, needed: Access, pd: PdId) -> bool {
        let key = Key(sge.lkey);
        let Some(slot) = keys.offset(key).and_then(|offset| keys.arena.one::<Slot>(offset)) else { return false };
        // Read first, so that a change during the search only makes the memory useless.
        let identity = slot.identity.load(SeqCst);
        let Ok(entry) = keys.find(key) else { return false };
        let plain =
            !entry.access.contains(Access::ON_DEMAND) && entry.open(sge.span(), needed, pd, None) == Ok(sge.span());
        if plain {
            *self = Self { slot: Some(slot), identity, address: entry.address, length: entry.length };
        }
        plain
    }
}
