//! The node's network interfaces: those of its sysfs tree, with the supervisor's addresses and routes.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;

use fabric::abi::interface::Interface;
use fabric::control::{Reply, Request};
use fabric::expect_reply;
use fabric::topology::InterfaceAddress;

use super::table;
use crate::edge::serve;
use crate::ground::path::PathBuffer;
use crate::membership;

/// The interfaces by their index, or `None` if the host's apply.
pub fn interfaces() -> Option<Vec<Interface>> {
    super::is_active().then(table::known)??;
    let read = || {
        let directories = std::fs::read_dir("/sys/class/net").ok()?.flatten();
        let mut interfaces: Vec<_> = directories.filter_map(|entry| read_interface(&entry.path())).collect();
        interfaces.sort_by_key(|interface| interface.index);
        let node = expect_reply!(membership::current()?.ask(&Request::Node).ok()?, Reply::Node).ok()?;
        for netdev in node.port_netdevs().chain([&node.management]) {
            if let Some(interface) = interfaces.iter_mut().find(|interface| interface.name == netdev.name) {
                interface.addresses.clone_from(&netdev.addresses);
                interface.routes.clone_from(&netdev.routes);
            }
        }
        Some(interfaces)
    };
    serve(|| Ok(read())).ok()?
}

/// Whether the node has an interface of this name that is not the host's too.
pub fn is_emulated(name: &[u8]) -> bool {
    let path = PathBuffer::in_node(b"/sys/class/net/");
    !matches!(name, b"" | b"lo") && path.is_ok_and(|mut path| path.push(name).is_ok() && path.exists())
}

fn read_interface(directory: &Path) -> Option<Interface> {
    let text = |name| std::fs::read_to_string(directory.join(name)).ok().map(|text| text.trim().to_owned());
    let octets = |name| -> Option<_> { text(name)?.split(':').map(|it| u8::from_str_radix(it, 16).ok()).collect() };
    let configured = c_int::from_str_radix(text("flags")?.strip_prefix("0x")?, 16).ok()?;
    let operational = if text("carrier")? == "1" { libc::IFF_RUNNING | libc::IFF_LOWER_UP } else { 0 };
    let loopback = [(Ipv4Addr::LOCALHOST.into(), 8), (Ipv6Addr::LOCALHOST.into(), 128)];
    let loopback = loopback.map(|(address, prefix_len)| InterfaceAddress { address, prefix_len });
    Some(Interface {
        name: directory.file_name()?.to_str()?.to_owned(),
        index: text("ifindex")?.parse().ok()?,
        flags: configured | operational,
        mtu: text("mtu")?.parse().ok()?,
        hardware_type: text("type")?.parse().ok()?,
        hardware_address: octets("address")?,
        hardware_broadcast: octets("broadcast")?,
        addresses: if configured & libc::IFF_LOOPBACK == 0 { Vec::new() } else { loopback.into() },
        routes: Vec::new(),
    })
}
