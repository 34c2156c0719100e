//! Lets the processes of root's fabric go on using it after they have become another user.
//!
//! They are known by a secret in their environment, which is a second name of the supervisor's socket. The fabric's
//! directory can then be passed through but not listed, and the socket's usual name leads through a closed one.

use std::fmt::Write;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use fabric::control::SOCKET_NAME;

const CLOSED_NAME: &str = "closed";
const SECRET_NAME: &str = "pass";

/// Opens a fabric's directory, which has the supervisor's socket and no client yet, to those who have the pass.
pub(super) fn issue(directory: &Path) -> io::Result<()> {
    let (socket, closed) = (directory.join(SOCKET_NAME), directory.join(CLOSED_NAME));
    // The socket shows the umask. If that lets others write, the closed directory is all that protects the files.
    if !nix::unistd::geteuid().is_root() || fs::metadata(&socket)?.mode() & 0o022 != 0 {
        return Ok(());
    }
    let (mut random, mut pass) = ([0; 16], String::new());
    getrandom::fill(&mut random).map_err(io::Error::other)?;
    random.iter().for_each(|byte| _ = write!(pass, "{byte:02x}"));

    DirBuilder::new().mode(0o700).create(&closed)?;
    fs::write(closed.join(SECRET_NAME), &pass)?;
    fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
    fs::hard_link(&socket, directory.join(pass))?;
    fs::rename(&socket, closed.join(SOCKET_NAME))?;
    symlink(Path::new(CLOSED_NAME).join(SOCKET_NAME), &socket)?;
    fs::set_permissions(directory, Permissions::from_mode(0o711))
}

/// The fabric's pass, if it has one and the caller is its owner.
pub(super) fn of(directory: &Path) -> Option<String> {
    fs::read_to_string(directory.join(CLOSED_NAME).join(SECRET_NAME)).ok()
}
