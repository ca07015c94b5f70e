//! One row of the examination.

use std::fmt;

/// How a [`Check`] came out.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Status {
    /// It works.
    Ok,
    /// A fact that is neither good nor bad in itself.
    Info,
    /// It works, with less.
    Limited,
    /// It does not work.
    Lacking,
}

/// Shows `ok`, `info`, `limited` or `lacking`.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Info => "info",
            Self::Limited => "limited",
            Self::Lacking => "lacking",
        })
    }
}

/// One thing that was tried or looked at.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// A stable name, such as `uprobes`.
    pub name: &'static str,
    /// How it came out.
    pub status: Status,
    /// What was found, for people.
    pub detail: String,
    /// The commands and options that need it; empty for a mere fact.
    pub needed_by: &'static str,
    /// A shell command, where one can mend it.
    pub fix: Option<String>,
}

/// What is wrong, and the command that mends it.
pub(super) struct Lack(pub(super) String, pub(super) Option<String>);

pub(super) type Finding = Result<String, Lack>;

impl Lack {
    /// One that root would not have.
    pub(super) fn unless_root(detail: impl Into<String>) -> Self {
        Self(detail.into(), (!rustix::process::geteuid().is_root()).then(|| "sudo -s".into()))
    }
}

impl From<perfscope_tracefs::Error> for Lack {
    fn from(error: perfscope_tracefs::Error) -> Self {
        Self(error.to_string(), None)
    }
}

pub(super) fn beyond_repair<T>(detail: impl Into<String>) -> Result<T, Lack> {
    Err(Lack(detail.into(), None))
}

impl Check {
    pub(super) fn need(name: &'static str, needed_by: &'static str, finding: Finding) -> Self {
        let (status, detail, fix) = match finding {
            Ok(detail) => (Status::Ok, detail, None),
            Err(Lack(detail, fix)) => (Status::Lacking, detail, fix),
        };
        Self { name, status, detail, needed_by, fix }
    }

    pub(super) fn limit(name: &'static str, needed_by: &'static str, finding: Finding) -> Self {
        let status = if finding.is_ok() { Status::Ok } else { Status::Limited };
        Self { status, ..Self::need(name, needed_by, finding) }
    }

    pub(super) fn fact(name: &'static str, detail: String) -> Self {
        Self { status: Status::Info, ..Self::need(name, "", Ok(detail)) }
    }
}
