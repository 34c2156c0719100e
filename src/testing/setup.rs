//! Describes a test's fabric and what runs on it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use fabric::topology::Topology;
use fabric::topology_file;
use harness::supervisor::Options;

use super::guest::{self, Failure};
use super::host::{self, Part};
use super::{Error, Fabric, Node, builder};

/// A closure for a node. Its error is text, because it travels between processes.
pub(super) type Closure<'a> = Box<dyn FnOnce(&Fabric) -> Result<(), String> + 'a>;

enum Source {
    Fixture(String),
    File(PathBuf),
    Text { text: String, origin: &'static str },
}

impl Source {
    fn load(&self) -> Result<Topology, Error> {
        let loaded = match self {
            Self::Fixture(name) => topology_file::load(name),
            Self::File(path) => {
                let origin = path.display().to_string();
                let text = std::fs::read_to_string(path).map_err(|e| Error::Topology(format!("{origin}: {e}")))?;
                topology_file::parse(&text, &origin)
            }
            Self::Text { text, origin } => topology_file::parse(text, origin),
        };
        loaded.map_err(|error| Error::Topology(error.to_string()))
    }
}

/// A fabric for one test: its topology, what to observe, and the closures for its nodes.
///
/// Each fabric is independent of the others, so tests run in parallel.
#[must_use = "nothing starts until `run`, `try_run` or `start`"]
pub struct Setup<'a> {
    source: Source,
    options: Options,
    timeout: Option<Duration>,
    node: Option<String>,
    peers: Vec<(Part, Closure<'a>)>,
}

impl<'a> Setup<'a> {
    fn new(source: Source) -> Self {
        Self { source, options: Options::default(), timeout: None, node: None, peers: Vec::new() }
    }

    /// A built-in topology. `ib-pair`, `roce-pair` and `iwarp-pair` have `node1` and `node2`, each with `fake0`.
    pub fn fixture(name: &str) -> Self {
        Self::new(Source::Fixture(name.into()))
    }

    /// A topology file. Cargo runs tests in their package's directory, so a relative path starts there.
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self::new(Source::File(path.as_ref().into()))
    }

    /// The text of a topology file.
    pub fn toml(text: &str) -> Self {
        Self::new(Source::Text { text: text.into(), origin: "Setup::toml" })
    }

    /// A topology from builders. See [`Node`].
    pub fn nodes(nodes: impl IntoIterator<Item = Node>) -> Self {
        Self::new(Source::Text { text: builder::document(nodes), origin: "Setup::nodes" })
    }

    /// Runs the closure of [`run`](Self::run) on this node instead of the first.
    pub fn on(mut self, node: &str) -> Self {
        self.node = Some(node.into());
        self
    }

    /// Runs another closure at the same time, in a process of its own on `node`. The test waits for it.
    pub fn peer(self, node: &str, closure: impl FnOnce(&Fabric) + 'a) -> Self {
        self.with_part(Part { node: node.into(), awaited: true }, closure)
    }

    /// Like [`peer`](Self::peer), for a server that never returns or a node that the test crashes. It is killed when
    /// the other closures have returned, and being killed is no failure; a panic still is.
    pub fn background(self, node: &str, closure: impl FnOnce(&Fabric) + 'a) -> Self {
        self.with_part(Part { node: node.into(), awaited: false }, closure)
    }

    fn with_part(mut self, part: Part, closure: impl FnOnce(&Fabric) + 'a) -> Self {
        self.peers.push((part, Box::new(never_failing(closure))));
        self
    }

    /// Fails the test if its closures are still running after this long, and prints who was waiting for what. By
    /// default there is no limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self.options.call_sites = true;
        self
    }

    /// Says on stderr why each verb, request or packet failed. `cargo test` shows those lines at once, uncaptured.
    pub fn explain(mut self) -> Self {
        self.options.explain = true;
        self
    }

    /// Records verbs, completions, connection events and faults in a file, as JSON Lines.
    pub fn trace(mut self, file: impl AsRef<Path>) -> Self {
        self.options.trace = Some(file.as_ref().into());
        self
    }

    /// Fails the test for misuse that hardware lets pass by luck, such as changing a buffer before its completion.
    pub fn strict(mut self) -> Self {
        self.options.strict = true;
        self
    }

    /// Sends packets, and takes every liberty with them that a card may. A correct program never fails for that.
    pub fn chaos(mut self) -> Self {
        self.options.chaos = true;
        self
    }

    /// Captures the packets in a file, for Wireshark.
    pub fn pcap(mut self, file: impl AsRef<Path>) -> Self {
        self.options.pcap = Some(file.as_ref().into());
        self
    }

    /// Turns off the two waits by which rdma_cm forgives a late listener and a late event thread.
    pub fn no_cm_grace(mut self) -> Self {
        self.options.no_cm_grace = true;
        self
    }

    /// Fixes the seed of chaos and of the random faults. A test that fails with either prints the seed it had.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = Some(seed);
        self
    }

    /// Starts the fabric, runs `body` on its first node, and stops the fabric with all that still runs on it.
    ///
    /// `body` runs in a second process: the test binary, started again for this test alone, with the library
    /// preloaded. So:
    ///
    /// - The test's code before this call runs again in that process. It must reach this call again, and values that
    ///   it computes, such as a temporary path, can differ. Use [`Fabric::shared_directory`] for files.
    /// - The test does not see what `body` does to captured variables. Assert inside `body`.
    /// - Call it on the test's own thread. One test may call it several times, but not from inside a closure.
    ///
    /// What the closures print is the test's output, captured as usual.
    ///
    /// # Panics
    ///
    /// With the message of the first closure that panics, so `#[should_panic(expected = "…")]` works; and for every
    /// error of [`try_run`](Self::try_run).
    #[track_caller]
    pub fn run(self, body: impl FnOnce(&Fabric) + 'a) {
        if let Err(error) = self.perform(Box::new(never_failing(body))) {
            panic!("fakeverbs: {error}");
        }
    }

    /// Like [`run`](Self::run), for a body that uses `?`. A closure's panic still becomes the caller's.
    ///
    /// # Errors
    ///
    /// Those of [`start`](Self::start); [`Error::Closure`] if `body` returns an error or a closure's process dies;
    /// [`Error::Timeout`]; [`Error::Misuse`]; and [`Error::Rerun`] if the rules of [`run`](Self::run) are broken.
    pub fn try_run(
        self,
        body: impl FnOnce(&Fabric) -> Result<(), Box<dyn std::error::Error>> + 'a,
    ) -> Result<(), Error> {
        self.perform(Box::new(|fabric| body(fabric).map_err(|error| with_sources(&*error))))
    }

    /// Starts the fabric for a test that only runs programs on it, with [`Fabric::command`].
    ///
    /// The test's own process stays outside and sees no emulated device.
    ///
    /// # Errors
    ///
    /// [`Error::Topology`] for a wrong topology; [`Error::Fabric`] if the library can't be unpacked, the fabric can't
    /// start, or closures were given, which need [`run`](Self::run).
    pub fn start(self) -> Result<Fabric, Error> {
        if !self.peers.is_empty() {
            return Err(Error::fabric("`peer` and `background` need `run` or `try_run`, not `start`"));
        }
        Fabric::start(self.source.load()?, self.options)
    }

    fn perform(self, body: Closure<'a>) -> Result<(), Error> {
        let (mut parts, mut closures): (Vec<_>, Vec<_>) = self.peers.into_iter().unzip();
        closures.push(body);
        let outcome = guest::take_turn(closures, || {
            let topology = self.source.load()?;
            let first = topology.nodes.first().map(|node| node.name.clone());
            parts.push(Part { node: self.node.or(first).unwrap_or_default(), awaited: true });
            host::conduct(Fabric::start(topology, self.options)?, &parts, self.timeout)
        });
        outcome.or_else(|failure| match failure {
            Failure::Error(error) => Err(error),
            // The panic was reported where it happened, so the hook must not run again.
            Failure::Panic(message) => std::panic::resume_unwind(Box::new(message)),
        })
    }
}

fn never_failing(closure: impl FnOnce(&Fabric)) -> impl FnOnce(&Fabric) -> Result<(), String> {
    |fabric| {
        closure(fabric);
        Ok(())
    }
}

fn with_sources(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
