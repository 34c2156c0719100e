//! Preload isolation: a node made by the library alone.
//!
//! A shell keeps the fabric's variables after `fakeverbs down`, so everything here gives way to the host once the
//! fabric's directory is gone.

pub mod endpoint;
pub mod entrance;
pub mod identity;
pub mod ifreq;
pub mod listing;
pub mod netdev;
pub mod overlay;
mod ports;
pub mod sockets;
pub mod table;

use crate::ground::path::PathBuffer;
use crate::ground::setting;

/// Whether the library makes this process's node, and the fabric is still there.
pub fn is_active() -> bool {
    setting::preloading() && PathBuffer::in_node(b"").is_ok_and(|root| root.exists())
}
