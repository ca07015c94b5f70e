//! Looks TCP sockets up in the kernel's tables of our network namespace.
//!
//! `sock_diag` finds one at once. Where the kernel or a sandbox lacks it, `/proc/net/tcp` lists them all.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SYN_SENT: u8 = 2;
const LISTEN: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    state: u8,
    /// `None` if no process holds it. The kernel then reports uid 0, which is not to be taken for root.
    uid: Option<u32>,
}

/// An IPv6 socket shows an IPv4 address as `::ffff:a.b.c.d`.
fn plain(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The user of the socket at `local` that is connected to `remote`.
pub(super) fn user_of_connected(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let ends = (plain(local), plain(remote));
    // If there is no such connection, the kernel answers with whatever listens at `local`.
    let is_it = |found: &Socket| (found.local, found.remote) == ends && found.state != SYN_SENT;
    ask(ends.0, ends.1).filter(is_it).or_else(|| listed().find(is_it))?.uid
}

fn anywhere_like(address: SocketAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// The user of the socket that would take a connection to `address`, if `sock_diag` tells.
pub(super) fn quick_user_of_listener(address: SocketAddr) -> Option<u32> {
    let address = plain(address);
    ask(address, (anywhere_like(address), 0).into()).filter(|found| found.state == LISTEN)?.uid
}

/// The same on any kernel. Where nothing listens, it takes as long as there are sockets.
pub(super) fn user_of_listener(address: SocketAddr) -> Option<u32> {
    let address = plain(address);
    let listens = |found: &Socket| found.state == LISTEN && found.local.port() == address.port();
    // The kernel's own order of preference. A listener on `::` takes IPv4 too.
    let wanted = [address.ip(), anywhere_like(address), Ipv6Addr::UNSPECIFIED.into()];
    let rank = |found: Socket| Some((wanted.iter().position(|&ip| ip == found.local.ip())?, found));
    let best_listed = || listed().filter(listens).filter_map(rank).min_by_key(|ranked| ranked.0);
    quick_user_of_listener(address).or_else(|| best_listed()?.1.uid)
}

/// One exchange of `inet_diag_req_v2` for `inet_diag_msg`, each behind an `nlmsghdr`.
fn ask(local: SocketAddr, remote: SocketAddr) -> Option<Socket> {
    const REQUEST_SIZE: u32 = 72;
    const SOCK_DIAG_BY_FAMILY: [u8; 2] = 20u16.to_ne_bytes();
    const NLM_F_REQUEST: [u8; 2] = 1u16.to_ne_bytes();
    const IPPROTO_TCP: u8 = 6;
    const ANY_STATE: [u8; 4] = [0xff; 4];
    const NO_COOKIE: [u8; 8] = [0xff; 8];
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let request = [
        &REQUEST_SIZE.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY,
        &NLM_F_REQUEST,
        &[0; 8],
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &ANY_STATE,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local),
        &padded(remote),
        &[0; 4],
        &NO_COOKIE,
    ];
    let (kind, protocol) = (SocketType::DGRAM, Some(netlink::SOCK_DIAG));
    let link =
        net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol).ok()?;
    net::send(&link, &request.concat(), SendFlags::empty()).ok()?;
    // The kernel has answered by the time that `send` returns. What follows the message is cut off.
    let mut reply = [0; 88];
    let (size, _) = net::recv(&link, &mut reply[..], RecvFlags::DONTWAIT).ok()?;
    if size < reply.len() || reply[4..6] != SOCK_DIAG_BY_FAMILY {
        return None;
    }
    let message = &reply[16..];
    let end = |port_at: usize, ip_at: usize| {
        let size = if u16::from(message[0]) == AddressFamily::INET.as_raw() { 4 } else { 16 };
        address(
            &message[ip_at..ip_at + size],
            u16::from_be_bytes(*message[port_at..].first_chunk()?),
        )
    };
    let word = |at: usize| message[at..].first_chunk().copied().map(u32::from_ne_bytes);
    let uid = word(64).filter(|_| word(68) != Some(0));
    Some(Socket { local: end(4, 8)?, remote: end(6, 24)?, state: message[1], uid })
}

fn address(ip: &[u8], port: u16) -> Option<SocketAddr> {
    let short = <[u8; 4]>::try_from(ip).map(IpAddr::from);
    let ip = short.or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?;
    Some(plain((ip, port).into()))
}

fn listed() -> impl Iterator<Item = Socket> {
    let tables = [procfs::net::tcp, procfs::net::tcp6].into_iter().flat_map(|read| read());
    tables.flatten().map(|entry| Socket {
        local: plain(entry.local_address),
        remote: plain(entry.remote_address),
        state: entry.state.to_u8(),
        uid: (entry.inode != 0).then_some(entry.uid),
    })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_tables_name_the_user_of_an_open_socket_and_nobody_for_a_closed_one() {
        let us = Some(rustix::process::geteuid().as_raw());
        let pairs = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")];
        for (bound, called) in pairs {
            // Not every machine has IPv6.
            if called.contains(':') && TcpListener::bind("[::1]:0").is_err() {
                continue;
            }
            let listener = TcpListener::bind((bound, 0)).unwrap();
            let server = listener.local_addr().unwrap();
            let connection = TcpStream::connect((called, server.port())).unwrap();
            let (_accepted, client) = listener.accept().unwrap();
            let found = listed().find(|socket| (socket.local, socket.remote) == (client, server));
            assert_eq!(found.map(|socket| socket.uid), Some(us), "{called}");
            assert_eq!(ask(client, server), found, "{called}");
            assert_eq!(user_of_listener(connection.peer_addr().unwrap()), us, "{called}");
            drop(connection);
            assert_eq!(user_of_connected(client, server), None, "{called}");
            let elsewhere = SocketAddr::new(client.ip(), 1);
            assert_eq!(user_of_connected(server, elsewhere), None, "a listener is no client");
        }
    }
}
