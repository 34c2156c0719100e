//! `fakeverbs exec`.

use std::ffi::OsString;
use std::process::ExitCode;

use harness::nodes::{Invocation, Site};

use super::outcome;

/// Run a command on a node of the current fabric.
#[derive(clap::Args)]
pub struct Args {
    /// The node's name.
    node: String,
    #[command(flatten)]
    command: CommandArgs,
}

#[derive(clap::Args)]
pub struct CommandArgs {
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl CommandArgs {
    pub fn invocation(mut self) -> Invocation {
        Invocation::new(self.command.remove(0), self.command)
    }
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    Ok(outcome::of_command(Site::current()?.execute(&args.node, args.command.invocation())?))
}
