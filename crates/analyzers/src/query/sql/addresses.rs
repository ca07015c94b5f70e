//! Network addresses and UUIDs in blobs, as text.

use std::net::{Ipv4Addr, Ipv6Addr};

/// Turns a blob into text. The flag says whether the traced machine is big-endian.
type Spell = fn(&[u8], bool) -> Option<String>;

pub(super) const FUNCTIONS: [(&str, Spell); 8] = [
    ("ipv4_str", |blob, _| ipv4(blob, false)),
    ("ipv4_hstr", |blob, big_endian| ipv4(blob, !big_endian)),
    ("ipv6_str", |blob, _| ipv6(blob)),
    ("ipsa_str", |blob, big_endian| socket(blob, big_endian, false)),
    ("ipsa_hstr", |blob, big_endian| socket(blob, big_endian, !big_endian)),
    ("uuid_str", |blob, _| uuid(blob, false)),
    ("guid_str", |blob, _| uuid(blob, true)),
    ("mac_str", |blob, _| (blob.len() == 6).then(|| hex_groups(blob.chunks(1), ":"))),
];

fn ipv4(blob: &[u8], reversed: bool) -> Option<String> {
    let address = u32::from_be_bytes(blob.try_into().ok()?);
    Some(Ipv4Addr::from(if reversed { address.swap_bytes() } else { address }).to_string())
}

fn ipv6(blob: &[u8]) -> Option<String> {
    Some(Ipv6Addr::from(<[u8; 16]>::try_from(blob).ok()?).to_string())
}

/// A `sockaddr_in` or `sockaddr_in6`. As with the kernel's `%pISh`, only an IPv4 address can be reversed.
fn socket(blob: &[u8], big_endian: bool, reversed: bool) -> Option<String> {
    const AF_INET: u16 = 2;
    const AF_INET6: u16 = 10;
    let &[first, second, high, low] = blob.first_chunk()?;
    let port = u16::from_be_bytes([high, low]);
    match u16::from_be_bytes(if big_endian { [first, second] } else { [second, first] }) {
        AF_INET => Some(format!("{}:{port}", ipv4(blob.get(4..8)?, reversed)?)),
        AF_INET6 => Some(format!("[{}]:{port}", ipv6(blob.get(8..24)?)?)),
        _ => None,
    }
}

fn uuid(blob: &[u8], little_endian: bool) -> Option<String> {
    let mut bytes = <[u8; 16]>::try_from(blob).ok()?;
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16];
    if little_endian {
        groups[..3].iter().for_each(|group| bytes[group.clone()].reverse());
    }
    Some(hex_groups(groups.into_iter().map(|group| &bytes[group]), "-"))
}

fn hex_groups<'a>(groups: impl Iterator<Item = &'a [u8]>, separator: &str) -> String {
    groups.map(hex).collect::<Vec<_>>().join(separator)
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
