//! The changes that `ip` makes to a port's interfaces, with the side effects that they have on Linux.

use std::net::IpAddr;

use super::{IPV6_MIN_MTU, InterfaceAddress, IpRoute, Netdev, VlanId, eui64, is_link_local, link_local};

/// One change to an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetdevChange {
    AddAddress(InterfaceAddress),
    RemoveAddress(IpAddr),
    AddRoute(IpRoute),
    /// The best route to this subnet.
    RemoveRoute(InterfaceAddress),
    Up(bool),
    Mtu(u32),
    Mac([u8; 6]),
    AddVlan(VlanId),
    RemoveVlan(VlanId),
}

impl NetdevChange {
    /// Changes the interface at `target` in a port's `netdevs`, of which its own is the first. A new one gets
    /// `free_ifindex`.
    ///
    /// # Errors
    /// Why Linux would refuse. Nothing is changed then.
    pub fn apply(self, netdevs: &mut Vec<Netdev>, target: usize, free_ifindex: u32) -> Result<(), String> {
        let (parent, before) = (netdevs[0].clone(), netdevs[target].clone());
        let name = &before.name;
        // What happens to the port's own interface happens to its VLANs too.
        let affected = if target == 0 { 0..netdevs.len() } else { target..target + 1 };
        match self {
            Self::AddAddress(new) if before.has(new.address) => {
                return Err(format!("{name} has {} already", new.address));
            }
            Self::AddAddress(new) if new.address.is_ipv6() && before.mtu < IPV6_MIN_MTU => {
                return Err(format!("{name} has no IPv6, since its MTU is below {IPV6_MIN_MTU}"));
            }
            Self::AddAddress(new) => netdevs[target].addresses.push(new),
            Self::RemoveAddress(address) => netdevs[target].remove_address(address)?,
            Self::AddRoute(route) => netdevs[target].add_route(route)?,
            Self::RemoveRoute(to) => {
                let best = before.routes.iter().filter(|route| route.to == to).min_by_key(|route| route.metric);
                let best = best.ok_or_else(|| format!("no route to {to} was added to {name}"))?;
                netdevs[target].routes.retain(|route| route != best);
            }
            Self::Up(true) if target != 0 && !parent.up => return Err(format!("{} under {name} is down", parent.name)),
            Self::Up(up) if up == before.up => {}
            Self::Up(up) => netdevs[affected].iter_mut().for_each(|netdev| netdev.set_up(up)),
            Self::Mtu(mtu) if target != 0 && mtu > parent.mtu => {
                return Err(format!("the MTU of {name} can't be above that of {}, {}", parent.name, parent.mtu));
            }
            Self::Mtu(mtu) => {
                netdevs[target].set_mtu(mtu);
                netdevs[affected].iter_mut().for_each(|netdev| netdev.set_mtu(netdev.mtu.min(mtu)));
            }
            Self::Mac(mac) => {
                netdevs[affected].iter_mut().filter(|it| it.mac == before.mac).for_each(|it| it.mac = mac)
            }
            Self::AddVlan(_) | Self::RemoveVlan(_) if target != 0 => {
                return Err(format!("{name} is a VLAN itself; name the interface under it, {}", parent.name));
            }
            Self::AddVlan(id) if netdevs.iter().any(|netdev| netdev.vlan == Some(id)) => {
                return Err(format!("{name} has VLAN {id} already"));
            }
            Self::AddVlan(id) => {
                let plain = Netdev::new(id.default_name(name), free_ifindex, parent.mac, parent.mtu);
                let mut vlan = Netdev { vlan: Some(id), up: false, ..plain };
                vlan.set_up(parent.up);
                netdevs.push(vlan);
            }
            Self::RemoveVlan(id) => {
                let index = netdevs.iter().position(|netdev| netdev.vlan == Some(id));
                netdevs.remove(index.ok_or_else(|| format!("{name} has no VLAN {id}"))?);
            }
        }
        Ok(())
    }
}

/// Takes back, in a port's `netdevs`, whatever turned `before` into `after`. Other changes since then stay.
pub fn undo(netdevs: &mut Vec<Netdev>, before: &[Netdev], after: &[Netdev]) {
    fn restore<T: PartialEq + Copy>(value: &mut T, before: T, after: T) {
        if before != after {
            *value = before;
        }
    }
    fn restore_all<T: PartialEq + Copy>(list: &mut Vec<T>, before: &[T], after: &[T]) {
        list.retain(|item| before.contains(item) || !after.contains(item));
        let lost: Vec<T> =
            before.iter().copied().filter(|item| !after.contains(item) && !list.contains(item)).collect();
        list.extend(lost);
    }
    let find = |all: &[Netdev], vlan| all.iter().position(|netdev| netdev.vlan == vlan);
    netdevs.retain(|netdev| find(before, netdev.vlan).is_some() || find(after, netdev.vlan).is_none());
    for old in before {
        match (find(netdevs, old.vlan), find(after, old.vlan)) {
            (None, None) => netdevs.push(old.clone()),
            (Some(now), Some(then)) => {
                let (netdev, new) = (&mut netdevs[now], &after[then]);
                restore(&mut netdev.up, old.up, new.up);
                restore(&mut netdev.mtu, old.mtu, new.mtu);
                restore(&mut netdev.mac, old.mac, new.mac);
                restore_all(&mut netdev.addresses, &old.addresses, &new.addresses);
                restore_all(&mut netdev.routes, &old.routes, &new.routes);
            }
            _ => {}
        }
    }
}

impl Netdev {
    /// The first IPv4 address of a subnet takes the others with it, and the last of all the routes.
    fn remove_address(&mut self, address: IpAddr) -> Result<(), String> {
        let gone = self.addresses.iter().copied().find(|own| own.address == address);
        let gone = gone.ok_or_else(|| format!("{} has no address {address}", self.name))?;
        let shares_subnet = |own: &InterfaceAddress| own.subnet() == gone.subnet();
        let is_primary = address.is_ipv4() && self.addresses.iter().copied().find(shares_subnet) == Some(gone);
        self.addresses.retain(|own| *own != gone && !(is_primary && shares_subnet(own)));
        if !self.addresses.iter().any(|own| own.address.is_ipv4()) {
            self.routes.retain(|route| route.to.address.is_ipv6());
        }
        Ok(())
    }

    fn add_route(&mut self, route: IpRoute) -> Result<(), String> {
        if !self.up {
            return Err(format!("{} is down", self.name));
        }
        route.via.map_or(Ok(()), |via| self.check_gateway(via))?;
        if self.all_routes().any(|other| (other.to, other.metric) == (route.to, route.metric)) {
            return Err(format!("{} has a route to {} with metric {} already", self.name, route.to, route.metric));
        }
        self.routes.push(route);
        Ok(())
    }

    /// An interface that goes down loses its routes and its IPv6 addresses.
    fn set_up(&mut self, up: bool) {
        self.up = up;
        if up {
            self.start_ipv6();
        } else {
            self.routes.clear();
            self.stop_ipv6();
        }
    }

    fn set_mtu(&mut self, mtu: u32) {
        let had_ipv6 = std::mem::replace(&mut self.mtu, mtu) >= IPV6_MIN_MTU;
        if mtu < IPV6_MIN_MTU {
            self.stop_ipv6();
        } else if !had_ipv6 {
            self.start_ipv6();
        }
    }

    fn start_ipv6(&mut self) {
        if self.up && self.mtu >= IPV6_MIN_MTU && !self.addresses.iter().any(|own| is_link_local(own.address)) {
            self.addresses.push(link_local(eui64(self.mac)));
        }
    }

    fn stop_ipv6(&mut self) {
        self.addresses.retain(|own| own.address.is_ipv4());
        self.routes.retain(|route| route.to.address.is_ipv4());
    }
}
