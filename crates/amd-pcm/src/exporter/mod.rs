//! The parts of a Prometheus exporter: a [`Supervisor`] fills a [`Latest`](crate::Latest), and a [`Server`] shows it.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use perfscope_amd_pcm::Latest;
//! use perfscope_amd_pcm::exporter::{Server, Supervisor, Tool};
//!
//! let latest = Latest::new(Duration::from_secs(15));
//! let server = Server::bind("127.0.0.1:9836")?;
//! let _supervisor = Supervisor::start(Tool::new("AMDuProfPcm"), latest.clone(), |notice| eprintln!("{notice:?}"))?;
//! server.serve(&latest, &Default::default())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod child;
mod server;
mod supervisor;
mod tool;

pub use server::Server;
pub use supervisor::{Notice, StartError, Supervisor};
pub use tool::{Tool, UnclosedQuote};

/// The longest that the supervisor sleeps before it looks at its flag to stop.
const TICK: rustix::event::Timespec = rustix::event::Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
