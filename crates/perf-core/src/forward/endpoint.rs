//! Where events are pushed to and pulled from.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use perfscope_base::files;

use crate::{Error, Result};

/// A place as it is typed: `PORT` on loopback, `HOST:PORT`, `unix:PATH`, or the path of a virtio port or file.
///
/// ```
/// use perfscope_core::forward::Endpoint;
///
/// assert_eq!("9900".parse::<Endpoint>()?.file(), None);
/// assert!("events.data".parse::<Endpoint>()?.file().is_some());
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Endpoint {
    text: String,
    pub(super) place: Place,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Place {
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
    Port(PathBuf),
    /// A recording, in a file or a pipe.
    File(PathBuf),
}

impl Endpoint {
    /// Whether it is a TCP address.
    pub fn is_tcp(&self) -> bool {
        matches!(self.place, Place::Tcp { .. })
    }

    /// Its path, if it is a file or a pipe. Those hold a [recording](crate::recording), and `-` is standard input.
    pub fn file(&self) -> Option<&Path> {
        match &self.place {
            Place::File(path) => Some(path),
            _ => None,
        }
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    /// What a bare path is, the file system decides.
    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let is_number = !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
        let place = if let Some(path) = text.strip_prefix("unix:") {
            if path.is_empty() {
                return Err(Error::usage("unix: needs a path, as in \"unix:/run/events.sock\""));
            }
            Place::Unix(path.into())
        } else if is_number && !host.contains('/') {
            let port = port.parse().map_err(|_| {
                Error::usage(format!("there is no port {port}: the highest is 65535"))
            })?;
            let host = if host.is_empty() { "127.0.0.1" } else { host.trim_matches(['[', ']']) };
            Place::Tcp { host: host.into(), port }
        } else {
            match std::fs::metadata(text).map(|about| about.file_type()) {
                Ok(kind) if kind.is_char_device() => Place::Port(text.into()),
                Ok(kind) if kind.is_socket() => Place::Unix(text.into()),
                // A mistyped port must not become a file in /dev.
                Err(_) if text.starts_with("/dev/v") => Place::Port(text.into()),
                _ => Place::File(text.into()),
            }
        };
        Ok(Self { text: text.into(), place })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub(super) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (host, port).to_socket_addrs();
    Ok(found.map_err(|cause| Error::io(format!("find the host {host}"), cause))?.collect())
}

pub(super) fn open_port(path: &Path) -> Result<File> {
    let port = files::Place::of(path).and_then(|place| place.followed()?.open_device());
    let port = port.map_err(|cause| {
        let hint = match cause.kind() {
            io::ErrorKind::NotFound => " (`ls /dev/virtio-ports /dev/vport*` shows the ports)",
            io::ErrorKind::ResourceBusy => " (a port takes one process at a time)",
            _ => "",
        };
        Error::io(format!("open {}{hint}", path.display()), cause)
    })?;
    if port.is_terminal() {
        return Err(Error::usage("it is a terminal; use a virtio port, a socket or a file"));
    }
    Ok(port)
}
