//! Enters regions in the record, and takes them out.

use std::sync::Arc;

use fabric::address::Key;
use fabric::client::Context;
use fabric::pins::PinId;
use fabric::shm::{Marks, Span};

use super::heap;
use super::record::{self, Region};

/// A region's entry in the record, for as long as it lives.
pub struct Pin(PinId);

impl Pin {
    pub fn new(context: &Arc<Context>, key: Key, span: Span) -> Self {
        let id = record::new_id();
        let region = Region { context: Arc::clone(context), key, parked: Vec::new(), keepsake: None };
        record::with(|regions| {
            regions.insert(id, span, region);
            heap::watch(regions);
        });
        Marks::own().inspect(|marks| marks.registered(span));
        Self(id)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        record::with(|regions| {
            regions.remove(self.0);
            heap::watch(regions);
        });
    }
}

/// Forgets the regions that a program left in a device that it has closed.
pub fn forget_context(context: &Arc<Context>) {
    record::with(|regions| {
        let left = regions.iter().filter(|(_, _, region)| Arc::ptr_eq(&region.context, context));
        left.map(|(id, ..)| id).collect::<Vec<_>>().into_iter().for_each(|id| _ = regions.remove(id));
        heap::watch(regions);
    });
}

/// Reports the program's touch of `address`, if that is registered and a request owns it.
pub fn report_touch(address: u64) {
    let context = record::with(|regions| {
        let (id, _) = regions.within(Span { address, length: 1 }).next()?;
        regions.get_mut(id).map(|(_, region)| Arc::clone(&region.context))
    });
    context.flatten().inspect(|context| context.report_touch(address));
}
