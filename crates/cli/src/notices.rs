//! Notices that the command line gives itself, which may come before any output is open.

use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use perfscope_analyzers::render::{Format, Renderer, printable};
use perfscope_analyzers::session::Console;
use perfscope_core::Notice;

/// Past this many that no output has taken, further ones reach only stderr.
const MAX_WAITING: usize = 1000;

static WAITING: Mutex<Vec<Notice>> = Mutex::new(Vec::new());

/// Standard error, with its progress bar.
pub(crate) struct Terminal;

impl Console for Terminal {
    fn tell(&mut self, notice: &Notice) {
        crate::failure::notice(printable(notice.as_bytes()));
    }

    fn take_own_notices(&mut self) -> Vec<Notice> {
        take()
    }

    fn make_way(&mut self) {
        crate::record::progress::clear_progress();
    }
}

/// Prints a notice on stderr, and keeps it for the results.
pub(crate) fn tell(notice: Notice) {
    Terminal.tell(&notice);
    let mut waiting = WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    if waiting.len() < MAX_WAITING {
        waiting.push(notice);
    }
}

/// What was told since the last call.
fn take() -> Vec<Notice> {
    std::mem::take(&mut WAITING.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Writes what was told into JSON or CSV. The reader of text has had it on stderr.
pub(crate) fn write(renderer: &mut Renderer<impl Write>) -> io::Result<()> {
    let is_data = renderer.format() != Format::Text;
    take().iter().filter(|_| is_data).try_for_each(|notice| renderer.notice(notice))
}
