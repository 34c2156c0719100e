//! The connection manager against a mock kernel.
