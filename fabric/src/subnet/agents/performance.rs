//! The performance management agent: it reads and resets port counters.

use crate::mad::layout::{class_port_info, extended_counters as wide, performance, port_counters as narrow};
use crate::mad::{Field, Mad, Method, Refusal};
use crate::subnet::Subnets;
use crate::topology::Counter::{self, *};
use crate::topology::{End, Topology};

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

/// The sum over all ports, the extended counters, and PortXmitWait.
const CAPABILITIES: u16 = 0x0100 | 0x0200 | 0x1000;
const ALL_PORTS: u8 = 0xff;

/// In the order of the bits of CounterSelect, and then of CounterSelect2.
const NARROW: &[(Counter, Field)] = &[
    (SymbolErrors, narrow::SYMBOL_ERRORS),
    (LinkErrorRecovery, narrow::LINK_ERROR_RECOVERY),
    (LinkDowned, narrow::LINK_DOWNED),
    (RcvErrors, narrow::RCV_ERRORS),
    (RcvRemotePhysicalErrors, narrow::RCV_REMOTE_PHYSICAL_ERRORS),
    (RcvSwitchRelayErrors, narrow::RCV_SWITCH_RELAY_ERRORS),
    (XmitDiscards, narrow::XMIT_DISCARDS),
    (XmitConstraintErrors, narrow::XMIT_CONSTRAINT_ERRORS),
    (RcvConstraintErrors, narrow::RCV_CONSTRAINT_ERRORS),
    (LocalLinkIntegrityErrors, narrow::LOCAL_LINK_INTEGRITY_ERRORS),
    (ExcessiveBufferOverruns, narrow::EXCESSIVE_BUFFER_OVERRUNS),
    (Vl15Dropped, narrow::VL15_DROPPED),
    (XmitData, narrow::XMIT_DATA),
    (RcvData, narrow::RCV_DATA),
    (XmitPackets, narrow::XMIT_PACKETS),
    (RcvPackets, narrow::RCV_PACKETS),
    (XmitWait, narrow::XMIT_WAIT),
];

const WIDE: &[(Counter, Field)] = &[
    (XmitData, wide::XMIT_DATA),
    (RcvData, wide::RCV_DATA),
    (XmitPackets, wide::XMIT_PACKETS),
    (RcvPackets, wide::RCV_PACKETS),
    (UnicastXmitPackets, wide::UNICAST_XMIT_PACKETS),
    (UnicastRcvPackets, wide::UNICAST_RCV_PACKETS),
    (MulticastXmitPackets, wide::MULTICAST_XMIT_PACKETS),
    (MulticastRcvPackets, wide::MULTICAST_RCV_PACKETS),
];

impl Subnets {
    pub(super) fn serve_performance(&mut self, topology: &Topology, at: End, mad: &mut Mad) -> Result<(), Refusal> {
        let (attribute, is_reset) = (mad.attribute(), mad.method() == Method::SET);
        let data = mad.part_mut(performance::DATA);
        let (layout, selected) = match attribute {
            CLASS_PORT_INFO if !is_reset => {
                Self::describe_class(data, 1, CAPABILITIES);
                return Ok(());
            }
            PORT_COUNTERS => (NARROW, narrow::SELECT.get(data) | narrow::SELECT_2.get(data) << 16),
            PORT_COUNTERS_EXTENDED => (WIDE, wide::SELECT.get(data)),
            _ => return Err(Refusal::BadAttribute),
        };
        let ports = self.selected_ports(topology, at, narrow::PORT.get(data) as u8)?;
        layout.iter().for_each(|(_, field)| field.set(data, 0u8));
        for port in ports {
            if is_reset {
                let rows = layout.iter().enumerate().filter(|(bit, _)| selected >> bit & 1 == 1);
                self.clear_counters(port, rows.map(|(_, (counter, _))| *counter));
            }
            let counters = self.counters(port);
            // Counters stop at their largest value.
            for (counter, field) in layout {
                field.set(data, field.get(data).saturating_add(counters[*counter]).min(field.most()));
            }
        }
        Ok(())
    }

    /// Writes a ClassPortInfo that redirects nowhere.
    pub(in crate::subnet) fn describe_class(data: &mut [u8], version: u8, capabilities: u16) {
        data.fill(0);
        class_port_info::BASE_VERSION.set(data, 1u8);
        class_port_info::CLASS_VERSION.set(data, version);
        class_port_info::CAPABILITIES.set(data, capabilities);
        class_port_info::RESPONSE_TIME.set(data, 18u8);
    }

    fn selected_ports(&self, topology: &Topology, at: End, number: u8) -> Result<Vec<End>, Refusal> {
        let count = match at {
            End::Host(port) => topology.device(port.device).ports.len() as u8,
            End::Switch(id, _) => topology.switch(id).ports,
        };
        match (at, number) {
            (_, ALL_PORTS) => Ok((1..=count).filter_map(|number| self.sibling(at, number)).collect()),
            (End::Host(_), 0) => Ok(vec![at]),
            _ => self.sibling(at, number).map(|port| vec![port]).ok_or(Refusal::BadValue),
        }
    }
}
