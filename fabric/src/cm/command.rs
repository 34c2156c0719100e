//! The commands of an `rdma_cm` file, their answers, and the events that it delivers.

use serde::{Deserialize, Serialize};

use super::{Endpoint, PortSpace};
use crate::address::{AddressVector, Gid, Guid, Lid, Mtu, Pkey, Psn, Qpn};
use crate::ids::FileId;

/// The number by which a node's processes name an id or a multicast membership.
pub type Handle = u32;

/// A command on an `rdma_cm` file. A `uid` is the caller's own name for an object, which its events repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// `transport` counts only in [`PortSpace::Ib`]; the other spaces imply one.
    Create {
        uid: u64,
        space: PortSpace,
        transport: Transport,
    },
    GetEvent,
    /// Moves an id from the file `from` to this one.
    Migrate {
        id: Handle,
        from: FileId,
    },
    Leave {
        membership: Handle,
    },
    On(Handle, Action),
    /// Any command from other credentials than those that opened the file.
    Foreign,
}

/// What to do with one id. `privileged` callers may bind ports below 1024.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    Destroy,
    /// The same, unless events of the id wait to be fetched.
    DestroyIfDrained,
    Bind {
        address: Endpoint,
        privileged: bool,
    },
    ResolveAddress {
        source: Option<Endpoint>,
        destination: Endpoint,
        timeout_ms: u32,
        privileged: bool,
    },
    ResolveRoute {
        timeout_ms: u32,
    },
    Query,
    Listen {
        backlog: u32,
    },
    Connect(Offer),
    Accept {
        uid: u64,
        offer: Offer,
    },
    /// The active side's answer to a connection response.
    Establish,
    Reject {
        reason: u8,
        private_data: Vec<u8>,
    },
    Disconnect,
    /// The attributes that take a queue pair to this `ibv_qp_state`.
    QpAttributes {
        state: u32,
    },
    Set(Setting),
    /// Reports an `ibv_event_type` of the id's queue pair.
    Notify {
        event: u32,
    },
    Join {
        uid: u64,
        group: Endpoint,
    },
    /// Queues an event of the caller's own.
    WriteEvent {
        kind: EventKind,
        status: i32,
        argument: u64,
    },
}

impl Command {
    /// The librdmacm call that makes this command.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Create { .. } => "rdma_create_id",
            Self::GetEvent => "rdma_get_cm_event",
            Self::Foreign => "ucma_write",
            Self::Migrate { .. } => "rdma_migrate_id",
            Self::Leave { .. } => "rdma_leave_multicast",
            Self::On(_, Action::Destroy | Action::DestroyIfDrained) => "rdma_destroy_id",
            Self::On(_, Action::Bind { .. }) => "rdma_bind_addr",
            Self::On(_, Action::ResolveAddress { .. }) => "rdma_resolve_addr",
            Self::On(_, Action::ResolveRoute { .. }) => "rdma_resolve_route",
            Self::On(_, Action::Query) => "ucma_query",
            Self::On(_, Action::Listen { .. }) => "rdma_listen",
            Self::On(_, Action::Connect(_)) => "rdma_connect",
            Self::On(_, Action::Accept { .. }) => "rdma_accept",
            Self::On(_, Action::Establish) => "rdma_establish",
            Self::On(_, Action::Reject { .. }) => "rdma_reject",
            Self::On(_, Action::Disconnect) => "rdma_disconnect",
            Self::On(_, Action::QpAttributes { .. }) => "rdma_init_qp_attr",
            Self::On(_, Action::Set(_)) => "rdma_set_option",
            Self::On(_, Action::Notify { .. }) => "rdma_notify",
            Self::On(_, Action::Join { .. }) => "rdma_join_multicast",
            Self::On(_, Action::WriteEvent { .. }) => "rdma_write_cm_event",
        }
    }

    /// The id that the command is about, if it names one.
    pub fn id(&self) -> Option<Handle> {
        match self {
            Self::On(id, _) | Self::Migrate { id, .. } => Some(*id),
            _ => None,
        }
    }
}

/// An option of an id.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Setting {
    TypeOfService(u8),
    ReuseAddress(bool),
    FamilyOnly(bool),
    AckTimeout(u8),
    Path(Path),
}

/// The type of queue pair that an id connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    Rc,
    Uc,
    Ud,
    XrcSend,
    XrcRecv,
    /// A listener of this type takes every request; nothing else can be done with it.
    Unspecified,
}

/// One side's terms for a connection: the content of `rdma_conn_param`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub qpn: Qpn,
    pub qkey: u32,
    pub private_data: Vec<u8>,
    pub srq: bool,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    /// Enhanced connection establishment: a vendor id and its options, which pass through unread.
    pub ece: (u32, u32),
}

/// The answer to a [`Command`].
///
/// A file holds one byte while events wait, which makes it readable. An answer that has `take_byte` set, and every
/// answer with an event, obliges the caller to read one byte; the manager has sent another if more events wait.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Response {
    Done,
    Created(Handle),
    Event(Option<Event>),
    /// How many events of the object were fetched: librdmacm waits until as many are acknowledged. After a migration
    /// the byte is in the old file.
    Released {
        events_reported: u32,
        take_byte: bool,
    },
    /// The id has events left, and stays.
    Undrained,
    Route(Route),
    QpAttributes(QpAttributes),
}

/// What happened. The discriminants are those of `rdma_cm_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    AddrResolved,
    AddrError,
    RouteResolved,
    RouteError,
    ConnectRequest,
    ConnectResponse,
    ConnectError,
    Unreachable,
    Rejected,
    Established,
    Disconnected,
    DeviceRemoval,
    MulticastJoin,
    MulticastError,
    AddrChange,
    TimewaitExit,
    User = 18,
    Internal,
}

impl EventKind {
    /// The name that follows `RDMA_CM_EVENT_`.
    pub fn name(self) -> &'static str {
        match self {
            Self::AddrResolved => "ADDR_RESOLVED",
            Self::AddrError => "ADDR_ERROR",
            Self::RouteResolved => "ROUTE_RESOLVED",
            Self::RouteError => "ROUTE_ERROR",
            Self::ConnectRequest => "CONNECT_REQUEST",
            Self::ConnectResponse => "CONNECT_RESPONSE",
            Self::ConnectError => "CONNECT_ERROR",
            Self::Unreachable => "UNREACHABLE",
            Self::Rejected => "REJECTED",
            Self::Established => "ESTABLISHED",
            Self::Disconnected => "DISCONNECTED",
            Self::DeviceRemoval => "DEVICE_REMOVAL",
            Self::MulticastJoin => "MULTICAST_JOIN",
            Self::MulticastError => "MULTICAST_ERROR",
            Self::AddrChange => "ADDR_CHANGE",
            Self::TimewaitExit => "TIMEWAIT_EXIT",
            Self::User => "USER",
            Self::Internal => "INTERNAL",
        }
    }
}

/// An event. A connection request has the listener's `uid` and the new id's handle; a multicast event has the
/// membership's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub uid: u64,
    pub id: Handle,
    pub kind: EventKind,
    /// A negative errno, or a positive reason of the InfiniBand protocol.
    pub status: i32,
    pub detail: Detail,
}

/// What comes with an event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    None,
    /// The peer's terms, with its two depths swapped so that they read as advice to the receiver.
    Connection(Offer),
    Datagram {
        qpn: Qpn,
        qkey: u32,
        address: AddressVector,
        private_data: Vec<u8>,
    },
    Argument(u64),
}

/// The part of an InfiniBand path record that matters here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub sgid: Gid,
    pub dgid: Gid,
    pub slid: Lid,
    pub dlid: Lid,
    pub pkey: Pkey,
    pub mtu: Mtu,
    pub sl: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub packet_life_time: u8,
}

/// All that is known of where an id is and where it leads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Route {
    pub space: PortSpace,
    pub source: Option<Endpoint>,
    pub destination: Option<Endpoint>,
    pub device: Option<BoundDevice>,
    pub path: Option<Path>,
}

/// The port that an id is bound to.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BoundDevice {
    pub node_guid: Guid,
    pub index: u32,
    pub port: u8,
    pub pkey: Pkey,
    pub sgid: Gid,
    pub dgid: Gid,
}

/// Arguments for `ibv_modify_qp`. Those that are present make up its mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpAttributes {
    /// Whether the state that was asked for belongs in the mask.
    pub changes_state: bool,
    pub access: Option<RemoteAccess>,
    pub pkey_index: Option<u16>,
    pub port: Option<u8>,
    pub qkey: Option<u32>,
    pub address: Option<AddressVector>,
    pub path_mtu: Option<Mtu>,
    pub dest_qpn: Option<Qpn>,
    pub rq_psn: Option<Psn>,
    pub sq_psn: Option<Psn>,
    pub max_dest_rd_atomic: Option<u8>,
    pub max_rd_atomic: Option<u8>,
    pub min_rnr_timer: Option<u8>,
    pub timeout: Option<u8>,
    pub retry_count: Option<u8>,
    pub rnr_retry: Option<u8>,
}

/// What a peer may do through a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteAccess {
    pub write: bool,
    pub read: bool,
    pub atomic: bool,
}
