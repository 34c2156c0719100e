//! The answers to `rdma resource` and `rdma statistic`.

use super::{Indexed, Query, attribute, command, handle};
use crate::abi::netlink::Record;
use crate::abi::ucma;
use crate::resources::{Detail, Resource};

/// `RDMA_NLDEV_ATTR_RES_*` and `RDMA_NLDEV_ATTR_STAT_*`. The attribute after a table's is that of its entries.
mod field {
    pub const SUMMARY: u16 = 15;
    pub const SUMMARY_NAME: u16 = 17;
    pub const SUMMARY_COUNT: u16 = 18;
    pub const LQPN: u16 = 21;
    pub const RQPN: u16 = 22;
    pub const RQ_PSN: u16 = 23;
    pub const SQ_PSN: u16 = 24;
    pub const PATH_MIG_STATE: u16 = 25;
    pub const TYPE: u16 = 26;
    pub const STATE: u16 = 27;
    pub const PID: u16 = 28;
    pub const PS: u16 = 32;
    pub const SRC_ADDR: u16 = 33;
    pub const DST_ADDR: u16 = 34;
    pub const CQE: u16 = 37;
    pub const USECNT: u16 = 38;
    pub const MRLEN: u16 = 45;
    pub const PDN: u16 = 60;
    pub const CQN: u16 = 61;
    pub const MRN: u16 = 62;
    pub const CM_IDN: u16 = 63;
    pub const CTXN: u16 = 64;
    pub const STAT_RES: u16 = 75;
    pub const HWCOUNTERS: u16 = 80;
    pub const HWCOUNTER_NAME: u16 = 82;
    pub const HWCOUNTER_VALUE: u16 = 83;
    pub const SRQN: u16 = 90;
}

/// A kind of object: its name, the command that lists it, its table, and the attribute of its number.
#[derive(Clone, Copy, PartialEq)]
pub struct Kind(&'static str, u16, u16, u16);

const PD: Kind = Kind("pd", 14, 46, field::PDN);
const CQ: Kind = Kind("cq", 12, 35, field::CQN);
const QP: Kind = Kind("qp", 10, 19, field::LQPN);
const CM_ID: Kind = Kind("cm_id", 11, 30, field::CM_IDN);
const MR: Kind = Kind("mr", 13, 40, field::MRN);
const CTX: Kind = Kind("ctx", 22, 86, field::CTXN);
const SRQ: Kind = Kind("srq", 23, 88, field::SRQN);
const KINDS: [Kind; 7] = [PD, CQ, QP, CM_ID, MR, CTX, SRQ];

/// So many entries fit the smallest buffer that programs read a dump with.
const ENTRIES_PER_MESSAGE: usize = 8;
const SOCKADDR_STORAGE: usize = 128;

/// Its kind, its port if it has one, and its attributes.
fn describe(resource: &Resource) -> (Kind, u8, Record) {
    let record = Record::default().with_u32(field::PID, resource.pid);
    let (kind, port, record) = match resource.detail {
        Detail::Context => (CTX, 0, record),
        Detail::Pd { context, users } => (PD, 0, record.with_u32(field::CTXN, context).with_u64(field::USECNT, users)),
        Detail::Cq { context, users, entries } => {
            (CQ, 0, record.with_u32(field::CTXN, context).with_u64(field::USECNT, users).with_u32(field::CQE, entries))
        }
        Detail::Mr { pd, length } => (MR, 0, record.with_u32(field::PDN, pd).with_u64(field::MRLEN, length)),
        Detail::Srq { pd } => (SRQ, 0, record.with_u32(field::PDN, pd).with(field::TYPE, [0])),
        Detail::Qp { pd, port, transport, state, sq_psn, peer } => {
            let record = record.with_u32(field::PDN, pd).with_u32(field::SQ_PSN, sq_psn.0);
            let record = record.with(field::TYPE, [transport as u8]).with(field::STATE, [state as u8]);
            let connected = peer.into_iter().fold(record, |record, (qpn, psn)| {
                record.with_u32(field::RQPN, qpn.0).with_u32(field::RQ_PSN, psn.0).with(field::PATH_MIG_STATE, [0])
            });
            (QP, port, connected)
        }
        Detail::CmId(crate::cm::ListedId { port, space, state, qpn, addresses }) => {
            let mut record = record.with_u32(field::PS, space as u16).with(field::STATE, [state]);
            if qpn.0 != 0 {
                record = record.with_u32(field::LQPN, qpn.0);
            }
            for (name, address) in
                [field::SRC_ADDR, field::DST_ADDR].into_iter().zip(addresses).filter(|(_, it)| it.is_some())
            {
                let mut bytes = ucma::encode_address(address);
                bytes.resize(SOCKADDR_STORAGE, 0);
                record = record.with(name, bytes);
            }
            (CM_ID, port, record)
        }
    };
    let record = if port == 0 { record } else { record.with_u32(attribute::PORT_INDEX, port) };
    (kind, port, record.with_u32(kind.3, resource.number))
}

fn with_table<'a>(record: Record, table: u16, entries: impl Iterator<Item = &'a Record>) -> Record {
    record.with(table, entries.fold(Record::default(), |all, entry| all.with(table + 1, &entry.0)).0)
}

impl Query<'_> {
    /// `None` for a command that is about something else.
    pub(super) fn serve_resources(&self, asked: u16) -> Option<Result<Vec<Record>, i32>> {
        Some(match asked {
            command::RES_GET if self.is_dump => self.devices().map(|device| self.summary(device)).collect(),
            command::RES_GET => self.device().and_then(|device| Ok(vec![self.summary(device)?])),
            command::STAT_GET => self.statistics(),
            _ => self.objects(KINDS.into_iter().find(|kind| kind.1 == asked)?),
        })
    }

    fn objects_of(&self, (index, _): Indexed<'_>) -> Result<Vec<Resource>, i32> {
        Ok((self.resources)()?.objects.into_iter().filter(|resource| resource.device == index as usize).collect())
    }

    fn summary(&self, device: Indexed<'_>) -> Result<Record, i32> {
        let kinds: Vec<Kind> = self.objects_of(device)?.iter().map(|resource| describe(resource).0).collect();
        let entries = KINDS.map(|kind| {
            let count = kinds.iter().filter(|other| **other == kind).count() as u64;
            Record::default().with_text(field::SUMMARY_NAME, kind.0).with_u64(field::SUMMARY_COUNT, count)
        });
        Ok(with_table(handle(device), field::SUMMARY, entries.iter()))
    }

    fn objects(&self, kind: Kind) -> Result<Vec<Record>, i32> {
        let device = self.device()?;
        let (port, number) = (self.number(attribute::PORT_INDEX).ok(), self.number(kind.3).ok());
        let mut objects = self.objects_of(device)?;
        objects.retain(|resource| self.is_dump || Some(resource.number) == number);
        let described = objects.iter().map(describe).filter(|(other, ..)| *other == kind);
        let mut entries =
            described.filter(|(_, own, _)| port.is_none_or(|port| port == u32::from(*own))).map(|it| it.2);
        if !self.is_dump {
            return Ok(vec![Record([handle(device).0, entries.next().ok_or(libc::ENOENT)?.0].concat())]);
        }
        let entries: Vec<Record> = entries.collect();
        Ok(entries.chunks(ENTRIES_PER_MESSAGE).map(|some| with_table(handle(device), kind.2, some.iter())).collect())
    }

    /// A port's own counters. None can be bound to a QP.
    fn statistics(&self) -> Result<Vec<Record>, i32> {
        if self.number(field::STAT_RES).is_ok() {
            return if self.is_dump { Ok(Vec::new()) } else { Err(libc::EOPNOTSUPP) };
        }
        let (device, port) = (self.device()?, self.number(attribute::PORT_INDEX)?);
        let mut all = (self.resources)()?.counters.into_iter();
        let found = all.find(|(id, _)| (id.device.index as u32, u32::from(id.number)) == (device.0, port));
        let (_, values) = found.filter(|(_, values)| !values.is_empty()).ok_or(libc::EINVAL)?;
        let entry = |((name, _), value): (&(&str, _), u64)| {
            Record::default().with_text(field::HWCOUNTER_NAME, name).with_u64(field::HWCOUNTER_VALUE, value)
        };
        let entries: Vec<Record> = device.1.identity.hw_counters.table().iter().zip(values).map(entry).collect();
        Ok(vec![with_table(handle(device).with_u32(attribute::PORT_INDEX, port), field::HWCOUNTERS, entries.iter())])
    }
}
