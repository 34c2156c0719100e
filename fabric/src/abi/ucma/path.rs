//! Path records, in the wire format that `ib_path_rec_data` wraps and in the older `ib_user_path_rec`.

use zerocopy::FromZeros;

use super::layout::{PathData, UserPath, read};
use crate::address::{Gid, Lid, Mtu, Pkey};
use crate::cm::Path;
use crate::{VerbError, require, verb_error};

const SIZE: usize = size_of::<PathData>();
/// The one kind of path that the kernel uses: `IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL`.
const FLAGS: u32 = 0b10_1011;
/// The selector that says that a value is exact, not a bound. It takes the two high bits of the value's byte.
const EXACTLY: u8 = 2;
const VALUE_MASK: u8 = 0x3f;
const REVERSIBLE: u8 = 0x80;

pub fn pack(path: &Path) -> PathData {
    let exactly = |value: u8| EXACTLY << 6 | value;
    PathData {
        flags: FLAGS,
        dgid: path.dgid.0,
        sgid: path.sgid.0,
        dlid: path.dlid.0.into(),
        slid: path.slid.0.into(),
        flow_label_and_hop_limit: (path.flow_label << 8 | u32::from(path.hop_limit)).into(),
        traffic_class: path.traffic_class,
        reversible: REVERSIBLE,
        pkey: path.pkey.0.into(),
        qos_and_sl: u16::from(path.sl).into(),
        mtu: exactly(path.mtu as u8),
        rate: exactly(0),
        packet_life_time: exactly(path.packet_life_time),
        ..FromZeros::new_zeroed()
    }
}

/// The primary path among `records`.
pub fn unpack(records: &[u8]) -> Result<Path, VerbError> {
    let rest = records.len() % SIZE;
    require!(rest == 0, EINVAL, "a path record has {SIZE} bytes, and {rest} are left over");
    let record = records.chunks(SIZE).map(read::<PathData>).find(|record| record.flags == FLAGS);
    let record = record.ok_or_else(|| verb_error!(EINVAL, "no path is primary and bidirectional"))?;
    let mtu = record.mtu & VALUE_MASK;
    Ok(Path {
        dgid: Gid(record.dgid),
        sgid: Gid(record.sgid),
        dlid: Lid(record.dlid.get()),
        slid: Lid(record.slid.get()),
        flow_label: record.flow_label_and_hop_limit.get() >> 8 & 0xf_ffff,
        hop_limit: record.flow_label_and_hop_limit.get() as u8,
        traffic_class: record.traffic_class,
        pkey: Pkey(record.pkey.get()),
        sl: record.qos_and_sl.get() as u8 & 0xf,
        mtu: Mtu::from_code(mtu.into()).ok_or_else(|| verb_error!(EINVAL, "the path's MTU code is {mtu}"))?,
        packet_life_time: record.packet_life_time & VALUE_MASK,
    })
}

pub fn to_user(path: &Path) -> UserPath {
    UserPath {
        dgid: path.dgid.0,
        sgid: path.sgid.0,
        dlid: path.dlid.0.into(),
        slid: path.slid.0.into(),
        flow_label: path.flow_label.into(),
        reversible: 1,
        mtu: path.mtu as u32,
        pkey: path.pkey.0.into(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        numb_path: 1,
        sl: path.sl,
        mtu_selector: EXACTLY,
        rate_selector: EXACTLY,
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.packet_life_time,
        ..FromZeros::new_zeroed()
    }
}
