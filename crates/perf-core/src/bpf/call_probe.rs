//! The programs that record single system calls, and the source that they work beside.

use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aya::Ebpf;
use aya::maps::Map;
use aya::programs::{Program, ProgramError};
use rustc_hash::FxHashSet;

use super::collector::{BEFORE, CLOSED, OPEN, cgroup_hook, name_target, room_for_threads, visit};
use super::companion::with_locked_memory;
use super::loader::{Settings, kernel_types, refused, too_much_for_kernel};
use super::maps::{RawMap, times_skipped};
use super::summary::{configure_registers, configure_target};
use crate::live::gate::Feeder;
use crate::live::survey;
use crate::system_calls::{self, CallPlan, CallRecord, Capture};
use crate::{
    Error, ErrorKind, Event, EventRequest, LiveBuilder, LiveSource, Loss, Notice, Progress, Result,
    SideBand, Sink, Snapshot, Source, StackRequest, Stage, Staged, Target,
};

/// Each has its program, named `on_` and this. The entry comes last, so that no call is left open.
const TRACEPOINTS: [&str; 6] = [
    "sched_process_exit",
    "task_newtask",
    "sched_process_exec",
    "signal_deliver",
    "sys_exit",
    "sys_enter",
];
const CHECK_PERIOD_NS: u64 = 500_000_000;

// As in `struct thread`.
const UNSEEN: u32 = 0;
const HOLDING: u32 = 3;
const CALL_WORD: usize = 4;

/// Writes the [records of system calls](crate::system_calls). The programs use raw tracepoints, so other tracers lose
/// nothing. Its steps are `load`, `prepare`, opening the source, `follow` and `over`.
pub struct CallProbe {
    object: Ebpf,
    window: RawMap,
    counts: RawMap,
    threads: RawMap,
    named: Arc<RawMap>,
    entries: u32,
    than_ns: u64,
    /// What is taken of a thread that is still in a call at the end. Only a named target's memory is read.
    last_stack: Option<StackRequest>,
}

impl std::fmt::Debug for CallProbe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CallProbe").finish_non_exhaustive()
    }
}

impl CallProbe {
    /// Loads the programs and ties them to the [`request`](crate::system_calls::request), with room for `entries` threads.
    pub fn load(
        capture: &Capture,
        target: &Target,
        request: &mut EventRequest,
        entries: Option<u32>,
    ) -> Result<Self> {
        let mut settings = Settings::new()?;
        let entries = entries.unwrap_or_else(room_for_threads).max(1);
        configure_target(&mut settings, target);
        configure_registers(&mut settings);
        settings.set("starts_on_exec", target.follows_command());
        settings.set("ignored_pid", std::process::id());
        settings.set("than_ns", capture.than_ns);
        settings.set("only_failed", capture.only_failed);
        settings.set("tells_signals", capture.signals);
        settings.set("takes_stacks", request.stack.is_some());
        settings.size("threads", entries);
        settings.size("named", room_for_threads());
        let mut object = with_locked_memory(|| attach(&settings))
            .map_err(|error| too_much_for_kernel(error, "the probes of calls", "5.10 or later"))?;

        let feeder = Feeder::new(keep(&object, "outputs")?, keep(&object, "sequel")?);
        let mut take = |name| RawMap::new(object.take_map(name));
        let plans = take("plans")?;
        for (abi, number, plan) in capture.plans.iter().filter(|it| it.1 < Capture::NUMBERS) {
            plans.put((*abi as u32 * Capture::NUMBERS + number).into(), &plan.words())?;
        }
        if capture.other_numbers {
            plans.put((3 * Capture::NUMBERS).into(), &CallPlan::default().words())?;
        }
        let (window, counts) = (take(".data")?, take(".bss")?);
        let (threads, named) = (take("threads")?, Arc::new(take("named")?));
        request.feeder = Some(feeder);
        let (than_ns, last_stack) = (capture.than_ns, request.stack.filter(|_| target.is_tasks()));
        Ok(Self { object, window, counts, threads, named, entries, than_ns, last_stack })
    }

    /// Has the source tell the programs of cgroups that come and go.
    pub fn prepare(&self, mut builder: LiveBuilder) -> LiveBuilder {
        builder.on_cgroup = Some(cgroup_hook(&self.named));
        builder
    }

    /// Finds the source's target in the kernel. From then on the programs follow its forks.
    pub fn follow(&mut self, source: &LiveSource) -> Result<()> {
        let threads = source.catalog().origin.target_tids.as_deref().unwrap_or_default();
        name_target(&self.named, &source.watched.target, threads, &source.watched.cgroups)?;
        visit(&mut self.object, "find_threads")?;
        if self.shortfall()?[0] > 0 && source.watched.is_threads() {
            let (entries, threads) = (self.entries, threads.len());
            let text = format!(
                "eBPF has room for {entries} threads and the target has {threads}; raise --bpf-entries"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(())
    }

    /// The source, not yet started, with any probe at work. At its end, or just before `duration_ns` are over, it gives
    /// the entries of the calls that have not returned.
    pub fn over(
        probe: Option<Self>,
        source: &mut dyn Source,
        duration_ns: Option<u64>,
    ) -> impl Source {
        let index = source.catalog().events.iter().position(|event| event.feeder.is_some());
        let watch = probe.map(|probe| Watch {
            probe,
            index: index.unwrap_or(0),
            duration_ns,
            deadline_ns: u64::MAX,
            is_started: false,
            is_finished: false,
            seen: None,
            checked_ns: 0,
            told: [0; 2],
            failure: None,
        });
        Staged::new(source, watch)
    }

    /// How often a thread found no room, and how often the kernel skipped a program.
    fn shortfall(&self) -> Result<[u64; 2]> {
        let mut tasks = 0;
        self.counts.read(false, |words| tasks = words[1])?;
        let loaded = self.object.programs().filter_map(|(_, program)| program.fd().ok());
        Ok([tasks, loaded.map(|program| times_skipped(program.as_fd())).sum()])
    }
}

fn attach(settings: &Settings) -> Result<Ebpf> {
    let mut object = settings.open(include_bytes!("objects/call_trace.o"))?;
    let types = kernel_types()?;
    for name in
        TRACEPOINTS.map(|name| format!("on_{name}")).into_iter().chain(["find_threads".into()])
    {
        let attached = match object.program_mut(&name) {
            Some(Program::RawTracePoint(program)) => {
                program.load().and_then(|()| program.attach(&name["on_".len()..])).map(drop)
            }
            Some(Program::Iter(program)) => program.load("task", &types),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        attached.map_err(|cause| refused(&format!("run the eBPF program {name}"), &cause))?;
    }
    Ok(object)
}

fn keep(object: &Ebpf, name: &str) -> Result<OwnedFd> {
    let Some(Map::PerfEventArray(map) | Map::ProgramArray(map)) = object.map(name) else {
        return Err(Error::input("the eBPF object lacks one of its maps"));
    };
    map.fd().as_fd().try_clone_to_owned().map_err(|cause| Error::io("use an eBPF map", cause))
}

struct Watch {
    probe: CallProbe,
    /// The event's place in the catalog.
    index: usize,
    duration_ns: Option<u64>,
    deadline_ns: u64,
    is_started: bool,
    is_finished: bool,
    /// The threads that have entered or left a call, once this batch has needed to know.
    seen: Option<FxHashSet<u32>>,
    checked_ns: u64,
    told: [u64; 2],
    failure: Option<Error>,
}

impl Watch {
    fn set_window(&mut self, state: u64) {
        let outcome = self.probe.window.put(0, &[state, 0, self.deadline_ns, 0]);
        self.note(outcome);
    }

    fn note(&mut self, outcome: Result<()>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    fn has_seen(&mut self, tid: u32) -> bool {
        if self.seen.is_none() {
            let mut seen = FxHashSet::default();
            let outcome = self.probe.threads.read(false, |thread| {
                seen.extend((thread[0] as u32 != UNSEEN).then_some((thread[0] >> 32) as u32));
            });
            self.note(outcome);
            self.seen = Some(seen);
        }
        self.seen.as_ref().is_some_and(|seen| seen.contains(&tid))
    }

    /// The consumer takes nothing from the deadline on.
    #[inline]
    fn reach(&mut self, time_ns: u64, sink: &mut dyn Sink) {
        if time_ns >= self.deadline_ns {
            self.finish(self.deadline_ns.saturating_sub(1), sink);
        }
    }

    #[cold]
    fn finish(&mut self, time_ns: u64, sink: &mut dyn Sink) {
        if std::mem::replace(&mut self.is_finished, true) {
            return;
        }
        self.set_window(CLOSED);
        self.tell_losses(time_ns, sink);
        let (index, than_ns, mut blocked) = (self.index, self.probe.than_ns, Vec::new());
        let outcome = self.probe.threads.read(false, |thread| {
            if thread[0] as u32 != HOLDING {
                return;
            }
            let bytes: Vec<_> =
                thread[CALL_WORD..].iter().flat_map(|it| it.to_le_bytes()).collect();
            if let Some(call) = CallRecord::parse(&bytes)
                && call.stage == system_calls::Stage::Entered
                && call.start_ns <= time_ns
            {
                let tid = if call.thread >> 31 == 0 { call.thread } else { 0 };
                let payload = &bytes[..call.size()];
                let _ = sink.event(&Event::new(index, time_ns, call.cpu, call.pid, tid, payload));
                if tid != 0 && time_ns - call.start_ns >= than_ns {
                    blocked.push((call.pid, tid));
                }
            }
        });
        self.note(outcome);
        // A stack comes with a call's exit, which these have not had.
        if let Some(stack) = self.probe.last_stack {
            survey::tell_of(blocked, stack, time_ns, sink);
        }
    }

    fn tell_losses(&mut self, time_ns: u64, sink: &mut dyn Sink) {
        self.checked_ns = time_ns;
        let now = match self.probe.shortfall() {
            Ok(now) => now,
            Err(error) => return self.note(Err(error)),
        };
        let before = std::mem::replace(&mut self.told, now);
        let [tasks, skipped] = [0, 1].map(|kind| now[kind].saturating_sub(before[kind]));
        if tasks > 0 {
            let text = format!(
                "eBPF's room for {} threads was full, so some are missing altogether; raise --bpf-entries",
                self.probe.entries
            );
            sink.notice(&Notice::loss("ebpf_lost", text));
        }
        if skipped > 0 {
            let text = "the kernel skipped an eBPF program that was running already, so some calls are missing \
                        or lack their times";
            sink.notice(&Notice::loss("ebpf_lost", text));
        }
        if tasks + skipped > 0 {
            sink.lost(&Loss::new(time_ns, time_ns, Event::UNKNOWN, tasks + skipped));
        }
    }
}

impl<S: Source + ?Sized> Stage<S> for Option<Watch> {
    fn is_idle(&self) -> bool {
        self.is_none()
    }

    fn starting(&mut self, _sink: &mut dyn Sink) {
        if let Some(watch) = self.as_mut().filter(|watch| !watch.is_started) {
            watch.is_started = true;
            // A write is not atomic, so the times are in place before the state changes.
            watch.set_window(BEFORE);
            watch.set_window(OPEN);
        }
    }

    fn started(&mut self, start_ns: Option<u64>) {
        if let (Some(watch), Some(start_ns)) = (self, start_ns)
            && let Some(duration_ns) = watch.duration_ns.take()
        {
            watch.deadline_ns = start_ns.saturating_add(duration_ns);
            watch.set_window(OPEN);
        }
    }

    /// Before the command is ended, which would break off its calls.
    fn stopping(&mut self) {
        self.iter_mut().for_each(|watch| watch.set_window(CLOSED));
    }

    fn check(&mut self) -> Result<()> {
        self.as_mut().and_then(|watch| watch.failure.take()).map_or(Ok(()), Err)
    }

    #[inline]
    fn event(&mut self, event: &Event<'_>, sink: &mut dyn Sink) -> ControlFlow<()> {
        self.iter_mut().for_each(|watch| watch.reach(event.time_ns, sink));
        sink.event(event)
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, sink: &mut dyn Sink) {
        self.iter_mut().for_each(|watch| watch.reach(time_ns, sink));
        sink.side_band(time_ns, record);
        if let (Some(watch), SideBand::UnderWay(thread)) = (self, record)
            && thread.call.is_some()
            && watch.has_seen(thread.tid)
        {
            let (index, payload) = (watch.index, CallRecord::moved_on(thread.tid));
            let _ = sink
                .event(&Event::new(index, time_ns, thread.cpu, thread.pid, thread.tid, &payload));
        }
    }

    fn lost(&mut self, loss: &Loss, sink: &mut dyn Sink) {
        self.iter_mut().for_each(|watch| watch.reach(loss.start_ns, sink));
        sink.lost(loss);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, sink: &mut dyn Sink) {
        self.iter_mut().for_each(|watch| watch.reach(snapshot.time_ns, sink));
        sink.snapshot(snapshot);
    }

    fn advanced(&mut self, _source: &mut S, progress: Progress, sink: &mut dyn Sink) {
        let Some(watch) = self else { return };
        let (Progress::Until(time_ns) | Progress::Ended(time_ns)) = progress;
        watch.seen = None;
        watch.reach(time_ns, sink);
        if matches!(progress, Progress::Ended(_)) {
            watch.finish(time_ns, sink);
        } else if !watch.is_finished && time_ns >= watch.checked_ns + CHECK_PERIOD_NS {
            watch.tell_losses(time_ns, sink);
        }
    }
}
