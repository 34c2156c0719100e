//! The keeper: the process that holds a fabric's namespaces, starts its commands and ends them.
//!
//! A process on a node has no right to enter another, so every command is the keeper's child. The keeper outlives
//! a SIGKILL of `fakeverbs` for long enough to clean up. It never waits for the supervisor, which may be waiting for it.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use fabric::control::wire;
use fabric::topology::{Netdev, NodeId, PortId, Topology};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpgid, getsid, setpgid, setsid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::{Context, Error, Result};
use super::launch::{self, Call, Invocation, Started};
use super::namespaces::{self, Namespaces};
use super::{Isolation, Site, directory, network, processes, rendezvous};

/// From the process that started the fabric. Each is answered with `Result<()>`.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Sets a node up without starting a command on it.
    Boot(NodeId),
    Crash(NodeId),
    Carrier {
        node: NodeId,
        netdev: String,
        up: bool,
    },
    Netdevs(PortId, Vec<Netdev>),
    /// Ends every process, and then the keeper.
    Stop,
}

/// The keeper, as its parent sees it.
pub(super) struct Keeper {
    pid: Pid,
    leash: Mutex<OwnedFd>,
}

impl Keeper {
    /// Forks the keeper. The netdevs of `topology` get the indexes that they will have in the kernel.
    ///
    /// # Safety
    /// The process must have no other thread.
    pub unsafe fn start(site: &Site, topology: &mut Topology) -> Result<Self> {
        let listener = rendezvous::listen(site.directory(), launch::SOCKET_NAME).trying_to("listen for commands")?;
        let (ours, theirs) = rendezvous::pair().trying_to("make a socket")?;
        // Should the keeper be killed, its orphans come here.
        let _ = prctl::set_child_subreaper(true);
        // SAFETY: the default action runs no code. With SIGCHLD ignored, nobody could wait for a child.
        let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
        // SAFETY: the caller vouches that there is one thread, so the child may do anything.
        match unsafe { fork() }.trying_to("start a process")? {
            ForkResult::Parent { child } => {
                drop(theirs);
                let keeper = Self { pid: child, leash: Mutex::new(ours) };
                // The keeper's first word: how many indexes are taken, or why it can't work and is leaving.
                let taken = keeper.exchange(None).inspect_err(|_| keeper.reap())?;
                network::make_room(topology, taken);
                Ok(keeper)
            }
            ForkResult::Child => {
                drop(ours);
                let parent_lives = catch_unwind(AssertUnwindSafe(|| serve(site, topology, &listener, &theirs)));
                processes::end_descendants();
                if site.isolation() == Isolation::Preload {
                    processes::end_those(|pid| processes::is_member(pid, site.directory(), None));
                }
                if parent_lives.unwrap_or(false) {
                    let _ = wire::send(theirs.as_fd(), &Result::Ok(()), &[]);
                } else {
                    let _ = directory::remove(site.directory());
                }
                exit(0)
            }
        }
    }

    /// Returns when the order is carried out.
    pub fn order(&self, order: &Order) -> Result<()> {
        // A keeper that was stopped would hold up the supervisor.
        let _ = kill(self.pid, Signal::SIGCONT);
        self.exchange(Some(order))
    }

    fn exchange<T: DeserializeOwned>(&self, order: Option<&Order>) -> Result<T> {
        let leash = self.leash.lock().unwrap_or_else(PoisonError::into_inner);
        let sent = order.map_or(Ok(()), |order| wire::send(leash.as_fd(), order, &[]));
        let answer = sent.and_then(|()| rendezvous::receive(&leash));
        answer.map_err(|_| Error("the process that keeps the fabric's nodes is gone".into()))?
    }

    /// Waits for the keeper's end, after [`Order::Stop`].
    pub fn reap(&self) {
        let _ = waitpid(self.pid, None);
        processes::end_descendants();
    }
}

/// Leaves a forked child without running its parent's destructors or flushing its buffers.
pub(super) fn exit(code: i32) -> ! {
    // SAFETY: the call has no precondition.
    unsafe { libc::_exit(code) }
}

/// A connection from `run` or `exec`.
struct Caller {
    connection: OwnedFd,
    descriptors: Vec<(RawFd, OwnedFd)>,
    directory: Option<OwnedFd>,
    command: Option<Pid>,
    /// It has been told that its command won't start.
    refused: bool,
}

struct Server<'a> {
    site: &'a Site,
    topology: &'a Topology,
    /// `None` in preload isolation.
    namespaces: Option<Namespaces<'a>>,
}

/// Returns whether the parent is still there.
fn serve(site: &Site, topology: &mut Topology, listener: &OwnedFd, leash: &OwnedFd) -> bool {
    let set_up = detach().and_then(move |exits| {
        if site.isolation() == Isolation::Preload {
            return Ok((exits, 0, Server { site, topology, namespaces: None }));
        }
        namespaces::leave_host()?;
        let taken = network::taken_indexes()?;
        network::make_room(topology, taken);
        let topology = &*topology;
        Ok((exits, taken, Server { site, topology, namespaces: Some(Namespaces::new(site, topology)?) }))
    });
    let greeted = wire::send(leash.as_fd(), &set_up.as_ref().map(|(_, taken, _)| taken), &[]).is_ok();
    let Ok((exits, _, mut server)) = set_up else { return greeted };
    let mut callers: Vec<Caller> = Vec::new();
    let mut spare = listener.try_clone();
    let stopped = loop {
        let fixed = [leash.as_fd(), listener.as_fd(), exits.as_fd()];
        let connections = callers.iter().map(|caller| caller.connection.as_fd());
        let (nodes, queries): (Vec<_>, Vec<_>) =
            server.namespaces.iter().flat_map(|namespaces| namespaces.network.watches()).unzip();
        let mut ready = rendezvous::wait_for_any(fixed.into_iter().chain(connections).chain(queries)).into_iter();
        let [ordered, called, exited] = [(); 3].map(|()| ready.next() == Some(true));
        callers.retain_mut(|caller| ready.next() != Some(true) || server.answer(caller));
        if let Some(namespaces) = &mut server.namespaces {
            let asking = nodes.into_iter().zip(ready).filter(|(_, ready)| *ready);
            for change in asking.flat_map(|(node, _)| namespaces.network.hear(node)) {
                let _ = wire::leave_word(site.directory(), change);
            }
        }
        if exited {
            while let Ok(Some(_)) = exits.read_signal() {}
            report_exits(&mut callers);
        }
        if called {
            // Out of descriptors, the keeper still needs one to tell the caller so.
            drop(spare);
            callers.extend(rendezvous::accept(listener).map(|connection| Caller {
                connection,
                descriptors: Vec::new(),
                directory: None,
                command: None,
                refused: false,
            }));
            spare = listener.try_clone();
        }
        if ordered {
            match rendezvous::receive(leash) {
                Ok(Order::Stop) => break true,
                Ok(order) => drop(wire::send(leash.as_fd(), &server.obey(order), &[])),
                Err(_) => break false,
            }
        }
    };
    // While their connections are open, or each waiting `exec` would first complain that the fabric is gone.
    processes::end_descendants();
    stopped
}

/// Takes the keeper out of reach of the signals that are meant for `fakeverbs`. Returns the source of SIGCHLD.
fn detach() -> Result<SignalFd> {
    let _ = prctl::set_name(c"node-keeper");
    let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
    let _ = SigSet::all().thread_block();
    prctl::set_child_subreaper(true).trying_to("adopt orphaned processes")?;
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    for inherited in launch::inheritable_descriptors() {
        // SAFETY: this sets a flag of an open descriptor. Each command gets those of its own caller instead.
        unsafe { libc::fcntl(inherited, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
        .trying_to("watch for exits")
}

/// A command that is stopped would not end until somebody continued it.
fn forward(command: Pid, number: i32) {
    let _ = kill(command, Signal::try_from(number).ok());
    if [libc::SIGTERM, libc::SIGHUP].contains(&number) {
        let _ = kill(command, Signal::SIGCONT);
    }
}

fn report_exits(callers: &mut [Caller]) {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer. nix's wrapper loses the status of a death by a real-time signal.
    while let pid @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
        if let Some(caller) = callers.iter_mut().find(|caller| caller.command == Some(Pid::from_raw(pid))) {
            caller.command = None;
            let _ = wire::try_send(caller.connection.as_fd(), &status, &[]);
        }
    }
}

impl Server<'_> {
    fn obey(&mut self, order: Order) -> Result<()> {
        match (order, &mut self.namespaces) {
            (Order::Boot(node), Some(namespaces)) => namespaces.boot(node),
            (Order::Carrier { node, netdev, up }, Some(namespaces)) => {
                namespaces.network.set_carrier(node, &netdev, up)
            }
            (Order::Netdevs(port, netdevs), Some(namespaces)) => namespaces.network.set_netdevs(port, netdevs),
            (Order::Crash(node), Some(namespaces)) => {
                namespaces.crash(node);
                Ok(())
            }
            (Order::Crash(node), None) => {
                let name = &self.topology.node(node).name;
                processes::end_those(|pid| processes::is_member(pid, self.site.directory(), Some(name)));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Serves one message. Returns false once the caller is gone; its command ends with it.
    fn answer(&mut self, caller: &mut Caller) -> bool {
        match wire::receive(caller.connection.as_fd()) {
            Ok(_) if caller.refused => {}
            Err(Errno::EMFILE) => {
                caller.refused = true;
                let error = Error("the fabric has run out of open files: raise `ulimit -Hn` and start it again".into());
                let _ = wire::try_send(caller.connection.as_fd(), &Result::<Started>::Err(error), &[]);
            }
            Ok((Call::Descriptor(number), mut attached)) => {
                caller.descriptors.extend(attached.pop().map(|fd| (number, fd)))
            }
            Ok((Call::Directory, mut attached)) => caller.directory = attached.pop(),
            Ok((Call::Start { node, invocation }, _)) => {
                let started = self.start(caller, &node, &invocation);
                (caller.descriptors, caller.directory) = (Vec::new(), None);
                let _ = wire::try_send(caller.connection.as_fd(), &started, &[]);
            }
            Ok((Call::Signal(number), _)) => caller.command.into_iter().for_each(|pid| forward(pid, number)),
            Err(_) => {
                let _ = caller.command.map(|pid| kill(pid, Signal::SIGKILL));
                return false;
            }
        }
        true
    }

    fn start(&mut self, caller: &mut Caller, node: &str, invocation: &Invocation) -> Result<Started> {
        let node = self.topology.node_named(node).map_err(|error| Error(error.to_string()))?;
        self.obey(Order::Boot(node))?;
        let group = group_in_our_session(&caller.connection);
        // SAFETY: the keeper has one thread: those that set nodes up have been joined.
        match unsafe { fork() }.trying_to("start a process")? {
            ForkResult::Parent { child } => {
                caller.command = Some(child);
                // The child does the same. Whichever is first, it is in the group when the caller hears so.
                let _ = group.map(|group| setpgid(child, group));
                Ok(Started { in_callers_group: group.is_some() })
            }
            ForkResult::Child => {
                let _ = prctl::set_pdeathsig(Signal::SIGKILL);
                let _ = group.map_or_else(|| setsid().map(drop), |group| setpgid(Pid::from_raw(0), group));
                let entered = self.namespaces.iter().try_for_each(|namespaces| namespaces.enter(node));
                match entered.and_then(|()| invocation.adopt(&caller.descriptors, caller.directory.as_ref())) {
                    Ok(()) => exit(launch::replace_process(&mut invocation.command()).code().unwrap_or(126)),
                    Err(error) => {
                        let _ = writeln!(io::stderr(), "fakeverbs: {error}");
                        exit(126)
                    }
                }
            }
        }
    }
}

/// The process group of a connection's peer, if a child of ours can join it.
fn group_in_our_session(connection: &OwnedFd) -> Option<Pid> {
    let peer = Some(Pid::from_raw(getsockopt(connection, PeerCredentials).ok()?.pid()));
    (getsid(peer).ok()? == getsid(None).ok()?).then(|| getpgid(peer).ok())?
}
