//! The supervisor: it plays kernel and subnet manager for one fabric.

mod explain;
mod server;
mod surroundings;
mod trace;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

pub use fabric::emulator::Report;
use fabric::emulator::{Emulator, Settings};
use fabric::topology::{NodeId, Topology};
use nix::sys::eventfd::{EfdFlags, EventFd};
use server::Server;
use surroundings::Surroundings;

/// What to observe.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Say on stderr why each verb, request or packet failed.
    pub explain: bool,
    /// Record events in this file.
    pub trace: Option<PathBuf>,
    /// Look for misuse that hardware lets pass by luck.
    pub strict: bool,
    /// The seed of the random faults; `None` draws one.
    pub seed: Option<u64>,
}

/// A change that a fault made and that the node's isolation must follow.
#[derive(Clone, Debug)]
pub enum NodeChange {
    /// The node crashed: its processes must end.
    Crashed,
    /// A netdev gained or lost its carrier.
    Carrier { netdev: String, up: bool },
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
    thread: Option<JoinHandle<Report>>,
    _aliases: Option<fabric::loopback::Reservation>,
}

impl Supervisor {
    /// Starts serving. The control socket accepts connections on return.
    pub fn start(config: Config) -> io::Result<Self> {
        let preload = config.isolation == "preload";
        let aliases = preload.then(|| fabric::loopback::reserve(&config.directory, &config.topology)).transpose()?;
        let listener = server::listen(&config.directory)?;
        let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let (started, outcome) = mpsc::channel();
        let stop_signal = Arc::clone(&stop);
        let thread = thread::Builder::new().name("supervisor".into()).spawn(move || {
            let server = match boot(config).and_then(|emulator| Server::new(listener, emulator)) {
                Ok(server) => server,
                Err(error) => {
                    let _ = started.send(Err(error));
                    return Report::default();
                }
            };
            let _ = started.send(Ok(()));
            server.run(&*stop_signal).map(Emulator::shut_down).unwrap_or_else(|error| {
                eprintln!("fakeverbs: the supervisor failed: {error}");
                Report::default()
            })
        })?;
        outcome.recv().map_err(io::Error::other)??;
        Ok(Self { stop, thread: Some(thread), _aliases: aliases })
    }

    /// Stops the fabric.
    pub fn stop(mut self) -> Report {
        self.join()
    }

    fn join(&mut self) -> Report {
        let _ = self.stop.write(1);
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.join();
    }
}

fn boot(config: Config) -> io::Result<Emulator> {
    let Config { topology, directory, isolation, options, observer } = config;
    let settings = Settings {
        isolation,
        explain: options.explain,
        trace: options.trace.is_some(),
        strict: options.strict,
        seed: options.seed.unwrap_or_else(|| fastrand::u32(..).into()),
    };
    let environment = Surroundings::new(directory, &options, &settings, observer)?;
    Emulator::new(topology, settings, Box::new(environment)).map_err(|error| io::Error::other(error.cause))
}
