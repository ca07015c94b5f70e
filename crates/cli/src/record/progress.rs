//! A progress bar for long reads.

use std::io::{self, IsTerminal};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use perfscope_core::recording::Recording;
use perfscope_core::{Catalog, Progress, Result, Sink, Source};

/// A read that is over sooner shows no bar.
const DELAY: Duration = Duration::from_millis(400);
/// The bar comes back only once the terminal has been left alone for this long.
const QUIET: Duration = Duration::from_secs(1);

/// The bar, and when it may next be drawn. There is one terminal, so there is one of these.
static SHOWN: Mutex<(Option<ProgressBar>, Option<Instant>)> = Mutex::new((None, None));

/// Takes the bar away for a while. Call it before writing to the terminal.
pub(crate) fn clear_progress() {
    let (bar, from) = &mut *SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
    bar.take().inspect(ProgressBar::finish_and_clear);
    *from = from.map(|_| Instant::now() + QUIET);
}

/// Shows how far a long read has come, if standard error is a terminal.
pub(crate) fn with_progress(recording: Recording) -> impl Source {
    let from = io::stderr().is_terminal().then(|| Instant::now() + DELAY);
    SHOWN.lock().unwrap_or_else(PoisonError::into_inner).1 = from;
    Watched(recording)
}

struct Watched(Recording);

impl Watched {
    fn show(&self) {
        let (bar, from) = &mut *SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if from.is_none_or(|from| Instant::now() < from) {
            return;
        }
        let bar = bar.get_or_insert_with(|| {
            let template = match self.0.bytes_total() {
                Some(_) => "{msg} {wide_bar} {bytes}/{total_bytes}",
                None => "{msg} {bytes}",
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = ProgressBar::new(self.0.bytes_total().unwrap_or(0));
            bar.with_style(style).with_message(self.0.name().escape_debug().to_string())
        });
        bar.set_position(self.0.bytes_read());
    }
}

impl Source for Watched {
    fn catalog(&self) -> &Catalog {
        self.0.catalog()
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        self.0.start(sink)
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        let progress = self.0.advance(sink, wanted_ns);
        if matches!(progress, Ok(Progress::Until(_))) {
            self.show()
        } else {
            clear_progress()
        }
        progress
    }

    fn stop(&mut self) {
        clear_progress();
        self.0.stop();
    }
}
