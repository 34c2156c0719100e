//! The counters that every port has, in sysfs and for `perfquery`.

macro_rules! counters {
    ($($counter:ident $name:literal,)+) => {
        /// One of a port's counters.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($counter,)+
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$counter,)+];

            /// Its file in `ports/N/counters`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$counter => $name,)+
                }
            }
        }
    };
}

counters! {
    SymbolErrors "symbol_error",
    LinkErrorRecovery "link_error_recovery",
    LinkDowned "link_downed",
    RcvErrors "port_rcv_errors",
    RcvRemotePhysicalErrors "port_rcv_remote_physical_errors",
    RcvSwitchRelayErrors "port_rcv_switch_relay_errors",
    XmitDiscards "port_xmit_discards",
    XmitConstraintErrors "port_xmit_constraint_errors",
    RcvConstraintErrors "port_rcv_constraint_errors",
    LocalLinkIntegrityErrors "local_link_integrity_errors",
    ExcessiveBufferOverruns "excessive_buffer_overrun_errors",
    Vl15Dropped "VL15_dropped",
    XmitWait "port_xmit_wait",
    XmitData "port_xmit_data",
    RcvData "port_rcv_data",
    XmitPackets "port_xmit_packets",
    RcvPackets "port_rcv_packets",
    UnicastXmitPackets "unicast_xmit_packets",
    UnicastRcvPackets "unicast_rcv_packets",
    MulticastXmitPackets "multicast_xmit_packets",
    MulticastRcvPackets "multicast_rcv_packets",
}

/// A value for each [`Counter`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters([u64; Counter::ALL.len()]);

impl Counters {
    /// Adds to a counter, which stops at its largest value.
    pub fn add(&mut self, counter: Counter, amount: u64) {
        self[counter] = self[counter].saturating_add(amount);
    }
}

impl std::ops::Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl std::ops::IndexMut<Counter> for Counters {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}
