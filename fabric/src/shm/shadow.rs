//! Shadow memory: one byte for every eight of a process's, which says whether a transfer may touch them.
//!
//! AddressSanitizer keeps one, and under `--strict` the library keeps another in the same code: [`Marks`]. Both lie in
//! the process itself, so whoever executes a transfer reads them as it reads the process's other memory.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::marks::{self, Marks};
use super::{Loss, Span};

/// The bytes that one byte of shadow describes. A value from 1 to 7 says that only as many are addressable.
pub const GRANULE: u64 = 8;

/// AddressSanitizer's values for granules that are not addressable at all.
pub(super) const HEAP_REDZONE: u8 = 0xfa;
pub(super) const FREED: u8 = 0xfd;
pub(super) const POISONED_BY_HAND: u8 = 0xf7;
/// Only in [`Marks`]: the library has poisoned the granule itself, because a request owns it.
pub(super) const LENT: u8 = 0xe1;
/// Only in [`Marks`]: several requests have owned the granule at once.
pub(super) const SCRATCH: u8 = 0xe2;

/// The shadow that one read fetches.
const WINDOW: usize = 16 << 10;

/// What is wrong with memory that a transfer touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// The program has lost it since it was registered.
    Lost(Loss),
    /// The transfer's heap block ends after this many of its bytes.
    PastBlock(u64),
    /// AddressSanitizer has poisoned it with this value, after this many of the transfer's bytes.
    Poisoned(u8, u64),
}

impl std::fmt::Display for Flaw {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Lost(loss) => write!(f, "that memory was {loss} since it was registered"),
            Self::PastBlock(0) => write!(f, "that lies past the end of a heap block"),
            Self::PastBlock(good) => write!(f, "that runs past the end of its heap block, which has room for {good}"),
            Self::Poisoned(value, good) => {
                let reason = match value {
                    HEAP_REDZONE => "it lies past the end of its heap block",
                    FREED => "it was freed",
                    0xf1..=0xf3 => "it lies outside its variable on the stack",
                    0xf5 => "its function has returned",
                    0xf8 => "its variable is out of scope",
                    0xf9 => "it lies past the end of its global variable",
                    0xfc => "it lies past the size of its container",
                    _ => "the program did so",
                };
                write!(f, "AddressSanitizer has poisoned that memory from byte {good} on: {reason}")
            }
        }
    }
}

/// Where a process's shadows are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shadows {
    /// What AddressSanitizer adds to an eighth of an address.
    pub(super) sanitizer: Option<u64>,
    /// The address of the directory of its [`Marks`].
    marks: Option<u64>,
}

impl Shadows {
    /// This process's.
    pub fn own() -> Self {
        static SANITIZER: OnceLock<Option<u64>> = OnceLock::new();
        Self { sanitizer: *SANITIZER.get_or_init(find_sanitizer), marks: Marks::own().map(Marks::address) }
    }

    #[inline]
    pub fn is_any(self) -> bool {
        self.sanitizer.is_some() || self.marks.is_some()
    }

    /// Whether the process poisons the buffers that its requests own.
    #[inline]
    pub fn lends(self) -> bool {
        self.sanitizer.is_some() && self.marks.is_some()
    }

    /// The first flaw of `span`.
    ///
    /// # Safety
    /// These are this process's shadows, and `span` is or was its memory.
    pub unsafe fn inspect_own(self, span: Span) -> Option<Flaw> {
        self.inspect(span, |address, bytes| {
            for (place, byte) in (address..).zip(bytes) {
                // SAFETY: all such memory has a shadow. A `memcpy` would be the sanitizer's, which refuses to read it.
                *byte = unsafe { (place as *const u8).read_volatile() };
            }
            true
        })
    }

    /// Whether a word at this address says where a leaf of the marks is. Once it does, it never changes.
    pub(super) fn is_in_directory(self, address: u64) -> bool {
        self.marks.is_some_and(|directory| address.wrapping_sub(directory) < marks::DIRECTORY_SIZE)
    }

    /// The first flaw of `span`. `read` fills a buffer from an address of the process, and says whether it could.
    pub(super) fn inspect(self, span: Span, read: impl Fn(u64, &mut [u8]) -> bool) -> Option<Flaw> {
        let marks = |address, bytes: &mut [u8]| {
            let place = self.marks.and_then(|directory| marks::locate(directory, address, &read));
            place.is_some_and(|place| read(place, bytes))
        };
        let Some(offset) = self.sanitizer else {
            let (address, value) = first_poisoned(span, marks, |_, _| false)?;
            return Some(if value == FREED {
                Flaw::Lost(Loss::Freed)
            } else {
                Flaw::PastBlock(address - span.address)
            });
        };
        let shadow = |address, bytes: &mut [u8]| read(offset + address / GRANULE, bytes);
        // A loan is marked before its poison and unmarked after it, so poison that is there after no mark is not ours.
        let is_loan = |address, value| {
            let mut byte = [0];
            value == POISONED_BY_HAND
                && (marks(address, &mut byte) && byte == [LENT] || shadow(address, &mut byte) && byte == [0])
        };
        let (address, value) = first_poisoned(span, shadow, is_loan)?;
        Some(Flaw::Poisoned(value, address - span.address))
    }
}

/// The first byte of `span` that a shadow forbids, with the value that says why. A run of one value that is
/// `excused` at its start is passed over.
fn first_poisoned(
    span: Span,
    shadow: impl Fn(u64, &mut [u8]) -> bool,
    excused: impl Fn(u64, u8) -> bool,
) -> Option<(u64, u8)> {
    let (mut buffer, mut next, mut passing) = (Vec::new(), span.address - span.address % GRANULE, 0);
    while next < span.end() {
        // An aligned window lies in one leaf of the marks.
        let window = Span::between(next, (next | (WINDOW as u64 * GRANULE - 1)).saturating_add(1).min(span.end()));
        buffer.resize(window.length.div_ceil(GRANULE) as usize, 0);
        let known = if shadow(next, &mut buffer) { &buffer[..] } else { &[] };
        for (granule, &value) in (next..).step_by(GRANULE as usize).zip(known) {
            if value == 0 || value == passing || excused(granule, value) {
                passing = value;
            } else if u64::from(value) >= GRANULE {
                return Some((granule.max(span.address), value));
            } else if granule + u64::from(value) < span.end() {
                // The granule after a partial one says what kind of object ends here.
                let mut following = [HEAP_REDZONE];
                shadow(granule + GRANULE, &mut following);
                return Some(((granule + u64::from(value)).max(span.address), following[0]));
            }
        }
        next = window.end();
    }
    None
}

/// AddressSanitizer's shadow offset, if the program has its runtime.
fn find_sanitizer() -> Option<u64> {
    // Code that the sanitizer has instrumented faults when it reads the shadow.
    if cfg!(sanitized) {
        return None;
    }
    let (mut scale, mut offset) = (0usize, 0usize);
    // SAFETY: the name is a C string, and the runtime's function of that name fills two words.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"__asan_get_shadow_mapping".as_ptr());
        // The program's own next `dlerror` must not tell of this look-up.
        libc::dlerror();
        let function: Option<unsafe extern "C" fn(*mut usize, *mut usize)> = std::mem::transmute(symbol);
        function?(&mut scale, &mut offset);
    }
    (1 << scale == GRANULE).then_some(offset as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Inspects a range of a process whose sanitizer's shadow is `shadow`, from address 0 on.
    fn inspect(shadow: &[u8], address: u64, length: u64) -> Option<Flaw> {
        Shadows { sanitizer: Some(0), marks: None }.inspect(Span { address, length }, |place, bytes| {
            shadow.get(place as usize..place as usize + bytes.len()).map(|known| bytes.copy_from_slice(known)).is_some()
        })
    }

    #[test]
    fn a_block_that_ends_inside_a_granule_is_good_to_its_last_byte() {
        let shadow = [HEAP_REDZONE, 0, 0, 3, 0xf3];
        assert_eq!(inspect(&shadow, 8, 19), None);
        assert_eq!(inspect(&shadow, 8, 20), Some(Flaw::Poisoned(0xf3, 19)));
        assert_eq!(inspect(&shadow, 28, 1), Some(Flaw::Poisoned(0xf3, 0)));
        assert_eq!(inspect(&shadow, 7, 2), Some(Flaw::Poisoned(HEAP_REDZONE, 0)));
    }

    #[test]
    fn poison_is_found_beyond_the_first_window() {
        let mut shadow = vec![0; 3 * WINDOW];
        shadow[2 * WINDOW + 5] = FREED;
        let good = (2 * WINDOW as u64 + 5) * GRANULE - 3;
        assert_eq!(inspect(&shadow, 3, good), None);
        assert_eq!(inspect(&shadow, 3, good + 1), Some(Flaw::Poisoned(FREED, good)));
    }
}
