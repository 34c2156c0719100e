//! The calls of rdma_cm and the steps of its handshake, as faults name them.

use crate::verbs::coded;

coded! {
    /// A librdmacm call that a fault can fail.
    CmCall {
        Accept => "rdma_accept",
        BindAddr => "rdma_bind_addr",
        Connect => "rdma_connect",
        CreateEventChannel => "rdma_create_event_channel",
        CreateId => "rdma_create_id",
        Disconnect => "rdma_disconnect",
        Establish => "rdma_establish",
        GetCmEvent => "rdma_get_cm_event",
        InitQpAttr => "rdma_init_qp_attr",
        JoinMulticast => "rdma_join_multicast",
        LeaveMulticast => "rdma_leave_multicast",
        Listen => "rdma_listen",
        MigrateId => "rdma_migrate_id",
        Notify => "rdma_notify",
        Reject => "rdma_reject",
        ResolveAddr => "rdma_resolve_addr",
        ResolveRoute => "rdma_resolve_route",
        SetOption => "rdma_set_option",
    }
}

coded! {
    /// A step towards a connection. The passive side takes `Accept`, and the active side the others.
    Step {
        Address => "address",
        Route => "route",
        Connect => "connect",
        Accept => "accept",
        Establish => "establish",
    }
}

coded! {
    /// What a fault makes of a [`Step`].
    Injected {
        Reject => "cm-reject",
        Timeout => "cm-timeout",
        Disconnect => "cm-disconnect",
    }
}

impl Injected {
    /// The steps that it can strike, the default first.
    pub fn steps(self) -> &'static [Step] {
        match self {
            Self::Reject => &[Step::Connect, Step::Accept],
            Self::Timeout => &[Step::Connect, Step::Address, Step::Route, Step::Accept, Step::Establish],
            Self::Disconnect => &[Step::Establish, Step::Accept],
        }
    }
}
