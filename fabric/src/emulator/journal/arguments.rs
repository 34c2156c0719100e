//! The arguments that a trace shows, by the names that `verbs.h` gives them.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::address::{AddressVector, Mtu};
use crate::control::Call;
use crate::shm::Posted;
use crate::verbs::{AttrMask, Opcode, QpAttrs, SendFlags, flag_names};

/// Each value is text, because JSON's numbers can't hold an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Arguments(BTreeMap<&'static str, String>);

fn hex(value: impl std::fmt::LowerHex) -> String {
    format!("{value:#x}")
}

impl Arguments {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, name: &'static str, value: impl Display) -> &mut Self {
        self.0.insert(name, value.to_string());
        self
    }

    pub fn of_call(call: &Call) -> Self {
        let mut all = Self::default();
        match call {
            Call::RegMr { range, access, .. } => {
                all.add("addr", hex(range.address)).add("iova", hex(range.iova)).add("access", flag_names(access))
            }
            Call::CreateAh { av, .. } => all.add_vector(av),
            Call::CreateCq(new) => all.add("cqe", new.entries),
            Call::ResizeCq { entries, .. } => all.add("cqe", entries),
            Call::CreateSrq(new) => all.add("max_wr", new.max_wr).add("max_sge", new.max_sge),
            Call::CreateQp(new) => {
                all.add("qp_type", new.transport).add("sq_sig_all", u8::from(new.signal_all));
                all.add("max_send_wr", new.caps.max_send_wr).add("max_recv_wr", new.caps.max_recv_wr);
                all.add("max_send_sge", new.caps.max_send_sge).add("max_recv_sge", new.caps.max_recv_sge);
                all.add("max_inline_data", new.caps.max_inline_data)
            }
            Call::ModifyQp { attrs, mask, .. } => all.add_attributes(attrs, *mask),
            Call::AttachMcast { gid, lid, .. } | Call::DetachMcast { gid, lid, .. } => {
                all.add("gid", gid).add("lid", lid)
            }
            _ => &mut all,
        };
        all
    }

    fn add_vector(&mut self, av: &AddressVector) -> &mut Self {
        if let Some(grh) = av.grh {
            self.add("dgid", grh.dgid).add("sgid_index", grh.sgid_index).add("hop_limit", grh.hop_limit);
        }
        self.add("dlid", av.dlid).add("sl", av.sl)
    }

    fn add_attributes(&mut self, attrs: &QpAttrs, mask: AttrMask) -> &mut Self {
        let (access, qkey) = (flag_names(&attrs.access), hex(attrs.qkey));
        let mtu = Mtu::from_code(attrs.path_mtu).map_or(attrs.path_mtu, Mtu::bytes);
        let all: [(AttrMask, &'static str, &dyn Display); 14] = [
            (AttrMask::ACCESS_FLAGS, "qp_access_flags", &access),
            (AttrMask::PKEY_INDEX, "pkey_index", &attrs.pkey_index),
            (AttrMask::PORT, "port_num", &attrs.port),
            (AttrMask::QKEY, "qkey", &qkey),
            (AttrMask::PATH_MTU, "path_mtu", &mtu),
            (AttrMask::TIMEOUT, "timeout", &attrs.timeout),
            (AttrMask::RETRY_CNT, "retry_cnt", &attrs.retry_cnt),
            (AttrMask::RNR_RETRY, "rnr_retry", &attrs.rnr_retry),
            (AttrMask::RQ_PSN, "rq_psn", &attrs.rq_psn),
            (AttrMask::SQ_PSN, "sq_psn", &attrs.sq_psn),
            (AttrMask::DEST_QPN, "dest_qp_num", &attrs.dest_qpn),
            (AttrMask::MAX_QP_RD_ATOMIC, "max_rd_atomic", &attrs.max_rd_atomic),
            (AttrMask::MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", &attrs.max_dest_rd_atomic),
            (AttrMask::MIN_RNR_TIMER, "min_rnr_timer", &attrs.min_rnr_timer),
        ];
        for (_, name, value) in all.into_iter().filter(|(bit, ..)| mask.contains(*bit)) {
            self.add(name, value);
        }
        if mask.contains(AttrMask::AV) { self.add_vector(&attrs.av) } else { self }
    }

    pub fn of_request(request: &Posted<'_>) -> Self {
        let (mut all, work) = (Self::default(), &request.work);
        all.add("send_flags", flag_names(&(work.flags - SendFlags::UNFIT)));
        let entries = request.list().map(|sge| format!("{:#x}+{} lkey {:#x}", sge.address, sge.length, sge.lkey));
        if let list @ [_, ..] = &entries.collect::<Vec<_>>()[..] {
            all.add("sg_list", list.join(", "));
        }
        if !work.opcode.remote_access().is_empty() {
            all.add("remote_addr", hex(work.remote_address)).add("rkey", work.rkey);
        }
        match work.opcode {
            Opcode::SendWithImm | Opcode::WriteWithImm => all.add("imm_data", hex(u32::from_be(work.immediate))),
            Opcode::SendWithInv | Opcode::LocalInv => all.add("invalidate_rkey", work.rkey),
            Opcode::BindMw => all.add("rkey", work.rkey).add("addr", hex(work.remote_address)),
            Opcode::CompareSwap => all.add("compare_add", hex(work.operands[0])).add("swap", hex(work.operands[1])),
            Opcode::FetchAdd => all.add("compare_add", hex(work.operands[0])),
            _ => &mut all,
        };
        all
    }
}
