//! When to try again.

use std::time::{Duration, Instant};

use tonic::{Code, Status};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Whether the collector will never take this, however often it is sent.
pub(super) fn is_final(status: &Status) -> bool {
    matches!(status.code(), Code::InvalidArgument | Code::OutOfRange)
}

/// Pauses that grow, each of a random length so that a fleet does not return all at once.
#[derive(Debug, Default)]
pub(super) struct Backoff(Option<Failure>);

#[derive(Clone, Copy, Debug)]
struct Failure {
    at: Instant,
    pause: Duration,
}

impl Backoff {
    /// Gives whether this is the first failure in a row.
    pub(super) fn fail(&mut self) -> bool {
        let pause = self.0.map_or(FIRST_PAUSE, |last| (last.pause * 2).min(LONGEST_PAUSE));
        let share =
            crate::token::random_id().map_or(1.0, |random| 0.75 + f64::from(random[0]) / 1020.0);
        self.0.replace(Failure { at: Instant::now(), pause: pause.mul_f64(share) }).is_none()
    }

    /// Gives whether there had been a failure.
    pub(super) fn succeed(&mut self) -> bool {
        self.0.take().is_some()
    }

    /// An agent that is done makes one last try, unless that would only repeat a long wait.
    pub(super) fn has_just_failed(&self) -> bool {
        self.0.is_some_and(|last| last.at.elapsed() < FIRST_PAUSE)
    }

    pub(super) fn left(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |last| last.pause.saturating_sub(last.at.elapsed()))
    }
}
