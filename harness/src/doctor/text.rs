//! The report, for people.

use std::fmt::{self, Display, Formatter};

use super::Report;
use super::inventory::{Device, Port};
use super::program::Program;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match &self.libibverbs {
            Some(installed) => {
                let abi = installed.provider_abi.map(|abi| format!(" (provider ABI {abi})"));
                writeln!(out, "libibverbs: {}{}", installed.path.display(), abi.unwrap_or_default())?;
            }
            None => writeln!(out, "libibverbs: not installed")?,
        }
        writeln!(out, "memlock: {}", self.memlock.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10)))?;
        self.devices.iter().try_for_each(|device| write!(out, "\n{device}"))?;
        self.program.iter().try_for_each(|program| write!(out, "\n{program}"))?;
        for fault in &self.faults {
            writeln!(out, "\nfault: {}: {}\n cure: {}", fault.subject, fault.cause, fault.cure)?;
        }
        match self.faults.len() {
            0 => writeln!(out, "\nNo faults found."),
            1 => writeln!(out, "\n1 fault found."),
            count => writeln!(out, "\n{count} faults found."),
        }
    }
}

impl Display for Device {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "{} ({}, GUID {})", self.name, self.node_type, self.node_guid.as_deref().unwrap_or("unknown"))?;
        writeln!(out, "  kernel driver  {}", self.kernel_driver.as_deref().unwrap_or("unknown"))?;
        match &self.provider {
            Some(provider) => writeln!(out, "  provider       {}", provider.display())?,
            None if self.has_device_node && !self.listed => writeln!(out, "  provider       none")?,
            None => writeln!(out, "  provider       unknown")?,
        }
        let node = self.device_node.as_ref().map_or("none".into(), |node| {
            format!("{}{}", node.display(), if self.has_device_node { "" } else { " (missing)" })
        });
        writeln!(out, "  device node    {node}")?;
        self.ports.iter().try_for_each(|port| port.fmt(out))
    }
}

impl Display for Port {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "  port {:<9} {} ({}), {}", self.port, self.state, self.physical_state, self.link)?;
        self.rate.iter().try_for_each(|rate| write!(out, ", {rate}"))?;
        if self.link == "InfiniBand" {
            write!(out, ", LID {}", self.lid)?;
        }
        writeln!(out)?;
        for netdev in &self.netdevs {
            write!(out, "    netdev       {}", netdev.name)?;
            netdev.addresses.iter().try_for_each(|address| write!(out, " {address}"))?;
            writeln!(out)?;
        }
        for gid in &self.gids {
            write!(out, "    GID {:<8} {}", gid.index, gid.gid)?;
            gid.version.into_iter().chain(gid.netdev.as_deref()).try_for_each(|detail| write!(out, ", {detail}"))?;
            writeln!(out)?;
        }
        Ok(())
    }
}

impl Display for Program {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.path.display())?;
        if self.is_static {
            return writeln!(out, "  is linked statically, so a preloaded library can't reach it");
        }
        if self.libraries.is_empty() {
            return writeln!(out, "  links no RDMA library (it may still load one while it runs)");
        }
        for library in &self.libraries {
            let found = library.path.as_ref().map_or("not found".into(), |path| path.display().to_string());
            write!(out, "  {:<18} {found}", library.name)?;
            library.missing_versions.iter().try_for_each(|version| write!(out, ", without {version}"))?;
            writeln!(out)?;
        }
        Ok(())
    }
}
