//! Making a connection.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use perfscope_base::peer;

use super::LinkOptions;
use super::endpoint::{Place, resolve};
use super::link::Link;
use super::tls::{self, Wrap};
use super::wire::{MAX_FRAME, OtherVersion, VERSION};
use crate::Result;

const PATIENCE: Duration = Duration::from_secs(5);

/// The way to a socket.
pub(super) struct Dial {
    pub(super) place: Place,
    addresses: Vec<SocketAddr>,
    pub(super) tls: Option<Wrap>,
}

impl Dial {
    pub(super) fn new(place: &Place, options: &LinkOptions) -> Result<Self> {
        options.check_token()?;
        let (mut addresses, mut tls) = (Vec::new(), None);
        if let Place::Tcp { host, port } = place {
            addresses = resolve(host, *port)?;
            tls = options.authority.as_ref().map(|path| tls::client(path, host)).transpose()?;
            options.check_addresses(&addresses, tls.is_some(), "--forward-ca")?;
        }
        Ok(Self { place: place.clone(), addresses, tls })
    }

    pub(super) fn connect(&self) -> io::Result<Link> {
        let fd: OwnedFd = if let Place::Unix(path) = &self.place {
            UnixStream::connect(path)?.into()
        } else {
            let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
            for address in &self.addresses {
                outcome = outcome.or_else(|_| TcpStream::connect_timeout(address, PATIENCE));
            }
            outcome.and_then(|socket| socket.set_nodelay(true).map(|()| socket))?.into()
        };
        Link::new(fd, self.tls.as_ref(), MAX_FRAME)
    }

    /// Connects over plain TCP, and on loopback to no other user's listener.
    pub(super) fn connect_to_own(&self) -> io::Result<Link> {
        let socket = peer::connect_to_own(&self.addresses, PATIENCE)?;
        socket.set_nodelay(true)?;
        let fd: OwnedFd = socket.into();
        Link::new(fd, None, MAX_FRAME)
    }
}

impl From<OtherVersion> for io::Error {
    fn from(OtherVersion(theirs): OtherVersion) -> Self {
        Self::other(format!(
            "it speaks version {theirs} of the wire format, and this perfscope {VERSION}"
        ))
    }
}
