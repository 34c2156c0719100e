//! The one command of `ib_user_verbs.h` that libibverbs sends past the driver.

use zerocopy::FromBytes;

use crate::{VerbError, require, verb_error};

const CREATE_COMP_CHANNEL: u32 = 17;

/// `ib_uverbs_cmd_hdr`, and `ib_uverbs_create_comp_channel` after it.
#[derive(FromBytes)]
#[repr(C)]
struct Command {
    command: u32,
    _in_words: u16,
    out_words: u16,
    response: u64,
}

/// The address at which a command that makes a completion channel wants its descriptor, as 32 bits.
pub fn decode_create_comp_channel(bytes: &[u8]) -> Result<u64, VerbError> {
    let (Command { command, out_words, response, .. }, _) = Command::read_from_prefix(bytes)
        .map_err(|_| verb_error!(EINVAL, "{} bytes are too few for a command", bytes.len()))?;
    require!(command == CREATE_COMP_CHANNEL, EOPNOTSUPP, "command {command} is not supported");
    require!(response != 0 && out_words != 0, EFAULT, "the command has no room for its response");
    Ok(response)
}
