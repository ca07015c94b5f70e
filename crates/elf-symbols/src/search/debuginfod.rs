//! Fetching files from debuginfod servers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::elf::Elf;
use crate::notices::Notices;
use crate::{BuildId, FileKind, Notice, Store};

const DEFAULT_TIMEOUT_SECONDS: u64 = 30;
const BODY_TIMEOUT: Duration = Duration::from_secs(600);

/// A server that is down would otherwise cost its timeout for every file.
static UNREACHABLE: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub(super) fn download(
    server: &str,
    id: BuildId,
    kind: FileKind,
    store: &Store,
    notices: &mut Notices,
) -> Option<Elf> {
    let unreachable = || UNREACHABLE.lock().unwrap_or_else(PoisonError::into_inner);
    if unreachable().contains(server) {
        return None;
    }
    let seconds = std::env::var("DEBUGINFOD_TIMEOUT")
        .ok()
        .and_then(|text| text.parse::<u32>().ok())
        .filter(|&seconds| seconds > 0);
    let timeout = Some(Duration::from_secs(seconds.map_or(DEFAULT_TIMEOUT_SECONDS, u64::from)));
    let config = ureq::Agent::config_builder()
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_recv_response(timeout);
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, which public debug files can do without"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(provider).build();
    let agent = config.tls_config(tls).timeout_recv_body(Some(BODY_TIMEOUT)).build().new_agent();
    let url = format!("{}/buildid/{id}/{kind}", server.trim_end_matches('/'));
    let outcome = match agent.get(&url).call() {
        Ok(response) => keep(response.into_body().into_reader(), &url, id, store),
        Err(ureq::Error::StatusCode(404)) => return None,
        Err(cause @ ureq::Error::StatusCode(_)) => Err(cause.into_io()),
        Err(cause) => {
            unreachable().insert(server.to_owned());
            notices.add(Notice::new("debuginfod_failed", format!(
                "the debuginfod server {server} cannot be reached, and is not asked again: {cause}"
            )));
            return None;
        }
    };
    outcome
        .map_err(|cause| {
            notices.add(Notice::new("debuginfod_failed", format!("cannot fetch {url}: {cause}")))
        })
        .ok()?;
    Elf::open(&store.find(id, kind)?).ok()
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
