//! Runs shell scripts in fresh fabrics, for the end-to-end tests.
//!
//! ```ignore
//! Fabric::new("roce-pair")
//!     .pair("ibv_rc_pingpong -g 3", Listening::Tcp(18515), "ibv_rc_pingpong -g 3 node1")
//!     .assert_success()
//!     .assert_bytes_crossed("node2", "node1", 4096 * 1000);
//! ```
//!
//! Scripts run under `bash -e`, in a directory of their own, with `fakeverbs` in PATH and the functions of
//! `prelude.sh`.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part of this module")]

mod clients;
mod outcome;
mod sandbox;
mod scratch;
pub mod trees;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use clients::{conda, require};
pub use harness::nodes::Isolation;
pub use outcome::Outcome;
use sandbox::{Confinement, Sandbox};

/// Both isolations, for a test that loops over them.
pub const ISOLATIONS: [Isolation; 2] = [Isolation::Mount, Isolation::Preload];

/// How to tell that a server is ready for its client.
#[derive(Clone, Copy)]
pub enum Listening<'a> {
    /// It listens on this TCP port.
    Tcp(u16),
    /// It listens on this rdma_cm port.
    RdmaCm(u16),
    /// It has printed this text. A C program needs `stdbuf -oL` to print before it ends.
    Printed(&'a str),
    /// This shell command succeeds.
    When(&'a str),
}

/// How to start a fabric. Each script gets a fresh one; files in [`Fabric::directory`] stay between scripts.
pub struct Fabric {
    sandbox: Sandbox,
    topology: String,
    /// `None` is `auto`, on a machine that forbids namespaces.
    isolation: Option<Isolation>,
    flags: Vec<String>,
}

impl Fabric {
    /// A built-in topology, in mount isolation.
    pub fn new(fixture: &str) -> Self {
        Self { sandbox: Sandbox::new(), topology: fixture.into(), isolation: Some(Isolation::Mount), flags: Vec::new() }
    }

    /// The topology in `text`, which becomes `topology.toml`.
    pub fn from_toml(text: &str) -> Self {
        Self::new("./topology.toml").file("topology.toml", text)
    }

    /// Either isolation runs inside a network namespace of the test's own.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.isolation = Some(isolation);
        self
    }

    /// Takes namespaces and capabilities away, as default Docker does, and leaves the isolation to `auto`.
    pub fn without_namespaces(mut self) -> Self {
        self.isolation = None;
        self
    }

    /// More options for `fakeverbs run`.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.into()));
        self
    }

    /// Sets a variable for `fakeverbs` and all under it.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.sandbox.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// How long a script may take before the test fails. The default is 60 s.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.sandbox.deadline = deadline;
        self
    }

    /// Puts a conda environment's programs first in PATH, and sets CONDA_PREFIX.
    pub fn conda(mut self, name: &str) -> Self {
        let prefix = conda(name);
        self.sandbox.path.insert(1, prefix.join("bin"));
        self.env("CONDA_PREFIX", prefix)
    }

    /// Writes a file in the script's directory.
    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.sandbox.write(name, content.as_ref());
        self
    }

    /// Compiles `tests/clients/NAME.c` against libibverbs and librdmacm, and puts `NAME` in PATH.
    pub fn client(self, name: &str) -> Self {
        self.client_with(name, "cc", &["-Wl,--as-needed", "-libverbs", "-lrdmacm", "-pthread", "-ldl"])
    }

    /// As [`Fabric::client`], with another compiler, or other options and libraries.
    pub fn client_with(self, name: &str, compiler: &str, arguments: &[&str]) -> Self {
        self.program(&clients::compile(name, compiler, arguments), name)
    }

    /// Puts any file in PATH, as `bin/NAME` of the script's directory, where the script's user can read it.
    pub fn program(self, file: &Path, name: &str) -> Self {
        self.sandbox.install(file, name);
        self
    }

    /// The script's working directory. It is also HOME, and its `tmp` is TMPDIR.
    pub fn directory(&self) -> &Path {
        self.sandbox.directory()
    }

    /// The text of a file that a script wrote.
    pub fn read(&self, name: &str) -> String {
        self.sandbox.read(name).unwrap_or_else(|| panic!("the script did not write {name}"))
    }

    /// Runs a script on the first node.
    pub fn script(&self, script: &str) -> Outcome {
        let isolation = self.isolation.map_or("auto", Isolation::name);
        // Without TMPDIR the fabric's files are in memory, which is many times faster than a disk.
        let mut launcher = vec!["env", "-uTMPDIR", "fakeverbs", "run", "--isolation", isolation, "-f", &self.topology];
        launcher.extend(self.flags.iter().map(String::as_str));
        // scripts/test-clients runs the tests of stock clients again with these.
        let more = std::env::var("FAKEVERBS_TEST_OPTIONS").unwrap_or_default();
        launcher.extend(more.split_whitespace().filter(|word| !self.flags.iter().any(|own| own == word)));
        let with_status = r#"TMPDIR=$HOME/tmp "$@"; s=$?; fakeverbs status --json >"$HOME/.status"; exit $s"#;
        launcher.extend(["--", "sh", "-c", with_status, "sh"]);
        self.sandbox.run(&launcher, script, self.confinement())
    }

    /// Runs a script in no fabric, as a user's own shell, inside a network namespace of the test's own.
    pub fn outside(&self, script: &str) -> Outcome {
        self.sandbox.run(&[], script, self.confinement())
    }

    /// Runs `server` on node1 and, once it listens, `client` on node2. It succeeds if both do.
    ///
    /// The outcome's `stdout` and `stderr` are the client's; `server_output` has the server's two streams.
    pub fn pair(&self, server: &str, listening: Listening, client: &str) -> Outcome {
        let ready = match listening {
            Listening::Tcp(port) => format!("listens_on_tcp node1 {port}"),
            Listening::RdmaCm(port) => format!("status_has '^node1 +[^ ]+:{port} '"),
            Listening::Printed(text) => format!("grep -qF -- {} .server", quote(text)),
            Listening::When(condition) => condition.into(),
        };
        let (server, client) = (quote(server), quote(client));
        self.script(&format!(
            "fakeverbs exec node1 -- bash -ec {server} >.server 2>&1 &
            server=$!
            ready() {{ {ready}; }}
            wait_for_server $server ready
            fakeverbs exec node2 -- bash -ec {client}
            wait $server"
        ))
    }

    fn confinement(&self) -> Confinement {
        if self.isolation.is_some() { Confinement::Network } else { Confinement::NoNamespaces }
    }
}

/// `text` as one word of a shell script.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A file of the checkout.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
