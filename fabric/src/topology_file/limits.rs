//! The `limits` table, and the most that the engine can honour for each of its keys.

use super::document::{Result, Table, Value};
use crate::topology::Limits;

/// Queue pair numbers and the indexes in keys have 24 bits.
const OBJECTS: u32 = 1 << 24;
/// `ibv_device_attr` holds its counts in an `int`.
const ANY: u32 = i32::MAX as u32;

macro_rules! numeric_limits {
    ($($field:ident <= $most:expr,)+) => {
        const NUMERIC: &[&str] = &[$(stringify!($field)),+];

        /// The largest value that the key of this name may have in `limits`, if it is a numeric one.
        pub fn limit_maximum(name: &str) -> Option<u64> {
            match name {
                $(stringify!($field) => Some(u64::from($most)),)+
                _ => None,
            }
        }

        fn read_numeric(table: Table, limits: &mut Limits) -> Result<()> {
            $(table.set(stringify!($field), &mut limits.$field, |value| value.within(0..=$most))?;)+
            Ok(())
        }
    };
}

numeric_limits! {
    max_mr_size <= u64::MAX,
    page_size_cap <= u64::MAX,
    max_qp <= OBJECTS,
    max_qp_wr <= 32768u32,
    max_sge <= 32u32,
    max_sge_rd <= 32u32,
    max_cq <= OBJECTS,
    max_cqe <= 4_194_303u32,
    max_mr <= OBJECTS,
    max_pd <= OBJECTS,
    max_qp_rd_atom <= 255u32,
    max_res_rd_atom <= ANY,
    max_qp_init_rd_atom <= 255u32,
    max_mw <= OBJECTS,
    max_mcast_grp <= ANY,
    max_mcast_qp_attach <= ANY,
    max_total_mcast_qp_attach <= ANY,
    max_ah <= ANY,
    max_srq <= OBJECTS,
    max_srq_wr <= 32768u32,
    max_srq_sge <= 32u32,
    max_dm_size <= 1u64 << 30,
    max_inline_data <= 1024u32,
    max_msg_sz <= 1u32 << 31,
}

/// The limits of `ibv_device_attr` for objects that user space can't create. They may be given, as 0.
const OBSOLETE: &[&str] = &[
    "max_ee",
    "max_ee_rd_atom",
    "max_ee_init_rd_atom",
    "max_rdd",
    "max_raw_ipv6_qp",
    "max_raw_ethy_qp",
    "max_fmr",
    "max_map_per_fmr",
];

/// Applies a `limits` table. Returns its `max_pkeys`, which is a property of the ports.
pub fn apply(value: Value, limits: &mut Limits) -> Result<Option<u16>> {
    let others = ["max_pkeys", "atomic_cap", "xrc", "on_demand_paging"];
    let table = value.table()?.allow("limit", &[NUMERIC, &others, OBSOLETE])?;
    read_numeric(table, limits)?;
    if table.get("max_sge_rd").is_none() {
        limits.max_sge_rd = limits.max_sge_rd.min(limits.max_sge);
    }
    let atomic_caps = [("none", false), ("hca", true), ("atomic_none", false), ("atomic_hca", true)];
    table.set("atomic_cap", &mut limits.atomics, |value| value.choice(&atomic_caps))?;
    table.set("xrc", &mut limits.xrc, Value::flag)?;
    table.set("on_demand_paging", &mut limits.on_demand_paging, Value::flag)?;
    for key in OBSOLETE {
        table.read(key, |value| value.spelled("0, as it is not emulated", |text| (text == "0").then_some(())))?;
    }
    table.read("max_pkeys", |value| value.within(0..=super::hardware::MAX_TABLE_LEN))
}

/// Takes away what iWARP lacks: datagrams and so multicast, XRC, atomics, and reads into more than one buffer.
pub fn restrict_to_iwarp(limits: &mut Limits) {
    *limits = Limits {
        max_ah: 0,
        max_mcast_grp: 0,
        max_mcast_qp_attach: 0,
        max_total_mcast_qp_attach: 0,
        max_sge_rd: limits.max_sge_rd.min(1),
        atomics: false,
        xrc: false,
        ..*limits
    };
}
