//! `sockaddr_in`, `sockaddr_in6` and `sockaddr_ib` as bytes.

use std::net::IpAddr;

use fabric::address::{Gid, Pkey};
use fabric::cm::{Endpoint, ServiceId};
use fabric::{VerbError, require, verb_error};

const IPV4_SIZE: usize = size_of::<libc::sockaddr_in>();
pub const IPV6_SIZE: usize = size_of::<libc::sockaddr_in6>();
/// Family, pkey, flow information, GID, service id, its mask, and a scope id.
const IB_SIZE: usize = 48;
pub const STORAGE_SIZE: usize = size_of::<libc::sockaddr_storage>();

fn array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

pub fn family(bytes: &[u8]) -> i32 {
    u16::from_ne_bytes(array(bytes, 0)).into()
}

/// Reads the address in `bytes`. Newer commands also state its size, which must be its family's.
pub fn decode(bytes: &[u8], stated_size: Option<u16>) -> Result<Endpoint, VerbError> {
    let port = u16::from_be_bytes(array(bytes, 2));
    let (size, endpoint) = match family(bytes) {
        libc::AF_INET => (IPV4_SIZE, Endpoint::ip(array::<4>(bytes, 4), port)),
        libc::AF_INET6 => {
            let scope_id = u32::from_ne_bytes(array(bytes, 24));
            (IPV6_SIZE, Endpoint::Ip { address: array::<16>(bytes, 8).into(), port, scope_id })
        }
        libc::AF_IB => {
            let [service, service_mask] = [24, 32].map(|offset| u64::from_be_bytes(array(bytes, offset)));
            let (gid, service) = (Gid(array(bytes, 8)), ServiceId(service));
            (IB_SIZE, Endpoint::Ib { gid, pkey: Pkey(port), service, service_mask })
        }
        other => return Err(verb_error!(EINVAL, "address family {other} is none of AF_INET, AF_INET6 and AF_IB")),
    };
    let fits = size <= bytes.len() && stated_size.is_none_or(|stated| usize::from(stated) == size);
    require!(fits, EINVAL, "{endpoint} takes {size} bytes");
    Ok(endpoint)
}

pub fn encode(endpoint: Endpoint) -> Vec<u8> {
    let family = |family: i32| (family as u16).to_ne_bytes();
    match endpoint {
        Endpoint::Ip { address: IpAddr::V4(v4), port, .. } => {
            [&family(libc::AF_INET)[..], &port.to_be_bytes(), &v4.octets(), &[0; 8]].concat()
        }
        Endpoint::Ip { address: IpAddr::V6(v6), port, scope_id } => {
            [&family(libc::AF_INET6)[..], &port.to_be_bytes(), &[0; 4], &v6.octets(), &scope_id.to_ne_bytes()].concat()
        }
        Endpoint::Ib { gid, pkey, service, service_mask } => {
            let (service, mask) = (service.0.to_be_bytes(), service_mask.to_be_bytes());
            [&family(libc::AF_IB)[..], &pkey.0.to_be_bytes(), &[0; 4], &gid.0, &service, &mask, &[0; 8]].concat()
        }
    }
}
