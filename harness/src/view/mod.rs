//! `fakeverbs view`: a trace as a page with a sequence chart, or in Chrome's trace format.
//!
//! [`Trace::parse`] reads the file. `links` works out what a line doesn't say by itself: where a request went, and
//! which completion ended it. `chart` turns events into rows, which `svg` draws and `page` stores for its script.

mod chart;
mod chrome;
mod links;
mod page;
mod svg;
#[cfg(test)]
mod tests;
mod trace;

pub use chrome::write_chrome_json;
pub use page::write_page;
pub use trace::{Trace, TraceError};
