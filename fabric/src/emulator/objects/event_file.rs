//! A file of events, from which those of a destroyed object can be taken back at a cost that the others don't raise.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::emulator::environment::Pipe;

/// A pipe takes this much whole or not at all, so no record is ever split.
const PAGE: usize = 4096;

/// Room for the longest record. Each starts with the cookie of its object.
type Record = [u8; 16];

#[derive(Default)]
struct Counts {
    /// The records that were ever written and not taken back, read or not.
    written: u32,
    waiting: u32,
}

pub struct EventFile {
    pipe: Box<dyn Pipe>,
    record_size: usize,
    /// The records that are not in the pipe yet.
    backlog: VecDeque<Record>,
    counts: FxHashMap<u64, Counts>,
    /// How many of each cookie's oldest records in the backlog are withdrawn. A later object may have the same cookie.
    withdrawn: FxHashMap<u64, u32>,
    withdrawn_total: usize,
    /// Whether records were taken back since the last flush. A full pipe would make each further withdrawal slow.
    is_shrinking: bool,
}

fn cookie_of(record: &Record) -> u64 {
    u64::from_ne_bytes(std::array::from_fn(|index| record[index]))
}

fn padded(bytes: &[u8]) -> Record {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

impl EventFile {
    pub fn new(pipe: Box<dyn Pipe>, record_size: usize) -> Self {
        let (backlog, counts, withdrawn) = Default::default();
        Self { pipe, record_size, backlog, counts, withdrawn, withdrawn_total: 0, is_shrinking: false }
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_unread(&self) -> bool {
        !self.pipe.is_empty()
    }

    pub fn has_reader(&self) -> bool {
        self.pipe.has_reader()
    }

    pub fn send(&mut self, bytes: &[u8]) {
        let record = padded(bytes);
        self.counts.entry(cookie_of(&record)).or_default().waiting += 1;
        self.backlog.push_back(record);
        self.write_page();
    }

    /// Fills the pipe from the backlog. True if anything went in.
    pub fn flush(&mut self) -> bool {
        if std::mem::take(&mut self.is_shrinking) {
            return self.pipe.is_empty() && self.write_page();
        }
        std::iter::repeat_with(|| self.write_page()).take_while(|written| *written).count() != 0
    }

    fn write_page(&mut self) -> bool {
        let mut page = Vec::new();
        while page.len() < PAGE / self.record_size
            && let Some(record) = self.backlog.pop_front()
        {
            if !self.take_withdrawn(&record) {
                page.push(record);
            }
        }
        let bytes: Vec<u8> = page.iter().flat_map(|record| &record[..self.record_size]).copied().collect();
        if bytes.is_empty() || !self.pipe.write(&bytes) {
            page.into_iter().rev().for_each(|record| self.backlog.push_front(record));
            return false;
        }
        for record in &page {
            let counts = self.counts.entry(cookie_of(record)).or_default();
            counts.waiting -= 1;
            counts.written = counts.written.wrapping_add(1);
        }
        true
    }

    /// Whether a record that has just left the backlog is to be dropped.
    fn take_withdrawn(&mut self, record: &Record) -> bool {
        let Some(count) = self.withdrawn.get_mut(&cookie_of(record)) else { return false };
        *count -= 1;
        if *count == 0 {
            self.withdrawn.remove(&cookie_of(record));
        }
        self.withdrawn_total -= 1;
        true
    }

    /// Takes back the unread records of an object that is going away, and gives the number that were read.
    ///
    /// That empties the pipe. Only a page goes back at once, so that the next object finds little to take out.
    pub fn withdraw(&mut self, cookie: u64) -> u32 {
        if self.counts.get(&cookie).is_some_and(|counts| counts.written != 0) {
            self.is_shrinking = true;
            for record in self.pipe.take_back().chunks_exact(self.record_size).rev().map(padded) {
                let counts = self.counts.entry(cookie_of(&record)).or_default();
                counts.waiting += 1;
                counts.written = counts.written.wrapping_sub(1);
                self.backlog.push_front(record);
            }
        }
        let Some(Counts { written, waiting }) = self.counts.remove(&cookie) else { return 0 };
        if waiting != 0 {
            *self.withdrawn.entry(cookie).or_default() += waiting;
            self.withdrawn_total += waiting as usize;
        }
        if self.withdrawn_total > self.backlog.len() / 2 {
            let backlog = std::mem::take(&mut self.backlog);
            self.backlog = backlog.into_iter().filter(|record| !self.take_withdrawn(record)).collect();
        }
        self.write_page();
        written
    }
}
