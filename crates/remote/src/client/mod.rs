//! Talks to a collector.

mod link;
mod merged;
mod query;
mod survey;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use perfscope_analyzers::render::printable;
use perfscope_analyzers::report::{Report, Table};
use perfscope_analyzers::samples::{Annotate, CodeLine};
use perfscope_base::peer::stranger_behind;
use perfscope_core::{Error, ErrorKind, Result};
use tokio::runtime::Runtime;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Response, Status};

pub(crate) use self::link::Link;
pub use self::merged::Merged;
pub use self::query::Query;
use crate::wire::{self, CodeAddress, Empty};
use crate::{Task, Token};

/// The way to a collector. Nothing is connected before the first call.
pub struct Client {
    url: String,
    endpoint: Endpoint,
    is_wary: bool,
    pub(crate) link: Link,
    runtime: Runtime,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

/// The options of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    url: String,
    token: Option<Token>,
    authority: Option<PathBuf>,
    plaintext: bool,
}

impl ClientBuilder {
    /// The token that the collector asks for.
    pub fn token(self, token: impl Into<Option<Token>>) -> Self {
        Self { token: token.into(), ..self }
    }

    /// Trusts the certificates in this PEM file, and not the public authorities.
    pub fn tls_authority(self, file: impl Into<Option<PathBuf>>) -> Self {
        Self { authority: file.into(), ..self }
    }

    /// Allows `http://` beyond loopback, where others may read the token and the binaries.
    pub fn plaintext(self, plaintext: bool) -> Self {
        Self { plaintext, ..self }
    }

    /// Checks the options.
    pub fn build(self) -> Result<Client> {
        let url = &self.url;
        let misspelt = || {
            Error::usage(format!("'{url}' is not a collector's URL: write it as https://HOST:PORT"))
        };
        let endpoint = Endpoint::from_shared(url.clone()).map_err(|_| misspelt())?;
        let uri = endpoint.uri().clone();
        let host = uri
            .host()
            .filter(|host| !host.is_empty())
            .ok_or_else(misspelt)?
            .trim_matches(['[', ']']);
        let has_user = uri.authority().is_some_and(|authority| authority.as_str().contains('@'));
        if uri.path() != "/" || uri.query().is_some() || has_user {
            return Err(misspelt());
        }
        let is_local = host == "localhost"
            || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback());
        let endpoint = match uri.scheme_str() {
            Some("https") if self.plaintext => {
                return Err(Error::usage(
                    "--insecure allows http://, and never skips the check of a certificate; see --tls-ca",
                ));
            }
            Some("https") => self.secure(endpoint, host)?,
            Some("http") if self.authority.is_some() => {
                return Err(Error::usage("--tls-ca needs a URL that starts with https://"));
            }
            Some("http") if is_local || self.plaintext => endpoint,
            Some("http") => {
                return Err(Error::usage(format!(
                    "{url} would carry the token and the binaries unencrypted; use https://, or add --insecure"
                )));
            }
            _ => return Err(misspelt()),
        };
        let endpoint = endpoint
            .connect_timeout(link::CONNECT_PATIENCE)
            .http2_keep_alive_interval(Duration::from_secs(15))
            .keep_alive_timeout(Duration::from_secs(20));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("perfscope-link")
            .enable_all()
            .build()
            .map_err(|cause| Error::io("start a thread", cause))?;
        let authorization = self.token.as_ref().and_then(|token| token.header().parse().ok());
        let link = runtime.block_on(async { Link::new(&endpoint, authorization, false) });
        Ok(Client { url: self.url, endpoint, is_wary: false, link, runtime })
    }

    fn secure(&self, endpoint: Endpoint, host: &str) -> Result<Endpoint> {
        let tls = ClientTlsConfig::new().domain_name(host).timeout(Duration::from_secs(10));
        let tls = match &self.authority {
            Some(file) => {
                let name = file.display();
                let pem = std::fs::read(file)
                    .map_err(|cause| Error::io(format!("read {name}"), cause))?;
                if !String::from_utf8_lossy(&pem).contains("BEGIN CERTIFICATE") {
                    return Err(Error::input(format!("{name} holds no certificate in PEM")));
                }
                tls.ca_certificate(Certificate::from_pem(pem))
            }
            None => tls.with_webpki_roots(),
        };
        endpoint
            .tls_config(tls)
            .map_err(|cause| Error::input(format!("cannot set up TLS: {}", causes(&cause))))
    }
}

impl Client {
    /// For the collector at `https://HOST:PORT`, or `http://` on loopback.
    pub fn builder(url: impl Into<String>) -> ClientBuilder {
        ClientBuilder { url: url.into(), token: None, authority: None, plaintext: false }
    }

    /// The collector's URL.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Merges and names the profiles that `query` selects.
    pub fn merge(&self, query: &Query) -> Result<Merged> {
        tracing::debug!(collector = self.url(), ?query, "asking for a merge");
        Merged::new(self.ask(self.link.inquiry().merge(self.link.request(query.to_wire()?)))?)
    }

    /// Lists the hot functions of `merged`, which the collector disassembles.
    pub fn annotate(&self, merged: &Merged, annotate: &mut Annotate) -> Result<Report> {
        let mut failure = None;
        let events = merged.hot_events(annotate.filter())?;
        let report = annotate.report(events, |build_id, address| {
            if build_id.is_empty() {
                return Err(
                    "kernel and JIT code has no file, so these are offsets in the function".into(),
                );
            }
            let request = self.link.request(CodeAddress { build_id: (*build_id).into(), address });
            let listing =
                self.wait(self.link.inquiry().disassemble(request)).map_err(|status| {
                    failure = failure
                        .take()
                        .or((status.code() != Code::NotFound).then(|| self.error(&status)));
                    status.message().to_owned()
                })?;
            let line = |wire::Instruction { address, size, text, file, line }| {
                CodeLine::new(address, size.into(), text, (line > 0).then_some((file, line)))
            };
            Ok(listing.into_inner().instructions.into_iter().map(line).collect())
        });
        failure.map_or(report, Err)
    }

    /// Starts a task, and gives its id. Agents learn of it with their next heartbeat.
    pub fn start_task(&self, task: &Task) -> Result<String> {
        let task = task.to_wire();
        Task::from_wire(&task).map_err(Error::usage)?;
        Ok(printable(
            self.ask(self.link.inquiry().start_task(self.link.request(task)))?.id.as_bytes(),
        ))
    }

    /// Ends a task early. Its profiles stay.
    pub fn stop_task(&self, id: &str) -> Result<()> {
        let task = wire::Task { id: id.into(), ..wire::Task::default() };
        self.ask(self.link.inquiry().stop_task(self.link.request(task))).map(drop)
    }

    /// The table `task`, oldest first, with a note for each failure on a host.
    pub fn tasks(&self) -> Result<Table> {
        self.ask(self.link.inquiry().survey(self.link.request(Empty {})))
            .map(|fleet| survey::tasks(&fleet))
    }

    /// The table `host`: the agents that have registered.
    pub fn hosts(&self) -> Result<Table> {
        self.ask(self.link.inquiry().survey(self.link.request(Empty {}))).map(survey::hosts)
    }

    pub(crate) fn wait<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }

    fn ask<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
        self.wait(call).map(Response::into_inner).map_err(|status| self.error(&status))
    }

    /// A connection of its own. It must be made within [`wait`](Self::wait).
    pub(crate) fn another_link(&self) -> Link {
        Link::new(&self.endpoint, self.link.authorization(), self.is_wary)
    }

    /// One that hands nothing to another user's listener on loopback, unless a token or a certificate says so.
    pub(crate) fn wary(mut self) -> Self {
        self.is_wary =
            self.link.authorization().is_none() && self.endpoint.uri().scheme_str() == Some("http");
        self.link = self.wait(async { self.another_link() });
        self
    }

    pub(crate) fn error(&self, status: &Status) -> Error {
        let url = &self.url;
        if let Some(stranger) = stranger_behind(status) {
            let text = format!(
                "what listens at {url} belongs to {stranger}; to send to it, give it and the agent --token-file"
            );
            return Error::new(ErrorKind::Permission, text);
        }
        let Some(cause) = std::error::Error::source(status) else {
            let kind = match status.code() {
                Code::Unauthenticated => ErrorKind::Permission,
                Code::InvalidArgument | Code::OutOfRange | Code::NotFound => ErrorKind::Input,
                _ => ErrorKind::Io,
            };
            return Error::new(kind, format!("{url}: {}", printable(status.message().as_bytes())));
        };
        let cause = printable(causes(cause).as_bytes());
        let fix = match () {
            () if cause.contains("certificate") => "--tls-ca names the authority to trust",
            () if cause.contains("refused") => "is a collector running there?",
            () => "check that it is a collector, and whether it uses https://",
        };
        Error::new(ErrorKind::Io, format!("cannot reach {url}: {cause}; {fix}"))
    }
}

/// The innermost cause, as those around it only name layers.
pub(crate) fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Building connects to nothing.
    #[test]
    fn plain_text_beyond_loopback_must_be_asked_for() {
        let error = Client::builder("http://collector.invalid:7470").build().err().unwrap();
        assert!(error.to_string().contains("add --insecure"), "{error}");
        for url in ["http://localhost:7470", "http://[::1]:7470/"] {
            assert!(Client::builder(url).build().is_ok(), "{url}");
        }
    }
}
