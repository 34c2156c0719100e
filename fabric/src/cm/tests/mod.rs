//! The connection manager against a mock kernel, with a clock that the tests move.

mod addresses;
mod channels;
mod connections;
mod datagrams;
mod faults;
mod random;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::*;
use crate::fault::{Injected, Step};
use crate::network::{Network, Partition};
use crate::topology::{PortId, PortState, Topology};
use crate::topology_file;

const SERVER: &str = "198.51.100.1:7471";
const TIMEOUT_MS: u32 = 2000;
const NODE1: NodeId = NodeId(0);
const NODE2: NodeId = NodeId(1);
const PAIRS: [&str; 3] = ["ib-pair", "roce-pair", "iwarp-pair"];

struct Kernel {
    network: Network,
    now: Instant,
    /// The unread bytes in each file.
    bytes: BTreeMap<FileId, u32>,
    /// The iWARP queue pairs that are connected.
    streams: BTreeSet<(PortId, Qpn)>,
    fault: Option<(Injected, Step)>,
    last_cause: String,
}

impl Host for Kernel {
    fn network(&self) -> &Network {
        &self.network
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn wake(&mut self, file: FileId) {
        *self.bytes.entry(file).or_default() += 1;
    }

    fn check_iwarp_qp(&self, port: PortId, qpn: Qpn) -> Result<(), VerbError> {
        require!(qpn != Qpn(0) && !self.streams.contains(&(port, qpn)), EINVAL, "qp {qpn} is not ready");
        Ok(())
    }

    fn connect_iwarp(&mut self, a: IwarpEnd, b: IwarpEnd) -> Result<(), VerbError> {
        self.check_iwarp_qp(a.port, a.qpn)?;
        self.streams.extend([(a.port, a.qpn), (b.port, b.qpn)]);
        Ok(())
    }

    fn close_iwarp(&mut self, port: PortId, qpn: Qpn) {
        self.streams.remove(&(port, qpn));
    }

    fn injected(&mut self, _node: NodeId, step: Step) -> Option<Injected> {
        self.fault.take_if(|(_, at)| *at == step).map(|(fault, _)| fault)
    }

    fn record(&mut self, _node: NodeId, _id: u32, event: &str, status: i32, cause: Option<&str>) {
        assert!(status == 0 || cause.is_some_and(|cause| !cause.is_empty()), "{event} {status} has no cause");
        if let Some(cause) = cause {
            self.last_cause = cause.into();
        }
    }
}

/// An id as a process knows it.
#[derive(Clone, Copy, Debug)]
struct Socket {
    file: FileId,
    id: Handle,
}

struct World {
    manager: ConnectionManager,
    kernel: Kernel,
    /// Counts files, uids and queue pairs.
    made: u32,
}

fn at(text: &str) -> Endpoint {
    let address: SocketAddr = text.parse().unwrap();
    let scope_id = if let SocketAddr::V6(v6) = address { v6.scope_id() } else { 0 };
    Endpoint::Ip { address: address.ip(), port: address.port(), scope_id }
}

fn ip(endpoint: Option<Endpoint>) -> IpAddr {
    endpoint.unwrap().host().to_ip()
}

fn first_port(node: NodeId) -> PortId {
    PortId { device: DeviceId { node, index: 0 }, number: 1 }
}

fn resolving(source: Option<Endpoint>, destination: Endpoint) -> Action {
    Action::ResolveAddress { source, destination, timeout_ms: TIMEOUT_MS, privileged: false }
}

fn binding(address: Endpoint) -> Action {
    Action::Bind { address, privileged: false }
}

fn terms(event: Event) -> Offer {
    let Detail::Connection(offer) = event.detail else { panic!("no connection terms in {event:?}") };
    offer
}

impl World {
    /// From a fixture's name or a topology's text.
    fn new(topology: &str) -> Self {
        let topology = if topology.contains('\n') {
            topology_file::parse(topology, "test")
        } else {
            topology_file::load(topology)
        };
        let kernel = Kernel {
            network: Network::new(topology.unwrap()),
            now: Instant::now(),
            bytes: BTreeMap::new(),
            streams: BTreeSet::new(),
            fault: None,
            last_cause: String::new(),
        };
        Self { manager: ConnectionManager::default(), kernel, made: 0 }
    }

    fn fresh(&mut self) -> u32 {
        self.made += 1;
        self.made
    }

    fn open(&mut self, node: NodeId) -> FileId {
        let file = FileId(self.fresh());
        self.manager.open(file, node);
        file
    }

    fn close(&mut self, file: FileId) {
        self.manager.close(file, &mut self.kernel);
    }

    /// Runs a command and reads the byte that its answer calls for, as the library does.
    fn command(&mut self, file: FileId, command: Command) -> Result<Response, VerbError> {
        let holder = if let Command::Migrate { from, .. } = command { from } else { file };
        let response = self.manager.command(file, command, &mut self.kernel)?;
        if matches!(response, Response::Event(Some(_)) | Response::Released { take_byte: true, .. }) {
            let bytes = self.kernel.bytes.entry(holder).or_default();
            *bytes = bytes.checked_sub(1).expect("the byte to take is there");
        }
        Ok(response)
    }

    fn create(&mut self, file: FileId, space: PortSpace, transport: Transport) -> Socket {
        let uid = self.fresh().into();
        let Ok(Response::Created(id)) = self.command(file, Command::Create { uid, space, transport }) else { panic!() };
        Socket { file, id }
    }

    /// An id on a channel of its own.
    fn socket(&mut self, node: NodeId, space: PortSpace) -> Socket {
        let file = self.open(node);
        self.create(file, space, Transport::Rc)
    }

    #[track_caller]
    fn act(&mut self, socket: Socket, action: Action) -> Response {
        self.command(socket.file, Command::On(socket.id, action)).unwrap()
    }

    #[track_caller]
    fn refused(&mut self, socket: Socket, action: Action, errno: i32, cause: &str) {
        let error = self.command(socket.file, Command::On(socket.id, action)).unwrap_err();
        assert!(error.errno == errno && error.cause.contains(cause), "{error}");
    }

    fn is_readable(&self, file: FileId) -> bool {
        self.kernel.bytes.get(&file).is_some_and(|bytes| *bytes > 0)
    }

    /// The next event. The file must have been readable exactly if there is one.
    #[track_caller]
    fn poll(&mut self, file: FileId) -> Option<Event> {
        let readable = self.is_readable(file);
        let Ok(Response::Event(event)) = self.command(file, Command::GetEvent) else { panic!() };
        assert_eq!(readable, event.is_some(), "{event:?}");
        event
    }

    #[track_caller]
    fn expect(&mut self, socket: Socket, kind: EventKind) -> Event {
        let event = self.poll(socket.file).unwrap_or_else(|| panic!("no {kind:?}: {}", self.kernel.last_cause));
        assert_eq!((event.kind, event.status), (kind, 0), "{}", self.kernel.last_cause);
        event
    }

    #[track_caller]
    fn expect_failure(&mut self, socket: Socket, kind: EventKind, status: i32, cause: &str) -> Event {
        let event = self.poll(socket.file).unwrap_or_else(|| panic!("no {kind:?}"));
        assert_eq!((event.kind, event.status), (kind, status), "{}", self.kernel.last_cause);
        assert!(self.kernel.last_cause.contains(cause), "{}", self.kernel.last_cause);
        event
    }

    #[track_caller]
    fn expect_nothing(&mut self, socket: Socket) {
        assert_eq!(self.poll(socket.file), None);
    }

    fn route(&mut self, socket: Socket) -> Route {
        let Response::Route(route) = self.act(socket, Action::Query) else { panic!() };
        route
    }

    #[track_caller]
    fn attributes(&mut self, socket: Socket, state: u32) -> QpAttributes {
        let Response::QpAttributes(attributes) = self.act(socket, Action::QpAttributes { state }) else { panic!() };
        attributes
    }

    fn wait(&mut self, time: Duration) {
        self.kernel.now += time;
        self.manager.tick(&mut self.kernel);
    }

    fn change(&mut self, change: impl FnOnce(&mut Kernel)) {
        change(&mut self.kernel);
        self.manager.topology_changed(&mut self.kernel);
    }

    fn alter(&mut self, node: NodeId, change: impl FnOnce(&mut Topology)) {
        self.change(|kernel| _ = kernel.network.change(node, change));
    }

    fn partition(&mut self, partitioned: bool) {
        let sides = Partition([NODE1, NODE2].map(|node| [node].into_iter().collect()));
        self.change(|kernel| _ = kernel.network.set_parted(&sides, partitioned));
    }

    #[track_caller]
    fn listen_on(&mut self, socket: Socket, address: Endpoint, backlog: u32) -> Socket {
        self.act(socket, binding(address));
        self.act(socket, Action::Listen { backlog });
        socket
    }

    /// A listener on node1.
    #[track_caller]
    fn listener(&mut self, address: &str) -> Socket {
        let socket = self.socket(NODE1, PortSpace::Tcp);
        self.listen_on(socket, at(address), 0)
    }

    #[track_caller]
    fn resolve(&mut self, socket: Socket, destination: Endpoint) -> Socket {
        self.act(socket, resolving(None, destination));
        self.expect(socket, EventKind::AddrResolved);
        self.act(socket, Action::ResolveRoute { timeout_ms: TIMEOUT_MS });
        self.expect(socket, EventKind::RouteResolved);
        socket
    }

    /// An id on node2 that is ready to connect.
    #[track_caller]
    fn client(&mut self, destination: &str) -> Socket {
        let socket = self.socket(NODE2, PortSpace::Tcp);
        self.resolve(socket, at(destination))
    }

    fn offer(&mut self) -> Offer {
        Offer { qpn: Qpn(self.fresh()), ..Offer::default() }
    }

    #[track_caller]
    fn connect(&mut self, client: Socket) -> Socket {
        let offer = self.offer();
        self.act(client, Action::Connect(offer));
        client
    }

    /// The new id of the listener's next request, and the request.
    #[track_caller]
    fn request(&mut self, listener: Socket) -> (Socket, Event) {
        let event = self.expect(listener, EventKind::ConnectRequest);
        (Socket { id: event.id, ..listener }, event)
    }

    #[track_caller]
    fn accept(&mut self, server: Socket) {
        let (uid, offer) = (self.fresh().into(), self.offer());
        self.act(server, Action::Accept { uid, offer });
    }

    /// Takes a request through to an established connection, and returns the passive id.
    #[track_caller]
    fn finish(&mut self, client: Socket, listener: Socket) -> Socket {
        let (server, _) = self.request(listener);
        self.accept(server);
        if self.poll(client.file).unwrap().kind == EventKind::ConnectResponse {
            self.act(client, Action::Establish);
        }
        self.expect(server, EventKind::Established);
        server
    }

    /// A client on node2 and its peer on node1.
    #[track_caller]
    fn connected(&mut self) -> (Socket, Socket) {
        let (listener, client) = (self.listener(SERVER), self.client(SERVER));
        self.connect(client);
        (client, self.finish(client, listener))
    }
}
