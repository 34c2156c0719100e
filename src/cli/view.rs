//! `fakeverbs view`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use harness::view::{Trace, write_chrome_json, write_page};

/// Turn a trace into a page with a sequence chart, or into Chrome's trace format for Perfetto.
#[derive(clap::Args)]
pub struct Args {
    /// A file that `--trace` wrote.
    trace: PathBuf,
    /// The file to write: NAME.html for the page, or NAME.json for Chrome's format.
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(Args { trace: input, output }: Args) -> super::Result<ExitCode> {
    let is_page = match output.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("html" | "htm") => true,
        Some("json") => false,
        _ => return Err(format!("{}: the name must end in .html or .json", output.display()).into()),
    };
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    if identity(&input).is_some_and(|input| Some(input) == identity(&output)) {
        return Err(format!("{} is the trace itself; name another file to write", output.display()).into());
    }

    let read = || -> super::Result<Trace> { Ok(Trace::parse(&fs::read(&input)?)?) };
    let trace = read().map_err(|error| format!("{}: {error}", input.display()))?;
    if trace.cut_off {
        eprintln!("fakeverbs: {} is cut off; its last line is left out", input.display());
    }
    let write = || -> io::Result<()> {
        let mut out = BufWriter::new(File::create(&output)?);
        if is_page {
            write_page(&mut out, &trace, &input.file_name().unwrap_or_default().to_string_lossy())?;
        } else {
            write_chrome_json(&mut out, &trace)?;
        }
        out.flush()
    };
    write().map_err(|error| format!("can't write {}: {error}", output.display()))?;
    Ok(ExitCode::SUCCESS)
}
