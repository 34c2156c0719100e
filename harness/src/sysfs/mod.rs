//! A node's sysfs and device trees, in the kernel's shape.

mod net;
mod pci;
mod rdma;
#[cfg(test)]
mod tests;
mod tree;

use std::io;
use std::path::Path;

use fabric::topology::{Cdev, Node};

pub(crate) use pci::LINK_SPEEDS;
pub use rdma::{CounterFile, counter_files};
use tree::Tree;

/// Writes `root/sys` and `root/dev` for a node.
///
/// # Errors
/// If a file can't be written, or is there already. The error names it.
pub fn render(node: &Node, root: &Path) -> io::Result<()> {
    render_sys(node, &root.join("sys"))?;
    dev(node).write(&root.join("dev"))
}

/// Writes a node's sysfs tree alone, with `directory` in the place of `/sys`.
///
/// # Errors
/// As for [`render`].
pub fn render_sys(node: &Node, directory: &Path) -> io::Result<()> {
    sys(node).write(directory)
}

/// Changes the trees in `root`, rendered from `old`, to show `new`. Readers never see a half-written file.
///
/// # Errors
/// If a file can't be written. The error names it.
pub fn update(old: &Node, new: &Node, root: &Path) -> io::Result<()> {
    if old == new {
        return Ok(());
    }
    dev(new).write_over(&dev(old), &root.join("dev"))?;
    sys(new).write_over(&sys(old), &root.join("sys"))
}

/// Changes the trees in `root` to show `new`, after updates between `states` that failed part of the way.
///
/// # Errors
/// As for [`update`].
pub fn restore(states: &[Node], new: &Node, root: &Path) -> io::Result<()> {
    for (name, tree_of) in [("dev", dev as fn(&Node) -> Tree), ("sys", sys)] {
        let root = root.join(name);
        let found = Tree::found(states.iter().chain([new]).map(tree_of), &root)?;
        tree_of(new).write_over(&found, &root)?;
    }
    Ok(())
}

/// Writes the counters of one port of the device at `device` in [`Node::devices`]. A removed device has none.
///
/// # Errors
/// If a file can't be written. The error names it.
pub fn write_counters(
    node: &Node,
    device: usize,
    port: u8,
    mut files: impl Iterator<Item = CounterFile>,
    root: &Path,
) -> io::Result<()> {
    let Some(device) = node.devices.get(device).filter(|device| device.present) else { return Ok(()) };
    let port = root.join("sys").join(rdma::port_directory(device, port));
    files.try_for_each(|(group, name, value)| {
        tree::refresh(&port.join(group).join(name), format!("{value}\n").as_bytes())
    })
}

fn sys(node: &Node) -> Tree {
    let mut tree = Tree::default();
    pci::add(&mut tree, node);
    net::add(&mut tree, node);
    rdma::add(&mut tree, node);
    tree
}

/// Programs only check that these are character devices: the library answers their `open`.
fn dev(node: &Node) -> Tree {
    let mut tree = Tree::default();
    tree.at("infiniband").foreign_link("rdma_cm", "/dev/null");
    for (index, device) in node.devices.iter().enumerate() {
        if device.present && device.cdev != Cdev::Missing {
            tree.at("infiniband").foreign_link(format_args!("uverbs{index}"), "/dev/null");
        }
    }
    for (name, device, _) in rdma::management_files(node) {
        if device.cdev != Cdev::Missing {
            tree.at("infiniband").foreign_link(name, "/dev/null");
        }
    }
    tree
}
