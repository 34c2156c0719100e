//! The driver as libibverbs sees it: which devices it claims, and the life of their contexts.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::Once;

use fabric::control::{Reply, Request};
use fabric::{VerbError, expect_reply, verb_error};

use super::DRIVER_ID;
use super::layout::{DEVICE_TAIL, Layout, MAX_OPS};
use crate::sys::{self, ibv_context, ibv_device};
use crate::verbs;
use crate::{edge, membership};

/// `verbs_match_ent`.
#[repr(C)]
#[derive(Default)]
struct MatchEntry {
    driver_data: usize,
    driver_id: u64,
    pci: [u16; 2],
    kind: u8,
}

/// `VERBS_MATCH_DRIVER_ID`. Zero ends a table.
const MATCH_DRIVER_ID: u8 = 3;

/// `verbs_device_ops`, followed by what the callbacks need to know about the library that calls them.
#[repr(C)]
struct Driver {
    name: *const c_char,
    kernel_abi_range: [u32; 2],
    match_table: *const MatchEntry,
    static_providers: *const c_void,
    match_device: unsafe extern "C" fn(*const Candidate) -> bool,
    alloc_context: unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut c_void,
    /// `import_context` where the release has it, `alloc_device` and `uninit_device`.
    rest: [*const (); 3],
    layout: Layout,
}

/// The size of the part of `verbs_device_ops` that is the same in every release.
pub const DEVICE_OPS_HEAD: usize = offset_of!(Driver, rest);

/// The start of `verbs_sysfs_dev`: a device in search of a driver.
#[repr(C)]
struct Candidate {
    links_and_match: [*mut c_void; 4],
    flags: c_uint,
    sysfs_name: [u8; sys::IBV_SYSFS_NAME_MAX as usize],
    cdev: libc::dev_t,
    name: [u8; sys::IBV_SYSFS_NAME_MAX as usize],
}

/// Adds the driver to the library that was measured.
pub fn register(layout: Layout) {
    let ours = MatchEntry { driver_id: DRIVER_ID.into(), kind: MATCH_DRIVER_ID, ..Default::default() };
    let mut rest = [ptr::null(), alloc_device as *const (), libc::free as *const ()];
    rest.rotate_left(usize::from(!layout.has_import));
    let driver: &Driver = Box::leak(Box::new(Driver {
        name: c"fakeverbs".as_ptr(),
        kernel_abi_range: [0, u32::MAX],
        match_table: Box::leak(Box::new([ours, MatchEntry::default()])).as_ptr(),
        static_providers: ptr::null(),
        match_device,
        alloc_context,
        rest,
        layout,
    }));
    // SAFETY: the driver starts with this release's `verbs_device_ops`, and is never freed.
    unsafe { (driver.layout.entry.register_driver)(ptr::from_ref(driver).cast()) }
}

/// The layout of the library that lists `device`.
///
/// # Safety
/// The driver claimed `device`.
unsafe fn layout_of(device: *const ibv_device) -> &'static Layout {
    // SAFETY: `verbs_device` keeps the driver's address right after its `ibv_device`, as measuring confirmed.
    unsafe { &(*device.add(1).cast::<*const Driver>().read()).layout }
}

unsafe extern "C" fn match_device(candidate: *const Candidate) -> bool {
    let claim = edge::guard(|| {
        // SAFETY: libibverbs passes a whole `verbs_sysfs_dev`.
        has_provider(unsafe { &*candidate }).inspect_err(|error| {
            static SAID: Once = Once::new();
            SAID.call_once(|| edge::complain(format_args!("no emulated device can be used: {}", error.cause)));
        })
    });
    claim.unwrap_or(false)
}

/// Whether the device is the node's, and the topology gives it a provider. The host's own providers pass over the
/// others too, because sysfs shows no `modalias` for them.
fn has_provider(candidate: &Candidate) -> Result<bool, VerbError> {
    let name = CStr::from_bytes_until_nul(&candidate.name).ok().filter(|_| candidate.sysfs_name.starts_with(b"uverbs"));
    let name = name.ok_or_else(|| verb_error!(EPROTO, "this libibverbs has an unknown verbs_sysfs_dev"))?;
    let Some(membership) = membership::current() else { return Ok(false) };
    let node = expect_reply!(membership.ask(&Request::Node)?, Reply::Node)?;
    Ok(node.devices.iter().any(|device| device.has_provider && device.name.as_bytes() == name.to_bytes()))
}

extern "C" fn alloc_device(_candidate: *const Candidate) -> *mut c_void {
    // `verbs_device.core_support` follows the ops, a count, two links and the sysfs entry. Without its first bit
    // libibverbs hides IBV_ACCESS_RELAXED_ORDERING from the driver.
    const CORE_SUPPORT: usize = size_of::<ibv_device>() + 5 * size_of::<usize>();
    // SAFETY: `calloc` has no preconditions, and the word lies in the tail.
    unsafe {
        let device = libc::calloc(1, size_of::<ibv_device>() + DEVICE_TAIL);
        if !device.is_null() {
            device.byte_add(CORE_SUPPORT).cast::<u64>().write(1);
        }
        device
    }
}

/// Takes over `cmd_fd`, also when it fails.
unsafe extern "C" fn alloc_context(device: *mut ibv_device, cmd_fd: c_int, _private: *mut c_void) -> *mut c_void {
    // SAFETY: libibverbs opens only devices that the driver claimed.
    let layout = unsafe { layout_of(device) };
    let opened = edge::guard(|| {
        let size = layout.context_offset + size_of::<ibv_context>() + verbs::CONTEXT_TAIL;
        // SAFETY: the size covers the measured `verbs_context`.
        let start = unsafe { (layout.entry.alloc_context)(device, cmd_fd, size, 0, DRIVER_ID) };
        if start.is_null() {
            return Err(verb_error!(ENOMEM, "no memory for a context"));
        }
        // Zeros leave libibverbs' defaults, which fail with EOPNOTSUPP.
        let mut table = [0; MAX_OPS];
        for &(op, index) in &layout.ops {
            table[index] = verbs::callback(op) as usize;
        }
        table[layout.free_context] = free_context as *const () as usize;
        if let Some(index) = layout.reg_mr_ex {
            table[index] = reg_mr_ex as *const () as usize;
        }
        // SAFETY: the context is initialised and has its tail; after a failure nobody else knows of it.
        unsafe {
            (layout.entry.set_ops)(start, &table);
            let opened =
                verbs::open_context(start.byte_add(layout.context_offset).cast(), cmd_fd, layout.qp_mask_offset);
            opened.map(|()| start).inspect_err(|_| release(layout, start))
        }
    });
    opened.unwrap_or(ptr::null_mut())
}

unsafe extern "C" fn free_context(context: *mut ibv_context) {
    let _ = edge::guard(|| {
        // SAFETY: `alloc_context` made the context, and the program has given it up.
        unsafe {
            let layout = layout_of((*context).device);
            verbs::close_context(context);
            release(layout, context.byte_sub(layout.context_offset).cast());
        }
        Ok(())
    });
}

/// Closes the descriptors of a `verbs_context` and frees it.
unsafe fn release(layout: &Layout, start: *mut c_void) {
    // SAFETY: the caller owns the context, which libibverbs took from `calloc`.
    unsafe {
        (layout.entry.uninit_context)(start);
        libc::free(start);
    }
}

/// The start of `ibv_mr_init_attr`, which is newer than the oldest headers that we build with.
#[repr(C)]
struct MrAttributes {
    length: usize,
    access: c_int,
    comp_mask: u64,
    iova: u64,
    address: *mut c_void,
    fd: c_int,
    fd_offset: u64,
}

/// Serves `ibv_reg_mr_ex` for host memory and dma-bufs. DMA handles are unsupported.
unsafe extern "C" fn reg_mr_ex(pd: *mut sys::ibv_pd, attributes: *const MrAttributes) -> *mut sys::ibv_mr {
    const IOVA: u64 = 1 << 0;
    const ADDRESS: u64 = 1 << 1;
    const DMABUF: u64 = IOVA | 1 << 2 | 1 << 3;
    // SAFETY: libibverbs passes whole attributes and a live PD, and the memory is the caller's, as for `ibv_reg_mr`.
    unsafe {
        let MrAttributes { length, access, comp_mask: mask, iova, address, fd, fd_offset } = *attributes;
        let refusal = match mask {
            ADDRESS => return verbs::reg_mr(pd, address, length, address as u64, access),
            _ if mask == ADDRESS | IOVA => return verbs::reg_mr(pd, address, length, iova, access),
            DMABUF => return verbs::reg_dmabuf_mr(pd, fd_offset, length, iova, fd, access),
            ..16 => libc::EINVAL,
            _ => libc::EOPNOTSUPP,
        };
        nix::errno::Errno::set_raw(refusal);
        ptr::null_mut()
    }
}
