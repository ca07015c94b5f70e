//! Names that say which process made them, so that what a killed run left behind can be told from what is in use.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use perfscope_base::proc;
use procfs::process::Stat;
use rustix::io::Errno;

const PREFIX: &str = "perfscope_";
/// The kernel gives it a fixed inode.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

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
            pid_namespace: namespace(Path::new("/proc/self"), "pid").unwrap_or(0),
            pid: std::process::id().into(),
            start_time: proc::read::<Stat>("/proc/self/stat").map_or(0, |stat| stat.starttime),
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

    /// Whether the process with this folder in /proc cannot be told from the owner.
    fn may_be(self, process: &Path) -> bool {
        // A start time reads differently in each time namespace.
        let has_other_clock = || {
            let theirs = namespace(process, "time");
            theirs.is_some() && theirs != namespace(Path::new("/proc/self"), "time")
        };
        match proc::read::<Stat>(process.join("stat")) {
            Ok(stat) => {
                stat.state != 'Z' && (stat.starttime == self.start_time || has_other_clock())
            }
            Err(cause) => !matches!(Errno::from_io_error(&cause), Some(Errno::NOENT | Errno::SRCH)),
        }
    }
}

fn namespace(process: &Path, kind: &str) -> Option<u64> {
    fs::metadata(process.join("ns").join(kind)).ok().map(|about| about.ino())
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

/// Whether our pids are those that ftrace uses.
pub(crate) fn in_first_pid_namespace() -> bool {
    matches!(Owner::this_process().pid_namespace, 0 | FIRST_PID_NAMESPACE)
}

/// Whether `name` came from [`temporary_name`] in a process that is certainly gone.
pub(crate) fn is_stale(name: &str) -> bool {
    let Some(owner) = Owner::of(name) else { return false };
    let us = Owner::this_process();
    // Our pids mean nothing if /proc belongs to another namespace, and it may hide other users' processes.
    let proc_is_ours =
        fs::read_link("/proc/self").is_ok_and(|pid| pid.to_str() == Some(&us.pid.to_string()));
    if !proc_is_ours || fs::metadata("/proc/1/stat").is_err() {
        return false;
    } else if owner.pid_namespace == us.pid_namespace {
        return !owner.may_be(&Path::new("/proc").join(owner.pid.to_string()));
    }
    // Only the first namespace sees the processes of all others, under other pids.
    let may_be_it = |entry: fs::DirEntry| {
        entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit)
            && namespace(&entry.path(), "pid").is_none_or(|found| found == owner.pid_namespace)
            && owner.may_be(&entry.path())
    };
    // An owner that had no /proc could not say in which it was.
    us.pid_namespace == FIRST_PID_NAMESPACE
        && owner.pid_namespace != 0
        && fs::read_dir("/proc").is_ok_and(|entries| !entries.flatten().any(may_be_it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_that_is_known_to_be_dead_is_stale() {
        let Owner { pid_namespace, pid, start_time } = Owner::this_process();
        let name =
            |namespace: u64, start: u64| format!("{PREFIX}{namespace:x}_{pid:x}_{start:x}_0");
        assert!(!is_stale(&temporary_name()));
        assert!(is_stale(&name(pid_namespace, start_time + 1)), "the pid was reused");
        assert_eq!(is_stale(&name(1, u64::MAX)), pid_namespace == FIRST_PID_NAMESPACE);
        assert!(!is_stale(&name(0, 0)));
        assert!(!is_stale("perfscope_mine"));
    }
}
