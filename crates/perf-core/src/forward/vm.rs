//! `vm=`: a guest's CPUs as the threads that run them on this machine.

use std::time::{Duration, Instant};

use perfscope_base::proc;
use rustc_hash::FxHashMap;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{Error, ErrorKind, Event, Origin, Result};

/// Threads are pinned and CPUs plugged in while a guest runs.
const RESCAN_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Vm {
    pub(super) pid: u32,
    /// Each virtual CPU's thread, and the CPU that it is pinned to.
    threads: FxHashMap<u32, (u32, u32)>,
    scanned_at: Instant,
}

impl Vm {
    /// Finds QEMU by its pid, or by the `-uuid` or `-name` that it was given.
    pub(super) fn find(name: &str) -> Result<Self> {
        let refuse = |why: &str| Error::new(ErrorKind::NoTarget, format!("vm={name}: {why}"));
        if Origin::this_machine()?.in_pid_namespace {
            return Err(refuse(
                "in a pid namespace, the kernel's numbers for QEMU's threads are unknown",
            ));
        }
        let is_named = |pid: &u32| is_named(*pid, name.as_bytes());
        let pids: Vec<u32> = match name.parse() {
            Ok(pid) => vec![pid],
            Err(_) => proc::processes().into_iter().filter(is_named).collect(),
        };
        let mut found: Vec<_> = pids.iter().map(|&pid| Self::scan(pid)).collect();
        found.retain(|vm| !vm.threads.is_empty());
        match (found.pop(), found.len()) {
            (Some(vm), 0) => Ok(vm),
            (Some(_), _) => Err(refuse("several guests have this name; give QEMU's pid")),
            _ if pids.is_empty() => Err(refuse("no QEMU here has this -uuid or -name")),
            _ => Err(refuse(
                "it has no threads named like 'CPU 0/KVM'; start QEMU with -name NAME,debug-threads=on",
            )),
        }
    }

    fn scan(pid: u32) -> Self {
        let describe = |tid: u32| {
            let name = String::from_utf8(proc::name(tid)?).ok()?;
            let number = name.strip_prefix("CPU ")?.split_once('/')?.0.parse().ok()?;
            let allowed = sched_getaffinity(Pid::from_raw(tid as i32)).ok()?;
            let only =
                (0..CpuSet::MAX_CPU).find(|&cpu| allowed.count() == 1 && allowed.is_set(cpu));
            Some((number, (tid, only.map_or(Event::UNKNOWN, |cpu| cpu as u32))))
        };
        let threads = proc::threads(pid).into_iter().filter_map(describe).collect();
        Self { pid, threads, scanned_at: Instant::now() }
    }

    /// The last events of a guest that has shut down still belong to the threads that it had.
    pub(super) fn refresh(&mut self) {
        if self.scanned_at.elapsed() > RESCAN_PERIOD {
            self.threads.extend(Self::scan(self.pid).threads);
            self.scanned_at = Instant::now();
        }
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.threads.values().all(|&(_, cpu)| cpu != Event::UNKNOWN)
    }

    /// The thread and the CPU behind a guest's CPU.
    pub(super) fn place(&self, guest_cpu: u32) -> (u32, u32) {
        self.threads.get(&guest_cpu).copied().unwrap_or((Event::UNKNOWN, Event::UNKNOWN))
    }
}

fn is_named(pid: u32, name: &[u8]) -> bool {
    // Reading a command line waits for that process's memory, so only QEMU's are read.
    let program = proc::name(pid).unwrap_or_default();
    if !program.starts_with(b"qemu") && !program.starts_with(b"kvm") {
        return false;
    }
    proc::arguments(pid).windows(2).any(|pair| match &*pair[0] {
        b"-uuid" | b"--uuid" => pair[1].eq_ignore_ascii_case(name),
        b"-name" | b"--name" => {
            let mut parts = pair[1].split(|&byte| byte == b',');
            parts.any(|part| part.strip_prefix(b"guest=").unwrap_or(part) == name)
        }
        _ => false,
    })
}
