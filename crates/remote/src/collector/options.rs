//! How a collector is set up.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use perfscope_core::{Error, Result};

use crate::Token;

/// How a [`Collector`](super::Collector) is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CollectorOptions {
    /// A folder, or `s3://BUCKET/PREFIX`.
    pub store: PathBuf,
    /// By default port 7470 of loopback. Any other interface needs a `token`, and `tls` or `plaintext`.
    pub listen: SocketAddr,
    /// Opens everything. Without one, only root and the collector's own user are served.
    pub token: Option<Token>,
    /// Lets an agent send, and nobody read or start tasks.
    pub agent_token: Option<Token>,
    /// The PEM files of the certificate chain and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Do without TLS beyond loopback, as behind a proxy that provides it.
    pub plaintext: bool,
    /// The URL of an S3 server other than Amazon's.
    pub s3_endpoint: Option<String>,
    /// Ask the cloud for the credentials of this instance or pod, in place of keys from the environment.
    pub s3_instance_role: bool,
    /// With S3, where uploads and cached files lie meanwhile. By default the temporary folder.
    pub scratch: Option<PathBuf>,
    /// How long profiles are kept, and files after their last use. By default 14 days.
    pub retention: Duration,
    /// How long an agent that has gone silent keeps others from uploading its file. By default 30 s.
    pub upload_lease: Duration,
    /// The largest file that is taken. By default 4 GiB.
    pub max_file_bytes: u64,
    /// The size of the files whose symbols are kept at hand. By default 2 GiB.
    pub cache_bytes: u64,
    /// Connections at once. By default 4,096.
    pub max_connections: usize,
    /// Profiles from each host in a minute. By default 600.
    pub max_profiles_per_minute: u32,
}

impl CollectorOptions {
    /// The defaults, for a store.
    pub fn new(store: impl Into<PathBuf>) -> Self {
        Self {
            store: store.into(),
            listen: (Ipv4Addr::LOCALHOST, 7470).into(),
            token: None,
            agent_token: None,
            tls: None,
            plaintext: false,
            s3_endpoint: None,
            s3_instance_role: false,
            scratch: None,
            retention: Duration::from_secs(14 * 24 * 3600),
            upload_lease: Duration::from_secs(30),
            max_file_bytes: 4 << 30,
            cache_bytes: 2 << 30,
            max_connections: 4096,
            max_profiles_per_minute: 600,
        }
    }

    /// Says what is wrong with these options, without touching the store or the network.
    pub fn check(&self) -> Result<()> {
        let (address, second) = (self.listen, Duration::from_secs(1));
        let is_exposed = !address.ip().to_canonical().is_loopback();
        let is_shared = |(all, agent): (&Token, &Token)| all.is_in(agent.header().as_bytes());
        Err(Error::usage(if is_exposed && self.token.is_none() {
            format!("{address} can be reached from other machines, so it needs --token-file")
        } else if is_exposed && self.tls.is_none() && !self.plaintext {
            format!(
                "{address} can be reached from other machines, so it needs --tls-cert and --tls-key, \
                 or --insecure to do without TLS"
            )
        } else if self.tls.is_some() && self.plaintext {
            "--insecure means no TLS, so it cannot go with --tls-cert".into()
        } else if self.agent_token.is_some() && self.token.is_none() {
            "--agent-token-file needs --token-file too, or nobody could read".into()
        } else if self.token.as_ref().zip(self.agent_token.as_ref()).is_some_and(is_shared) {
            "the agents' token is the same as the other, and would open everything".into()
        } else if self.retention < second || self.upload_lease < second {
            "--retain and --upload-lease must be 1s or more".into()
        } else if self.max_connections == 0
            || self.max_profiles_per_minute == 0
            || self.max_file_bytes == 0
        {
            "a limit of 0 would refuse everything".into()
        } else {
            return Ok(());
        }))
    }

    /// How late a file's use may be noted, and how often old things are looked for.
    pub(super) fn slack(&self) -> Duration {
        (self.retention / 4).min(Duration::from_secs(3600))
    }
}
