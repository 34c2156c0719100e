//! Ethernet as data centres run it: routers, VLANs, netdevs that change, and the tools that watch a host.

mod changes;
mod operators;
mod routing;
#[path = "../support/mod.rs"]
mod support;
