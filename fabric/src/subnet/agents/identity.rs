//! What a device, a switch and the built-in manager say about themselves.

use super::Block;
use super::tables::{FORWARDED_LIDS, MULTICAST_LIDS, SWITCH_PKEYS};
use crate::mad::Refusal;
use crate::mad::layout::{node_info as node, sm_info, switch_info as switch};
use crate::subnet::Subnets;
use crate::topology::{End, NodeType, Topology};

pub fn description(topology: &Topology, at: End) -> Block {
    let text = match at {
        End::Host(port) => &topology.device(port.device).node_desc,
        End::Switch(id, _) => &topology.switch(id).node_desc,
    };
    let mut block = [0; 64];
    block.iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
    block
}

pub fn node_info(topology: &Topology, at: End) -> Block {
    let mut block = [0; 64];
    let mut set = |field: crate::mad::Field, value: u64| field.set(&mut block, value);
    set(node::BASE_VERSION, 1);
    set(node::CLASS_VERSION, 1);
    set(node::LOCAL_PORT, at.number().into());
    match at {
        End::Host(id) => {
            let (device, port) = (topology.device(id.device), topology.port(id));
            // A device that calls itself a switch in sysfs still forwards nothing.
            set(
                node::NODE_TYPE,
                if device.node_type == NodeType::Router { NodeType::Router } else { NodeType::Ca } as u64,
            );
            set(node::PORTS, device.ports.len() as u64);
            set(node::SYSTEM_GUID, device.sys_image_guid.0);
            set(node::NODE_GUID, device.node_guid.0);
            set(node::PORT_GUID, port.guid.0);
            set(node::PARTITIONS, port.pkey_table_len.into());
            set(node::DEVICE_ID, device.identity.vendor_part_id.into());
            set(node::REVISION, device.identity.hw_ver.into());
            set(node::VENDOR_ID, device.identity.vendor_id.into());
        }
        End::Switch(id, _) => {
            let switch = topology.switch(id);
            set(node::NODE_TYPE, NodeType::Switch as u64);
            set(node::PORTS, switch.ports.into());
            set(node::SYSTEM_GUID, switch.sys_image_guid.0);
            set(node::NODE_GUID, switch.guid.0);
            set(node::PORT_GUID, switch.guid.0);
            set(node::PARTITIONS, SWITCH_PKEYS as u64);
            set(node::DEVICE_ID, switch.device_id.into());
            set(node::VENDOR_ID, switch.vendor_id.into());
        }
    }
    block
}

impl Subnets {
    pub(super) fn switch_info(&self, at: End) -> Result<Block, Refusal> {
        let End::Switch(id, _) = at else { return Err(Refusal::BadAttribute) };
        let mut block = [0; 64];
        block[..switch::SIZE].copy_from_slice(&self.switches[id.0].info);
        switch::LINEAR_CAP.set(&mut block, FORWARDED_LIDS as u64);
        switch::MULTICAST_CAP.set(&mut block, MULTICAST_LIDS as u64);
        Ok(block)
    }

    pub(super) fn set_switch_info(&mut self, at: End, block: &Block) -> Result<(), Refusal> {
        let End::Switch(id, _) = at else { return Err(Refusal::BadAttribute) };
        let own = &mut self.switches[id.0].info;
        let (old_top, top) = (switch::LINEAR_TOP.get(own) as u16, switch::LINEAR_TOP.get(block) as u16);
        if usize::from(top) >= FORWARDED_LIDS {
            return Err(Refusal::BadValue);
        }
        for field in [switch::LINEAR_TOP, switch::DEFAULT_PORTS, switch::LIFETIME, switch::MULTICAST_TOP] {
            field.copy(block, own);
        }
        // Writing a one clears it.
        if switch::STATE_CHANGE.get(block) == 1 {
            switch::STATE_CHANGE.set(own, false);
        }
        if top != old_top {
            self.flows.doubt(top.min(old_top)..=top.max(old_top));
        }
        Ok(())
    }

    pub(in crate::subnet) fn sm_info(&self, topology: &Topology, subnet: usize) -> Block {
        const MASTER: u8 = 3;
        let mut block = [0; 64];
        if let Some(port) = self.manager_port(topology, subnet) {
            sm_info::GUID.set(&mut block, node::PORT_GUID.get(&node_info(topology, port)));
        }
        sm_info::ACTIVITY.set(&mut block, self.subnets[subnet].activity);
        sm_info::STATE.set(&mut block, MASTER);
        block
    }
}
