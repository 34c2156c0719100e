//! Measures the private structures of a libibverbs by experiment.
//!
//! The number in `verbs_register_driver_NN` does not identify them: 25, 34 and 59 each cover several layouts.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use super::DRIVER_ID;
use super::library::Library;
use crate::sys::{self, ibv_context, ibv_context_ops, ibv_device, verbs_context};
use crate::verbs::{Op, QP_EXTENDED, QP_SIZE};

/// More members than `verbs_context_ops` has in any release. rdma-core 65 has 91.
pub const MAX_OPS: usize = 256;

/// A `verbs_context_ops`: addresses of functions, with zero for "leave as it is".
pub type OpsTable = [usize; MAX_OPS];

/// The zeroed bytes after an `ibv_device`, for the private members of `verbs_device`.
pub const DEVICE_TAIL: usize = 256;

/// More bytes than `verbs_context` has in any release.
const ROOMY_CONTEXT: usize = 4096;

const WORD: usize = size_of::<usize>();

/// The private functions that a provider calls.
pub struct EntryPoints {
    pub register_driver: unsafe extern "C" fn(ops: *const c_void),
    pub alloc_context: unsafe extern "C" fn(*mut ibv_device, c_int, usize, usize, u32) -> *mut c_void,
    pub set_ops: unsafe extern "C" fn(*mut c_void, *const OpsTable),
    pub uninit_context: unsafe extern "C" fn(*mut c_void),
}

/// What a driver must know about one libibverbs.
pub struct Layout {
    pub entry: EntryPoints,
    /// Whether `verbs_device_ops` has `import_context` before `alloc_device`.
    pub has_import: bool,
    /// Where `ibv_context` lies in `verbs_context`.
    pub context_offset: usize,
    /// Where `comp_mask` lies in `verbs_qp`.
    pub qp_mask_offset: usize,
    /// The index in `verbs_context_ops` of each operation that the release has.
    pub ops: Vec<(Op, usize)>,
    pub free_context: usize,
    /// From rdma-core 59 on.
    pub reg_mr_ex: Option<usize>,
}

/// The position of a public slot, from the start of `ibv_context`.
macro_rules! slot {
    (ops.$member:ident) => {
        (offset_of!(ibv_context, ops) + offset_of!(ibv_context_ops, $member)) as isize
    };
    ($member:ident) => {
        offset_of!(verbs_context, $member) as isize - offset_of!(verbs_context, context) as isize
    };
}

/// The public slots into which `verbs_set_ops` copies operations, in every release.
const PUBLIC_SLOTS: [(Op, isize); 44] = [
    (Op::AdviseMr, slot!(advise_mr)),
    (Op::AllocDm, slot!(alloc_dm)),
    (Op::AllocMw, slot!(ops.alloc_mw)),
    (Op::AllocParentDomain, slot!(alloc_parent_domain)),
    (Op::AllocPd, slot!(ops._compat_alloc_pd)),
    (Op::AllocTd, slot!(alloc_td)),
    (Op::AttachMcast, slot!(ops._compat_attach_mcast)),
    (Op::BindMw, slot!(ops.bind_mw)),
    (Op::CloseXrcd, slot!(close_xrcd)),
    (Op::CqEvent, slot!(ops._compat_cq_event)),
    (Op::CreateAh, slot!(ops._compat_create_ah)),
    (Op::CreateCq, slot!(ops._compat_create_cq)),
    (Op::CreateQp, slot!(ops._compat_create_qp)),
    (Op::CreateQpEx, slot!(create_qp_ex)),
    (Op::CreateSrq, slot!(ops._compat_create_srq)),
    (Op::CreateSrqEx, slot!(create_srq_ex)),
    (Op::DeallocMw, slot!(ops.dealloc_mw)),
    (Op::DeallocPd, slot!(ops._compat_dealloc_pd)),
    (Op::DeallocTd, slot!(dealloc_td)),
    (Op::DeregMr, slot!(ops._compat_dereg_mr)),
    (Op::DestroyAh, slot!(ops._compat_destroy_ah)),
    (Op::DestroyCq, slot!(ops._compat_destroy_cq)),
    (Op::DestroyQp, slot!(ops._compat_destroy_qp)),
    (Op::DestroySrq, slot!(ops._compat_destroy_srq)),
    (Op::DetachMcast, slot!(ops._compat_detach_mcast)),
    (Op::FreeDm, slot!(free_dm)),
    (Op::GetSrqNum, slot!(get_srq_num)),
    (Op::ModifyQp, slot!(ops._compat_modify_qp)),
    (Op::ModifySrq, slot!(ops._compat_modify_srq)),
    (Op::OpenQp, slot!(open_qp)),
    (Op::OpenXrcd, slot!(open_xrcd)),
    (Op::PollCq, slot!(ops.poll_cq)),
    (Op::PostRecv, slot!(ops.post_recv)),
    (Op::PostSend, slot!(ops.post_send)),
    (Op::PostSrqRecv, slot!(ops.post_srq_recv)),
    (Op::QueryDeviceEx, slot!(query_device_ex)),
    (Op::QueryQp, slot!(ops._compat_query_qp)),
    (Op::QueryRtValues, slot!(query_rt_values)),
    (Op::QuerySrq, slot!(ops._compat_query_srq)),
    (Op::RegDmMr, slot!(reg_dm_mr)),
    (Op::RegMr, slot!(ops._compat_reg_mr)),
    (Op::ReqNotifyCq, slot!(ops.req_notify_cq)),
    (Op::ReregMr, slot!(ops._compat_rereg_mr)),
    (Op::ResizeCq, slot!(ops._compat_resize_cq)),
];

thread_local! {
    static FIRED: Cell<bool> = const { Cell::new(false) };
}

/// Stands for the operation under test. Zero is success, or a null object, to every caller.
extern "C" fn marked() -> usize {
    FIRED.set(true);
    0
}

/// Stands for every other operation.
extern "C" fn unmarked() -> usize {
    0
}

/// A table of harmless functions, in which only the one at `index` reports its call.
fn marking(index: usize) -> OpsTable {
    let mut table = [unmarked as *const () as usize; MAX_OPS];
    table[index] = marked as *const () as usize;
    table
}

fn fires(call: impl FnOnce()) -> bool {
    FIRED.set(false);
    call();
    FIRED.get()
}

/// A `verbs_device` that libibverbs never lists.
#[repr(C)]
struct ScratchDevice {
    public: ibv_device,
    ops: *const OpsTable,
    tail: [u8; DEVICE_TAIL],
}

/// A context without a kernel behind it, on which to experiment.
struct ScratchContext<'a> {
    entry: &'a EntryPoints,
    start: *mut c_void,
    offset: usize,
}

impl ScratchContext<'_> {
    fn public(&self) -> *mut ibv_context {
        self.start.wrapping_byte_add(self.offset).cast()
    }

    fn install(&self, table: &OpsTable) {
        // SAFETY: the context is live, and the table is longer than libibverbs reads.
        unsafe { (self.entry.set_ops)(self.start, table) }
    }

    /// The index of the operation that lands in a public slot.
    fn index_in(&self, slot: isize) -> Option<usize> {
        self.install(&std::array::from_fn(|index| index + 1));
        let position = self.offset.checked_add_signed(slot)?;
        // SAFETY: the slot is within the roomy allocation, and aligned.
        let number = unsafe { self.start.byte_add(position).cast::<usize>().read() };
        number.checked_sub(1).filter(|&index| index < MAX_OPS)
    }

    /// The index of the operation that a verb calls.
    fn index_called_by(&self, verb: impl Fn()) -> Option<usize> {
        (0..MAX_OPS).find(|&index| {
            self.install(&marking(index));
            fires(&verb)
        })
    }
}

/// Measures a library, or says what made no sense. Every `verbs_device_ops` starts with the same `device_ops_head` bytes.
pub fn measure(library: &Library, device_ops_head: usize) -> Result<Layout, String> {
    let entry = entry_points(library).ok_or("it has no driver interface that fakeverbs knows")?;
    // SAFETY: the function is not called.
    let has_import = unsafe { library.function::<extern "C" fn()>("ibv_import_device") }.is_some();
    let uninit_device = device_ops_head / WORD + usize::from(has_import) + 1;
    let device_ops = marking(uninit_device);
    let mut device = ScratchDevice { public: Default::default(), ops: &device_ops, tail: [0; DEVICE_TAIL] };
    let device = (&raw mut device).cast::<ibv_device>();

    // SAFETY: the device outlives the context. Commands on descriptor -1 just fail.
    let start = unsafe { (entry.alloc_context)(device, -1, ROOMY_CONTEXT, 0, DRIVER_ID) };
    if start.is_null() {
        return Err("it could not allocate a context".into());
    }
    let found = context_offset(start, device).and_then(|offset| {
        let operations = operations(library, &ScratchContext { entry: &entry, start, offset })?;
        Ok((offset, operations))
    });
    // The context holds the only reference to the device, so that its end calls `uninit_device`.
    // SAFETY: the context came from `calloc`, and is not used again.
    let released = fires(|| unsafe {
        (entry.uninit_context)(start);
        libc::free(start);
    });
    let (context_offset, Operations { ops, free_context, reg_mr_ex }) = found?;
    if !released {
        return Err("its verbs_device_ops has unknown members".into());
    }
    let qp_mask_offset = qp_mask_offset(library).ok_or("its verbs_qp has no comp_mask")?;
    Ok(Layout { entry, has_import, context_offset, qp_mask_offset, ops, free_context, reg_mr_ex })
}

fn entry_points(library: &Library) -> Option<EntryPoints> {
    // SAFETY: these have been the functions' signatures since rdma-core 25.
    unsafe {
        Some(EntryPoints {
            register_driver: (25..256).find_map(|abi| library.function(&format!("verbs_register_driver_{abi}")))?,
            alloc_context: library.function("_verbs_init_and_alloc_context")?,
            set_ops: library.function("verbs_set_ops")?,
            uninit_context: library.function("verbs_uninit_context")?,
        })
    }
}

/// Finds `ibv_context` by its first member, `device`, and by the size that `verbs_context` stores just before it.
fn context_offset(start: *mut c_void, device: *mut ibv_device) -> Result<usize, String> {
    // SAFETY: libibverbs allocated and zeroed this many bytes.
    let words = unsafe { std::slice::from_raw_parts(start.cast::<usize>(), ROOMY_CONTEXT / WORD) };
    let is_context = |&offset: &usize| {
        words[offset / WORD] == device as usize && words[offset / WORD - 1] == offset + size_of::<ibv_context>()
    };
    let mut offsets = (WORD..ROOMY_CONTEXT - size_of::<ibv_context>()).step_by(WORD);
    offsets.find(is_context).ok_or_else(|| "its verbs_context holds no ibv_context".into())
}

struct Operations {
    ops: Vec<(Op, usize)>,
    free_context: usize,
    reg_mr_ex: Option<usize>,
}

fn operations(library: &Library, scratch: &ScratchContext<'_>) -> Result<Operations, String> {
    let missing = |op: Op| format!("{op:?} was not found in its verbs_context_ops");
    let mut ops = Vec::new();
    for (op, slot) in PUBLIC_SLOTS {
        ops.push((op, scratch.index_in(slot).ok_or_else(|| missing(op))?));
    }
    // Newer releases serve `ibv_query_device` through the extended operation.
    ops.extend(scratch.index_in(slot!(ops._compat_query_device)).map(|index| (Op::QueryDevice, index)));

    // Only an open device reaches `create_cq_ex`. The table is sorted by name, so it is found by elimination.
    match (scratch.index_in(slot!(ops._compat_create_cq)), scratch.index_in(slot!(ibv_create_flow))) {
        (Some(before), Some(after)) if after == before + 2 => ops.push((Op::CreateCqEx, before + 1)),
        _ => return Err(missing(Op::CreateCqEx)),
    }

    let context = scratch.public();
    let (mut qp, mut pd) = (sys::ibv_qp { context, ..Default::default() }, sys::ibv_pd { context, handle: 0 });
    // Each of these verbs takes an object, then zeros, a port number or zeroed attributes.
    let index_behind = |verb: &str, object: *mut c_void, attributes_at: Option<usize>| {
        // SAFETY: integer and pointer arguments travel in registers, where unused ones do no harm.
        let function = unsafe { library.function::<unsafe extern "C" fn(*mut c_void, usize, usize)>(verb) }?;
        scratch.index_called_by(|| {
            let (mut attributes, mut arguments) = ([0_u64; 64], [0; 2]);
            // That verb refuses a vendor of 0 by itself.
            attributes[0] = (verb == "ibv_set_ece").into();
            if let Some(position) = attributes_at {
                arguments[position] = attributes.as_mut_ptr() as usize;
            }
            // SAFETY: the object belongs to the scratch context, all of whose operations do nothing.
            unsafe { function(object, arguments[0], arguments[1]) }
        })
    };
    let query_port = index_behind("ibv_query_port", context.cast(), Some(1));
    ops.push((Op::QueryPort, query_port.ok_or_else(|| missing(Op::QueryPort))?));
    let in_order = index_behind("ibv_query_qp_data_in_order", (&raw mut qp).cast(), None);
    ops.extend(in_order.map(|index| (Op::QueryQpDataInOrder, index)));
    ops.extend(index_behind("ibv_reg_dmabuf_mr", (&raw mut pd).cast(), None).map(|index| (Op::RegDmabufMr, index)));
    for (op, verb) in [(Op::QueryEce, "ibv_query_ece"), (Op::SetEce, "ibv_set_ece")] {
        ops.extend(index_behind(verb, (&raw mut qp).cast(), Some(0)).map(|index| (op, index)));
    }
    let reg_mr_ex = index_behind("ibv_reg_mr_ex", (&raw mut pd).cast(), Some(0));
    let free_context =
        index_behind("ibv_close_device", context.cast(), None).ok_or("its verbs_context_ops has no free_context")?;

    let mut indexes: Vec<usize> = ops.iter().map(|&(_, index)| index).chain([free_context]).chain(reg_mr_ex).collect();
    indexes.sort_unstable();
    if indexes.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err("two operations share a member of its verbs_context_ops".into());
    }
    Ok(Operations { ops, free_context, reg_mr_ex })
}

/// Finds the word that makes `ibv_qp_to_qp_ex` accept a queue pair.
fn qp_mask_offset(library: &Library) -> Option<usize> {
    // SAFETY: this is the public signature.
    let to_extended = unsafe { library.function::<unsafe extern "C" fn(*mut u64) -> *mut c_void>("ibv_qp_to_qp_ex") }?;
    (size_of::<sys::ibv_qp>()..QP_SIZE).step_by(size_of::<u32>()).find(|&offset| {
        let mut qp = [0_u64; QP_SIZE];
        // SAFETY: the buffer is several times as large as a `verbs_qp`, of which the function reads one word.
        unsafe {
            qp.as_mut_ptr().byte_add(offset).cast::<u32>().write(QP_EXTENDED);
            !to_extended(qp.as_mut_ptr()).is_null()
        }
    })
}
