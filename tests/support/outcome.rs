//! What a script did, and the assertions on it. Each failure shows the script and all its output.

use std::fmt;

use fabric::control::{PortStatus, Status};

/// The end of a script.
pub struct Outcome {
    /// The exit code, or 128 plus a signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// Both streams of the server of [`super::Fabric::pair`].
    pub server_output: String,
    pub(super) script: String,
    pub(super) status: Option<Status>,
}

impl Outcome {
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        self.assert_code(0)
    }

    #[track_caller]
    pub fn assert_code(&self, code: i32) -> &Self {
        assert!(self.code == code, "expected exit code {code}\n{self}");
        self
    }

    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        assert!(self.code != 0, "expected a failure\n{self}");
        self
    }

    /// Asserts that `text` is in [`Outcome::output`].
    #[track_caller]
    pub fn assert_printed(&self, text: &str) -> &Self {
        assert!(self.output().contains(text), "expected {text:?} in the output\n{self}");
        self
    }

    #[track_caller]
    pub fn assert_not_printed(&self, text: &str) -> &Self {
        assert!(!self.output().contains(text), "expected no {text:?} in the output\n{self}");
        self
    }

    /// Asserts the whole of stdout.
    #[track_caller]
    pub fn assert_stdout(&self, text: &str) -> &Self {
        assert!(self.stdout == text, "expected this stdout:\n{text}\n{self}");
        self
    }

    /// Asserts that the ports of `from` sent, and those of `to` received, at least `bytes` of payload, and some.
    #[track_caller]
    pub fn assert_bytes_crossed(&self, from: &str, to: &str, bytes: u64) -> &Self {
        let (sent, received) = (self.tx_bytes(from), self.rx_bytes(to));
        let enough = sent.min(received) >= bytes.max(1);
        assert!(enough, "expected {bytes} bytes, but {from} sent {sent} and {to} received {received}\n{self}");
        self
    }

    /// Everything that was printed: stdout, stderr and the server's output.
    pub fn output(&self) -> String {
        [&*self.stdout, &self.stderr, &self.server_output].concat()
    }

    /// `fakeverbs status --json` at the script's end.
    #[track_caller]
    pub fn status(&self) -> &Status {
        let Some(status) = &self.status else { panic!("the fabric gave no status\n{self}") };
        status
    }

    /// The payload bytes that all ports of a node sent.
    #[track_caller]
    pub fn tx_bytes(&self, node: &str) -> u64 {
        self.ports(node).map(|port| port.tx_bytes).sum()
    }

    /// The payload bytes that all ports of a node received.
    #[track_caller]
    pub fn rx_bytes(&self, node: &str) -> u64 {
        self.ports(node).map(|port| port.rx_bytes).sum()
    }

    #[track_caller]
    fn ports(&self, name: &str) -> impl Iterator<Item = &PortStatus> {
        let Some(node) = self.status().nodes.iter().find(|node| node.name == name) else { panic!("no node {name}") };
        node.devices.iter().flat_map(|device| &device.ports)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let isolation = self.status.as_ref().map_or("unknown", |status| &status.isolation);
        writeln!(f, "--- exit code {}, isolation {isolation}", self.code)?;
        let parts = [
            ("script", &self.script),
            ("stdout", &self.stdout),
            ("stderr", &self.stderr),
            ("server", &self.server_output),
        ];
        for (title, text) in parts.into_iter().filter(|(_, text)| !text.is_empty()) {
            writeln!(f, "--- {title}\n{}", text.trim_end())?;
        }
        Ok(())
    }
}
