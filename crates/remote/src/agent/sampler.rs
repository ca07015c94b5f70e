//! Samples, unwinds and sums. It reads no symbols but the kernel's and those of JIT code.

use std::cell::RefCell;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use perfscope_analyzers::report::{FrameKind, Report};
use perfscope_analyzers::{Analyzer, Context, Needs, Output, Run, StackEntry, StackId, TaskName};
use perfscope_core::attr::flag;
use perfscope_core::{
    CpuSet, Event, EventKind, EventRequest, Notice, Rate, Result, SideBand, Slot, StackRequest,
    Target, Totals,
};
use perfscope_symbols::{DebugSearch, Symbolizer};
use rustc_hash::FxHashMap;

use super::labels::{Cgroups, container_in};
use super::{Agent, News, Teller};
use crate::moment::{nanos, now_ns};
use crate::token::random_id;
use crate::wire::{
    CodeKind, Function, Location, Module, Numbered, PROFILE_VERSION, Profile, Stack, Thread,
};

/// A profile with this many frames is sent early, so that none nears the collector's limit.
const MAX_FRAMES: usize = if cfg!(test) { 500 } else { 500_000 };
/// A run remembers every stack and file that it has seen. Past these it is started afresh.
const RENEW_AT_STACKS: usize = if cfg!(test) { 200 } else { 200_000 };
const RENEW_AFTER: Duration = Duration::from_secs(6 * 3600);
const UNWIND_TABLE_BYTES: usize = 128 << 20;

/// What to sample.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) target: Target,
    pub(super) rate: Rate,
    pub(super) max_depth: Option<u16>,
    pub(super) duration: Option<Duration>,
    pub(super) interval: Option<Duration>,
    pub(super) task: String,
}

/// A profile whose modules still lack their ids, with the files that those come from.
pub(super) struct Batch {
    pub(super) profile: Profile,
    pub(super) binaries: Vec<(u32, perfscope_symbols::Binary)>,
}

/// Samples until the plan, the target or `stop` ends it. Gives a launched command's status.
pub(super) fn sample(
    agent: &Agent,
    plan: &Plan,
    stop: &Arc<AtomicBool>,
    batches: &Sender<Batch>,
    teller: &Teller,
) -> Result<Option<u8>> {
    let started = Instant::now();
    loop {
        let head = Profile {
            version: PROFILE_VERSION,
            run: random_id()?.into(),
            host: agent.host.clone(),
            task: plan.task.clone(),
            whole_machine: !plan.target.is_tasks(),
            next_within_ns: plan.interval.map_or(0, nanos),
            ..Profile::default()
        };
        let blind_spots = BlindSpots::default();
        let mut sampler = Sampler::new(plan, head, batches, &blind_spots);
        // A production host downloads nothing.
        let search = DebugSearch::default().debuginfod([""; 0]);
        let symbols =
            Symbolizer::builder().inlines(false).search(search).memory_limit(UNWIND_TABLE_BYTES);
        let finished = Run::new(plan.target.clone())
            .interval_ns(plan.interval.map(nanos))
            .duration_ns(
                plan.duration
                    .map(|duration| nanos(duration.saturating_sub(started.elapsed())).max(1)),
            )
            .ring_pages(agent.ring_pages)
            .stacks(agent.stacks)
            .symbols(symbols)
            .stop_flag(Arc::clone(stop))
            .live(&mut sampler, &mut Notices(teller, &blind_spots))?;
        teller.send(News::Sampled(finished.totals));
        if !sampler.is_renewing || stop.load(Ordering::Relaxed) {
            return Ok(finished.exit_status);
        }
    }
}

/// What a run has missed, in the source's words.
#[derive(Default)]
struct BlindSpots(RefCell<Vec<Notice>>);

impl BlindSpots {
    fn observe(&self, notice: &Notice) {
        // A profile has counts of its own for these two.
        if notice.is_loss() && !matches!(notice.code(), "events_lost" | "throttled") {
            self.0.borrow_mut().push(notice.clone());
        }
    }

    /// A CPU or cgroup that was unwatched for a moment concerns only the profile that the moment fell in.
    fn take(&self) -> Vec<Notice> {
        let mut notices = self.0.borrow_mut();
        let all = notices.clone();
        notices.retain(|notice| !matches!(notice.code(), "cpu_unwatched" | "cgroup_unwatched"));
        all
    }
}

struct Notices<'a>(&'a Teller, &'a BlindSpots);

impl Output for Notices<'_> {
    fn report(&mut self, _report: &Report) -> Result<()> {
        Ok(())
    }

    fn notice(&mut self, notice: &Notice) {
        self.0.notice(notice.clone());
        self.1.observe(notice);
    }
}

struct Sampler<'a> {
    plan: &'a Plan,
    batches: &'a Sender<Batch>,
    blind_spots: &'a BlindSpots,
    /// What the next profile starts from.
    head: Profile,
    cgroups: Cgroups,
    thread_indexes: FxHashMap<(u32, TaskName), u32>,
    threads: Vec<Thread>,
    sums: FxHashMap<(u32, StackId), (u64, u64)>,
    frames: usize,
    /// The totals and the event time at the last profile.
    sent: (Totals, u64),
    stacks_seen: usize,
    started: Instant,
    has_begun: bool,
    is_renewing: bool,
}

impl<'a> Sampler<'a> {
    fn new(
        plan: &'a Plan,
        head: Profile,
        batches: &'a Sender<Batch>,
        blind_spots: &'a BlindSpots,
    ) -> Self {
        let (cgroups, thread_indexes, threads, sums, sent) = Default::default();
        let (frames, stacks_seen, started, is_renewing) = (0, 0, Instant::now(), false);
        Self {
            plan,
            batches,
            blind_spots,
            head,
            cgroups,
            thread_indexes,
            threads,
            sums,
            frames,
            sent,
            stacks_seen,
            started,
            has_begun: false,
            is_renewing,
        }
    }

    fn send(&mut self, cx: &mut Context<'_>) {
        let (totals, span) = (cx.totals(), cx.span());
        let (before, since_ns) = std::mem::replace(&mut self.sent, (totals, span.end));
        self.has_begun = true;
        let end_unix_ns = now_ns();
        let mut profile = Profile {
            start_unix_ns: end_unix_ns
                .saturating_sub(span.end.saturating_sub(span.start.max(since_ns))),
            end_unix_ns,
            lost: totals.lost - before.lost,
            late: totals.late - before.late,
            throttled: totals.throttled - before.throttled,
            threads: std::mem::take(&mut self.threads),
            ..self.head.clone()
        };
        if totals.lost_side_band > before.lost_side_band {
            let text = "records of names and mappings were lost, so some frames may lack names";
            profile.add_notice(&Notice::loss("side_band_lost", text));
        }
        self.blind_spots.take().iter().for_each(|notice| profile.add_notice(notice));
        self.thread_indexes.clear();
        self.frames = 0;

        let mut places = Places::default();
        for ((thread, stack), (samples, period)) in self.sums.drain() {
            let locations =
                cx.stack_entries(stack).iter().map(|&entry| places.index(entry, cx)).collect();
            profile.stacks.push(Stack { thread, locations, samples, period });
        }
        profile.modules =
            places.modules.into_list().into_iter().map(|(module, _)| module).collect();
        profile.locations = places.locations.into_list();
        // The receiver outlives every sampler.
        let _ = self.batches.send(Batch { profile, binaries: places.binaries });
    }
}

impl Analyzer for Sampler<'_> {
    fn needs(&self, _target: &Target) -> Needs {
        let mut stack = StackRequest::default();
        stack.max_depth = self.plan.max_depth;
        let mut request = EventRequest::new(EventKind::CpuTime).with_stack(Some(stack));
        request.rate = self.plan.rate;
        let mut needs = Needs::events([request]);
        needs.prefers_dwarf = true;
        needs
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        self.head.event = slots.first().map(|slot| slot.name.clone()).unwrap_or_default();
        if slots.iter().any(|slot| slot.attr.has(flag::EXCLUDE_KERNEL)) {
            let text = "the agent may not sample the kernel, so time there is missing";
            self.head.add_notice(&Notice::new("user_code_only", text));
        }
        Ok(())
    }

    fn event(&mut self, _slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let (stack, name) =
            (cx.stack(event).unwrap_or_else(|| cx.leaf(event)), cx.task_name(event.tid));
        let thread = *self.thread_indexes.entry((event.tid, name)).or_insert_with(|| {
            let cgroup = self.cgroups.of(event.pid);
            self.threads.push(Thread {
                pid: event.pid,
                tid: event.tid,
                name: name.or_unknown().into(),
                process_name: cx.task_name(event.pid).to_vec(),
                cgroup: cgroup.into(),
                container: container_in(cgroup).into(),
                host: String::new(),
            });
            self.frames += cgroup.len();
            self.threads.len() as u32 - 1
        });
        let (samples, period) = self.sums.entry((thread, stack)).or_insert_with(|| {
            self.frames += cx.stack_entries(stack).len();
            self.stacks_seen = self.stacks_seen.max(stack.index());
            (0, 0)
        });
        (*samples, *period) = (*samples + 1, period.saturating_add(event.period));
        if self.frames > MAX_FRAMES {
            self.send(cx);
        }
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, _cx: &mut Context<'_>) {
        self.cgroups.observe(record);
    }

    /// A blank profile opens the run, so that a kill in its first interval is told too.
    fn idle(&mut self, _cx: &mut Context<'_>) {
        if !std::mem::replace(&mut self.has_begun, true) {
            let [start_unix_ns, end_unix_ns] = [now_ns(); 2];
            let profile = Profile { start_unix_ns, end_unix_ns, ..self.head.clone() };
            let _ = self.batches.send(Batch { profile, binaries: Vec::new() });
        }
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.send(cx);
        self.cgroups.next_interval();
        // A new run would not find the children that a process or command has made since.
        let Target { pids, tids, command, cpus, .. } = &self.plan.target;
        let is_worn = self.stacks_seen > RENEW_AT_STACKS || self.started.elapsed() > RENEW_AFTER;
        let is_renewable = pids.is_empty() && tids.is_empty() && command.is_empty();
        if is_worn && is_renewable && cpus.as_ref().is_none_or(are_online) {
            self.is_renewing = true;
            cx.stop();
        }
        Report::new()
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.head.next_within_ns = 0;
        self.send(cx);
        Report::new()
    }
}

/// A new run would be refused while a CPU that it names is offline.
fn are_online(cpus: &CpuSet) -> bool {
    CpuSet::online().is_ok_and(|online| cpus.iter().all(|cpu| online.contains(cpu)))
}

/// The modules and locations of one profile.
#[derive(Default)]
struct Places {
    known: FxHashMap<StackEntry, u32>,
    /// Two builds can have one path, so files are told apart by where they are mapped.
    modules: Numbered<(Module, usize)>,
    locations: Numbered<Location>,
    binaries: Vec<(u32, perfscope_symbols::Binary)>,
}

impl Places {
    fn index(&mut self, entry: StackEntry, cx: &mut Context<'_>) -> u32 {
        if let Some(&index) = self.known.get(&entry) {
            return index;
        }
        let location =
            self.in_file(entry, cx.symbolizer()).unwrap_or_else(|| self.by_name(entry, cx));
        let index = self.locations.index(location);
        self.known.insert(entry, index);
        index
    }

    fn in_file(
        &mut self,
        StackEntry { location, .. }: StackEntry,
        symbolizer: &mut Symbolizer,
    ) -> Option<Location> {
        let binary = symbolizer.binary(location)?;
        let address = binary.address_of_offset(location.offset())?;
        let module =
            Module { path: binary.path().as_os_str().as_bytes().into(), ..Module::default() };
        let next = self.modules.len() as u32;
        let module = self.modules.index((module, binary.bytes().as_ptr().addr()));
        if module == next {
            self.binaries.push((module, binary.share()));
        }
        Some(Location { module, address, ..Location::default() })
    }

    /// Only the offset in the function is given: the address would mean nothing elsewhere,
    /// and would give away the kernel's layout.
    fn by_name(&mut self, entry: StackEntry, cx: &mut Context<'_>) -> Location {
        let frame = cx.frames_at(entry).pop().unwrap_or_default();
        let kind = match frame.kind {
            FrameKind::Kernel => CodeKind::Kernel,
            FrameKind::Jit => CodeKind::Jit,
            FrameKind::Python => CodeKind::Python,
            FrameKind::Java => CodeKind::Java,
            FrameKind::JavaScript => CodeKind::JavaScript,
            FrameKind::Go => CodeKind::Go,
            _ => CodeKind::User,
        };
        let module = Module { path: frame.module, build_id: String::new(), kind: kind.into() };
        let functions = vec![Function { name: frame.name, file: frame.file, line: frame.line }];
        let address = if entry.is_caller {
            0
        } else {
            cx.symbolizer().resolve(entry.location).function().offset()
        };
        Location {
            module: self.modules.index((module, 0)),
            address,
            functions,
            function_address: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use perfscope_analyzers::Collected;
    use perfscope_core::attr::{pmu, software};
    use perfscope_core::{Attr, Catalog, CatalogEvent, Origin, Privilege, Progress, Sink, Source};

    use super::*;

    /// One sample, five quiet intervals, 1,200 samples at as many addresses, and one in the next interval.
    struct Scattered(Catalog);

    impl Source for Scattered {
        fn catalog(&self) -> &Catalog {
            &self.0
        }

        fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
            for time_ns in [0].into_iter().chain(60_000..61_200).chain([75_000]) {
                let mut event = Event::new(0, time_ns, 0, 0, 0, &[]);
                (event.ip, event.privilege) = (u64::MAX << 31 | time_ns, Privilege::Kernel);
                let _ = sink.event(&event);
            }
            Ok(Progress::Ended(75_000))
        }

        fn stop(&mut self) {}
    }

    #[test]
    fn a_large_profile_goes_early_and_a_worn_run_is_renewed() {
        perfscope_testkit::within(64, 60, || {
            let clock = CatalogEvent::new("clock", Attr::new(pmu::SOFTWARE, software::CPU_CLOCK));
            let mut source = Scattered(Catalog::new(vec![clock], Origin::default()));
            let (target, rate, task) = (Target::machine(), Rate::Frequency(99), String::new());
            let plan = Plan { target, rate, max_depth: None, duration: None, interval: None, task };
            let (batches, sent) = std::sync::mpsc::channel();
            let blind_spots = BlindSpots::default();
            let mut sampler = Sampler::new(&plan, Profile::default(), &batches, &blind_spots);
            let run = Run::new(Target::machine()).interval_ns(10_000);
            run.source(&mut source, &mut sampler, &mut Collected::default()).unwrap();
            let sent: Vec<_> = sent.try_iter().map(|one| one.profile.samples()).collect();
            assert_eq!(sent, [1, 0, 0, 0, 0, 0, 501, 501, 198, 0]);
            assert!(sampler.is_renewing);
        });
    }

    #[test]
    fn a_moment_without_a_cpu_is_told_to_the_collector_once() {
        let clock = CatalogEvent::new("clock", Attr::new(pmu::SOFTWARE, software::CPU_CLOCK));
        let mut source = Scattered(Catalog::new(vec![clock], Origin::default()));
        let (target, rate, task) = (Target::machine(), Rate::Frequency(99), String::new());
        let plan = Plan { target, rate, max_depth: None, duration: None, interval: None, task };
        let ((batches, sent), blind_spots) = (std::sync::mpsc::channel(), BlindSpots::default());
        [
            Notice::loss("cpu_unwatched", "lost sight of CPU 1"),
            Notice::new("user_code_only", "only user code is sampled"),
        ]
        .iter()
        .for_each(|notice| blind_spots.observe(notice));
        let mut sampler = Sampler::new(&plan, Profile::default(), &batches, &blind_spots);
        let run = Run::new(Target::machine()).interval_ns(10_000);
        run.source(&mut source, &mut sampler, &mut Collected::default()).unwrap();
        let sent = sent.try_iter().filter(|one| !one.profile.is_blank());
        let caveats: Vec<_> = sent.map(|one| one.profile.caveats).collect();
        assert_eq!(caveats, [&["lost sight of CPU 1"][..], &[], &[], &[]]);
        assert!(blind_spots.take().is_empty());
    }
}
