//! One error type whose message names the cause and the fix.

use std::fmt::{self, Display};
use std::io;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for callers that act on it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request itself is wrong: a typo, a bad expression, options that clash.
    Usage,
    /// The kernel refused for want of a privilege or a limit.
    Permission,
    /// This kernel or hardware cannot do it.
    Unsupported,
    /// The process, thread, CPU or cgroup to watch is not there.
    NoTarget,
    /// A recording or stream is damaged, or lacks what is needed.
    Input,
    /// The command to launch does not exist.
    CommandNotFound,
    /// The command to launch exists and cannot be run.
    CommandNotRunnable,
    /// Any other failure of the operating system.
    Io,
}

/// A failure. Its `Display` is the whole message, cause included.
#[derive(Debug)]
pub struct Error(Box<Inner>);

#[derive(Debug)]
struct Inner {
    kind: ErrorKind,
    message: String,
    cause: Option<io::Error>,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Inner { kind, message: message.to_string(), cause: None }))
    }

    /// An [`ErrorKind::Usage`] error.
    pub fn usage(message: impl Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// An [`ErrorKind::Input`] error.
    pub fn input(message: impl Display) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    /// A failed system call. `action` completes "cannot ...".
    pub fn io(action: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let denied = cause.kind() == io::ErrorKind::PermissionDenied;
        let kind = if denied { ErrorKind::Permission } else { ErrorKind::Io };
        Self(Box::new(Inner {
            kind,
            message: format!("cannot {action}: {cause}"),
            cause: Some(cause),
        }))
    }

    /// Puts the thing that the error is about in front of its message.
    #[must_use]
    pub fn about(mut self, subject: impl Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_ref().map(|cause| cause as _)
    }
}

/// The candidate that `word` is most likely a typo of.
pub(crate) fn nearest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let scored = candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(word, candidate), candidate));
    scored
        .min()
        .filter(|&(distance, _)| distance <= word.len() / 3 + 1)
        .map(|(_, candidate)| candidate)
}

impl From<perfscope_tracefs::Error> for Error {
    fn from(error: perfscope_tracefs::Error) -> Self {
        use perfscope_tracefs::Error as E;
        let kind = match error {
            E::UnknownEvent { .. }
            | E::UnknownField { .. }
            | E::FieldType { .. }
            | E::Expression { .. } => ErrorKind::Usage,
            E::NotMounted { .. } | E::Denied { .. } => ErrorKind::Permission,
            E::Format { .. } | E::Malformed { .. } => ErrorKind::Input,
            E::Refused { .. } => ErrorKind::Unsupported,
            _ => ErrorKind::Io,
        };
        Self::new(kind, error)
    }
}
