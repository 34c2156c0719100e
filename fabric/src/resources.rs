//! A node's objects and counters, as `rdma resource` and `rdma statistic` show them.

use serde::{Deserialize, Serialize};

use crate::address::{Psn, Qpn};
use crate::cm::ListedId;
use crate::topology::PortId;
use crate::verbs::{QpState, Transport};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    pub objects: Vec<Resource>,
    /// Each port's `hw_counters`, in the order of its device's table.
    pub counters: Vec<(PortId, Vec<u64>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resource {
    /// The device's index in its node.
    pub device: usize,
    pub pid: u32,
    pub number: u32,
    pub detail: Detail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Detail {
    Context,
    Pd {
        context: u32,
        users: u64,
    },
    Cq {
        context: u32,
        users: u64,
        entries: u32,
    },
    Mr {
        pd: u32,
        length: u64,
    },
    Srq {
        pd: u32,
    },
    /// It has a port from INIT on. A connected one has its peer's number, and the sequence number that it expects.
    Qp {
        pd: u32,
        port: u8,
        transport: Transport,
        state: QpState,
        sq_psn: Psn,
        peer: Option<(Qpn, Psn)>,
    },
    CmId(ListedId),
}
