//! One run of an analyzer over a source.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use perfscope_core::attr::sample;
use perfscope_core::forward::LinkOptions;
use perfscope_core::{
    Attr, Catalog, Error, EventKind, EventRequest, Exclude, LiveSource, Notice, Progress, Result,
    Selection, Source, Target, TargetTasks, Totals, Unwind,
};
use perfscope_symbols::{Arch, Registers, Symbolizer, SymbolizerBuilder};

use super::driver::{Driver, LateLosses, Schedule};
use super::forwarding::{WithPeers, open_pushes, report_peers};
use super::names::Names;
use super::print::SlotPrinter;
use super::spared::Spared;
use super::{Analyzer, Context, Gives, Needs, Output, Tap, compile};

/// The user's say on the stacks that an analyzer asks for. `None` leaves the analyzer's choice.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct StackOptions {
    /// How user frames are found.
    pub unwind: Option<Unwind>,
    /// The most frames that the kernel takes, for events that set no limit of their own.
    pub max_depth: Option<u16>,
    /// Whether to take user frames.
    pub user: Option<bool>,
    /// Whether to take kernel frames.
    pub kernel: Option<bool>,
    /// Take user frames, and so Python's functions, even where the analyzer would not.
    pub python: bool,
    /// Leave out the frames of languages' runtimes. A live run then reads no runtime.
    pub native_only: bool,
    /// Keep the native frames of an interpreter's own loop and calls, among those of the language.
    pub interpreter: bool,
}

impl StackOptions {
    /// Unwinding by DWARF on this machine, from a copy of `stack_size` bytes (by default 32 KiB).
    pub fn dwarf(stack_size: Option<u32>) -> Unwind {
        Unwind::Dwarf {
            stack_size: stack_size.unwrap_or(32 << 10),
            registers: Registers::perf_mask(Arch::host()),
        }
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Finished {
    /// What it saw and missed.
    pub totals: Totals,
    /// The launched command's status, if it ended by itself.
    pub exit_status: Option<u8>,
}

/// The options of a run, and the call that makes it.
#[must_use]
pub struct Run {
    pub(crate) target: Target,
    pub(crate) interval_ns: Option<u64>,
    pub(crate) duration_ns: Option<u64>,
    pub(crate) max_events: Option<u64>,
    pub(crate) ring_pages: Option<usize>,
    pub(crate) wakeup_percent: Option<u8>,
    pub(crate) stacks: StackOptions,
    pub(crate) exclude: Option<Exclude>,
    pub(crate) symbols: SymbolizerBuilder,
    pub(crate) verbosity: u8,
    pub(crate) utc_offset_seconds: i32,
    pub(crate) stop: Arc<AtomicBool>,
    pub(crate) describe: Arc<AtomicBool>,
    pub(crate) taps: Vec<Box<dyn Tap>>,
    #[cfg(feature = "bpf")]
    pub(crate) bpf_filter: Option<perfscope_core::bpf::Filter>,
    /// The user's say on how single system calls are taken.
    #[cfg(feature = "bpf")]
    pub(crate) uses_ebpf: Option<bool>,
    #[cfg(feature = "bpf")]
    pub(crate) bpf_entries: Option<u32>,
    link: LinkOptions,
}

impl std::fmt::Debug for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}

impl Run {
    /// A run that reports on `target`, once, when the target or the recording ends.
    pub fn new(target: Target) -> Self {
        Self {
            target,
            interval_ns: None,
            duration_ns: None,
            max_events: None,
            ring_pages: None,
            wakeup_percent: None,
            stacks: StackOptions::default(),
            exclude: None,
            symbols: Symbolizer::builder().inlines(false),
            verbosity: 0,
            utc_offset_seconds: 0,
            stop: Arc::default(),
            describe: Arc::default(),
            taps: Vec::new(),
            #[cfg(feature = "bpf")]
            bpf_filter: None,
            #[cfg(feature = "bpf")]
            uses_ebpf: None,
            #[cfg(feature = "bpf")]
            bpf_entries: None,
            link: LinkOptions::default(),
        }
    }

    /// Reports this often, in event time, and once more for the last partial interval.
    pub fn interval_ns(self, interval_ns: impl Into<Option<u64>>) -> Self {
        Self { interval_ns: interval_ns.into().filter(|&interval| interval > 0), ..self }
    }

    /// Ends after this long, in event time.
    pub fn duration_ns(self, duration_ns: impl Into<Option<u64>>) -> Self {
        Self { duration_ns: duration_ns.into(), ..self }
    }

    /// Ends once this many events have reached the analyzer.
    pub fn max_events(self, events: impl Into<Option<u64>>) -> Self {
        Self { max_events: events.into().filter(|&events| events > 0), ..self }
    }

    /// See [`LiveBuilder::ring_pages`](perfscope_core::LiveBuilder::ring_pages).
    pub fn ring_pages(self, pages: impl Into<Option<usize>>) -> Self {
        Self { ring_pages: pages.into(), ..self }
    }

    /// See [`LiveBuilder::wakeup_percent`](perfscope_core::LiveBuilder::wakeup_percent).
    pub fn wakeup_percent(self, percent: impl Into<Option<u8>>) -> Self {
        Self { wakeup_percent: percent.into(), ..self }
    }

    /// How stacks are taken.
    pub fn stacks(self, stacks: StackOptions) -> Self {
        Self { stacks, ..self }
    }

    /// Privilege levels to leave out of the events that have one, which tracepoints do not.
    pub fn exclude(self, exclude: Exclude) -> Self {
        Self { exclude: Some(exclude), ..self }
    }

    /// How addresses are named. Whether it is live, and the architecture, come from the source.
    pub fn symbols(self, symbols: SymbolizerBuilder) -> Self {
        Self { symbols, ..self }
    }

    /// At 1, the events opened and each loss are told. At 2, every event is printed too.
    pub fn verbosity(self, verbosity: u8) -> Self {
        Self { verbosity, ..self }
    }

    /// The time zone of the dates in text. By default they are UTC.
    pub fn utc_offset_seconds(self, utc_offset_seconds: i32) -> Self {
        Self { utc_offset_seconds, ..self }
    }

    /// Ends the run, with its last report, once another thread or a signal sets this.
    pub fn stop_flag(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// Gives a notice on the run's state whenever this is set, and clears it.
    pub fn describe_flag(self, describe: Arc<AtomicBool>) -> Self {
        Self { describe, ..self }
    }

    /// The options of the links that `push=` and `pull=` make.
    pub fn link(self, link: LinkOptions) -> Self {
        Self { link, ..self }
    }

    /// Also hands the stream to `tap`.
    pub fn tap(mut self, tap: Box<dyn Tap>) -> Self {
        self.taps.push(tap);
        self
    }

    /// What the analyzer needs, with the user's say on stacks.
    pub(crate) fn needs(&self, analyzer: &dyn Analyzer) -> Needs {
        let mut needs = analyzer.needs(&self.target);
        let is_program = self.target.is_tasks() && self.target.cgroups.is_empty();
        let by_dwarf = needs.prefers_dwarf && is_program && Registers::perf_mask(Arch::host()) != 0;
        let stack_size = needs.copies_in_bursts.then(LiveSource::stack_size_for_bursts);
        let unwind = self.stacks.unwind.or(by_dwarf.then(|| StackOptions::dwarf(stack_size)));
        for stack in needs.requests.iter_mut().filter_map(|request| request.stack.as_mut()) {
            stack.unwind = unwind.unwrap_or(stack.unwind);
            stack.max_depth = stack.max_depth.or(self.stacks.max_depth);
            stack.user = self
                .stacks
                .user
                .unwrap_or(stack.user || self.stacks.unwind.is_some() || self.stacks.python);
            stack.kernel = self.stacks.kernel.unwrap_or(stack.kernel);
        }
        for request in &mut needs.requests {
            if matches!(request.kind, EventKind::CpuTime | EventKind::Pmu(_) | EventKind::Recorded)
            {
                request.exclude = self.exclude.unwrap_or(request.exclude);
            }
        }
        // They show which processes are 32-bit, and so number their calls otherwise.
        needs.mappings |= needs.has_tracepoint("raw_syscalls", "sys_enter")
            || needs.has_tracepoint("raw_syscalls", "sys_exit");
        #[cfg(feature = "bpf")]
        self.bpf_filter.iter().for_each(|filter| filter.apply(&mut needs.requests));
        needs
    }

    /// What this run of the analyzer may give besides tables.
    pub fn gives(&self, analyzer: &dyn Analyzer) -> Gives {
        let takes_stacks = self.needs(analyzer).requests.iter().any(|it| it.stack.is_some());
        analyzer.gives().events(self.verbosity > 1).taking_stacks(takes_stacks)
    }

    fn link_options(&self) -> LinkOptions {
        self.link.clone().stop_flag(Arc::clone(&self.stop))
    }

    pub(crate) fn pull_alone(
        self,
        needs: &Needs,
        analyzer: &mut dyn Analyzer,
        output: &mut dyn Output,
    ) -> Result<Finished> {
        let has_target =
            self.target.is_tasks() || self.target.cpus.is_some() || !self.target.command.is_empty();
        if has_target || self.ring_pages.is_some() || self.wakeup_percent.is_some() {
            return Err(Error::usage(
                "every event is pulled, so a target, a command, -m and --watermark belong to the run that \
                 pushes; --duration ends this one",
            ));
        }
        let mut source = needs.connect(&self.link_options())?.merge(None)?;
        self.drive(&mut source, needs, analyzer, output)
    }

    pub(crate) fn drive_with_peers(
        self,
        local: &mut dyn Source,
        needs: &Needs,
        analyzer: &mut dyn Analyzer,
        output: &mut dyn Output,
    ) -> Result<Finished> {
        if needs.pulled.is_empty() {
            return self.drive(local, needs, analyzer, output);
        }
        let mut source = needs.connect(&self.link_options())?.merge(Some(local))?;
        self.drive(&mut source, needs, analyzer, output)
    }

    /// Runs on any source. If that fails part-way, what was read is still reported before the error returns.
    pub fn source(
        self,
        source: &mut dyn Source,
        analyzer: &mut dyn Analyzer,
        output: &mut dyn Output,
    ) -> Result<Finished> {
        let needs = self.needs(analyzer);
        self.drive_with_peers(source, &needs, analyzer, output)
    }

    pub(crate) fn drive(
        mut self,
        source: &mut dyn Source,
        needs: &Needs,
        analyzer: &mut dyn Analyzer,
        output: &mut dyn Output,
    ) -> Result<Finished> {
        let catalog = source.catalog().clone();
        let _span = tracing::info_span!("run", live = catalog.origin.live).entered();
        let target = TargetTasks::new(&catalog, &self.target)?;
        let selection =
            Selection::with_peers(&needs.requests, &needs.peer_numbers(), &catalog, &target)?;
        let is_untimed = |attr: &Attr| attr.sample_type != 0 && !attr.samples(sample::TIME);
        if let Some(slot) = selection.slots().iter().find(|slot| is_untimed(&slot.attr))
            && !catalog.origin.live
            && self.interval_ns.or(self.duration_ns).is_some()
        {
            return Err(Error::input(format!(
                "{} was recorded without its time, so -i and --duration cannot apply",
                slot.name
            )));
        }
        let link = self.link_options();
        let wants_stack = |request: usize| needs.requests[request].stack.is_some();
        let mut cx = Context {
            catalog: &catalog,
            wants: output.wants(),
            output,
            names: Names::new(&catalog.origin, target, self.symbols),
            stacks: Default::default(),
            printers: selection
                .slots()
                .iter()
                .map(|slot| SlotPrinter::new(slot, wants_stack(slot.request)))
                .collect(),
            span: 0..0,
            totals: Totals::default(),
            verbosity: self.verbosity,
            utc_offset_seconds: self.utc_offset_seconds,
            failure: None,
            stopping: false,
            slow: None,
            noticed: Default::default(),
            faults: Default::default(),
        };
        introduce(&selection, &needs.requests, &mut cx);
        if catalog.origin.lacks_processes && !self.target.pids.is_empty() {
            cx.notice(Notice::new("threads_unknown", "the trace does not say which threads a process has, so -p takes its first thread and \
                 those that sched:sched_process_fork shows it starting; name older ones with -t"));
        }
        cx.stacks.options = self.stacks;
        analyzer.bind(selection.slots(), &mut cx)?;
        let side_effects =
            selection.slots().iter().filter(|_| !needs.side_effects.is_empty()).map(|slot| {
                let own = needs.side_effects.iter().filter(|(request, _)| *request == slot.request);
                own.map(|(_, source)| compile("exec", source, slot)).collect()
            });
        let side_effects = side_effects.collect::<Result<_>>()?;
        if !self.taps.is_empty() || !needs.pushed.is_empty() {
            let tapped = as_tapped(&catalog, &selection);
            self.taps.iter_mut().try_for_each(|tap| tap.begin(&tapped))?;
            self.taps.extend(open_pushes(needs, &selection, &tapped, &link, &mut cx)?);
        }

        let mut driver = Driver {
            is_plain: self.taps.is_empty()
                && needs.side_effects.is_empty()
                && self.max_events.is_none()
                && self.verbosity < 2,
            analyzer,
            cx,
            selection,
            side_effects,
            taps: &mut self.taps,
            schedule: Schedule::new(self.interval_ns, self.duration_ns),
            events_left: self.max_events.unwrap_or(u64::MAX),
            reported: Totals::default(),
            gap_ends_ns: Default::default(),
            has_overflowed: false,
        };
        if let Some(start_ns) = source.start(&mut driver)? {
            driver.begin(start_ns);
            driver.tap(|tap| tap.started(start_ns));
        }
        pump(source, &mut driver, &self.stop, &self.describe);
        let spared = Spared::after_failure(source, &mut driver);
        source.stop();
        if catalog.origin.live && driver.cx.stopping && driver.cx.failure.is_none() {
            while let Ok(Progress::Until(_)) = source.advance(&mut LateLosses(&mut driver), 0) {}
        }

        // The last report can take long, and a recording must not wait for it.
        for tap in driver.taps.iter_mut() {
            let outcome = tap.finish(&mut driver.cx);
            driver.cx.check(outcome);
        }
        let report = driver.analyzer.finish(&mut driver.cx);
        pass_on_slow(&mut driver);
        pass_on_notices(&mut driver);
        driver.forward_messages(true);
        driver.publish(report);
        report_peers(&source.peers(), &mut driver.cx);
        driver.summarize();
        if let Some(command) = spared {
            command.wait(&self.stop, driver.cx.output);
        }
        tracing::info!(totals = ?driver.cx.totals, "finished");
        let finished = Finished { totals: driver.cx.totals, exit_status: source.exit_status() };
        driver.cx.failure.map_or(Ok(finished), Err)
    }
}

/// A tap sees only what passed the filters that we test ourselves, and its catalog has to say so.
fn as_tapped(catalog: &Catalog, selection: &Selection) -> Catalog {
    let mut tapped = catalog.clone();
    for (index, event) in tapped.events.iter_mut().enumerate() {
        let filters = selection.slots_of(index).iter().map(|slot| Some(slot.filter()?.source()));
        let mut filters: Vec<&str> = filters.collect::<Option<_>>().unwrap_or_default();
        filters.dedup();
        let ours = match filters[..] {
            [] => continue,
            [only] => only.to_owned(),
            _ => format!("({})", filters.join(") || (")),
        };
        event.filter = Some(
            event
                .filter
                .as_ref()
                .map_or(ours.clone(), |earlier| format!("({earlier}) && ({ours})")),
        );
    }
    tapped
}

fn introduce(selection: &Selection, requests: &[EventRequest], cx: &mut Context<'_>) {
    selection.notices().iter().for_each(|notice| cx.notice(notice));
    let names_tasks = |slot: &&perfscope_core::Slot| {
        slot.format
            .as_ref()
            .is_some_and(|format| format.fields().iter().any(|field| field.type_name() == "pid_t"))
    };
    if cx.origin().in_pid_namespace && selection.slots().iter().any(|slot| names_tasks(&slot)) {
        cx.notice(Notice::new("pid_namespace", "this is a pid namespace: event fields hold the host's pids, and a task is recognized in them \
             only once it has fired an event itself"));
    }
    for slot in selection.slots().iter().filter(|_| cx.verbosity > 0).collect::<Vec<_>>() {
        let place = if slot.filter().is_some() { "user space" } else { "the kernel" };
        let filter = requests[slot.request]
            .filter
            .as_ref()
            .map(|filter| format!(" where '{filter}', tested in {place}"));
        cx.notice(Notice::progress(
            "watching",
            format!("watching {}{}", slot.name, filter.unwrap_or_default()),
        ));
    }
}

fn pass_on_slow(driver: &mut Driver<'_, '_>) {
    let Some(span) = driver.cx.slow.take() else { return };
    for tap in driver.taps.iter_mut() {
        let outcome = tap.slow(span.clone(), &mut driver.cx);
        driver.cx.check(outcome);
    }
}

fn pass_on_notices(driver: &mut Driver<'_, '_>) {
    for notice in driver.taps.iter_mut().flat_map(|tap| tap.take_notices()) {
        driver.cx.output.notice(&notice);
    }
}

/// Moves batches until the source ends or the run is stopped.
fn pump(
    source: &mut dyn Source,
    driver: &mut Driver<'_, '_>,
    stop: &AtomicBool,
    describe: &AtomicBool,
) {
    let has_peers = !source.peers().is_empty();
    while !driver.cx.stopping {
        if stop.load(Ordering::Relaxed) {
            source.stop();
        }
        let wanted_ns = driver.schedule.next_ns;
        let progress = match has_peers {
            true => source.advance(&mut WithPeers(driver), wanted_ns),
            false => source.advance(driver, wanted_ns),
        };
        let (until_ns, ended) = match progress {
            Ok(Progress::Until(time_ns)) => (time_ns, false),
            Ok(Progress::Ended(time_ns)) => (time_ns, true),
            Err(error) => return driver.cx.fail(error),
        };
        let _ = driver.reach(until_ns);
        driver.idle();
        pass_on_slow(driver);
        driver.tap(|tap| tap.flush(until_ns));
        pass_on_notices(driver);
        driver.forward_messages(false);
        if describe.swap(false, Ordering::Relaxed) {
            let own = driver
                .analyzer
                .describe_state(&mut driver.cx)
                .map(|text| format!("; {text}"))
                .unwrap_or_default();
            let cx = &mut driver.cx;
            let Totals { events, lost, late, .. } = cx.totals;
            let (tasks, stacks) = (cx.names.tasks.len(), cx.stacks.len());
            cx.output.notice(&Notice::progress("state", format!("state: {events} events, {lost} lost, {late} late; {tasks} tasks, {stacks} stacks{own}")));
        }
        let flushed = driver.cx.output.flush();
        driver.cx.check(flushed);
        if ended {
            return;
        }
    }
}
