//! Which fabric and node this process belongs to.

use std::path::PathBuf;
use std::sync::OnceLock;

use fabric::VerbError;
use fabric::control::{self, Connection, FileKind, Reply, Request};

/// The process's place in a fabric.
pub struct Membership {
    /// The fabric's directory.
    pub directory: PathBuf,
    /// The node's name.
    pub node: String,
}

/// The process's place, or `None` outside a fabric.
pub fn current() -> Option<&'static Membership> {
    static CURRENT: OnceLock<Option<Membership>> = OnceLock::new();
    let read = || {
        let directory = std::env::var_os(control::FABRIC_VARIABLE).filter(|dir| !dir.is_empty())?;
        let node = std::env::var(control::NODE_VARIABLE).ok()?;
        Some(Membership { directory: directory.into(), node })
    };
    CURRENT.get_or_init(read).as_ref()
}

impl Membership {
    /// Opens a file of this node's kernel.
    pub fn open(&self, kind: FileKind) -> Result<Connection, VerbError> {
        Connection::open(&self.directory, kind, &self.node).inspect_err(|error| {
            // libibverbs goes on to look in /dev/char, and reports that as ENOENT.
            if error.errno == libc::EMFILE {
                crate::edge::complain_of_shortage(format_args!("can't open a device file: {}", error.cause));
            }
        })
    }

    /// Asks the supervisor one question, over a connection of its own.
    pub fn ask(&self, request: &Request) -> Result<Reply, VerbError> {
        self.open(FileKind::Admin)?.call(request)
    }
}
