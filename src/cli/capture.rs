//! `fakeverbs capture`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use fabric::topology_file;
use harness::capture::{self, Capture, Source};

/// Print this host, a copy of a host's sysfs or its pasted `ibv_devinfo` as a topology that replays it
///
/// It only reads. What it had to default or to leave out is noted on stderr, and in comments.
#[derive(clap::Args)]
pub struct Args {
    /// Read this copy of /sys, whole or partial, instead of the running host
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// Read the output of `ibv_devinfo`, as pasted (- is stdin); with --sysfs, it adds what the copy lacks
    #[arg(long, value_name = "FILE")]
    devinfo: Option<String>,
    /// Read a whole cluster from the output of `ibnetdiscover`, or from an ibsim file (- is stdin)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sysfs", "devinfo"])]
    ibnetdiscover: Option<String>,
    /// Replace the host's name, GUIDs, MACs and addresses, consistently
    #[arg(long, visible_alias = "anonymize")]
    anonymise: bool,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let read = |path: &str| topology_file::read_text(if path == "-" { "/dev/stdin" } else { path });
    if let Some(path) = &args.ibnetdiscover {
        return print(&capture::capture_subnet(&read(path)?, path, args.anonymise)?);
    }
    let devinfo = args.devinfo.as_deref().map(read).transpose()?;
    let source = match (&args.sysfs, devinfo.as_deref()) {
        (Some(root), devinfo) => Source::Tree { root, devinfo },
        (None, Some(text)) => Source::Devinfo(text),
        (None, None) => {
            let mut prober = Command::new(std::env::current_exe()?);
            prober.args(["doctor", "--probe"]);
            Source::Live { prober }
        }
    };
    print(&capture::capture(source, args.anonymise)?)
}

fn print(capture: &Capture) -> super::Result<ExitCode> {
    capture.notes.iter().for_each(|note| eprintln!("fakeverbs: note: {note}"));
    io::stdout().write_all(capture.topology.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
