//! `fakeverbs check`.

use std::process::ExitCode;

/// Check a topology file without starting anything.
#[derive(clap::Args)]
pub struct Args {
    /// A topology file, or the name of a built-in fixture.
    file: String,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let topology = fabric::topology_file::load(&args.file)?;
    let devices = topology.nodes.iter().map(|node| node.devices.len()).sum();
    let counts = [(topology.nodes.len(), "node"), (devices, "device"), (topology.ports().count(), "port")];
    let counts = counts.map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }));
    let wiring = match topology.wiring.switches.iter().filter(|switch| !switch.implied).count() {
        0 => String::new(),
        1 => ", 1 switch".to_owned(),
        switches => format!(", {switches} switches"),
    };
    println!("{}: ok: {}{wiring}", args.file, counts.join(", "));
    Ok(ExitCode::SUCCESS)
}
