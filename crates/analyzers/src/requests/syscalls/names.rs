//! One id for each call, whatever number it is made by.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::engine::syscall_name;

/// A program may pass any number, so only this many are told apart.
const MAX_NUMBERS: usize = 4096;
/// The error of a call that seccomp answered with a signal. It is the first number that is no errno.
pub(super) const TRAPPED: u16 = 4096;

/// The calls that do not simply return to where they were made.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum Kind {
    #[default]
    Plain,
    /// It never returns.
    Exit,
    /// It returns as the process's main thread, under the new program's number for `execve`.
    Exec,
    /// It returns as call -1, with whatever the interrupted code had in its result register.
    SignalReturn,
    /// It carries on a sleep that a signal broke off.
    Restart,
    /// It returns in the new thread too.
    Clone,
}

/// A call, whatever number it was made by.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub(super) struct CallId(u16);

#[derive(Debug, Default)]
pub(super) struct Calls {
    arch: String,
    by_number: FxHashMap<(bool, i64), (CallId, Kind)>,
    names: Vec<Cow<'static, str>>,
    /// What the numbers that found no room share.
    other: Option<CallId>,
}

impl Calls {
    pub(super) fn new(arch: &str) -> Self {
        let arch = if arch.is_empty() { std::env::consts::ARCH } else { arch };
        Self { arch: arch.into(), ..Self::default() }
    }

    pub(super) fn is_x86(&self) -> bool {
        self.arch.contains("86")
    }

    pub(super) fn name(&self, call: CallId) -> &str {
        &self.names[usize::from(call.0)]
    }

    #[inline]
    pub(super) fn identify(&mut self, is_narrow: bool, number: i64) -> (CallId, Kind) {
        let key = (is_narrow, number);
        self.by_number.get(&key).copied().unwrap_or_else(|| self.add(key))
    }

    #[cold]
    fn add(&mut self, (is_narrow, number): (bool, i64)) -> (CallId, Kind) {
        let known = syscall_name(&self.arch, is_narrow, number);
        let is_kept = known.is_some() || self.by_number.len() < MAX_NUMBERS;
        let name: Cow<'static, str> = match (known, self.other) {
            (Some(name), _) => name.into(),
            _ if is_kept => format!("syscall_{number}").into(),
            (None, Some(other)) => return (other, Kind::Plain),
            (None, None) => "[other]".into(),
        };
        let kind = match &*name {
            "exit" | "exit_group" => Kind::Exit,
            "execve" | "execveat" => Kind::Exec,
            "sigreturn" | "rt_sigreturn" => Kind::SignalReturn,
            "restart_syscall" => Kind::Restart,
            "clone" | "clone3" | "fork" | "vfork" => Kind::Clone,
            _ => Kind::Plain,
        };
        let index = self.names.iter().position(|known| *known == name).unwrap_or_else(|| {
            self.names.push(name);
            self.names.len() - 1
        });
        let found = (CallId(index as u16), kind);
        self.by_number.extend(is_kept.then_some(((is_narrow, number), found)));
        self.other = self.other.or((!is_kept).then_some(found.0));
        found
    }
}

/// `ENOENT` for 2. Every architecture that has a table of calls here numbers errors alike.
pub(super) fn error_name(number: u16) -> Cow<'static, str> {
    let name =
        if number == TRAPPED { Some("SIGSYS") } else { syscalls::Errno::new(number.into()).name() };
    name.map_or_else(|| format!("errno_{number}").into(), Cow::Borrowed)
}
