//! `/metrics` over HTTP, on one thread that never blocks on a client.
//!
//! The small servers on crates.io give each connection a thread with no time limit, and the rest need a runtime.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The longest that the server sleeps before it looks at its flag to stop.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: usize = 16 << 10;
const CLIENT_TIME: Duration = Duration::from_secs(15);

/// Answers each scrape with what `page` gives, until `stop` is set.
///
/// It fails only if waiting for clients does. A client's own failure ends no more than its connection.
pub fn serve(
    listener: &TcpListener,
    stop: &AtomicBool,
    page: impl Fn() -> Arc<str>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let mut clients = VecDeque::<Client>::new();
    while !stop.load(Ordering::Relaxed) {
        let mut polled = vec![PollFd::new(listener, PollFlags::IN)];
        polled.extend(clients.iter().map(|client| PollFd::new(&client.socket, client.interest())));
        match poll(&mut polled, Some(&TICK)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        clients.retain_mut(|client| client.since.elapsed() < CLIENT_TIME && client.advance(&page));
        match listener.accept() {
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
                    sent: 0,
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

struct Client {
    socket: TcpStream,
    since: Instant,
    request: Vec<u8>,
    /// The head and the body, which all clients of one page share.
    reply: Option<[Arc<str>; 2]>,
    sent: usize,
}

impl Client {
    fn interest(&self) -> PollFlags {
        if self.reply.is_some() { PollFlags::OUT } else { PollFlags::IN }
    }

    /// Does what can be done without waiting. Returns whether there is more to do.
    fn advance(&mut self, page: &dyn Fn() -> Arc<str>) -> bool {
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
            self.reply = answer(&self.request, page);
        }
        while let Some([head, body]) = &self.reply
            && self.sent < head.len() + body.len()
        {
            let rest = match self.sent.checked_sub(head.len()) {
                Some(at) => &body.as_bytes()[at..],
                None => &head.as_bytes()[self.sent..],
            };
            match self.socket.write(rest) {
                Ok(0) => return false,
                Ok(count) => self.sent += count,
                Err(error) => return must_wait(error),
            }
        }
        false
    }
}

/// The reply, once the request is complete.
fn answer(request: &[u8], page: &dyn Fn() -> Arc<str>) -> Option<[Arc<str>; 2]> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut parsed = httparse::Request::new(&mut headers);
    let (status, mut body) = match parsed.parse(request) {
        Ok(httparse::Status::Partial) if request.len() < MAX_REQUEST => return None,
        Ok(httparse::Status::Partial) => ("431 Request Header Fields Too Large", Arc::default()),
        Err(_) => ("400 Bad Request", Arc::default()),
        Ok(_) if !matches!(parsed.method, Some("GET" | "HEAD")) => {
            ("405 Method Not Allowed\r\nAllow: GET, HEAD", Arc::default())
        }
        // A scrape configuration may name the root.
        Ok(_) => match parsed.path.and_then(|path| path.split('?').next()) {
            Some("/" | "/metrics" | "/metrics/") => ("200 OK", page()),
            _ => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        },
    };
    let length = body.len();
    if parsed.method == Some("HEAD") {
        body = Arc::default();
    }
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    Some([head.into(), body])
}
