//! A live fabric as any process of its owner reaches it: through its directory.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use fabric::control::{self, Connection, FileKind, Reply, Request, Status};
use fabric::expect_reply;
use fabric::topology::Topology;
use serde::{Deserialize, Serialize};

use super::error::{Context, Error, Result};
use super::launch::{self, Invocation};
use super::{Environment, Isolation, SSH_NAME};

const SETTINGS_NAME: &str = "settings.json";
/// The fabric's hosts(5) file.
pub(super) const HOSTS_NAME: &str = "hosts";

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Settings {
    isolation: Isolation,
    library: PathBuf,
    /// The ssh stand-in, by a path that launchers can take.
    ssh: Option<PathBuf>,
}

/// A way into a live fabric. It doesn't keep the fabric alive.
#[derive(Clone, Debug)]
pub struct Site {
    directory: PathBuf,
    settings: Settings,
}

impl Site {
    /// Writes the files that all nodes share. `annex` gets another ssh stand-in, which launchers then use.
    pub(super) fn create(
        directory: &Path,
        annex: Option<&Path>,
        plan: &super::Plan,
        isolation: Isolation,
    ) -> Result<Self> {
        let ssh = plan.program.as_ref().map(|_| annex.unwrap_or(directory).join(SSH_NAME));
        let settings = Settings { isolation, library: plan.library.clone(), ssh };
        let write = || {
            fs::write(directory.join(SETTINGS_NAME), serde_json::to_vec(&settings)?)?;
            fs::write(directory.join(HOSTS_NAME), hosts(&plan.topology))?;
            let Some(program) = &plan.program else { return Ok(()) };
            [directory].into_iter().chain(annex).try_for_each(|place| symlink(program, place.join(SSH_NAME)))
        };
        write().trying_to(format_args!("write in {}", directory.display()))?;
        Ok(Self { directory: directory.into(), settings })
    }

    /// The fabric in `directory`.
    ///
    /// # Errors
    /// If there is none, or it is another user's.
    pub fn open(directory: &Path) -> Result<Self> {
        let read = || -> std::io::Result<_> {
            let settings = serde_json::from_slice(&fs::read(directory.join(SETTINGS_NAME))?)?;
            Ok(Self { directory: directory.canonicalize()?, settings })
        };
        read().trying_to(format_args!("reach a fabric at {}", directory.display()))
    }

    /// The fabric that `FAKEVERBS_FABRIC` names.
    ///
    /// # Errors
    /// If the variable is unset, and as [`Site::open`].
    pub fn current() -> Result<Self> {
        match std::env::var_os(control::FABRIC_VARIABLE).filter(|directory| !directory.is_empty()) {
            Some(directory) => Self::open(directory.as_ref()),
            None => Err(Error(format!(
                "not in a fabric ({} is not set): use this inside `fakeverbs run`, or after `eval \"$(fakeverbs up)\"`",
                control::FABRIC_VARIABLE
            ))),
        }
    }

    /// The fabric's directory: the value of `FAKEVERBS_FABRIC`.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// How the fabric's nodes are kept apart.
    pub fn isolation(&self) -> Isolation {
        self.settings.isolation
    }

    pub(super) fn library(&self) -> &Path {
        &self.settings.library
    }

    pub(super) fn ssh(&self) -> Option<&Path> {
        self.settings.ssh.as_deref()
    }

    /// Asks the supervisor one question.
    ///
    /// # Errors
    /// If the supervisor is gone, or refuses.
    pub fn ask(&self, request: &Request) -> Result<Reply> {
        Ok(Connection::open(&self.directory, FileKind::Admin, "")?.call(request)?)
    }

    /// The fabric's ports, counters and queue pairs.
    ///
    /// # Errors
    /// If the supervisor is gone.
    pub fn status(&self) -> Result<Status> {
        Ok(expect_reply!(self.ask(&Request::Status)?, Reply::Status)?)
    }

    /// Makes a node ready for processes, and gives their environment. In preload isolation that is all they need.
    ///
    /// # Errors
    /// If the node is unknown (the message lists the valid ones), or its files can't be written.
    pub fn environment(&self, node: &str) -> Result<Environment> {
        self.ask(&Request::PrepareNode(node.into()))?;
        let root = control::node_root(&self.directory, node);
        write_once(&root.join("boot_id"), &boot_id())?;
        write_once(&root.join("hostname"), &format!("{node}\n"))?;
        Ok(Environment::of_node(&self.directory, node, self.isolation(), self.library(), self.ssh()))
    }

    /// Runs a command on a node, in place of this process where the isolation allows that.
    ///
    /// # Errors
    /// If the node can't be entered, or the fabric ends first.
    pub fn execute(&self, node: &str, invocation: Invocation) -> Result<ExitStatus> {
        let environment = self.environment(node)?;
        match self.isolation() {
            Isolation::Mount => launch::through_keeper(&self.directory, node, invocation, &environment, None),
            Isolation::Preload => {
                let mut command: Command = invocation.command();
                environment.apply(&mut command);
                Ok(launch::replace_process(&mut command))
            }
        }
    }
}

fn hosts(topology: &Topology) -> String {
    let mut text = String::new();
    for node in &topology.nodes {
        if let Some(first) = node.management.addresses.first() {
            let _ = writeln!(text, "{} {}", first.address, node.name);
        }
    }
    // The host may have a node's name itself, on a loopback address.
    let names_a_node = |line: &&str| line.split_whitespace().skip(1).any(|name| topology.find_node(name).is_some());
    text.push_str("127.0.0.1 localhost\n");
    for line in fs::read_to_string("/etc/hosts").unwrap_or_default().lines().filter(|line| !names_a_node(line)) {
        let _ = writeln!(text, "{line}");
    }
    text
}

/// A random UUID, as the kernel prints it.
fn boot_id() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-4{}-a{}-{}\n", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

/// Of several processes that start on a node at once, the first one's text stays.
fn write_once(path: &Path, text: &str) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let write = || {
        let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        fs::write(draft.path(), text)?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(0o444))?;
        fs::hard_link(draft.path(), path).or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
    };
    write().trying_to(format_args!("write {}", path.display()))
}
