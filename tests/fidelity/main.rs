//! What would break on a card breaks here.

mod misuse;
mod pages;
#[path = "../support/mod.rs"]
mod support;
