//! Copies into and out of a process's registered memory.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::atomic::AtomicU64;
use super::mapping::Mapping;
use super::{Aliases, Flaw, Shadows, Span, View, is_alias};
use crate::VerbError;

/// From this size on `process_vm_writev` wins back the cost of its guard.
const DIRECT_FROM: u64 = 4096;
/// Less than a new image needs to start, and so to map anything where the canary was.
const FRESH_NS: u64 = 50_000;
/// One system call moves at most this, which is below the kernel's limit.
const MAX_CALL: u64 = 1 << 30;
/// The ranges of one call: a scatter list, a GRH or the last bytes of a write, and the canary.
const MAX_RANGES: usize = crate::verbs::MAX_SGE + 4;

/// The calling thread's entry still works once the main thread has ended.
fn open_own_memory() -> std::io::Result<std::fs::File> {
    use nix::sys::prctl::set_dumpable;
    let open = |path| std::fs::File::options().read(true).write(true).open(path);
    let open_either = || open("/proc/thread-self/mem").or_else(|_| open("/proc/self/mem"));
    // After a change of user the file belongs to root, until the process is dumpable again. An open one keeps working.
    open_either().or_else(|error| {
        // With `suid_dumpable` 2 the answer is 2, which a process can't set again. 0 is the stricter.
        // SAFETY: the call takes no pointer.
        if unsafe { libc::prctl(libc::PR_GET_DUMPABLE) } == 1 {
            return Err(error);
        }
        set_dumpable(true)?;
        let file = open_either();
        set_dumpable(false)?;
        file
    })
}

/// A page at a random address that holds a random number. Only one process image has it.
pub struct Canary {
    page: std::mem::ManuallyDrop<Mapping>,
    pid: u32,
    value: u64,
}

impl Drop for Canary {
    fn drop(&mut self) {
        // A forked child has no such page, and may have something else at its address.
        if self.pid == std::process::id() {
            // SAFETY: the page is not used again.
            unsafe { std::mem::ManuallyDrop::drop(&mut self.page) };
        }
    }
}

impl Canary {
    /// Plants a canary in this process, and opens its memory for handing over.
    pub fn plant() -> Result<(Self, OwnedFd), VerbError> {
        let failure = |errno| VerbError::system("mapping a page", errno);
        let mut random = fastrand::Rng::with_seed(crate::verbs::device_clock() ^ u64::from(std::process::id()) << 32);
        // Just below the usual mappings is address space that sanitizers leave to the program.
        let usual = Mapping::private(0, 16).map_err(failure)?.address() as usize;
        let page = Mapping::private(usual.saturating_sub(random.usize(1 << 10..1 << 23) << 12), 16).map_err(failure)?;
        page.keep_from_children();
        let value = random.u64(1..);
        page.get::<AtomicU64>(0, 1).expect("a page holds a word")[0].store(value, Relaxed);
        let file = open_own_memory().map_err(|error| VerbError::system("opening /proc/self/mem", error))?;
        Ok((Self { page: std::mem::ManuallyDrop::new(page), pid: std::process::id(), value }, file.into()))
    }

    pub fn spec(&self) -> MemorySpec {
        MemorySpec { pid: self.pid, canary: self.page.address(), value: self.value, shadows: Shadows::own() }
    }
}

/// How to recognise a process image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MemorySpec {
    /// As the process itself sees it.
    pub pid: u32,
    canary: u64,
    value: u64,
    pub shadows: Shadows,
}

/// Why a copy stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyError {
    /// The other process has exited, or executed another program.
    Gone,
    /// A range in this process is not mapped.
    Here,
    /// A range in the other process is not mapped.
    There,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Write,
    Read,
}

/// The memory of a process that has a device open.
pub struct Memory {
    /// Its `/proc/self/mem`, which needs no ptrace right and dies with the process image.
    file: OwnedFd,
    spec: MemorySpec,
    /// Whether `process_vm_readv` is allowed and finds the canary under the pid.
    direct: std::sync::OnceLock<bool>,
    seen_alive: std::sync::atomic::AtomicU64,
    /// The entry of its marks' directory that was read last, after its address.
    last_leaf: Mutex<(u64, [u8; 8])>,
    /// Only the supervisor has any.
    aliases: Mutex<Aliases>,
}

/// The other end of a copy.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    memory: &'a Memory,
    paged: bool,
    view: Option<&'a View>,
}

impl<'a> Target<'a> {
    /// Prefers a view of the memory.
    ///
    /// # Safety
    /// With a view, every range of this process that a copy names is open to its own loads and stores.
    #[inline]
    pub unsafe fn through(self, view: Option<&'a View>) -> Self {
        Self { view, ..self }
    }

    /// # Safety
    /// When reading, `here` is memory that the caller may overwrite.
    #[inline]
    unsafe fn copy(self, direction: Direction, here: &[Span], there: &[Span]) -> Result<(), CopyError> {
        // SAFETY: the caller's promise, and that made to `through`.
        unsafe {
            if self.view.is_some_and(|view| view.copy(direction == Direction::Write, here, there)) {
                return Ok(());
            }
            self.memory.copy(direction, here, there, self.paged)
        }
    }

    /// Copies this process's `here` to the other's `there`, span by span and in order. Both hold as many bytes.
    #[inline]
    pub fn write(self, here: &[Span], there: &[Span]) -> Result<(), CopyError> {
        // SAFETY: `here` is only read.
        unsafe { self.copy(Direction::Write, here, there) }
    }

    /// Copies the other process's `there` to this one's `here`. Both hold as many bytes.
    ///
    /// # Safety
    /// `here` is memory that the caller may overwrite.
    #[inline]
    pub unsafe fn read(self, here: &[Span], there: &[Span]) -> Result<(), CopyError> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(Direction::Read, here, there) }
    }

    /// Fills `bytes` from the other process's `there`, which holds as many.
    #[inline]
    pub fn read_into(self, bytes: &mut [u8], there: &[Span]) -> Result<(), CopyError> {
        // SAFETY: `bytes` is ours to overwrite.
        unsafe { self.read(&[Span::of_mut(bytes)], there) }
    }
}

/// A few spans, on the stack.
struct Ranges {
    spans: [std::mem::MaybeUninit<Span>; MAX_RANGES],
    count: usize,
}

impl Ranges {
    #[inline]
    fn new(spans: impl Iterator<Item = Span>) -> Self {
        let mut ranges = Self { spans: [const { std::mem::MaybeUninit::uninit() }; MAX_RANGES], count: 0 };
        for (place, span) in ranges.spans.iter_mut().zip(spans) {
            place.write(span);
            ranges.count += 1;
        }
        ranges
    }
}

impl Memory {
    pub fn new(file: OwnedFd, spec: MemorySpec) -> Self {
        Self {
            file,
            spec,
            direct: std::sync::OnceLock::new(),
            seen_alive: 0.into(),
            last_leaf: Mutex::default(),
            aliases: Mutex::default(),
        }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn spec(&self) -> MemorySpec {
        self.spec
    }

    /// Fills `bytes` from the other process's `there`, whatever its protection.
    pub fn read_into(&self, bytes: &mut [u8], there: &[Span]) -> Result<(), CopyError> {
        self.target(false).read_into(bytes, there)
    }

    /// Where the pages are that the process has moved aside.
    pub fn aliases(&self) -> MutexGuard<'_, Aliases> {
        self.aliases.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What is wrong with a transfer's touching `span`, if anything is.
    pub fn inspect(&self, span: Span) -> Option<Flaw> {
        let read = |address, bytes: &mut [u8]| self.read_shadow(address, bytes);
        if !is_alias(span.address) {
            return self.spec.shadows.inspect(span, read);
        }
        let pieces = self.aliases().resolve(span);
        pieces
            .into_iter()
            .find_map(|piece| piece.loss.map(Flaw::Lost).or_else(|| self.spec.shadows.inspect(piece.span, read)))
    }

    fn read_shadow(&self, address: u64, bytes: &mut [u8]) -> bool {
        let read = |bytes: &mut [u8]| self.read_into(bytes, &[Span { address, length: bytes.len() as u64 }]).is_ok();
        if bytes.len() != 8 || !self.spec.shadows.is_in_directory(address) {
            return read(bytes);
        }
        let (known, leaf) = &mut *self.last_leaf.lock().unwrap_or_else(PoisonError::into_inner);
        if *known != address || *leaf == [0; 8] {
            *known = if read(leaf) { address } else { 0 };
        }
        bytes.copy_from_slice(leaf);
        *known == address
    }

    /// Whether the process image still exists.
    pub fn is_alive(&self) -> bool {
        let mut value = [0; 8];
        let canary = Span { address: self.spec.canary, length: 8 };
        // SAFETY: `value` has room for the 8 bytes.
        let read = unsafe { self.through_file(Direction::Read, &[Span::of_mut(&mut value)], &[canary], 0) };
        read.is_ok() && u64::from_ne_bytes(value) == self.spec.value
    }

    /// As [`Self::is_alive`], but a yes holds for [`FRESH_NS`].
    fn was_just_alive(&self) -> bool {
        let now = crate::verbs::device_clock();
        if now.wrapping_sub(self.seen_alive.load(Relaxed)) < FRESH_NS {
            return true;
        }
        self.is_alive().then(|| self.seen_alive.store(now, Relaxed)).is_some()
    }

    /// A way in. Pinned pages would ignore their protection, as the file does; pages on demand (`paged`) don't.
    #[inline]
    pub fn target(&self, paged: bool) -> Target<'_> {
        Target { memory: self, paged, view: None }
    }

    /// # Safety
    /// When reading, `here` is memory that the caller may overwrite.
    #[inline]
    unsafe fn copy(&self, direction: Direction, here: &[Span], there: &[Span], paged: bool) -> Result<(), CopyError> {
        if there.iter().any(|span| is_alias(span.address)) {
            // SAFETY: the caller's promise.
            return unsafe { self.copy_in_pieces(direction, here, there, paged) };
        }
        let total = Span::total(there);
        let direct = (paged || total >= DIRECT_FROM || there.len() > 2) && *self.direct.get_or_init(|| self.probe());
        // SAFETY: the caller's promise.
        unsafe {
            let done = if direct { self.directly(direction, here, there)? } else { 0 };
            if direct && paged && done < total {
                return Err(if self.is_alive() { CopyError::There } else { CopyError::Gone });
            }
            self.through_file(direction, here, there, done)
        }
    }

    /// # Safety
    /// As for [`Self::copy`].
    #[cold]
    unsafe fn copy_in_pieces(
        &self,
        direction: Direction,
        here: &[Span],
        there: &[Span],
        paged: bool,
    ) -> Result<(), CopyError> {
        let pieces: Vec<Span> =
            there.iter().flat_map(|span| self.aliases().resolve(*span)).map(|piece| piece.span).collect();
        let mut done = 0;
        for piece in pieces {
            if is_alias(piece.address) {
                return Err(CopyError::There);
            }
            // SAFETY: the caller's promise.
            unsafe { self.copy(direction, &Vec::from_iter(Span::window(here, done, piece.length)), &[piece], paged) }?;
            done += piece.length;
        }
        Ok(())
    }

    #[cold]
    fn probe(&self) -> bool {
        let mut value = [0; 8];
        let (here, canary) = (Span::of_mut(&mut value), Span { address: self.spec.canary, length: 8 });
        // SAFETY: `value` has room for the 8 bytes.
        let read = unsafe { self.process_vm(Direction::Read, [here].into_iter(), [canary].into_iter()) };
        read == Ok(8) && u64::from_ne_bytes(value) == self.spec.value
    }

    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn process_vm(
        &self,
        direction: Direction,
        here: impl Iterator<Item = Span>,
        there: impl Iterator<Item = Span>,
    ) -> nix::Result<i64> {
        let call = if direction == Direction::Write { libc::SYS_process_vm_writev } else { libc::SYS_process_vm_readv };
        let (here, there, pid) = (Ranges::new(here), Ranges::new(there), u64::from(self.spec.pid));
        // SAFETY: both arrays hold `count` iovecs, and the caller vouches for what is written.
        Errno::result(unsafe {
            libc::syscall(call, pid, here.spans.as_ptr(), here.count, there.spans.as_ptr(), there.count, 0usize)
        })
    }

    /// Copies as much as `process_vm_*` will, and gives that count; the file does the rest or names the fault.
    ///
    /// A pid can come to mean another program at any moment. So the image is checked through its file first, and the
    /// call starts with a word of the canary's page: the kernel picks the address space once, and stops at the first
    /// range that is not mapped there.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn directly(&self, direction: Direction, here: &[Span], there: &[Span]) -> Result<u64, CopyError> {
        let (total, mut done, mut scratch) = (Span::total(there), 0, [0; 8]);
        while done < total {
            if !self.was_just_alive() {
                return Err(CopyError::Gone);
            }
            let guard = Span { address: self.spec.canary + 8, length: 8 };
            let here = [Span::of_mut(&mut scratch)].into_iter().chain(Span::window(here, done, MAX_CALL));
            let there = [guard].into_iter().chain(Span::window(there, done, MAX_CALL));
            // SAFETY: the caller's promise, and `scratch` is ours.
            match unsafe { self.process_vm(direction, here, there) } {
                Ok(moved) if moved > 8 => done += moved as u64 - 8,
                _ => break,
            }
        }
        Ok(done)
    }

    /// Copies what follows the first `done` bytes. The kernel serves each iovec with a write of its own.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    #[inline]
    unsafe fn through_file(
        &self,
        direction: Direction,
        here: &[Span],
        there: &[Span],
        mut done: u64,
    ) -> Result<(), CopyError> {
        let fd = i64::from(self.file.as_raw_fd());
        while let Some(first) = Span::window(there, done, MAX_CALL).next() {
            let local = Ranges::new(Span::window(here, done, first.length));
            // SAFETY: the array holds `count` iovecs, and the caller vouches for what is written. The raw call is no
            // cancellation point, unlike libc's.
            let moved = Errno::result(unsafe {
                let (plain, vectored) = match direction {
                    Direction::Write => (libc::SYS_pwrite64, libc::SYS_pwritev),
                    Direction::Read => (libc::SYS_pread64, libc::SYS_preadv),
                };
                if local.count == 1 {
                    let only = local.spans[0].assume_init();
                    libc::syscall(plain, fd, only.address, only.length, first.address)
                } else {
                    libc::syscall(vectored, fd, local.spans.as_ptr(), local.count, first.address, 0usize)
                }
            });
            match moved {
                Ok(0) => return Err(CopyError::Gone),
                Ok(moved) => done += moved as u64,
                Err(Errno::EINTR) => {}
                Err(Errno::EFAULT) => return Err(CopyError::Here),
                Err(_) => return Err(CopyError::There),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own() -> (Canary, Memory) {
        let (canary, file) = Canary::plant().unwrap();
        let memory = Memory::new(file, canary.spec());
        (canary, memory)
    }

    #[test]
    fn lists_that_are_cut_differently_copy_in_order() {
        let (_canary, memory) = own();
        for size in [90, 90_000] {
            let source: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
            let mut target = vec![0; size];
            let (front, back) = target.split_at_mut(size / 2);
            let here = [Span::of(&source[..7]), Span::of(&source[7..])];
            memory.target(false).write(&here, &[Span::of_mut(front), Span::of_mut(back)]).unwrap();
            assert_eq!(target, source);
        }
    }

    #[test]
    fn an_unmapped_range_is_blamed_on_its_side() {
        let (_canary, memory) = own();
        for size in [8, 8192] {
            let (mut good, bad) = (vec![0; size], Span { address: 4096, length: size as u64 });
            assert_eq!(memory.target(false).write(&[Span::of(&good)], &[bad]), Err(CopyError::There));
            assert_eq!(memory.target(false).write(&[bad], &[Span::of_mut(&mut good)]), Err(CopyError::Here));
        }
    }
}
