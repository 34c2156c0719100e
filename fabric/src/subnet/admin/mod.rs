//! The built-in subnet administrator (SA): the database that `saquery` asks, and path and multicast requests go to.

mod groups;
mod paths;
mod records;

pub use groups::Groups;

use super::Subnets;
use super::agents::attribute::SM_INFO;
use crate::address::Lid;
use crate::mad::layout::{administration as header, common, directed};
use crate::mad::{Class, Datagram, Field, Mad, Method, Refusal, SIZE};
use crate::topology::{End, PortId, PortState, Topology};

const CLASS_PORT_INFO: u16 = 0x01;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;

/// Multicast, and PortInfoRecords that match by the bits of their capability mask.
const CAPABILITIES: u16 = 0x0200 | 0x2000;
/// Every path of 700 ports fits. A larger answer would hold the supervisor up.
const MOST_BYTES: usize = 32 << 20;
const HEADER_BYTES: usize = SIZE - 200;

/// A request's record, and which of its fields count.
#[derive(Clone, Copy)]
struct Query<'a> {
    from: PortId,
    subnet: usize,
    components: u64,
    template: &'a [u8],
}

impl Query<'_> {
    /// The value that the query demands of a field, if any.
    fn wants(&self, field: Field) -> Option<u64> {
        field.is_in(self.components).then(|| field.get(self.template))
    }

    /// Whether a record has the demanded value in each of these fields.
    fn matches(&self, record: &[u8], fields: impl IntoIterator<Item = Field>) -> bool {
        fields.into_iter().all(|field| !field.is_in(self.components) || field.agrees(record, self.template))
    }
}

/// The records of an answer, each padded to eight bytes.
struct Table {
    bytes: Vec<u8>,
    stride: usize,
}

impl Table {
    fn push(&mut self, record: &[u8]) -> Result<(), Refusal> {
        if self.bytes.len() > MOST_BYTES {
            return Err(Refusal::NoResources);
        }
        self.stride = record.len().next_multiple_of(8);
        self.bytes.extend(record);
        self.bytes.resize(self.bytes.len() + self.stride - record.len(), 0);
        Ok(())
    }
}

impl Subnets {
    /// Turns a request into its response, if it is for the built-in manager. That answers at the LID that the port
    /// knows it by, whatever has become of the host that it is said to run on.
    pub(super) fn serve_as_manager(&mut self, topology: &Topology, from: PortId, datagram: &mut Datagram) -> bool {
        let (record, mad) = (self.record(End::Host(from)), &mut datagram.mad);
        let subnet = record.subnet;
        let is_for_manager = self.is_built_in(topology, subnet)
            && record.state == PortState::Active
            && datagram.lid != Lid(0)
            && datagram.lid == topology.port(from).sm_lid
            && datagram.qpn == u32::from(!mad.class().is_smp())
            && mad.get(common::BASE_VERSION) == 1
            && !mad.is_response();
        match mad.class() {
            Class::SUBNET if is_for_manager && mad.method() == Method::GET && mad.attribute() == SM_INFO => {
                mad.part_mut(directed::DATA).copy_from_slice(&self.sm_info(topology, subnet));
                mad.respond(Ok(()));
            }
            Class::ADMINISTRATION if is_for_manager => *mad = self.administer(topology, from, mad),
            _ => return false,
        }
        self.subnets[subnet].activity = self.subnets[subnet].activity.wrapping_add(1);
        true
    }

    fn administer(&mut self, topology: &Topology, from: PortId, request: &Mad) -> Mad {
        let components = request.get(header::COMPONENTS);
        let query = Query { from, subnet: self.hosts[&from].subnet, components, template: request.part(header::DATA) };
        let mut table = Table { bytes: Vec::new(), stride: 0 };
        let outcome = self.look_up(topology, request, query, &mut table).and_then(|()| match table.bytes.len() {
            _ if request.method() == Method::GET_TABLE => Ok(()),
            0 => Err(Refusal::NoRecords),
            length if length > table.stride => Err(Refusal::TooManyRecords),
            _ => Ok(()),
        });
        if outcome.is_err() {
            table = Table { bytes: Vec::new(), stride: 0 };
        }

        let mut response = Mad::packet(&request.bytes()[..common::SIZE]);
        response.respond(outcome);
        response.set(header::COMPONENTS, components);
        response.set(header::RECORD_WORDS, table.stride as u64 / 8);
        let bytes = [&response.bytes()[..HEADER_BYTES], &table.bytes].concat();
        if request.method() == Method::GET_TABLE { Mad::transfer(bytes, HEADER_BYTES) } else { Mad::packet(&bytes) }
    }

    fn look_up(&mut self, topology: &Topology, request: &Mad, query: Query, table: &mut Table) -> Result<(), Refusal> {
        if request.get(common::CLASS_VERSION) != 2 {
            return Err(Refusal::BadVersion);
        }
        match (request.method(), request.attribute()) {
            (Method::GET, CLASS_PORT_INFO) => {
                let mut info = [0; 72];
                Self::describe_class(&mut info, 2, CAPABILITIES);
                table.push(&info)
            }
            (Method::GET, PATH_RECORD) => self.find_paths(topology, query, Some(1), table),
            (Method::GET_TABLE, PATH_RECORD) => self.find_paths(topology, query, None, table),
            (Method::GET | Method::GET_TABLE, MEMBER_RECORD) => self.find_groups(query, table),
            (Method::GET | Method::GET_TABLE, attribute) => self.find_records(topology, attribute, query, table),
            (Method::SET, MEMBER_RECORD) => table.push(&self.join(topology, query)?),
            (Method::DELETE, MEMBER_RECORD) => table.push(&self.leave(topology, query)?),
            (Method::SET | Method::DELETE, _) => Err(Refusal::BadAttribute),
            _ => Err(Refusal::BadMethod),
        }
    }

    /// The ports with LIDs that are up.
    fn known_ports(&self, topology: &Topology, subnet: usize) -> impl Iterator<Item = End> {
        let is_known = |end: &End| self.record(*end).is_up() && !super::lids(topology, *end).is_empty();
        self.end_ports(subnet).filter(is_known)
    }
}
