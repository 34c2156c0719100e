//! libc's lists of interfaces and addresses. They are allocated as glibc's are, so that its functions free them.

use std::ffi::{c_char, c_int, c_uint};

use fabric::abi::interface::{Interface, netmask};

use super::interpose;
use crate::ground::{bytes, copy_out, fail, fill};
use crate::preload::endpoint::{Endpoint, RawEndpoint};
use crate::preload::netdev::interfaces;

/// `sockaddr_ll` with room for an IPoIB address, as glibc has it.
#[repr(C)]
#[derive(Clone, Copy)]
struct LinkAddress {
    family: u16,
    protocol: u16,
    ifindex: u32,
    hardware_type: u16,
    packet_type: u8,
    length: u8,
    address: [u8; 24],
}

/// A member of the list, with all that it points to.
#[repr(C)]
struct Member {
    header: libc::ifaddrs,
    name: [c_char; libc::IFNAMSIZ],
    link: [LinkAddress; 2],
    ip: [RawEndpoint; 3],
}

impl Member {
    fn describe(&mut self, interface: &Interface) {
        fill(&mut self.name, interface.name.bytes());
        (self.header.ifa_name, self.header.ifa_flags) = (self.name.as_mut_ptr(), interface.flags as c_uint);
    }

    fn describe_link(&mut self, interface: &Interface) {
        self.describe(interface);
        for (link, octets) in self.link.iter_mut().zip([&interface.hardware_address, &interface.hardware_broadcast]) {
            (link.family, link.ifindex) = (libc::AF_PACKET as u16, interface.index);
            (link.hardware_type, link.length) = (interface.hardware_type, octets.len() as u8);
            link.address.iter_mut().zip(octets).for_each(|(slot, octet)| *slot = *octet);
        }
        (self.header.ifa_addr, self.header.ifa_ifu) = ((&raw mut self.link[0]).cast(), (&raw mut self.link[1]).cast());
    }

    fn describe_address(&mut self, interface: &Interface, assigned: fabric::topology::InterfaceAddress) {
        self.describe(interface);
        // Loopback has its own address in place of a broadcast.
        let other = interface.broadcast(assigned).or(Some(assigned.address).filter(|ip| ip.is_ipv4()));
        let pointers = [&mut self.header.ifa_addr, &mut self.header.ifa_netmask, &mut self.header.ifa_ifu];
        let values = [Some(assigned.address), Some(netmask(assigned)), other];
        for ((pointer, slot), ip) in pointers.into_iter().zip(&mut self.ip).zip(values.into_iter().flatten()) {
            *slot = Endpoint::of_interface(ip, interface.index).raw();
            *pointer = slot.as_ptr().cast_mut();
        }
    }
}

/// The list in the kernel's order: links, then IPv4 addresses, then IPv6 ones. It is one allocation.
fn list(interfaces: &[Interface]) -> *mut libc::ifaddrs {
    let mut addresses: Vec<_> =
        interfaces.iter().flat_map(|it| it.addresses.iter().map(move |assigned| (it, *assigned))).collect();
    addresses.sort_by_key(|(_, assigned)| assigned.address.is_ipv6());
    let count = interfaces.len() + addresses.len();
    // SAFETY: the allocation has room for `count` members, and zeros are a valid one.
    unsafe {
        let first = libc::calloc(count.max(1), size_of::<Member>()).cast::<Member>();
        for index in (0..count).take_while(|_| !first.is_null()) {
            let member = &mut *first.add(index);
            match index.checked_sub(interfaces.len()) {
                None => member.describe_link(&interfaces[index]),
                Some(index) => member.describe_address(addresses[index].0, addresses[index].1),
            }
            if index + 1 < count {
                member.header.ifa_next = first.add(index + 1).cast();
            }
        }
        first.cast()
    }
}

/// The array of `if_nameindex`, in which each name is an allocation of its own.
fn names(interfaces: &[Interface]) -> *mut libc::if_nameindex {
    // SAFETY: the array has room for each interface and a last entry of zeros.
    unsafe {
        let array = libc::calloc(interfaces.len() + 1, size_of::<libc::if_nameindex>()).cast::<libc::if_nameindex>();
        for (position, interface) in interfaces.iter().enumerate().take_while(|_| !array.is_null()) {
            let if_name = libc::strndup(interface.name.as_ptr().cast(), interface.name.len());
            if if_name.is_null() {
                libc::if_freenameindex(array);
                return fail(libc::ENOBUFS);
            }
            array.add(position).write(libc::if_nameindex { if_index: interface.index, if_name });
        }
        array
    }
}

interpose! {
    fn getifaddrs(result: *mut *mut libc::ifaddrs) -> c_int = |next| {
        let Some(interfaces) = interfaces() else { return next(result) };
        result.write(list(&interfaces));
        if result.read().is_null() { -1 } else { 0 }
    };
    fn if_nameindex() -> *mut libc::if_nameindex = |next| interfaces().map_or_else(|| next(), |all| names(&all));
    fn if_nametoindex(name: *const c_char) -> c_uint = |next| {
        let Some(interfaces) = interfaces() else { return next(name) };
        let found = interfaces.iter().find(|interface| interface.name.as_bytes() == bytes(name));
        found.map_or_else(|| fail(libc::ENODEV), |interface| interface.index)
    };
    fn if_indextoname(index: c_uint, name: *mut c_char) -> *mut c_char = |next| {
        let Some(interfaces) = interfaces() else { return next(index, name) };
        match interfaces.iter().find(|interface| interface.index == index) {
            Some(interface) => copy_out(interface.name.as_bytes(), name, libc::IFNAMSIZ, libc::ERANGE),
            None => fail(libc::ENXIO),
        }
    };
}
