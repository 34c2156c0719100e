//! Tells the descriptors that the library serves from all others.
//!
//! The truth is a tag on the socket itself, so it follows the open file through `dup`, `fork` and `exec` and ends
//! with it, however it is closed. A table by descriptor number only saves asking the kernel each time.

use std::ffi::c_int;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU8, Ordering};

use super::{keeping_errno, setting};

/// What a socket stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Uverbs,
    RdmaCm,
    RdmaNetlink,
    RouteNetlink,
    /// `umadN` or `issmN`.
    Umad,
}

const ROLES: [Role; 5] = [Role::Uverbs, Role::RdmaCm, Role::RdmaNetlink, Role::RouteNetlink, Role::Umad];

/// A number that a socket carries for the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(c_int);

impl Tag {
    const FIRST_DIALLED: c_int = 0x1e_0000;
    const FIRST_ROLE: c_int = 0x1f_a500;

    fn of_role(role: Role) -> Self {
        Self(Self::FIRST_ROLE + role as c_int)
    }

    /// The tag of a socket that has dialled `alias`. The aliases of one fabric differ in their last 16 bits.
    pub fn of_dialled(alias: Ipv4Addr) -> Self {
        Self(Self::FIRST_DIALLED + c_int::from(alias.to_bits() as u16))
    }
}

// Before Linux 6.6 the kernel multiplied a linger time by HZ, which is at most 1,000, in 32 bits.
const _: () = assert!((Tag::FIRST_ROLE as u32 + 0xff).checked_mul(1000).is_some());

/// Which descriptor numbers are worth a closer look. A number is looked at once, and always if it ever was of
/// interest. Nothing is ever taken back, so neither a race nor a `vfork` child, which shares the table but not the
/// descriptors, can hide one.
pub struct Hints([AtomicU8; 1 << 16]);

const ORDINARY: u8 = 1;
const SUSPECT: u8 = 2;

/// The numbers that may be sockets with a [`Role`].
static SOCKETS: Hints = Hints::new();
/// The numbers that may be directories under `/sys` or `/dev`.
pub static DIRECTORIES: Hints = Hints::new();

impl Hints {
    const fn new() -> Self {
        Self([const { AtomicU8::new(0) }; 1 << 16])
    }

    /// The working directory has the first slot.
    fn slot(&self, fd: c_int) -> Option<&AtomicU8> {
        self.0.get(if fd == libc::AT_FDCWD { 0 } else { usize::try_from(fd).ok()? + 1 })
    }

    fn state(&self, fd: c_int) -> u8 {
        self.slot(fd).map_or(0, |state| state.load(Ordering::Relaxed))
    }

    fn note(&self, fd: c_int, finding: u8) {
        if let Some(state) = self.slot(fd) {
            state.fetch_or(finding, Ordering::Relaxed);
        }
    }

    /// Notes that `fd` is of interest.
    pub fn suspect(&self, fd: c_int) {
        self.note(fd, SUSPECT);
    }

    /// Whether `fd` is known to be of no interest.
    #[inline]
    pub fn is_ordinary(&self, fd: c_int) -> bool {
        self.state(fd) == ORDINARY
    }

    /// Whether `fd` has ever been of interest.
    #[inline]
    pub fn is_suspect(&self, fd: c_int) -> bool {
        self.state(fd) & SUSPECT != 0
    }

    /// Notes what a closer look at `fd` found.
    pub fn learn(&self, fd: c_int, of_interest: bool) {
        self.note(fd, if of_interest { SUSPECT } else { ORDINARY });
    }
}

/// The socket's tag: its linger time while lingering is off, which the kernel stores and never uses.
pub fn tag(fd: c_int) -> Option<Tag> {
    let mut linger = libc::linger { l_onoff: 0, l_linger: 0 };
    let mut size = size_of_val(&linger) as libc::socklen_t;
    // SAFETY: the buffer has the size given.
    let result = keeping_errno(|| unsafe {
        libc::syscall(libc::SYS_getsockopt, fd, libc::SOL_SOCKET, libc::SO_LINGER, &raw mut linger, &raw mut size)
    });
    (result == 0 && linger.l_onoff == 0).then_some(Tag(linger.l_linger))
}

/// Sets the tag of a socket that doesn't linger.
pub fn set_tag(fd: c_int, tag: Tag) {
    for l_onoff in [1, 0] {
        set_option(fd, libc::SOL_SOCKET, libc::SO_LINGER, libc::linger { l_onoff, l_linger: tag.0 });
    }
}

/// Sets a socket option, if the socket has it.
pub fn set_option<T>(fd: c_int, level: c_int, name: c_int, value: T) {
    // SAFETY: the buffer has the size given.
    keeping_errno(|| unsafe { libc::syscall(libc::SYS_setsockopt, fd, level, name, &raw const value, size_of::<T>()) });
}

impl Role {
    /// Gives this role to a socket.
    pub fn assign(self, fd: c_int) {
        set_tag(fd, Tag::of_role(self));
        SOCKETS.suspect(fd);
    }

    /// The role of a descriptor, at no cost for most.
    #[inline]
    pub fn of(fd: c_int) -> Option<Self> {
        if !setting::in_fabric() || SOCKETS.is_ordinary(fd) { None } else { Self::ask_kernel(fd) }
    }

    /// The role of a descriptor, even of one that another process has sent.
    pub fn ask_kernel(fd: c_int) -> Option<Self> {
        let role = tag(fd).and_then(|tag| ROLES.into_iter().find(|role| Tag::of_role(*role) == tag));
        SOCKETS.learn(fd, role.is_some());
        role
    }

    /// Whether the socket stands in for a file in `/dev/infiniband`.
    pub fn is_device(self) -> bool {
        matches!(self, Self::Uverbs | Self::RdmaCm | Self::Umad)
    }
}

/// Carries the hints over to `copy`, the result of duplicating `original`.
pub fn copied(original: c_int, copy: c_int) -> c_int {
    if copy >= 0 && setting::in_fabric() {
        if Role::of(original).is_some() {
            SOCKETS.suspect(copy);
        }
        if DIRECTORIES.is_suspect(original) {
            DIRECTORIES.suspect(copy);
        }
    }
    copy
}
