//! Which user is at the other end of a connection within this machine.
//!
//! Any user can connect to a port of loopback, and any user can listen on one. The kernel knows who did, and
//! whoever it cannot name is a [`Stranger`].
//!
//! ```
//! use std::net::{TcpListener, TcpStream};
//!
//! let listener = TcpListener::bind("127.0.0.1:0")?;
//! let _client = TcpStream::connect(listener.local_addr()?)?;
//! assert_eq!(perfscope_base::peer::check_client(&listener.accept()?.0), Ok(()));
//! # Ok::<(), std::io::Error>(())
//! ```

mod sockets;

use std::fmt;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::{AddressFamily, getpeername, getsockname, sockopt};

use crate::user::{is_on_our_side, is_root_or_us};

/// The other end is not one that may do without a token.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Stranger(Option<u32>);

impl fmt::Display for Stranger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(uid) => write!(f, "another user (uid {uid})"),
            None => f.write_str("a user whom the kernel does not name"),
        }
    }
}

impl std::error::Error for Stranger {}

/// Whether root or our own user made this connection, which we have accepted over TCP or a Unix socket.
/// Ask at once: a TCP client that has closed its end has no user any more.
pub fn check_client(socket: impl AsFd) -> Result<(), Stranger> {
    let uid = user_of_other_end(socket.as_fd());
    if uid.is_some_and(is_root_or_us) { Ok(()) } else { Err(Stranger(uid)) }
}

fn user_of_other_end(socket: BorrowedFd<'_>) -> Option<u32> {
    let ours = getsockname(socket).ok()?;
    if ours.address_family() == AddressFamily::UNIX {
        return sockopt::socket_peercred(socket).ok().map(|peer| peer.uid.as_raw());
    }
    let theirs = || SocketAddr::try_from(getpeername(socket).ok()??).ok();
    let uid = sockets::user_of_connected(theirs()?, ours.try_into().ok()?)?;
    // Once a connection is reset its ports are free, and the answer may have been about the next one.
    theirs().map(|_| uid)
}

/// Connects to the first of a host's addresses that answers. On loopback the listener must be root's, our user's, or
/// that of the user who ran `sudo`. Otherwise nothing is sent, and the error holds a [`Stranger`].
pub fn connect_to_own(addresses: &[SocketAddr], patience: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for &address in addresses {
        match connect_if_own(address, patience) {
            Ok(socket) => return Ok(socket),
            Err(_) if stranger_behind(&failure).is_some() => {}
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

fn connect_if_own(address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let ip = address.ip().to_canonical();
    if !ip.is_loopback() && !ip.is_unspecified() {
        return TcpStream::connect_timeout(&address, patience);
    }
    // The other end has no user until it is accepted, nor after it is closed, and the listener may be gone by then.
    let before = sockets::quick_user_of_listener(address);
    let socket = TcpStream::connect_timeout(&address, patience)?;
    let after = sockets::user_of_listener(socket.peer_addr().unwrap_or(address));
    let users = [before, after, user_of_other_end(socket.as_fd())];
    match users.into_iter().flatten().find(|&uid| !is_on_our_side(uid)) {
        None if users != [None; 3] => Ok(socket),
        uid => Err(io::Error::new(io::ErrorKind::PermissionDenied, Stranger(uid))),
    }
}

/// The stranger that [`connect_to_own`] met, if that is among the causes of `error`.
pub fn stranger_behind(error: &(dyn std::error::Error + 'static)) -> Option<Stranger> {
    std::iter::successors(Some(error), |error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref().copied())
}
