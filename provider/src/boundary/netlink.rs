//! RDMA netlink: what the supervisor knows about the node, in the kernel's words.

use fabric::abi::nldev;
use fabric::control::{Reply, Request};
use fabric::{VerbError, expect_reply, verb_error};

use crate::{membership, verbs};

/// The datagrams that the kernel would send to the socket at `port_id` in answer to one datagram.
pub fn answer(request: &[u8], port_id: u32) -> Result<Vec<Vec<u8>>, VerbError> {
    let membership = membership::current().ok_or_else(|| verb_error!(ENODEV, "the process is in no fabric"))?;
    let node = expect_reply!(membership.ask(&Request::Node)?, Reply::Node)?;
    let resources = || membership.ask(&Request::Resources).and_then(|reply| expect_reply!(reply, Reply::Resources));
    Ok(nldev::answer(&node, verbs::device_cap_flags, &|| resources().map_err(|error| error.errno), request, port_id))
}
