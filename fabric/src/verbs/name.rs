//! The verbs by name, for faults, traces and explanations.

use crate::ids::Kind;

super::coded! {
    /// A libibverbs call, without its `ibv_` prefix. An extended form counts as its plain one.
    Verb {
        AdviseMr => "advise_mr",
        AllocDm => "alloc_dm",
        AllocMw => "alloc_mw",
        AllocParentDomain => "alloc_parent_domain",
        AllocPd => "alloc_pd",
        AllocTd => "alloc_td",
        AttachMcast => "attach_mcast",
        CloseXrcd => "close_xrcd",
        CreateAh => "create_ah",
        CreateCompChannel => "create_comp_channel",
        CreateCq => "create_cq",
        CreateQp => "create_qp",
        CreateSrq => "create_srq",
        DeallocMw => "dealloc_mw",
        DeallocPd => "dealloc_pd",
        DeallocTd => "dealloc_td",
        DeregMr => "dereg_mr",
        DestroyAh => "destroy_ah",
        DestroyCq => "destroy_cq",
        DestroyQp => "destroy_qp",
        DestroySrq => "destroy_srq",
        DetachMcast => "detach_mcast",
        FreeDm => "free_dm",
        ModifyQp => "modify_qp",
        ModifySrq => "modify_srq",
        OpenDevice => "open_device",
        OpenQp => "open_qp",
        OpenXrcd => "open_xrcd",
        PollCq => "poll_cq",
        PostRecv => "post_recv",
        PostSend => "post_send",
        PostSrqRecv => "post_srq_recv",
        QueryDevice => "query_device",
        QueryPort => "query_port",
        QueryQp => "query_qp",
        QuerySrq => "query_srq",
        RegMr => "reg_mr",
        ReqNotifyCq => "req_notify_cq",
        ReregMr => "rereg_mr",
        ResizeCq => "resize_cq",
    }
}

/// A set of verbs, as one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VerbSet(pub u64);

impl VerbSet {
    #[inline]
    pub fn contains(self, verb: Verb) -> bool {
        self.0 & (1 << verb as u8) != 0
    }
}

impl FromIterator<Verb> for VerbSet {
    fn from_iter<I: IntoIterator<Item = Verb>>(verbs: I) -> Self {
        Self(verbs.into_iter().fold(0, |set, verb| set | 1 << verb as u8))
    }
}

impl Kind {
    /// The verb that destroys such an object.
    pub fn destructor(self) -> Verb {
        match self {
            Self::Pd | Self::ParentDomain => Verb::DeallocPd,
            Self::Td => Verb::DeallocTd,
            Self::Mr => Verb::DeregMr,
            Self::Mw => Verb::DeallocMw,
            Self::Dm => Verb::FreeDm,
            Self::Ah => Verb::DestroyAh,
            Self::Cq => Verb::DestroyCq,
            Self::Srq => Verb::DestroySrq,
            Self::Qp => Verb::DestroyQp,
            Self::Xrcd => Verb::CloseXrcd,
        }
    }
}
