//! `fakeverbs status`.

use std::process::ExitCode;

use fabric::control::Status;
use harness::nodes::Site;

/// Show the current fabric: its ports and their traffic, the live queue pairs, and rdma_cm listeners.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> super::Result<ExitCode> {
    let status = Site::current()?.status()?;
    let text = if args.json { serde_json::to_string_pretty(&status)? + "\n" } else { describe(&status) };
    super::print(text.as_bytes())
}

fn describe(status: &Status) -> String {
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
    for (headings, rows) in [("NODE DEVICE QP TYPE STATE PID PEER PEER_QP", qps), ("NODE LISTENING SPACE", listeners)] {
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
