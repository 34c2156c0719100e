//! The process's one record of pinned regions, and the lock around it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex};

use fabric::address::Key;
use fabric::client::{Context, lock};
use fabric::pins::{PinId, Pins, Summary};
use fabric::shm::Mapping;

use super::keepsake::Keepsake;
use super::private_heap;

/// Tells a hook, without the lock, that most calls concern no region.
pub static SUMMARY: Summary = Summary::new();
static NEXT_ID: AtomicU64 = AtomicU64::new(0);
static RECORD: AtomicPtr<Record> = AtomicPtr::new(std::ptr::null_mut());

pub struct Region {
    pub context: Arc<Context>,
    pub key: Key,
    /// The mappings that hold its parked pages, which overlapping regions share.
    pub parked: Vec<Arc<Mapping>>,
    pub keepsake: Option<Keepsake>,
}

pub type Regions = Pins<'static, Region>;

/// A forked child has none of its parent's pins, and makes a record of its own.
struct Record {
    pid: u32,
    regions: Mutex<Option<Regions>>,
}

fn current() -> Option<&'static Record> {
    // SAFETY: a record is never freed.
    unsafe { RECORD.load(Acquire).as_ref() }.filter(|record| record.pid == std::process::id())
}

fn create() {
    let old = RECORD.load(Acquire);
    if current().is_none() {
        let new = Box::leak(Box::new(Record { pid: std::process::id(), regions: Mutex::new(None) }));
        let _ = RECORD.compare_exchange(old, new, AcqRel, Acquire);
    }
}

/// Runs `body` on this process's regions, unless it never had any or this thread is here already.
pub fn with<T>(body: impl FnOnce(&mut Regions) -> T) -> Option<T> {
    let record = current()?;
    let mut regions = match record.regions.try_lock() {
        Ok(regions) => regions,
        Err(_) if private_heap::is_in_use() => return None,
        Err(_) => lock(&record.regions),
    };
    if regions.is_none() {
        private_heap::start_afresh();
    }
    // SAFETY: this thread holds the lock.
    let _heap = unsafe { private_heap::Use::begin() };
    Some(body(regions.get_or_insert_with(|| Pins::new(&SUMMARY))))
}

/// An id that is above that of every region registered so far.
#[inline]
pub fn next_id() -> PinId {
    PinId(NEXT_ID.load(Acquire))
}

/// An id for a new region. The process has a record from now on.
pub fn new_id() -> PinId {
    create();
    PinId(NEXT_ID.fetch_add(1, Relaxed))
}
