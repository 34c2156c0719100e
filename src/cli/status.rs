//! `fakeverbs status`.

use std::process::ExitCode;

use fabric::control::Status;
use harness::hang::{self, Scope};
use harness::nodes::Site;
use serde::Serialize;

use super::queues::{self, Queue};

/// Show the current fabric: its ports and their traffic, queue pairs, queues, rdma_cm listeners, and hangs.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON.
    #[arg(long)]
    json: bool,
    /// Only say who waits for what, as `run --timeout` does: ordinary waits too.
    #[arg(long, conflicts_with = "json")]
    hang: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    status: &'a Status,
    queues: &'a [Queue<'a>],
    hangs: &'a [String],
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let site = Site::current()?;
    let (survey, hang) = hang::observe(&site, if args.hang { Scope::All } else { Scope::Suspects })?;
    let (status, queues) = (site.status()?, queues::list(&survey));
    let hangs: String = hang.lines.iter().map(|line| format!("fakeverbs: hang: {line}\n")).collect();
    let text = match args {
        Args { hang: true, .. } => hangs,
        Args { json: true, .. } => {
            serde_json::to_string_pretty(&Json { status: &status, queues: &queues, hangs: &hang.lines })? + "\n"
        }
        _ if hangs.is_empty() => describe(&status, &queues),
        _ => describe(&status, &queues) + "\n" + &hangs,
    };
    super::print(text.as_bytes())
}

fn describe(status: &Status, queues: &[Queue<'_>]) -> String {
    let (mut ports, mut qps, mut listeners) = (Vec::new(), Vec::new(), Vec::new());
    for node in &status.nodes {
        listeners.extend(node.listeners.iter().map(|it| vec![node.name.clone(), it.address.clone(), it.space.clone()]));
        if node.devices.is_empty() {
            ports.push(vec![node.name.clone(), "-".into()]);
        }
        for device in &node.devices {
            let row = |cells: &[String]| [&[node.name.clone(), device.name.clone()], cells].concat();
            ports.extend(device.ports.iter().map(|port| {
                row(&[
                    port.port.to_string(),
                    port.link.clone(),
                    port.state.clone(),
                    or_dash((port.lid != 0).then(|| port.lid.to_string())),
                    or_dash(port.netdev.clone()),
                    port.tx_bytes.to_string(),
                    port.rx_bytes.to_string(),
                    or_dash(addresses(&port.addresses)),
                ])
            }));
            qps.extend(device.qps.iter().map(|qp| {
                row(&[
                    format!("{:#x}", qp.qpn),
                    qp.transport.clone(),
                    qp.state.clone(),
                    qp.pid.to_string(),
                    or_dash(qp.peer.clone()),
                    or_dash(qp.peer_qpn.map(|qpn| format!("{qpn:#x}"))),
                ])
            }));
        }
    }
    let mut text = format!("isolation: {}\nseed: {}\n\n", status.isolation, status.seed);
    text += &table("NODE DEVICE PORT LINK STATE LID NETDEV TX_BYTES RX_BYTES ADDRESSES", ports);
    let queues = queues.iter().map(|it| {
        vec![it.node.into(), it.device.into(), it.pid.to_string(), it.name(), it.depth.to_string(), it.used.to_string()]
    });
    let tables = [
        ("NODE DEVICE QP TYPE STATE PID PEER PEER_QP", qps),
        ("NODE DEVICE PID QUEUE DEPTH USED", queues.collect()),
        ("NODE LISTENING SPACE", listeners),
    ];
    for (headings, rows) in tables {
        if !rows.is_empty() {
            text += "\n";
            text += &table(headings, rows);
        }
    }
    text
}

fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

/// All but the link-local address, which every netdev has.
fn addresses(all: &[String]) -> Option<String> {
    let shown: Vec<_> = all.iter().map(String::as_str).filter(|address| !address.starts_with("fe80:")).collect();
    (!shown.is_empty()).then(|| shown.join(","))
}

fn table(headings: &str, mut rows: Vec<Vec<String>>) -> String {
    rows.insert(0, headings.split(' ').map(Into::into).collect());
    let width = |column| rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
