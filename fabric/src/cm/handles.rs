//! A table that names its entries by the lowest free number, since librdmacm indexes an array with them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Handle;

pub struct Handles<T> {
    slots: Vec<Option<T>>,
    free: BinaryHeap<Reverse<Handle>>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: BinaryHeap::new() }
    }
}

impl<T> Handles<T> {
    /// How many entries librdmacm can index.
    pub const CAPACITY: usize = 1 << 16;

    pub fn is_full(&self) -> bool {
        self.free.is_empty() && self.slots.len() >= Self::CAPACITY
    }

    pub fn insert(&mut self, entry: T) -> Handle {
        if let Some(Reverse(handle)) = self.free.pop() {
            self.slots[handle as usize] = Some(entry);
            return handle;
        }
        self.slots.push(Some(entry));
        (self.slots.len() - 1) as Handle
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.slots.get_mut(handle as usize)?.as_mut()
    }

    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        let entry = self.slots.get_mut(handle as usize)?.take()?;
        self.free.push(Reverse(handle));
        Some(entry)
    }
}
