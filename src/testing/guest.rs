//! The second run of a test binary: it goes through the test as the first did, up to the one closure that it runs.

use std::cell::RefCell;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::relay::START_MARK;
use super::setup::Closure;
use super::{Error, Fabric};

/// Holds a guest's [`Assignment`], as JSON.
pub(super) const ASSIGNMENT_VARIABLE: &str = "FAKEVERBS_TEST_ASSIGNMENT";

/// How a closure, or a whole call of `run`, failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Failure {
    Error(Error),
    Panic(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub(super) type Outcome = Result<(), Failure>;

/// What a guest is there for.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    /// The host's process id. Programs that a closure starts inherit the variable, but have another parent.
    pub host: u32,
    pub directory: PathBuf,
    pub node: String,
    /// The outcomes of the test's earlier calls of `run`, so that the guest takes the same path past them.
    pub earlier: Vec<Outcome>,
    /// Which of the call's closures to run.
    pub closure: usize,
    /// Where to write its [`Outcome`], as JSON.
    pub outcome_file: PathBuf,
}

thread_local! {
    /// Each test has a thread of its own, so these are the calls of one test.
    static OUTCOMES: RefCell<Vec<Outcome>> = const { RefCell::new(Vec::new()) };
}

static IN_CLOSURE: AtomicBool = AtomicBool::new(false);

/// The outcomes of this test's calls so far.
pub(super) fn earlier_outcomes() -> Vec<Outcome> {
    OUTCOMES.with_borrow(Clone::clone)
}

/// One call of `run`. The host conducts it. A guest replays it if it is an earlier one, and else never returns.
pub(super) fn take_turn(closures: Vec<Closure<'_>>, conduct: impl FnOnce() -> Outcome) -> Outcome {
    if IN_CLOSURE.load(Ordering::Relaxed) {
        return Err(Error::rerun("`run` was called from inside the closure of another").into());
    }
    let outcome = match Assignment::of_this_process() {
        None => conduct(),
        Some(assignment) => match assignment.earlier.get(OUTCOMES.with_borrow(Vec::len)) {
            Some(outcome) => outcome.clone(),
            None => assignment.fulfil(closures),
        },
    };
    OUTCOMES.with_borrow_mut(|outcomes| outcomes.push(outcome.clone()));
    outcome
}

impl Assignment {
    fn of_this_process() -> Option<Self> {
        let assignment: Self = serde_json::from_str(&std::env::var(ASSIGNMENT_VARIABLE).ok()?).ok()?;
        (assignment.host == std::os::unix::process::parent_id()).then_some(assignment)
    }

    fn fulfil(self, closures: Vec<Closure<'_>>) -> ! {
        IN_CLOSURE.store(true, Ordering::Relaxed);
        println!("{START_MARK}");
        eprintln!("{START_MARK}");
        let outcome = self.run_closure(closures);
        let _ = std::io::stdout().flush();
        let written =
            serde_json::to_vec(&outcome).map_err(Into::into).and_then(|json| std::fs::write(&self.outcome_file, json));
        if let Err(error) = &written {
            eprintln!("fakeverbs: {}: {error}", self.outcome_file.display());
        }
        // Returning would run the rest of the test a second time.
        std::process::exit(i32::from(written.is_err()))
    }

    fn run_closure(&self, closures: Vec<Closure<'_>>) -> Outcome {
        let closure = closures.into_iter().nth(self.closure);
        let closure = closure.ok_or_else(|| Error::rerun("the test has fewer closures the second time"))?;
        let fabric = Fabric::join(&self.directory)?;
        match catch_unwind(AssertUnwindSafe(|| closure(&fabric))) {
            Ok(result) => result.map_err(|cause| Error::Closure { node: self.node.clone(), cause }.into()),
            Err(payload) => {
                let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
                Err(Failure::Panic(text.unwrap_or("a panic whose payload is not a string").into()))
            }
        }
    }
}
