//! Names that say which process made them, so that what a killed run left behind can be told from what is in use.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, Ordering};

const PREFIX: &str = "perfscope_";

/// tracefs is shared by all containers and pids are reused, so a pid alone names nobody.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Owner {
    pid_namespace: u64,
    pid: u64,
    start_time: u64,
}

impl Owner {
    fn this_process() -> Self {
        Self {
            pid_namespace: fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()),
            pid: std::process::id().into(),
            start_time: fs::read("/proc/self/stat")
                .ok()
                .and_then(|stat| start_time(&stat))
                .unwrap_or(0),
        }
    }

    fn of(name: &str) -> Option<Self> {
        let numbers =
            name.strip_prefix(PREFIX)?.split('_').map(|part| u64::from_str_radix(part, 16).ok());
        match numbers.collect::<Option<Vec<_>>>()?[..] {
            [pid_namespace, pid, start_time, _serial] => {
                Some(Self { pid_namespace, pid, start_time })
            }
            _ => None,
        }
    }
}

/// `None` for a process that has exited, even if it is not yet reaped.
fn start_time(stat: &[u8]) -> Option<u64> {
    let after_name = std::str::from_utf8(&stat[memchr::memrchr(b')', stat)? + 1..]).ok()?;
    let mut words = after_name.split_ascii_whitespace();
    words.next().filter(|&state| state != "Z")?;
    words.nth(18)?.parse().ok()
}

/// A name that no other call or process gives. It is a C identifier of under 64 bytes, as probe groups must be.
pub(crate) fn temporary_name() -> String {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let Owner { pid_namespace, pid, start_time } = Owner::this_process();
    format!(
        "{PREFIX}{pid_namespace:x}_{pid:x}_{start_time:x}_{:x}",
        SERIAL.fetch_add(1, Ordering::Relaxed)
    )
}

pub(crate) fn is_temporary(name: &str) -> bool {
    Owner::of(name).is_some()
}

pub(crate) fn is_ours(name: &str) -> bool {
    Owner::of(name).is_some_and(|owner| owner == Owner::this_process())
}

/// Whether our pids are those that ftrace uses. The kernel gives the first namespace a fixed inode.
pub(crate) fn in_first_pid_namespace() -> bool {
    matches!(Owner::this_process().pid_namespace, 0 | 0xefff_fffc)
}

/// Whether `name` came from [`temporary_name`] in a process that is certainly gone.
pub(crate) fn is_stale(name: &str) -> bool {
    let Some(owner) = Owner::of(name) else { return false };
    let us = Owner::this_process();
    // Another namespace's pids mean nothing here, and nor do ours if /proc belongs to another.
    let proc_is_ours =
        fs::read_link("/proc/self").is_ok_and(|pid| pid.to_str() == Some(&us.pid.to_string()));
    if owner.pid_namespace != us.pid_namespace || !proc_is_ours {
        return false;
    }
    match fs::read(format!("/proc/{}/stat", owner.pid)) {
        Ok(stat) => start_time(&stat) != Some(owner.start_time),
        Err(cause) => cause.kind() == ErrorKind::NotFound,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_owner_in_our_namespace_is_stale() {
        let Owner { pid_namespace, pid, start_time } = Owner::this_process();
        let name =
            |namespace: u64, start: u64| format!("{PREFIX}{namespace:x}_{pid:x}_{start:x}_0");
        assert!(!is_stale(&temporary_name()));
        assert!(is_stale(&name(pid_namespace, start_time + 1)), "the pid was reused");
        assert!(!is_stale(&name(pid_namespace + 1, start_time + 1)));
        assert!(!is_stale("perfscope_mine"));
    }
}
