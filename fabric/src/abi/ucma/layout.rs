//! The structures of `rdma_user_cm.h`, and those that it takes from `ib_user_sa.h` and `ib_user_verbs.h`.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A `sockaddr_in6`, or a `sockaddr_in` in its place.
pub type IpAddress = [u8; 28];
/// A `sockaddr_storage`.
pub type AnyAddress = [u8; 128];

/// Reads a structure. An older librdmacm leaves out the fields that were added since, and those read as zero.
pub fn read<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    value.as_mut_bytes().iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    value
}

/// Declares C structures without padding, each with the size that the kernel gives it.
macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident[$size:literal] { $($field:ident: $type:ty),+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),+
        }
        const _: () = assert!(size_of::<$name>() == $size);
    )+};
}
pub(super) use structures;

structures! {
    /// `rdma_ucm_cmd_hdr`.
    Header[8] { command: u32, body_size: u16, answer_size: u16 }
    /// `rdma_ucm_create_id`.
    CreateId[24] { uid: u64, response: u64, space: u16, qp_type: u8, reserved: [u8; 5] }
    /// `rdma_ucm_destroy_id`, `rdma_ucm_query`, `rdma_ucm_init_qp_attr` and `rdma_ucm_migrate_id`.
    About[16] { response: u64, id: u32, argument: u32 }
    /// `rdma_ucm_resolve_route`, `rdma_ucm_listen`, `rdma_ucm_notify` and `rdma_ucm_disconnect`.
    Plain[8] { id: u32, argument: u32 }
    /// `rdma_ucm_bind_ip`.
    BindIp[40] { response: u64, address: IpAddress, id: u32 }
    /// `rdma_ucm_bind`.
    Bind[136] { id: u32, address_size: u16, reserved: u16, address: AnyAddress }
    /// `rdma_ucm_resolve_ip`.
    ResolveIp[64] { source: IpAddress, destination: IpAddress, id: u32, timeout_ms: u32 }
    /// `rdma_ucm_resolve_addr`.
    Resolve[272] {
        id: u32, timeout_ms: u32, source_size: u16, destination_size: u16, reserved: u32, source: AnyAddress,
        destination: AnyAddress
    }
    /// `rdma_ucm_conn_param`.
    ConnParam[272] {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, valid: u8
    }
    /// `rdma_ucm_ud_param`.
    UdParam[304] {
        qp_num: u32, qkey: u32, ah_attr: AhAttr, private_data: [u8; 256], private_data_len: u8, reserved: [u8; 7]
    }
    /// `rdma_ucm_ece`.
    Ece[8] { vendor_id: u32, attr_mod: u32 }
    /// `rdma_ucm_connect`.
    Connect[288] { param: ConnParam, id: u32, reserved: u32, ece: Ece }
    /// `rdma_ucm_accept`.
    Accept[296] { uid: u64, connect: Connect }
    /// `rdma_ucm_reject`.
    Reject[264] { id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256] }
    /// `rdma_ucm_join_ip_mcast`.
    JoinIp[48] { response: u64, uid: u64, address: IpAddress, id: u32 }
    /// `rdma_ucm_join_mcast`.
    Join[152] { response: u64, uid: u64, id: u32, address_size: u16, flags: u16, address: AnyAddress }
    /// `rdma_ucm_set_option`.
    SetOption[24] { value: u64, id: u32, level: u32, name: u32, length: u32 }
    /// `rdma_ucm_write_cm_event`, as far as its `argument`.
    OwnEvent[24] { id: u32, reserved: u32, event: u32, status: i32, argument: u64 }
    /// `rdma_ucm_event_resp`.
    EventAnswer[336] {
        uid: u64, id: u32, event: u32, status: i32, param: [u8; size_of::<UdParam>()], reserved: u32, ece: Ece
    }
    /// `rdma_ucm_query_route_resp`.
    RouteAnswer[208] {
        node_guid: U64, paths: [UserPath; 2], source: IpAddress, destination: IpAddress, path_count: u32, port: u8,
        reserved: [u8; 3], device_index: u32, reserved_too: u32
    }
    /// `rdma_ucm_query_addr_resp`.
    AddressAnswer[280] {
        node_guid: U64, port: u8, reserved: u8, pkey: U16, source_size: u16, destination_size: u16, source: AnyAddress,
        destination: AnyAddress, device_index: u32, reserved_too: u32
    }
    /// `rdma_ucm_query_path_resp`, without its records`.
    PathsAnswer[8] { count: u32, reserved: u32 }
    /// `ib_uverbs_ah_attr`.
    AhAttr[32] {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, reserved: u8, dlid: u16,
        sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8, reserved_too: u8
    }
    /// `ib_uverbs_qp_attr`.
    QpAttr[144] {
        mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, ah_attr: AhAttr, alt_ah_attr: AhAttr, caps: [u32; 5],
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, reserved: [u8; 5]
    }
    /// `ib_user_path_rec`.
    UserPath[64] {
        dgid: [u8; 16], sgid: [u8; 16], dlid: U16, slid: U16, raw_traffic: u32, flow_label: U32, reversible: u32,
        mtu: u32, pkey: U16, hop_limit: u8, traffic_class: u8, numb_path: u8, sl: u8, mtu_selector: u8,
        rate_selector: u8, rate: u8, packet_life_time_selector: u8, packet_life_time: u8, preference: u8
    }
    /// `ib_path_rec_data`.
    PathData[72] {
        flags: u32, reserved: u32, service_id: U64, dgid: [u8; 16], sgid: [u8; 16], dlid: U16, slid: U16,
        flow_label_and_hop_limit: U32, traffic_class: u8, reversible: u8, pkey: U16, qos_and_sl: U16, mtu: u8, rate: u8,
        packet_life_time: u8, preference: u8, reserved_too: [u8; 6]
    }
}
