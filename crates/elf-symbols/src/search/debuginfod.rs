//! Fetching files from debuginfod servers, set up as `debuginfod-client-config(7)` describes.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use ureq::http::{HeaderName, HeaderValue};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::elf::Elf;
use crate::notices::Notices;
use crate::{BuildId, FileKind, Notice, Store};

const DEFAULT_TIMEOUT_SECONDS: u64 = 30;
const BODY_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_HEADERS_SIZE: u64 = 64 << 10;

/// A server that is down would otherwise cost its timeout for every file.
static UNREACHABLE: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
static CLIENT: LazyLock<Client> = LazyLock::new(Client::from_environment);

/// Asks each server in turn. `words` are those of `DEBUGINFOD_URLS`: servers, and policies for the servers after them.
pub(super) fn download(
    words: &[String],
    id: BuildId,
    kind: FileKind,
    store: &Store,
    notices: &mut Notices,
) -> Option<Elf> {
    let (mut policy, mut seen) = (None, BTreeSet::new());
    for word in words {
        let server = word.trim_end_matches('/');
        if word.starts_with("ima:") {
            policy = Some(word).filter(|&word| word != "ima:ignore");
        } else if !seen.insert(server) {
        } else if let Some(policy) = policy {
            notices.add(failure(format!(
                "the debuginfod server {server} is not asked, as perfscope checks no IMA signatures and so cannot \
                 keep {policy}; to trust it without them, put ima:ignore before it in DEBUGINFOD_URLS"
            )));
        } else if let Some(found) = ask(server, id, kind, store, notices) {
            return Some(found);
        }
    }
    None
}

fn failure(text: String) -> Notice {
    Notice::new("debuginfod_failed", text)
}

fn ask(
    server: &str,
    id: BuildId,
    kind: FileKind,
    store: &Store,
    notices: &mut Notices,
) -> Option<Elf> {
    let scheme = if server.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{server}/buildid/{id}/{kind}");
    let body = match url.strip_prefix("file://") {
        Some(place) => open_local(place).transpose()?,
        None => CLIENT.get(server, &url, notices)?,
    };
    body.and_then(|body| keep(body, &url, id, store))
        .map_err(|cause| notices.add(failure(format!("cannot fetch {url}: {cause}"))))
        .ok()?;
    Elf::open(&store.find(id, kind)?).ok()
}

/// `place` is what follows `file://`.
fn open_local(place: &str) -> io::Result<Option<Box<dyn Read>>> {
    let path = place.strip_prefix("localhost").unwrap_or(place);
    if !path.starts_with('/') {
        return Err(io::Error::other("a folder of this machine is written file:///PATH"));
    }
    let path: Vec<u8> = percent_encoding::percent_decode_str(path).collect();
    // Opening a FIFO would wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match rustix::fs::open(OsStr::from_bytes(&path), flags, Mode::empty()) {
        Err(rustix::io::Errno::NOENT) => return Ok(None),
        other => File::from(other?),
    };
    match file.metadata()?.is_file() {
        true => Ok(Some(Box::new(file))),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

struct Client {
    agent: ureq::Agent,
    headers: Vec<(HeaderName, HeaderValue)>,
    /// What is wrong with the settings.
    faults: Vec<String>,
}

impl Client {
    fn from_environment() -> Self {
        let seconds = std::env::var("DEBUGINFOD_TIMEOUT")
            .ok()
            .and_then(|text| text.parse::<u32>().ok())
            .filter(|&seconds| seconds > 0);
        let timeout = Some(Duration::from_secs(seconds.map_or(DEFAULT_TIMEOUT_SECONDS, u64::from)));
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, which public debug files can do without"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut faults = Vec::new();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider)
            .root_certs(roots(&mut faults));
        let config = ureq::Agent::config_builder()
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_recv_body(Some(BODY_TIMEOUT))
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .max_idle_connections(0)
            .tls_config(tls.build());
        let file = std::env::var_os("DEBUGINFOD_HEADERS_FILE").filter(|path| !path.is_empty());
        let headers = file.map(|path| headers(path.as_ref(), &mut faults)).unwrap_or_default();
        Self { agent: config.build().new_agent(), headers, faults }
    }

    /// `None` if the server does not have the file, or cannot be reached.
    fn get(
        &self,
        server: &str,
        url: &str,
        notices: &mut Notices,
    ) -> Option<io::Result<Box<dyn Read>>> {
        let unreachable = || UNREACHABLE.lock().unwrap_or_else(PoisonError::into_inner);
        if unreachable().contains(server) {
            return None;
        }
        self.faults.iter().for_each(|fault| notices.add(failure(fault.clone())));
        let mut request = self.agent.get(url);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        match request.call() {
            Ok(response) => Some(Ok(Box::new(response.into_body().into_reader()))),
            Err(ureq::Error::StatusCode(404)) => None,
            Err(cause @ ureq::Error::StatusCode(_)) => Some(Err(cause.into_io())),
            Err(cause) => {
                unreachable().insert(server.to_owned());
                notices.add(failure(format!(
                    "the debuginfod server {server} cannot be reached, and is not asked again: {cause}"
                )));
                None
            }
        }
    }
}

/// Those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name, or else the system's, or else the built-in ones.
fn roots(faults: &mut Vec<String>) -> RootCerts {
    let found = rustls_native_certs::load_native_certs();
    let named =
        ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().find(|name| std::env::var_os(name).is_some());
    match named.filter(|_| found.certs.is_empty()) {
        Some(name) => {
            let cause = found.errors.first().map(|error| format!(": {error}")).unwrap_or_default();
            faults
                .push(format!("{name} gives no certificate, so no https server is trusted{cause}"));
        }
        None if found.certs.is_empty() => return RootCerts::WebPki,
        None => {}
    }
    found.certs.iter().map(|der| Certificate::from_der(der).to_owned()).into()
}

/// One `Name: value` a line. They hold secrets, so a fault quotes none.
fn headers(path: &Path, faults: &mut Vec<String>) -> Vec<(HeaderName, HeaderValue)> {
    let mut text = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_HEADERS_SIZE + 1).read_to_end(&mut text));
    let read = read.and_then(|size| match size as u64 > MAX_HEADERS_SIZE {
        true => Err(io::Error::other("it is larger than 64 KiB")),
        false => Ok(()),
    });
    if let Err(cause) = read {
        faults.push(format!("cannot read DEBUGINFOD_HEADERS_FILE, {}: {cause}", path.display()));
        return Vec::new();
    }
    let header = |line: &[u8]| {
        let colon = memchr::memchr(b':', line)?;
        let mut value = HeaderValue::from_bytes(line[colon + 1..].trim_ascii()).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::from_bytes(&line[..colon]).ok()?, value))
    };
    let (mut headers, mut first_bad) = (Vec::new(), None);
    for (number, line) in (1u32..).zip(text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii)) {
        match header(line) {
            Some(header) => headers.push(header),
            None if line.is_empty() => {}
            None => first_bad = first_bad.or(Some(number)),
        }
    }
    faults.extend(first_bad.map(|number| {
        format!(
            "line {number} of {} is not `Name: value`, and such lines are not sent",
            path.display()
        )
    }));
    headers
}

fn keep(body: impl Read, url: &str, id: BuildId, store: &Store) -> io::Result<()> {
    let path = store.temporary_path()?;
    let mut file = File::create_new(&path)?;
    fs::remove_file(&path)?;
    // One byte more than the store holds is enough for it to refuse the file.
    io::copy(&mut body.take(store.cap().saturating_add(1)), &mut file)?;
    let elf = Elf::from_file(&file, Path::new("the reply")).map_err(io::Error::other)?;
    if !elf.has_build_id(&id) {
        return Err(io::Error::other("the reply has another build id"));
    }
    store.add_elf(&elf, Path::new(url)).map(drop).map_err(io::Error::other)
}
