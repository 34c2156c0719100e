//! `fakeverbs up` and `fakeverbs down`: a fabric for a whole job.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use harness::nodes::{Environment, Site, daemon};

use super::outcome;
use super::start::FabricArgs;

/// Start a fabric in the background; `eval "$(fakeverbs up)"` puts the shell's commands on its first node.
#[derive(clap::Args)]
pub struct UpArgs {
    #[command(flatten)]
    fabric: FabricArgs,
    /// How to print the variables.
    #[arg(long, value_enum, default_value_t = Format::Sh)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Commands for a POSIX shell's `eval`.
    Sh,
    /// NAME=VALUE lines, as for $GITHUB_ENV.
    Env,
}

pub fn up(args: UpArgs) -> super::Result<ExitCode> {
    let (plan, node) = args.fabric.plan()?;
    let name = plan.topology.node(node).name.clone();
    let announce = |environment: &Environment| {
        let lines = environment.changes.iter().map(|(name, value)| line(args.format, name, value.as_deref()));
        io::stdout().write_all(&lines.collect::<io::Result<Vec<_>>>()?.concat())?;
        io::stdout().flush()
    };
    // SAFETY: nothing has started a thread yet.
    unsafe { daemon::up(plan, &name, announce) }?;
    Ok(ExitCode::SUCCESS)
}

pub fn down() -> super::Result<ExitCode> {
    Ok(outcome::of_fabric(None, &daemon::down(&Site::current()?)?))
}

fn line(format: Format, variable: &OsStr, value: Option<&OsStr>) -> io::Result<Vec<u8>> {
    let name = variable.as_bytes();
    Ok(match (format, value) {
        // What follows a line break would be read as another variable.
        (Format::Env, Some(value)) if value.as_bytes().iter().any(|byte| b"\n\r".contains(byte)) => {
            let cause =
                format!("{} would be {value:?}, and `--format env` can't hold a line break", variable.display());
            return Err(io::Error::other(cause));
        }
        (Format::Sh, Some(value)) => [b"export ", name, b"=", &quoted(value.as_bytes()), b"\n"].concat(),
        (Format::Sh, None) => [b"unset ", &quoted(name)[..], b"\n"].concat(),
        (Format::Env, Some(value)) => [name, b"=", value.as_bytes(), b"\n"].concat(),
        // Such files have no way to remove a variable.
        (Format::Env, None) => Vec::new(),
    })
}

fn quoted(text: &[u8]) -> Vec<u8> {
    let pieces: Vec<_> = text.split(|byte| *byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}
