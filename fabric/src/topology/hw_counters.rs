//! The files in a port's `hw_counters`, which each driver names in its own way, and what each counts here.

use serde::{Deserialize, Serialize};

/// Whose names a device has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HwCounters {
    #[default]
    None,
    Mlx5,
    Mlx4,
    BnxtRe,
    Irdma,
    Efa,
}

/// Something that the supervisor sees happen at a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tally {
    // As a requester.
    SendFailed,
    SendFlushed,
    HeardAccessError,
    HeardInvalidRequest,
    HeardRnrNak,
    HeardSequenceNak,
    ImpliedNak,
    AckTimeout,
    RetriesExceeded,
    RnrRetriesExceeded,
    // As a responder.
    ReceiveFailed,
    ReceiveFlushed,
    ReceiveTooShort,
    RefusedAccess,
    NoReceive,
    OutOfSequence,
    Duplicate,
}

/// What a counter follows.
#[derive(Clone, Copy)]
pub enum Source {
    TxBytes,
    RxBytes,
    TxPackets,
    RxPackets,
    WritesServed,
    ReadsServed,
    AtomicsServed,
    Seen(Tally),
    /// Only the fault `count` raises it.
    Idle,
}

use Source::*;
use Tally::*;

/// By Linux's `drivers/infiniband/hw/mlx5/counters.c`.
const MLX5: &[(&str, Source)] = &[
    ("rx_write_requests", WritesServed),
    ("rx_read_requests", ReadsServed),
    ("rx_atomic_requests", AtomicsServed),
    ("rx_dct_connect", Idle),
    ("out_of_buffer", Seen(NoReceive)),
    ("out_of_sequence", Seen(OutOfSequence)),
    ("duplicate_request", Seen(Duplicate)),
    ("rnr_nak_retry_err", Seen(HeardRnrNak)),
    ("packet_seq_err", Seen(HeardSequenceNak)),
    ("implied_nak_seq_err", Seen(ImpliedNak)),
    ("local_ack_timeout_err", Seen(AckTimeout)),
    ("resp_local_length_error", Seen(ReceiveTooShort)),
    ("resp_cqe_error", Seen(ReceiveFailed)),
    ("req_cqe_error", Seen(SendFailed)),
    ("req_remote_invalid_request", Seen(HeardInvalidRequest)),
    ("req_remote_access_errors", Seen(HeardAccessError)),
    ("resp_remote_access_errors", Seen(RefusedAccess)),
    ("resp_cqe_flush_error", Seen(ReceiveFlushed)),
    ("req_cqe_flush_error", Seen(SendFlushed)),
    ("req_transport_retries_exceeded", Seen(RetriesExceeded)),
    ("req_rnr_retries_exceeded", Seen(RnrRetriesExceeded)),
    ("roce_adp_retrans", Idle),
    ("roce_adp_retrans_to", Idle),
    ("roce_slow_restart", Idle),
    ("roce_slow_restart_cnps", Idle),
    ("roce_slow_restart_trans", Idle),
    ("rp_cnp_ignored", Idle),
    ("rp_cnp_handled", Idle),
    ("np_ecn_marked_roce_packets", Idle),
    ("np_cnp_sent", Idle),
    ("rx_icrc_encapsulated", Idle),
];

// These drivers have more counters than the ones that are listed.

/// By `mlx4/main.c`.
const MLX4: &[(&str, Source)] = &[
    ("rq_num_lle", Seen(ReceiveTooShort)),
    ("rq_num_wrfe", Seen(ReceiveFlushed)),
    ("sq_num_wrfe", Seen(SendFlushed)),
    ("sq_num_rire", Seen(HeardInvalidRequest)),
    ("rq_num_rae", Seen(RefusedAccess)),
    ("sq_num_rae", Seen(HeardAccessError)),
    ("sq_num_tree", Seen(RetriesExceeded)),
    ("sq_num_rree", Seen(RnrRetriesExceeded)),
    ("rq_num_rnr", Seen(NoReceive)),
    ("sq_num_rnr", Seen(HeardRnrNak)),
    ("rq_num_oos", Seen(OutOfSequence)),
    ("sq_num_oos", Seen(HeardSequenceNak)),
    ("rq_num_dup", Seen(Duplicate)),
    ("sq_num_to", Seen(AckTimeout)),
];

/// By `bnxt_re/hw_counters.c`.
const BNXT_RE: &[(&str, Source)] = &[
    ("rx_pkts", RxPackets),
    ("rx_bytes", RxBytes),
    ("tx_pkts", TxPackets),
    ("tx_bytes", TxBytes),
    ("to_retransmits", Seen(AckTimeout)),
    ("seq_err_naks_rcvd", Seen(HeardSequenceNak)),
    ("max_retry_exceeded", Seen(RetriesExceeded)),
    ("rnr_naks_rcvd", Seen(HeardRnrNak)),
    ("remote_access_err", Seen(HeardAccessError)),
    ("dup_req", Seen(Duplicate)),
];

/// By `irdma/verbs.c`.
const IRDMA: &[(&str, Source)] = &[
    ("ip4InOctets", RxBytes),
    ("ip4InPkts", RxPackets),
    ("ip4OutOctets", TxBytes),
    ("ip4OutPkts", TxPackets),
    ("cnpHandled", Idle),
    ("cnpIgnored", Idle),
    ("cnpSent", Idle),
];

/// By `efa/efa_verbs.c`.
const EFA: &[(&str, Source)] = &[
    ("tx_bytes", TxBytes),
    ("tx_pkts", TxPackets),
    ("rx_bytes", RxBytes),
    ("rx_pkts", RxPackets),
    ("rx_drops", Seen(NoReceive)),
    ("retrans_timeout_events", Seen(AckTimeout)),
    ("unresponsive_remote_events", Seen(RetriesExceeded)),
];

impl HwCounters {
    /// As topology files name each.
    pub const NAMES: [(&str, Self); 6] = [
        ("none", Self::None),
        ("mlx5", Self::Mlx5),
        ("mlx4", Self::Mlx4),
        ("bnxt_re", Self::BnxtRe),
        ("irdma", Self::Irdma),
        ("efa", Self::Efa),
    ];

    pub fn table(self) -> &'static [(&'static str, Source)] {
        match self {
            Self::None => &[],
            Self::Mlx5 => MLX5,
            Self::Mlx4 => MLX4,
            Self::BnxtRe => BNXT_RE,
            Self::Irdma => IRDMA,
            Self::Efa => EFA,
        }
    }
}
