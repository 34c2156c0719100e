//! RDMA netlink.

use fabric::VerbError;

/// The datagrams that the kernel would send to the socket at `port_id` in answer to one datagram.
pub fn answer(_request: &[u8], _port_id: u32) -> Result<Vec<Vec<u8>>, VerbError> {
    Ok(Vec::new())
}
