//! `fakeverbs fault`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args) -> super::Result<ExitCode> {
    Err("this command is not built yet".into())
}
