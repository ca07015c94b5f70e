//! `perfscope collector`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use perfscope_base::parse_size;
use perfscope_remote::{Collector, CollectorOptions, Token, parse_span};

use super::connection::token;
use crate::analyze::stop_on_signals;
use crate::failure::{Outcome, notice};

#[derive(clap::Args)]
pub(crate) struct CollectorArgs {
    /// [HOST:]PORT. Beyond loopback it needs a token, and TLS or --insecure
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7470", value_parser = address)]
    listen: SocketAddr,
    /// A folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "PLACE", default_value = "perfscope-store")]
    store: PathBuf,
    /// How long to keep profiles, and files after their last use
    #[arg(long, value_name = "TIME", default_value = "14d", value_parser = parse_span)]
    retain: Duration,

    /// The file that holds the token which opens everything [default: the token in PERFSCOPE_TOKEN]
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    token_file: Option<PathBuf>,
    /// A second token, which can only send
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    agent_token_file: Option<PathBuf>,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "Access")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "Access")]
    tls_key: Option<PathBuf>,
    /// Do without TLS beyond loopback, as behind a proxy that provides it
    #[arg(long, help_heading = "Access")]
    insecure: bool,

    /// An S3 server other than Amazon's
    #[arg(long, value_name = "URL", help_heading = "S3")]
    s3_endpoint: Option<String>,
    /// Use the role of this instance or pod, and not AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    #[arg(long, help_heading = "S3")]
    s3_instance_role: bool,
    /// Where uploads and cached files lie meanwhile [default: the temporary folder]
    #[arg(long, value_name = "DIR", help_heading = "S3")]
    scratch: Option<PathBuf>,

    /// The largest file to take
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = parse_size, help_heading = "Limits")]
    max_file_size: u64,
    /// Profiles from each host in a minute
    #[arg(long, value_name = "N", default_value_t = 600, help_heading = "Limits")]
    max_rate: u32,
    /// Connections at once
    #[arg(long, value_name = "N", default_value_t = 4096, help_heading = "Limits")]
    max_connections: usize,
    /// The size of the files whose symbols are kept at hand
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = parse_size, help_heading = "Limits")]
    cache_size: u64,
    /// How long an upload that broke off keeps other agents from sending that file
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_span, help_heading = "Limits")]
    upload_lease: Duration,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let mut found =
        text.to_socket_addrs().map_err(|cause| format!("{cause}; write it as HOST:PORT"))?;
    found.next().ok_or_else(|| "the name has no address".into())
}

impl CollectorArgs {
    pub(super) fn run(self) -> Outcome {
        let mut options = CollectorOptions::new(&self.store);
        (options.listen, options.retention) = (self.listen, self.retain);
        options.token = token(self.token_file.as_deref())?;
        options.agent_token = self.agent_token_file.as_deref().map(Token::read).transpose()?;
        (options.tls, options.plaintext) = (self.tls_cert.zip(self.tls_key), self.insecure);
        (options.s3_endpoint, options.s3_instance_role) = (self.s3_endpoint, self.s3_instance_role);
        (options.scratch, options.cache_bytes) = (self.scratch, self.cache_size);
        (options.max_file_bytes, options.max_connections) =
            (self.max_file_size, self.max_connections);
        (options.max_profiles_per_minute, options.upload_lease) =
            (self.max_rate, self.upload_lease);

        let (collector, stop) = (Collector::bind(options)?, Arc::default());
        stop_on_signals(&stop)?;
        notice(format!("collecting into {} at {}", self.store.display(), collector.url()));
        collector.serve(&stop, |text| notice(text))?;
        Ok(ExitCode::SUCCESS)
    }
}
