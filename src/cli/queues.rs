//! Each queue's depth and use, as `fakeverbs status` lists them.

use fabric::survey::{ContextUse, Fill, Survey};
use serde::Serialize;

#[derive(Serialize)]
pub struct Queue<'a> {
    pub node: &'a str,
    pub device: &'a str,
    pub pid: u32,
    /// `send`, `receive`, `srq` or `cq`.
    pub kind: &'static str,
    /// The QP's number, or the handle of an SRQ or a CQ.
    pub number: u32,
    pub depth: u32,
    pub used: u32,
}

impl Queue<'_> {
    /// As findings name its object.
    pub fn name(&self) -> String {
        match self.kind {
            "send" | "receive" => format!("qp {:#x} {}", self.number, self.kind),
            kind => format!("{kind} {}", self.number),
        }
    }
}

pub fn list(survey: &Survey) -> Vec<Queue<'_>> {
    survey.contexts.iter().flat_map(of_context).collect()
}

fn of_context(context: &ContextUse) -> impl Iterator<Item = Queue<'_>> {
    let ContextUse { node, device, pid, .. } = context;
    let of_qps = context.qps.iter().flat_map(|qp| {
        [("send", qp.qpn.0, qp.send.fill)].into_iter().chain(qp.receive.map(|fill| ("receive", qp.qpn.0, fill)))
    });
    let srqs = context.srqs.iter().map(|srq| ("srq", srq.handle, srq.fill));
    let cqs = context.cqs.iter().map(|cq| ("cq", cq.handle, cq.fill));
    let queue =
        move |(kind, number, Fill { depth, used, .. })| Queue { node, device, pid: *pid, kind, number, depth, used };
    of_qps.chain(srqs).chain(cqs).map(queue)
}
