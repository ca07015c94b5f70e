//! Connections: counted, and closed when idle. One past the limit lives just long enough to be told so.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{Stream, stream};
use perfscope_base::peer::{self, Stranger};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, Sleep, sleep};
use tonic::transport::server::Connected;

use super::Service;
use super::metrics::Refusal;

/// Our clients ping well within this while they wait for an answer.
const IDLE: Duration = Duration::from_secs(120);
const TIME_TO_REFUSE: Duration = Duration::from_secs(3);
/// Connections past the limit that get an answer. Any more are closed at once.
const MAX_REFUSED: usize = 64;
/// Descriptors for the store, uploads and cached files.
const OTHER_DESCRIPTORS: usize = 512;

/// What a request's connection says about it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub(super) is_within_limit: bool,
    /// Where no token is asked for, this decides.
    pub(super) user: Result<(), Stranger>,
}

pub(super) struct Connection {
    socket: TcpStream,
    caller: Caller,
    deadline: Pin<Box<Sleep>>,
    service: Arc<Service>,
}

/// Raises the limit on descriptors, and gives the number of connections that it allows.
pub(super) fn make_room(connections: usize) -> usize {
    let mut limit = getrlimit(Resource::Nofile);
    let needed = connections.saturating_add(MAX_REFUSED + OTHER_DESCRIPTORS) as u64;
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(needed.min(limit.maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, limit);
    }
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(needed) as usize;
    allowed.saturating_sub(MAX_REFUSED + OTHER_DESCRIPTORS).max(connections.min(16))
}

/// The backlog holds a fleet that reconnects at once.
pub(super) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

pub(super) fn accept(
    listener: TcpListener,
    service: Arc<Service>,
) -> impl Stream<Item = io::Result<Connection>> {
    stream::unfold((listener, service), |(listener, service)| async {
        let connection = next(&listener, &service).await;
        Some((Ok(connection), (listener, service)))
    })
}

async fn next(listener: &TcpListener, service: &Arc<Service>) -> Connection {
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(cause) => {
                service.tell(format!("cannot accept a connection: {cause}"));
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (open, limit) =
            (service.metrics.connections.get() as usize, service.options.max_connections);
        if open >= limit.saturating_add(MAX_REFUSED) {
            service.refuse(Refusal::Connections, too_many(limit));
            continue;
        }
        let _ = socket.set_nodelay(true);
        service.metrics.connections.add(1);
        let user =
            if service.options.token.is_none() { peer::check_client(&socket) } else { Ok(()) };
        let caller = Caller { is_within_limit: open < limit, user };
        let deadline = Box::pin(sleep(if caller.is_within_limit { IDLE } else { TIME_TO_REFUSE }));
        return Connection { socket, caller, deadline, service: Arc::clone(service) };
    }
}

pub(super) fn too_many(limit: usize) -> String {
    format!(
        "the collector has its {limit} connections; raise its --max-connections, or add a collector"
    )
}

impl Connection {
    fn watch<T>(
        &mut self,
        cx: &mut Context<'_>,
        call: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let outcome = call(Pin::new(&mut self.socket), cx);
        if self.caller.is_within_limit && outcome.is_ready() {
            self.deadline.as_mut().reset(Instant::now() + IDLE);
        } else if self.deadline.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        outcome
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.service.metrics.connections.subtract(1);
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.watch(cx, |socket, cx| socket.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.watch(cx, |socket, cx| socket.poll_write(cx, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
