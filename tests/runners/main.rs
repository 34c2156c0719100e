//! Users' test runners and CI services.

mod github;
mod pytest;
mod recipes;
mod soft_roce;
#[path = "../support/mod.rs"]
mod support;
