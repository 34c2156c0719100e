//! The `ioctl`s of netdevice(7).

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::net::{IpAddr, Ipv4Addr};

use fabric::abi::interface::{Interface, QUEUE_LENGTH, netmask};
use libc::{ifconf, ifreq};

use super::endpoint::{Endpoint, option};
use super::netdev;
use crate::ground::{fail, fill, setting};

/// The requests about routes, interfaces and neighbours. None may reach the host's interface of the same name.
const REQUESTS: std::ops::RangeInclusive<c_ulong> = libc::SIOCADDRT..=0x89ff;

/// Answers an `ioctl`, unless it is the kernel's to answer.
///
/// # Safety
/// The arguments are those of a call to `ioctl`.
#[inline]
pub unsafe fn answer(fd: c_int, request: c_ulong, argument: *mut c_void) -> Option<c_int> {
    let is_about_socket = matches!(request, libc::SIOCOUTQNSD | libc::SIOCGSKNS);
    if !REQUESTS.contains(&request) || is_about_socket || !setting::preloading() || argument.is_null() {
        return None;
    }
    let interfaces = (option(fd, libc::SOL_SOCKET, libc::SO_TYPE) != 0).then(netdev::interfaces)??;
    // SAFETY: the request says what the argument points to.
    let result = unsafe {
        match request {
            libc::SIOCGIFCONF => return Some(configuration(&interfaces, &mut *argument.cast())),
            _ => query(&interfaces, request, argument.cast()),
        }
    };
    Some(result.map_or_else(fail, |()| 0))
}

fn socket_address(ip: IpAddr) -> libc::sockaddr {
    // SAFETY: an IPv4 address has the size of a `sockaddr`.
    unsafe { Endpoint::of_interface(ip, 0).raw().as_ptr().read() }
}

/// # Safety
/// The buffer in `list` is null or has the length given.
unsafe fn configuration(interfaces: &[Interface], list: &mut ifconf) -> c_int {
    let all = interfaces.iter().flat_map(|it| it.ipv4_addresses().map(move |assigned| (it, assigned.address)));
    // SAFETY: the caller's promise, and zeros are a valid request.
    let count = unsafe {
        let (array, room) = (list.ifc_ifcu.ifcu_req, list.ifc_len.max(0) as usize / size_of::<ifreq>());
        let write = |(position, (interface, ip)): (usize, (&Interface, IpAddr))| {
            let mut entry: ifreq = std::mem::zeroed();
            fill(&mut entry.ifr_name, interface.name.bytes());
            entry.ifr_ifru.ifru_addr = socket_address(ip);
            array.add(position).write_unaligned(entry);
        };
        if array.is_null() { all.count() } else { all.take(room).enumerate().map(write).count() }
    };
    list.ifc_len = (count * size_of::<ifreq>()) as c_int;
    0
}

/// # Safety
/// `argument` is the argument of `request`.
unsafe fn query(interfaces: &[Interface], request: c_ulong, argument: *mut ifreq) -> Result<(), c_int> {
    // SAFETY: the caller's promise; each arm that gets here is for a request that takes an `ifreq`.
    let entry = || unsafe { &mut *argument };
    let named = || {
        let name = entry().ifr_name.map(|letter| letter as u8);
        let name = name.split(|byte| *byte == 0).next();
        interfaces.iter().find(|interface| Some(interface.name.as_bytes()) == name).ok_or(libc::ENODEV)
    };
    let primary = || named()?.ipv4_addresses().next().ok_or(libc::EADDRNOTAVAIL);
    match request {
        libc::SIOCGIFNAME => {
            // SAFETY: this request gives an index.
            let index = unsafe { entry().ifr_ifru.ifru_ifindex } as u32;
            let interface = interfaces.iter().find(|interface| interface.index == index).ok_or(libc::ENODEV)?;
            fill(&mut entry().ifr_name, interface.name.bytes());
        }
        libc::SIOCGIFINDEX => entry().ifr_ifru.ifru_ifindex = named()?.index as c_int,
        libc::SIOCGIFFLAGS => entry().ifr_ifru.ifru_flags = named()?.flags as i16,
        libc::SIOCGIFMTU => entry().ifr_ifru.ifru_mtu = named()?.mtu as c_int,
        libc::SIOCGIFMETRIC => entry().ifr_ifru.ifru_metric = named().map(|_| 0)?,
        libc::SIOCGIFTXQLEN => entry().ifr_ifru.ifru_metric = named().map(|_| QUEUE_LENGTH as c_int)?,
        libc::SIOCGIFADDR | libc::SIOCGIFDSTADDR => entry().ifr_ifru.ifru_addr = socket_address(primary()?.address),
        libc::SIOCGIFNETMASK => entry().ifr_ifru.ifru_addr = socket_address(netmask(primary()?)),
        libc::SIOCGIFBRDADDR => {
            let broadcast = named()?.broadcast(primary()?).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
            entry().ifr_ifru.ifru_addr = socket_address(broadcast);
        }
        libc::SIOCGIFHWADDR => {
            let interface = named()?;
            let sa_data = std::array::from_fn(|at| interface.hardware_address.get(at).map_or(0, |it| *it as c_char));
            entry().ifr_ifru.ifru_hwaddr = libc::sockaddr { sa_family: interface.hardware_type, sa_data };
        }
        _ => return Err(libc::EOPNOTSUPP),
    }
    Ok(())
}
