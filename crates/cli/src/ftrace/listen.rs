//! `ftrace listen`.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use perfscope_tracefs::ftrace::receive;

use super::record::{FileKind, stop_flag};
use crate::failure::{Failure, Outcome, notice};

const MAX_SENDERS: usize = 64;

#[derive(clap::Args)]
pub(crate) struct Listen {
    /// The port; 0 picks a free one
    #[arg(short, long)]
    port: u16,
    /// The address to listen on. Whoever can reach it can send files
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
}

impl Listen {
    pub(super) fn run(self) -> Outcome {
        let (version, stop) = (self.kind.version()?, stop_flag()?);
        if !self.directory.is_dir() {
            return Err(Failure::new(format!("{} is not a folder", self.directory.display())));
        }
        let listener = TcpListener::bind((self.bind, self.port)).map_err(|cause| {
            Failure::new(format!("cannot listen on {} port {}: {cause}", self.bind, self.port))
        })?;
        listener.set_nonblocking(true)?;
        notice(format!("listening on {}", listener.local_addr()?));
        std::thread::scope(|scope| {
            let mut senders: Vec<(Arc<TcpStream>, ScopedJoinHandle<'_, ()>)> = Vec::new();
            while !stop.load(Ordering::Relaxed) {
                senders.retain(|(_, thread)| !thread.is_finished());
                match listener.accept() {
                    Ok((_, peer)) if senders.len() == MAX_SENDERS => {
                        notice(format!("{peer}: refused, as {MAX_SENDERS} are sending"))
                    }
                    Ok((connection, peer)) => {
                        let path = self.directory.join(format!(
                            "{}.{}.{}.dat",
                            self.output,
                            peer.ip(),
                            peer.port()
                        ));
                        let connection = Arc::new(connection);
                        let shared = connection.clone();
                        let max_bytes = u64::from(self.max_size) << 20;
                        let thread = scope.spawn(move || {
                            match receive(&shared, &path, version, max_bytes) {
                                Ok(bytes) => notice(format!(
                                    "saved {} KiB of events to {}",
                                    bytes / 1024,
                                    path.display()
                                )),
                                Err(error) => notice(format!("{peer}: {error}")),
                            }
                        });
                        senders.push((connection, thread));
                    }
                    Err(cause) => {
                        if cause.kind() != ErrorKind::WouldBlock {
                            notice(format!("cannot accept a sender: {cause}"));
                        }
                        std::thread::sleep(Duration::from_millis(50));
                    }
                }
            }
            // One that is already closed needs no more.
            senders.iter().for_each(|(connection, _)| drop(connection.shutdown(Shutdown::Read)));
        });
        Ok(ExitCode::SUCCESS)
    }
}
