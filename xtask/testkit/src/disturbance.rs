//! Measuring again, but only where a witness other than perfscope says that the machine spoiled the run.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Duration;

use crate::{host, need, skip};

const MOST_RUNS: usize = 10;
/// The unit of `/proc/stat`.
const TICK_NS: u64 = 10_000_000;

/// What is wrong with a run, if that is something that the machine can cause.
#[derive(Debug)]
pub enum Doubt {
    /// A time is off by so many nanoseconds, as it is if a virtual CPU was stopped for that long.
    Stall(u64, String),
    /// Scheduler events are missing, as they are on kernels that give none while certain tasks run.
    MissedSwitches(String),
}

/// Runs `attempt`, and again if it has a doubt that the machine's own accounts bear out. Any other doubt fails the
/// test. Each retry is logged, and shows in the run's summary.
#[track_caller]
pub fn undisturbed<T>(mut attempt: impl FnMut() -> Result<T, Doubt>) -> T {
    let switches = Switches::open();
    for run in 1.. {
        let (stalls_before_ns, omitted_before) = (stalls_ns(), switches.omitted());
        let (evidence, detail) = match attempt() {
            Ok(result) => return result,
            Err(Doubt::Stall(off_ns, detail)) => {
                // A guest hears of its stalls a little later.
                std::thread::sleep(Duration::from_millis(200));
                let stalls_ns = stalls_ns().saturating_sub(stalls_before_ns);
                let evidence = format!("the CPUs were stopped for {stalls_ns} ns");
                let is_enough = stalls_ns > 0 && stalls_ns + TICK_NS >= off_ns;
                assert!(is_enough, "a time is off by {off_ns} ns, and {evidence}\n{detail}");
                (evidence, detail)
            }
            Err(Doubt::MissedSwitches(detail)) => {
                let omitted = switches.omitted().wrapping_sub(omitted_before);
                assert!(omitted > 0, "the kernel gave an event for each switch\n{detail}");
                (format!("the kernel gave no event for {omitted} switches"), detail)
            }
        };
        assert!(run < MOST_RUNS, "{run} runs were spoiled; in the last, {evidence}\n{detail}");
        skip::log("retried", &evidence);
    }
    unreachable!("the last run returns or panics")
}

fn stalls_ns() -> u64 {
    host::stalls_ns().unwrap_or_else(stolen_ns)
}

/// What a hypervisor has taken from this machine's CPUs.
pub(crate) fn stolen_ns() -> u64 {
    let times = fs::read_to_string("/proc/stat").unwrap_or_default();
    TICK_NS * times.split_whitespace().nth(8).and_then(|ticks| ticks.parse().ok()).unwrap_or(0)
}

/// For each CPU, the scheduler's count of its switches and the tracepoint's. As a group they are read at one instant.
struct Switches(Vec<[File; 2]>);

impl Switches {
    fn open() -> Self {
        const CONTEXT_SWITCHES: (u64, u64) = (1, 3);
        const TRACEPOINT: u64 = 2;
        const ENABLE: libc::Ioctl = 0x2400;
        let id = need::tracefs().ok().and_then(|tracefs| {
            fs::read_to_string(tracefs.join("events/sched/sched_switch/id"))
                .ok()?
                .trim()
                .parse()
                .ok()
        });
        let group = |cpu| {
            let leader = counter(CONTEXT_SWITCHES, cpu, -1)?;
            let member = counter((TRACEPOINT, id?), cpu, leader.as_raw_fd())?;
            // A member that joins a running leader may never start, so the group starts once it is whole.
            // SAFETY: the request takes only an integer.
            (unsafe { libc::ioctl(leader.as_raw_fd(), ENABLE, 0) } == 0).then_some([leader, member])
        };
        let allowed = rustix::thread::sched_getaffinity(None).expect("find our CPUs");
        let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        Self(cpus.filter_map(group).collect())
    }

    /// Only the difference between two calls has a meaning.
    fn omitted(&self) -> u64 {
        let of_cpu = |[leader, _]: &[File; 2]| {
            let mut words = [[0; 8]; 3];
            (&*leader).read_exact(words.as_flattened_mut()).expect("read the counters");
            u64::from_ne_bytes(words[1]).wrapping_sub(u64::from_ne_bytes(words[2]))
        };
        self.0.iter().map(of_cpu).fold(0, u64::wrapping_add)
    }
}

fn counter((pmu, config): (u64, u64), cpu: usize, leader: i32) -> Option<File> {
    const READ_GROUP: u64 = 8;
    const CLOSE_ON_EXEC: libc::c_ulong = 8;
    let is_disabled = u64::from(leader < 0);
    // The first 64 bytes of `perf_event_attr`, on a little-endian machine.
    let mut attr = [pmu | 64 << 32, config, 0, 0, READ_GROUP, is_disabled, 0, 0];
    // SAFETY: the attr states its size and outlives the call, and a descriptor that comes back is ours alone.
    unsafe {
        let attr = attr.as_mut_ptr();
        let fd = libc::syscall(libc::SYS_perf_event_open, attr, -1, cpu, leader, CLOSE_ON_EXEC);
        (fd >= 0).then(|| File::from_raw_fd(fd as i32))
    }
}
