//! Scheduling for a thread that races the target, and has microseconds of work each time.

#![allow(unsafe_code)]

use rustix::process::{Resource, getrlimit, setpriority_process};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

/// Lets the calling thread run as soon as it wakes, as far as it may. It stays below every real-time task.
pub(super) fn hurry() {
    // A limit on real time is enforced by a signal that would end us.
    let is_unlimited = getrlimit(Resource::Rttime).current.is_none();
    // SAFETY: zero is valid for the plain integers of `sched_param`, which the call only reads.
    let is_real_time = is_unlimited
        && unsafe {
            let mut parameters: libc::sched_param = std::mem::zeroed();
            parameters.sched_priority = 1;
            libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &parameters) == 0
        };
    if !is_real_time {
        let _ = setpriority_process(Some(gettid()), -20);
    }
}

/// Moves the calling thread to a CPU, and keeps it there.
pub(super) fn move_to(cpu: u32) -> Option<()> {
    let mut only = CpuSet::new();
    ((cpu as usize) < CpuSet::MAX_CPU).then(|| only.set(cpu as usize))?;
    sched_setaffinity(None, &only).ok()
}

/// Does `work` on `cpu`, where a hurried thread holds up the ordinary task that was running.
pub(super) fn on_cpu<T>(cpu: u32, work: impl FnOnce() -> T) -> T {
    let usual = sched_getaffinity(None).ok().filter(|_| move_to(cpu).is_some());
    let result = work();
    let _ = usual.map(|usual| sched_setaffinity(None, &usual));
    result
}
