//! The libraries' spans and debug events, on stderr.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::failure::Failure;

/// Shows what `RUST_LOG` names. A value that we cannot read may be meant for a launched command.
pub(crate) fn show_as_asked() -> Result<(), Failure> {
    let Ok(text) = std::env::var("RUST_LOG") else { return Ok(()) };
    match text.parse() {
        Ok(targets) if !text.is_empty() => show(targets),
        Err(cause) if text.contains("perfscope") => {
            return Err(Failure::usage(format!("RUST_LOG: {cause}; try perfscope=debug")));
        }
        _ => {}
    }
    Ok(())
}

/// Shows the steps of a run for `-v`, and their details for `-vv`, unless `RUST_LOG` has chosen.
pub(crate) fn show_for(verbosity: u8) {
    if verbosity > 0 {
        let level = if verbosity == 1 { LevelFilter::INFO } else { LevelFilter::DEBUG };
        show(Targets::new().with_target("perfscope", level));
    }
}

fn show(targets: Targets) {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let lines = lines.with_timer(tracing_subscriber::fmt::time::uptime());
    // The first choice stands.
    let _ = tracing_subscriber::registry().with(lines).with(targets).try_init();
}
