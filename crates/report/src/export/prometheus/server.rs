//! Serves the metrics while a run lasts.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use super::Metrics;
use crate::export::ExportError;
use crate::model::Report;

#[derive(Debug)]
struct Shared {
    listener: TcpListener,
    /// Locked only to swap or copy the pointer, so that a scrape never holds up the analyzer.
    page: Mutex<Arc<str>>,
    stopping: AtomicBool,
}

/// Serves [`Metrics`] at `/metrics` from a thread of its own, until it is dropped.
///
/// ```
/// use perfscope_report::export::{Metrics, PrometheusServer};
/// use perfscope_report::model::Report;
///
/// let mut server = PrometheusServer::bind("127.0.0.1:0", Metrics::new())?;
/// server.report(&Report::new());
/// println!("scrape http://{}/metrics", server.address());
/// # Ok::<(), perfscope_report::export::ExportError>(())
/// ```
#[derive(Debug)]
pub struct PrometheusServer {
    metrics: Metrics,
    shared: Arc<Shared>,
    address: SocketAddr,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl PrometheusServer {
    /// Listens on `HOST:PORT`. A bare `PORT` or `:PORT` means loopback.
    pub fn bind(address: &str, metrics: Metrics) -> Result<Self, ExportError> {
        Self::listen(address, metrics).map_err(|error| ExportError::Listen(address.into(), error))
    }

    fn listen(address: &str, metrics: Metrics) -> io::Result<Self> {
        let listener = match address.strip_prefix(':').unwrap_or(address).parse::<u16>() {
            Ok(port) => TcpListener::bind(("127.0.0.1", port)),
            Err(_) => TcpListener::bind(address),
        }?;
        let (address, page) = (listener.local_addr()?, Mutex::new(metrics.to_string().into()));
        let shared = Arc::new(Shared { listener, page, stopping: AtomicBool::new(false) });
        let theirs = Arc::clone(&shared);
        let serve = move || {
            let page = || Arc::clone(&theirs.page.lock().unwrap_or_else(PoisonError::into_inner));
            perfscope_base::metrics::serve(&theirs.listener, &theirs.stopping, page)
        };
        let thread = Some(thread::Builder::new().name("prometheus".to_owned()).spawn(serve)?);
        Ok(Self { metrics, shared, address, thread })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Adds a report, and serves the new totals from now on.
    pub fn report(&mut self, report: &Report) {
        self.metrics.add(report);
        let page = self.metrics.to_string().into();
        *self.shared.page.lock().unwrap_or_else(PoisonError::into_inner) = page;
    }
}

impl Drop for PrometheusServer {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Release);
        // On Linux, shutting a listening socket down wakes a thread that polls it.
        let _ = rustix::net::shutdown(&self.shared.listener, rustix::net::Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}
