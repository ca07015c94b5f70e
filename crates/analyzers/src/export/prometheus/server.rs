//! The HTTP side. It answers one kind of request from a ready page, which needs no async runtime.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Metrics;
use crate::export::ExportError;
use crate::report::Report;

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 * 1024;
const TIME_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Shared {
    /// Locked only to swap or copy the pointer, so that a scrape never holds up the analyzer.
    page: Mutex<Arc<String>>,
    stopping: AtomicBool,
}

/// Serves [`Metrics`] at `/metrics` from threads of its own, until it is dropped.
///
/// ```
/// use perfscope_analyzers::export::{Metrics, PrometheusServer};
/// use perfscope_analyzers::report::Report;
///
/// let mut server = PrometheusServer::bind("127.0.0.1:0", Metrics::new())?;
/// server.report(&Report::new());
/// println!("scrape http://{}/metrics", server.address());
/// # Ok::<(), perfscope_analyzers::export::ExportError>(())
/// ```
#[derive(Debug)]
pub struct PrometheusServer {
    metrics: Metrics,
    shared: Arc<Shared>,
    address: SocketAddr,
    listener: TcpListener,
    acceptor: Option<JoinHandle<()>>,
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
        let page = Mutex::new(Arc::new(metrics.to_string()));
        let shared = Arc::new(Shared { page, stopping: AtomicBool::new(false) });
        let address = listener.local_addr()?;
        let (their_listener, their_shared) = (listener.try_clone()?, Arc::clone(&shared));
        let thread = thread::Builder::new().name("prometheus".to_owned());
        let acceptor = Some(thread.spawn(move || accept(&their_listener, &their_shared))?);
        Ok(Self { metrics, shared, address, listener, acceptor })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Adds a report, and serves the new totals from now on.
    pub fn report(&mut self, report: &Report) {
        self.metrics.add(report);
        let page = Arc::new(self.metrics.to_string());
        *self.shared.page.lock().unwrap_or_else(PoisonError::into_inner) = page;
    }
}

impl Drop for PrometheusServer {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Release);
        // On Linux, shutting a listening socket down wakes a thread that waits in accept.
        let woken = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).is_ok();
        if let Some(acceptor) = self.acceptor.take().filter(|_| woken) {
            let _ = acceptor.join();
        }
    }
}

fn accept(listener: &TcpListener, shared: &Arc<Shared>) {
    let mut clients: Vec<(Arc<TcpStream>, JoinHandle<()>)> = Vec::new();
    while !shared.stopping.load(Ordering::Acquire) {
        let Ok((stream, _)) = listener.accept() else {
            // Out of descriptors, most likely: trying again at once would spin.
            thread::sleep(Duration::from_millis(10));
            continue;
        };
        clients.retain(|(_, thread)| !thread.is_finished());
        if clients.len() >= MAX_CONNECTIONS {
            // The oldest gives way, so that idle connections cannot lock a scraper out.
            let _ = clients.remove(0).0.shutdown(Shutdown::Both);
        }
        let stream = Arc::new(stream);
        let (theirs, shared) = (Arc::clone(&stream), Arc::clone(shared));
        let serve = move || {
            let _ = answer(&theirs, &shared);
            let _ = theirs.shutdown(Shutdown::Both);
        };
        clients.extend(thread::Builder::new().spawn(serve).ok().map(|thread| (stream, thread)));
    }
    clients.iter().for_each(|(stream, _)| _ = stream.shutdown(Shutdown::Both));
}

fn answer(mut stream: &TcpStream, shared: &Shared) -> io::Result<()> {
    let deadline = Instant::now() + TIME_LIMIT;
    // A timeout of zero is an error, which ends a client that is out of time.
    let time_left = || Some(deadline.saturating_duration_since(Instant::now()));
    let (mut request, mut length) = (vec![0; MAX_REQUEST_BYTES], 0);
    let ends = |head: &[u8]| {
        [&b"\n\r\n"[..], b"\n\n"].iter().any(|end| memchr::memmem::find(head, end).is_some())
    };
    while length < request.len() && !ends(&request[..length]) {
        stream.set_read_timeout(time_left())?;
        match stream.read(&mut request[length..]) {
            Ok(0) => return Ok(()),
            Ok(read) => length += read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    let page = Arc::clone(&shared.page.lock().unwrap_or_else(PoisonError::into_inner));
    let mut words = request.split(|&byte| byte == b' ' || byte == b'?');
    let method = words.next().unwrap_or_default();
    let (status, body) = match (method, words.next()) {
        _ if !ends(&request) => {
            ("431 Request Header Fields Too Large", "The request is too long.\n")
        }
        (b"GET" | b"HEAD", Some(b"/metrics")) => ("200 OK", page.as_str()),
        (b"GET" | b"HEAD", _) => ("404 Not Found", "The metrics are at /metrics.\n"),
        _ => ("405 Method Not Allowed", "Use GET /metrics.\n"),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let body = if method == b"HEAD" { "" } else { body };
    for piece in std::iter::once(head.as_bytes()).chain(body.as_bytes().chunks(1 << 16)) {
        stream.set_write_timeout(time_left())?;
        stream.write_all(piece)?;
    }
    Ok(())
}
