//! The command line.

mod capture;
mod check;
mod doctor;
mod fault;
mod fixtures;
mod quiet;
mod render;

use std::process::ExitCode;

use clap::Parser;

/// A failure is printed as `fakeverbs: MESSAGE`.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// An RDMA cluster on any Linux machine, with no hardware, kernel module or root.
#[derive(Parser)]
#[command(name = "fakeverbs", version)]
enum Command {
    Capture(capture::Args),
    Check(check::Args),
    Doctor(doctor::Args),
    Fault(fault::Args),
    Fixtures(fixtures::Args),
    Quiet(quiet::Args),
    Render(render::Args),
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Capture(args) => capture::run(args),
        Command::Check(args) => check::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Fault(args) => fault::run(args),
        Command::Fixtures(args) => fixtures::run(args),
        Command::Quiet(args) => quiet::run(args),
        Command::Render(args) => render::run(args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("fakeverbs: {error}");
        ExitCode::from(2)
    })
}
