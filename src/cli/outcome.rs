//! The exit status of `fakeverbs`, from that of its command and from what the fabric saw.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use harness::supervisor::Report;
use nix::sys::signal::{SigSet, Signal, raise};

/// The command's exit code, or 128 plus the signal that ended it.
pub fn of_command(status: ExitStatus) -> ExitCode {
    // A shell ends its script on Ctrl-C only if the child died of the signal.
    if status.signal() == Some(libc::SIGINT) {
        let _ = raise(Signal::SIGINT);
        let _ = SigSet::from(Signal::SIGINT).thread_unblock();
    }
    ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}

/// Prints the report. Misuse fails a command that succeeded. `down` has no status, since it can't know the job's.
pub fn of_fabric(status: Option<ExitStatus>, report: &Report) -> ExitCode {
    for warning in &report.warnings {
        eprintln!("fakeverbs: warning: {warning}");
    }
    for misuse in &report.misuse {
        eprintln!("fakeverbs: misuse: {misuse}");
    }
    let passed = status.is_some_and(|status| status.success()) && report.misuse.is_empty();
    if let Some(seed) = report.seed.filter(|_| !passed) {
        eprintln!("fakeverbs: the same random faults come again with --seed {seed}");
    }
    let status = status.unwrap_or_default();
    if status.success() && !report.misuse.is_empty() { ExitCode::FAILURE } else { of_command(status) }
}
