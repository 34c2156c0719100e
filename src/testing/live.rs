//! A running fabric, as a test sees it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use fabric::control::Request;
use fabric::topology::Topology;
use harness::hang::{self, Scope};
use harness::nodes::{Cluster, Plan, Site};
use harness::supervisor::Options;

use super::Error;
use crate::{PortStatus, Status};

/// A running fabric: the argument of a test's closures, and what [`Setup::start`](crate::Setup::start) returns.
#[must_use = "dropping a fabric stops it and kills what runs on it"]
pub struct Fabric {
    site: Site,
    /// `None` in a closure, whose fabric is the host's to stop.
    cluster: Option<Cluster>,
}

impl Fabric {
    pub(super) fn start(topology: Topology, options: Options) -> Result<Self, Error> {
        let library = crate::library::path().map_err(Error::fabric)?;
        let cluster = Cluster::start_in_process(Plan { topology, options, library, program: None });
        let cluster = cluster.map_err(Error::fabric)?;
        let fabric = Self { site: cluster.site().clone(), cluster: Some(cluster) };
        std::fs::create_dir(fabric.shared_directory()).map_err(Error::fabric)?;
        Ok(fabric)
    }

    pub(super) fn join(directory: &Path) -> Result<Self, Error> {
        Ok(Self { site: Site::open(directory).map_err(Error::fabric)?, cluster: None })
    }

    pub(super) fn directory(&self) -> &Path {
        self.site.directory()
    }

    /// A directory that starts empty, is the same for every closure and command, and goes with the fabric.
    #[must_use]
    pub fn shared_directory(&self) -> PathBuf {
        self.directory().join("shared")
    }

    /// A [`Command`] that runs `program` on `node`. If it still runs when the fabric stops, it is killed.
    ///
    /// Its environment is what puts it on the node, so don't call [`Command::env_clear`].
    ///
    /// # Errors
    ///
    /// [`Error::Fabric`] for an unknown node, with the valid names.
    pub fn command(&self, node: &str, program: impl AsRef<OsStr>) -> Result<Command, Error> {
        let mut command = Command::new(program);
        self.site.environment(node).map_err(Error::fabric)?.apply(&mut command);
        Ok(command)
    }

    /// Every node, device, port and queue pair, as `fakeverbs status --json` gives them.
    ///
    /// # Errors
    ///
    /// [`Error::Fabric`] if the fabric is gone.
    pub fn status(&self) -> Result<Status, Error> {
        self.site.status().map_err(Error::fabric)
    }

    /// Who waits for what, likeliest cause of a hang first, as `fakeverbs status --hang` gives it. This watches the
    /// fabric for a quarter of a second.
    ///
    /// # Errors
    ///
    /// [`Error::Fabric`] if the fabric is gone.
    pub fn waits(&self) -> Result<Vec<String>, Error> {
        hang::observe(&self.site, Scope::All).map(|(_, hang)| hang.lines).map_err(Error::fabric)
    }

    /// The state and the byte counters of the port `NODE/DEVICE/PORT`, such as `node1/fake0/1`.
    ///
    /// # Errors
    ///
    /// [`Error::Fabric`] for an unknown port, with the valid names.
    pub fn port(&self, name: &str) -> Result<PortStatus, Error> {
        let mut names = Vec::new();
        for node in self.status()?.nodes {
            for device in node.devices {
                for port in device.ports {
                    let candidate = format!("{}/{}/{}", node.name, device.name, port.port);
                    if candidate == name {
                        return Ok(port);
                    }
                    names.push(candidate);
                }
            }
        }
        Err(Error::Fabric(format!("unknown port \"{name}\"; the ports are {}", names.join(", "))))
    }

    /// Applies a fault, in the words of `fakeverbs fault`, such as `link-down node1/fake0/1`, `partition node1 node2`
    /// or `heal`. It is in effect on return.
    ///
    /// # Errors
    ///
    /// [`Error::Fabric`] for an unknown fault, target or value, with the valid choices. Nothing has changed then.
    pub fn fault(&self, words: &str) -> Result<(), Error> {
        self.site.ask(&Request::Fault(fabric::fault::split(words))).map(drop).map_err(Error::fabric)
    }

    /// Stops the fabric. Dropping it does the same, but panics where this returns an error.
    ///
    /// # Errors
    ///
    /// [`Error::Misuse`] with what [`Setup::strict`](crate::Setup::strict) found; [`Error::Fabric`] if the supervisor
    /// failed.
    pub fn stop(self) -> Result<(), Error> {
        self.finish(false)
    }

    /// Stops the fabric at the end of a test, which may have failed already.
    pub(super) fn finish(mut self, failed: bool) -> Result<(), Error> {
        self.stop_cluster(failed)
    }

    fn stop_cluster(&mut self, failed: bool) -> Result<(), Error> {
        let Some(report) = self.cluster.take().map(Cluster::stop) else { return Ok(()) };
        report.warnings.iter().for_each(|warning| eprintln!("fakeverbs: {warning}"));
        if let Some(seed) = report.seed.filter(|_| failed || !report.misuse.is_empty()) {
            eprintln!("fakeverbs: to get the same random choices again, use .seed({seed})");
        }
        let error = match report.failure {
            Some(failure) => Error::Fabric(failure),
            None if report.misuse.is_empty() => return Ok(()),
            None => Error::Misuse(report.misuse),
        };
        if failed {
            // The test reports its own failure, of which this may be the cause.
            eprintln!("fakeverbs: {error}");
            return Ok(());
        }
        Err(error)
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if let Err(error) = self.stop_cluster(std::thread::panicking()) {
            panic!("fakeverbs: {error}");
        }
    }
}
