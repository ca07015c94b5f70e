//! `struct sockaddr`, of any family.

use std::io::Write;
use std::net::{SocketAddr, SocketAddrV6};

pub(super) const UNIX: u16 = 1;
pub(super) const INET: u16 = 2;
pub(super) const INET6: u16 = 10;
pub(super) const NETLINK: u16 = 16;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Address<'a> {
    Internet(SocketAddr),
    /// A path; an abstract name, after a NUL; or nothing.
    Unix(&'a [u8]),
    Netlink(u32),
    Other {
        family: u16,
    },
}

impl<'a> Address<'a> {
    /// `None` if it is too short for its family.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&family, rest) = bytes.split_first_chunk()?;
        let port = || rest.first_chunk().map(|&port| u16::from_be_bytes(port));
        let number = |at: usize| Some(u32::from_le_bytes(*rest.get(at..)?.first_chunk()?));
        Some(match u16::from_le_bytes(family) {
            INET => Self::Internet((*rest.get(2..)?.first_chunk::<4>()?, port()?).into()),
            INET6 => {
                let host = *rest.get(6..)?.first_chunk::<16>()?;
                let scope = number(22).unwrap_or(0);
                Self::Internet(SocketAddrV6::new(host.into(), port()?, 0, scope).into())
            }
            UNIX if rest.first() == Some(&0) => Self::Unix(rest),
            UNIX => Self::Unix(rest.split(|&byte| byte == 0).next()?),
            NETLINK => Self::Netlink(number(2)?),
            family => Self::Other { family },
        })
    }

    /// Whether it names an end, which port 0, an empty path and `AF_UNSPEC` do not.
    pub(crate) fn is_set(&self) -> bool {
        match *self {
            Self::Internet(address) => address.port() != 0 || !address.ip().is_unspecified(),
            Self::Unix(name) => !name.is_empty(),
            Self::Netlink(_) => true,
            Self::Other { family } => family != 0,
        }
    }

    /// Appends `10.0.0.1:80`, `[::1]:80`, a path, or `@` and an abstract name. The text is hostile.
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let _ = match *self {
            Self::Internet(address) => write!(out, "{address}"),
            Self::Unix([]) => out.write_all(b"AF_UNIX"),
            Self::Unix([0, name @ ..]) => out.write_all(b"@").and_then(|()| out.write_all(name)),
            Self::Unix(path) => out.write_all(path),
            Self::Netlink(port) => write!(out, "netlink:{port}"),
            Self::Other { family: 0 } => out.write_all(b"AF_UNSPEC"),
            Self::Other { family } => write!(out, "family:{family}"),
        };
    }
}
