//! What only a running host can tell: its name, addresses and memlock limit, and how its devices answer verbs.

use std::fs::File;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::process::{Command, Stdio};

use fabric::topology::{Cdev, InterfaceAddress};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;

use super::devinfo;
use super::host::{Host, Port};
use crate::probe;
use crate::rtnetlink::Routing;

/// Adds to a host that was read from `/sys`.
pub fn complete(host: &mut Host, prober: Command) {
    host.name = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
    host.memlock = crate::memlock::of_this_process(probe::current_node().ok().flatten().as_ref());
    add_tags_and_routes(host);
    add_addresses(host);
    for device in &mut host.devices {
        device.cdev = Some(device.uverbs.map_or(Cdev::Missing, |uverbs| cdev(uverbs.number)));
    }
    match probe::ask(prober) {
        Ok(listed) => add_verbs(host, &listed),
        Err(cause) => host.notes.push(format!("libibverbs can't say which devices have a provider: {cause:?}")),
    }
}

fn cdev(number: u32) -> Cdev {
    match File::options().read(true).write(true).open(format!("/dev/infiniband/uverbs{number}")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Cdev::Missing,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Cdev::Denied,
        _ => Cdev::Present,
    }
}

fn add_verbs(host: &mut Host, listed: &[probe::Listed]) {
    // libibverbs passes over a device without a file, whether or not it has a provider.
    for device in host.devices.iter_mut().filter(|device| device.cdev != Some(Cdev::Missing)) {
        let entry = listed.iter().find(|entry| entry.name == device.name);
        device.has_provider = Some(entry.is_some());
        for port in &mut device.ports {
            port.grh_required = entry.is_some_and(|entry| entry.grh_ports.contains(&port.number));
        }
    }
    // One run a device, since ibv_devinfo stops at the first that fails.
    for entry in listed.iter().filter(|entry| entry.open_error.is_none()) {
        let output = Command::new("ibv_devinfo").args(["-v", "-d", &entry.name]).stdin(Stdio::null()).output();
        match output {
            Ok(output) => _ = devinfo::complete(&String::from_utf8_lossy(&output.stdout), host),
            Err(error) => return host.notes.push(format!("ibv_devinfo, which knows the limits, didn't run: {error}")),
        }
    }
}

fn add_tags_and_routes(host: &mut Host) {
    let interfaces = match Routing::open().and_then(|routing| routing.interfaces()) {
        Ok(interfaces) => interfaces,
        Err(errno) => return host.notes.push(format!("left out the routes, which netlink doesn't give: {errno}")),
    };
    let ports = host.devices.iter_mut().flat_map(|device| &mut device.ports);
    for netdev in ports.flat_map(Port::netdevs_mut) {
        let Some(found) = interfaces.iter().find(|it| it.netdev.name == netdev.name) else { continue };
        netdev.routes.clone_from(&found.netdev.routes);
        if netdev.vlan.is_some() && found.netdev.vlan.is_some() {
            (netdev.vlan, netdev.has_guessed_tag) = (found.netdev.vlan, false);
        }
        if found.has_other_routes {
            host.notes
                .push(format!("left out the routes of {} with several next hops or in other tables", netdev.name));
        }
    }
}

fn add_addresses(host: &mut Host) {
    let all = interface_addresses();
    for netdev in host.devices.iter_mut().flat_map(|device| &mut device.ports).flat_map(Port::netdevs_mut) {
        netdev.addresses = all.iter().filter(|(name, _)| *name == netdev.name).map(|(_, address)| *address).collect();
    }
    host.add_gid_addresses(&all.into_iter().map(|(_, address)| address).collect::<Vec<_>>());
}

/// Every IP address of this host, with its interface. That of an alias, labelled like `eth1:0`, is `eth1`.
pub fn interface_addresses() -> Vec<(String, InterfaceAddress)> {
    let ip = |address: SockaddrStorage| -> Option<IpAddr> {
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    };
    let entries = getifaddrs().into_iter().flatten().filter_map(|entry| {
        let prefix_len = match ip(entry.netmask?)? {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        let address = InterfaceAddress { address: ip(entry.address?)?, prefix_len: prefix_len as u8 };
        Some((entry.interface_name.split(':').next()?.to_owned(), address))
    });
    entries.collect()
}
