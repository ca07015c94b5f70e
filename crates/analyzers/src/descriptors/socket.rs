//! A socket, and who is at its other end.

use std::io::Write;
use std::net::SocketAddr;

use super::address::{Address, INET, INET6, NETLINK, UNIX};

const STREAM: u16 = 1;
const DATAGRAM: u16 = 2;
const RAW: u16 = 3;
const SEQUENCED: u16 = 5;
/// `TCP_LISTEN`, which Unix sockets use too.
const LISTENING: u8 = 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Socket<'a> {
    inode: u64,
    family: u16,
    kind: u16,
    protocol: u16,
    state: u8,
    /// Of a Unix socket, or 0.
    peer_inode: u64,
    own: Option<Address<'a>>,
    peer: Option<Address<'a>>,
}

impl<'a> Socket<'a> {
    pub(super) fn parse(inode: u64, bytes: &'a [u8]) -> Option<Self> {
        let (head, rest) = bytes.split_first_chunk::<8>()?;
        let (&peer_inode, rest) = rest.split_first_chunk()?;
        let [family, kind, protocol] =
            [0, 2, 4].map(|at| u16::from_le_bytes([head[at], head[at + 1]]));
        let (own, peer) = rest.split_at_checked(head[7].into())?;
        let [own, peer] = [own, peer].map(|bytes| Address::parse(bytes).filter(Address::is_set));
        let (state, peer_inode) = (head[6], u64::from_le_bytes(peer_inode));
        // A connection that has failed keeps the host that it was for, without a port.
        let is_left_over = |peer: &Address<'_>| {
            kind == STREAM && matches!(peer, Address::Internet(peer) if peer.port() == 0)
        };
        let peer = peer.filter(|peer| !is_left_over(peer));
        Some(Self { inode, family, kind, protocol, state, peer_inode, own, peer })
    }

    pub(crate) fn protocol(&self) -> &'static str {
        let names = match (self.family, self.kind, self.protocol) {
            (UNIX, STREAM, _) => return "UNIX-STREAM",
            (UNIX, ..) => return "UNIX",
            (NETLINK, ..) => return "NETLINK",
            (INET | INET6, RAW, _) => ["RAW", "RAWv6"],
            (INET | INET6, STREAM, 6) => ["TCP", "TCPv6"],
            (INET | INET6, STREAM, 262) => ["MPTCP", "MPTCPv6"],
            (INET | INET6, DATAGRAM, 17) => ["UDP", "UDPv6"],
            (INET | INET6, DATAGRAM, 1 | 58) => ["PING", "PINGv6"],
            (INET | INET6, _, 132) => ["SCTP", "SCTPv6"],
            _ => return "socket",
        };
        names[usize::from(self.family == INET6)]
    }

    /// Whether each message can have a peer of its own.
    pub(crate) fn has_datagrams(&self) -> bool {
        !matches!(self.kind, STREAM | SEQUENCED)
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.peer.is_some() || self.peer_inode != 0
    }

    /// Appends `TCP:[10.0.0.1:40000->10.0.0.2:80]` or `UNIX-STREAM:[7->8,"/run/app"]`, with what it has of that.
    pub(super) fn write_name(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.protocol().as_bytes());
        out.extend_from_slice(b":[");
        if let Some(own @ Address::Internet(_)) = self.own {
            own.write(out);
            if let Some(peer) = self.peer {
                out.extend_from_slice(b"->");
                peer.write(out);
            }
        } else {
            let _ = write!(out, "{}", self.inode);
            if self.peer_inode != 0 {
                let _ = write!(out, "->{}", self.peer_inode);
            }
            if let Some(name) = self.peer.or(self.own) {
                out.extend_from_slice(b",\"");
                name.write(out);
                out.push(b'"');
            }
        }
        out.push(b']');
    }

    /// Appends whom a call dealt with. `given` is the address that the call named or was told. The text is hostile.
    pub(crate) fn write_peer(&self, given: Option<Address<'_>>, out: &mut Vec<u8>) {
        let given =
            given.filter(|it| it.is_set() && (self.has_datagrams() || !self.is_connected()));
        let (words, address) = match (given.or(self.peer), self.own) {
            // One client is one peer, whether the server's socket is of IPv4 or of both.
            (Some(Address::Internet(peer)), _) if peer.ip().to_canonical().is_ipv4() => {
                let plain = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                ("", Some(Address::Internet(plain)))
            }
            (Some(peer), _) => ("", Some(peer)),
            (None, own @ Some(_)) if self.state == LISTENING => ("[listening] ", own),
            (None, own @ Some(Address::Unix(_))) => ("[clients of] ", own),
            (None, own @ Some(_)) => ("[no peer] ", own),
            (None, None) if self.peer_inode != 0 => {
                let _ = write!(out, "socket:[{}]", self.peer_inode);
                return;
            }
            (None, None) => ("[no peer]", None),
        };
        out.extend_from_slice(words.as_bytes());
        address.iter().for_each(|address| address.write(out));
    }
}
