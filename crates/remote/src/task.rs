//! An order to sample, and the bounds that collector and agent both hold it to.

use std::time::Duration;

use perfscope_core::Rate;

use crate::moment::nanos;
use crate::wire;

const MAX_HZ: u64 = 10_000;
const LEAST_PERIOD: u64 = 100_000;
const MAX_DEPTH: u32 = 127;
const LONGEST: Duration = Duration::from_secs(24 * 3600);
const MAX_NAMES: usize = 256;

/// An order for agents to sample. It cannot make them run a command.
///
/// With no pids, processes or cgroups, it samples the whole machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Task {
    /// Globs for the hosts that take part; all of them if empty.
    pub hosts: Vec<String>,
    /// Processes by id.
    pub pids: Vec<u32>,
    /// Globs for the names of processes, matched as the task reaches the host.
    pub processes: Vec<String>,
    /// Cgroups, as [`Target`](perfscope_core::Target) takes them.
    pub cgroups: Vec<String>,
    /// At most 10,000 Hz, or a period of at least 100,000.
    pub rate: Rate,
    /// The most frames in a stack, up to 127.
    pub max_depth: Option<u16>,
    /// From now until its end; a day at most.
    pub duration: Duration,
}

impl Task {
    /// Samples every host at 99 Hz for so long.
    pub fn new(duration: Duration) -> Self {
        let (hosts, pids, processes, cgroups) = Default::default();
        Self {
            hosts,
            pids,
            processes,
            cgroups,
            rate: Rate::Frequency(99),
            max_depth: None,
            duration,
        }
    }

    pub(crate) fn to_wire(&self) -> wire::Task {
        wire::Task {
            hosts: self.hosts.clone(),
            pids: self.pids.clone(),
            processes: self.processes.clone(),
            cgroups: self.cgroups.clone(),
            frequency_hz: if let Rate::Frequency(hz) = self.rate { hz } else { 0 },
            period: if let Rate::Period(period) = self.rate { period } else { 0 },
            max_depth: self.max_depth.map_or(0, Into::into),
            remaining_ns: nanos(self.duration),
            ..wire::Task::default()
        }
    }

    pub(crate) fn from_wire(task: &wire::Task) -> Result<Self, String> {
        let rate = match (task.frequency_hz, task.period) {
            (hz @ 1..=MAX_HZ, 0) => Rate::Frequency(hz),
            (0, period @ LEAST_PERIOD..) => Rate::Period(period),
            _ => {
                return Err(format!(
                    "a task samples at 1 to {MAX_HZ} Hz, or with a period of {LEAST_PERIOD} or more"
                ));
            }
        };
        let duration = Duration::from_nanos(task.remaining_ns);
        if duration.is_zero() || duration > LONGEST {
            return Err("a task lasts more than 0, and 24h at most".into());
        }
        if task.max_depth > MAX_DEPTH {
            return Err(format!("a task's stacks have {MAX_DEPTH} frames at most"));
        }
        if task.pids.iter().any(|&pid| pid == 0 || pid > i32::MAX as u32) {
            return Err("a pid is a number from 1 to 2147483647".into());
        }
        let names = || task.hosts.iter().chain(&task.processes).chain(&task.cgroups);
        if names().count() + task.pids.len() > MAX_NAMES {
            return Err(format!("a task names {MAX_NAMES} hosts, processes and cgroups at most"));
        }
        names().try_for_each(|name| wire::check_name("each name in a task", name))?;
        if task.cgroups.iter().any(|cgroup| cgroup.split('/').any(|part| part == "..")) {
            return Err("a task's cgroups cannot hold '..'".into());
        }
        Ok(Self {
            hosts: task.hosts.clone(),
            pids: task.pids.clone(),
            processes: task.processes.clone(),
            cgroups: task.cgroups.clone(),
            rate,
            max_depth: Some(task.max_depth as u16).filter(|&depth| depth > 0),
            duration,
        })
    }
}

/// Whether `name` matches one of `globs`. An empty list lets all through.
pub(crate) fn is_chosen(globs: &[String], name: &[u8]) -> bool {
    globs.is_empty()
        || globs.iter().any(|glob| perfscope_tracefs::glob_match(glob.as_bytes(), name))
}

/// As [`is_chosen`], for the name of a process, which the kernel cuts to 15 bytes.
pub(crate) fn is_chosen_process(globs: &[String], name: &[u8]) -> bool {
    is_chosen(globs, name)
        || name.len() == 15 && globs.iter().any(|whole| whole.as_bytes().starts_with(name))
}
