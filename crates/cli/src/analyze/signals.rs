//! Signals that end a run.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// `timeout` and some shells send one request as two signals.
const PATIENCE: Duration = Duration::from_secs(1);

/// Sets `flag` on the signals that ask a run to end with its report. One that insists later ends it at once.
pub(crate) fn stop_on_signals(flag: &Arc<AtomicBool>) -> io::Result<()> {
    static WATCHING: Once = Once::new();
    let ending = if is_under_nohup() { &[SIGINT, SIGTERM][..] } else { &[SIGINT, SIGTERM, SIGHUP] };
    for &signal in ending {
        signal_hook::flag::register(signal, Arc::clone(flag))?;
    }
    let mut outcome = Ok(());
    WATCHING.call_once(|| outcome = obey_insistence(ending));
    outcome
}

/// Whether SIGHUP is ignored. It stops being so once a handler is set.
pub(crate) fn is_under_nohup() -> bool {
    perfscope_base::proc::own_status().is_ok_and(|status| status.sigign >> (SIGHUP - 1) & 1 != 0)
}

/// Ends the process as the signal would have, but with the terminal in order.
pub(crate) fn die_of(signal: i32) {
    crate::terminal::give_back();
    let _ = signal_hook::low_level::emulate_default_handler(signal);
}

fn obey_insistence(ending: &[i32]) -> io::Result<()> {
    let mut signals = Signals::new(ending)?;
    let watch = move || {
        let mut first = None;
        for signal in signals.forever() {
            if first.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                die_of(signal);
            }
        }
    };
    std::thread::Builder::new().name("perfscope-sig".into()).spawn(watch).map(drop)
}
