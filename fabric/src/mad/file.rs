//! What programs read from and write to `/dev/infiniband/umadN`, as Linux's `ib_user_mad.h` lays it out.

use serde::{Deserialize, Serialize};
use zerocopy::byteorder::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Datagram, Mad, SIZE};
use crate::address::Lid;
use crate::{VerbError, require, verb_error};

/// What stands before each datagram.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub agent: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    pub qpn: U32,
    pub qkey: U32,
    pub lid: U16,
    pub sl: u8,
    pub path_bits: u8,
    global_route: [u8; 24],
    pub pkey_index: u16,
    reserved: [u8; 6],
}

/// Which of the header's two sizes a file uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    #[default]
    WithoutPkey = 56,
    WithPkey = 64,
}

/// A buffer of this size holds any one packet.
pub const LONGEST_PACKET: usize = Form::WithPkey as usize + SIZE;

impl Form {
    /// Parts what a program wrote into its header and its datagram.
    pub fn split(self, written: &[u8]) -> Result<(Header, &[u8]), VerbError> {
        const COMMON_AND_RMPP_HEADERS: usize = 36;
        let (length, least) = (written.len(), self as usize + COMMON_AND_RMPP_HEADERS);
        require!(length >= least, EINVAL, "{length} bytes are too few: the headers alone have {least}");
        let (start, mad) = written.split_at(self as usize);
        let mut header = Header::new_zeroed();
        header.as_mut_bytes()[..start.len()].copy_from_slice(start);
        Ok((header, mad))
    }

    /// What a program reads.
    pub fn join(self, header: &Header, mad: &[u8]) -> Vec<u8> {
        [&header.as_bytes()[..self as usize], mad].concat()
    }
}

impl Header {
    /// The header of a datagram that has arrived for an agent.
    pub fn of_arrival(agent: u32, datagram: &Datagram, form: Form) -> Self {
        Self {
            agent,
            length: (form as usize + datagram.mad.bytes().len()) as u32,
            qpn: datagram.qpn.into(),
            lid: datagram.lid.0.into(),
            sl: datagram.sl,
            path_bits: datagram.path_bits,
            pkey_index: datagram.pkey_index,
            ..Self::new_zeroed()
        }
    }

    /// The header of a request that comes back unanswered.
    pub fn with_status(self, errno: i32) -> Self {
        Self { status: errno as u32, ..self }
    }

    /// Addresses a datagram as this header says.
    pub fn address(&self, mad: Mad) -> Datagram {
        let Self { sl, path_bits, pkey_index, .. } = *self;
        Datagram {
            mad,
            lid: Lid(self.lid.get()),
            qpn: self.qpn.get(),
            qkey: self.qkey.get(),
            sl,
            path_bits,
            pkey_index,
        }
    }
}

/// What an agent asks for.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Registration {
    pub qpn: u32,
    /// Zero for an agent that takes no requests.
    pub class: u8,
    pub class_version: u8,
    /// A bit for each method whose requests it takes.
    pub methods: u128,
    pub oui: u32,
    pub rmpp_version: u8,
    /// Whether it came by the newer `ioctl`, which also chooses [`Form::WithPkey`].
    pub wants_pkeys: bool,
}

/// What a program asks of a `umad` file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    EnablePkey,
    Register(Registration),
    Unregister(u32),
    Write(Vec<u8>),
    /// Reads the message that the file's socket has announced by a single byte, into a buffer of this size.
    Fetch(usize),
}

/// The answer to a [`Command`] that succeeded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    Done,
    Agent(u32),
    Message(Vec<u8>),
    /// The start of a message that did not fit, and stays queued.
    Start(Vec<u8>),
}

#[derive(FromBytes)]
#[repr(C)]
struct RegisterAgent {
    id: u32,
    methods: [u8; 16],
    qpn: u8,
    class: u8,
    class_version: u8,
    oui: [u8; 3],
    rmpp_version: u8,
    padding: u8,
}

#[derive(FromBytes)]
#[repr(C)]
struct RegisterAgent2 {
    id: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    reserved: u16,
    flags: u32,
    methods: [u8; 16],
    oui: u32,
    rmpp_version: u8,
    padding: [u8; 3],
}

/// The `ioctl` requests of a `umad` file.
#[derive(Clone, Copy)]
pub enum Ioctl {
    Register,
    Unregister,
    EnablePkey,
    Register2,
}

impl Ioctl {
    pub fn of(request: u32) -> Option<Self> {
        match request {
            0xc01c_1b01 => Some(Self::Register),
            0x4004_1b02 => Some(Self::Unregister),
            0x0000_1b03 => Some(Self::EnablePkey),
            0xc028_1b04 => Some(Self::Register2),
            _ => None,
        }
    }

    /// The size of its argument. Those that register an agent start with its id, which is written back.
    pub fn argument_size(self) -> usize {
        match self {
            Self::Register => size_of::<RegisterAgent>(),
            Self::Unregister => size_of::<u32>(),
            Self::EnablePkey => 0,
            Self::Register2 => size_of::<RegisterAgent2>(),
        }
    }

    /// Reads the argument. Like Linux, it answers flags that it lacks by writing back those that it has.
    pub fn decode(self, argument: &mut [u8]) -> Result<Command, VerbError> {
        fn read<T: FromBytes>(argument: &[u8]) -> Result<T, VerbError> {
            T::read_from_bytes(argument).map_err(|_| verb_error!(EFAULT, "the argument has the wrong size"))
        }
        match self {
            Self::EnablePkey => Ok(Command::EnablePkey),
            Self::Unregister => read(argument).map(Command::Unregister),
            Self::Register => {
                let RegisterAgent { methods, qpn, class, class_version, oui: [a, b, c], rmpp_version, .. } =
                    read(argument)?;
                let (methods, oui) = (u128::from_le_bytes(methods), u32::from_be_bytes([0, a, b, c]));
                let (qpn, wants_pkeys) = (qpn.into(), false);
                Ok(Command::Register(Registration {
                    qpn,
                    class,
                    class_version,
                    methods,
                    oui,
                    rmpp_version,
                    wants_pkeys,
                }))
            }
            Self::Register2 => {
                let RegisterAgent2 { methods, qpn, class, class_version, oui, rmpp_version, flags, .. } =
                    read(argument)?;
                argument[std::mem::offset_of!(RegisterAgent2, flags)..][..size_of_val(&flags)].fill(0);
                require!(flags == 0, EINVAL, "the flags are {flags:#x}; RMPP in user space is not supported");
                let (methods, wants_pkeys) = (u128::from_le_bytes(methods), true);
                Ok(Command::Register(Registration {
                    qpn,
                    class,
                    class_version,
                    methods,
                    oui,
                    rmpp_version,
                    wants_pkeys,
                }))
            }
        }
    }
}
