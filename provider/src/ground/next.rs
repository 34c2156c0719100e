//! Finds the definition that a hook hides.
//!
//! `dlsym(RTLD_NEXT)` would do, but it takes the loader's lock, may allocate and clears `dlerror`; calling it for
//! every hook at load time would tax every process. The objects from this library to libc were all loaded at start-up
//! and never go away, so their symbol tables can be read at any moment.

use std::ffi::c_char;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::Elf64_Sym;

use super::{bytes, old_stat};

const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const DT_VERSYM: i64 = 0x6fff_fff0;
const STT_GNU_IFUNC: u8 = 10;
const VERSYM_HIDDEN: u16 = 0x8000;

/// An indirect function's resolver. On aarch64 and RISC-V it takes the processor's capabilities; what follows those
/// may be null.
type Resolver = extern "C" fn(u64, usize, usize) -> usize;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// The public start of `struct link_map`.
#[repr(C)]
struct Object {
    base: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: *const Object,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct LoaderState {
    version: i32,
    first: *const Object,
}

unsafe extern "C" {
    static _r_debug: LoaderState;
    static _DYNAMIC: Dynamic;
}

/// A function of a later object, looked up at its first use.
pub struct Symbol {
    name: &'static str,
    address: AtomicUsize,
    /// Whether the search goes on behind libc.
    passes_libc: bool,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0), passes_libc: false }
    }

    /// A function that this library is linked against, so that the search ends before any object that can go away.
    pub const fn of_any_library(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0), passes_libc: true }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether no other library stands between this one and libc's definition.
    pub fn is_libcs(&self) -> bool {
        let libcs = objects(false).find(|object| object.is_libc()).and_then(|libc| libc.find(self.name.as_bytes()));
        libcs.is_some() && libcs == self.address()
    }

    /// Whether the program, or a library before this one, has a definition of its own.
    pub fn is_defined_earlier(&self) -> bool {
        objects(false).take_while(|object| !object.is_own()).any(|object| object.find(self.name.as_bytes()).is_some())
    }

    /// The function's address, unless this libc is too old to have it.
    #[inline]
    pub fn address(&self) -> Option<usize> {
        match self.address.load(Ordering::Relaxed) {
            0 => self.resolve(),
            address => Some(address),
        }
    }

    #[cold]
    fn resolve(&self) -> Option<usize> {
        // A library that is not preloaded comes after libc, and hides it only from its own calls.
        let later = objects(self.passes_libc).skip_while(|object| !object.is_own() && !object.is_libc());
        let found = later.filter(|object| !object.is_own()).find_map(|object| object.find(self.name.as_bytes()));
        let address = found.or_else(|| old_stat::substitute(self.name))?;
        self.address.store(address, Ordering::Relaxed);
        Some(address)
    }
}

/// The loaded objects in the order of their precedence, up to libc or past it.
fn objects(passes_libc: bool) -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader keeps its list valid, and a walk ends before any object that can be unloaded.
    unsafe {
        let following =
            move |object: &&Object| if object.is_libc() && !passes_libc { None } else { object.next.as_ref() };
        std::iter::successors(_r_debug.first.as_ref(), following)
    }
}

impl Object {
    fn is_own(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    fn is_libc(&self) -> bool {
        // SAFETY: the loader gives every object a name.
        unsafe { bytes(self.name) }.ends_with(b"/libc.so.6")
    }

    /// The table that an entry of the dynamic section points to.
    fn table<T>(&self, tag: i64) -> Option<*const T> {
        // SAFETY: a loaded object's dynamic section is mapped, and ends with a zero tag.
        let entries = (0..).map(|index| unsafe { &*self.dynamic.add(index) });
        let value = entries.take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag)?.value;
        // The loader relocates these entries only where the section is writable.
        Some(if value < self.base { self.base + value } else { value } as *const T)
    }

    /// The indices of the symbols that may have this name.
    fn candidates(&self, name: &[u8]) -> Option<std::ops::Range<usize>> {
        // SAFETY: the loader relies on the same layout of the two kinds of hash table.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                return Some(0..*self.table::<u32>(DT_HASH)?.add(1) as usize);
            };
            let [bucket_count, first_hashed, filter_words] = table.cast::<[u32; 3]>().read().map(|word| word as usize);
            let hash = name.iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(u32::from(*byte)));
            let buckets = table.add(4 + 2 * filter_words);
            let start = *buckets.add((hash as usize).checked_rem(bucket_count)?) as usize;
            let chain = buckets.add(bucket_count + start.checked_sub(first_hashed).filter(|_| start != 0)?);
            Some(start..start + 1 + (0..).take_while(|index| *chain.add(*index) & 1 == 0).count())
        }
    }

    /// The default version of a function, or else one that is kept only for old programs, like `__xstat`.
    fn find(&self, name: &[u8]) -> Option<usize> {
        let (symbols, strings) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the hash table holds indices of the symbol and version tables, and an indirect function's value
        // is its resolver.
        unsafe {
            let definitions = self.candidates(name)?.filter(|index| {
                let symbol = &*symbols.add(*index);
                symbol.st_shndx != 0 && bytes(strings.add(symbol.st_name as usize)) == name
            });
            let index = definitions.min_by_key(|index| versions.map(|table| *table.add(*index) & VERSYM_HIDDEN))?;
            let symbol = &*symbols.add(index);
            let address = self.base + symbol.st_value as usize;
            Some(match symbol.st_info & 0xf {
                STT_GNU_IFUNC => std::mem::transmute::<usize, Resolver>(address)(libc::getauxval(libc::AT_HWCAP), 0, 0),
                _ => address,
            })
        }
    }
}

/// A function of the loaded library whose file's name starts with `stem`, even if that was loaded with `RTLD_LOCAL`.
pub fn in_library(stem: &[u8], function: &std::ffi::CStr) -> Option<usize> {
    type Search<'a> = (&'a [u8], Option<std::ffi::CString>);
    unsafe extern "C" fn look(info: *mut libc::dl_phdr_info, _: usize, search: *mut libc::c_void) -> libc::c_int {
        // SAFETY: the loader describes a live object, and passes on the pointer that it was given.
        let (path, (stem, found)) =
            unsafe { (std::ffi::CStr::from_ptr((*info).dlpi_name), &mut *search.cast::<Search<'_>>()) };
        let name = path.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        *found = name.starts_with(stem).then(|| path.into());
        found.is_some().into()
    }
    let mut search: Search<'_> = (stem, None);
    // SAFETY: the callback gets what it expects, and the library stays loaded while its caller has one of its objects.
    super::keeping_errno(|| unsafe {
        libc::dl_iterate_phdr(Some(look), (&raw mut search).cast());
        let library =
            std::ptr::NonNull::new(libc::dlopen(search.1.take()?.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let address = libc::dlsym(library.as_ptr(), function.as_ptr()) as usize;
        libc::dlclose(library.as_ptr());
        (address != 0).then_some(address)
    })
}
