//! Which threads belong to the target, followed through fork and exit.

use perfscope_tracefs::IntField;
use rustc_hash::FxHashMap;

use crate::{Catalog, CpuSet, Error, Event, Result, SideBand, Target};

/// `PID_MAX_LIMIT`.
const MAX_TIDS: usize = 1 << 22;

/// The target's threads and CPUs as of the latest record observed.
#[derive(Clone, Debug)]
pub struct TargetTasks {
    /// One bit a tid, or `None` for all tasks. A bit outlives its thread, whose last events follow
    /// its exit record, and is set anew by the fork that reuses the tid.
    members: Option<Vec<u64>>,
    /// Processes and threads that were asked of a recording, which may not have been born yet.
    named_pids: Vec<u32>,
    named_tids: Vec<u32>,
    awaited_exec: Option<u32>,
    cpus: Option<CpuSet>,
    narrowed: bool,
    has_fired: bool,
    /// The catalog's events from here on are pulled, and their tasks are another host's.
    first_pulled: usize,
    namespace: Option<Namespace>,
}

/// Samples carry a thread's id in the reader's pid namespace, and their `common_pid` its id in the kernel.
#[derive(Clone, Debug)]
struct Namespace {
    common_pid: Vec<Option<IntField>>,
    local: FxHashMap<u32, u32>,
}

impl TargetTasks {
    /// The target that the source was opened on. `narrowing` picks a part of a recording.
    pub fn new(catalog: &Catalog, narrowing: &Target) -> Result<Self> {
        let origin = &catalog.origin;
        let narrowing = if origin.live { &Target::machine() } else { narrowing };
        if !narrowing.cgroups.is_empty() || !narrowing.command.is_empty() {
            return Err(Error::usage(
                "a recording can be narrowed by -C, -p and -t, but not by a cgroup or a command",
            ));
        }
        let mut tasks = Self {
            members: (narrowing.is_tasks() || origin.target_tids.is_some())
                .then(|| vec![0; MAX_TIDS / 64]),
            named_pids: narrowing.pids.clone(),
            named_tids: narrowing.tids.clone(),
            awaited_exec: origin.awaited_exec.filter(|_| !narrowing.is_tasks()),
            cpus: narrowing.cpus.clone().or_else(|| origin.target_cpus.clone()),
            has_fired: false,
            narrowed: narrowing.is_tasks() || narrowing.cpus.is_some(),
            first_pulled: catalog.events.iter().take_while(|event| event.peer.is_none()).count(),
            namespace: origin.in_pid_namespace.then(|| Namespace {
                common_pid: catalog
                    .events
                    .iter()
                    .map(|event| event.format.as_ref()?.int_field("common_pid").ok())
                    .collect(),
                local: FxHashMap::default(),
            }),
        };
        let recorded = origin.target_tids.iter().flatten().filter(|_| !narrowing.is_tasks());
        for &tid in narrowing.pids.iter().chain(&narrowing.tids).chain(recorded) {
            tasks.set(tid, Some(tid) != tasks.awaited_exec);
        }
        Ok(tasks)
    }

    /// The launched command, while it has yet to exec and join the target.
    pub fn awaited_exec(&self) -> Option<u32> {
        self.awaited_exec
    }

    /// Whether the target is some tasks and not all.
    #[inline]
    pub fn is_tasks(&self) -> bool {
        self.members.is_some()
    }

    /// Whether the target is all tasks on all CPUs.
    #[inline]
    pub fn is_everything(&self) -> bool {
        self.members.is_none() && self.cpus.is_none()
    }

    /// Whether a part of a recording was picked, and has fired no event so far.
    #[doc(hidden)]
    pub fn is_absent(&self) -> bool {
        self.narrowed && !self.has_fired
    }

    pub(super) fn is_narrowed(&self) -> bool {
        self.narrowed
    }

    /// Whether a thread, as samples and side-band records number it, is the target's.
    #[inline]
    pub fn has_thread(&self, tid: u32) -> bool {
        let Some(members) = &self.members else { return true };
        members.get(tid as usize / 64).is_some_and(|word| word >> (tid % 64) & 1 != 0)
    }

    /// Whether a thread, as a tracepoint's field numbers it, is the target's.
    #[inline]
    pub fn has_field_pid(&self, pid: u32) -> bool {
        self.has_thread(self.local_tid(pid))
    }

    /// Whether a CPU is the target's.
    #[inline]
    pub fn has_cpu(&self, cpu: u32) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }

    /// Whether the target was running when the event fired.
    #[inline]
    pub fn fired(&self, event: &Event<'_>) -> bool {
        self.has_thread(event.tid) && self.has_cpu(event.cpu)
    }

    /// Turns a pid from a tracepoint's field into the tid that samples carry. They differ only in a pid
    /// namespace, where a thread is [`Event::UNKNOWN`] until it has fired an event itself.
    #[inline]
    pub fn local_tid(&self, field_pid: u32) -> u32 {
        match &self.namespace {
            None => field_pid,
            Some(namespace) => namespace.local.get(&field_pid).copied().unwrap_or(Event::UNKNOWN),
        }
    }

    /// Learns from a sample. Call it before testing that sample.
    #[inline]
    pub fn observe_event(&mut self, event: &Event<'_>) {
        if self.narrowed || self.namespace.is_some() {
            self.learn(event);
        }
    }

    fn learn(&mut self, event: &Event<'_>) {
        if event.index >= self.first_pulled {
            return;
        }
        if self.named_pids.contains(&event.pid) {
            self.set(event.tid, true);
        }
        self.has_fired |= self.fired(event);
        if let Some(namespace) = &mut self.namespace
            && let Some(Some(common_pid)) = namespace.common_pid.get(event.index)
        {
            let kernel_tid = common_pid.read(event.payload) as u32;
            match event.tid {
                Event::UNKNOWN => {}
                // A task outside the namespace has tid 0.
                0 => drop(namespace.local.remove(&kernel_tid)),
                tid => drop(namespace.local.insert(kernel_tid, tid)),
            }
        }
    }

    /// Follows forks, exits and moves between cgroups.
    pub fn observe(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::Fork { pid, tid, parent_tid, .. } => {
                let named = self.named_pids.contains(&pid) || self.named_tids.contains(&tid);
                self.set(tid, named || self.has_thread(parent_tid));
            }
            SideBand::Name { tid, exec: true, .. } | SideBand::Membership { tid, member: true }
                if self.awaited_exec == Some(tid) =>
            {
                self.awaited_exec = None;
                self.set(tid, true);
            }
            SideBand::Name { pid, tid, .. } if self.named_pids.contains(&pid) => {
                self.set(tid, true)
            }
            SideBand::Exit { tid, .. } => {
                self.named_pids.retain(|&pid| pid != tid);
                self.named_tids.retain(|&named| named != tid);
            }
            SideBand::Membership { tid, member }
                if self.named_pids.is_empty() && self.named_tids.is_empty() =>
            {
                self.set(tid, member);
            }
            _ => {}
        }
    }

    fn set(&mut self, tid: u32, member: bool) {
        if let Some(word) =
            self.members.as_mut().and_then(|members| members.get_mut(tid as usize / 64))
        {
            *word = *word & !(1 << (tid % 64)) | u64::from(member) << (tid % 64);
        }
    }
}
