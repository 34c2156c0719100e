//! The first run of a test binary: it starts a guest for each closure, and turns their ends into the test's outcome.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use super::guest::{ASSIGNMENT_VARIABLE, Assignment, Failure, Outcome, earlier_outcomes};
use super::relay::Relay;
use super::{Error, Fabric};

/// A guest's own children can hold its pipes open, so its end is looked for this often.
const LOOK_MILLISECONDS: u8 = 10;

/// Where one closure runs.
pub(super) struct Part {
    pub node: String,
    /// Whether the test waits for it.
    pub awaited: bool,
}

/// Runs the parts on `fabric` and stops it. The first failure ends them all.
pub(super) fn conduct(fabric: Fabric, parts: &[Part], timeout: Option<Duration>) -> Outcome {
    let guests = parts.iter().enumerate().map(|(index, part)| Guest::start(&fabric, index, part));
    let mut guests = guests.collect::<Result<Vec<_>, _>>()?;
    let outcome = watch(&mut guests, timeout);
    if let Err(Failure::Error(Error::Timeout { .. })) = outcome {
        fabric.waits().iter().flatten().for_each(|line| eprintln!("fakeverbs: hang: {line}"));
    }
    drop(guests);
    let stopped = fabric.finish(outcome.is_err());
    outcome.and(stopped.map_err(Into::into))
}

fn watch(guests: &mut [Guest<'_>], timeout: Option<Duration>) -> Outcome {
    let start = Instant::now();
    loop {
        guests.iter_mut().try_for_each(Guest::look)?;
        let running = guests.iter().filter(|guest| guest.part.awaited && !guest.ended);
        let nodes: Vec<_> = running.map(|guest| guest.part.node.clone()).collect();
        if nodes.is_empty() {
            return Ok(());
        }
        if let Some(limit) = timeout.filter(|&limit| start.elapsed() > limit) {
            return Err(Error::Timeout { limit, nodes }.into());
        }
        let pipes = guests.iter().flat_map(|guest| &guest.relays).filter_map(Relay::descriptor);
        let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::POLLIN)).collect();
        let _ = poll(&mut pipes, LOOK_MILLISECONDS);
    }
}

/// The arguments that make this binary come to the same call again.
fn arguments() -> Result<Vec<OsString>, Error> {
    match std::thread::current().name() {
        // A doctest, an example, or a test with `harness = false`.
        Some("main") => Ok(env::args_os().skip(1).collect()),
        // The standard harness names each test's thread after the test.
        Some(test) => Ok([test, "--exact", "--include-ignored", "--nocapture"].map(Into::into).into()),
        None => Err(Error::rerun("call `run` on the test's own thread, whose name says which test it is")),
    }
}

/// The process that runs one closure. Dropping it kills it.
struct Guest<'a> {
    part: &'a Part,
    process: Child,
    relays: [Relay; 2],
    outcome_file: PathBuf,
    ended: bool,
}

impl<'a> Guest<'a> {
    fn start(fabric: &Fabric, closure: usize, part: &'a Part) -> Result<Self, Error> {
        let assignment = Assignment {
            host: std::process::id(),
            directory: fabric.directory().into(),
            node: part.node.clone(),
            earlier: earlier_outcomes(),
            closure,
            outcome_file: fabric.directory().join(format!("outcome-{closure}")),
        };
        let (stdout, stdout_end) = Relay::new(|text| print!("{text}")).map_err(Error::rerun)?;
        let (stderr, stderr_end) = Relay::new(|text| eprint!("{text}")).map_err(Error::rerun)?;
        let mut command = fabric.command(&part.node, env::current_exe().map_err(Error::rerun)?)?;
        command
            .args(arguments()?)
            .env(ASSIGNMENT_VARIABLE, serde_json::to_string(&assignment).map_err(Error::rerun)?)
            .stdin(Stdio::null())
            .stdout(stdout_end)
            .stderr(stderr_end);
        // SAFETY: prctl is a bare system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let process = command.spawn().map_err(Error::rerun)?;
        Ok(Self { part, process, relays: [stdout, stderr], outcome_file: assignment.outcome_file, ended: false })
    }

    /// Relays new output, and fails if the guest has just ended badly.
    fn look(&mut self) -> Outcome {
        let status = if self.ended { None } else { self.process.try_wait().map_err(Error::rerun)? };
        self.relays.iter_mut().for_each(Relay::pump);
        let Some(status) = status else { return Ok(()) };
        self.ended = true;

        let written = std::fs::read(&self.outcome_file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        match written {
            Some(Err(failure)) => Err(failure),
            // A leak checker or an exit handler can still fail the process after its closure has returned.
            Some(Ok(())) if status.success() => Ok(()),
            _ if !self.part.awaited && status.signal() == Some(libc::SIGKILL) => Ok(()),
            _ if self.relays[0].started() => {
                let cause = format!("its process ended with {status}");
                Err(Error::Closure { node: self.part.node.clone(), cause }.into())
            }
            _ => Err(Error::Rerun(format!(
                "started again, the test binary ended ({status}) before it came to this call; \
                 call `run` on the test's own thread, after code that does the same each time"
            ))
            .into()),
        }
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        // A guest that was cut short on its way to its closure has only repeated the host.
        let ended = self.ended;
        self.relays.iter_mut().for_each(Relay::pump);
        self.relays.iter_mut().filter(|relay| ended || relay.started()).for_each(Relay::flush);
    }
}
