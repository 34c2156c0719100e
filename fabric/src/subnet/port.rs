//! What a port of a host or a switch remembers, and the widths and speeds that its link can agree on.

use crate::mad::layout::port_info;
use crate::topology::{End, PortState, Rate};

/// Sets of widths and of speeds, with the bits of `ibv_port_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    pub widths: u8,
    pub speeds: u8,
}

/// The one speed that the specification lacks, and that Mellanox keeps in an attribute of its own.
pub const FDR10: u8 = 8;

impl Abilities {
    pub const ALL: Self = Self { widths: 0x1f, speeds: 0xff };

    /// The width and the speed of `rate`, and all lower ones.
    pub fn up_to(rate: Rate) -> Self {
        let narrower = Self::ALL.each_width().filter(|&width| Rate { width, ..rate }.lanes() <= rate.lanes());
        Self { widths: narrower.sum(), speeds: rate.speed | rate.speed.saturating_sub(1) }
    }

    fn each_width(self) -> impl Iterator<Item = u8> {
        (0..5).map(|bit| 1 << bit).filter(move |width| self.widths & width != 0)
    }

    /// What both can do.
    pub fn and(self, other: Self) -> Self {
        Self { widths: self.widths & other.widths, speeds: self.speeds & other.speeds }
    }

    /// The most lanes at the highest speed.
    pub fn best(self) -> Option<Rate> {
        let speed = 1 << self.speeds.checked_ilog2()?;
        self.each_width().map(|width| Rate { width, speed }).max_by_key(|rate| rate.lanes())
    }
}

/// The cable in a port.
#[derive(Clone, Copy)]
pub struct Plug {
    /// Its index in the topology.
    pub cable: usize,
    pub peer: End,
    /// Whether each end goes up and down alone. That is so for the two hosts of a network with no stated switch,
    /// where one's fault must leave the other's port active.
    pub is_loose: bool,
}

#[derive(Clone)]
pub struct PortRecord {
    pub subnet: usize,
    pub plug: Option<Plug>,
    /// A host's port shows the same in the topology, except that it keeps its last state while it has no power.
    pub state: PortState,
    /// How far faults let it come up: `Down` is a cut cable, and `Init` a port that the built-in manager ignores.
    pub allowed: PortState,
    pub powered: bool,
    /// Turned off by a manager or by `ibportstate`.
    pub disabled: bool,
    pub supported: Abilities,
    pub enabled: Abilities,
    /// What a fault leaves of the supported widths and speeds.
    pub unimpaired: Abilities,
    /// The rate at which the link last came up.
    pub rate: Rate,
    /// The fields of PortInfo that are kept nowhere else.
    pub info: [u8; port_info::SIZE],
}

impl PortRecord {
    pub fn new(subnet: usize, rate: Rate, allowed: PortState) -> Self {
        let supported = Abilities::up_to(rate);
        Self {
            subnet,
            plug: None,
            state: PortState::Down,
            allowed,
            powered: true,
            disabled: false,
            supported,
            enabled: supported,
            unimpaired: Abilities::ALL,
            rate,
            info: initial_info(),
        }
    }

    /// Forgets what a manager has set, as a loss of power does.
    pub fn reset(&mut self) {
        self.disabled = false;
        self.enabled = self.supported;
        self.info = initial_info();
    }

    pub fn peer(&self) -> Option<End> {
        self.plug.map(|plug| plug.peer)
    }

    /// The port whose link is up exactly when this one's is.
    pub fn partner(&self) -> Option<End> {
        self.plug.filter(|plug| !plug.is_loose).map(|plug| plug.peer)
    }

    pub fn is_up(&self) -> bool {
        self.state != PortState::Down
    }

    /// What this end offers when the link trains, or `None` if it stays dark.
    pub fn offer(&self) -> Option<Abilities> {
        let is_lit = self.plug.is_some() && self.powered && !self.disabled && self.allowed != PortState::Down;
        is_lit.then(|| self.enabled.and(self.unimpaired))
    }
}

fn initial_info() -> [u8; port_info::SIZE] {
    const POLLING: u8 = 2;
    const FOUR_VLS: u8 = 3;
    let mut info = [0; port_info::SIZE];
    port_info::GID_PREFIX.set(&mut info, 0xfe80u64 << 48);
    port_info::DOWN_DEFAULT_STATE.set(&mut info, POLLING);
    port_info::NEIGHBOR_MTU.set(&mut info, crate::address::Mtu::B4096 as u8);
    port_info::VL_CAP.set(&mut info, FOUR_VLS);
    port_info::OPERATIONAL_VLS.set(&mut info, FOUR_VLS);
    port_info::ARBITRATION_HIGH_CAP.set(&mut info, 8u8);
    port_info::ARBITRATION_LOW_CAP.set(&mut info, 8u8);
    port_info::SUBNET_TIMEOUT.set(&mut info, 18u8);
    port_info::RESPONSE_TIME.set(&mut info, 16u8);
    info
}
