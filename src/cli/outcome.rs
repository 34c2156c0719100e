//! The exit status of `fakeverbs`, from that of its command and from what the fabric saw.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use harness::hang::Hang;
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

/// Prints the report. Misuse, or a supervisor that failed, fails a command that succeeded. `down` has no status, since
/// it can't know the job's.
pub fn of_fabric(status: Option<ExitStatus>, report: &Report) -> ExitCode {
    unblock_signals();
    let lines = [("warning", &report.warnings), ("misuse", &report.misuse)];
    for (kind, line) in lines.iter().flat_map(|(kind, lines)| lines.iter().map(move |line| (kind, line))) {
        say(format_args!("{kind}: {line}"));
    }
    report.failure.iter().for_each(say);
    let verdict = verdict(report);
    let passed = status.is_some_and(|status| status.success()) && verdict.is_none();
    if let Some(seed) = report.seed.filter(|_| !passed) {
        say(format_args!("the same random choices come again with --seed {seed}"));
    }
    let status = status.unwrap_or_default();
    verdict.filter(|_| status.success()).unwrap_or_else(|| of_command(status))
}

/// Prints who was waiting and the report, and gives the status that timeout(1) would.
pub fn of_hang(limit: Duration, hang: &Hang, report: &Report) -> ExitCode {
    const TIMED_OUT: i32 = 124;
    unblock_signals();
    hang.lines.iter().for_each(|line| say(format_args!("hang: {line}")));
    let code = of_fabric(Some(ExitStatus::from_raw(TIMED_OUT << 8)), report);
    say(format_args!("the command was killed after {limit:?}"));
    code
}

/// No command is left to forward these to, and a stalled stderr must not make this process immortal.
fn unblock_signals() {
    let _ = SigSet::from_iter([Signal::SIGTERM, Signal::SIGHUP, Signal::SIGINT]).thread_unblock();
}

/// What a command that succeeded exits with instead.
fn verdict(report: &Report) -> Option<ExitCode> {
    match report.failure {
        Some(_) => Some(ExitCode::from(2)),
        None => (!report.misuse.is_empty()).then_some(ExitCode::FAILURE),
    }
}

/// Prints a line on stderr. A full disk or a closed pipe there changes no exit status.
pub fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("fakeverbs: {line}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supervisor_that_failed_fails_a_command_that_succeeded() {
        let report = Report { failure: Some("the supervisor failed".into()), ..Report::default() };
        assert_eq!(of_fabric(Some(ExitStatus::default()), &report), ExitCode::from(2));
        assert_eq!(of_fabric(None, &report), ExitCode::from(2));
        assert_eq!(of_fabric(Some(ExitStatus::from_raw(7 << 8)), &report), ExitCode::from(7));
    }
}
