//! The options of the links that `push=`, `pull=` and `ftrace listen` make.

use std::path::PathBuf;

use perfscope_analyzers::Needs;
use perfscope_core::Error;
use perfscope_core::forward::{Endpoint, LinkOptions};

use crate::failure::Failure;
use crate::values::milliseconds;

const HEADING: &str = "Links to other hosts";

#[derive(clap::Args, Default)]
pub(super) struct ForwardOptions {
    /// Wait for the other end without limit: for the first puller, or for the pusher
    #[arg(long, help_heading = HEADING)]
    forward_wait: bool,
    /// How far a peer may fall behind before its events count as lost (a bare number is milliseconds) [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = milliseconds, help_heading = HEADING)]
    forward_lag: Option<u64>,
    #[command(flatten)]
    secret: Secret,
    #[command(flatten)]
    identity: Identity,
    #[command(flatten)]
    authority: Authority,
}

/// What both ends of a link take.
#[derive(clap::Args, Default, PartialEq)]
pub(crate) struct Secret {
    /// A file with the secret that both ends share
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    forward_token_file: Option<PathBuf>,
    /// Allow an address other than loopback without TLS
    #[arg(long, help_heading = HEADING)]
    forward_plaintext: bool,
}

impl Secret {
    pub(crate) fn options(&self) -> Result<LinkOptions, Failure> {
        let options = LinkOptions::default().plaintext(self.forward_plaintext);
        let Some(path) = &self.forward_token_file else { return Ok(options) };
        let text = std::fs::read(path)
            .map_err(|cause| Error::io(format!("read {}", path.display()), cause))?;
        match text.trim_ascii() {
            [] => Err(Failure::usage(format!("{} holds no token", path.display()))),
            token => Ok(options.token(token)),
        }
    }
}

/// What the end that listens takes.
#[derive(clap::Args, Default)]
pub(crate) struct Identity {
    /// Listen over TLS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "forward_key", help_heading = HEADING)]
    forward_cert: Option<PathBuf>,
    /// The PEM key of --forward-cert
    #[arg(long, value_name = "FILE", requires = "forward_cert", help_heading = HEADING)]
    forward_key: Option<PathBuf>,
}

impl Identity {
    pub(crate) fn apply(&self, options: LinkOptions) -> LinkOptions {
        let files = self.forward_cert.iter().zip(&self.forward_key);
        files.fold(options, |options, (chain, key)| options.tls_identity(chain, key))
    }
}

/// What the end that connects takes.
#[derive(clap::Args, Default, PartialEq)]
pub(crate) struct Authority {
    /// Connect over TLS, trusting these PEM certificates
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    forward_ca: Option<PathBuf>,
}

impl Authority {
    pub(crate) fn apply(&self, options: LinkOptions) -> LinkOptions {
        self.forward_ca.iter().fold(options, LinkOptions::tls_authority)
    }
}

impl ForwardOptions {
    /// The options, unless one of them applies to none of the run's links.
    pub(super) fn link(&self, needs: &Needs) -> Result<LinkOptions, Failure> {
        let pushes = needs.pushes();
        let pulls: Vec<_> = needs.pulls().into_iter().map(|pull| pull.endpoint()).collect();
        let has_tcp = |endpoints: &[&Endpoint]| endpoints.iter().any(|endpoint| endpoint.is_tcp());
        let has_link = pushes.iter().chain(&pulls).any(|endpoint| endpoint.file().is_none());
        let (link, tcp) = (
            "push= or pull= and a port or socket; write \"unix:PATH\" for a socket that is not there yet",
            has_tcp(&pushes) || has_tcp(&pulls),
        );
        for (is_given, option, applies, needed) in [
            (self.forward_wait, "wait", has_link, link),
            (self.secret.forward_token_file.is_some(), "token-file", has_link, link),
            (self.forward_lag.is_some(), "lag", !pulls.is_empty(), "pull="),
            (self.identity.forward_cert.is_some(), "cert", has_tcp(&pushes), "push=[HOST:]PORT"),
            (self.authority.forward_ca.is_some(), "ca", has_tcp(&pulls), "pull=[HOST:]PORT"),
            (self.secret.forward_plaintext, "plaintext", tcp, "push= or pull= and HOST:PORT"),
        ] {
            if is_given && !applies {
                return Err(Failure::usage(format!(
                    "--forward-{option} needs an event with {needed}"
                )));
            }
        }
        let options = self.secret.options()?.wait(self.forward_wait);
        let options = self.authority.apply(self.identity.apply(options));
        Ok(self.forward_lag.into_iter().fold(options, LinkOptions::patience_ns))
    }
}
