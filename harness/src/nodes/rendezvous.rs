//! The sockets through which the harness's own processes find each other, in a fabric's directory.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use fabric::control::wire;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType};
use serde::de::DeserializeOwned;

fn new_socket() -> nix::Result<OwnedFd> {
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)
}

pub(super) fn pair() -> nix::Result<(OwnedFd, OwnedFd)> {
    socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
}

pub(super) fn listen(directory: &Path, name: &str) -> nix::Result<OwnedFd> {
    let listener = new_socket()?;
    wire::with_address(directory, name, |address| socket::bind(listener.as_raw_fd(), address))?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener)
}

pub(super) fn accept(listener: &OwnedFd) -> nix::Result<OwnedFd> {
    let accepted = socket::accept4(listener.as_raw_fd(), SockFlag::SOCK_CLOEXEC)?;
    // SAFETY: the descriptor is new, and nothing else knows it.
    Ok(unsafe { OwnedFd::from_raw_fd(accepted) })
}

pub(super) fn connect(directory: &Path, name: &str) -> nix::Result<OwnedFd> {
    let connection = new_socket()?;
    wire::with_address(directory, name, |address| socket::connect(connection.as_raw_fd(), address))?;
    Ok(connection)
}

/// Waits for one message that carries no descriptor.
pub(super) fn receive<T: DeserializeOwned>(connection: &OwnedFd) -> nix::Result<T> {
    loop {
        match wire::receive(connection.as_fd()) {
            Err(Errno::EINTR) => {}
            result => return result.map(|(message, _)| message),
        }
    }
}

/// Waits until some of `sources` can be read or have hung up, and says which.
pub(super) fn wait_for_any<'a>(sources: impl IntoIterator<Item = BorrowedFd<'a>>) -> Vec<bool> {
    wait_until(sources, None)
}

/// As [`wait_for_any`], but no longer than until `deadline`.
pub(super) fn wait_until<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> Vec<bool> {
    let mut sources: Vec<_> = sources.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    while ppoll(&mut sources, left(), None) == Err(Errno::EINTR) {}
    sources.iter().map(|source| source.any().unwrap_or(true)).collect()
}
