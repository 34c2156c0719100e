//! The supervisor's side of a connection: a request as it arrives, and the way back for its reply.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::{Claim, Mailbox, receive_with, try_send};
use crate::VerbError;
use crate::control::{Reply, Request};
use crate::site::CallSite;

/// What follows a request in its message. A build that has none can still be told that it differs.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Postscript {
    pub site: CallSite,
    /// Where the reply goes, if the request has no socket for it.
    pub claim: Option<Claim>,
}

/// A request, with all that came with it.
pub struct Incoming {
    pub request: Request,
    /// Where the program made it, if the fabric wants to know.
    pub site: CallSite,
    /// A doorbell has none.
    pub return_address: Option<ReturnAddress>,
    pub descriptors: Vec<OwnedFd>,
}

/// Where a caller waits for its reply.
pub enum ReturnAddress {
    Socket(OwnedFd),
    Slot(Claim),
}

/// Receives one request. The errors are those of [`super::receive`].
pub fn receive_request(from: BorrowedFd<'_>, mailbox: &Mailbox) -> nix::Result<Incoming> {
    let decode = |body: &[u8]| {
        let (request, rest) = postcard::take_from_bytes::<Request>(body).ok()?;
        Some((request, postcard::from_bytes::<Postscript>(rest).unwrap_or_default()))
    };
    let ((request, Postscript { site, claim }), mut descriptors) = receive_with(from, decode)?;
    let return_address = match claim {
        _ if matches!(request, Request::Doorbell(_)) => None,
        Some(claim) if mailbox.holds(claim) => Some(ReturnAddress::Slot(claim)),
        None if !descriptors.is_empty() => Some(ReturnAddress::Socket(descriptors.remove(0))),
        _ => return Err(Errno::EPROTO),
    };
    Ok(Incoming { request, site, return_address, descriptors })
}

impl ReturnAddress {
    /// Sends a reply without waiting. A slot takes no descriptors.
    pub fn send(
        &self,
        mailbox: &Mailbox,
        reply: &Result<Reply, VerbError>,
        descriptors: &[BorrowedFd<'_>],
    ) -> nix::Result<()> {
        match self {
            Self::Socket(socket) => try_send(socket.as_fd(), reply, descriptors),
            Self::Slot(claim) => {
                let bytes = postcard::to_stdvec(reply).map_err(|_| Errno::EPROTO)?;
                if descriptors.is_empty() && mailbox.deliver(*claim, &bytes) { Ok(()) } else { Err(Errno::EMFILE) }
            }
        }
    }
}
