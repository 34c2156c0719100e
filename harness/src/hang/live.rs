//! Takes the surveys of a running fabric.

use std::ops::Range;
use std::time::Duration;
use std::{fs, thread};

use fabric::control::{Reply, Request};
use fabric::expect_reply;
use fabric::survey::{Release, Survey};
use serde::{Deserialize, Serialize};

use super::{Scope, is_uncalled, may_have_suspects, report};
use crate::nodes::{Error, Site};
use crate::symbols::Symbols;

/// How long nothing must move. A thread that spins on a crowded machine gets several turns in this time.
const INTERVAL: Duration = Duration::from_millis(250);
/// Where librdmacm's structure for an id has its condition variable: a few fields after the public `rdma_cm_id`.
const CONDITION: Range<u64> = 416..544;

/// What a fabric was waiting for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hang {
    /// Likeliest cause first, with call sites in words.
    pub lines: Vec<String>,
    /// Whether the process that a fault struck has ended, and those that are left have yet to hear from any peer.
    pub is_abandoned: bool,
}

/// The state of a fabric's queues, and the waits that last. That takes a moment, unless nothing could be in `scope`.
///
/// # Errors
/// If the supervisor is gone.
pub fn observe(site: &Site, scope: Scope) -> Result<(Survey, Hang), Error> {
    let before = survey(site)?;
    if scope == Scope::Suspects && !may_have_suspects(&before) {
        return Ok((before, Hang::default()));
    }
    thread::sleep(INTERVAL);
    let (after, mut symbols) = (survey(site)?, Symbols::default());
    let lines = report(&before, &after, scope).iter().map(|line| symbols.expand(line)).collect();
    let has_ended = |pid| fs::read_link(format!("/proc/{pid}/exe")).is_err();
    let is_abandoned = after.struck.is_some_and(has_ended) && is_uncalled(&after);
    Ok((after, Hang { lines, is_abandoned }))
}

fn survey(site: &Site) -> Result<Survey, Error> {
    let mut survey = expect_reply!(site.ask(&Request::Survey)?, Reply::Survey)?;
    survey.releases.retain(still_waits);
    Ok(survey)
}

/// Whether a thread sleeps on the id's own condition variable. Only who may trace the process can see that.
fn still_waits(release: &Release) -> bool {
    let sleeps_there = |call: String| {
        let word = call.strip_prefix(&format!("{} 0x", libc::SYS_futex))?.split(' ').next()?;
        Some(CONDITION.contains(&u64::from_str_radix(word, 16).ok()?.wrapping_sub(release.address)))
    };
    let threads = fs::read_dir(format!("/proc/{}/task", release.pid)).into_iter().flatten().flatten();
    let mut calls = threads.filter_map(|thread| fs::read_to_string(thread.path().join("syscall")).ok());
    calls.any(|call| sleeps_there(call) == Some(true))
}
