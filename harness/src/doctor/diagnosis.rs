//! The rules that turn facts about devices and ports into faults.

use std::path::Path;

use fabric::topology::InterfaceAddress;
use nix::errno::Errno;

use super::inventory::{self, Device, Port};
use super::loader::Loader;
use super::providers::{self, Installation, State};
use super::{Fault, Kind};
use crate::probe::Listed;

/// A limit below this stops even the queues of an MPI rank. It is systemd's default, and enough for small programs.
const ENOUGH_MEMLOCK: u64 = 8 << 20;

/// What the rules consult besides the device itself.
pub struct Examiner<'a> {
    pub loader: &'a Loader,
    pub installation: Option<&'a Installation>,
    /// What libibverbs lists, unless it could not be asked.
    pub listed: Option<&'a [Listed]>,
    /// The devices to which the topology gives no provider, on a node.
    pub withheld: Vec<String>,
}

impl Examiner<'_> {
    /// The first thing that keeps programs from opening a device, or else the faults that they would meet next.
    pub fn device_faults(&self, device: &Device) -> Vec<Fault> {
        let fault = |kind, cause: String, cure: &str| vec![Fault::new(kind, &device.name, cause, cure)];
        let Some(node) = device.device_node.as_deref().map(Path::display) else {
            return fault(Kind::NoUverbs, "the kernel offers it to no program".into(), "modprobe ib_uverbs");
        };
        if !device.has_device_node {
            let cause = format!("sysfs has it, but the device node {node} is missing, so libibverbs skips it");
            let cure =
                format!("if it is meant for this container, pass it in (docker run --device {node}); else see udev");
            return fault(Kind::MissingDeviceNode, cause, &cure);
        }
        let (Some(installation), Some(listed)) = (self.installation, self.listed) else { return Vec::new() };
        let Some(listed) = listed.iter().find(|listed| listed.name == device.name) else {
            return vec![self.missing_provider(device, installation)];
        };
        match listed.open_error.map(Errno::from_raw) {
            Some(Errno::EACCES | Errno::EPERM) => {
                let cure =
                    "make it readable and writable (rdma-core's udev rules give 0666), and let the container use it";
                fault(Kind::DeviceNodeDenied, format!("permission to open {node} is denied"), cure)
            }
            Some(errno) => {
                let cause = format!("ibv_open_device fails: {}", errno.desc());
                fault(
                    Kind::OpenFails,
                    cause,
                    "see dmesg; the provider and the kernel driver may be of different stacks",
                )
            }
            None => {
                let ports = device.ports.iter().flat_map(|port| port_faults(device, port, listed));
                zero_guid(device).into_iter().chain(ports).collect()
            }
        }
    }

    fn missing_provider(&self, device: &Device, installation: &Installation) -> Fault {
        let driver = device.kernel_driver.as_deref();
        // Software devices have no PCI function, and are usually named for their driver.
        let provider = providers::for_kernel_driver(driver.unwrap_or(&device.name));
        let mut cause = format!(
            "no provider claims it (kernel driver {}), so libibverbs doesn't list it",
            driver.unwrap_or("unknown")
        );
        if let Some(provider) = provider {
            cause += &format!("; it needs the provider {provider}, {}", installation.file_of(provider));
        }
        let is_named = |name| installation.providers.iter().any(|provider| provider.name == name);
        let mut cure = match provider.map(|name| (name, installation.state_of(name, self.loader))) {
            None if device.node_type.starts_with("usNIC") => {
                "rdma-core has none: use libfabric's usnic provider; `fakeverbs quiet` hides the warning".into()
            }
            None => "install the vendor's provider".into(),
            Some(_) if self.withheld.contains(&device.name) => "install it".into(),
            Some((_, State::Missing)) => {
                "install it (ibverbs-providers on Debian and Ubuntu, libibverbs on Fedora and \
                                          RHEL), or the distribution's rdma-core if a vendor's stack has dropped it"
                    .into()
            }
            Some((_, State::WrongAbi { path } | State::Unloadable { path, .. })) => {
                format!("replace {} with the one built with {}", path.display(), installation.path.display())
            }
            Some((name, State::Loadable { .. })) if !is_named(name) => {
                let directory = installation.configuration.as_deref().unwrap_or(Path::new("/etc/libibverbs.d"));
                format!(
                    "it is installed, but no driver file names it: echo 'driver {name}' > {}/{name}.driver",
                    directory.display()
                )
            }
            Some((_, State::Loadable { path })) => {
                format!("{} doesn't know this card or its kernel ABI: install a newer rdma-core", path.display())
            }
        };
        if self.withheld.contains(&device.name) {
            cure += " (on this node, the topology says provider = false)";
        }
        Fault::new(Kind::MissingProvider, &device.name, cause, cure)
    }
}

/// Whether the connection manager serves the device. It does neither usNIC nor EFA.
fn has_rdma_cm(device: &Device) -> bool {
    matches!(device.node_type, "CA" | "RNIC")
}

fn zero_guid(device: &Device) -> Option<Fault> {
    (has_rdma_cm(device) && device.node_guid.as_deref() == Some("0000:0000:0000:0000")).then(|| {
        let cause = "its node GUID is zero, which librdmacm takes for no device at all; plain verbs work";
        let cure = "on the host, run `ip link set PF vf N node_guid GUID` (or set the MAC, on Ethernet) and rebind the function";
        Fault::new(Kind::ZeroGuid, &device.name, cause, cure)
    })
}

fn port_faults(device: &Device, port: &Port, listed: &Listed) -> Vec<Fault> {
    let mut faults = Vec::new();
    let mut found = |kind, cause: String, cure: String| {
        faults.push(Fault::new(kind, format_args!("{}/{}", device.name, port.port), cause, cure));
    };
    let (state, is_infiniband) = (port.state, port.link == "InfiniBand");
    let netdev = port.netdevs.first().map(|netdev| netdev.name.as_str());
    if !state.starts_with("ACTIVE") {
        if is_infiniband && state != "DOWN" {
            let cause = format!("the link is up, but the port is {state}: no subnet manager has configured it");
            found(Kind::NoSubnetManager, cause, "start opensm on one host, or the switch's subnet manager".into());
        } else {
            let up = netdev.filter(|_| !is_infiniband).map(|name| format!("run `ip link set {name} up`, and "));
            let cure = format!("{}check the cable and the port at its other end", up.unwrap_or_default());
            found(Kind::PortDown, format!("the port is {state} ({})", port.physical_state), cure);
        }
        return faults;
    }

    // The highest version of an IPv4 GID is what routed networks carry.
    let best = port.gids.iter().rev().max_by_key(|gid| (gid.gid.to_ipv4_mapped().is_some(), gid.version));
    if port.link == "RoCE" && port.gids.first().is_none_or(|gid| gid.index != 0) {
        let cure = best.map_or("give its netdev an address in this network namespace".into(), |gid| {
            format!("choose GID index {0} (-g {0}, -x {0}, NCCL_IB_GID_INDEX={0}); other hosts may differ", gid.index)
        });
        found(Kind::EmptyGid, "GID index 0, which programs use by default, is empty".into(), cure);
    }
    if is_infiniband && listed.grh_ports.contains(&port.port) {
        let cause = "the port needs a GRH in every address, so programs that give only a LID fail at RTR";
        found(Kind::GrhRequired, cause.into(), "choose a GID index (-g 0, -x 0), or set is_global".into());
    }
    if !has_rdma_cm(device) {
        return faults;
    }

    let addresses: Vec<&InterfaceAddress> = port.netdevs.iter().flat_map(|netdev| &netdev.addresses).collect();
    if addresses.is_empty() {
        let cure = match netdev {
            Some(name) => format!("ip address add ADDRESS/PREFIX dev {name}"),
            None if is_infiniband => "modprobe ib_ipoib, and give its interface an address".into(),
            None => "move its netdev into this network namespace, and give it an address".into(),
        };
        found(
            Kind::NoAddress,
            "the port has no IP address, so rdma_cm can't bind or resolve to it; plain verbs work".into(),
            cure,
        );
    }
    // Several IPv6 prefixes on one link are the norm.
    let v4: Vec<_> = addresses.into_iter().filter(|address| address.address.is_ipv4()).collect();
    if v4.iter().any(|other| !v4[0].contains(other.address)) {
        let list = v4.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let cause = format!(
            "the port is in several subnets ({list}), and programs that take one address per port may differ on which"
        );
        let cure =
            "name one subnet (FI_VERBS_IFACE, btl_openib_ipaddr_include, a GID index), or remove the other addresses";
        found(Kind::SeveralSubnets, cause, cure.into());
    }
    faults
}

/// The faults that belong to no one device. `memlock` is in bytes, and absent if there is no limit.
pub fn host_faults(devices: &[Device], memlock: Option<u64>) -> Vec<Fault> {
    if devices.is_empty() {
        let cure = match inventory::idle_cards().first() {
            Some((address, module)) => format!("modprobe {module}, for the card at {address}"),
            None => "load the card's driver; or, without hardware, use `fakeverbs run -- CMD`".into(),
        };
        return vec![Fault::new(Kind::NoDevices, "host", "the kernel has no RDMA device", cure)];
    }
    let mut faults = Vec::new();
    let rdma_cm = Path::new("/dev/infiniband/rdma_cm");
    if devices.iter().any(|device| device.listed && has_rdma_cm(device)) && !inventory::is_device_node(rdma_cm) {
        let cure = "modprobe rdma_ucm; in a container, pass the device in as well";
        faults.push(Fault::new(Kind::NoRdmaCm, rdma_cm.display(), "it is missing, so librdmacm can't work", cure));
    }
    if let Some(bytes) = memlock.filter(|&bytes| bytes < ENOUGH_MEMLOCK) {
        let cause =
            format!("a process may lock only {} KiB, so ibv_create_cq and ibv_reg_mr fail with ENOMEM", bytes >> 10);
        let cure =
            "ulimit -l unlimited (memlock in limits.conf, LimitMEMLOCK=infinity, docker run --ulimit memlock=-1)";
        faults.push(Fault::new(Kind::LowMemlock, "memlock", cause, cure));
    }
    faults
}
