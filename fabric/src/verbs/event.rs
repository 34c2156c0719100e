//! Asynchronous events.

super::coded! {
    /// `ibv_event_type`.
    AsyncEvent {
        CqErr = 0 => "CQ_ERR",
        QpFatal = 1 => "QP_FATAL",
        QpReqErr = 2 => "QP_REQ_ERR",
        QpAccessErr = 3 => "QP_ACCESS_ERR",
        CommEst = 4 => "COMM_EST",
        SqDrained = 5 => "SQ_DRAINED",
        DeviceFatal = 8 => "DEVICE_FATAL",
        PortActive = 9 => "PORT_ACTIVE",
        PortErr = 10 => "PORT_ERR",
        LidChange = 11 => "LID_CHANGE",
        PkeyChange = 12 => "PKEY_CHANGE",
        SmChange = 13 => "SM_CHANGE",
        SrqLimitReached = 15 => "SRQ_LIMIT_REACHED",
        QpLastWqeReached = 16 => "QP_LAST_WQE_REACHED",
        ClientReregister = 17 => "CLIENT_REREGISTER",
        GidChange = 18 => "GID_CHANGE",
    }
}

impl AsyncEvent {
    /// The kernel's `ib_uverbs_async_event_desc`. `element` is the object's cookie, or the port's number.
    pub fn record(self, element: u64) -> [u8; 16] {
        let mut record = [0; 16];
        record[..8].copy_from_slice(&element.to_ne_bytes());
        record[8..12].copy_from_slice(&(self as u32).to_ne_bytes());
        record
    }
}
