//! The command line.

mod capture;
mod check;
mod doctor;
mod draw;
mod exec;
mod fault;
mod fixtures;
mod job;
mod manual;
mod outcome;
mod queues;
mod quiet;
mod render;
mod run;
mod ssh;
mod start;
mod status;
mod sweep;
mod view;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

/// A failure is printed as `fakeverbs: MESSAGE`.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// An RDMA cluster on any Linux machine, with no hardware, kernel module or root.
#[derive(Parser)]
#[command(name = "fakeverbs", version)]
enum Command {
    Run(run::Args),
    Sweep(sweep::Args),
    Exec(exec::Args),
    Up(job::UpArgs),
    /// End the fabric that `up` started.
    Down,
    Status(status::Args),
    Fault(fault::Args),
    View(view::Args),
    Fixtures(fixtures::Args),
    Check(check::Args),
    Render(render::Args),
    Capture(capture::Args),
    Draw(draw::Args),
    Doctor(doctor::Args),
    Quiet(quiet::Args),
    /// Print the library's path, for LD_PRELOAD.
    Lib,
    Completions(manual::CompletionArgs),
    Man(manual::ManArgs),
}

pub fn main() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    let is_ssh = Path::new(&name).file_name().is_some_and(|name| name == harness::nodes::SSH_NAME);
    let result = if is_ssh { ssh::run() } else { dispatch(&Command::command().get_matches()) };
    result.unwrap_or_else(|error| {
        // A reader such as `head` has seen all that it wants.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::from(128 + libc::SIGPIPE as u8);
        }
        outcome::say(error);
        ExitCode::from(if is_ssh { ssh::FAILURE } else { 2 })
    })
}

fn dispatch(matches: &ArgMatches) -> Result<ExitCode> {
    match Command::from_arg_matches(matches)? {
        Command::Run(args) => run::run(args),
        Command::Sweep(args) => sweep::run(args, matches.subcommand().map_or(matches, |(_, own)| own)),
        Command::Exec(args) => exec::run(args),
        Command::Up(args) => job::up(args),
        Command::Down => job::down(),
        Command::Status(args) => status::run(args),
        Command::Fault(args) => fault::run(args),
        Command::View(args) => view::run(args),
        Command::Fixtures(args) => fixtures::run(args),
        Command::Check(args) => check::run(args),
        Command::Render(args) => render::run(args),
        Command::Capture(args) => capture::run(args),
        Command::Draw(args) => draw::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Quiet(args) => quiet::run(args),
        Command::Lib => print(&[fakeverbs::library::path()?.as_os_str().as_encoded_bytes(), b"\n"].concat()),
        Command::Completions(args) => manual::completions(args),
        Command::Man(args) => manual::man(args),
    }
}

/// Ends a command whose result is `output`.
fn print(output: &[u8]) -> Result<ExitCode> {
    io::stdout().write_all(output)?;
    Ok(ExitCode::SUCCESS)
}
