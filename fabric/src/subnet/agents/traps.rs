//! What ports tell their subnet manager unasked. A trap is sent once; the manager's sweeps make up for a lost one.

use super::{IS_SM, attribute, identity};
use crate::address::Lid;
use crate::mad::layout::{common, directed, node_info, notice, port_info};
use crate::mad::{Class, Datagram, Field, Mad, Method};
use crate::subnet::manager::Routes;
use crate::subnet::{Subnets, base_lid};
use crate::topology::{End, PortId, Topology};

/// A trap's number and its type.
type Trap = (u16, u8);
const LINK_CHANGED: Trap = (128, 1);
const CAPABILITIES_CHANGED: Trap = (144, 4);

impl Subnets {
    /// Says whether a program has a port's `issm` file open, and so runs a subnet manager there.
    pub fn host_manager(&mut self, topology: &mut Topology, id: PortId, is_running: bool) {
        let Some(subnet) = self.hosts.get(&id).map(|record| record.subnet) else { return };
        let port = self.edit(topology, id);
        port.cap_flags = if is_running { port.cap_flags | IS_SM } else { port.cap_flags & !IS_SM };
        let (end, record) = (End::Host(id), &mut self.subnets[subnet]);
        if is_running {
            record.external_managers += 1;
        } else {
            record.external_managers = record.external_managers.saturating_sub(1);
            // The built-in manager carries on at the LID that the ports now know.
            if port.sm_lid != Lid(0) {
                record.manager_lid = port.sm_lid;
            }
            self.sweep(topology, subnet, Routes::Keep);
            self.flows.doubt(..);
            self.follow_flows(topology);
        }
        let details = [
            (notice::PORT_LID, base_lid(topology, end).0.into()),
            (notice::CAPABILITIES, self.capabilities(topology, end)),
        ];
        self.send_trap(topology, end, CAPABILITIES_CHANGED, &details);
    }

    pub(in crate::subnet) fn send_link_traps(&mut self, topology: &Topology) {
        let mut due = std::mem::take(&mut self.traps_due);
        due.sort_unstable();
        due.dedup();
        for id in due {
            let details = [(notice::SWITCH_LID, topology.switch(id).lid.0.into())];
            self.send_trap(topology, End::Switch(id, 0), LINK_CHANGED, &details);
        }
    }

    fn send_trap(&mut self, topology: &Topology, from: End, (number, kind): Trap, details: &[(Field, u32)]) {
        let info = self.port_info(topology, from, from.number());
        let (lid, manager) = (base_lid(topology, from), Lid(port_info::SM_LID.get(&info) as u16));
        if lid == Lid(0) || manager == Lid(0) {
            return;
        }
        self.last_trap = self.last_trap.wrapping_add(1);
        let mut mad = Mad::request(Class::SUBNET, Method::TRAP, attribute::NOTICE, 0);
        mad.set(common::TID_REQUEST, self.last_trap);
        mad.set(directed::M_KEY, port_info::M_KEY.get(&info));
        let data = mad.part_mut(directed::DATA);
        notice::GENERIC.set(data, true);
        notice::TYPE.set(data, kind);
        notice::PRODUCER.set(data, node_info::NODE_TYPE.get(&identity::node_info(topology, from)));
        notice::TRAP.set(data, number);
        notice::ISSUER.set(data, lid.0);
        details.iter().for_each(|(field, value)| field.set(data, *value));
        let _lost = self.deliver(topology, from, Datagram::to(manager, mad));
    }
}
