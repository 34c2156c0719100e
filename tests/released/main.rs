//! The two promises of docs/compatibility.md, kept to the users of the first release.

mod api;
mod stored;
#[path = "../support/mod.rs"]
mod support;
