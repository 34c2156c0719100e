//! A node's sysfs and device trees, in the kernel's shape.

use std::io;
use std::path::Path;

use fabric::control::Traffic;
use fabric::topology::Node;

/// Writes `root/sys` and `root/dev` for a node.
pub fn render(_node: &Node, _root: &Path) -> io::Result<()> {
    Ok(())
}

/// Changes the trees in `root`, rendered from `old`, to show `new`. Readers never see a half-written file.
pub fn update(_old: &Node, _new: &Node, _root: &Path) -> io::Result<()> {
    Ok(())
}

/// Writes the counters of one port of the device at `device` in [`Node::devices`].
pub fn write_counters(_node: &Node, _device: usize, _port: u8, _traffic: Traffic, _root: &Path) -> io::Result<()> {
    Ok(())
}
