//! The ssh stand-in, through which `mpirun` reaches other nodes: `ssh [OPTIONS] [USER@]NODE COMMAND...`.

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::process::ExitCode;

use fabric::control::{Reply, Request};
use fabric::expect_reply;
use harness::nodes::{Invocation, Site};

use super::outcome;

/// What ssh exits with when it fails itself.
pub const FAILURE: u8 = 255;

/// The options of OpenSSH that take a value.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";

pub fn run() -> super::Result<ExitCode> {
    let (host, script) = parse(std::env::args_os().skip(1)).ok_or("usage: ssh [OPTIONS] NODE COMMAND...")?;
    let site = Site::current()?;
    let node = match host.parse() {
        Ok(address) => owner_of(&site, address)?,
        Err(_) => host,
    };
    let invocation = Invocation::new("/bin/sh".into(), vec!["-c".into(), script]).with_streams_only();
    Ok(outcome::of_command(site.execute(&node, invocation)?))
}

/// The host, and the command's words joined for a shell.
fn parse(mut words: impl Iterator<Item = OsString>) -> Option<(String, OsString)> {
    let mut host = None;
    loop {
        let word = words.next()?;
        let text = word.to_string_lossy();
        if let Some(letters) = text.strip_prefix('-') {
            if letters.find(|letter| WITH_VALUE.contains(letter)).is_some_and(|at| at + 1 == letters.len()) {
                words.next();
            }
        } else if let Some(host) = host {
            let command: Vec<_> = [word].into_iter().chain(words).collect();
            return Some((host, command.join(OsStr::new(" "))));
        } else {
            host = text.rsplit('@').next().map(str::to_owned);
        }
    }
}

fn owner_of(site: &Site, address: IpAddr) -> super::Result<String> {
    let topology = expect_reply!(site.ask(&Request::Topology)?, Reply::Topology)?;
    let owner = topology.nodes.into_iter().find(|node| {
        let netdevs = node.port_netdevs().chain([&node.management]);
        netdevs.flat_map(|netdev| &netdev.addresses).any(|own| own.address == address)
    });
    Ok(owner.ok_or_else(|| format!("no node of the fabric has the address {address}"))?.name)
}

#[cfg(test)]
mod tests {
    fn parse(line: &str) -> Option<(String, std::ffi::OsString)> {
        super::parse(line.split(' ').map(Into::into))
    }

    #[test]
    fn options_are_skipped_until_the_command_starts() {
        let expected = Some(("node2".into(), "ls -l".into()));
        assert_eq!(parse("-x node2 ls -l"), expected);
        assert_eq!(parse("-xo BatchMode=yes -p22 me@node2 -q ls -l"), expected);
        assert_eq!(parse("-x node2"), None);
    }
}
