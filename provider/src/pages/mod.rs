//! Pinned pages: a key reaches the pages that were registered, whatever the program does with their addresses.
//!
//! Nothing happens until the program is about to lose such pages. Then the hook holds the region's requests back,
//! moves the pages aside within the process, lets the call go ahead, and tells the supervisor where they went.

pub mod blocks;
pub mod chunk;
mod departure;
pub mod heap;
mod keepsake;
pub mod maps;
mod parking;
mod pin;
mod private_heap;
mod record;
pub mod unmapping;

use fabric::shm::{Span, page_size};
pub use pin::{Pin, forget_context, report_touch};

fn round_up(address: u64) -> u64 {
    address.checked_next_multiple_of(page_size()).unwrap_or(u64::MAX)
}

/// The pages that `span` touches.
pub fn pages_of(span: Span) -> Span {
    Span::between(span.address - span.address % page_size(), round_up(span.end()))
}
