//! A fabric from its start to its end: its directory, its supervisor and its keeper.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;

use fabric::topology::{NodeId, Topology};

use super::directory::{self, Directory};
use super::error::{Context, Error, Result};
use super::keeper::{Keeper, Order};
use super::{Invocation, Isolation, Limit, Site, launch, pass, processes};
use crate::supervisor::{Config, NodeChange, NodeObserver, Options, Report, Supervisor};

/// What a fabric is started from.
#[derive(Clone, Debug)]
pub struct Plan {
    pub topology: Topology,
    pub options: Options,
    /// The path of `libfakeverbs.so`.
    pub library: PathBuf,
    /// The `fakeverbs` binary, which `mpirun` needs as its ssh.
    pub program: Option<PathBuf>,
}

/// Who ends the fabric's processes when it stops.
enum Custody {
    Keeper(Arc<Keeper>),
    ThisProcess,
    /// They are a job's own shell and steps, and go on without the fabric.
    Nobody,
}

/// A running fabric. Dropping it ends the processes on its nodes and removes its directory.
pub struct Cluster {
    site: Site,
    supervisor: Option<Supervisor>,
    custody: Custody,
    /// The fabric's own, and perhaps another for the ssh stand-in.
    directories: Vec<Directory>,
}

impl Cluster {
    /// Starts a fabric in preload isolation, on threads of this process. It changes nothing else in the process.
    ///
    /// # Errors
    /// If the directory can't be made or the supervisor refuses the plan.
    pub fn start_in_process(plan: Plan) -> Result<Self> {
        let mut cluster = Self::lay_out(&plan, Isolation::Preload)?;
        let directory = cluster.site.directory().to_owned();
        let names: Vec<_> = plan.topology.nodes.iter().map(|node| node.name.clone()).collect();
        let observer = move |node: NodeId, change| {
            if matches!(change, NodeChange::Crashed) {
                processes::end_those(|pid| processes::is_member(pid, &directory, Some(&names[node.0])));
            }
        };
        cluster.supervise(plan, Box::new(observer))?;
        cluster.custody = Custody::ThisProcess;
        Ok(cluster)
    }

    /// Starts a fabric that cleans up even after a SIGKILL, for [`Cluster::run`], and sets the node `first` up.
    ///
    /// With no isolation named, it tries the whole of mount isolation and then falls back. From here on the process
    /// holds back the signals that `run` forwards, and ends all its children when the fabric stops.
    ///
    /// # Errors
    /// If any part can't be set up.
    ///
    /// # Safety
    /// The process must have no other thread, because it forks.
    pub unsafe fn start(mut plan: Plan, isolation: Option<Isolation>, first: NodeId) -> Result<Self> {
        let Some(isolation) = isolation else {
            // SAFETY: the caller's promise holds for the second try too: a failed start has joined its threads.
            let try_with = |plan, isolation| unsafe { Self::start(plan, Some(isolation), first) };
            return try_with(plan.clone(), Isolation::Mount).or_else(|_| try_with(plan, Isolation::Preload));
        };
        launch::hold_signals();
        let mut cluster = Self::lay_out(&plan, isolation)?;
        let advise = |error| match isolation {
            Isolation::Mount => Error(format!("{error}; `--isolation preload` needs no namespaces")),
            Isolation::Preload => error,
        };
        // SAFETY: the caller's promise.
        let keeper = Arc::new(unsafe { Keeper::start(&cluster.site, &mut plan.topology) }.map_err(advise)?);
        cluster.custody = Custody::Keeper(keeper.clone());
        let name = plan.topology.node(first).name.clone();
        cluster.supervise(plan, relay_to(keeper.clone()))?;
        cluster.site.environment(&name)?;
        keeper.order(&Order::Boot(first)).map_err(advise)?;
        Ok(cluster)
    }

    /// The way in, for questions, faults and environments.
    pub fn site(&self) -> &Site {
        &self.site
    }

    /// Runs a command on a node of a fabric from [`Cluster::start`], forwards signals to it, and waits for it.
    ///
    /// # Errors
    /// If the node is unknown or can't be set up.
    pub fn run(&self, node: &str, invocation: Invocation, limit: Option<Limit<'_>>) -> Result<ExitStatus> {
        launch::through_keeper(self.site.directory(), node, invocation, &self.site.environment(node)?, limit)
    }

    /// Ends the fabric, and says what its supervisor saw.
    pub fn stop(mut self) -> Report {
        self.dismantle()
    }

    /// Lets the processes on the nodes outlive the fabric.
    pub(super) fn release_processes(&mut self) {
        self.custody = Custody::Nobody;
    }

    fn lay_out(plan: &Plan, isolation: Isolation) -> Result<Self> {
        let directory = Directory::create()?;
        let needs_annex = plan.program.is_some() && !directory::is_plain(directory.path());
        let annex = needs_annex.then(Directory::create_plain).transpose()?;
        let site = Site::create(directory.path(), annex.as_ref().map(Directory::path), plan, isolation)?;
        let directories = [directory].into_iter().chain(annex).collect();
        Ok(Self { site, supervisor: None, custody: Custody::Nobody, directories })
    }

    fn supervise(&mut self, plan: Plan, observer: NodeObserver) -> Result<()> {
        let config = Config {
            topology: plan.topology,
            directory: self.site.directory().into(),
            isolation: self.site.isolation().name().into(),
            options: plan.options,
            observer,
        };
        self.supervisor = Some(Supervisor::start(config).trying_to("start the fabric")?);
        pass::issue(self.site.directory()).trying_to("let the fabric's daemons in")
    }

    fn dismantle(&mut self) -> Report {
        let custody = std::mem::replace(&mut self.custody, Custody::Nobody);
        match &custody {
            Custody::Keeper(keeper) => drop(keeper.order(&Order::Stop)),
            Custody::ThisProcess => processes::end_those(|pid| processes::is_member(pid, self.site.directory(), None)),
            Custody::Nobody => {}
        }
        let report = self.supervisor.take().map(Supervisor::stop).unwrap_or_default();
        self.directories.clear();
        if let Custody::Keeper(keeper) = custody {
            keeper.reap();
        }
        report
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.dismantle();
    }
}

fn relay_to(keeper: Arc<Keeper>) -> NodeObserver {
    Box::new(move |node, change| {
        let order = match change {
            NodeChange::Crashed => Order::Crash(node),
            NodeChange::Netdevs(port, netdevs) => Order::Netdevs(port, netdevs),
            NodeChange::Carrier { netdev, up } => Order::Carrier { node, netdev, up },
        };
        if let Err(error) = keeper.order(&order) {
            tracing::warn!("{error}");
        }
    })
}
