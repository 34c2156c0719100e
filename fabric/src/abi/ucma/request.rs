//! Decodes the commands of `rdma_user_cm.h`.

use super::answer::{Buffer, Format};
use super::layout::{self, About, Header, Plain, read};
use super::{path, sockaddr};
use crate::address::Qpn;
use crate::cm::{Action, Command, EventKind, Handle, Offer, PortSpace, Setting, Transport};
use crate::ids::FileId;
use crate::{VerbError, require, verb_error};

// `RDMA_USER_CM_CMD_*`.
const CREATE_ID: u32 = 0;
const DESTROY_ID: u32 = 1;
const BIND_IP: u32 = 2;
const RESOLVE_IP: u32 = 3;
const RESOLVE_ROUTE: u32 = 4;
const QUERY_ROUTE: u32 = 5;
const CONNECT: u32 = 6;
const LISTEN: u32 = 7;
const ACCEPT: u32 = 8;
const REJECT: u32 = 9;
const DISCONNECT: u32 = 10;
const INIT_QP_ATTR: u32 = 11;
const GET_EVENT: u32 = 12;
const GET_OPTION: u32 = 13;
const SET_OPTION: u32 = 14;
const NOTIFY: u32 = 15;
const JOIN_IP_MCAST: u32 = 16;
const LEAVE_MCAST: u32 = 17;
const MIGRATE_ID: u32 = 18;
const QUERY: u32 = 19;
const BIND: u32 = 20;
const RESOLVE_ADDR: u32 = 21;
const JOIN_MCAST: u32 = 22;
const RESOLVE_IB_SERVICE: u32 = 23;
const WRITE_CM_EVENT: u32 = 24;

const QUERY_ADDR: u32 = 0;
const QUERY_PATH: u32 = 1;
const QUERY_GID: u32 = 2;

// `RDMA_OPTION_*`, each as its level and name.
const ID_TOS: (u32, u32) = (0, 0);
const ID_REUSEADDR: (u32, u32) = (0, 1);
const ID_AFONLY: (u32, u32) = (0, 2);
const ID_ACK_TIMEOUT: (u32, u32) = (0, 3);
const IB_PATH: (u32, u32) = (1, 1);

/// The last of the `RDMA_MC_JOIN_FLAG_*`.
const SEND_ONLY_FULL_MEMBER: u16 = 1;
/// Room for more path records than a subnet manager ever returns.
const MAX_OPTION_LENGTH: u32 = 1 << 16;

/// The process that wrote a command.
pub trait Caller {
    /// Whether it may bind ports below 1024.
    fn is_privileged(&self) -> bool;
    /// The event channel that it has open as `fd`.
    fn channel(&self, fd: i32) -> Result<FileId, VerbError>;
    /// Its memory at an address that the command holds, and that is not NULL.
    fn memory(&self, address: u64, length: usize) -> Vec<u8>;
}

/// A decoded command.
pub struct Request {
    pub command: Command,
    /// Where the answer goes.
    pub buffer: Option<Buffer>,
    /// The descriptor that a migration takes its id from.
    pub old_file: Option<i32>,
}

/// Decodes the bytes of one `write`.
pub fn decode(bytes: &[u8], caller: &impl Caller) -> Result<Request, VerbError> {
    let header: Header = read(bytes);
    let body = bytes.get(size_of::<Header>()..).and_then(|body| body.get(..header.body_size.into()));
    let body = body.ok_or_else(|| verb_error!(EINVAL, "the command is cut short at {} bytes", bytes.len()))?;
    let answered = |command, address, format| {
        Ok(Request { command, buffer: Some(Buffer::new(address, header.answer_size, format)?), old_file: None })
    };
    let About { response, id, argument } = read(body);
    match header.command {
        CREATE_ID => {
            let layout::CreateId { uid, response, space, qp_type, .. } = read(body);
            let space =
                PortSpace::from_code(space).ok_or_else(|| verb_error!(EINVAL, "{space:#x} is no port space"))?;
            answered(Command::Create { uid, space, transport: transport(qp_type) }, response, Format::Number)
        }
        DESTROY_ID => answered(Command::On(id, Action::Destroy), response, Format::Number),
        LEAVE_MCAST => answered(Command::Leave { membership: id }, response, Format::Number),
        GET_EVENT => answered(Command::GetEvent, response, Format::Event),
        MIGRATE_ID => {
            let fd = argument as i32;
            let request = answered(Command::Migrate { id, from: caller.channel(fd)? }, response, Format::Number)?;
            Ok(Request { old_file: Some(fd), ..request })
        }
        QUERY_ROUTE => answered(Command::On(id, Action::Query), response, Format::Route),
        QUERY => {
            let format = match argument {
                QUERY_ADDR => Format::Addresses,
                QUERY_PATH => Format::Paths,
                QUERY_GID => Format::Gids,
                _ => return Err(verb_error!(ENOSYS, "there is no query {argument}")),
            };
            answered(Command::On(id, Action::Query), response, format)
        }
        INIT_QP_ATTR => {
            let state = argument;
            answered(Command::On(id, Action::QpAttributes { state }), response, Format::QpAttributes { state })
        }
        JOIN_IP_MCAST => {
            let layout::JoinIp { response, uid, address, id } = read(body);
            let group = sockaddr::decode(&address, None)?;
            answered(Command::On(id, Action::Join { uid, group }), response, Format::Number)
        }
        JOIN_MCAST => {
            let layout::Join { response, uid, id, address_size, flags, address } = read(body);
            // A send-only member differs only in that librdmacm doesn't attach its queue pair.
            require!(flags <= SEND_ONLY_FULL_MEMBER, EINVAL, "join flags {flags:#x}");
            let group = sockaddr::decode(&address, Some(address_size))?;
            answered(Command::On(id, Action::Join { uid, group }), response, Format::Number)
        }
        other => {
            let (id, action) = unanswered(other, body, caller)?;
            Ok(Request { command: Command::On(id, action), buffer: None, old_file: None })
        }
    }
}

/// The commands that answer with their status alone.
fn unanswered(command: u32, body: &[u8], caller: &impl Caller) -> Result<(Handle, Action), VerbError> {
    let privileged = caller.is_privileged();
    let Plain { id, argument } = read(body);
    Ok(match command {
        BIND_IP => {
            let layout::BindIp { address, id, .. } = read(body);
            (id, Action::Bind { address: sockaddr::decode(&address, None)?, privileged })
        }
        BIND => {
            let layout::Bind { id, address_size, address, .. } = read(body);
            (id, Action::Bind { address: sockaddr::decode(&address, Some(address_size))?, privileged })
        }
        RESOLVE_IP => {
            let layout::ResolveIp { source, destination, id, timeout_ms } = read(body);
            (id, resolve([(&source, None), (&destination, None)], timeout_ms, privileged)?)
        }
        RESOLVE_ADDR => {
            let layout::Resolve { id, timeout_ms, source_size, destination_size, source, destination, .. } = read(body);
            let source_size = Some(source_size).filter(|size| *size != 0);
            (id, resolve([(&source, source_size), (&destination, Some(destination_size))], timeout_ms, privileged)?)
        }
        RESOLVE_ROUTE => (id, Action::ResolveRoute { timeout_ms: argument }),
        LISTEN => (id, Action::Listen { backlog: argument }),
        CONNECT => {
            let connect: layout::Connect = read(body);
            require!(connect.param.valid != 0, EINVAL, "a connection request needs its parameters");
            (connect.id, Action::Connect(offer(&connect)))
        }
        ACCEPT => match read(body) {
            layout::Accept { connect, .. } if connect.param.valid == 0 => (connect.id, Action::Establish),
            layout::Accept { connect, uid } => (connect.id, Action::Accept { uid, offer: offer(&connect) }),
        },
        REJECT => {
            let layout::Reject { id, private_data_len, reason, private_data, .. } = read(body);
            (id, Action::Reject { reason, private_data: private_data[..private_data_len.into()].to_vec() })
        }
        DISCONNECT => (id, Action::Disconnect),
        NOTIFY => (id, Action::Notify { event: argument }),
        SET_OPTION => {
            let layout::SetOption { value, id, level, name, length } = read(body);
            require!(length <= MAX_OPTION_LENGTH, EINVAL, "no option takes {length} bytes");
            require!(value != 0, EFAULT, "the option's value is NULL");
            (id, Action::Set(setting(level, name, &caller.memory(value, length as usize))?))
        }
        WRITE_CM_EVENT => own_event(read(body))?,
        RESOLVE_IB_SERVICE => return Err(verb_error!(EOPNOTSUPP, "the subnet manager keeps no service records")),
        GET_OPTION => return Err(verb_error!(ENOSYS, "options can't be read")),
        other => return Err(verb_error!(EINVAL, "there is no command {other}")),
    })
}

/// Takes the source and the destination, each with its stated size.
fn resolve(addresses: [(&[u8], Option<u16>); 2], timeout_ms: u32, privileged: bool) -> Result<Action, VerbError> {
    let [(source, source_size), (destination, destination_size)] = addresses;
    let source = (!sockaddr::is_unspecified(source)).then(|| sockaddr::decode(source, source_size));
    let destination = sockaddr::decode(destination, destination_size)?;
    Ok(Action::ResolveAddress { source: source.transpose()?, destination, timeout_ms, privileged })
}

/// The transport of an `ibv_qp_type`.
fn transport(qp_type: u8) -> Transport {
    match qp_type {
        2 => Transport::Rc,
        3 => Transport::Uc,
        4 => Transport::Ud,
        9 => Transport::XrcSend,
        10 => Transport::XrcRecv,
        _ => Transport::Unspecified,
    }
}

fn offer(layout::Connect { param, ece, .. }: &layout::Connect) -> Offer {
    Offer {
        qpn: Qpn(param.qp_num & Qpn::MULTICAST.0),
        qkey: param.qkey,
        private_data: param.private_data[..param.private_data_len.into()].to_vec(),
        srq: param.srq != 0,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        flow_control: param.flow_control & 1 != 0,
        retry_count: param.retry_count,
        rnr_retry_count: param.rnr_retry_count,
        ece: (ece.vendor_id, ece.attr_mod),
    }
}

fn setting(level: u32, name: u32, value: &[u8]) -> Result<Setting, VerbError> {
    let wrong_size = |_| verb_error!(EINVAL, "option {name} doesn't take {} bytes", value.len());
    let byte = || value.try_into().map(u8::from_ne_bytes).map_err(wrong_size);
    let flag = || value.try_into().map(|int| i32::from_ne_bytes(int) != 0).map_err(wrong_size);
    match (level, name) {
        ID_TOS => byte().map(Setting::TypeOfService),
        ID_REUSEADDR => flag().map(Setting::ReuseAddress),
        ID_AFONLY => flag().map(Setting::FamilyOnly),
        ID_ACK_TIMEOUT => byte().map(Setting::AckTimeout),
        IB_PATH => path::unpack(value).map(Setting::Path),
        _ => Err(verb_error!(ENOSYS, "level {level} has no option {name}")),
    }
}

fn own_event(event: layout::OwnEvent) -> Result<(Handle, Action), VerbError> {
    let layout::OwnEvent { id, event, status, argument, .. } = event;
    let kind = [EventKind::User, EventKind::Internal].into_iter().find(|kind| *kind as u32 == event);
    let kind = kind.ok_or_else(|| verb_error!(EINVAL, "a program can't write event {event}"))?;
    Ok((id, Action::WriteEvent { kind, status, argument }))
}
