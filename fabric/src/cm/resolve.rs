//! From addresses to a device and a path: binding, address resolution and route resolution.

use std::net::IpAddr;
use std::time::Duration;

use super::channel::Notice;
use super::id::{Binding, Id, Key, State};
use super::tables;
use super::{BoundDevice, ConnectionManager, Endpoint, EventKind, Host, Path, PortSpace, Route};
use crate::address::{Gid, Guid, Pkey};
use crate::network::interfaces::{self, Interface};
use crate::network::{Address, IpHeader, Neighbour, Network, Station};
use crate::topology::{GidEntry, GidType, IpRoute, Link, NodeId, PortId, PortState, Topology};
use crate::{VerbError, require, verb_error};

/// 4.096 µs times 2 to this power, about a quarter of a second. A queue pair's time-out is twice as long.
const PACKET_LIFE_TIME: u8 = 16;
pub const IP_HOP_LIMIT: u8 = IpRoute::DEFAULT_HOP_LIMIT;

/// Why a resolution has no answer.
enum Unresolved {
    /// Nobody answers, but that may change before the time-out.
    Silence(String),
    Failed(VerbError),
}

impl From<VerbError> for Unresolved {
    fn from(error: VerbError) -> Self {
        Self::Failed(error)
    }
}

/// Where an address leads.
struct Resolution {
    binding: Binding,
    source: Option<IpAddr>,
    dgid: Gid,
    remote: Option<PortId>,
}

/// The device that has a local address.
fn local_binding(topology: &Topology, node: NodeId, local: Endpoint) -> Result<Binding, VerbError> {
    match local {
        Endpoint::Ib { gid, pkey, .. } => {
            infiniband_binding(topology, node, pkey, |own, _| own == gid).ok_or_else(|| {
                verb_error!(ENODEV, "no InfiniBand port of this node has the GID {gid} and the pkey {pkey}")
            })
        }
        Endpoint::Ip { address, .. } => {
            let in_scope = |found: &Interface<'_>| local.link_scope().is_none_or(|scope| scope == found.netdev.ifindex);
            let Some(owner) =
                interfaces::of_node(topology, node).filter(in_scope).find(|found| found.netdev.has(address))
            else {
                let known = interfaces::describe_addresses(topology, node);
                return Err(verb_error!(EADDRNOTAVAIL, "{address} is not a local address; {known}"));
            };
            tables::binding(
                topology,
                Station { port: owner.rdma_port(address)?, vlan: owner.netdev.vlan },
                Some(address),
            )
        }
    }
}

fn infiniband_binding(
    topology: &Topology,
    node: NodeId,
    pkey: Pkey,
    suits: impl Fn(Gid, PortState) -> bool,
) -> Option<Binding> {
    topology.ports_of(node).filter(|(_, port)| port.link == Link::Infiniband).find_map(|(id, port)| {
        tables::pkey_index(port, pkey)?;
        let slot = port.gids.iter().position(|entry| entry.is_some_and(|entry| suits(entry.gid, port.state)))?;
        let GidEntry { gid, kind, vlan } = port.gid(slot)?;
        Some(Binding { port: id, link: port.link, sgid: gid, gid_type: kind, vlan, slot, pkey })
    })
}

/// A loopback address resolves to the first active port, though only that of `AF_IB` goes on to connect.
fn resolve_loopback(topology: &Topology, id: &Id, destination: Endpoint) -> Result<Resolution, VerbError> {
    let (binding, source) = match id.binding {
        Some(binding) => (binding, None),
        None => {
            let usable = |link| link != Link::Iwarp || matches!(destination, Endpoint::Ip { .. });
            let ports = topology.ports_of(id.node).filter(|(_, port)| usable(port.link));
            let first = ports.min_by_key(|(_, port)| port.state != PortState::Active);
            let (port, _) =
                first.ok_or_else(|| verb_error!(ENODEV, "the node has no RDMA device for {destination}"))?;
            (tables::binding(topology, Station { port, vlan: None }, None)?, Some(destination.loopback()))
        }
    };
    Ok(Resolution { binding, source, dgid: binding.sgid, remote: Some(binding.port) })
}

/// A GID is reached from the port that has it, or else from an active port of its subnet.
fn resolve_gid(topology: &Topology, id: &Id, dgid: Gid, pkey: Pkey) -> Result<Resolution, VerbError> {
    let in_subnet = |own: Gid, state| own.0[..8] == dgid.0[..8] && state == PortState::Active;
    let binding = id
        .binding
        .or_else(|| infiniband_binding(topology, id.node, pkey, |own, _| own == dgid))
        .or_else(|| infiniband_binding(topology, id.node, pkey, in_subnet))
        .ok_or_else(|| verb_error!(ENODEV, "no active InfiniBand port is in the subnet of {dgid} with pkey {pkey}"))?;
    Ok(Resolution { binding, source: Some(binding.sgid.to_ip()), dgid, remote: None })
}

/// The interface that an id's packets leave through.
fn outgoing<'a>(network: &'a Network, id: &Id, to: Endpoint, address: IpAddr) -> Result<Interface<'a>, VerbError> {
    let topology = network.topology();
    let mut interfaces = interfaces::of_node(topology, id.node);
    let found = match (id.binding, to.link_scope().filter(|scope| *scope != 0)) {
        (Some(binding), _) => {
            if !address.is_multicast() {
                network.route(binding.station(), None, address)?;
            }
            interfaces.find(|interface| (interface.port, interface.netdev.vlan) == (Some(binding.port), binding.vlan))
        }
        (None, Some(scope)) => interfaces.find(|interface| interface.netdev.ifindex == scope),
        (None, None) => interfaces::route(topology, id.node, address),
    };
    let known = || interfaces::describe_addresses(topology, id.node);
    found.ok_or_else(|| verb_error!(ENETUNREACH, "there is no route to {address}; {}", known()))
}

impl Id {
    /// What routers see of its messages, if it is on Ethernet.
    pub(super) fn ip_header(&self) -> Option<IpHeader> {
        let binding = self.binding?;
        let (source, destination, hop_limit) = match (binding.link, self.source?, self.destination?) {
            (_, _, to) if to.is_any() => return None,
            (Link::Roce, ..) => {
                let hop_limit = self.path.map_or(IP_HOP_LIMIT, |path| path.hop_limit);
                (binding.sgid.to_ip(), self.dgid.to_ip(), (binding.gid_type == GidType::RoceV2).then_some(hop_limit))
            }
            (Link::Iwarp, Endpoint::Ip { address: own, .. }, Endpoint::Ip { address, .. }) => {
                (own, address, Some(IP_HOP_LIMIT))
            }
            _ => return None,
        };
        Some(IpHeader { source, destination, hop_limit })
    }
}

fn check_space(id: &Id, binding: Binding) -> Result<(), VerbError> {
    let fits = id.space != PortSpace::Ipoib || binding.link == Link::Infiniband;
    require!(fits, EINVAL, "RDMA_PS_IPOIB needs an InfiniBand port, and this one is {:?}", binding.link);
    Ok(())
}

impl ConnectionManager {
    pub(super) fn bind(&mut self, key: Key, to: Endpoint, privileged: bool, host: &dyn Host) -> Result<(), VerbError> {
        let id = &mut self.ids[key];
        id.expect(&[State::Idle])?;
        require!(to.link_scope() != Some(0), EINVAL, "{to} is link-local, so it needs a scope id");
        let binding = if to.is_any() { None } else { Some(local_binding(host.topology(), id.node, to)?) };
        binding.map_or(Ok(()), |binding| check_space(id, binding))?;
        id.source = Some(to);
        if let Err(error) = self.take_port(key, to, privileged) {
            self.ids[key].source = None;
            return Err(error);
        }
        let id = &mut self.ids[key];
        (id.state, id.binding, id.destination) = (State::Bound, binding, Some(to.wildcard()));
        Ok(())
    }

    /// Starts to resolve the destination of a bound id.
    pub(super) fn resolve_address(
        &mut self,
        key: Key,
        destination: Endpoint,
        timeout_ms: u32,
        host: &mut dyn Host,
    ) -> Result<(), VerbError> {
        let (id, topology) = (&mut self.ids[key], host.topology());
        if let Some(source) = id.source.filter(|source| source.family() != destination.family()) {
            return Err(verb_error!(EINVAL, "{source} and {destination} are of different address families"));
        }
        let at_once = match destination {
            _ if destination.is_any() => Some(resolve_loopback(topology, id, destination)?),
            Endpoint::Ib { gid, pkey, .. } => Some(resolve_gid(topology, id, gid, pkey)?),
            Endpoint::Ip { address, .. } => outgoing(host.network(), id, destination, address).map(|_| None)?,
        };
        (id.state, id.destination) = (State::ResolvingAddress, Some(destination));
        match at_once {
            Some(resolution) => self.address_resolved(key, resolution, host),
            None => self.start_resolving(key, timeout_ms, host),
        }
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, key: Key, timeout_ms: u32, host: &mut dyn Host) -> Result<(), VerbError> {
        require!(timeout_ms != 0, EINVAL, "the time-out is 0");
        let id = &mut self.ids[key];
        id.expect(&[State::AddressResolved])?;
        if let Some(loopback) = id.destination.filter(|to| to.is_any()) {
            let known = interfaces::describe_addresses(host.topology(), id.node);
            require!(id.bound()?.link != Link::Roce, ENODEV, "{loopback} is on no RoCE port; {known}");
        }
        id.state = State::ResolvingRoute;
        self.start_resolving(key, timeout_ms, host);
        Ok(())
    }

    fn start_resolving(&mut self, key: Key, timeout_ms: u32, host: &mut dyn Host) {
        let timeout = Duration::from_millis(timeout_ms.into());
        if !self.loses_query(key, timeout, host)
            && let Some(cause) = self.try_resolving(key, host)
        {
            self.arm(key, timeout, cause, host);
        }
    }

    /// Finishes the id's resolution, unless nobody answers: then this is the cause.
    pub(super) fn try_resolving(&mut self, key: Key, host: &mut dyn Host) -> Option<String> {
        let outcome = if self.ids[key].state == State::ResolvingAddress {
            self.find_neighbour(key, host).map(|resolution| self.address_resolved(key, resolution, host))
        } else {
            self.find_path(key, host).map(|path| self.route_resolved(key, path, host))
        };
        match outcome {
            Ok(()) => {}
            Err(Unresolved::Failed(error)) => self.resolution_failed(key, error, host),
            Err(Unresolved::Silence(cause)) => return Some(cause),
        }
        None
    }

    pub(super) fn resolution_failed(&mut self, key: Key, error: VerbError, host: &mut dyn Host) {
        self.disarm(key);
        let id = &mut self.ids[key];
        let kind;
        (id.state, kind) = match id.state {
            State::ResolvingAddress => (State::Bound, EventKind::AddrError),
            _ => (State::AddressResolved, EventKind::RouteError),
        };
        self.post(key, Notice::failure(kind, -error.errno, error.cause), host);
    }

    fn find_neighbour(&mut self, key: Key, host: &dyn Host) -> Result<Resolution, Unresolved> {
        let (id, topology) = (&self.ids[key], host.topology());
        let Some(destination @ Endpoint::Ip { address, .. }) = id.destination else {
            return Err(id.out_of_turn().into());
        };
        let interface = outgoing(host.network(), id, destination, address)?;
        let port = interface.rdma_port(address).map_err(|error| {
            VerbError::new(
                error.errno,
                format!("{}; {}", error.cause, interfaces::describe_addresses(topology, id.node)),
            )
        })?;
        let source = if id.binding.is_some() { None } else { interface.netdev.source_for(address) };
        let station = Station { port, vlan: interface.netdev.vlan };
        let binding = id.binding.map_or_else(|| tables::binding(topology, station, source), Ok)?;
        check_space(id, binding)?;
        if address.is_multicast() {
            return Ok(Resolution { binding, source, dgid: Gid::from_ip(address), remote: None });
        }
        let next_hop = host.network().next_hop(station, interface.netdev.route_to(address), address);
        let found = match next_hop.map_err(Unresolved::Silence)? {
            Neighbour::Host(found) => Some(found),
            // The router's answer is enough, whoever is behind it.
            Neighbour::Router(_) => host.network().behind_router(port, address).ok(),
        };
        let Some(found @ Station { port: remote, .. }) = found else {
            return Ok(Resolution { binding, source, dgid: Gid::from_ip(address), remote: None });
        };
        let theirs = tables::interface_pkey(topology.port(remote));
        if binding.pkey != theirs || !tables::share_partition(topology.port(port), topology.port(remote), theirs) {
            let (near, far, ours) = (topology.port_name(port), topology.port_name(remote), binding.pkey);
            let cause = format!("{near} (pkey {ours}) and {far} (pkey {theirs}) can't talk in one partition");
            return Err(Unresolved::Silence(cause));
        }
        let dgid = match binding.link {
            Link::Roce => Gid::from_ip(address),
            _ => tables::binding(topology, found, None)?.sgid,
        };
        Ok(Resolution { binding, source, dgid, remote: Some(remote) })
    }

    fn address_resolved(&mut self, key: Key, resolution: Resolution, host: &mut dyn Host) {
        self.disarm(key);
        let id = &mut self.ids[key];
        if let Some((source, address)) = id.source.as_mut().zip(resolution.source) {
            source.set_host(address);
        }
        (id.state, id.binding) = (State::AddressResolved, Some(resolution.binding));
        (id.dgid, id.remote) = (resolution.dgid, resolution.remote);
        self.post(key, Notice::plain(EventKind::AddrResolved), host);
    }

    /// Only InfiniBand asks anyone for its path; iWARP has none.
    fn find_path(&mut self, key: Key, host: &dyn Host) -> Result<Option<Path>, Unresolved> {
        let (id, topology) = (&mut self.ids[key], host.topology());
        let binding = id.bound()?;
        let near = topology.port(binding.port);
        let mut path = Path {
            sgid: binding.sgid,
            dgid: id.dgid,
            slid: near.lid,
            dlid: near.lid,
            pkey: binding.pkey,
            mtu: near.active_mtu,
            sl: 0,
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 0,
            packet_life_time: PACKET_LIFE_TIME,
        };
        match binding.link {
            Link::Iwarp => return Ok(None),
            Link::Roce => {
                path.traffic_class = id.options.type_of_service;
                let route = near.netdev_on(binding.vlan).and_then(|netdev| netdev.route_to(id.dgid.to_ip()));
                let hop_limit = route.and_then(|route| route.hop_limit).unwrap_or(IP_HOP_LIMIT);
                path.hop_limit = if binding.gid_type == GidType::RoceV2 { hop_limit } else { 1 };
                path.mtu = near.netdev_on(binding.vlan).map_or(path.mtu, |it| it.path_mtu(Link::Roce).min(path.mtu));
                let life_time = id.options.ack_timeout.and_then(|timeout| timeout.checked_sub(1));
                path.packet_life_time = life_time.unwrap_or(PACKET_LIFE_TIME);
            }
            Link::Infiniband => {
                let no_path = |cause| verb_error!(EINVAL, "the subnet manager has no path: {cause}");
                let remote = host.network().neighbour(binding.port, Address::Gid(id.dgid)).map_err(no_path)?;
                host.network().reachable(binding.port, remote).map_err(Unresolved::Silence)?;
                let far = topology.port(remote);
                if !tables::share_partition(near, far, binding.pkey) {
                    let (name, pkey) = (topology.port_name(remote), binding.pkey);
                    return Err(no_path(format!("{name} can't be reached in partition {pkey}")).into());
                }
                (path.dlid, path.mtu, id.remote) = (far.lid, path.mtu.min(far.active_mtu), Some(remote));
            }
        }
        Ok(Some(path))
    }

    fn route_resolved(&mut self, key: Key, path: Option<Path>, host: &mut dyn Host) {
        self.disarm(key);
        (self.ids[key].state, self.ids[key].path) = (State::RouteResolved, path);
        self.post(key, Notice::plain(EventKind::RouteResolved), host);
    }

    /// Takes the caller's own path record in place of a resolved one.
    pub(super) fn set_path(&mut self, key: Key, path: Path, host: &mut dyn Host) -> Result<(), VerbError> {
        let id = &mut self.ids[key];
        id.expect(&[State::AddressResolved])?;
        if !id.is_iwarp() {
            id.remote = host.network().neighbour(id.bound()?.port, Address::Gid(path.dgid)).ok();
            id.dgid = path.dgid;
        }
        self.route_resolved(key, Some(path), host);
        Ok(())
    }

    pub(super) fn route(&self, key: Key, host: &mut dyn Host) -> Route {
        let id = &self.ids[key];
        let bound_to = id.binding.map(|binding| binding.port.device);
        if let Some(device) = bound_to.filter(|device| host.topology().device(*device).node_guid == Guid(0)) {
            let name = host.topology().device_name(device);
            let cause = format!("{name} has a zero node_guid, which librdmacm takes for no device");
            host.record(id.node, id.handle, "query", 0, Some(&cause));
        }
        let device = id.binding.map(|Binding { port, pkey, sgid, .. }| BoundDevice {
            node_guid: host.topology().device(port.device).node_guid,
            index: port.device.index as u32,
            port: port.number,
            pkey,
            sgid,
            dgid: id.dgid,
        });
        Route { space: id.space, source: id.source, destination: id.destination, device, path: id.path }
    }
}
