//! What can go wrong in a test with a fabric.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Why a fabric did not start, refused a request, or failed its test.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The topology is unreadable or wrong.
    #[error("{0}")]
    Topology(String),
    /// The fabric did not start, is gone, or refused a node, a port or a fault that it does not have.
    #[error("{0}")]
    Fabric(String),
    /// The test binary could not be started again, or did not come back to the same call.
    #[error("cannot run the test on its node: {0}")]
    Rerun(String),
    /// A closure returned an error, or its process ended before it returned.
    #[error("the closure on {node} failed: {cause}")]
    Closure {
        /// Where the closure ran.
        node: String,
        /// Its error, or how its process ended.
        cause: String,
    },
    /// The time given to [`Setup::timeout`](crate::Setup::timeout) ran out.
    #[error("still running after {limit:?} on {}", nodes.join(", "))]
    Timeout {
        /// The time allowed.
        limit: Duration,
        /// The nodes whose closures had not returned.
        nodes: Vec<String>,
    },
    /// What [`Setup::strict`](crate::Setup::strict) found, a line each.
    #[error("strict mode found misuse:\n{}", .0.join("\n"))]
    Misuse(Vec<String>),
}

impl Error {
    pub(super) fn fabric(cause: impl ToString) -> Self {
        Self::Fabric(cause.to_string())
    }

    pub(super) fn rerun(cause: impl ToString) -> Self {
        Self::Rerun(cause.to_string())
    }
}
