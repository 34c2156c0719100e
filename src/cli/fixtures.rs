//! `fakeverbs fixtures`.

use std::io::{self, Write};
use std::process::ExitCode;

use fabric::topology_file::{FIXTURES, MODELS, fixture, model};

/// List the built-in topologies, or print one as a file to start from.
#[derive(clap::Args)]
pub struct Args {
    /// The one to print.
    name: Option<String>,
    /// The hardware models instead of the topologies.
    #[arg(long)]
    models: bool,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let text = match args.name {
        Some(name) => if args.models { model(&name) } else { fixture(&name) }?.text.to_owned(),
        None => {
            let all = if args.models { MODELS } else { FIXTURES };
            let width = all.iter().map(|builtin| builtin.name.len()).max().unwrap_or(0);
            all.iter().map(|builtin| format!("{:width$}  {}\n", builtin.name, builtin.summary())).collect()
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
