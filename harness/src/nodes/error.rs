//! Why a fabric, a node or a command did not start.

use std::fmt::Display;
use std::io;

use fabric::VerbError;
use serde::{Deserialize, Serialize};

/// What could not be done, and the cause.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(super) String);

impl From<VerbError> for Error {
    fn from(error: VerbError) -> Self {
        Self(error.cause)
    }
}

pub(super) type Result<T> = std::result::Result<T, Error>;

pub(super) trait Context<T> {
    /// Names what a failed system call was for.
    fn trying_to(self, purpose: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn trying_to(self, purpose: impl Display) -> Result<T> {
        self.map_err(|error| Error(format!("can't {purpose}: {}", error.into())))
    }
}
