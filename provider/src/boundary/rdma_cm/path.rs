//! Path records, in the wire format that `ib_path_rec_data` wraps and in the older `ib_user_path_rec`.

use fabric::address::{Gid, Lid, Mtu, Pkey};
use fabric::cm::Path;
use fabric::{VerbError, require, verb_error};

use crate::sys;

const SIZE: usize = size_of::<sys::ib_path_rec_data>();
/// The one kind of path that the kernel uses.
const FLAGS: u32 = sys::IB_PATH_GMP | sys::IB_PATH_PRIMARY | sys::IB_PATH_BIDIRECTIONAL;
/// The selector that says that a value is exact, not a bound.
const EXACTLY: u8 = 2;
const REVERSIBLE: u8 = 0x80;

pub fn pack(path: &Path) -> Vec<u8> {
    let exactly = |value: u8| EXACTLY << 6 | value;
    [
        &FLAGS.to_ne_bytes()[..],
        &[0; 12],
        &path.dgid.0,
        &path.sgid.0,
        &path.dlid.0.to_be_bytes(),
        &path.slid.0.to_be_bytes(),
        &(path.flow_label << 8 | u32::from(path.hop_limit)).to_be_bytes(),
        &[path.traffic_class, REVERSIBLE],
        &path.pkey.0.to_be_bytes(),
        &[0, path.sl, exactly(path.mtu as u8), exactly(0), exactly(path.packet_life_time)],
        &[0; 7],
    ]
    .concat()
}

/// The primary path among `records`.
pub fn unpack(records: &[u8]) -> Result<Path, VerbError> {
    let (records, rest) = records.as_chunks::<SIZE>();
    require!(rest.is_empty(), EINVAL, "a path record has {SIZE} bytes, and {} are left over", rest.len());
    let record = records.iter().find(|record| record.starts_with(&FLAGS.to_ne_bytes()));
    let record = record.ok_or_else(|| verb_error!(EINVAL, "no path is primary and bidirectional"))?;
    let gid = |offset: usize| Gid(std::array::from_fn(|index| record[offset + index]));
    let short = |offset: usize| u16::from_be_bytes([record[offset], record[offset + 1]]);
    let mtu = record[62] & 0x3f;
    Ok(Path {
        dgid: gid(16),
        sgid: gid(32),
        dlid: Lid(short(48)),
        slid: Lid(short(50)),
        flow_label: u32::from_be_bytes([0, record[52] & 0xf, record[53], record[54]]),
        hop_limit: record[55],
        traffic_class: record[56],
        pkey: Pkey(short(58)),
        sl: record[61] & 0xf,
        mtu: Mtu::from_code(mtu.into()).ok_or_else(|| verb_error!(EINVAL, "the path's MTU code is {mtu}"))?,
        packet_life_time: record[64] & 0x3f,
    })
}

pub fn to_user(path: &Path) -> sys::ib_user_path_rec {
    sys::ib_user_path_rec {
        dgid: path.dgid.0,
        sgid: path.sgid.0,
        dlid: path.dlid.0.to_be(),
        slid: path.slid.0.to_be(),
        flow_label: path.flow_label.to_be(),
        reversible: 1,
        mtu: path.mtu as u32,
        pkey: path.pkey.0.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        numb_path: 1,
        sl: path.sl,
        mtu_selector: EXACTLY,
        rate_selector: EXACTLY,
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.packet_life_time,
        ..Default::default()
    }
}
