//! The passive side: listening, and turning a request into a new id.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::channel::{Notice, Subject};
use super::endpoint::Family;
use super::exchange::{self, Message, Reason, Rejection, room};
use super::id::{Binding, Id, Key, State, Terms};
use super::{ConnectionManager, Detail, Endpoint, EventKind, Host, Path, ServiceId, Transport, timers};
use crate::VerbError;
use crate::network::interfaces;
use crate::topology::{NodeId, PortId, Topology};

/// Linux's default `net.rdma_ucm.max_backlog`.
const MAX_BACKLOG: u32 = 1024;
/// InfiniBand knows no IP addresses, so a request's private data starts with them (annex A11 of its specification).
pub const IP_HEADER_LENGTH: usize = 36;

/// A request as it arrives.
struct Request {
    port: PortId,
    service: ServiceId,
    /// The sender's address and the one that it asked for. A native InfiniBand request has none.
    addresses: Option<(Endpoint, IpAddr)>,
    /// The private data, with the header if the link has one.
    data: Vec<u8>,
    transport: Transport,
}

fn ip_header(source: IpAddr, source_port: u16, destination: IpAddr) -> Vec<u8> {
    let field = |address| match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()).to_be_bytes(),
        IpAddr::V6(v6) => v6.octets(),
    };
    let version = if source.is_ipv4() { 0x40 } else { 0x60 };
    [&[0, version][..], &source_port.to_be_bytes(), &field(source), &field(destination)].concat()
}

fn parse_ip_header(data: &[u8]) -> Option<(Endpoint, IpAddr)> {
    let [0, version, port_high, port_low, fields @ ..] = data else { return None };
    let address = |offset: usize| {
        let bits = u128::from_be_bytes(*fields.get(offset..)?.first_chunk()?);
        match version >> 4 {
            4 => Some(IpAddr::from(Ipv4Addr::from_bits(bits as u32))),
            6 => Some(IpAddr::from(Ipv6Addr::from_bits(bits))),
            _ => None,
        }
    };
    Some((Endpoint::ip(address(0)?, u16::from_be_bytes([*port_high, *port_low])), address(16)?))
}

impl Request {
    fn from(sender: &Id) -> Option<Self> {
        let destination = sender.destination?;
        let mut data = sender.terms.ours.private_data.clone();
        let header = match (sender.source?, destination) {
            (Endpoint::Ip { address, port, .. }, Endpoint::Ip { address: to, .. }) => ip_header(address, port, to),
            _ => Vec::new(),
        };
        let addresses = if sender.is_iwarp() {
            parse_ip_header(&header)
        } else {
            let room = if sender.is_datagram() { room::DATAGRAM_REQUEST } else { room::REQUEST };
            data = exchange::padded(&[header, data].concat(), room);
            // The kernel writes the header's version over the first byte of a native request too.
            data[0] = 0;
            parse_ip_header(&data)
        };
        let transport = if sender.transport == Transport::XrcSend { Transport::XrcRecv } else { sender.transport };
        Some(Self { port: sender.remote?, service: destination.service(sender.space), addresses, data, transport })
    }

    fn is_for(&self, listener: &Id) -> bool {
        match (listener.source, self.addresses) {
            (Some(Endpoint::Ib { .. }), _) => listener.binding.is_none_or(|binding| binding.port == self.port),
            (Some(own @ Endpoint::Ip { address, .. }), Some((_, wanted))) if own.is_any() => {
                address.is_ipv4() == wanted.is_ipv4() || !listener.is_family_only()
            }
            (Some(Endpoint::Ip { address, .. }), Some((_, wanted))) => address == wanted,
            _ => false,
        }
    }
}

/// The private data of an id's request, as it is on the wire.
pub(super) fn request_data(sender: &Id) -> Vec<u8> {
    Request::from(sender).map(|request| request.data).unwrap_or_default()
}

/// The new id for a request, which mirrors the sender.
fn passive_id(listener: &Id, from: Key, sender: &Id, request: &Request, topology: &Topology) -> Option<Id> {
    let theirs = sender.binding?;
    let port = topology.port(request.port);
    // Behind a router the address may be on another VLAN than the sender's.
    let holders = port.netdevs().filter(|netdev| request.addresses.is_some_and(|(_, own)| netdev.has(own)));
    let vlan = holders.map(|netdev| netdev.vlan).min_by_key(|vlan| *vlan != theirs.vlan).flatten();
    let mut binding = Binding { port: request.port, sgid: sender.dgid, vlan, ..theirs };
    binding.slot = binding.gid_index(topology).unwrap_or_default();
    let (source, destination) = match request.addresses.filter(|_| !listens_natively(listener)) {
        Some((mut peer, own)) => {
            let mut own = Endpoint::ip(own, request.service.0 as u16);
            for endpoint in [&mut own, &mut peer].into_iter().filter(|endpoint| endpoint.link_scope().is_some()) {
                if let (Endpoint::Ip { scope_id, .. }, Some(netdev)) = (endpoint, port.netdev_on(vlan)) {
                    *scope_id = netdev.ifindex;
                }
            }
            (own, peer)
        }
        None => {
            let own = Endpoint::ib(binding.sgid, binding.pkey, request.service);
            (own, Endpoint::ib(theirs.sgid, binding.pkey, ServiceId(0)))
        }
    };
    let reverse = |path: Path| Path { sgid: path.dgid, dgid: path.sgid, slid: path.dlid, dlid: path.slid, ..path };
    Some(Id {
        state: State::RequestReceived,
        source: Some(source),
        destination: Some(destination),
        binding: Some(binding),
        dgid: theirs.sgid,
        remote: Some(theirs.port),
        path: sender.path.map(reverse),
        peer: Some(from),
        is_passive: true,
        terms: Terms { theirs: sender.terms.ours.clone(), sq_psn: from.psn(), ..Terms::default() },
        ..Id::new(listener.node, listener.file, listener.space, request.transport)
    })
}

fn listens_natively(listener: &Id) -> bool {
    listener.source.is_some_and(|source| source.family() == Family::Ib)
}

/// A listening id, as `fakeverbs status` shows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listener {
    /// `tcp`, `udp`, `ib` or `ipoib`.
    pub space: String,
    /// With the port, as in `0.0.0.0:7174`.
    pub address: String,
    pub port: u16,
}

impl ConnectionManager {
    /// What listens on a node.
    pub fn listeners(&self, node: NodeId) -> Vec<Listener> {
        let holders = self.nodes.get(&node).into_iter().flat_map(|tables| tables.ports.all_holders());
        let listening = holders.map(|key| &self.ids[key]).filter(|id| id.state == State::Listening);
        let describe = |id: &Id| {
            let (space, source) = (format!("{:?}", id.space).to_lowercase(), id.source?);
            Some(Listener { space, address: source.to_string(), port: source.port() })
        };
        let mut listeners: Vec<Listener> = listening.filter_map(describe).collect();
        listeners.sort();
        listeners
    }

    pub(super) fn listen(&mut self, key: Key, backlog: u32, host: &mut dyn Host) -> Result<(), VerbError> {
        if self.ids[key].state != State::Bound {
            self.bind(key, Endpoint::ip(Ipv4Addr::UNSPECIFIED, 0), false, host)?;
        }
        if let Some(service) = self.ids[key].service.filter(|_| self.ids[key].options.reuse_address) {
            self.check_sharing(key, service, false)?;
        }
        let id = &mut self.ids[key];
        (id.state, id.options.reuse_address) = (State::Listening, false);
        id.backlog = if (1..=MAX_BACKLOG).contains(&backlog) { backlog } else { MAX_BACKLOG };
        let node = id.node;
        for requester in self.held_for(node) {
            self.resend(requester, host);
        }
        Ok(())
    }

    fn find_listener(&self, request: &Request, sender: &Id, topology: &Topology) -> Result<Key, Rejection> {
        let (node, service) = (request.port.device.node, request.service);
        let name = &topology.node(node).name;
        let holders = self.holders(node, service).iter().map(|key| (*key, &self.ids[*key]));
        let mut listeners = holders.filter(|(_, id)| id.state == State::Listening);
        let on_device = |id: &Id| id.binding.is_none_or(|binding| binding.port.device == request.port.device);
        let Some((key, listener)) = listeners.clone().find(|(_, id)| on_device(id) && request.is_for(id)) else {
            // The protocol knows only devices and services. It takes the layer above to mind the address.
            let reason =
                if listeners.clone().any(|(_, id)| on_device(id)) { Reason::Consumer } else { Reason::NoListener };
            let cause = match listeners.next().and_then(|(_, id)| id.source).zip(sender.destination) {
                Some((theirs, wanted)) => format!("{name} listens on {theirs}, not on {wanted}"),
                None => format!("nothing on {name} listens on {service}"),
            };
            return Err(Rejection::new(reason, cause));
        };
        if let Some((_, wanted)) = request.addresses.filter(|(_, to)| to.is_loopback() || to.is_unspecified()) {
            let known = interfaces::describe_addresses(topology, node);
            return Err(Rejection::new(Reason::Consumer, format!("{wanted} is on no RDMA port; {known}")));
        }
        if ![request.transport, Transport::Unspecified].contains(&listener.transport) {
            let (theirs, ours) = (listener.transport, request.transport);
            let cause = format!("the listener on {name} takes {theirs:?} queue pairs, not {ours:?}");
            return Err(Rejection::new(Reason::Consumer, cause));
        }
        let port = topology.port(request.port);
        if let Some(path) = sender.path.filter(|path| path.mtu > port.max_mtu && !sender.is_datagram()) {
            let (wanted, most) = (path.mtu.bytes(), port.max_mtu.bytes());
            let cause = format!("the path MTU is {wanted}, but {} supports {most}", topology.port_name(request.port));
            return Err(Rejection::new(Reason::InvalidMtu, cause));
        }
        Ok(key)
    }

    pub(super) fn receive_request(&mut self, from: Key, host: &mut dyn Host) {
        let (sender, topology) = (&self.ids[from], host.topology());
        let Some(request) = Request::from(sender) else { return };
        let key = match self.find_listener(&request, sender, topology) {
            Ok(key) => key,
            Err(Rejection { reason: Reason::NoListener, .. }) if self.may_be_early(sender, &request, host) => {
                return self.hold(from, host);
            }
            Err(rejection) => {
                self.tap(from, &Message::Reject(rejection.clone()), true, host);
                return self.rejected(from, rejection, host);
            }
        };
        let listener = &self.ids[key];
        if listener.backlog == 0 {
            let cause = format!("the backlog of the listener on {} stayed full", request.service);
            self.ids[key].turned_away.push_back(from);
            self.ids[from].unsent = Some(Message::Request);
            return self.arm(from, timers::PATIENCE, cause, host);
        }
        let header = if sender.is_iwarp() || listens_natively(listener) { 0 } else { IP_HEADER_LENGTH };
        let private_data = request.data[header..].to_vec();
        let detail = if sender.is_datagram() {
            exchange::datagram_data(private_data)
        } else {
            Detail::Connection(exchange::as_received(&sender.terms.ours, private_data))
        };
        let Some(child) = passive_id(listener, from, sender, &request, topology) else { return };
        match self.add(child) {
            Ok(child) => {
                self.ids[from].peer = Some(child);
                self.ids[key].backlog -= 1;
                self.post_about(key, Subject::Child(child), Notice::new(EventKind::ConnectRequest, detail), host);
            }
            Err(error) => self.stall(from, format!("the peer dropped the request: {}", error.cause), host),
        }
    }

    /// Whether a request that finds no listener should wait for one: see [`timers::HEAD_START`].
    fn may_be_early(&self, sender: &Id, request: &Request, host: &dyn Host) -> bool {
        let joins_the_nodes = |id: &Id| {
            let far_end = id.remote.map(|port| port.device.node);
            id.state == State::Established && id.node == sender.node && far_end == Some(request.port.device.node)
        };
        match sender.held_until {
            Some(deadline) => host.now() < deadline,
            None => !self.is_unforgiving && self.ids.iter().any(joins_the_nodes),
        }
    }

    /// Keeps a request on its way until something listens at its destination.
    fn hold(&mut self, from: Key, host: &dyn Host) {
        let id = &mut self.ids[from];
        let deadline = *id.held_until.get_or_insert(host.now() + timers::HEAD_START);
        id.unsent = Some(Message::Request);
        self.arm_until(from, deadline, String::new());
    }

    /// The ids whose requests wait for a listener on `node`, oldest first.
    fn held_for(&self, node: NodeId) -> Vec<Key> {
        let is_held = |(deadline, key): &&(_, Key)| {
            let id = &self.ids[*key];
            id.held_until == Some(*deadline) && id.remote.is_some_and(|port| port.device.node == node)
        };
        self.timers.iter().filter(is_held).map(|(_, key)| *key).collect()
    }

    /// Fetching a request makes room in the backlog for the next that waits.
    pub(super) fn request_fetched(&mut self, listener: Key, host: &mut dyn Host) {
        self.ids[listener].backlog += 1;
        while self.ids[listener].backlog > 0 {
            let Some(requester) = self.ids[listener].turned_away.pop_front() else { break };
            self.resend(requester, host);
        }
    }
}
