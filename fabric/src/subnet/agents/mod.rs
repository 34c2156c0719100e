//! The agents in every port and switch: one for subnet management (the SMA), one for performance (the PMA).

mod identity;
mod performance;
mod port_info;
mod tables;
mod traps;

pub use port_info::IS_SM;
pub use tables::TableBlock;

use super::{Subnets, end_port};
use crate::mad::layout::{common, directed, port_info as info};
use crate::mad::{Class, Mad, Method, Refusal};
use crate::topology::{End, Topology};

/// The attributes of subnet management.
pub mod attribute {
    pub const NOTICE: u16 = 0x02;
    pub const NODE_DESCRIPTION: u16 = 0x10;
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const GUID_INFO: u16 = 0x14;
    pub const PORT_INFO: u16 = 0x15;
    pub const PKEY_TABLE: u16 = 0x16;
    pub const SL_TO_VL_TABLE: u16 = 0x17;
    pub const VL_ARBITRATION_TABLE: u16 = 0x18;
    pub const LINEAR_FORWARDING_TABLE: u16 = 0x19;
    pub const MULTICAST_FORWARDING_TABLE: u16 = 0x1b;
    pub const SM_INFO: u16 = 0x20;
    pub const VENDOR_PORT_INFO: u16 = 0xff90;
}

/// The data of an SMP.
pub type Block = [u8; 64];

impl Subnets {
    /// Whether the port itself serves a request, instead of a program on its host.
    pub(super) fn is_for_agent(&self, topology: &Topology, at: End, mad: &Mad) -> bool {
        let subnet = self.record(at).subnet;
        let is_built_in_manager =
            || self.is_built_in(topology, subnet) && self.manager_port(topology, subnet) == Some(end_port(at));
        mad.is_get_or_set()
            && match mad.class() {
                Class::SUBNET | Class::DIRECTED => mad.attribute() != attribute::SM_INFO || is_built_in_manager(),
                class => class == Class::PERFORMANCE,
            }
    }

    /// Turns a Get or a Set that came in by `at` into its response.
    ///
    /// # Errors
    /// If it gets none.
    pub(super) fn serve_as_agent(&mut self, topology: &mut Topology, at: End, mad: &mut Mad) -> Result<(), String> {
        *mad = Mad::packet(mad.bytes());
        let outcome = match mad.class() {
            _ if mad.get(common::CLASS_VERSION) != 1 => Err(Refusal::BadVersion),
            Class::PERFORMANCE => self.serve_performance(topology, at, mad),
            _ => {
                let knows_key = self.check_m_key(topology, at, mad)?;
                self.serve_smp(topology, at, mad, knows_key)
            }
        };
        mad.respond(outcome);
        Ok(())
    }

    /// Whether the sender may see the port's M_Key. The key's lease never runs out.
    fn check_m_key(&mut self, topology: &Topology, at: End, mad: &Mad) -> Result<bool, String> {
        let own = &mut self.record_mut(end_port(at)).info;
        let key = info::M_KEY.get(own);
        if key == 0 || key == mad.get(directed::M_KEY) {
            return Ok(true);
        }
        let protection = info::M_KEY_PROTECTION.get(own);
        if mad.method() == Method::GET && protection < 2 {
            return Ok(protection == 0);
        }
        let violations = info::M_KEY_VIOLATIONS.get(own) + 1;
        info::M_KEY_VIOLATIONS.set(own, violations.min(info::M_KEY_VIOLATIONS.most()));
        Err(format!("{} has another M_Key", topology.end_name(end_port(at))))
    }

    /// The response to a Set has the attribute as it now is, even if the Set was refused.
    fn serve_smp(&mut self, topology: &mut Topology, at: End, mad: &mut Mad, knows_key: bool) -> Result<(), Refusal> {
        let (attribute, modifier) = (mad.attribute(), mad.modifier());
        let mut block = [0; 64];
        block.copy_from_slice(mad.part(directed::DATA));
        let written = match mad.method() {
            Method::SET => self.set_attribute(topology, at, attribute, modifier, &block),
            _ => Ok(()),
        };
        let mut block = self.get_attribute(topology, at, attribute, modifier)?;
        if attribute == attribute::PORT_INFO && !knows_key {
            info::M_KEY.set(&mut block, 0u8);
        }
        mad.part_mut(directed::DATA).copy_from_slice(&block);
        written
    }

    pub(super) fn get_attribute(
        &self,
        topology: &Topology,
        at: End,
        attribute: u16,
        modifier: u32,
    ) -> Result<Block, Refusal> {
        match attribute {
            attribute::NODE_DESCRIPTION => Ok(identity::description(topology, at)),
            attribute::NODE_INFO => Ok(identity::node_info(topology, at)),
            attribute::SWITCH_INFO => self.switch_info(at),
            attribute::SM_INFO => Ok(self.sm_info(topology, self.record(at).subnet)),
            attribute::PORT_INFO => Ok(self.port_info(topology, self.named_port(at, modifier)?, at.number())),
            attribute::VENDOR_PORT_INFO => Ok(self.vendor_port_info(self.named_port(at, modifier)?)),
            attribute::GUID_INFO => tables::guids(topology, at, modifier),
            attribute::PKEY_TABLE => self.pkey_block(topology, at, modifier),
            attribute::LINEAR_FORWARDING_TABLE => self.forwarding_block(at, modifier),
            _ => Ok(self.stored_block(self.table_block(at, attribute, modifier)?)),
        }
    }

    fn set_attribute(
        &mut self,
        topology: &mut Topology,
        at: End,
        attribute: u16,
        modifier: u32,
        block: &Block,
    ) -> Result<(), Refusal> {
        match attribute {
            attribute::SWITCH_INFO => self.set_switch_info(at, block),
            attribute::PORT_INFO => self.set_port_info(topology, self.named_port(at, modifier)?, modifier, block),
            attribute::VENDOR_PORT_INFO => self.set_vendor_port_info(self.named_port(at, modifier)?, block),
            attribute::GUID_INFO => self.set_guids(topology, at, modifier, block),
            attribute::PKEY_TABLE => self.set_pkey_block(topology, at, modifier, block),
            attribute::LINEAR_FORWARDING_TABLE => self.set_forwarding_block(at, modifier, block),
            _ => {
                self.tables.insert(self.table_block(at, attribute, modifier)?, *block);
                Ok(())
            }
        }
    }

    /// The port that a modifier names. On a host, 0 means the one that the request came in by.
    fn named_port(&self, at: End, modifier: u32) -> Result<End, Refusal> {
        match (at, u8::try_from(modifier & !port_info::KNOWS_EXTENDED_SPEEDS)) {
            (End::Host(_), Ok(0)) => Ok(at),
            (_, number) => number.ok().and_then(|number| self.sibling(at, number)).ok_or(Refusal::BadValue),
        }
    }
}
