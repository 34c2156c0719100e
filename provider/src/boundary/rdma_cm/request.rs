//! Decodes the commands of `rdma_user_cm.h`.

use std::mem::offset_of;

use fabric::address::Qpn;
use fabric::cm::{Action, Command, EventKind, Handle, Offer, PortSpace, Setting, Transport};
use fabric::{VerbError, require, verb_error};

use super::answer::{Buffer, Format};
use super::sockaddr::{self, IPV6_SIZE, STORAGE_SIZE};
use super::{field, identify, path, read};
use crate::sys::{self, rdma_ucm_cmd_hdr, rdma_ucm_conn_param, rdma_ucm_ece};

// Commands that are younger than the oldest headers that we build with.
const RESOLVE_IB_SERVICE: u32 = 23;
const WRITE_CM_EVENT: u32 = 24;
/// Room for more path records than a subnet manager ever returns.
const MAX_OPTION_LENGTH: u32 = 1 << 16;

pub struct Request {
    pub command: Command,
    /// Where the answer goes.
    pub buffer: Option<Buffer>,
    /// The descriptor that a migration takes its id from.
    pub old_file: Option<i32>,
}

/// # Safety
/// The option value that `body` may point to is readable.
pub unsafe fn decode(header: rdma_ucm_cmd_hdr, body: &[u8]) -> Result<Request, VerbError> {
    let answered = |command, address, format| {
        Ok(Request { command, buffer: Some(Buffer::new(address, header.out, format)?), old_file: None })
    };
    match header.cmd {
        sys::RDMA_USER_CM_CMD_CREATE_ID => {
            let sys::rdma_ucm_create_id { uid, response, ps, qp_type, .. } = read(body);
            let space = PortSpace::from_code(ps).ok_or_else(|| verb_error!(EINVAL, "{ps:#x} is no port space"))?;
            answered(Command::Create { uid, space, transport: transport(qp_type) }, response, Format::Number)
        }
        sys::RDMA_USER_CM_CMD_DESTROY_ID => {
            let sys::rdma_ucm_destroy_id { response, id, .. } = read(body);
            answered(Command::On(id, Action::Destroy), response, Format::Number)
        }
        sys::RDMA_USER_CM_CMD_LEAVE_MCAST => {
            let sys::rdma_ucm_destroy_id { response, id, .. } = read(body);
            answered(Command::Leave { membership: id }, response, Format::Number)
        }
        sys::RDMA_USER_CM_CMD_GET_EVENT => {
            answered(Command::GetEvent, read::<sys::rdma_ucm_get_event>(body).response, Format::Event)
        }
        sys::RDMA_USER_CM_CMD_MIGRATE_ID => {
            let sys::rdma_ucm_migrate_id { response, id, fd } = read(body);
            let request = answered(Command::Migrate { id, from: identify(fd as i32)? }, response, Format::Number)?;
            Ok(Request { old_file: Some(fd as i32), ..request })
        }
        sys::RDMA_USER_CM_CMD_QUERY | sys::RDMA_USER_CM_CMD_QUERY_ROUTE => {
            let sys::rdma_ucm_query { response, id, option } = read(body);
            let format = match option {
                _ if header.cmd == sys::RDMA_USER_CM_CMD_QUERY_ROUTE => Format::Route,
                sys::RDMA_USER_CM_QUERY_ADDR => Format::Addresses,
                sys::RDMA_USER_CM_QUERY_PATH => Format::Paths,
                sys::RDMA_USER_CM_QUERY_GID => Format::Gids,
                _ => return Err(verb_error!(ENOSYS, "there is no query {option}")),
            };
            answered(Command::On(id, Action::Query), response, format)
        }
        sys::RDMA_USER_CM_CMD_INIT_QP_ATTR => {
            let sys::rdma_ucm_init_qp_attr { response, id, qp_state: state } = read(body);
            answered(Command::On(id, Action::QpAttributes { state }), response, Format::QpAttributes { state })
        }
        sys::RDMA_USER_CM_CMD_JOIN_IP_MCAST => {
            let sys::rdma_ucm_join_ip_mcast { response, uid, id, .. } = read(body);
            let group = sockaddr::decode(field(body, offset_of!(sys::rdma_ucm_join_ip_mcast, addr), IPV6_SIZE), None)?;
            answered(Command::On(id, Action::Join { uid, group }), response, Format::Number)
        }
        sys::RDMA_USER_CM_CMD_JOIN_MCAST => {
            let sys::rdma_ucm_join_mcast { response, uid, id, addr_size, join_flags, .. } = read(body);
            // A send-only member differs only in that librdmacm doesn't attach its queue pair.
            require!(u32::from(join_flags) < sys::RDMA_MC_JOIN_FLAG_RESERVED, EINVAL, "join flags {join_flags:#x}");
            let address = field(body, offset_of!(sys::rdma_ucm_join_mcast, addr), STORAGE_SIZE);
            let group = sockaddr::decode(address, Some(addr_size))?;
            answered(Command::On(id, Action::Join { uid, group }), response, Format::Number)
        }
        other => {
            // SAFETY: passed on from the caller.
            let (id, action) = unsafe { unanswered(other, body) }?;
            Ok(Request { command: Command::On(id, action), buffer: None, old_file: None })
        }
    }
}

/// The commands that answer with their status alone.
///
/// # Safety
/// As for [`decode`].
unsafe fn unanswered(command: u32, body: &[u8]) -> Result<(Handle, Action), VerbError> {
    let privileged = nix::unistd::geteuid().is_root();
    Ok(match command {
        sys::RDMA_USER_CM_CMD_BIND_IP => {
            let address = sockaddr::decode(field(body, offset_of!(sys::rdma_ucm_bind_ip, addr), IPV6_SIZE), None)?;
            (read::<sys::rdma_ucm_bind_ip>(body).id, Action::Bind { address, privileged })
        }
        sys::RDMA_USER_CM_CMD_BIND => {
            let sys::rdma_ucm_bind { id, addr_size, .. } = read(body);
            let address = field(body, offset_of!(sys::rdma_ucm_bind, addr), STORAGE_SIZE);
            (id, Action::Bind { address: sockaddr::decode(address, Some(addr_size))?, privileged })
        }
        sys::RDMA_USER_CM_CMD_RESOLVE_IP => {
            let sys::rdma_ucm_resolve_ip { id, timeout_ms, .. } = read(body);
            let addresses = [0, IPV6_SIZE].map(|offset| (field(body, offset, IPV6_SIZE), None));
            (id, resolve(addresses, timeout_ms, privileged)?)
        }
        sys::RDMA_USER_CM_CMD_RESOLVE_ADDR => {
            let sys::rdma_ucm_resolve_addr { id, timeout_ms, src_size, dst_size, .. } = read(body);
            let source = field(body, offset_of!(sys::rdma_ucm_resolve_addr, src_addr), STORAGE_SIZE);
            let destination = field(body, offset_of!(sys::rdma_ucm_resolve_addr, dst_addr), STORAGE_SIZE);
            let addresses = [(source, Some(src_size).filter(|size| *size != 0)), (destination, Some(dst_size))];
            (id, resolve(addresses, timeout_ms, privileged)?)
        }
        sys::RDMA_USER_CM_CMD_RESOLVE_ROUTE => {
            let sys::rdma_ucm_resolve_route { id, timeout_ms } = read(body);
            (id, Action::ResolveRoute { timeout_ms })
        }
        sys::RDMA_USER_CM_CMD_LISTEN => {
            let sys::rdma_ucm_listen { id, backlog } = read(body);
            (id, Action::Listen { backlog })
        }
        sys::RDMA_USER_CM_CMD_CONNECT => {
            let sys::rdma_ucm_connect { conn_param, id, ece, .. } = read(body);
            require!(conn_param.valid != 0, EINVAL, "a connection request needs its parameters");
            (id, Action::Connect(offer(&conn_param, ece)))
        }
        sys::RDMA_USER_CM_CMD_ACCEPT => {
            let sys::rdma_ucm_accept { uid, conn_param, id, ece, .. } = read(body);
            (
                id,
                if conn_param.valid == 0 {
                    Action::Establish
                } else {
                    Action::Accept { uid, offer: offer(&conn_param, ece) }
                },
            )
        }
        sys::RDMA_USER_CM_CMD_REJECT => {
            let sys::rdma_ucm_reject { id, private_data_len, reason, private_data, .. } = read(body);
            (id, Action::Reject { reason, private_data: private_data[..private_data_len.into()].to_vec() })
        }
        sys::RDMA_USER_CM_CMD_DISCONNECT => (read::<sys::rdma_ucm_disconnect>(body).id, Action::Disconnect),
        sys::RDMA_USER_CM_CMD_NOTIFY => {
            let sys::rdma_ucm_notify { id, event } = read(body);
            (id, Action::Notify { event })
        }
        sys::RDMA_USER_CM_CMD_SET_OPTION => {
            let sys::rdma_ucm_set_option { optval, id, level, optname, optlen } = read(body);
            require!(optlen <= MAX_OPTION_LENGTH, EINVAL, "no option takes {optlen} bytes");
            require!(optval != 0, EFAULT, "the option's value is NULL");
            // SAFETY: the caller's promise.
            let value = unsafe { std::slice::from_raw_parts(optval as *const u8, optlen as usize) };
            (id, Action::Set(setting(level, optname, value)?))
        }
        WRITE_CM_EVENT => own_event(body)?,
        RESOLVE_IB_SERVICE => return Err(verb_error!(EOPNOTSUPP, "the subnet manager keeps no service records")),
        sys::RDMA_USER_CM_CMD_GET_OPTION => return Err(verb_error!(ENOSYS, "options can't be read")),
        other => return Err(verb_error!(EINVAL, "there is no command {other}")),
    })
}

/// Takes the source and the destination, each with its stated size.
fn resolve(addresses: [(&[u8], Option<u16>); 2], timeout_ms: u32, privileged: bool) -> Result<Action, VerbError> {
    let [(source, source_size), (destination, destination_size)] = addresses;
    let source = (sockaddr::family(source) != libc::AF_UNSPEC).then(|| sockaddr::decode(source, source_size));
    let destination = sockaddr::decode(destination, destination_size)?;
    Ok(Action::ResolveAddress { source: source.transpose()?, destination, timeout_ms, privileged })
}

fn transport(qp_type: u8) -> Transport {
    match qp_type.into() {
        sys::IBV_QPT_RC => Transport::Rc,
        sys::IBV_QPT_UC => Transport::Uc,
        sys::IBV_QPT_UD => Transport::Ud,
        sys::IBV_QPT_XRC_SEND => Transport::XrcSend,
        sys::IBV_QPT_XRC_RECV => Transport::XrcRecv,
        _ => Transport::Unspecified,
    }
}

fn offer(param: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Offer {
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
        (sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_TOS) => byte().map(Setting::TypeOfService),
        (sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_REUSEADDR) => flag().map(Setting::ReuseAddress),
        (sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_AFONLY) => flag().map(Setting::FamilyOnly),
        (sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_ACK_TIMEOUT) => byte().map(Setting::AckTimeout),
        (sys::RDMA_OPTION_IB, sys::RDMA_OPTION_IB_PATH) => path::unpack(value).map(Setting::Path),
        _ => Err(verb_error!(ENOSYS, "level {level} has no option {name}")),
    }
}

/// The start of `rdma_ucm_write_cm_event`.
#[repr(C)]
#[derive(Clone, Copy)]
struct OwnEvent {
    id: Handle,
    _reserved: u32,
    event: u32,
    status: i32,
    argument: u64,
}

// SAFETY: it holds only integers.
unsafe impl super::Abi for OwnEvent {}

fn own_event(body: &[u8]) -> Result<(Handle, Action), VerbError> {
    let OwnEvent { id, event, status, argument, .. } = read(body);
    let kind = [EventKind::User, EventKind::Internal].into_iter().find(|kind| *kind as u32 == event);
    let kind = kind.ok_or_else(|| verb_error!(EINVAL, "a program can't write event {event}"))?;
    Ok((id, Action::WriteEvent { kind, status, argument }))
}
