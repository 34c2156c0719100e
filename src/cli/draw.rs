//! `fakeverbs draw`.

use std::path::PathBuf;
use std::process::ExitCode;

use fabric::control::{Reply, Request};
use fabric::{expect_reply, topology_file};
use harness::nodes::Site;

/// Draw a topology, or the current fabric with its dead links, as an SVG picture.
#[derive(clap::Args)]
pub struct Args {
    /// A built-in fixture or a topology file. The default is the current fabric.
    #[arg(short, long, value_name = "FIXTURE|FILE")]
    fixture: Option<String>,
    /// The picture to write.
    #[arg(short, long, value_name = "FILE.svg")]
    output: PathBuf,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let output = args.output.display();
    if args.output.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("svg")) {
        return Err(format!("{output}: the picture is SVG, so its name must end in .svg").into());
    }
    let topology = match args.fixture {
        Some(name) => topology_file::load(&name)?,
        None => {
            let site = Site::current().map_err(|error| format!("{error}; or name a topology with -f"))?;
            expect_reply!(site.ask(&Request::Topology)?, Reply::Topology)?
        }
    };
    std::fs::write(&args.output, harness::draw::svg(&topology)?).map_err(|error| format!("{output}: {error}"))?;
    Ok(ExitCode::SUCCESS)
}
