//! The test API.
//!
//! A library can only be preloaded when a process starts. So the test's own process hosts the fabric ([`host`]) and
//! starts the test binary again for each closure; each copy finds its closure and runs only that ([`guest`]).

mod builder;
mod error;
mod guest;
mod host;
mod live;
mod relay;
mod setup;

pub use builder::{Device, Node, Port};
pub use error::Error;
pub use live::Fabric;
pub use setup::Setup;
