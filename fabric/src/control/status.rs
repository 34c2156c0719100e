//! The live fabric, as `fakeverbs status --json` prints it.

use serde::{Deserialize, Serialize};

/// The live fabric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// `mount` or `preload`.
    pub isolation: String,
    /// The seed of the random faults.
    pub seed: u64,
    /// The supervisor's process id.
    pub supervisor_pid: u32,
    pub nodes: Vec<NodeStatus>,
}

/// One node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    /// The management address.
    pub address: String,
    /// The devices that are present.
    pub devices: Vec<DeviceStatus>,
    /// The rdma_cm ids that listen.
    pub listeners: Vec<crate::cm::Listener>,
}

/// One device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub name: String,
    pub model: String,
    pub ports: Vec<PortStatus>,
    pub qps: Vec<QpStatus>,
}

/// One port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortStatus {
    pub port: u8,
    /// `infiniband`, `roce` or `iwarp`.
    pub link: String,
    pub network: String,
    /// `active`, `init` or `down`.
    pub state: String,
    pub lid: u16,
    pub netdev: Option<String>,
    /// With their prefix lengths.
    pub addresses: Vec<String>,
    /// Payload bytes sent since the fabric started.
    pub tx_bytes: u64,
    /// Payload bytes received since the fabric started.
    pub rx_bytes: u64,
    pub tx_packets: u64,
    pub rx_packets: u64,
}

/// One live queue pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QpStatus {
    pub qpn: u32,
    /// `RC`, `UC`, `UD`, `XRC_SEND` or `XRC_RECV`.
    pub transport: String,
    /// `RESET`, `INIT`, `RTR`, `RTS`, `SQD`, `SQE` or `ERR`.
    pub state: String,
    /// The owning process.
    pub pid: u32,
    /// `NODE/DEVICE/PORT`, if the QP is connected and a port has the address.
    pub peer: Option<String>,
    pub peer_qpn: Option<u32>,
}
