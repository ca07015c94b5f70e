//! `/metrics` over HTTP.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::atomic::AtomicBool;

use crate::Latest;

/// A bound socket that serves a [`Latest`].
#[derive(Debug)]
pub struct Server(TcpListener);

impl Server {
    /// Listens on `address`.
    ///
    /// # Errors
    /// If the address cannot be resolved or bound.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        TcpListener::bind(address).map(Self)
    }

    /// The bound address, which tells what port 0 became.
    ///
    /// # Errors
    /// If the kernel cannot say.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Answers scrapes until `stop` is set.
    ///
    /// # Errors
    /// If waiting for clients fails. A client's own failure only ends its connection.
    pub fn serve(&self, latest: &Latest, stop: &AtomicBool) -> io::Result<()> {
        perfscope_base::metrics::serve(&self.0, stop, || latest.to_prometheus().into())
    }
}
