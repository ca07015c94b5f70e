//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The `Display` form is the whole message, with the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// tracefs is not mounted, and mounting it failed.
    #[error("tracefs is not mounted and mounting it failed: {source}; {}", mount_fix(.source))]
    #[non_exhaustive]
    NotMounted {
        /// Why the mount failed.
        source: io::Error,
    },
    /// tracefs is there, but this user may not use it.
    #[error(
        "cannot use {}: {source}; run as root, or give your group read access with \
         `sudo mount -o remount,mode=750,gid=$(id -g) /sys/kernel/tracing`",
        .path.display()
    )]
    #[non_exhaustive]
    Denied {
        /// The file that was refused.
        path: PathBuf,
        /// The refusal.
        source: io::Error,
    },
    /// A file could not be read or written.
    #[error("cannot {action} {}: {source}", .path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The kernel has no such event.
    #[error("unknown event `{event}`; {}", match .nearest {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => "`perfscope ftrace list -e` shows this kernel's events".to_owned(),
    })]
    #[non_exhaustive]
    UnknownEvent {
        /// What was asked for, as `system:name`.
        event: String,
        /// The most similar event, as `system:name`.
        nearest: Option<String>,
    },
    /// The event has no such field.
    #[error("{event} has no field `{field}`; {}its fields are: {}", did_you_mean(.nearest), .fields.join(", "))]
    #[non_exhaustive]
    UnknownField {
        /// The event, as `system:name`.
        event: String,
        /// What was asked for.
        field: String,
        /// The most similar field.
        nearest: Option<String>,
        /// The event's own fields.
        fields: Vec<String>,
    },
    /// The field exists, but is of another kind.
    #[error("field `{field}` of {event} is `{type_name}`, but {wanted} is needed here")]
    #[non_exhaustive]
    FieldType {
        /// The event, as `system:name`.
        event: String,
        /// The field.
        field: String,
        /// Its C type.
        type_name: String,
        /// The kind that was asked for.
        wanted: &'static str,
    },
    /// A format file is malformed.
    #[error("bad event format in `{system}`, line {line}: {reason}")]
    #[non_exhaustive]
    Format {
        /// The event's system.
        system: String,
        /// The line, from 1.
        line: usize,
        /// What is wrong there.
        reason: String,
    },
    /// An expression does not compile.
    #[error("{reason}\n{}{}", caret(.expression, *.position), .help.as_ref().map(|help| format!("\n{help}")).unwrap_or_default())]
    #[non_exhaustive]
    Expression {
        /// The source.
        expression: String,
        /// The byte offset of the fault.
        position: usize,
        /// What is wrong there.
        reason: String,
        /// What could be written instead.
        help: Option<String>,
    },
    /// The kernel refused a setting, or lacks a feature.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// The setting, the kernel's reason and the fix.
        message: String,
    },
    /// A recording is malformed, or past a cap.
    #[error("bad {kind} at byte {offset}: {reason}")]
    #[non_exhaustive]
    Malformed {
        /// The file format.
        kind: &'static str,
        /// Where the fault is.
        offset: u64,
        /// What is wrong there.
        reason: String,
    },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path, source: io::Error) -> Self {
        Self::Io { action, path: path.to_owned(), source }
    }

    /// As [`Self::io`], for a file of tracefs, where a refusal has a known fix.
    pub(crate) fn tracefs(action: &'static str, path: &Path, source: io::Error) -> Self {
        match source.kind() {
            io::ErrorKind::PermissionDenied if !rustix::process::geteuid().is_root() => {
                Self::Denied { path: path.to_owned(), source }
            }
            _ => Self::io(action, path, source),
        }
    }
}

fn mount_fix(cause: &io::Error) -> &'static str {
    if cause.kind() == io::ErrorKind::PermissionDenied {
        "run `sudo mount -t tracefs nodev /sys/kernel/tracing` (in a container, bind-mount it from the host)"
    } else {
        "the kernel must be built with CONFIG_FTRACE"
    }
}

pub(crate) fn did_you_mean(nearest: &Option<String>) -> String {
    nearest.as_ref().map(|name| format!("did you mean `{name}`? ")).unwrap_or_default()
}

/// Two lines: the neighbourhood of `position`, and a caret under it.
fn caret(source: &str, position: usize) -> String {
    const REACH: usize = 70;
    let column = source.char_indices().take_while(|&(at, _)| at < position).count();
    let skipped = column.saturating_sub(REACH);
    let shown: String = source
        .chars()
        .skip(skipped)
        .take(2 * REACH)
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect();
    format!("    {shown}\n    {:>width$}", "^", width = column - skipped + 1)
}

/// The candidate that `typed` is most likely a slip for.
pub(crate) fn nearest<'a>(
    typed: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    if typed.len() > 256 {
        return None;
    }
    let close = |name: &str, distance: usize| {
        distance <= (typed.len() / 3).max(1) || (typed.len() >= 3 && name.contains(typed))
    };
    candidates
        .into_iter()
        .map(|name| (strsim::osa_distance(typed, name), name))
        .filter(|&(distance, name)| close(name, distance))
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, name)| name)
}
