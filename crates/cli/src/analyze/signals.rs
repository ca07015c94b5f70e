//! Signals that end a run.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const ENDING: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];
/// `timeout` and some shells send one request as two signals.
const PATIENCE: Duration = Duration::from_secs(1);

/// Sets `flag` on the signals that ask a run to end with its report. One that insists later ends it at once.
pub(crate) fn stop_on_signals(flag: &Arc<AtomicBool>) -> io::Result<()> {
    static WATCHING: Once = Once::new();
    for signal in ENDING {
        signal_hook::flag::register(signal, Arc::clone(flag))?;
    }
    let mut outcome = Ok(());
    WATCHING.call_once(|| outcome = obey_insistence());
    outcome
}

fn obey_insistence() -> io::Result<()> {
    let mut signals = Signals::new(ENDING)?;
    let watch = move || {
        let mut first = None;
        for signal in signals.forever() {
            if first.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        }
    };
    std::thread::Builder::new().name("perfscope-sig".into()).spawn(watch).map(drop)
}
