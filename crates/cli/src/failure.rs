//! How a command ends: messages on stderr and the exit status.

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use perfscope_core::ErrorKind;

use crate::memory_limit::Limit;

/// What every command returns.
pub(crate) type Outcome = Result<ExitCode, Failure>;

/// A command that could not do its work. Any error converts into one, with status 1.
#[derive(Debug)]
pub(crate) struct Failure {
    message: String,
    status: u8,
    kind: Option<ErrorKind>,
}

impl Failure {
    /// The work failed: status 1.
    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), status: 1, kind: None }
    }

    /// The command line is wrong: status 2.
    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(message).with_status(2)
    }

    pub(crate) fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    /// Whether the kernel would not or could not do it.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.kind, Some(ErrorKind::Permission | ErrorKind::Unsupported))
    }

    /// Prints the message and gives the status to exit with.
    pub(crate) fn report(self) -> ExitCode {
        if self.status != 0 {
            notice(&self.message);
        }
        // A ring, a thread or a C library that gets no memory fails with whatever words it has.
        if let (1, Some(limit)) = (self.status, Limit::on_address_space()) {
            notice(format!("{limit}; if memory ran out, raise it"));
        }
        ExitCode::from(self.status)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: Error + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        let closed_pipe =
            std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source())
                .filter_map(|cause| cause.downcast_ref::<io::Error>())
                .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe);
        let kind = (&error as &dyn Error).downcast_ref().map(perfscope_core::Error::kind);
        Self { kind, ..Self::new(&error) }.with_status(match kind {
            // A reader that has seen enough, such as `head`, is not a failure.
            _ if closed_pipe => 0,
            Some(ErrorKind::Usage) => 2,
            Some(ErrorKind::CommandNotRunnable) => 126,
            Some(ErrorKind::CommandNotFound) => 127,
            _ => 1,
        })
    }
}

/// Tells the user something that is not a result.
pub(crate) fn notice(message: impl Display) {
    crate::record::progress::clear_progress();
    // With stderr gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "perfscope: {message}");
}
