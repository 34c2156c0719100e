//! The code under test: messages over a reliable connection. It knows nothing of fakeverbs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{AddressHandleAttribute, Gid};
use sideway::ibverbs::completion::{GenericCompletionQueue, PollCompletionQueueError, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry,
    WorkRequestFlags,
};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PORT: u8 = 1;
const MAX_MESSAGE: usize = 4096;

/// One end of a connection, on the host's first device.
pub struct Messenger {
    qp: BasicQueuePair,
    cq: GenericCompletionQueue,
    region: Arc<MemoryRegion>,
    buffer: Vec<u8>,
}

impl Messenger {
    /// Connects to the messenger at the other end of `socket`, which carries only the addresses.
    pub fn connect(mut socket: TcpStream) -> Result<Self> {
        let context = DeviceList::new()?.get(0).ok_or("this host has no RDMA device")?.open()?;
        let pd = context.alloc_pd()?;
        let mut buffer = vec![0; MAX_MESSAGE];
        // SAFETY: the buffer never grows, and as the last field it outlives the region.
        let region = unsafe { pd.reg_mr(buffer.as_mut_ptr() as usize, buffer.len(), AccessFlags::LocalWrite)? };
        let cq = GenericCompletionQueue::from(context.create_cq_builder().setup_cqe(2).build()?);
        let mut qp = pd.create_qp_builder().setup_send_cq(cq.clone()).setup_recv_cq(cq.clone()).build()?;

        let port = context.query_port(PORT)?;
        let gid = context.query_gid(PORT, 0)?;
        socket.write_all(&[&qp.qp_number().to_be_bytes()[..], &port.lid().to_be_bytes(), &gid.raw].concat())?;
        let peer_qpn = u32::from_be_bytes(read(&mut socket)?);
        let mut peer = AddressHandleAttribute::new();
        peer.setup_port(PORT)
            .setup_dest_lid(u16::from_be_bytes(read(&mut socket)?))
            .setup_grh_dest_gid(&Gid { raw: read(&mut socket)? })
            .setup_grh_src_gid_index(0)
            .setup_grh_hop_limit(1);

        qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::Init)
                .setup_port(PORT)
                .setup_pkey_index(0)
                .setup_access_flags(AccessFlags::LocalWrite),
        )?;
        qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToReceive)
                .setup_address_vector(&peer)
                .setup_path_mtu(port.active_mtu())
                .setup_dest_qp_num(peer_qpn)
                .setup_rq_psn(0)
                .setup_max_dest_read_atomic(0)
                .setup_min_rnr_timer(12),
        )?;
        qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToSend)
                .setup_sq_psn(0)
                .setup_timeout(14)
                .setup_retry_cnt(7)
                .setup_rnr_retry(7)
                .setup_max_read_atomic(0),
        )?;

        // Neither end may send before the other is ready to receive.
        socket.write_all(&[0])?;
        read::<1>(&mut socket)?;
        Ok(Self { qp, cq, region, buffer })
    }

    /// Sends a message and waits until the peer has it.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.buffer.get_mut(..message.len()).ok_or("the message is too long")?.copy_from_slice(message);
        let mut batch = self.qp.start_post_send();
        let request = batch.construct_wr(0, WorkRequestFlags::Signaled).setup_send();
        // SAFETY: the range is registered, and stays untouched until the completion.
        unsafe { request.setup_sge(self.region.lkey(), self.buffer.as_ptr() as u64, message.len() as u32) };
        batch.post()?;
        self.complete().map(drop)
    }

    /// Waits for a message.
    pub fn receive(&mut self) -> Result<&[u8]> {
        let mut batch = self.qp.start_post_recv();
        // SAFETY: the range is registered, and stays untouched until the completion.
        unsafe {
            batch.construct_wr(0).setup_sge(self.region.lkey(), self.buffer.as_mut_ptr() as u64, MAX_MESSAGE as u32);
        }
        batch.post()?;
        let length = self.complete()?;
        Ok(&self.buffer[..length])
    }

    /// Waits for the one request in flight, and returns its length.
    fn complete(&self) -> Result<usize> {
        loop {
            match self.cq.start_poll().map(|mut completions| completions.next()) {
                Ok(Some(completion)) => {
                    return match WorkCompletionStatus::from(completion.status()) {
                        WorkCompletionStatus::Success => Ok(completion.byte_len() as usize),
                        status => Err(format!("{status:?}").into()),
                    };
                }
                Ok(None) | Err(PollCompletionQueueError::CompletionQueueEmpty) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn read<const N: usize>(socket: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}
