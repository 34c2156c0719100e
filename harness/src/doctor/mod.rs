//! Finds out why RDMA doesn't work on a host or a node.

mod diagnosis;
mod elf;
mod inventory;
mod loader;
mod peer;
mod program;
mod providers;
mod text;

use crate::probe;
use crate::rtnetlink::Routing;
use std::fmt::Display;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use fabric::VerbError;
use serde::Serialize;

use diagnosis::Examiner;
use loader::Loader;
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
    NoRoute,
    UnroutableGid,
    OtherVlan,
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
    #[error("can't read the routes: {0}")]
    Routes(nix::Error),
}

/// Examines the host or node that this process is on, and `program` if given. `prober` prints [`probe::probe`]'s answer.
///
/// # Errors
///
/// If `program` is not a readable ELF file, or the process belongs to a fabric that has gone.
pub fn examine(program: Option<&Path>, peer: Option<IpAddr>, prober: Command) -> Result<Report, Error> {
    let loader = Loader::of_this_process();
    let read =
        |path: &Path| program::examine(path, &loader).map_err(|source| Error::Program { path: path.into(), source });
    let program = program.map(read).transpose()?;
    let node = crate::probe::current_node().map_err(Error::Fabric)?;
    let memlock = crate::memlock::of_this_process(node.as_ref());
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
    if let Some(peer) = peer {
        let interfaces = Routing::open().and_then(|routing| routing.interfaces()).map_err(Error::Routes)?;
        faults.extend(peer::faults(&devices, &Vec::from_iter(interfaces.into_iter().map(|it| it.netdev)), peer));
    }
    faults.extend(program.iter().flat_map(program::Program::faults));
    Ok(Report { libibverbs: installation, memlock, devices, program, faults })
}
