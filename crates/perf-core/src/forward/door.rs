//! Where connections come in, and who made each.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use perfscope_base::files;
use perfscope_base::peer::{self, Stranger};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::endpoint::{Place, open_port, resolve};
use super::link::Link;
use super::tls::{self, Wrap};
use super::wire::MAX_REQUEST;
use super::{Endpoint, LinkOptions};
use crate::{Error, Result};

/// Past this many connections that have not been let in, the oldest is closed.
pub(super) const MAX_UNKNOWN: usize = 64;

pub(super) enum Door {
    Tcp(TcpListener, Option<Wrap>),
    Unix(UnixListener, files::Place),
    Port(File),
}

/// A new connection.
pub(super) struct Caller {
    pub(super) link: Link,
    pub(super) address: Option<SocketAddr>,
    /// Where no token is asked for, this decides.
    pub(super) user: Result<(), Stranger>,
}

impl Door {
    pub(super) fn open(endpoint: &Endpoint, options: &LinkOptions) -> Result<Self> {
        options.check_token()?;
        match &endpoint.place {
            Place::Tcp { host, port } => {
                let addresses = resolve(host, *port)?;
                let identity = options.identity.as_ref();
                let tls = identity.map(|(chain, key)| tls::server(chain, key)).transpose()?;
                options.check_addresses(
                    &addresses,
                    tls.is_some(),
                    "--forward-cert and --forward-key",
                )?;
                let listener = TcpListener::bind(&addresses[..])
                    .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
                Ok(Self::Tcp(listener.map_err(|cause| Error::io("listen", cause))?, tls))
            }
            Place::Unix(path) => listen_privately(path).map_err(|cause| Error::io("listen", cause)),
            Place::Port(path) => open_port(path).map(Self::Port),
            Place::File(_) => Err(Error::usage("a file takes a recording, not a stream")),
        }
    }

    pub(super) fn address(&self) -> Option<String> {
        let Self::Tcp(listener, _) = self else { return None };
        Some(listener.local_addr().ok()?.to_string())
    }

    /// What becomes readable when somebody calls.
    pub(super) fn bell(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Tcp(listener, _) => Some(listener.as_fd()),
            Self::Unix(listener, _) => Some(listener.as_fd()),
            Self::Port(_) => None,
        }
    }

    /// A port has one other end, which `is_taken` says is in use.
    pub(super) fn accept(&self, is_taken: bool, options: &LinkOptions) -> io::Result<Caller> {
        let (fd, tls, address): (OwnedFd, _, _) = match self {
            Self::Tcp(listener, tls) => {
                let (socket, address) = listener.accept()?;
                socket.set_nodelay(true)?;
                (socket.into(), tls.as_ref(), Some(address))
            }
            Self::Unix(listener, _) => (listener.accept()?.0.into(), None, None),
            Self::Port(_) if is_taken => return Err(io::ErrorKind::WouldBlock.into()),
            Self::Port(port) => (port.try_clone()?.into(), None, None),
        };
        let goes_by_user = options.token.is_empty() && self.bell().is_some();
        let user = if goes_by_user { peer::check_client(&fd) } else { Ok(()) };
        Ok(Caller { link: Link::new(fd, tls, MAX_REQUEST)?, address, user })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if let Self::Unix(_, place) = self {
            let _ = place.remove();
        }
    }
}

/// Only its owner can connect. A socket that a killed run left behind is replaced.
fn listen_privately(path: &Path) -> io::Result<Door> {
    let place = files::Place::of(path)?;
    let is_socket = fs::symlink_metadata(path).is_ok_and(|about| about.file_type().is_socket());
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let new = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    let address = SocketAddrUnix::new(path)?;
    if is_socket && net::connect(new()?, &address) == Err(rustix::io::Errno::CONNREFUSED) {
        place.remove()?;
    }
    let socket = new()?;
    // The file that `bind` makes takes its mode from the socket.
    rustix::fs::fchmod(&socket, rustix::fs::Mode::from_raw_mode(0o600))?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 16)?;
    Ok(Door::Unix(socket.into(), place))
}
