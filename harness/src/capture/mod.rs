//! Turns a live host, a copy of its sysfs tree or its `ibv_devinfo` into a topology that replays it. It only reads.

mod anonymise;
mod describe;
mod devinfo;
mod draft;
pub mod host;
pub(crate) mod live;
mod models;
mod netdevs;
mod pasted;
#[cfg(test)]
mod pasted_tests;
mod subnet;
mod sysfs;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use host::Host;

pub use subnet::capture_subnet;

/// Where a host's description comes from.
pub enum Source<'a> {
    /// This host or node. `prober` prints the answer of [`crate::probe::probe`].
    Live { prober: Command },
    /// A copy of a host's sysfs, and the output of `ibv_devinfo -v` there if that was kept too.
    Tree { root: &'a Path, devinfo: Option<&'a str> },
    /// A text that holds the output of `ibv_devinfo`.
    Devinfo(&'a str),
}

/// A captured host.
#[derive(Debug)]
pub struct Capture {
    /// A valid topology file, with the notes as comments.
    pub topology: String,
    /// What was defaulted, guessed or left out.
    pub notes: Vec<String>,
}

/// Why nothing was captured.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("found no RDMA device in {}: it has no class/infiniband, or that is empty or its links dangle", .0.display())]
    NoDevices(PathBuf),
    #[error("the text given as the output of ibv_devinfo describes none of the tree's devices")]
    ForeignDevinfo,
    #[error(
        "found no output of ibv_devinfo in the text, read as UTF-8: no line has hca_id, transport, fw_ver or node_guid"
    )]
    NoDevinfo,
    #[error("no topology can express this host: {0}")]
    Inexpressible(String),
}

/// Captures a host. `anonymise` replaces its name, GUIDs, MACs and addresses, and keeps how they relate.
///
/// # Errors
/// If the source can't be read, or has no RDMA device.
pub fn capture(source: Source, anonymise: bool) -> Result<Capture, Error> {
    let mut host;
    match source {
        Source::Live { prober } => {
            host = read_tree(Path::new("/sys"))?;
            live::complete(&mut host, prober);
        }
        Source::Tree { root, devinfo } => {
            host = read_tree(root)?;
            if devinfo.is_some_and(|text| !devinfo::complete(text, &mut host)) {
                return Err(Error::ForeignDevinfo);
            }
            host.notes
                .push("defaulted: name, memlock, cdev, provider and routes, which sysfs does not show".to_owned());
            host.add_gid_addresses(&[]);
        }
        Source::Devinfo(text) => {
            host = Some(devinfo::host(text)).filter(|host| !host.devices.is_empty()).ok_or(Error::NoDevinfo)?;
            let unknown = "name, memlock, cdev, provider, VLANs, routes and SR-IOV";
            host.notes.push(format!("defaulted: {unknown}, which ibv_devinfo does not show"));
            host.add_gid_addresses(&[]);
        }
    }
    if anonymise {
        anonymise::host(&mut host);
    }
    describe::host(&host).map_err(Error::Inexpressible)
}

fn read_tree(root: &Path) -> Result<Host, Error> {
    let host = Host::read(root).map_err(|source| Error::Unreadable { path: root.to_owned(), source })?;
    if host.devices.is_empty() { Err(Error::NoDevices(root.to_owned())) } else { Ok(host) }
}
