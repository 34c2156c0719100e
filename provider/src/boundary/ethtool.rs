//! What `ethtool` asks about a port's netdev: its driver and its link. The answers come from the node's sysfs.

use std::ffi::{CStr, c_int, c_void};
use std::fs;
use std::path::Path;

const GSET: u32 = 0x1;
const GDRVINFO: u32 = 0x3;
const GLINK: u32 = 0xa;
const GLINKSETTINGS: u32 = 0x4c;

/// The sizes of `ethtool_cmd`, `ethtool_drvinfo` and `ethtool_link_settings`.
const SETTINGS: usize = 44;
const DRIVER_INFO: usize = 196;
const LINK_SETTINGS: usize = 48;
const TEXT: usize = 32;
const FULL_DUPLEX: u8 = 1;
const DIRECT_ATTACH: u8 = 5;
/// The words of each of the three masks of link modes.
const MASK_WORDS: u8 = 1;

/// The request by which `ethtool` looks for its netlink family, past the netlink header.
const FAMILY_QUERY: &[u8] = b"\x03\x01\0\0\x0c\0\x02\0ethtool\0";

/// A request to send in place of that one. The kernel knows no such family, as before 5.6, so the tool uses `ioctl`.
pub fn hide_netlink_family(request: &[u8]) -> Option<[u8; 32]> {
    let mut request: [u8; 32] = request.try_into().ok()?;
    let is_query = request[4..6] == (libc::GENL_ID_CTRL as u16).to_ne_bytes() && request.ends_with(FAMILY_QUERY);
    request[24] = b'-';
    is_query.then_some(request)
}

/// The bytes that answer a command, or `None` if the netdev is no port's. `asked` reads a byte of the request.
fn answer(netdev: &Path, command: u32, asked: impl Fn(usize) -> u8) -> Option<Result<Vec<u8>, c_int>> {
    let device = fs::read_dir(netdev.join("device/infiniband")).ok()?.next()?.ok()?.path();
    let text = |path: &Path| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let target = |link| fs::read_link(netdev.join(link)).ok().and_then(|it| Some(it.file_name()?.to_str()?.to_owned()));
    let speed = text(&netdev.join("speed")).parse::<i32>().unwrap_or(-1) as u32;
    let mut bytes = command.to_ne_bytes().to_vec();
    match command {
        GDRVINFO => {
            let kernel = nix::sys::utsname::uname().ok()?.release().to_string_lossy().into_owned();
            let firmware = text(&device.join("fw_ver"));
            for field in [target("device/driver")?, kernel, firmware, target("device")?] {
                bytes.extend(field.bytes().take(TEXT - 1).chain(std::iter::repeat(0)).take(TEXT));
            }
            bytes.resize(DRIVER_INFO, 0);
        }
        GLINK => bytes.extend(u32::from(text(&netdev.join("carrier")) == "1").to_ne_bytes()),
        GSET => {
            bytes.resize(SETTINGS, 0);
            bytes[12..14].copy_from_slice(&(speed as u16).to_ne_bytes());
            bytes[14..16].copy_from_slice(&[FULL_DUPLEX, DIRECT_ATTACH]);
            bytes[28..30].copy_from_slice(&((speed >> 16) as u16).to_ne_bytes());
        }
        // A caller first learns the size of the masks, as a negative number.
        GLINKSETTINGS if asked(15) != MASK_WORDS => {
            bytes.resize(LINK_SETTINGS, 0);
            bytes[15] = MASK_WORDS.wrapping_neg();
        }
        GLINKSETTINGS => {
            bytes.extend(speed.to_ne_bytes().into_iter().chain([FULL_DUPLEX, DIRECT_ATTACH]));
            bytes.resize(LINK_SETTINGS + 3 * 4 * usize::from(MASK_WORDS), 0);
            bytes[15] = MASK_WORDS;
        }
        _ => return Some(Err(libc::EOPNOTSUPP)),
    }
    Some(Ok(bytes))
}

/// Serves `SIOCETHTOOL`, unless it is about another interface than a port's.
///
/// # Safety
/// `argument` is an `ifreq` whose data has room for its command, as the kernel demands.
pub unsafe fn ioctl(argument: *mut c_void) -> Option<Result<(), c_int>> {
    // SAFETY: the caller's promise.
    unsafe {
        let request = argument.cast::<libc::ifreq>().as_ref()?;
        let (name, data) = (request.ifr_name.map(|letter| letter as u8), request.ifr_ifru.ifru_data.cast::<u8>());
        let name = CStr::from_bytes_until_nul(&name).ok()?.to_str().ok().filter(|name| !name.contains('/'))?;
        let command = (!data.is_null()).then(|| data.cast::<u32>().read_unaligned())?;
        let answer = answer(&Path::new("/sys/class/net").join(name), command, |offset| data.add(offset).read())?;
        Some(answer.map(|bytes| data.copy_from(bytes.as_ptr(), bytes.len())))
    }
}
