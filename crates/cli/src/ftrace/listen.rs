//! `ftrace listen`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_base::files::Place;
use perfscope_core::Error;
use perfscope_core::forward::{Inbox, Transfer};
use perfscope_tracefs::ftrace::receive;

use super::record::{FileKind, stop_flag};
use crate::analyze::forwarding::{Identity, Secret};
use crate::failure::{Outcome, notice};

#[derive(clap::Args)]
pub(crate) struct Listen {
    /// The port; 0 picks a free one
    #[arg(short, long)]
    port: u16,
    /// The address to listen on. Beyond loopback it needs a token, and TLS or --forward-plaintext
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST.into())]
    bind: IpAddr,
    /// The folder to write in
    #[arg(short, long, default_value = ".")]
    directory: PathBuf,
    /// Files are named NAME.ADDRESS.PORT.dat, after the sender
    #[arg(short, long, value_name = "NAME", default_value = "trace")]
    output: String,
    #[command(flatten)]
    kind: FileKind,
    /// Refuse a recording larger than this
    #[arg(long, value_name = "MIB", default_value_t = 16384)]
    max_size: u32,
    #[command(flatten)]
    secret: Secret,
    #[command(flatten)]
    identity: Identity,
}

impl Listen {
    pub(super) fn run(self) -> Outcome {
        let version = self.kind.version()?;
        Place::of(self.directory.join(format!("{}.dat", self.output)))
            .and_then(|place| place.scratch())
            .map_err(|cause| Error::io(format!("write in {}", self.directory.display()), cause))?;
        let options = self.identity.apply(self.secret.options()?).stop_flag(stop_flag()?);
        let inbox = Inbox::open((self.bind, self.port).into(), &options)?;
        notice(format!("listening on {}", inbox.address()));
        let save = |transfer: &mut Transfer, sender: SocketAddr| {
            let name = format!("{}.{}.{}.dat", self.output, sender.ip(), sender.port());
            let path = self.directory.join(name);
            receive(transfer, &path, version, u64::from(self.max_size) << 20).map(|bytes| {
                notice(format!("saved {} KiB of events to {}", bytes / 1024, path.display()));
            })
        };
        inbox.serve(save, |refusal| notice(refusal));
        Ok(ExitCode::SUCCESS)
    }
}
