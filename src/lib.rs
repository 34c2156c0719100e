//! An RDMA cluster for a `#[test]`, with no hardware, kernel module, root or installed binary.
//!
//! [`Setup::run`] starts a fabric for one test and runs a closure on its first node. There the system's own
//! libibverbs and librdmacm find the emulated devices, whichever binding calls them.
//!
//! ```
//! use fakeverbs::Setup;
//!
//! Setup::fixture("roce-pair").run(|fabric| {
//!     let state = || std::fs::read_to_string("/sys/class/infiniband/fake0/ports/1/state").unwrap();
//!     assert_eq!(state(), "4: ACTIVE\n");
//!
//!     fabric.fault("link-down node1/fake0/1").unwrap();
//!     assert_eq!(state(), "1: DOWN\n");
//! });
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Choose the cluster | [`Setup::fixture`], [`Setup::file`], [`Setup::toml`], [`Setup::nodes`] |
//! | Run Rust code on other nodes | [`Setup::peer`], [`Setup::background`] |
//! | Run programs on any node | [`Fabric::command`], and [`Setup::start`] if the test itself calls no verb |
//! | Check that bytes crossed a port | [`Fabric::port`], [`Fabric::status`] |
//! | Break something | [`Fabric::fault`] |
//! | Find out why a verb failed | [`Setup::explain`], [`Setup::trace`], [`Setup::strict`] |

#![warn(missing_docs, clippy::missing_errors_doc, clippy::missing_panics_doc)]

#[doc(hidden)]
pub mod library;
mod testing;

pub use fabric::control::{DeviceStatus, NodeStatus, PortStatus, QpStatus, Status};
pub use testing::{Device, Error, Fabric, Node, Port, Setup};
