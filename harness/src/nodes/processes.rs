//! Finds and ends the processes of a node or of a whole fabric.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use fabric::control::{FABRIC_VARIABLE, NODE_VARIABLE};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// How long to wait for a killed process. One that sleeps in a driver or on NFS may never go.
const PATIENCE: Duration = Duration::from_secs(5);

/// Kills every other process that `doomed` picks, and again, until those that forked meanwhile are gone too.
pub(super) fn end_those(doomed: impl Fn(Pid) -> bool) {
    let start = Instant::now();
    while kill_those(&doomed) && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Kills and reaps all descendants. The caller must be a subreaper, so that orphans become its children.
pub(super) fn end_descendants() {
    let (start, us) = (Instant::now(), Pid::this());
    while start.elapsed() < PATIENCE {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) if kill_those(&|pid| parent_of(pid) == Some(us)) => {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(WaitStatus::StillAlive) | Err(nix::Error::ECHILD) => return,
            _ => {}
        }
    }
}

/// Whether the process was started in the fabric at `directory`, and on `node` if one is named.
pub(super) fn is_member(pid: Pid, directory: &Path, node: Option<&str>) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let has = |name: &str, value: &[u8]| {
        let wanted = [name.as_bytes(), b"=", value].concat();
        environment.split(|byte| *byte == 0).any(|entry| entry == wanted)
    };
    has(FABRIC_VARIABLE, directory.as_os_str().as_bytes())
        && node.is_none_or(|node| has(NODE_VARIABLE, node.as_bytes()))
}

/// Returns whether any process took the signal.
fn kill_those(doomed: &impl Fn(Pid) -> bool) -> bool {
    let us = Pid::this();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
    pids.filter(|&pid| pid != us && doomed(pid) && kill(pid, Signal::SIGKILL).is_ok()).count() > 0
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name, in parentheses, may hold anything. The state and the parent follow it.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok().map(Pid::from_raw)
}
