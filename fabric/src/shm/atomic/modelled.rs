//! Atomics that have the layout of the standard ones, and that hand each access to loom while a model runs.
//!
//! So the models run the real queues in a real arena. Each address stands for one of loom's words, which starts at
//! zero as an arena does. Loom takes `SeqCst` accesses for acquire and release alone, so here a full fence follows each
//! such write, as it does on x86. A `SeqCst` load that became `Acquire` would go unnoticed.

use std::cell::RefCell;
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, SeqCst};
use std::sync::{Arc, atomic};

/// The words of each size that one execution can touch.
const WORDS: usize = 48;

/// A kind of access.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Load,
    Store,
    Update,
    Fence,
}

/// Makes one kind of access relaxed, throughout the source file whose name ends so.
pub type Weakening = (&'static str, Access);

/// Loom's words must exist before the threads that share them, and get their addresses on first use.
struct Pool<T> {
    words: Vec<Rc<T>>,
    addresses: Vec<usize>,
}

impl<T: Default> Pool<T> {
    fn new() -> Self {
        Self { words: (0..WORDS).map(|_| Rc::default()).collect(), addresses: Vec::new() }
    }

    fn at(&mut self, address: usize) -> Rc<T> {
        let index = self.addresses.iter().position(|known| *known == address).unwrap_or_else(|| {
            self.addresses.push(address);
            self.addresses.len() - 1
        });
        Rc::clone(&self.words[index])
    }
}

struct Execution {
    weakening: Option<Weakening>,
    narrow: Pool<loom::sync::atomic::AtomicU32>,
    wide: Pool<loom::sync::atomic::AtomicU64>,
}

thread_local! {
    /// Loom runs all the threads of a model on the test's own.
    static EXECUTION: RefCell<Option<Execution>> = const { RefCell::new(None) };
}

/// Whether `model` gives true in every execution.
pub fn always(weakening: Option<Weakening>, model: impl Fn() -> bool + Send + Sync + 'static) -> bool {
    let has_failed = Arc::new(atomic::AtomicBool::new(false));
    let verdict = Arc::clone(&has_failed);
    loom::model::Builder::new().check(move || {
        EXECUTION.set(Some(Execution { weakening, narrow: Pool::new(), wide: Pool::new() }));
        has_failed.fetch_or(!model(), Relaxed);
        EXECUTION.set(None);
    });
    !verdict.load(Relaxed)
}

/// The ordering that an access has in this execution, if a model runs.
#[track_caller]
fn in_model(access: Access, order: Ordering) -> Option<Ordering> {
    let file = Location::caller().file();
    let is_weakened = |(end, kind): Weakening| kind == access && file.ends_with(end);
    EXECUTION.with_borrow(|it| Some(if it.as_ref()?.weakening.is_some_and(is_weakened) { Relaxed } else { order }))
}

fn after_write(order: Ordering) {
    if order == SeqCst {
        loom::sync::atomic::fence(SeqCst);
    }
}

#[track_caller]
pub fn fence(order: Ordering) {
    match in_model(Access::Fence, order) {
        None => atomic::fence(order),
        Some(Relaxed) => {}
        Some(order) => loom::sync::atomic::fence(order),
    }
}

macro_rules! modelled {
    ($name:ident, $value:ty, $pool:ident: $($update:ident),+) => {
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name(atomic::$name);

        impl $name {
            #[track_caller]
            fn twin(&self, access: Access, order: Ordering) -> Option<(Rc<loom::sync::atomic::$name>, Ordering)> {
                let (order, address) = (in_model(access, order)?, self.as_ptr().addr());
                EXECUTION.with_borrow_mut(|execution| Some((execution.as_mut()?.$pool.at(address), order)))
            }

            pub fn as_ptr(&self) -> *mut $value {
                self.0.as_ptr()
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $value {
                self.twin(Access::Load, order).map_or_else(|| self.0.load(order), |(twin, order)| twin.load(order))
            }

            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                let Some((twin, order)) = self.twin(Access::Store, order) else { return self.0.store(value, order) };
                twin.store(value, order);
                after_write(order);
            }

            #[track_caller]
            pub fn compare_exchange(
                &self,
                old: $value,
                new: $value,
                order: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                let Some((twin, order)) = self.twin(Access::Update, order) else {
                    return self.0.compare_exchange(old, new, order, failure);
                };
                let failure = if order == Relaxed || failure == Relaxed { Relaxed } else { Acquire };
                twin.compare_exchange(old, new, order, failure).inspect(|_| after_write(order))
            }

            $(#[track_caller]
            pub fn $update(&self, value: $value, order: Ordering) -> $value {
                let Some((twin, order)) = self.twin(Access::Update, order) else { return self.0.$update(value, order) };
                let old = twin.$update(value, order);
                after_write(order);
                old
            })+
        }
    };
}

modelled!(AtomicU32, u32, narrow: swap);
modelled!(AtomicU64, u64, wide: swap, fetch_add, fetch_and, fetch_or, fetch_max);

impl AtomicU64 {
    #[track_caller]
    pub fn fetch_update(
        &self,
        order: Ordering,
        failure: Ordering,
        mut change: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        let mut old = self.load(failure);
        while let Some(new) = change(old) {
            match self.compare_exchange(old, new, order, failure) {
                Ok(old) => return Ok(old),
                Err(seen) => old = seen,
            }
        }
        Err(old)
    }
}
