//! `fakeverbs man` and `fakeverbs completions`: the command line's description, for packages.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::CommandFactory;

use super::Command;

/// Print the man page.
#[derive(clap::Args)]
pub struct ManArgs {
    /// Write it into DIR instead, with a page for each command.
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
}

/// Print the completion script for a shell.
#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: clap_complete::Shell,
}

pub fn man(args: ManArgs) -> super::Result<ExitCode> {
    let mut page = Vec::new();
    match args.directory {
        Some(directory) => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(Command::command(), &directory))
            .map_err(|error| format!("can't write the man pages in {}: {error}", directory.display()))?,
        None => clap_mangen::Man::new(Command::command()).render(&mut page)?,
    }
    super::print(&page)
}

pub fn completions(args: CompletionArgs) -> super::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "fakeverbs", &mut script);
    super::print(&script)
}
