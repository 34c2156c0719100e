//! The administrator's records of nodes, ports, links and tables. Each wraps what the port's own agent would answer.

use super::{Query, Table};
use crate::mad::layout::{
    forwarding_record, guid_record, link_record, node_info, node_record, pkey_record, port_info, port_info_record,
    sm_info, sm_info_record, switch_info, switch_info_record,
};
use crate::mad::{Field, Refusal};
use crate::subnet::agents::attribute;
use crate::subnet::forward::Lane;
use crate::subnet::{Subnets, base_lid, lids};
use crate::topology::{End, Topology};

const NODE: u16 = 0x11;
const PORT_INFO: u16 = 0x12;
const SWITCH_INFO: u16 = 0x14;
const FORWARDING: u16 = 0x15;
const SM_INFO: u16 = 0x18;
const LINK: u16 = 0x20;
const GUIDS: u16 = 0x30;
const PKEYS: u16 = 0x33;

/// The records that one port with a LID has, before the query's other fields are compared.
type Collect = fn(&Subnets, &Topology, End, Query) -> Vec<Vec<u8>>;

fn embedded(outer: Field, inner: &[Field]) -> impl Iterator<Item = Field> {
    inner.iter().map(move |field| field.within(outer))
}

/// A record of `size` bytes, with the first of them left for the LID.
fn record(size: usize, numbers: &[(Field, u32)], content: (Field, &[u8])) -> Vec<u8> {
    let mut record = vec![0; size];
    numbers.iter().for_each(|(field, number)| field.set(&mut record, *number));
    content.0.fill(&mut record, content.1);
    record
}

impl Subnets {
    pub(super) fn find_records(
        &self,
        topology: &Topology,
        attribute: u16,
        query: Query,
        table: &mut Table,
    ) -> Result<(), Refusal> {
        let (collect, compared): (Collect, Vec<Field>) = match attribute {
            NODE => (Self::node_records, embedded(node_record::INFO, node_info::ALL).collect()),
            PORT_INFO => {
                let exact = embedded(port_info_record::INFO, port_info::ALL);
                let exact = exact.filter(|field| *field != port_info::CAPABILITIES.within(port_info_record::INFO));
                (Self::port_records, exact.chain([port_info_record::PORT]).collect())
            }
            SWITCH_INFO => (Self::switch_records, embedded(switch_info_record::INFO, switch_info::ALL).collect()),
            FORWARDING => (Self::forwarding_records, vec![forwarding_record::BLOCK]),
            SM_INFO => (Self::manager_records, embedded(sm_info_record::INFO, sm_info::ALL).collect()),
            LINK => (Self::link_records, link_record::ALL[1..].to_vec()),
            GUIDS => (Self::guid_records, vec![guid_record::BLOCK]),
            PKEYS => (Self::pkey_records, vec![pkey_record::BLOCK, pkey_record::PORT]),
            _ => return Err(Refusal::BadAttribute),
        };
        // Every record starts with its port's LID, and any of the port's LIDs finds it.
        let wanted = query.wants(node_record::LID);
        let is_wanted = |end: &End| wanted.is_none_or(|lid| lids(topology, *end).contains(&(lid as u16)));
        for end in self.known_ports(topology, query.subnet).filter(is_wanted) {
            for mut record in collect(self, topology, end, query) {
                node_record::LID.set(&mut record, base_lid(topology, end).0);
                if query.matches(&record, compared.iter().copied()) {
                    table.push(&record)?;
                }
            }
        }
        Ok(())
    }

    fn node_records(&self, topology: &Topology, end: End, query: Query) -> Vec<Vec<u8>> {
        let get = |attribute| self.get_attribute(topology, end, attribute, 0).unwrap_or([0; 64]);
        let mut record = record(node_record::SIZE, &[], (node_record::INFO, &get(attribute::NODE_INFO)));
        node_record::DESCRIPTION.fill(&mut record, &get(attribute::NODE_DESCRIPTION));
        // The description's bit follows those of NodeInfo's fields.
        let is_named = query.components & node_record::DESCRIPTION.component() << (node_info::ALL.len() - 1) != 0;
        if is_named && !node_record::DESCRIPTION.agrees(&record, query.template) { Vec::new() } else { vec![record] }
    }

    /// A host's port alone, or all the ports of a switch.
    fn ports_under(topology: &Topology, end: End) -> impl Iterator<Item = End> {
        let last = if let End::Switch(id, _) = end { topology.switch(id).ports } else { end.number() };
        (end.number()..=last).map(move |number| end.sibling(number))
    }

    fn port_records(&self, topology: &Topology, end: End, query: Query) -> Vec<Vec<u8>> {
        let needed = query.wants(port_info::CAPABILITIES.within(port_info_record::INFO)).unwrap_or(0);
        let of_port = |port: End| {
            let mut info = self.get_attribute(topology, end, attribute::PORT_INFO, port.number().into()).ok()?;
            port_info::M_KEY.set(&mut info, 0u8);
            let numbers = [(port_info_record::PORT, port.number().into())];
            (port_info::CAPABILITIES.get(&info) & needed == needed)
                .then(|| record(port_info_record::SIZE, &numbers, (port_info_record::INFO, &info)))
        };
        Self::ports_under(topology, end).filter_map(of_port).collect()
    }

    fn switch_records(&self, topology: &Topology, end: End, _: Query) -> Vec<Vec<u8>> {
        let info = self.get_attribute(topology, end, attribute::SWITCH_INFO, 0);
        info.iter().map(|info| record(switch_info_record::SIZE, &[], (switch_info_record::INFO, info))).collect()
    }

    fn manager_records(&self, topology: &Topology, end: End, query: Query) -> Vec<Vec<u8>> {
        let is_manager = base_lid(topology, end) == self.subnets[query.subnet].manager_lid;
        let info = is_manager.then(|| self.sm_info(topology, query.subnet));
        info.iter().map(|info| record(sm_info_record::SIZE, &[], (sm_info_record::INFO, info))).collect()
    }

    fn link_records(&self, topology: &Topology, end: End, _: Query) -> Vec<Vec<u8>> {
        let of_port = |port: End| {
            let peer = self.far_end(port, Lane::Management)?;
            let numbers =
                [(link_record::FROM_PORT, port.number().into()), (link_record::TO_PORT, peer.number().into())];
            Some(record(link_record::SIZE, &numbers, (link_record::TO_LID, &base_lid(topology, peer).0.to_be_bytes())))
        };
        Self::ports_under(topology, end).filter_map(of_port).collect()
    }

    /// Each block of one of a port's tables, with its index.
    fn blocks(&self, topology: &Topology, end: End, attribute: u16) -> impl Iterator<Item = (u32, [u8; 64])> {
        (0..).map_while(move |index| Some((index, self.get_attribute(topology, end, attribute, index).ok()?)))
    }

    fn forwarding_records(&self, topology: &Topology, end: End, _: Query) -> Vec<Vec<u8>> {
        use forwarding_record::*;
        let End::Switch(id, _) = end else { return Vec::new() };
        let used = switch_info::LINEAR_TOP.get(&self.switches[id.0].info) as usize / 64 + 1;
        let blocks = self.blocks(topology, end, attribute::LINEAR_FORWARDING_TABLE).take(used);
        blocks.map(|(index, block)| record(SIZE, &[(BLOCK, index)], (PORTS, &block))).collect()
    }

    fn guid_records(&self, topology: &Topology, end: End, _: Query) -> Vec<Vec<u8>> {
        use guid_record::{BLOCK, GUIDS, SIZE};
        let blocks = self.blocks(topology, end, attribute::GUID_INFO);
        blocks.map(|(index, block)| record(SIZE, &[(BLOCK, index)], (GUIDS, &block))).collect()
    }

    fn pkey_records(&self, topology: &Topology, end: End, _: Query) -> Vec<Vec<u8>> {
        use pkey_record::{BLOCK, PKEYS, PORT, SIZE};
        let blocks = self.blocks(topology, end, attribute::PKEY_TABLE);
        blocks
            .map(|(index, block)| record(SIZE, &[(BLOCK, index), (PORT, end.number().into())], (PKEYS, &block)))
            .collect()
    }
}
