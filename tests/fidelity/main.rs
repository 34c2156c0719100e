//! What would break on a card breaks here.

mod chaos;
mod misuse;
mod models;
mod pages;
mod pcap;
#[path = "../support/mod.rs"]
mod support;
