//! The properties of a card. A model's file sets them, and a topology overrides them with the same keys.

use std::sync::OnceLock;

use super::catalog::{Builtin, MODELS};
use super::document::{self, Result, Table, Value};
use super::{limits, spelling};
use crate::address::Mtu;
use crate::topology::{Dialect, EfaRdma, Features, GidType, HwCounters, Identity, Limits, Link, NodeType, Pci, Rate};

/// The longest GID or pkey table.
pub const MAX_TABLE_LEN: u16 = 1024;

/// The keys that [`Hardware::apply`] reads.
pub const CARD_KEYS: &[&str] = &[
    "provider",
    "node_type",
    "kernel_driver",
    "uverbs_abi",
    "fw_ver",
    "board_id",
    "hca_type",
    "vendor_id",
    "vendor_part_id",
    "hw_ver",
    "pci",
    "limits",
    "lacks",
    "dialect",
    "efa_rdma",
    "hw_counters",
];

/// The keys that [`PortHardware::apply`] reads.
pub const PORT_KEYS: &[&str] =
    &["rate", "max_mtu", "active_mtu", "gid_table_len", "gid_types", "pkey_table_len", "cap_flags", "lmc", "lid"];

const LINKS: [Link; 3] = [Link::Infiniband, Link::Roce, Link::Iwarp];

/// A kind of card.
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    pub identity: Identity,
    pub pci: Pci,
    pub limits: Limits,
    pub has_provider: bool,
    /// The links that its ports can have, the default first.
    pub links: Vec<Link>,
    /// How the kernel's names for such devices start.
    pub name_prefix: String,
    /// The PCI device ids of its other variants and its virtual functions.
    pub pci_variants: Vec<u16>,
    /// `None` follows from the link.
    pub(super) node_type: Option<NodeType>,
    /// In the order of [`LINKS`].
    ports: [PortHardware; 3],
}

/// The properties of a card's ports on one kind of link.
#[derive(Clone, Debug, Default)]
pub struct PortHardware {
    pub rate: Rate,
    pub max_mtu: Option<Mtu>,
    pub active_mtu: Option<Mtu>,
    pub gid_table_len: u16,
    /// The entries that each address gets, on RoCE.
    pub gid_types: Vec<GidType>,
    pub pkey_table_len: u16,
    pub cap_flags: u32,
    pub lmc: u8,
    /// `None` leaves it to the subnet manager.
    pub lid: Option<u16>,
}

impl Hardware {
    /// What one of [`MODELS`] describes. Only the models in use are parsed, once each.
    pub fn of(model: &Builtin) -> &'static Self {
        static PARSED: [OnceLock<Hardware>; MODELS.len()] = [const { OnceLock::new() }; MODELS.len()];
        let index = MODELS.iter().position(|known| known.name == model.name).unwrap_or(0);
        PARSED[index].get_or_init(|| {
            let mut hardware = if index == 0 { Self::default() } else { Self::of(&MODELS[0]).clone() };
            hardware.identity.model = MODELS[index].name.to_owned();
            document::read(MODELS[index].text, |table| hardware.apply_model(table)).expect("a built-in model is valid");
            hardware
        })
    }

    pub(super) fn port(&self, link: Link) -> &PortHardware {
        &self.ports[link as usize]
    }

    fn apply_model(&mut self, table: Table) -> Result<()> {
        table.allow("model key", &[CARD_KEYS, &["links", "name_prefix", "pci_variants"], &LINKS.map(Link::name)])?;
        self.apply(table)?;
        let links = LINKS.map(|link| (link.name(), link));
        table.set("links", &mut self.links, |value| value.list(links.len(), |link| link.choice(&links)))?;
        table.set("name_prefix", &mut self.name_prefix, |value| value.name(16))?;
        table.set("pci_variants", &mut self.pci_variants, |value| value.list(16, pci_id))?;
        for (link, port) in LINKS.iter().zip(&mut self.ports) {
            table.read(link.name(), |value| port.apply(value.table()?.allow("port key", &[PORT_KEYS])?))?;
        }
        Ok(())
    }

    /// Applies those of [`CARD_KEYS`] that `table` has.
    pub(super) fn apply(&mut self, table: Table) -> Result<()> {
        let identity = &mut self.identity;
        table.set("provider", &mut self.has_provider, Value::flag)?;
        table.set("node_type", &mut self.node_type, |value| node_type(value).map(Some))?;
        if let Some(driver) = table.read("kernel_driver", |value| value.name(63))? {
            self.pci.driver.clone_from(&driver);
            identity.kernel_driver = driver;
        }
        if let Some(pci) = table.read("pci", Value::table)? {
            apply_pci(pci, &mut self.pci)?;
            if pci.get("device").is_some() {
                identity.vendor_part_id = self.pci.device.into();
            }
        }
        table.set("uverbs_abi", &mut identity.uverbs_abi, |value| value.within(0..=u32::MAX))?;
        table.set("fw_ver", &mut identity.fw_ver, |value| value.verbatim(63))?;
        table.set("board_id", &mut identity.board_id, |value| value.verbatim(255))?;
        table.set("hca_type", &mut identity.hca_type, |value| value.verbatim(255))?;
        table.set("vendor_id", &mut identity.vendor_id, |value| value.within(0..=u32::MAX))?;
        table.set("vendor_part_id", &mut identity.vendor_part_id, |value| value.within(0..=u32::MAX))?;
        table.set("hw_ver", &mut identity.hw_ver, |value| value.within(0..=u32::MAX))?;
        table.set("hw_counters", &mut identity.hw_counters, |value| value.choice(&HwCounters::NAMES))?;
        table.set("lacks", &mut self.limits.lacks, features)?;
        table.set("dialect", &mut self.limits.dialect, |value| {
            value.choice(&[("plain", Dialect::Plain), ("mlx5", Dialect::Mlx5), ("efa", Dialect::Efa)])
        })?;
        table.set("efa_rdma", &mut self.limits.efa_rdma, |value| {
            value.choice(&[("none", EfaRdma::None), ("read", EfaRdma::Read), ("read-write", EfaRdma::ReadAndWrite)])
        })?;
        if let Some(Some(max_pkeys)) = table.read("limits", |value| limits::apply(value, &mut self.limits))? {
            self.ports.iter_mut().for_each(|port| port.pkey_table_len = max_pkeys);
        }
        Ok(())
    }
}

impl PortHardware {
    /// Applies those of [`PORT_KEYS`] that `table` has.
    pub fn apply(&mut self, table: Table) -> Result<()> {
        table.set("rate", &mut self.rate, rate)?;
        table.set("max_mtu", &mut self.max_mtu, |value| path_mtu(value).map(Some))?;
        table.set("active_mtu", &mut self.active_mtu, |value| path_mtu(value).map(Some))?;
        table.set("gid_table_len", &mut self.gid_table_len, |value| value.within(1..=MAX_TABLE_LEN))?;
        table.set("gid_types", &mut self.gid_types, |value| value.list(2, roce_version))?;
        table.set("pkey_table_len", &mut self.pkey_table_len, |value| value.within(0..=MAX_TABLE_LEN))?;
        table.set("cap_flags", &mut self.cap_flags, |value| value.within(0..=u32::MAX))?;
        table.set("lmc", &mut self.lmc, |value| value.within(0..=7))?;
        table.set("lid", &mut self.lid, |value| value.within(0..=u16::MAX).map(Some))
    }
}

fn apply_pci(table: Table, pci: &mut Pci) -> Result<()> {
    let ids = ["vendor", "device", "subsystem_vendor", "subsystem_device", "vf_device"];
    table.allow("pci key", &[&ids, &["address", "driver", "numa_node", "generation", "lanes"]])?;
    if let Some(vendor) = table.read("vendor", pci_id)? {
        (pci.vendor, pci.subsystem_vendor) = (vendor, vendor);
    }
    table.set("device", &mut pci.device, pci_id)?;
    table.set("vf_device", &mut pci.vf_device, pci_id)?;
    table.set("subsystem_vendor", &mut pci.subsystem_vendor, pci_id)?;
    table.set("subsystem_device", &mut pci.subsystem_device, pci_id)?;
    table.set("address", &mut pci.address, |value| {
        value.spelled("BUS:SLOT.FUNCTION on a bus other than 0, such as \"82:00.0\"", spelling::pci_address)
    })?;
    table.set("driver", &mut pci.driver, |value| value.name(63))?;
    table.set("numa_node", &mut pci.numa_node, |value| {
        value.spelled("a number from -1 to 1023", |text| text.parse().ok().filter(|node| (-1..1024).contains(node)))
    })?;
    table.set("generation", &mut pci.generation, |value| value.within(1..=6))?;
    table.set("lanes", &mut pci.lanes, |value| value.within(1..=32))
}

fn features(value: Value) -> Result<Features> {
    let names: Vec<_> = Features::all().iter_names().map(|(name, feature)| (name.to_lowercase(), feature)).collect();
    let names: Vec<_> = names.iter().map(|(name, feature)| (name.as_str(), *feature)).collect();
    Ok(value.list(names.len(), |name| name.choice(&names))?.into_iter().collect())
}

fn pci_id(value: Value) -> Result<u16> {
    if value.is_integer() { value.within(0..=u16::MAX) } else { value.spelled("an id like 0x15b3", spelling::hex_id) }
}

fn node_type(value: Value) -> Result<NodeType> {
    value.choice(&[
        ("ca", NodeType::Ca),
        ("switch", NodeType::Switch),
        ("router", NodeType::Router),
        ("rnic", NodeType::Rnic),
        ("usnic", NodeType::Usnic),
        ("usnic-udp", NodeType::UsnicUdp),
        ("unspecified", NodeType::Unspecified),
    ])
}

fn path_mtu(value: Value) -> Result<Mtu> {
    value.spelled("256, 512, 1024, 2048 or 4096", |text| {
        Mtu::ALL.into_iter().find(|mtu| spelling::size(text) == Some(mtu.bytes().into()))
    })
}

/// A RoCE version, short or as sysfs spells it.
pub fn roce_version(value: Value) -> Result<GidType> {
    let (v1, v2) = (GidType::RoceV1, GidType::RoceV2);
    value.choice(&[("v1", v1), ("v2", v2), ("roce v1", v1), ("roce v2", v2), ("ib/roce v1", v1)])
}

pub fn rate(value: Value) -> Result<Rate> {
    let rates = "a rate that InfiniBand's widths and speeds can make, such as \"100 Gb/s\", \"HDR\" or \"1X EDR\"";
    value.spelled(rates, Rate::parse)
}
