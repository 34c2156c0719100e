//! PortInfo: how a manager reads a port, gives it its addresses and brings it up.

use super::Block;
use crate::address::{Gid, Lid, Mtu};
use crate::mad::layout::{port_info as info, vendor_port_info as vendor};
use crate::mad::{Field, Refusal};
use crate::subnet::port::{Abilities, FDR10};
use crate::subnet::{Subnets, UNICAST_END, base_lid, end_port};
use crate::topology::{End, PortId, PortState, Topology};
use crate::verbs::AsyncEvent;

/// In the modifier: the manager knows of FDR and later speeds, so its LinkSpeedExtEnabled counts.
pub const KNOWS_EXTENDED_SPEEDS: u32 = 1 << 31;

/// The capability of a port on which a subnet manager runs.
pub const IS_SM: u32 = 0x2;
const HAS_EXTENDED_SPEEDS: u32 = 0x4000;
const HAS_SECOND_MASK: u32 = 0x8000;
/// Traps, SL mapping and a system image GUID.
const SWITCH_CAPABILITIES: u32 = 0x848 | HAS_EXTENDED_SPEEDS;
/// In the second mask: 2X, HDR and NDR.
const NEWER_RATES: u16 = 0x0430;

const POLLING: u64 = 2;
const DISABLED: u64 = 3;
const LINK_UP: u64 = 5;

/// The speeds of LinkSpeed, below FDR10. Those of LinkSpeedExt lie above it.
const BASE_SPEEDS: u8 = FDR10 - 1;
const EXTENDED_SHIFT: u32 = 4;

/// The fields that a Set just stores.
const STORED: [Field; 12] = [
    info::M_KEY,
    info::M_KEY_LEASE,
    info::M_KEY_PROTECTION,
    info::M_KEY_VIOLATIONS,
    info::SM_SL,
    info::VL_HIGH_LIMIT,
    info::INIT_TYPE_REPLY,
    info::VL_STALL_COUNT,
    info::HOQ_LIFE,
    info::SUBNET_TIMEOUT,
    info::PHYSICAL_ERRORS,
    info::OVERRUN_ERRORS,
];

impl Subnets {
    /// `local_port` is the one by which the request came in.
    pub(super) fn port_info(&self, topology: &Topology, end: End, local_port: u8) -> Block {
        let record = self.record(end);
        let mut block = record.info;
        let mut set = |field: Field, value: u64| field.set(&mut block, value);
        set(info::LOCAL_PORT, local_port.into());
        set(info::STATE, record.state as u64);
        let dark = if record.disabled { DISABLED } else { POLLING };
        set(info::PHYSICAL_STATE, if record.is_up() { LINK_UP } else { dark });
        set(info::MTU_CAP, Mtu::B4096 as u64);

        set(info::WIDTH_SUPPORTED, record.supported.widths.into());
        set(info::WIDTH_ENABLED, record.enabled.widths.into());
        set(info::WIDTH_ACTIVE, record.rate.width.into());
        set(info::SPEED_SUPPORTED, (record.supported.speeds & BASE_SPEEDS).into());
        set(info::SPEED_ENABLED, (record.enabled.speeds & BASE_SPEEDS).into());
        // Every faster link shows QDR here.
        set(info::SPEED_ACTIVE, record.rate.speed.min(FDR10 / 2).into());
        set(info::EXT_SPEED_SUPPORTED, (record.supported.speeds >> EXTENDED_SHIFT).into());
        set(info::EXT_SPEED_ENABLED, (record.enabled.speeds >> EXTENDED_SHIFT).into());
        set(info::EXT_SPEED_ACTIVE, (record.rate.speed >> EXTENDED_SHIFT).into());

        if end != end_port(end) {
            set(info::GID_PREFIX, 0);
            return block;
        }
        set(info::LID, base_lid(topology, end).0.into());
        set(info::CAPABILITIES, self.capabilities(topology, end).into());
        set(info::CAPABILITIES_2, NEWER_RATES.into());
        set(info::GUID_CAP, 1);
        if let End::Host(id) = end {
            let port = topology.port(id);
            set(info::LMC, port.lmc.into());
            set(info::SM_LID, port.sm_lid.0.into());
            set(info::MTU_CAP, port.max_mtu as u64);
            set(info::NEIGHBOR_MTU, port.active_mtu as u64);
            set(info::GUID_CAP, port.gid_table_len.min(255).into());
            if let Some(first) = port.gid(0) {
                info::GID_PREFIX.fill(&mut block, &first.gid.0);
            }
        }
        block
    }

    pub(in crate::subnet) fn capabilities(&self, topology: &Topology, end: End) -> u32 {
        let record = self.record(end);
        let stated = match end {
            End::Host(id) if record.supported.speeds >> EXTENDED_SHIFT == 0 => topology.port(id).cap_flags,
            End::Host(id) => topology.port(id).cap_flags | HAS_EXTENDED_SPEEDS,
            End::Switch(..) => SWITCH_CAPABILITIES,
        };
        let subnet = &self.subnets[record.subnet];
        let is_manager = self.is_built_in(topology, record.subnet)
            && subnet.manager_lid != Lid(0)
            && base_lid(topology, end) == subnet.manager_lid;
        stated | HAS_SECOND_MASK | if is_manager { IS_SM } else { 0 }
    }

    /// Either all of a Set takes effect, or none.
    pub(super) fn set_port_info(
        &mut self,
        topology: &mut Topology,
        end: End,
        modifier: u32,
        block: &Block,
    ) -> Result<(), Refusal> {
        let record = self.record(end);
        let enabled = enabled_rates(record.supported, record.enabled, modifier, block).ok_or(Refusal::BadValue)?;
        let is_link = end.number() != 0;
        let are_lids_valid = [info::LID, info::SM_LID].iter().all(|lid| lid.get(block) < UNICAST_END.into());
        let is_valid = (end != end_port(end) || are_lids_valid)
            && (!is_link || may_enter(record.state, info::STATE.get(block)))
            && (!is_link || info::PHYSICAL_STATE.get(block) <= DISABLED)
            && info::OPERATIONAL_VLS.get(block) <= info::VL_CAP.get(&record.info)
            && info::NEIGHBOR_MTU.get(block) <= info::MTU_CAP.get(&self.port_info(topology, end, 0));
        if !is_valid {
            return Err(Refusal::BadValue);
        }

        let record = self.record_mut(end);
        record.enabled = enabled;
        STORED.iter().for_each(|field| field.copy(block, &mut record.info));
        for field in [info::OPERATIONAL_VLS, info::NEIGHBOR_MTU, info::DOWN_DEFAULT_STATE] {
            if field.get(block) != 0 {
                field.copy(block, &mut record.info);
            }
        }
        match end {
            End::Host(id) => self.configure_host(topology, id, block),
            End::Switch(id, 0) => {
                [info::GID_PREFIX, info::SM_LID].iter().for_each(|field| field.copy(block, &mut record.info));
                let lid = Lid(info::LID.get(block) as u16);
                for lid in [std::mem::replace(&mut topology.switch_mut(id).lid, lid), lid] {
                    self.flows.doubt(lid.0..=lid.0);
                }
            }
            End::Switch(..) => {}
        }
        if is_link {
            self.obey_states(topology, end, block);
        }
        Ok(())
    }

    fn configure_host(&mut self, topology: &mut Topology, id: PortId, block: &Block) {
        let old = topology.port(id);
        let mut new = old.clone();
        new.lmc = info::LMC.get(block) as u8;
        // The port ignores the bits of its LID that the LMC covers.
        new.lid = Lid((info::LID.get(block) as u16) >> new.lmc << new.lmc);
        new.reserved_lid = if new.lid == Lid(0) { old.reserved_lid } else { new.lid };
        new.sm_lid = Lid(info::SM_LID.get(block) as u16);
        new.active_mtu = Mtu::from_code(info::NEIGHBOR_MTU.get(block) as u32).unwrap_or(old.active_mtu);
        for Gid(gid) in new.gids.iter_mut().flatten().map(|entry| &mut entry.gid) {
            gid[..8].copy_from_slice(info::GID_PREFIX.bytes(block));
        }

        let is_readdressed = (new.lid, new.lmc) != (old.lid, old.lmc);
        let events = [
            (is_readdressed, AsyncEvent::LidChange),
            (new.sm_lid != old.sm_lid, AsyncEvent::SmChange),
            (new.gids != old.gids, AsyncEvent::GidChange),
            (info::CLIENT_REREGISTER.get(block) == 1, AsyncEvent::ClientReregister),
        ];
        self.changes.events.extend(events.into_iter().filter(|(is_due, _)| *is_due).map(|(_, event)| (id, event)));
        if is_readdressed {
            for port in [old, &new] {
                self.flows.doubt(port.lid.0..=port.lid.0.saturating_add(1 << port.lmc));
            }
        }
        if new != *old {
            *self.edit(topology, id) = new;
        }
    }

    fn obey_states(&mut self, topology: &mut Topology, end: End, block: &Block) {
        let (state, physical) = (info::STATE.get(block), info::PHYSICAL_STATE.get(block));
        if physical != 0 || state == PortState::Down as u64 {
            // A disabled port stays so until it is told to poll.
            self.set_disabled(topology, end, physical == DISABLED || physical == 0 && self.record(end).disabled);
            self.bounce(topology, end);
            self.settle(topology, end);
        } else if let Some(state) = [PortState::Armed, PortState::Active].into_iter().find(|it| *it as u64 == state) {
            self.set_state(topology, end, state);
        }
    }

    pub(super) fn vendor_port_info(&self, end: End) -> Block {
        let record = self.record(end);
        let mut block = [0; 64];
        vendor::SUPPORTED.set(&mut block, record.supported.speeds & FDR10 != 0);
        vendor::ENABLED.set(&mut block, record.enabled.speeds & FDR10 != 0);
        vendor::ACTIVE.set(&mut block, record.rate.speed == FDR10);
        block
    }

    pub(super) fn set_vendor_port_info(&mut self, end: End, block: &Block) -> Result<(), Refusal> {
        let record = self.record_mut(end);
        match (vendor::STATE_CHANGE_ENABLE.get(block) & 1, vendor::ENABLED.get(block) & 1) {
            (0, _) => {}
            (_, 0) => record.enabled.speeds &= !FDR10,
            _ if record.supported.speeds & FDR10 == 0 => return Err(Refusal::BadValue),
            _ => record.enabled.speeds |= FDR10,
        }
        Ok(())
    }
}

/// A manager may take a port down, and up one step at a time. Zero asks for no change.
fn may_enter(now: PortState, wanted: u64) -> bool {
    let next = match now {
        PortState::Init => Some(PortState::Armed),
        PortState::Armed => Some(PortState::Active),
        PortState::Down | PortState::Active => None,
    };
    wanted <= PortState::Down as u64 || next.is_some_and(|next| next as u64 == wanted)
}

/// The widths and speeds that a Set enables for the link's next training, unless it names some that the port lacks.
fn enabled_rates(supported: Abilities, old: Abilities, modifier: u32, block: &Block) -> Option<Abilities> {
    const NO_EXTENDED_SPEED: u64 = 30;
    // Zero asks for no change, and all ones for all that the port has.
    let choose = |field: Field, supported: u8, old: u8| match field.get(block) {
        0 => Some(old),
        all if all == field.most() => Some(supported),
        some => Some(some as u8).filter(|some| some & !supported == 0),
    };
    let widths = choose(info::WIDTH_ENABLED, supported.widths, old.widths)?;
    let base = choose(info::SPEED_ENABLED, supported.speeds & BASE_SPEEDS, old.speeds & BASE_SPEEDS)?;
    let extended = match info::EXT_SPEED_ENABLED.get(block) {
        _ if modifier & KNOWS_EXTENDED_SPEEDS == 0 => old.speeds >> EXTENDED_SHIFT,
        NO_EXTENDED_SPEED => 0,
        _ => choose(info::EXT_SPEED_ENABLED, supported.speeds >> EXTENDED_SHIFT, old.speeds >> EXTENDED_SHIFT)?,
    };
    Some(Abilities { widths, speeds: base | old.speeds & FDR10 | extended << EXTENDED_SHIFT })
}
