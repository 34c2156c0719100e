//! `sockaddr_in`, `sockaddr_in6` and `sockaddr_ib` as bytes.

use std::net::IpAddr;

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::layout::{read, structures};
use crate::address::{Gid, Pkey};
use crate::cm::{Endpoint, ServiceId};
use crate::{VerbError, require, verb_error};

const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;
const AF_IB: u16 = libc::AF_IB as u16;

structures! {
    Ipv4[16] { family: u16, port: U16, address: [u8; 4], zero: [u8; 8] }
    Ipv6[28] { family: u16, port: U16, flow: U32, address: [u8; 16], scope_id: u32 }
    Ib[48] { family: u16, pkey: U16, flow: U32, gid: [u8; 16], service: U64, service_mask: U64, scope_id: u64 }
}

/// Whether `bytes` hold no address.
pub fn is_unspecified(bytes: &[u8]) -> bool {
    read::<u16>(bytes) == libc::AF_UNSPEC as u16
}

/// Reads the address in `bytes`. Newer commands also state its size, which must be its family's.
pub fn decode(bytes: &[u8], stated_size: Option<u16>) -> Result<Endpoint, VerbError> {
    let (size, endpoint) = match read(bytes) {
        AF_INET => {
            let Ipv4 { address, port, .. } = read(bytes);
            (size_of::<Ipv4>(), Endpoint::ip(address, port.get()))
        }
        AF_INET6 => {
            let Ipv6 { address, port, scope_id, .. } = read(bytes);
            (size_of::<Ipv6>(), Endpoint::Ip { address: address.into(), port: port.get(), scope_id })
        }
        AF_IB => {
            let Ib { gid, pkey, service, service_mask, .. } = read(bytes);
            let (pkey, service) = (Pkey(pkey.get()), ServiceId(service.get()));
            (size_of::<Ib>(), Endpoint::Ib { gid: Gid(gid), pkey, service, service_mask: service_mask.get() })
        }
        other => return Err(verb_error!(EINVAL, "address family {other} is none of AF_INET, AF_INET6 and AF_IB")),
    };
    let fits = size <= bytes.len() && stated_size.is_none_or(|stated| usize::from(stated) == size);
    require!(fits, EINVAL, "{endpoint} takes {size} bytes");
    Ok(endpoint)
}

/// The bytes of an address; none for no address.
pub fn encode(endpoint: Option<Endpoint>) -> Vec<u8> {
    match endpoint {
        None => Vec::new(),
        Some(Endpoint::Ip { address: IpAddr::V4(v4), port, .. }) => {
            Ipv4 { family: AF_INET, port: port.into(), address: v4.octets(), zero: [0; 8] }.as_bytes().into()
        }
        Some(Endpoint::Ip { address: IpAddr::V6(v6), port, scope_id }) => {
            Ipv6 { family: AF_INET6, port: port.into(), flow: U32::ZERO, address: v6.octets(), scope_id }
                .as_bytes()
                .into()
        }
        Some(Endpoint::Ib { gid, pkey, service, service_mask }) => {
            let (pkey, service, service_mask) = (pkey.0.into(), service.0.into(), service_mask.into());
            Ib { family: AF_IB, pkey, flow: U32::ZERO, gid: gid.0, service, service_mask, scope_id: 0 }
                .as_bytes()
                .into()
        }
    }
}
