//! The supervisor: it plays kernel and subnet manager for one fabric.

mod backlogs;
mod explain;
mod log;
mod outlet;
mod pcap;
mod pipe;
mod replies;
mod report;
mod server;
mod surroundings;
mod throttle;
mod trace;
mod trees;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{fs, io};

use fabric::emulator::{Emulator, Settings};
use fabric::topology::{Netdev, NodeId, PortId, Topology};
use nix::sys::eventfd::{EfdFlags, EventFd};

use self::explain::Explainer;
use self::log::Stderr;
pub use self::outlet::Outlet;
use self::pcap::Capture;
use self::replies::Replies;
pub use self::report::{Calls, Located, Report};
use self::server::Server;
use self::surroundings::Surroundings;
use self::throttle::Throttle;
use self::trace::Trace;
use self::trees::Trees;

/// What to observe.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Say on stderr why each verb, request or packet failed.
    pub explain: bool,
    /// Explain, and fold nothing.
    pub explain_all: bool,
    /// Have programs say where they make their calls, as `explain` and `strict` do too.
    pub call_sites: bool,
    /// Hear of crashes in the programs, with their call sites.
    pub crashes: bool,
    /// Count the calls that a fault could strike.
    pub census: bool,
    /// Record events in this file.
    pub trace: Option<PathBuf>,
    /// Look for misuse that hardware lets pass by luck.
    pub strict: bool,
    /// Take every liberty that a card may.
    pub chaos: bool,
    /// Capture the packets in this file.
    pub pcap: Option<PathBuf>,
    /// Forgive none of rdma_cm's races.
    pub no_cm_grace: bool,
    /// The seed of chaos and of the random faults; `None` draws one.
    pub seed: Option<u64>,
}

impl Options {
    /// Whether the supervisor was asked to print on stderr.
    pub fn speaks(&self) -> bool {
        self.explain || self.explain_all || std::env::var_os(log::LEVEL_VARIABLE).is_some()
    }
}

/// A change that a fault made and that the node's isolation must follow.
#[derive(Clone, Debug)]
pub enum NodeChange {
    /// The node crashed: its processes must end.
    Crashed,
    /// A netdev gained or lost its carrier.
    Carrier { netdev: String, up: bool },
    /// A port has these netdevs now, its own first.
    Netdevs(PortId, Vec<Netdev>),
}

/// Applies a [`NodeChange`], on the supervisor's thread, before the fault's command returns.
pub type NodeObserver = Box<dyn FnMut(NodeId, NodeChange) + Send>;

/// What a supervisor starts from.
pub struct Config {
    pub topology: Topology,
    /// The fabric's directory. It exists, and only its owner can enter it.
    pub directory: PathBuf,
    /// `mount` or `preload`, for `status`.
    pub isolation: String,
    pub options: Options,
    pub observer: NodeObserver,
}

/// A running supervisor, on a thread of its own. Dropping it stops the fabric.
pub struct Supervisor {
    stop: Arc<EventFd>,
    crashes: PathBuf,
    thread: Option<JoinHandle<io::Result<fabric::emulator::Report>>>,
    _aliases: Option<fabric::loopback::Reservation>,
}

impl Supervisor {
    /// Starts serving. The control socket accepts connections on return.
    pub fn start(config: Config) -> io::Result<Self> {
        let preload = config.isolation == "preload";
        let aliases = preload.then(|| fabric::loopback::reserve(&config.directory, &config.topology)).transpose()?;
        let crashes = config.directory.join(fabric::crash::FILE_NAME);
        if config.options.crashes {
            fs::write(&crashes, "")?;
        }
        let listener = server::listen(&config.directory)?;
        let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let (started, outcome) = mpsc::channel();
        let stop_signal = Arc::clone(&stop);
        let serve = move || {
            let stderr = Stderr::open();
            let log = log::subscriber(stderr.clone())?;
            let _log = tracing::dispatcher::set_default(&log);
            let server = boot(config, listener, stderr)?;
            let _ = started.send(());
            server.run(&*stop_signal).map(Emulator::shut_down)
        };
        let thread = thread::Builder::new().name("supervisor".into()).spawn(serve)?;
        if outcome.recv().is_err() {
            return Err(report::outcome(thread.join()).err().unwrap_or_else(|| io::ErrorKind::Other.into()));
        }
        Ok(Self { stop, crashes, thread: Some(thread), _aliases: aliases })
    }

    /// Stops the fabric.
    pub fn stop(mut self) -> Report {
        self.join()
    }

    fn join(&mut self) -> Report {
        let _ = self.stop.write(1);
        let crashes = fs::read_to_string(&self.crashes).unwrap_or_default();
        self.thread.take().map(|thread| Report::new(report::outcome(thread.join()), &crashes)).unwrap_or_default()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.join();
    }
}

fn boot(config: Config, listener: OwnedFd, stderr: Stderr) -> io::Result<Server> {
    let Config { topology, directory, isolation, options, observer } = config;
    let settings = Settings {
        isolation,
        explain: options.explain || options.explain_all,
        trace: options.trace.is_some(),
        strict: options.strict,
        chaos: options.chaos,
        pcap: options.pcap.is_some(),
        no_cm_grace: options.no_cm_grace,
        census: options.census,
        seed: options.seed.unwrap_or_else(|| fastrand::u32(..).into()),
    };
    let replies = Replies::new(settings.explain || settings.strict || options.call_sites || options.crashes)?;
    if settings.strict {
        std::fs::write(directory.join(fabric::control::STRICT_NAME), "")?;
    }
    let trees = Rc::new(RefCell::new(Trees::new(directory)));
    let environment = Surroundings {
        trees: Rc::clone(&trees),
        observer,
        trace: options.trace.as_deref().map(|path| Trace::create(path, settings.seed)).transpose()?,
        capture: options.pcap.as_deref().map(|path| Capture::create(path, &topology)).transpose()?,
        explainer: settings.explain.then(|| Explainer::start(options.explain_all, stderr)).transpose()?,
    };
    let throttle = Throttle::new(environment.trace.as_ref().and_then(Trace::gauge));
    let emulator = Emulator::new(Instant::now(), topology, settings, Box::new(environment));
    Server::new(listener, emulator.map_err(|error| io::Error::other(error.cause))?, replies, trees, throttle)
}

#[cfg(test)]
mod tests {
    use fabric::control::{Connection, FileKind, Request};

    use super::*;

    #[test]
    fn a_panic_fails_its_caller_and_is_in_the_report() {
        let directory = tempfile::tempdir().unwrap();
        let config = Config {
            topology: fabric::topology_file::load("ib-pair").unwrap(),
            directory: directory.path().into(),
            isolation: "preload".into(),
            options: Options { strict: true, ..Options::default() },
            observer: Box::new(|_, _| panic!("on purpose")),
        };
        let supervisor = Supervisor::start(config).unwrap();
        let connection = Connection::open(directory.path(), FileKind::Admin, "").unwrap();
        assert!(connection.call(&Request::Fault(vec!["crash".into(), "node1".into()])).is_err());
        assert!(supervisor.stop().failure.is_some_and(|failure| failure.ends_with("on purpose")));
    }
}
