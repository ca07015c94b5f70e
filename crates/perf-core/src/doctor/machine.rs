//! The facts that several checks use.

use perfscope_tracefs::TraceFs;
use rustix::process::geteuid;
use rustix::thread::CapabilitySet;

use super::check::Lack;
use crate::live::refusal::sysctl;
use crate::{Error, ErrorKind, Origin};

pub(super) struct Machine {
    pub(super) origin: Origin,
    pub(super) paranoid: Option<i64>,
    capabilities: CapabilitySet,
    pub(super) tracefs: Result<TraceFs, perfscope_tracefs::Error>,
}

impl Machine {
    pub(super) fn new() -> crate::Result<Self> {
        let capabilities = rustix::thread::capabilities(None);
        Ok(Self {
            origin: Origin::this_machine()?,
            paranoid: sysctl("perf_event_paranoid"),
            capabilities: capabilities.map_or(CapabilitySet::empty(), |sets| sets.effective),
            tracefs: TraceFs::find_or_mount(),
        })
    }

    pub(super) fn paranoia(&self) -> String {
        self.paranoid.map_or("there is no kernel.perf_event_paranoid".into(), |level| {
            format!("kernel.perf_event_paranoid is {level}")
        })
    }

    pub(super) fn has(&self, any: CapabilitySet) -> bool {
        self.capabilities.intersects(any)
    }

    pub(super) fn kernel(&self) -> String {
        let Origin { kernel_release, arch, online_cpus, in_pid_namespace, .. } = &self.origin;
        let place = if *in_pid_namespace { ", seen from a pid namespace" } else { "" };
        format!("Linux {kernel_release} on {arch}, {} CPUs{place}", online_cpus.len())
    }

    pub(super) fn privileges(&self) -> String {
        use CapabilitySet as Set;
        let known =
            [Set::SYS_ADMIN, Set::PERFMON, Set::BPF, Set::SYS_PTRACE, Set::SYSLOG, Set::IPC_LOCK];
        let held = self.capabilities & known.into_iter().collect();
        let names: Vec<_> = held.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
        let names =
            if names.is_empty() { "none that matter here".into() } else { names.join(", ") };
        format!("uid {}; {names}", geteuid().as_raw())
    }

    /// The lack behind a refused event that is allowed at paranoid `level` and below.
    pub(super) fn refused(&self, error: &Error, level: i64) -> Lack {
        let is_privileged = self.has(CapabilitySet::SYS_ADMIN | CapabilitySet::PERFMON);
        match self.paranoid {
            Some(now) if now > level && !is_privileged && error.kind() == ErrorKind::Permission => {
                Lack(
                    format!("refused at paranoid level {now}"),
                    Some(format!("sudo sysctl kernel.perf_event_paranoid={level}")),
                )
            }
            _ => Lack(error.to_string(), None),
        }
    }
}
