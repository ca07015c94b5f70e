//! Programs that decide which samples reach a ring.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use aya::programs::{Program, ProgramError};

use super::loader::{Settings, refused, too_much_for_kernel};
use crate::{Error, EventKind, EventRequest, Result};

/// No filter's object comes near this.
const MAX_OBJECT_BYTES: u64 = 64 << 20;

/// Tests of the task that a sample interrupts, and of its CPU. A sample is kept if it passes all that are given.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct SampleTests {
    /// Whether interrupts were off. Only a sample from an NMI can find them so.
    pub irqs_disabled: Option<bool>,
    /// Whether the task had been asked to give up its CPU.
    pub need_resched: Option<bool>,
    /// Any process but this.
    pub excluded_pid: Option<u32>,
    /// At least so many runnable tasks on the CPU, the running one included.
    pub least_running: Option<u32>,
    /// At most so many.
    pub most_running: Option<u32>,
    /// This scheduling policy, as `sched_setscheduler` numbers it.
    pub policy: Option<u32>,
    /// One of these kernel priorities.
    pub priorities: Option<Vec<u8>>,
}

/// A loaded program that keeps a sample by returning 1, and drops it by returning 0.
#[derive(Clone, Debug)]
pub struct Filter {
    program: Arc<OwnedFd>,
    is_for_tracepoints: bool,
    /// The one tracepoint that its section names, as `system:name`.
    tracepoint: Option<String>,
}

impl Filter {
    /// A filter for samples of a timer or counter.
    pub fn from_tests(tests: &SampleTests) -> Result<Self> {
        let mut settings = Settings::new()?;
        for (name, value) in [
            ("irqs_disabled", tests.irqs_disabled.map(u32::from)),
            ("need_resched", tests.need_resched.map(u32::from)),
            ("excluded_pid", tests.excluded_pid),
            ("least_running", tests.least_running),
            ("most_running", tests.most_running),
            ("policy", tests.policy),
        ] {
            value.into_iter().for_each(|value| settings.set(name, value));
        }
        if let Some(priorities) = &tests.priorities {
            let each = (0..=u8::MAX).map(|priority| priorities.contains(&priority).into());
            settings.set("some_priorities", true);
            settings.set_bytes("priorities", each.collect());
        }
        settings.set("is_arm64", cfg!(target_arch = "aarch64"));
        settings.set("need_resched_flag", need_resched_flag());
        let need = match tests.least_running.or(tests.most_running) {
            Some(_) => "5.10 or later, with CONFIG_FAIR_GROUP_SCHED to count runnable tasks",
            None => "5.10 or later",
        };
        Self::load(&settings, include_bytes!("objects/sample_filter.o"))
            .map_err(|error| too_much_for_kernel(error, "the sample filters", need))
    }

    /// The one program in an object file: in a section `perf_event` for samples of a timer or counter, or in
    /// `tracepoint/SYSTEM/NAME` for that tracepoint, or in `tracepoint` for any tracepoint or probe.
    ///
    /// The kernel runs the second kind once for all who trace that event through perf, and hides from them all
    /// what it drops.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |cause| Error::io(format!("read {}", path.display()), cause);
        let file = std::fs::metadata(path).map_err(unreadable)?;
        if file.len() > MAX_OBJECT_BYTES {
            let text = format!("a filter's object has {} MiB at most", MAX_OBJECT_BYTES >> 20);
            return Err(Error::usage(text).about(path.display()));
        }
        let bytes =
            if file.is_file() { std::fs::read(path).map_err(unreadable)? } else { Vec::new() };
        const EM_BPF: &[u8] = &247u16.to_ne_bytes();
        let outcome = if bytes.starts_with(b"\x7fELF") && bytes.get(18..20) == Some(EM_BPF) {
            // aya trusts some of the lengths in an object.
            std::panic::catch_unwind(|| Self::load(&Settings::default(), &bytes))
                .unwrap_or_else(|_| Err(Error::input("the object is damaged; compile it again")))
        } else {
            Err(Error::usage(
                "it is not an eBPF object; make one with `clang -target bpf -O2 -g -c FILE.c`",
            ))
        };
        outcome.map_err(|error| error.about(path.display()))
    }

    fn load(settings: &Settings, object: &[u8]) -> Result<Self> {
        let tracepoint = named_tracepoint(object);
        let mut object = settings.open(object)?;
        let mut programs: Vec<_> = object.programs_mut().map(|(_, program)| program).collect();
        let (loaded, is_for_tracepoints) = match &mut programs[..] {
            [Program::PerfEvent(program)] => (program.load(), false),
            [Program::TracePoint(program)] => (program.load(), true),
            _ => {
                return Err(Error::usage(
                    "a filter is one program, in a section named perf_event or tracepoint",
                ));
            }
        };
        // The program keeps its maps alive.
        let descriptor = loaded.and_then(|()| {
            programs[0].fd()?.as_fd().try_clone_to_owned().map_err(ProgramError::from)
        });
        let program = descriptor.map_err(|cause| refused("load the filter", &cause))?;
        Ok(Self { program: Arc::new(program), is_for_tracepoints, tracepoint })
    }

    /// Whether it is of the kind that other tracers feel too.
    pub fn is_for_tracepoints(&self) -> bool {
        self.is_for_tracepoints
    }

    /// The events that it is for, in words.
    pub fn purpose(&self) -> &str {
        match (&self.tracepoint, self.is_for_tracepoints) {
            (Some(name), true) => name,
            (None, true) => "tracepoints and probes",
            (_, false) => "the samples of a timer or counter",
        }
    }

    /// Whether it is for this event.
    pub fn suits(&self, request: &EventRequest) -> bool {
        match request.kind {
            EventKind::Tracepoint { .. } | EventKind::Probe(_) => {
                self.is_for_tracepoints
                    && self.tracepoint.as_ref().is_none_or(|name| *name == request.name())
            }
            EventKind::CpuTime | EventKind::Pmu(_) => {
                !self.is_for_tracepoints && request.name() != crate::system_calls::EVENT
            }
            EventKind::Recorded => false,
        }
    }

    /// Sets it on each of the requests that it suits.
    pub fn apply(&self, requests: &mut [EventRequest]) {
        for request in requests.iter_mut().filter(|request| self.suits(request)) {
            *request = request.clone().with_bpf_filter(Arc::clone(&self.program));
        }
    }
}

/// aya does not give a program's section, so its name is looked for among the object's strings.
fn named_tracepoint(object: &[u8]) -> Option<String> {
    object.split(|&byte| byte == 0).find_map(|string| {
        let section = str::from_utf8(string).ok()?;
        let mut parts = section.strip_prefix(".rel").unwrap_or(section).split('/');
        let (kind, system, name) = (parts.next()?, parts.next()?, parts.next()?);
        matches!(kind, "tracepoint" | "tp").then(|| format!("{system}:{name}"))
    })
}

/// The bit of `TIF_NEED_RESCHED`. It is a macro, which BTF does not keep.
fn need_resched_flag() -> u32 {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok());
    let version: (u32, u32) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    match version {
        _ if cfg!(target_arch = "aarch64") => 1,
        // x86 took up the numbering that is common to architectures.
        _ if version >= (6, 18) => 4,
        _ => 3,
    }
}
