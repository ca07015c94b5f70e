//! One connection to a collector, made when first needed and again after a failure.

use std::io;
use std::net::ToSocketAddrs;
use std::time::Duration;

use futures_util::Stream;
use hyper_util::rt::TokioIo;
use perfscope_base::peer;
use tokio::net::TcpStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint, Uri};
use tonic::{Request, Response, Status};

use crate::wire::ingest_client::IngestClient;
use crate::wire::inquiry_client::InquiryClient;
use crate::wire::{ElfFile, FileAnswer, FileQuestion, Host, PackedProfile, TaskList};

pub(super) const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REPLY_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub(crate) struct Link {
    channel: Channel,
    authorization: Option<AsciiMetadataValue>,
}

async fn in_time<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    let answer = tokio::time::timeout(PATIENCE, call).await;
    answer
        .map_err(|_| Status::deadline_exceeded("no answer within 20 s"))?
        .map(Response::into_inner)
}

async fn connect_to_own(uri: Uri) -> io::Result<TokioIo<TcpStream>> {
    let connect = move || {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let addresses: Vec<_> = (host, uri.port_u16().unwrap_or(80)).to_socket_addrs()?.collect();
        let socket = peer::connect_to_own(&addresses, CONNECT_PATIENCE)?;
        socket.set_nodelay(true).and_then(|()| socket.set_nonblocking(true)).map(|()| socket)
    };
    TcpStream::from_std(tokio::task::spawn_blocking(connect).await??).map(TokioIo::new)
}

impl Link {
    /// It must be called within a runtime. One that `is_wary` talks to no other user's listener on loopback.
    pub(super) fn new(
        endpoint: &Endpoint,
        authorization: Option<AsciiMetadataValue>,
        is_wary: bool,
    ) -> Self {
        let channel = match is_wary {
            true => endpoint.connect_with_connector_lazy(tower::service_fn(connect_to_own)),
            false => endpoint.connect_lazy(),
        };
        Self { channel, authorization }
    }

    pub(super) fn authorization(&self) -> Option<AsciiMetadataValue> {
        self.authorization.clone()
    }

    pub(super) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(value) = self.authorization() {
            request.metadata_mut().insert("authorization", value);
        }
        request
    }

    pub(super) fn inquiry(&self) -> InquiryClient<Channel> {
        InquiryClient::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    fn ingest(&self) -> IngestClient<Channel> {
        IngestClient::new(self.channel.clone())
    }

    pub(crate) async fn heartbeat(&self, host: Host) -> Result<TaskList, Status> {
        in_time(self.ingest().heartbeat(self.request(host))).await
    }

    pub(crate) async fn put_profile(&self, zstd: Vec<u8>) -> Result<(), Status> {
        in_time(self.ingest().put_profile(self.request(PackedProfile { zstd }))).await.map(drop)
    }

    pub(crate) async fn find_missing(&self, question: FileQuestion) -> Result<FileAnswer, Status> {
        let asked = question.files.len();
        let answer = in_time(self.ingest().find_missing(self.request(question))).await?;
        if answer.states.len() != asked {
            return Err(Status::internal("its answer on missing files does not fit the question"));
        }
        Ok(answer)
    }

    /// It may take any time, as long as the collector answers pings.
    pub(crate) async fn upload(
        &self,
        chunks: impl Stream<Item = ElfFile> + Send + 'static,
    ) -> Result<(), Status> {
        self.ingest().upload(self.request(chunks)).await.map(drop)
    }
}
