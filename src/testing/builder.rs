//! Topologies in Rust. The builders only write the keys of a topology file, so that one parser checks both.

use toml::{Table, Value};

fn append(table: &mut Table, key: &str, item: impl Into<Value>) {
    match table.get_mut(key) {
        Some(Value::Array(items)) => items.push(item.into()),
        _ => drop(table.insert(key.into(), Value::Array(vec![item.into()]))),
    }
}

/// The topology file that describes these nodes.
pub(super) fn document(nodes: impl IntoIterator<Item = Node>) -> String {
    let mut document = Table::new();
    nodes.into_iter().for_each(|node| append(&mut document, "node", node.0));
    document.to_string()
}

/// A host, for [`Setup::nodes`](crate::Setup::nodes): a `[[node]]` of a topology file.
///
/// ```
/// use fakeverbs::{Device, Node, Port, Setup};
///
/// let port = Port::roce().netdev("ens4").address("198.51.100.{n}/24");
/// let device = Device::new("mlx5_0").model("connectx-6").limit("max_qp", 64).port(port);
/// let fabric = Setup::nodes([Node::new("gpu[1-4]").device(device)]).start()?;
/// assert_eq!(fabric.port("gpu3/mlx5_0/1")?.addresses[0], "198.51.100.3/24");
/// # Ok::<(), fakeverbs::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a node exists only once it is given to `Setup::nodes`"]
pub struct Node(Table);

impl Node {
    /// A node with no devices. A range, as in `node[1-4]`, makes several, and `{n}` in their values is the number.
    pub fn new(name: &str) -> Self {
        Self(Table::new()).set("name", name)
    }

    /// Adds a device.
    pub fn device(mut self, device: Device) -> Self {
        append(&mut self.0, "device", device.0);
        self
    }

    /// Sets any key of a `[[node]]`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }
}

/// An RDMA device, for [`Node::device`]: a `[[node.device]]` of a topology file.
#[derive(Clone, Debug)]
#[must_use = "a device exists only once it is given to `Node::device`"]
pub struct Device(Table);

impl Device {
    /// A generic device. Until a port is added, it has one active InfiniBand port.
    pub fn new(name: &str) -> Self {
        Self(Table::new()).set("name", name)
    }

    /// Takes the identity and the limits of a real adapter, such as `connectx-6`.
    pub fn model(self, model: &str) -> Self {
        self.set("model", model)
    }

    /// Sets a limit of `ibv_device_attr`, such as `max_qp`.
    pub fn limit(mut self, name: &str, value: i64) -> Self {
        let mut limits = match self.0.remove("limits") {
            Some(Value::Table(limits)) => limits,
            _ => Table::new(),
        };
        limits.insert(name.into(), value.into());
        self.set("limits", limits)
    }

    /// Adds a port. They are numbered from 1.
    pub fn port(mut self, port: Port) -> Self {
        append(&mut self.0, "port", port.0);
        self
    }

    /// Sets any key of a `[[node.device]]`, such as `cdev`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }
}

/// A port, for [`Device::port`]: a `[[node.device.port]]` of a topology file.
#[derive(Clone, Debug)]
#[must_use = "a port exists only once it is given to `Device::port`"]
pub struct Port(Table);

impl Port {
    /// An active InfiniBand port.
    pub fn infiniband() -> Self {
        Self(Table::new()).set("link", "infiniband")
    }

    /// An active RoCE port.
    pub fn roce() -> Self {
        Self(Table::new()).set("link", "roce")
    }

    /// An active iWARP port.
    pub fn iwarp() -> Self {
        Self(Table::new()).set("link", "iwarp")
    }

    /// Names the port's network. Only ports on one network reach each other.
    pub fn network(self, name: &str) -> Self {
        self.set("network", name)
    }

    /// Names the port's network interface.
    pub fn netdev(self, name: &str) -> Self {
        self.set("netdev", name)
    }

    /// Adds an IP address with its prefix length, such as `198.51.100.{n}/24`.
    pub fn address(mut self, address: &str) -> Self {
        append(&mut self.0, "addresses", address);
        self
    }

    /// Sets any key of a `[[node.device.port]]`, such as `state`, `mtu` or `pkeys`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }
}
