//! A launched command whose run has failed. The failure is ours, so the command goes on.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use perfscope_core::{Launched, Notice, Source};

use super::Output;
use super::driver::Driver;

pub(super) struct Spared {
    command: Launched,
    /// When `--duration` would have ended it.
    deadline: Option<Instant>,
}

impl Spared {
    /// Takes the command from its source, which would end it.
    pub(super) fn after_failure(
        source: &mut dyn Source,
        driver: &mut Driver<'_, '_>,
    ) -> Option<Self> {
        let failure = driver.cx.failure.as_ref()?;
        let command = source.take_command()?;
        let cause = std::error::Error::source(failure).and_then(|cause| cause.downcast_ref());
        // A reader that has seen enough, such as `head`, is no cause for words.
        if cause.map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            let text = format!("{failure}; the command runs on, unwatched");
            driver.cx.output.notice(&Notice::loss("command_unwatched", text));
        }
        let left = driver.schedule.left_ns(driver.cx.span.end).map(Duration::from_nanos);
        Some(Self { command, deadline: left.and_then(|left| Instant::now().checked_add(left)) })
    }

    /// Returns once it has ended, or has been ended as the user asked. Were we to leave first, it would lose its
    /// terminal, and in a container its life.
    pub(super) fn wait(mut self, stop: &AtomicBool, output: &mut dyn Output) {
        // The run has a failure to tell already.
        let _ = output.flush();
        while !self.command.has_ended()
            && !stop.load(Ordering::Relaxed)
            && self.deadline.is_none_or(|deadline| Instant::now() < deadline)
        {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
