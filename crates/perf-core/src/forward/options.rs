//! Who may connect, and how long a peer is waited for.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use perfscope_base::peer::Stranger;

use super::wire::MAX_REQUEST;
use crate::{Error, Result};

/// Options for both ends of a link.
///
/// On loopback, root and a listener's own user need none. Other users need a token. Any other address needs a token,
/// and TLS or [`plaintext`](Self::plaintext).
#[derive(Clone)]
#[must_use]
pub struct LinkOptions {
    pub(super) token: Vec<u8>,
    pub(super) identity: Option<(PathBuf, PathBuf)>,
    pub(super) authority: Option<PathBuf>,
    plaintext: bool,
    pub(super) waits: bool,
    pub(super) patience_ns: u64,
    stop: Arc<AtomicBool>,
}

impl Default for LinkOptions {
    fn default() -> Self {
        Self {
            token: Vec::new(),
            identity: None,
            authority: None,
            plaintext: false,
            waits: false,
            patience_ns: 1_000_000_000,
            stop: Arc::default(),
        }
    }
}

/// It leaves the token out.
impl fmt::Debug for LinkOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LinkOptions").field("plaintext", &self.plaintext).finish_non_exhaustive()
    }
}

impl LinkOptions {
    /// The secret that a pusher asks for and a puller gives.
    pub fn token(self, token: impl Into<Vec<u8>>) -> Self {
        Self { token: token.into(), ..self }
    }

    /// Pushes over TLS, with a certificate chain and its key in PEM files. It needs the feature `tls`.
    pub fn tls_identity(self, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { identity: Some((chain.into(), key.into())), ..self }
    }

    /// Pulls over TLS, trusting the certificates of a PEM file. It needs the feature `tls`.
    pub fn tls_authority(self, certificates: impl Into<PathBuf>) -> Self {
        Self { authority: Some(certificates.into()), ..self }
    }

    /// Lets the token and the events cross a network unencrypted.
    pub fn plaintext(self, plaintext: bool) -> Self {
        Self { plaintext, ..self }
    }

    /// Waits for the other end without limit: a pusher for its first puller, and a puller for its pusher.
    pub fn wait(self, waits: bool) -> Self {
        Self { waits, ..self }
    }

    /// How far a peer may fall behind before its events are counted as lost. By default one second.
    pub fn patience_ns(self, patience_ns: u64) -> Self {
        Self { patience_ns, ..self }
    }

    /// Ends any wait once another thread or a signal sets this.
    pub fn stop_flag(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    pub(super) fn check_token(&self) -> Result<()> {
        match self.token.len() > MAX_REQUEST / 4 {
            true => Err(Error::usage("the token is longer than 1024 bytes")),
            false => Ok(()),
        }
    }

    /// Whether a caller may come in: by its token if we ask for one, or else by its user.
    pub(super) fn admit(&self, token: &[u8], user: Result<(), Stranger>) -> Result<(), String> {
        if self.token.is_empty() {
            return user.map_err(|stranger| {
                format!(
                    "the connection is from {stranger}, and only root and the listener's own user \
                     need no token; give both ends --forward-token-file"
                )
            });
        }
        // It takes the same time wherever the tokens differ.
        let pairs = self.token.iter().zip(token);
        let difference =
            pairs.fold(0, |bits, (ours, theirs)| std::hint::black_box(bits | ours ^ theirs));
        match difference == 0 && token.len() == self.token.len() {
            true => Ok(()),
            false => Err("the token is wrong or missing".into()),
        }
    }

    /// `tls_options` names what would turn TLS on at this end.
    pub(super) fn check_addresses(
        &self,
        addresses: &[SocketAddr],
        has_tls: bool,
        tls_options: &str,
    ) -> Result<()> {
        if addresses.iter().all(|address| address.ip().to_canonical().is_loopback()) {
            Ok(())
        } else if self.token.is_empty() {
            Err(Error::usage(
                "an address other than loopback needs a token: give both ends --forward-token-file",
            ))
        } else if !has_tls && !self.plaintext {
            Err(Error::usage(format!(
                "an address other than loopback needs TLS: give {tls_options}, or \
                 --forward-plaintext to send the token and the events unencrypted"
            )))
        } else {
            Ok(())
        }
    }
}
