//! What the kernel hides or rations.

use perfscope_base::kallsyms;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::check::{Finding, Lack, beyond_repair};
use super::machine::Machine;
use crate::live::refusal::sysctl;

impl Machine {
    pub(super) fn kallsyms(&self) -> Finding {
        // Per-CPU symbols come first, and some of them are at 0 anyway.
        let Ok(function) = kallsyms::find_map(|s| s.is_function().then_some(s.address)) else {
            return beyond_repair("/proc/kallsyms cannot be read (CONFIG_KALLSYMS)");
        };
        if function.is_some_and(|address| address != 0) {
            return Ok("addresses are shown".into());
        }
        let fix = match (self.has(CapabilitySet::SYSLOG), self.paranoid) {
            (true, _) => "kernel.kptr_restrict=1",
            (false, Some(2..)) => "kernel.kptr_restrict=0 kernel.perf_event_paranoid=1",
            (false, _) => "kernel.kptr_restrict=0",
        };
        Err(Lack("addresses are hidden".into(), Some(format!("sudo sysctl {fix}"))))
    }

    pub(super) fn locked_memory(&self) -> Finding {
        /// About 40,000 events.
        const ENOUGH_KIB: u64 = 4 << 10;
        let own = getrlimit(Resource::Memlock).current;
        let Some(own) =
            own.filter(|_| !self.has(CapabilitySet::IPC_LOCK) && self.paranoid != Some(-1))
        else {
            return Ok("rings are not limited".into());
        };
        let each = sysctl("perf_event_mlock_kb").unwrap_or(0).max(0) as u64;
        let kib = each + own / 1024 / self.origin.online_cpus.len().max(1) as u64;
        let detail = format!("rings may take {kib} KiB for each CPU");
        match kib >= ENOUGH_KIB {
            true => Ok(detail),
            false => Err(Lack(detail, Some("sudo sysctl kernel.perf_event_mlock_kb=8192".into()))),
        }
    }

    pub(super) fn descriptors(&self) -> Finding {
        const THREADS: u64 = 1000;
        let Some(most) = getrlimit(Resource::Nofile).maximum else { return Ok("no limit".into()) };
        // One descriptor for samples and one for names, for each thread and CPU.
        let each = 2 * self.origin.online_cpus.len().max(1) as u64;
        let detail =
            format!("the hard limit of {most} follows one event in about {} threads", most / each);
        if most / each >= THREADS {
            return Ok(detail);
        }
        let wanted = (THREADS * each).next_power_of_two();
        Err(Lack(detail, Some(format!("sudo prlimit --pid $$ --nofile={wanted}"))))
    }
}

pub(super) fn sample_rate() -> Finding {
    match sysctl("perf_event_max_sample_rate") {
        Some(rate @ ..1000) => Err(Lack(
            format!("the kernel allows only {rate} Hz"),
            Some("sudo sysctl kernel.perf_event_max_sample_rate=10000".into()),
        )),
        Some(rate) => Ok(format!("up to {rate} Hz")),
        None => beyond_repair("this kernel has no perf events"),
    }
}
