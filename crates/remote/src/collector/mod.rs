//! The collector: gRPC, debuginfod, metrics and health, all on one port.

mod connection;
mod gate;
mod ingest;
mod inquiry;
mod merge;
mod metrics;
mod options;
mod pages;
mod store;
mod symbols;
mod upload;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use perfscope_analyzers::render::printable;
use perfscope_core::{Error, ErrorKind, Result};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::{Identity, Server, ServerTlsConfig};

pub use self::merge::merge_for_fuzzing;
use self::metrics::{Metrics, Refusal};
pub use self::options::CollectorOptions;
use self::store::Store;
use crate::client::causes;
use crate::wire::MAX_PROFILE_BYTES;
use crate::wire::ingest_server::IngestServer;
use crate::wire::inquiry_server::InquiryServer;

const MAX_UPLOADS: usize = 32;
const MAX_QUERIES: usize = 4;
const MAX_PROFILES_IN_HAND: usize = 32;
const MAX_NOTICES_A_MINUTE: usize = 100;
/// How long calls in progress get to end.
const GRACE: Duration = Duration::from_secs(3);

/// A collector that has its store and its port.
pub struct Collector {
    server: Server,
    listener: TcpListener,
    address: SocketAddr,
    service: Arc<Service>,
    notices: mpsc::Receiver<String>,
    runtime: Runtime,
}

impl std::fmt::Debug for Collector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Collector").finish_non_exhaustive()
    }
}

/// What all calls share.
struct Service {
    options: CollectorOptions,
    store: Store,
    symbols: symbols::Cache,
    rates: ingest::Rates,
    metrics: Metrics,
    uploads: Semaphore,
    queries: Semaphore,
    profiles: Semaphore,
    notices: mpsc::Sender<String>,
}

impl Collector {
    /// Opens the store and the port. It raises the process's limit on open files to what the connections need.
    pub fn bind(options: CollectorOptions) -> Result<Self> {
        options.check()?;
        let mut server = Server::builder().accept_http1(true).max_concurrent_streams(16);
        if let Some((chain, key)) = &options.tls {
            let read = |path: &std::path::Path| {
                std::fs::read(path)
                    .map_err(|cause| Error::io(format!("read {}", path.display()), cause))
            };
            let tls = ServerTlsConfig::new().identity(Identity::from_pem(read(chain)?, read(key)?));
            server = server.tls_config(tls.timeout(Duration::from_secs(10))).map_err(|cause| {
                let (chain, key, cause) = (chain.display(), key.display(), causes(&cause));
                Error::input(format!(
                    "{chain} and {key} are not a certificate and its key in PEM: {cause}"
                ))
            })?;
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .max_blocking_threads(32)
            .thread_name("perfscope-serve")
            .enable_all()
            .build()
            .map_err(|cause| Error::io("start the collector's threads", cause))?;
        let store = runtime.block_on(Store::open(&options))?;
        let listening = |cause| Error::io(format!("listen on {}", options.listen), cause);
        let listener =
            runtime.block_on(async { connection::listen(options.listen) }).map_err(listening)?;
        let address = listener.local_addr().map_err(listening)?;
        let (sender, notices) = mpsc::channel(MAX_NOTICES_A_MINUTE);
        let mut service = Service {
            store,
            symbols: symbols::Cache::default(),
            rates: ingest::Rates::default(),
            metrics: Metrics::default(),
            uploads: Semaphore::new(MAX_UPLOADS),
            queries: Semaphore::new(MAX_QUERIES),
            profiles: Semaphore::new(MAX_PROFILES_IN_HAND),
            notices: sender,
            options,
        };
        let possible = connection::make_room(service.options.max_connections);
        if possible < service.options.max_connections {
            service
                .tell(format!("only {possible} connections are taken; raise `ulimit -n` for more"));
            service.options.max_connections = possible;
        }
        Ok(Self { server, listener, address, service: Arc::new(service), notices, runtime })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The URL for its clients.
    pub fn url(&self) -> String {
        let scheme = if self.service.options.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.address)
    }

    /// Serves until `stop` is set. `notice` is told of refusals and failures, each at most once a minute.
    pub fn serve(self, stop: &AtomicBool, mut notice: impl FnMut(&str)) -> Result<()> {
        let _span = tracing::info_span!("collector").entered();
        let Self { mut server, listener, service, mut notices, runtime, .. } = self;
        let ingest = IngestServer::from_arc(Arc::clone(&service))
            .max_decoding_message_size(MAX_PROFILE_BYTES);
        let router = Routes::new(ingest)
            .add_service(InquiryServer::from_arc(Arc::clone(&service)))
            .into_axum_router()
            .merge(pages::router(Arc::clone(&service)))
            .fallback(pages::not_found)
            .layer(axum::middleware::from_fn_with_state(Arc::clone(&service), gate::admit));
        let (end, ended) = oneshot::channel::<()>();
        let incoming = connection::accept(listener, Arc::clone(&service));
        let serving =
            server.add_routes(router.into()).serve_with_incoming_shutdown(incoming, async {
                let _ = ended.await;
            });
        let serving = runtime.spawn(serving);
        runtime.spawn(service.keep_tidy());
        let outcome = runtime.block_on(async {
            let (mut told, mut since) = (HashSet::new(), Instant::now());
            while !stop.load(Ordering::Relaxed) && !serving.is_finished() {
                let next = tokio::time::timeout(Duration::from_millis(100), notices.recv()).await;
                if since.elapsed() > Duration::from_secs(60) {
                    (told, since) = (HashSet::new(), Instant::now());
                }
                if let Ok(Some(text)) = next
                    && told.len() < MAX_NOTICES_A_MINUTE
                    && told.insert(text.clone())
                {
                    notice(&printable(text.as_bytes()));
                }
            }
            drop(end);
            match tokio::time::timeout(GRACE, serving).await {
                Ok(Ok(Err(cause))) => Err(causes(&cause)),
                Ok(Err(cause)) => Err(causes(&cause)),
                Ok(Ok(Ok(()))) | Err(_) => Ok(()),
            }
        });
        runtime.shutdown_timeout(GRACE);
        outcome.map_err(|cause| Error::new(ErrorKind::Io, format!("the collector failed: {cause}")))
    }
}

impl Service {
    async fn keep_tidy(self: Arc<Self>) {
        loop {
            match self.store.sweep(self.options.retention, self.options.slack()).await {
                Ok(removed) => self.metrics.expired.add(removed),
                Err(error) => drop(self.failure(error.about("retention"))),
            }
            tokio::time::sleep(self.options.slack()).await;
        }
    }

    fn tell(&self, text: String) {
        // A reader that is this far behind has more than a minute's notices waiting.
        let _ = self.notices.try_send(text);
    }

    /// Counts and tells a refusal, and gives the caller's answer.
    fn refuse(&self, why: Refusal, text: impl Into<String>) -> Status {
        let text = text.into();
        self.metrics.refused[why as usize].add(1);
        self.tell(format!("refused a call: {text}"));
        Status::new(why.code(), text)
    }

    /// The same for a failure of ours, after which the caller may try again.
    fn failure(&self, error: impl std::fmt::Display) -> Status {
        self.metrics.failures.add(1);
        self.tell(error.to_string());
        Status::unavailable(error.to_string())
    }
}
