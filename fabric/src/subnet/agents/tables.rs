//! The tables that a manager reads and writes in blocks of 64 bytes: forwarding, pkeys, GUIDs and virtual lanes.

use super::{Block, attribute, identity};
use crate::address::{Gid, Pkey};
use crate::mad::Refusal;
use crate::mad::layout::node_info;
use crate::subnet::{NO_PORT, Subnets, UNICAST_END, end_port};
use crate::topology::{End, GidEntry, GidType, Topology};
use crate::verbs::AsyncEvent;

pub const FORWARDED_LIDS: usize = UNICAST_END as usize;
pub const MULTICAST_LIDS: usize = 1024;
/// Of a switch's port 0. Its other ports leave partitions to the hosts.
pub const SWITCH_PKEYS: usize = 32;

const PKEYS_PER_BLOCK: usize = 32;
const GUIDS_PER_BLOCK: usize = 8;

/// One block of a table that is only stored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TableBlock {
    pub port: End,
    attribute: u16,
    index: u32,
}

/// The slots of a table of `length` that a block holds.
fn slots(block: u32, per_block: usize, length: usize) -> Result<std::ops::Range<usize>, Refusal> {
    let first = block as usize * per_block;
    if first < length { Ok(first..length.min(first + per_block)) } else { Err(Refusal::BadValue) }
}

fn guid_slots(topology: &Topology, at: End, block: u32) -> Result<std::ops::Range<usize>, Refusal> {
    let length = if let End::Host(id) = at { topology.port(id).gid_table_len.min(255) } else { 1 };
    slots(block, GUIDS_PER_BLOCK, length as usize)
}

pub fn guids(topology: &Topology, at: End, modifier: u32) -> Result<Block, Refusal> {
    let mut block = [0; 64];
    for (slot, place) in guid_slots(topology, at, modifier)?.zip(block.chunks_mut(8)) {
        match at {
            _ if slot == 0 => place.copy_from_slice(node_info::PORT_GUID.bytes(&identity::node_info(topology, at))),
            End::Host(id) => place.copy_from_slice(&topology.port(id).gid(slot).map_or([0; 16], |it| it.gid.0)[8..]),
            End::Switch(..) => {}
        }
    }
    Ok(block)
}

fn pkeys_in(block: &Block) -> impl Iterator<Item = Pkey> {
    block.chunks(2).map(|pair| Pkey(u16::from_be_bytes([pair[0], pair[1]])))
}

/// Sets slots of a table whose empty end is left out.
fn with_slots<T: Clone + Default + PartialEq>(table: &[T], entries: impl Iterator<Item = (usize, T)>) -> Vec<T> {
    let mut table = table.to_vec();
    for (slot, entry) in entries {
        if entry != T::default() || slot < table.len() {
            table.resize(table.len().max(slot + 1), T::default());
            table[slot] = entry;
        }
    }
    table
}

impl Subnets {
    /// The first GUID is the port's own, and can't be set.
    pub(super) fn set_guids(
        &mut self,
        topology: &mut Topology,
        at: End,
        index: u32,
        block: &Block,
    ) -> Result<(), Refusal> {
        let slots = guid_slots(topology, at, index)?;
        let End::Host(id) = at else { return Ok(()) };
        let port = topology.port(id);
        let entry = |guid: &[u8]| {
            let mut gid = port.gid(0).map_or(Gid::default(), |first| first.gid);
            gid.0[8..].copy_from_slice(guid);
            (guid != [0; 8]).then_some(GidEntry { gid, kind: GidType::Ib, vlan: None })
        };
        let gids = with_slots(&port.gids, slots.zip(block.chunks(8).map(entry)).filter(|(slot, _)| *slot != 0));
        if gids != port.gids {
            self.edit(topology, id).gids = gids;
            self.changes.events.push((id, AsyncEvent::GidChange));
        }
        Ok(())
    }

    /// The used part of the pkey table of a host's port, or of a switch.
    pub(in crate::subnet) fn pkeys(&self, topology: &Topology, at: End) -> Vec<Pkey> {
        match at {
            End::Host(id) => topology.port(id).pkeys.clone(),
            End::Switch(..) => pkeys_in(&self.stored_block(switch_pkeys(at))).collect(),
        }
    }

    fn pkey_slots(topology: &Topology, at: End, modifier: u32) -> Result<std::ops::Range<usize>, Refusal> {
        match at {
            End::Host(id) => slots(modifier & 0xffff, PKEYS_PER_BLOCK, topology.port(id).pkey_table_len.into()),
            End::Switch(..) => slots(modifier, PKEYS_PER_BLOCK, SWITCH_PKEYS),
        }
    }

    pub(super) fn pkey_block(&self, topology: &Topology, at: End, modifier: u32) -> Result<Block, Refusal> {
        let (mut block, pkeys) = ([0; 64], self.pkeys(topology, at));
        for (slot, place) in Self::pkey_slots(topology, at, modifier)?.zip(block.chunks_mut(2)) {
            place.copy_from_slice(&pkeys.get(slot).map_or(0, |pkey| pkey.0).to_be_bytes());
        }
        Ok(block)
    }

    pub(super) fn set_pkey_block(
        &mut self,
        topology: &mut Topology,
        at: End,
        modifier: u32,
        block: &Block,
    ) -> Result<(), Refusal> {
        let slots = Self::pkey_slots(topology, at, modifier)?;
        let End::Host(id) = at else {
            self.tables.insert(switch_pkeys(at), *block);
            return Ok(());
        };
        let pkeys = with_slots(&topology.port(id).pkeys, slots.zip(pkeys_in(block)));
        if pkeys != topology.port(id).pkeys {
            self.edit(topology, id).pkeys = pkeys;
            self.changes.events.push((id, AsyncEvent::PkeyChange));
        }
        Ok(())
    }

    pub(super) fn forwarding_block(&self, at: End, index: u32) -> Result<Block, Refusal> {
        let End::Switch(id, _) = at else { return Err(Refusal::BadAttribute) };
        let (table, first) = (&self.switches[id.0].forwarding, slots(index, 64, FORWARDED_LIDS)?.start);
        Ok(std::array::from_fn(|offset| table.get(first + offset).copied().unwrap_or(NO_PORT)))
    }

    pub(super) fn set_forwarding_block(&mut self, at: End, index: u32, block: &Block) -> Result<(), Refusal> {
        let End::Switch(id, _) = at else { return Err(Refusal::BadAttribute) };
        let (table, lids) = (&mut self.switches[id.0].forwarding, slots(index, 64, FORWARDED_LIDS)?);
        table.resize(table.len().max(lids.end), NO_PORT);
        if table[lids.clone()] != *block {
            table[lids.clone()].copy_from_slice(block);
            self.flows.doubt(lids.start as u16..lids.end as u16);
        }
        Ok(())
    }

    /// The block that a request names, of the tables for virtual lanes and for multicast.
    pub(super) fn table_block(&self, at: End, attribute: u16, modifier: u32) -> Result<TableBlock, Refusal> {
        let [high, middle, input, output] = modifier.to_be_bytes();
        let port = |number| match at {
            End::Host(_) => Some(at),
            End::Switch(..) => self.sibling(at, number),
        };
        let found = match (attribute, at) {
            (attribute::SL_TO_VL_TABLE, End::Host(_)) => Some((at, 0)),
            (attribute::SL_TO_VL_TABLE, _) => port(input).and(port(output)).map(|port| (port, input.into())),
            (attribute::VL_ARBITRATION_TABLE, _) => {
                port(output).filter(|_| high == 0 && (1..=4).contains(&middle)).map(|port| (port, middle.into()))
            }
            (attribute::MULTICAST_FORWARDING_TABLE, End::Switch(..)) => {
                // Each block has 32 LIDs, for the 16 ports that the top four bits choose.
                let (position, block) = (high >> 4, modifier & 0x1ff);
                let exists = (block as usize) < MULTICAST_LIDS / 32;
                port(position * 16).filter(|_| exists).map(|port| (port, block))
            }
            _ => return Err(Refusal::BadAttribute),
        };
        found.map(|(port, index)| TableBlock { port, attribute, index }).ok_or(Refusal::BadValue)
    }

    pub(super) fn stored_block(&self, block: TableBlock) -> Block {
        self.tables.get(&block).copied().unwrap_or_else(|| {
            let start: &[u8] = match block.attribute {
                attribute::PKEY_TABLE => &[0xff, 0xff],
                // The service levels take the four lanes in turn.
                attribute::SL_TO_VL_TABLE => &[0x01, 0x23, 0x01, 0x23, 0x01, 0x23, 0x01, 0x23],
                _ => &[],
            };
            std::array::from_fn(|index| start.get(index).copied().unwrap_or(0))
        })
    }
}

fn switch_pkeys(at: End) -> TableBlock {
    TableBlock { port: end_port(at), attribute: attribute::PKEY_TABLE, index: 0 }
}
