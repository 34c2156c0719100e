//! Finds out why RDMA doesn't work on a host or a node.

mod diagnosis;
mod elf;
mod inventory;
mod loader;
mod probe;
mod program;
mod providers;
mod text;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use fabric::control::{self, Connection, FileKind, Reply, Request};
use fabric::topology::Node;
use fabric::{VerbError, expect_reply};
use serde::Serialize;

use diagnosis::Examiner;
use loader::Loader;
pub use probe::{Listed, ask, probe};
use providers::Installation;

/// What was found. `Display` gives it for people; serialised, it is `doctor --json`.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    libibverbs: Option<Installation>,
    /// The bytes that a process may lock; absent if there is no limit.
    memlock: Option<u64>,
    devices: Vec<inventory::Device>,
    program: Option<program::Program>,
    pub faults: Vec<Fault>,
}

/// Something that keeps programs from working.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    pub kind: Kind,
    /// A device, `DEVICE/PORT`, a file or a setting.
    pub subject: String,
    pub cause: String,
    pub cure: String,
}

/// The kinds of fault. Scripts match on their serialised names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    NoDevices,
    NoLibibverbs,
    LibibverbsFails,
    StaleDriverFile,
    ProviderAbi,
    NoUverbs,
    NoRdmaCm,
    LowMemlock,
    MissingDeviceNode,
    DeviceNodeDenied,
    MissingProvider,
    OpenFails,
    ZeroGuid,
    PortDown,
    NoSubnetManager,
    EmptyGid,
    GrhRequired,
    NoAddress,
    SeveralSubnets,
    MissingLibrary,
    MissingSymbolVersion,
}

impl Fault {
    fn new(kind: Kind, subject: impl Display, cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { kind, subject: subject.to_string(), cause: cause.into(), cure: cure.into() }
    }
}

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Program { path: PathBuf, source: io::Error },
    #[error("this process is on a node, whose fabric doesn't answer: {}", .0.cause)]
    Fabric(VerbError),
}

/// Examines the host or node that this process is on, and `program` if given. `prober` prints [`probe`]'s answer.
///
/// # Errors
///
/// If `program` is not a readable ELF file, or the process belongs to a fabric that has gone.
pub fn examine(program: Option<&Path>, prober: Command) -> Result<Report, Error> {
    let loader = Loader::of_this_process();
    let read =
        |path: &Path| program::examine(path, &loader).map_err(|source| Error::Program { path: path.into(), source });
    let program = program.map(read).transpose()?;
    let node = current_node().map_err(Error::Fabric)?;
    let memlock = memlock()?;
    let mut devices = inventory::devices();

    let installation = Installation::find(&loader);
    let mut faults: Vec<_> = installation.iter().flat_map(Installation::faults).collect();
    let listed = match installation.as_ref().map(|installed| (installed, probe::ask(prober))) {
        Some((_, Ok(listed))) => Some(listed),
        Some((installed, Err(cause))) => {
            let cure = "run ibv_devinfo for details, and reinstall libibverbs with its providers";
            faults.push(Fault::new(Kind::LibibverbsFails, installed.path.display(), cause, cure));
            None
        }
        None => {
            let cure = "install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)";
            faults.push(Fault::new(Kind::NoLibibverbs, providers::SONAME, "it is not installed", cure));
            None
        }
    };
    for device in &mut devices {
        let entry = listed.iter().flatten().find(|entry| entry.name == device.name);
        (device.listed, device.provider) = (entry.is_some(), entry.and_then(|entry| entry.provider.clone()));
    }

    let withheld = node.into_iter().flat_map(|node| node.devices).filter(|device| !device.has_provider);
    let examiner = Examiner {
        loader: &loader,
        installation: installation.as_ref(),
        listed: listed.as_deref(),
        withheld: withheld.map(|device| device.name).collect(),
    };
    faults.extend(diagnosis::host_faults(&devices, memlock));
    faults.extend(devices.iter().flat_map(|device| examiner.device_faults(device)));
    faults.extend(program.iter().flat_map(program::Program::faults));
    Ok(Report { libibverbs: installation, memlock, devices, program, faults })
}

/// The bytes that this process may lock, unless there is no limit. A node's limit is its topology's, since no
/// unprivileged process can raise the real one.
///
/// # Errors
///
/// If the process belongs to a fabric that has gone.
pub fn memlock() -> Result<Option<u64>, Error> {
    Ok(current_node()
        .map_err(Error::Fabric)?
        .filter(|node| !node.follows_ulimit)
        .map_or_else(real_memlock, |node| node.memlock))
}

fn current_node() -> Result<Option<Node>, VerbError> {
    let directory = env::var_os(control::FABRIC_VARIABLE).filter(|directory| !directory.is_empty());
    let (Some(directory), Ok(name)) = (directory, env::var(control::NODE_VARIABLE)) else { return Ok(None) };
    let reply = Connection::open(directory.as_ref(), FileKind::Admin, &name)?.call(&Request::Node)?;
    expect_reply!(reply, Reply::Node).map(|node| Some(*node))
}

/// The limit that the kernel enforces: none with CAP_IPC_LOCK, which counts only in the first user namespace.
fn real_memlock() -> Option<u64> {
    crate::memlock::of_process("self")
}
