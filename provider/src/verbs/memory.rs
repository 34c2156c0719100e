//! Memory regions, memory windows and device memory.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Arc, Mutex};

use fabric::address::Key;
use fabric::client::{Context, lock};
use fabric::control::{Call, DmId, Handle, Keyed, Kind, PdId, Range, Reply};
use fabric::shm::Span;
use fabric::topology::Features;
use fabric::verbs::{Access, Verb};
use fabric::{VerbError, expect_reply, require};

use super::dmabuf::Mapped;
use super::object::{self, public};
use super::{call, domain, pinning, post, private, sharing};
use crate::edge;
use crate::pages::Pin;
use crate::pages::maps::{self, Area};
use crate::sys::{self, ibv_context, ibv_dm, ibv_mr, ibv_mw, ibv_pd, newer};

pub struct Region {
    access: Access,
    /// Only the program's own pages are pinned, and not those on demand.
    pin: Option<Pin>,
    dmabuf: Option<Mapped>,
}

/// What a new region is of.
enum Backing {
    Host(Vec<Area>),
    Device(DmId),
    Dmabuf(Mapped),
}

public!(ibv_mr, "MR", ibv_mr, Mutex<Region>);
public!(ibv_mw, "memory window", ibv_mw, ());
// The device writes its memory behind Rust's back. Words give it the alignment that atomics need.
public!(ibv_dm, "device memory", ibv_dm, (Box<[UnsafeCell<u64>]>, usize));

/// A ConnectX copies to and from its memory in units of this.
const DM_UNIT: u64 = 4;
/// The rights by which a peer's one-sided requests may come to use a region.
const REMOTE: Access =
    Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC).union(Access::MW_BIND);

fn areas_of(range: Range) -> Vec<Area> {
    maps::overlapping(Span { address: range.address, length: range.length }).into_iter().flatten().collect()
}

/// Checks that a range can be pinned. Gives its mappings if the device or a peer cares what they are.
fn check_pages(client: &Context, range: Range, access: Access) -> Result<Vec<Area>, VerbError> {
    if access.contains(Access::ON_DEMAND) {
        return Ok(Vec::new());
    }
    pinning::check(range.address, range.length, access.writes())?;
    let refuses_disks = client.is_mlx5() && access.writes();
    let areas = if refuses_disks || access.intersects(REMOTE) { areas_of(range) } else { Vec::new() };
    if refuses_disks { pinning::check_not_on_disk(&areas).map(|()| areas) } else { Ok(areas) }
}

fn pin(client: &Arc<Context>, key: Key, range: Range, access: Access) -> Option<Pin> {
    let span = Span { address: range.address, length: range.length };
    (!access.contains(Access::ON_DEMAND)).then(|| Pin::new(client, key, span))
}

/// # Safety
/// `pd` is a live object of this driver, and `place` gives memory that the device may use from now on.
unsafe fn register(
    pd: *mut ibv_pd,
    flags: c_uint,
    place: impl FnOnce(&Context, Access) -> Result<(Range, Backing), VerbError>,
) -> *mut ibv_mr {
    let access = Access::from_caller(flags);
    let mut on_device = false;
    // SAFETY: the caller's promise.
    unsafe {
        let mr = call::create((*pd).context, Verb::RegMr, |client, mr: &mut ibv_mr| {
            let (range, backing) = place(client, access)?;
            on_device = !matches!(backing, Backing::Host(_));
            let dm = if let Backing::Device(dm) = backing { Some(dm) } else { None };
            let made = client.register(PdId((*pd).handle), range, access, dm)?;
            let (addr, length) = (if on_device { 0 } else { range.address } as *mut c_void, range.length as usize);
            *mr = ibv_mr {
                context: (*pd).context,
                pd,
                addr,
                length,
                handle: made.handle.0,
                lkey: made.key.0,
                rkey: made.key.0,
            };
            let pin = if on_device { None } else { pin(client, made.key, range, access) };
            let (areas, dmabuf) = match backing {
                Backing::Host(areas) => (areas, None),
                Backing::Device(_) => (Vec::new(), None),
                Backing::Dmabuf(mapped) => (areas_of(range), Some(mapped)),
            };
            if access.intersects(REMOTE) {
                sharing::offer(client, made, Span { address: range.address, length: range.length }, &areas);
            }
            Ok(Mutex::new(Region { access, pin, dmabuf }))
        });
        if !mr.is_null() {
            private::describe_mr(mr, !on_device, flags as c_int);
        }
        mr
    }
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    let range = Range { address: address as u64, length: length as u64, iova };
    // SAFETY: `pd` is a live object of this driver; the caller lends `address` for the call.
    unsafe {
        register(pd, access as c_uint, |client, access| {
            check_pages(client, range, access).map(|areas| (range, Backing::Host(areas)))
        })
    }
}

pub unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    let place = |client: &Context, access: Access| {
        client.need(Features::DMABUF)?;
        let mapped = Mapped::new(fd, offset, length as u64, iova, access.writes())?;
        require!(!access.contains(Access::ON_DEMAND), EINVAL, "a region of a dma-buf is not paged on demand");
        Ok((Range { address: mapped.address, length: length as u64, iova }, Backing::Dmabuf(mapped)))
    };
    // SAFETY: `pd` is a live object of this driver.
    unsafe { register(pd, access as c_uint, place) }
}

pub unsafe extern "C" fn rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    let changes = |flag: c_uint| flags as c_uint & flag != 0;
    // SAFETY: `mr` and `pd` are live objects of this driver; the caller lends `address` for the call.
    unsafe {
        let handle = Handle((*mr).handle);
        call::status((*mr).context, Verb::ReregMr, Some(handle), |client| {
            client.need(Features::REREG_MR)?;
            let pd = changes(sys::IBV_REREG_MR_CHANGE_PD).then(|| object::required(pd)).transpose()?;
            let range = |address: *mut c_void, length| Range {
                address: address as u64,
                length: length as u64,
                iova: address as u64,
            };
            let new_range = changes(sys::IBV_REREG_MR_CHANGE_TRANSLATION).then(|| range(address, length));
            let new_access = changes(sys::IBV_REREG_MR_CHANGE_ACCESS).then(|| Access::from_caller(access as c_uint));
            let mut region = lock(object::state(mr));
            require!(region.dmabuf.is_none(), EOPNOTSUPP, "a region of a dma-buf can't be registered anew");
            let (access, range) =
                (new_access.unwrap_or(region.access), new_range.unwrap_or(range((*mr).addr, (*mr).length)));
            let pins_anew = new_range.is_some() || region.pin.is_none();
            if pins_anew || access.writes() && !region.access.writes() {
                check_pages(client, range, access)?;
            }
            client.reregister(
                Keyed { handle, key: Key((*mr).lkey) },
                pd.map(|(pd, _)| PdId(pd.handle)),
                new_range,
                new_access,
            )?;
            region.access = access;
            if pins_anew {
                region.pin = pin(client, Key((*mr).lkey), range, access);
            }
            private::describe_mr(mr, true, access.bits() as c_int);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: `mr` is a live object of this driver.
    unsafe {
        let key = Key((*mr).lkey);
        call::destroy_by((*mr).context, mr, Kind::Mr, (*mr).handle, |client, handle| {
            client.deregister(Keyed { handle, key })
        })
    }
}

pub unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: c_uint,
    flags: u32,
    list: *mut sys::ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: `pd` is a live object of this driver; the caller lends `list` for the call.
    unsafe {
        call::status((*pd).context, Verb::AdviseMr, None, |client| {
            client.announce(Verb::AdviseMr, PdId((*pd).handle))?;
            let pages_on_demand = super::device::ask(client, Call::QueryDevice)?.limits.on_demand_paging;
            require!(pages_on_demand, EOPNOTSUPP, "the device has no on-demand paging");
            require!(
                advice <= newer::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
                EOPNOTSUPP,
                "advice {advice} is unknown"
            );
            require!(flags & !sys::IB_UVERBS_ADVISE_MR_FLAG_FLUSH == 0, EINVAL, "flags {flags:#x} have unknown bits");
            require!(count != 0, EINVAL, "the list is empty");
            let writable = advice == sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
            for sge in post::list(list, count as c_int)? {
                let address = client.paged_range(*object::state(pd), sge, writable)?;
                let faults = advice != newer::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT;
                // Only a caller that waits hears of a failure.
                if faults && !pinning::populate(address, sge.length.into(), writable) && flags != 0 {
                    pinning::check(address, sge.length.into(), writable)?;
                }
            }
            Ok(())
        })
    }
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: sys::ibv_mw_type) -> *mut ibv_mw {
    // SAFETY: `pd` is a live object of this driver.
    unsafe {
        call::create((*pd).context, Verb::AllocMw, |client, mw: &mut ibv_mw| {
            let made = expect_reply!(client.call(Call::AllocMw { pd: PdId((*pd).handle), kind })?, Reply::Keyed)?;
            *mw = ibv_mw { context: (*pd).context, pd, rkey: made.key.0, handle: made.handle.0, type_: kind };
            Ok(())
        })
    }
}

pub unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: `mw` is a live object of this driver.
    unsafe { call::destroy((*mw).context, mw, Kind::Mw, (*mw).handle) }
}

pub unsafe extern "C" fn alloc_dm(context: *mut ibv_context, attr: *mut sys::ibv_alloc_dm_attr) -> *mut ibv_dm {
    // SAFETY: `context` is a live object of this driver; the caller lends `attr` for the call.
    unsafe {
        call::create(context, Verb::AllocDm, |client, dm: &mut ibv_dm| {
            let sys::ibv_alloc_dm_attr { length, comp_mask, .. } = *attr;
            require!(comp_mask == 0, EINVAL, "comp_mask must be 0");
            let most = super::device::ask(client, Call::QueryDevice)?.limits.max_dm_size;
            require!(
                most == 0 || length as u64 <= most,
                EINVAL,
                "{length} bytes exceed the device's max_dm_size, {most}"
            );
            let handle = domain::allocate::<DmId>(client, Call::AllocDm { length: length as u64 })?.0;
            dm.context = context;
            dm.memcpy_to_dm = Some(copy_to_dm);
            dm.memcpy_from_dm = Some(copy_from_dm);
            dm.comp_mask = newer::IBV_DM_MASK_HANDLE;
            newer::handle(dm).write(handle);
            Ok(((0..length.div_ceil(8)).map(|_| UnsafeCell::new(0)).collect(), length))
        })
    }
}

pub unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    // SAFETY: `dm` is a live object of this driver.
    unsafe { call::destroy((*dm).context, dm, Kind::Dm, *newer::handle(dm)) }
}

/// Where a range of device memory is in this process.
///
/// # Safety
/// `dm` is live.
unsafe fn locate(dm: *mut ibv_dm, offset: u64, length: usize, outside: c_int) -> Result<*mut u8, VerbError> {
    // SAFETY: the caller's promise.
    let (words, size) = unsafe { object::state(dm) };
    if offset.checked_add(length as u64).is_none_or(|end| end > *size as u64) {
        return Err(VerbError::new(
            outside,
            format!("{length} bytes at offset {offset} exceed the {size} bytes of device memory"),
        ));
    }
    Ok(UnsafeCell::raw_get(words.as_ptr()).cast::<u8>().wrapping_add(offset as usize))
}

/// # Safety
/// `dm` is live.
unsafe fn copy_dm(dm: *mut ibv_dm, offset: u64, length: usize, copy: impl FnOnce(*mut u8)) -> c_int {
    let body = || {
        // SAFETY: the caller's promise.
        let place = unsafe { locate(dm, offset, length, libc::EFAULT) }?;
        require!(
            (offset | length as u64).is_multiple_of(DM_UNIT),
            EINVAL,
            "offset and length must be multiples of {DM_UNIT}"
        );
        copy(place);
        Ok(())
    };
    edge::guard(body).err().unwrap_or(0)
}

unsafe extern "C" fn copy_to_dm(dm: *mut ibv_dm, offset: u64, host: *const c_void, length: usize) -> c_int {
    // SAFETY: `dm` is a live object of this driver; the caller lends `host` for the call.
    // The range was checked.
    unsafe { copy_dm(dm, offset, length, |place| place.copy_from(host.cast(), length)) }
}

unsafe extern "C" fn copy_from_dm(host: *mut c_void, dm: *mut ibv_dm, offset: u64, length: usize) -> c_int {
    // SAFETY: `dm` is a live object of this driver; the caller lends `host` for the call.
    // The range was checked.
    unsafe { copy_dm(dm, offset, length, |place| place.copy_to(host.cast(), length)) }
}

pub unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: `pd` and `dm` are live objects of this driver.
    unsafe {
        register(pd, access, |_, _| {
            let address = locate(dm, offset, length, libc::EINVAL)? as u64;
            Ok((Range { address, length: length as u64, iova: 0 }, Backing::Device(DmId(*newer::handle(dm)))))
        })
    }
}
