//! A fabric that outlives the command that started it: `up` and `down`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use fabric::control::wire;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{ForkResult, close, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use super::error::{Context, Error, Result};
use super::{Cluster, Environment, Plan, Site, directory, keeper, launch, rendezvous};
use crate::supervisor::Report;

/// Connecting to this socket, in the fabric's directory, ends the fabric.
const SOCKET_NAME: &str = "down";

/// Starts a fabric in preload isolation, in a process of its own, and has `announce` tell the environment of `node`.
///
/// Nobody could end a fabric that was never announced, so it ends if `announce` fails or this process dies first.
///
/// # Errors
/// As [`Cluster::start_in_process`], [`Site::environment`] and `announce`.
///
/// # Safety
/// The process must have no other thread, because it forks.
pub unsafe fn up(plan: Plan, node: &str, announce: impl FnOnce(&Environment) -> io::Result<()>) -> Result<()> {
    let (ours, theirs) = rendezvous::pair().trying_to("make a socket")?;
    // SAFETY: the caller vouches that there is one thread, so the child may do anything.
    if let ForkResult::Child = unsafe { fork() }.trying_to("start a process")? {
        drop(ours);
        if let Err(error) = serve(plan, node, &theirs) {
            let _ = wire::send(theirs.as_fd(), &Result::<&Path>::Err(error), &[]);
        }
        keeper::exit(0);
    }
    drop(theirs);
    let directory = rendezvous::receive::<Result<std::path::PathBuf>>(&ours).trying_to("start the fabric")??;
    let environment = Site::open(&directory).and_then(|site| site.environment(node));
    let announced = environment.and_then(|environment| announce(&environment).trying_to("print the variables"));
    let told = wire::send(ours.as_fd(), &announced.is_ok(), &[]).trying_to("start the fabric");
    if announced.is_err() {
        // The socket closes when the fabric has ended.
        let _ = rendezvous::receive::<()>(&ours);
    }
    announced.and(told)
}

/// Ends a fabric that [`up`] started. The processes on its nodes go on, and see their devices fail.
///
/// # Errors
/// If the fabric is not one of `up`, or has died; in that case its directory is removed.
pub fn down(site: &Site) -> Result<Report> {
    let path = site.directory().display();
    match rendezvous::connect(site.directory(), SOCKET_NAME) {
        Ok(daemon) => rendezvous::receive(&daemon).trying_to(format_args!("end the fabric at {path}")),
        Err(_) if directory::clear_if_abandoned(site.directory()) => {
            Err(Error(format!("the fabric at {path} had died; its files are removed")))
        }
        Err(Errno::ENOENT) => {
            Err(Error(format!("the fabric at {path} is not from `fakeverbs up`: it ends with its command")))
        }
        Err(errno) => Err(errno).trying_to(format_args!("reach the fabric at {path}")),
    }
}

fn serve(plan: Plan, node: &str, parent: &OwnedFd) -> Result<()> {
    let signals: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect();
    signals.thread_block().trying_to("block signals")?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC).trying_to("watch for signals")?;
    leave_job(plan.options.speaks()).trying_to("leave the caller's session")?;
    let mut cluster = Cluster::start_in_process(plan)?;
    cluster.release_processes();
    cluster.site().environment(node)?;
    let _ = std::env::set_current_dir("/");
    let directory = cluster.site().directory();
    let listener = rendezvous::listen(directory, SOCKET_NAME).trying_to("listen for `down`")?;
    wire::send(parent.as_fd(), &Result::Ok(directory), &[]).trying_to("report the fabric's directory")?;
    if rendezvous::receive(parent) != Ok(true) {
        return Ok(());
    }
    let called = rendezvous::wait_for_any([listener.as_fd(), signals.as_fd()])[0];
    let caller = called.then(|| rendezvous::accept(&listener));
    let report = cluster.stop();
    if let Some(Ok(caller)) = caller {
        let _ = wire::send(caller.as_fd(), &report, &[]);
    }
    Ok(())
}

/// Lets go of the caller's terminal and pipes. `$(...)` and CI runners wait until every writer has closed them.
fn leave_job(keep_stderr: bool) -> io::Result<()> {
    setsid()?;
    for inherited in launch::inheritable_descriptors().into_iter().filter(|&fd| fd > libc::STDERR_FILENO) {
        let _ = close(inherited);
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    if !keep_stderr {
        dup2_stderr(&null)?;
    }
    Ok(())
}
