//! Makes the kernel's netdevs of one port what the topology says.

use fabric::topology::{Netdev, eui64, link_local};
use nix::errno::Errno;

use super::Routing;

impl Routing {
    /// Turns `before` into `after`. Each has the port's own netdev first, which exists; an empty `before` means that it
    /// is new. `stand_in` makes the netdev of a VLAN where the kernel has no `8021q`.
    pub fn follow(
        &self,
        before: &[Netdev],
        after: &[Netdev],
        mut stand_in: impl FnMut(&Netdev) -> nix::Result<()>,
    ) -> nix::Result<()> {
        let mut gone = before.iter().filter(|old| after.iter().all(|new| new.vlan != old.vlan));
        gone.try_for_each(|old| self.remove_link(old.ifindex))?;
        for new in after {
            match before.iter().find(|old| old.vlan == new.vlan) {
                Some(old) => self.change(old, new)?,
                None => {
                    match new.vlan.map_or(Ok(()), |id| self.add_vlan(after[0].ifindex, id, new)) {
                        Err(Errno::EOPNOTSUPP) => stand_in(new)?,
                        made => made?,
                    }
                    self.introduce(&after[0], new)?;
                }
            }
        }
        Ok(())
    }

    fn introduce(&self, parent: &Netdev, new: &Netdev) -> nix::Result<()> {
        // A kernel without IPv6, or an MTU below 1280, leaves the netdev with IPv4 alone.
        let has_ipv6 = self.derive_link_local(new.ifindex, false).is_ok();
        self.query_user_space(new.ifindex, has_ipv6)?;
        self.change(&Netdev { up: false, ..Netdev::new(String::new(), new.ifindex, parent.mac, parent.mtu) }, new)?;
        // So that the address comes back after `ip link set down` and `up`.
        let is_derived = has_ipv6 && new.addresses.contains(&link_local(eui64(new.mac)));
        if is_derived { self.derive_link_local(new.ifindex, true) } else { Ok(()) }
    }

    fn change(&self, old: &Netdev, new: &Netdev) -> nix::Result<()> {
        let index = new.ifindex;
        // One removal may have brought the next about.
        old.routes.iter().filter(|it| !new.routes.contains(it)).for_each(|route| _ = self.remove_route(index, *route));
        old.addresses
            .iter()
            .filter(|it| !new.addresses.contains(it))
            .for_each(|it| _ = self.remove_address(index, *it));
        if old.mac != new.mac {
            self.set_mac(index, new.mac)?;
        }
        if old.mtu != new.mtu {
            self.set_mtu(index, new.mtu)?;
        }
        if old.up != new.up {
            self.set_up(index, new.up)?;
        }
        let unless_no_ipv6 = |result, is_ipv6| match result {
            Err(Errno::EACCES | Errno::EOPNOTSUPP | Errno::EINVAL | Errno::ENOBUFS) if is_ipv6 => Ok(()),
            result => result,
        };
        for address in new.addresses.iter().filter(|it| !old.addresses.contains(it)) {
            unless_no_ipv6(self.add_address(index, *address), address.address.is_ipv6())?;
        }
        let mut routes = new.routes.iter().filter(|it| !old.routes.contains(it));
        routes.try_for_each(|route| unless_no_ipv6(self.add_route(index, *route), route.to.address.is_ipv6()))
    }
}
