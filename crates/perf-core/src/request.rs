//! What a consumer asks of a source.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::spec::{EventSpec, SpecKind};
use crate::{Attr, CpuSet, Error, Result};

/// Which event is wanted.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum EventKind {
    /// Every tracepoint that matches two globs.
    Tracepoint {
        /// As `sched`.
        system: String,
        /// As `sched_wakeup*`.
        name: String,
    },
    /// A dynamic probe as it was typed. It must become a tracepoint before the kernel can open it.
    Probe(String),
    /// Time on the CPU: cycles where there is a counter for them, or else `cpu-clock`.
    CpuTime,
    /// Any event of a PMU. Sample bits and flags that are set here are kept.
    Pmu(Box<Attr>),
    /// Whatever events a recording holds.
    Recorded,
}

/// Where an event has to be watched.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Scope {
    /// Only where the target itself fires it: samples, system calls, faults.
    #[default]
    Target,
    /// On every CPU, as it is about the target but fired elsewhere: wakeups, completions.
    /// The consumer keeps what concerns it.
    Machine,
}

/// How often to sample.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Rate {
    /// Once in so many occurrences; 1 for all of them.
    Period(u64),
    /// So many times a second of running.
    Frequency(u64),
    /// Never. It is counted in a group with the last sampled request before it, which must watch whole CPUs.
    /// Just before each sample of that, and at the end, every event of the group gives a
    /// [`Reading`](crate::counters::Reading) of what it has added.
    Counted,
}

/// How a user stack is found.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Unwind {
    /// The kernel follows frame pointers.
    #[default]
    FramePointers,
    /// The kernel copies registers and stack, for the consumer to unwind.
    Dwarf {
        /// The bytes of stack to copy.
        stack_size: u32,
        /// The registers that the unwinder needs, as a `sample_regs_user` mask.
        registers: u64,
    },
    /// The CPU keeps the call stack in its last-branch records.
    Lbr,
}

/// The stack to take with each sample.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct StackRequest {
    /// How to find user frames.
    pub unwind: Unwind,
    /// Whether user frames are wanted.
    pub user: bool,
    /// Whether kernel frames are wanted.
    pub kernel: bool,
    /// The most frames wanted.
    pub max_depth: Option<u16>,
}

impl Default for StackRequest {
    fn default() -> Self {
        Self { unwind: Unwind::default(), user: true, kernel: true, max_depth: None }
    }
}

/// Privilege levels whose samples are not wanted.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Exclude {
    /// Programs.
    pub user: bool,
    /// The kernel.
    pub kernel: bool,
    /// Everything but guests.
    pub host: bool,
    /// Guests.
    pub guest: bool,
}

/// A loaded BPF program.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    pub(crate) code: Arc<OwnedFd>,
    /// Set if it decides nothing, and only leads to a program that may come later.
    pub(crate) junction: Option<Arc<crate::live::gate::Junction>>,
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.code.as_fd()
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.code.as_raw_fd() == other.code.as_raw_fd()
    }
}

impl Eq for Program {}

/// One event, or a family of them, with all that decides how it is opened.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct EventRequest {
    /// The event.
    pub kind: EventKind,
    /// The name to list it under and to find it by in a recording, where that is not its own.
    pub label: Option<String>,
    /// A test on its fields. The kernel applies it if it can.
    pub filter: Option<String>,
    /// Only on these CPUs.
    pub cpus: Option<CpuSet>,
    /// Where to watch it.
    pub scope: Scope,
    /// How often to sample it.
    pub rate: Rate,
    /// The stack to take.
    pub stack: Option<StackRequest>,
    /// Levels to leave out.
    pub exclude: Exclude,
    /// Whether the consumer can do without it.
    pub optional: bool,
    /// Whether the kernel is asked for it only if the request before it failed. A recording gives both.
    pub fallback: bool,
    /// Whether a sample without a stack is to name its language's function: see [`naming_leaf`](Self::naming_leaf).
    pub names_leaf: bool,
    pub(crate) program: Option<Program>,
    /// The eBPF program that writes its samples, and that sees to the target and the filter itself.
    pub(crate) feeder: Option<crate::live::gate::Feeder>,
    pub(crate) user_registers: u64,
    pub(crate) is_grouped: bool,
    pub(crate) is_without_addresses: bool,
    pub(crate) counts_threads: bool,
    pub(crate) prefers_clock: bool,
}

impl EventRequest {
    /// Every occurrence of an event, fired by the target, with no filter or stack.
    pub fn new(kind: EventKind) -> Self {
        Self {
            kind,
            label: None,
            filter: None,
            cpus: None,
            scope: Scope::Target,
            rate: Rate::Period(1),
            stack: None,
            exclude: Exclude::default(),
            optional: false,
            fallback: false,
            names_leaf: false,
            program: None,
            feeder: None,
            user_registers: 0,
            is_grouped: false,
            is_without_addresses: false,
            counts_threads: false,
            prefers_clock: false,
        }
    }

    /// A tracepoint, or all that match the globs.
    pub fn tracepoint(system: &str, name: &str) -> Self {
        Self::new(EventKind::Tracepoint { system: system.into(), name: name.into() })
    }

    /// Samples of where the CPU is.
    pub fn cpu_time(frequency_hz: u64) -> Self {
        Self { rate: Rate::Frequency(frequency_hz), ..Self::new(EventKind::CpuTime) }
    }

    /// Takes [`EventKind::CpuTime`] from the clock even where there is a cycle counter, unless the request needs that.
    /// Only then does each sample stand for a known time: the kernel shortens a counter's period on a CPU that idles.
    #[must_use]
    pub fn by_clock(self) -> Self {
        Self { prefers_clock: true, ..self }
    }

    /// An event of a PMU, listed under `name`.
    pub fn pmu(name: &str, attr: Attr) -> Self {
        Self { label: Some(name.into()), ..Self::new(EventKind::Pmu(Box::new(attr))) }
    }

    /// What a typed event asks for: its filter and its `stack`, `max-stack` and `cpus` attributes.
    pub fn from_spec(spec: &EventSpec) -> Result<Self> {
        let mut request = match spec.kind() {
            SpecKind::Tracepoint { system, name } => Self::tracepoint(system, name),
            SpecKind::Probe => Self::new(EventKind::Probe(spec.name().into())),
            SpecKind::Analyzer => {
                return Err(Error::usage(format!(
                    "'{}' is not an event: write it as system:name, such as sched:sched_switch (`perfscope list` shows them)",
                    spec.name()
                )));
            }
        };
        request.filter = spec.filter().map(Into::into);
        request.cpus = spec.value("cpus").map(str::parse).transpose()?;
        let depth = |text: &str| {
            let depth = text.parse().ok().filter(|&depth| depth > 0);
            depth.ok_or_else(|| {
                Error::usage(format!("max-stack={text} must be a number from 1 to 65535"))
            })
        };
        let max_depth = spec.value("max-stack").map(depth).transpose()?;
        if spec.has("stack") || max_depth.is_some() {
            request.stack = Some(StackRequest { max_depth, ..StackRequest::default() });
        }
        Ok(request)
    }

    /// Keeps only the occurrences that pass `filter`.
    #[must_use]
    pub fn with_filter(self, filter: impl Into<String>) -> Self {
        Self { filter: Some(filter.into()), ..self }
    }

    /// Keeps only the samples for which a loaded BPF program returns non-zero. Those that it drops are not losses.
    ///
    /// The program's type must suit the event: `perf_event` for a counter or clock, `tracepoint` for a tracepoint and
    /// `kprobe` for a probe. The kernel ties the last two to the tracepoint itself, so what they drop is hidden from
    /// every other perf user of it too. Only a [`LiveSource`](crate::LiveSource) can run it.
    #[must_use]
    #[cfg_attr(not(feature = "bpf"), allow(dead_code))]
    pub(crate) fn with_bpf_filter(self, program: Arc<OwnedFd>) -> Self {
        Self { program: Some(Program { code: program, junction: None }), ..self }
    }

    /// Whether it has been given an eBPF program.
    pub fn has_program(&self) -> bool {
        self.program.is_some()
    }

    /// Takes a stack with each sample, or none.
    #[must_use]
    pub fn with_stack(self, stack: Option<StackRequest>) -> Self {
        Self { stack, ..self }
    }

    /// Where it takes no stack, asks for a [`mixed_stack`](crate::Event::mixed_stack) of the innermost function alone,
    /// if that is a language's. It applies to timers and counters.
    #[must_use]
    pub fn naming_leaf(self) -> Self {
        Self { names_leaf: true, ..self }
    }

    /// Takes these user registers with each sample, as a `sample_regs_user` mask.
    #[must_use]
    pub fn with_user_registers(self, user_registers: u64) -> Self {
        Self { user_registers, ..self }
    }

    /// Watches every CPU, whatever the target: [`Scope::Machine`].
    #[must_use]
    pub fn machine_wide(self) -> Self {
        Self { scope: Scope::Machine, ..self }
    }

    /// Samples it in a group that the request before it leads, as some PMUs demand of some events.
    #[must_use]
    pub fn grouped(self) -> Self {
        Self { is_grouped: true, ..self }
    }

    /// Says that its samples' addresses are never named, so that no mappings are needed for it.
    #[must_use]
    pub fn without_addresses(self) -> Self {
        Self { is_without_addresses: true, ..self }
    }

    /// Has the kernel tell its count in each thread that the target creates, as that thread ends. The count comes as a
    /// [`SideBand::Other`](crate::SideBand::Other) with a `PERF_RECORD_READ`.
    #[must_use]
    pub fn counting_threads(self) -> Self {
        Self { counts_threads: true, ..self }
    }

    /// Lets the run go on if the kernel or the recording lacks it.
    #[must_use]
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Makes it an optional stand-in for the request before it.
    #[must_use]
    pub fn fallback(self) -> Self {
        Self { optional: true, fallback: true, ..self }
    }

    /// The event's name, or its pattern.
    pub fn name(&self) -> String {
        match (&self.label, &self.kind) {
            (Some(name), _) | (None, EventKind::Probe(name)) => name.clone(),
            (None, EventKind::Tracepoint { system, name }) => format!("{system}:{name}"),
            (None, EventKind::CpuTime) => "cpu-clock".into(),
            (None, EventKind::Pmu(attr)) => format!("{}/config={:#x}/", attr.pmu, attr.config),
            (None, EventKind::Recorded) => "*".into(),
        }
    }
}
