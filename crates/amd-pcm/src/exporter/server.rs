//! `/metrics` over HTTP, on one thread that never blocks on a client.
//!
//! The small servers on crates.io give each connection a thread with no time limit, and the rest need a runtime.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::TICK;
use crate::Latest;

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: usize = 16 << 10;
const CLIENT_TIME: Duration = Duration::from_secs(15);

/// A bound socket that serves a [`Latest`].
#[derive(Debug)]
pub struct Server(TcpListener);

impl Server {
    /// Listens on `address`.
    ///
    /// # Errors
    /// If the address cannot be resolved or bound.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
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
        let mut clients = VecDeque::<Client>::new();
        while !stop.load(Ordering::Relaxed) {
            let mut polled = vec![PollFd::new(&self.0, PollFlags::IN)];
            polled.extend(
                clients.iter().map(|client| PollFd::new(&client.socket, client.interest())),
            );
            match poll(&mut polled, Some(&TICK)) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            clients.retain_mut(|client| {
                client.since.elapsed() < CLIENT_TIME && client.advance(latest)
            });
            match self.0.accept() {
                Ok((socket, _)) if socket.set_nonblocking(true).is_ok() => {
                    // The oldest goes, so idle connections cannot keep a scrape out.
                    if clients.len() == MAX_CLIENTS {
                        clients.pop_front();
                    }
                    clients.push_back(Client {
                        socket,
                        since: Instant::now(),
                        request: Vec::new(),
                        reply: None,
                    });
                }
                // Out of descriptors, most likely: the listener stays ready, and we must not spin.
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                _ => {}
            }
        }
        Ok(())
    }
}

struct Client {
    socket: TcpStream,
    since: Instant,
    request: Vec<u8>,
    /// What is still to be sent.
    reply: Option<VecDeque<u8>>,
}

impl Client {
    fn interest(&self) -> PollFlags {
        if self.reply.is_some() { PollFlags::OUT } else { PollFlags::IN }
    }

    /// Does what can be done without waiting. Returns whether there is more to do.
    fn advance(&mut self, latest: &Latest) -> bool {
        let must_wait = |error: io::Error| {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        };
        while self.reply.is_none() {
            let mut buffer = [0; 4096];
            match self.socket.read(&mut buffer) {
                Ok(0) => return false,
                Ok(count) => self.request.extend(&buffer[..count]),
                Err(error) => return must_wait(error),
            }
            self.reply = answer(&self.request, latest).map(|text| text.into_bytes().into());
        }
        while let Some(reply) = self.reply.as_mut().filter(|reply| !reply.is_empty()) {
            match self.socket.write(reply.as_slices().0) {
                Ok(0) => return false,
                Ok(count) => drop(reply.drain(..count)),
                Err(error) => return must_wait(error),
            }
        }
        false
    }
}

/// The reply, once the request is complete.
fn answer(request: &[u8], latest: &Latest) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut parsed = httparse::Request::new(&mut headers);
    let (status, mut body) = match parsed.parse(request) {
        Ok(httparse::Status::Partial) if request.len() <= MAX_REQUEST => return None,
        Ok(httparse::Status::Partial) => ("431 Request Header Fields Too Large", String::new()),
        Err(_) => ("400 Bad Request", String::new()),
        Ok(_) if !matches!(parsed.method, Some("GET" | "HEAD")) => {
            ("405 Method Not Allowed\r\nAllow: GET, HEAD", String::new())
        }
        // A scrape configuration may name the root.
        Ok(_) => match parsed.path.and_then(|path| path.split('?').next()) {
            Some("/" | "/metrics" | "/metrics/") => ("200 OK", latest.to_prometheus()),
            _ => ("404 Not Found", "The metrics are at /metrics.\n".to_owned()),
        },
    };
    let length = body.len();
    if parsed.method == Some("HEAD") {
        body.clear();
    }
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    Some(format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}"
    ))
}
