//! The events of `perfscope record`, in perf's terms and with perf's defaults.

use perfscope_core::attr::events::Hardware;
use perfscope_core::attr::{branch, flag, pmu, sample};
use perfscope_core::counters::Pmus;
use perfscope_core::{
    Error, ErrorKind, Event, EventKind, EventRequest, Notice, Rate, Result, Slot, StackRequest,
    Target, Unwind,
};

use crate::report::Report;
use crate::{Analyzer, Context, Needs};

const FREQUENCY: u64 = 4000;

/// What to record. By default it is CPU time, 4,000 times a second.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CaptureOptions {
    /// Lists of events in perf's syntax, each with the filters of its tracepoints.
    pub events: Vec<(String, Vec<String>)>,
    /// For events that name no rate of their own.
    pub rate: Option<Rate>,
    /// For events that name no stack of their own.
    pub stack: Option<StackRequest>,
    /// Take each sample's data address and source.
    pub data: bool,
    /// Take the CPU's last branches.
    pub branches: bool,
    /// Sample only user code.
    pub all_user: bool,
    /// Sample only the kernel.
    pub all_kernel: bool,
    /// Refuse a kernel that cannot stamp samples with `CLOCK_MONOTONIC`.
    pub monotonic: bool,
    /// Keep each event's count in every thread that the target creates, for [`ThreadCounts`](super::ThreadCounts).
    pub thread_counts: bool,
}

/// An analyzer that only asks for events, and leaves them to a [`Recorder`](super::Recorder).
#[derive(Clone, Debug)]
pub struct Capture {
    options: CaptureOptions,
    requests: Vec<EventRequest>,
    ungrouped: Vec<String>,
}

impl Capture {
    /// Reads the events' names, with this machine's PMUs.
    pub fn new(options: CaptureOptions) -> Result<Self> {
        let mut ungrouped = Vec::new();
        Ok(Self { requests: options.requests(&mut ungrouped)?, options, ungrouped })
    }
}

impl CaptureOptions {
    fn requests(&self, ungrouped: &mut Vec<String>) -> Result<Vec<EventRequest>> {
        let mut typed = Vec::new();
        for (list, filters) in &self.events {
            for counter in Pmus::this_machine().parse(list)? {
                ungrouped.extend(counter.joins_group.then(|| counter.name()));
                for mut request in counter.requests() {
                    let filters = request.filter.take().into_iter().chain(filters.iter().cloned());
                    request.filter = filters.reduce(|all, next| format!("({all}) && ({next})"));
                    typed.push((request, counter.rate));
                }
            }
        }
        if typed.is_empty() {
            // Only the CPU's own counters know of branches.
            let cycles = EventRequest::pmu("cycles", Hardware::CPU_CYCLES.into());
            typed.push((
                if self.branches { cycles } else { EventRequest::cpu_time(FREQUENCY) },
                None,
            ));
        }
        let is_pmu = |(request, _): &(EventRequest, _)| matches!(request.kind, EventKind::Pmu(_));
        if (self.data || self.branches) && !typed.iter().any(is_pmu) {
            return Err(Error::usage(
                "-d and -b need an event that has addresses or branches, such as -e page-faults or -e cycles",
            ));
        }
        if self.branches && self.stack.is_some_and(|stack| stack.unwind == Unwind::Lbr) {
            return Err(Error::usage(
                "-b and --call-graph lbr both need the CPU's branch records; choose one",
            ));
        }
        let requests: Vec<_> =
            typed.into_iter().map(|(request, rate)| self.complete(request, rate)).collect();
        match requests.iter().find(|request| request.exclude.user && request.exclude.kernel) {
            Some(request) if self.all_user || self.all_kernel => Err(Error::usage(format!(
                "{} leaves nothing to sample beside --all-user or --all-kernel; drop one of the two",
                request.name()
            ))),
            _ => Ok(requests),
        }
    }

    fn complete(&self, mut request: EventRequest, typed_rate: Option<Rate>) -> EventRequest {
        let mut usual_rate = Rate::Period(1);
        if let EventKind::Pmu(attr) = &mut request.kind {
            attr.sample_type |= if self.data { sample::ADDR | sample::DATA_SRC } else { 0 };
            if self.branches {
                attr.sample_type |= sample::BRANCH_STACK;
                attr.branch_sample_type = branch::ANY;
            }
            if attr.pmu != pmu::BREAKPOINT {
                usual_rate = Rate::Frequency(FREQUENCY);
            }
        } else if request.kind == EventKind::CpuTime {
            usual_rate = Rate::Frequency(FREQUENCY);
        }
        request.names_leaf = usual_rate != Rate::Period(1);
        let rate = typed_rate.or(self.rate);
        request.rate = rate.unwrap_or(usual_rate);
        request.stack = request.stack.or(self.stack);
        request.exclude.kernel |= self.all_user;
        request.exclude.user |= self.all_kernel;
        if self.thread_counts { request.counting_threads() } else { request }
    }
}

impl Analyzer for Capture {
    fn needs(&self, target: &Target) -> Needs {
        let mut needs = Needs::events(self.requests.clone());
        // perf's unwinder finds a file's base from its first mapping, which holds no code.
        let unwinds =
            self.options.stack.is_some_and(|stack| matches!(stack.unwind, Unwind::Dwarf { .. }));
        (needs.mappings, needs.data_mappings) = (target.is_tasks(), self.options.data || unwinds);
        needs.under_way = needs.has_tracepoint("sched", "sched_switch")
            || needs.has_tracepoint("raw_syscalls", "sys_exit");
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        if self.options.monotonic && !slots.iter().all(|slot| slot.attr.has(flag::USE_CLOCKID)) {
            let text = "this kernel stamps samples only with its own clock; -k needs Linux 4.1";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        for name in &self.ungrouped {
            let text = format!("{name} is sampled on its own, not together with its group");
            cx.notice(Notice::new("group_split", text));
        }
        Ok(())
    }

    fn event(&mut self, _slot: &Slot, _event: &Event<'_>, _cx: &mut Context<'_>) {}

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }
}
