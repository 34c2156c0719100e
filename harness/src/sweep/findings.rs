//! Judges a trial's run, and gathers the trials that show the same bug.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use fabric::crash;
use nix::sys::signal::Signal;

use super::{Ending, Trial};
use crate::supervisor::Located;

/// What came of a trial.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub trial: Trial,
    /// The command that repeats it.
    pub replay: String,
    pub took: Duration,
    /// Where the fault struck, unless this run never came so far.
    pub struck: Option<Located>,
    /// The struck process ended cleanly, and the run timed out only because a server still waited for it.
    pub is_abandoned: bool,
    pub(super) problem: Option<Problem>,
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    /// `crash`, `hang` or `misuse`.
    pub kind: &'static str,
    pub lines: Vec<String>,
    /// Trials with the same place show the same bug.
    place: String,
}

/// A bug, by the first trial that showed it, and the others that did.
pub struct Finding<'a> {
    first: &'a Verdict,
    problem: &'a Problem,
    others: Vec<&'a Verdict>,
}

/// The signal of a crash. A shell passes its command's on as 128 more.
fn crash_signal(status: ExitStatus) -> Option<Signal> {
    let signal = Signal::try_from(status.signal().or(status.code().map(|code| code - 128))?).ok()?;
    crash::SIGNALS.contains(&signal).then_some(signal)
}

impl Verdict {
    pub fn new(trial: Trial, replay: String, took: Duration, ending: Ending) -> Self {
        let Ending { status, hang, report } = ending;
        // One call of the program's, such as `rdma_accept`, can fail in several verbs.
        let fault_place = report.struck.as_ref().unwrap_or(&trial.aim).innermost.clone();
        let is_abandoned = status.is_none() && hang.is_abandoned;
        let problem = if let Some(crash) = report.crashes.first() {
            Some(Problem { kind: "crash", lines: vec![crash.text.clone()], place: crash.innermost.clone() })
        } else if let Some(signal) = status.map(ExitStatus::from_raw).and_then(crash_signal) {
            Some(Problem { kind: "crash", lines: vec![format!("the command died of {signal}")], place: fault_place })
        } else if status.is_none() && !is_abandoned {
            Some(Problem { kind: "hang", lines: hang.lines, place: fault_place })
        } else {
            let misuse = report.misuse_places.first().filter(|_| !trial.excuses_misuse);
            misuse.map(|place| Problem { kind: "misuse", place: place.clone(), lines: report.misuse })
        };
        Self { trial, replay, took, struck: report.struck, is_abandoned, problem }
    }

    pub fn is_clean(&self) -> bool {
        self.problem.is_none()
    }

    fn place(&self) -> &Located {
        self.struck.as_ref().unwrap_or(&self.trial.aim)
    }
}

/// One finding for each place, in the order of the trials.
pub fn findings(verdicts: &[Verdict]) -> Vec<Finding<'_>> {
    let mut findings: Vec<Finding<'_>> = Vec::new();
    for (verdict, problem) in verdicts.iter().filter_map(|verdict| Some((verdict, verdict.problem.as_ref()?))) {
        match findings.iter_mut().find(|it| (it.problem.kind, &it.problem.place) == (problem.kind, &problem.place)) {
            Some(finding) => finding.others.push(verdict),
            None => findings.push(Finding { first: verdict, problem, others: Vec::new() }),
        }
    }
    findings
}

impl Verdict {
    /// A problem, its cause and how to see it again.
    pub(super) fn describe(&self, problem: &Problem) -> String {
        let cause = match &self.struck {
            Some(place) => format!("after `{}` struck {}", self.trial.kind, place.text),
            None => format!("before `{}` struck, so the command fails by itself at times", self.trial.kind),
        };
        let lines: String = problem.lines.iter().map(|line| format!("    {line}\n")).collect();
        format!("{} {cause}\n{lines}    replay: {}\n", problem.kind, self.replay)
    }
}

impl std::fmt::Display for Finding<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.first.describe(self.problem))?;
        let mut named = vec![(&self.first.trial.kind, &self.first.place().innermost)];
        for other in &self.others {
            let cause = (&other.trial.kind, &other.place().innermost);
            if !named.contains(&cause) {
                writeln!(f, "    the same after `{}` {}", cause.0, cause.1)?;
                named.push(cause);
            }
        }
        Ok(())
    }
}
