//! The ways that people and tools spell numbers, identifiers and addresses.

use std::net::IpAddr;

use crate::address::{Guid, Pkey};
use crate::topology::{InterfaceAddress, PciAddress};

fn after_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

fn hex(digits: &str) -> Option<u64> {
    digits.bytes().all(|digit| digit.is_ascii_hexdigit()).then(|| u64::from_str_radix(digits, 16).ok())?
}

/// A decimal number, or a hexadecimal one after `0x`.
pub fn number(text: &str) -> Option<u64> {
    after_0x(text).map_or_else(|| text.parse().ok(), hex)
}

/// A number with an optional unit. `64k`, `64 KB` and `64KiB` are all 65536, as for `ulimit`.
pub fn size(text: &str) -> Option<u64> {
    number(text).or_else(|| {
        let (amount, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let unit = unit.trim_start().to_ascii_lowercase();
        let prefix = ["ib", "bytes", "b"].iter().find_map(|end| unit.strip_suffix(end)).unwrap_or(&unit);
        let scale = 1u128 << (10 * ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?);
        let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
        let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale)?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        (scaled % divisor == 0).then(|| u64::try_from(scaled / divisor).ok())?
    })
}

/// A truth value.
pub fn flag(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Whether two words differ only in letter case and punctuation, as `ConnectX6` and `connectx-6` do.
pub fn same_word(a: &str, b: &str) -> bool {
    fn letters(word: &str) -> impl Iterator<Item = char> {
        word.chars().filter(|c| !matches!(c, '-' | '_' | ' ')).map(|c| c.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

/// What [`is_name`] demands of the name of a node or a switch.
pub const NAME_RULE: &str = "use 1 to 64 letters, digits, '_', '-' and '.', and start with neither '-' nor '.'";

/// Whether `text` is a name of at most `most` bytes that is safe in a path and as a command's argument.
pub fn is_name(text: &str, most: usize) -> bool {
    (1..=most).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

/// `bytes` bytes in hexadecimal: in one run, or in groups of one or two bytes.
fn grouped_hex(text: &str, bytes: usize) -> Option<u64> {
    let groups: Vec<&str> = text.split([':', '-', '.', ' ']).collect();
    let bits = match groups.len() {
        1 => return hex(text).filter(|_| text.len() == 2 * bytes),
        count if count == bytes => 8,
        count if count == bytes / 2 => 16,
        _ => return None,
    };
    groups.iter().try_fold(0, |sum, group| Some((sum << bits) | hex(group).filter(|part| part >> bits == 0)?))
}

/// A GUID as sysfs (`0002:c903:00f9:bfa0`), `ibstat` (`0x0002c90300f9bfa0`) or `ip link` (eight bytes) prints it.
pub fn guid(text: &str) -> Option<Guid> {
    after_0x(text).map_or_else(|| grouped_hex(text, 8).or((text == "0").then_some(0)), hex).map(Guid)
}

/// A MAC address, with colons, dashes, dots or nothing between its parts.
pub fn mac(text: &str) -> Option<[u8; 6]> {
    let [_, _, mac @ ..] = grouped_hex(text, 6)?.to_be_bytes();
    Some(mac)
}

/// A MAC address that an interface can have.
pub fn unicast_mac(text: &str) -> Option<[u8; 6]> {
    mac(text).filter(|mac| mac[0] & 1 == 0 && *mac != [0; 6])
}

/// A 16-bit identifier in hexadecimal, with or without `0x`.
pub fn hex_id(text: &str) -> Option<u16> {
    hex(after_0x(text).unwrap_or(text))?.try_into().ok()
}

/// A pkey: hexadecimal, unless it has the five digits that only a decimal one can have.
pub fn pkey(text: &str) -> Option<Pkey> {
    if text.len() == 5 && after_0x(text).is_none() { text.parse().ok() } else { hex_id(text) }.map(Pkey)
}

/// An address with a prefix length or a netmask. Without either it is in a /24, or a /64.
pub fn interface_address(text: &str) -> Option<InterfaceAddress> {
    let (address, prefix) = text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    let address: IpAddr = address.trim().parse().ok()?;
    let (usual, longest) = if address.is_ipv4() { (24, 32) } else { (64, 128) };
    let prefix_len = match prefix.map(|prefix| (prefix.trim().parse(), prefix.trim().parse())) {
        None => usual,
        Some((Ok(length), _)) => length,
        Some((_, Ok(IpAddr::V4(mask)))) if mask.to_bits().leading_ones() == mask.to_bits().count_ones() => {
            mask.to_bits().count_ones() as u8
        }
        Some(_) => return None,
    };
    (1..=longest).contains(&prefix_len).then_some(InterfaceAddress { address, prefix_len })
}

/// The destination of a route: a subnet, one address, or `default`, which has the IP version of the gateway `via`.
pub fn destination(text: &str, via: Option<IpAddr>) -> Option<InterfaceAddress> {
    if text.eq_ignore_ascii_case("default") {
        return Some(InterfaceAddress::everything(via.unwrap_or([0; 4].into())));
    }
    match text.split_once('/') {
        Some((address, "0")) => Some(InterfaceAddress { address: address.parse().ok()?, prefix_len: 0 }),
        Some(_) => interface_address(text),
        None => text.parse().ok().map(InterfaceAddress::single),
    }
}

/// `BUS:SLOT.FUNCTION`, on a bus other than 0. A domain before it is dropped.
pub fn pci_address(text: &str) -> Option<PciAddress> {
    let (rest, function) = text.rsplit_once('.')?;
    let (bus, slot) = match rest.split(':').collect::<Vec<_>>()[..] {
        [bus, slot] => (bus, slot),
        [domain, bus, slot] => hex(domain).and(Some((bus, slot)))?,
        _ => return None,
    };
    let part = |digits, end| hex(digits).filter(|part| *part < end).map(|part| part as u8);
    let address = PciAddress { bus: part(bus, 256)?, slot: part(slot, 32)?, function: part(function, 8)? };
    (address.bus != 0).then_some(address)
}
