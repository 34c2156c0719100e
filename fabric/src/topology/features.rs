//! What a model's driver lacks, and whose habits it has.

use serde::{Deserialize, Serialize};

bitflags::bitflags! {
    /// What some drivers have and others lack, where no limit of `ibv_device_attr` says so. Topology files name each
    /// in lower case.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Features: u32 {
        const RESIZE_CQ = 1 << 0;
        const REREG_MR = 1 << 1;
        /// `ibv_create_cq_ex`.
        const EXTENDED_CQ = 1 << 2;
        /// `ibv_wr_*`.
        const EXTENDED_QP = 1 << 3;
        /// With thread domains.
        const PARENT_DOMAIN = 1 << 4;
        /// Timestamps, and `ibv_query_rt_values_ex`.
        const CLOCK = 1 << 5;
        const UC = 1 << 6;
        const SQD = 1 << 7;
        const ATOMIC_WRITE = 1 << 8;
        /// Of host memory.
        const ZERO_BASED = 1 << 9;
        const DMABUF = 1 << 10;
        const ECE = 1 << 11;
        /// `ports/N/counters`, which Linux makes only for a driver that answers performance queries.
        const PORT_COUNTERS = 1 << 12;
    }
}

/// Where drivers treat the same misuse differently, whose way a device has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    /// It refuses misuse as early and as plainly as it can.
    #[default]
    Plain,
    Mlx5,
    /// It has UD and SRD alone.
    Efa,
}

/// What an EFA's SRD has beyond sends, which differs between its generations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EfaRdma {
    None,
    Read,
    #[default]
    ReadAndWrite,
}

/// What EFA allows beyond the limits of `ibv_device_attr`.
pub mod efa {
    pub const MAX_RECV_WR: u32 = 32768;
    pub const MAX_RECV_SGE: u32 = 3;
    pub const MAX_RDMA_SIZE: u32 = 1 << 30;
}
