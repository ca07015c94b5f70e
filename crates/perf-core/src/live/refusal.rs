//! Turns the open call's errno into the cause and the fix.

use std::io;

use super::descriptor::{Place, Subject};
use crate::attr::{flag, pmu, sample};
use crate::{Attr, Error, ErrorKind, Notice};

/// A number in `/proc/sys/kernel`.
pub(crate) fn sysctl(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

pub(crate) fn is_denial(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::PermissionDenied
}

/// What to try next if the PMU may have refused `attr` only because it cannot leave guests out.
pub(crate) fn with_guests<T>(attr: &Attr, outcome: &io::Result<T>) -> Option<Attr> {
    let is_refused =
        matches!(outcome.as_ref().err()?.raw_os_error()?, libc::EINVAL | libc::EOPNOTSUPP);
    let mut wider = *attr;
    wider.flags &= !flag::EXCLUDE_GUEST;
    (is_refused && wider != *attr).then_some(wider)
}

pub(crate) fn guests_included(name: &str) -> Notice {
    let text = format!("the PMU of {name} cannot tell guests from the host, so it counts both");
    Notice::new("guests_included", text)
}

pub(crate) fn explain(name: &str, attr: &Attr, place: Place, cause: &io::Error) -> Error {
    let is_hardware = matches!(attr.pmu, pmu::HARDWARE | pmu::HW_CACHE | pmu::RAW);
    let unsupported = |why: &str| (ErrorKind::Unsupported, why.to_owned());
    let (kind, why) = match (cause.raw_os_error().unwrap_or(0), place.subject) {
        (libc::EACCES | libc::EPERM, _) => (ErrorKind::Permission, denial(attr, place)),
        (libc::ESRCH, Subject::Thread(tid)) => {
            (ErrorKind::NoTarget, format!("there is no task {tid}"))
        }
        (libc::EMFILE | libc::ENFILE, _) => (
            ErrorKind::Permission,
            "there are no descriptors left; raise `ulimit -n`, or watch fewer events".into(),
        ),
        (libc::ENOSYS, _) => unsupported(
            "this kernel has no perf events (CONFIG_PERF_EVENTS), or a sandbox hides them",
        ),
        (libc::EOVERFLOW, _) => {
            unsupported("the stack is deeper than the sysctl kernel.perf_event_max_stack allows")
        }
        (libc::ENOSPC, _) if attr.pmu == pmu::BREAKPOINT => {
            unsupported("all hardware breakpoints are in use")
        }
        (libc::EINVAL, _) if attr.pmu == pmu::BREAKPOINT => unsupported(
            "the address must be a multiple of the length, and the kernel bars breakpoints on its own entry code",
        ),
        (libc::EBUSY, _) => unsupported("another program holds the counter for itself"),
        (libc::ENOENT | libc::EBADF, Subject::Cgroup(_)) if !is_hardware => unsupported(
            "the perf_event controller does not reach that cgroup; enable any controller in its parent's cgroup.subtree_control, \
             or build the kernel with CONFIG_CGROUP_PERF",
        ),
        _ if attr.samples(sample::BRANCH_STACK) => unsupported(
            "this CPU offers no last-branch records, as in most virtual machines; use --call-graph dwarf for stacks",
        ),
        (libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV, _) if is_hardware => unsupported(
            "this machine has no such hardware counter; a virtual machine often has no PMU at all",
        ),
        _ => unsupported("this kernel does not support the event with these settings"),
    };
    Error::new(kind, format!("cannot open {name}: {cause}: {why}"))
}

/// The kernel would not take a BPF program as an event's filter.
pub(super) fn program(name: &str, attr: &Attr, cause: &io::Error) -> Error {
    let why = match cause.raw_os_error().unwrap_or(0) {
        libc::EACCES if attr.pmu == pmu::TRACEPOINT => "it reads beyond the event's last field",
        libc::EACCES | libc::EPERM => "run as root, or with CAP_BPF and CAP_PERFMON",
        libc::EINVAL if attr.pmu == pmu::TRACEPOINT => {
            "a tracepoint takes a program of the type tracepoint, and a kprobe or uprobe one of the type kprobe"
        }
        libc::EINVAL => "this event takes a program of the type perf_event, from Linux 4.9 on",
        libc::E2BIG => "the tracepoint already has the 64 programs that it can hold",
        libc::EEXIST => "the tracepoint already has this program, or on old kernels any other",
        libc::EPROTO => "a program that reads the stack of a precise event needs stacks on (-g)",
        _ => "this kernel cannot filter perf events with BPF (CONFIG_BPF_EVENTS)",
    };
    let message = format!("cannot attach the BPF filter to {name}: {cause}: {why}");
    Error::new(ErrorKind::Unsupported, message)
}

fn denial(attr: &Attr, place: Place) -> String {
    let (needed, what) = match place.subject {
        _ if attr.pmu == pmu::TRACEPOINT && attr.samples(sample::RAW) => (-1, "tracepoints"),
        Subject::AllTasks | Subject::Cgroup(_) => (0, "watching all tasks of a CPU"),
        _ if !attr.has(flag::EXCLUDE_KERNEL) => (1, "sampling the kernel"),
        _ => (2, "sampling your own programs"),
    };
    let is_root = rustix::process::geteuid().is_root();
    match (sysctl("perf_event_paranoid"), place.subject) {
        (Some(level), _) if level > needed && !is_root => format!(
            "kernel.perf_event_paranoid is {level}, which forbids {what}. Run as root or with {}, or allow it with \
             `sudo sysctl kernel.perf_event_paranoid={needed}`{}",
            // The levels above 2 are the distributions' own, and older than CAP_PERFMON.
            if level > 2 { "CAP_SYS_ADMIN" } else { "CAP_PERFMON" },
            if needed == 0 && level <= 2 { "; your own programs (-p PID, or -- COMMAND) can be watched as it is" } else { "" }
        ),
        (_, Subject::Thread(tid)) if !is_root => {
            format!("task {tid} is not yours to trace; run as root or with CAP_PERFMON")
        }
        _ => "a seccomp filter, a security module or kernel lockdown forbids it, or CAP_PERFMON is missing; \
              give a container `--cap-add PERFMON --cap-add SYS_PTRACE`"
            .into(),
    }
}

/// No ring could be mapped, however small.
pub(super) fn no_locked_memory(rings: usize, cause: &io::Error) -> Error {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    Error::new(
        ErrorKind::Permission,
        format!(
            "cannot map {rings} rings of even one page: {cause}: rings are locked memory, and this user has used up both \
             kernel.perf_event_mlock_kb ({} KiB a CPU) and `ulimit -l` ({}); raise either, or run with CAP_IPC_LOCK",
            sysctl("perf_event_mlock_kb").unwrap_or(0),
            limit.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes / 1024)),
        ),
    )
}
