//! `profile`: where the CPU time goes.

use perfscope_core::attr::{flag, pmu, software};
use perfscope_core::counters::Pmus;
use perfscope_core::{
    Attr, Error, Event, EventKind, EventRequest, Notice, Rate, Result, Slot, StackRequest, Target,
};
use rustc_hash::FxHashMap;

use crate::report::{Cell, Column, Frame, FrameKind, Profile, Report, Table, Unit};
use crate::{Analyzer, Context, Needs, StackEntry, StackId, TaskName, row};

/// Functions shown in text. JSON and CSV list all.
const TOP_FUNCTIONS: usize = 30;
/// Samples kept with their times in one interval, for timelines.
const MAX_TIMED_SAMPLES: usize = 4 << 20;
const SECOND_NS: u64 = 1_000_000_000;

/// Samples the CPU and ranks the functions.
#[derive(Debug)]
pub struct CpuProfile {
    request: EventRequest,
    /// What is sampled in place of CPU time, once for each PMU that has it.
    chosen: Vec<EventRequest>,
    /// Whether a sample weighs its period, and not 1.
    by_period: bool,
    period_ns: Option<u64>,
    frequency_hz: u64,
    busy_percent: Option<f64>,
    event_name: String,
    /// The events and their rate, as the title gives them.
    sampled: String,
    /// The second that each CPU or thread was last sampled in, and how often in it.
    activity: FxHashMap<u32, (u64, u64)>,
    passed_over: u64,
    numbers: FxHashMap<(TaskName, StackId), u32>,
    counts: Vec<((TaskName, StackId), u64)>,
    timed: Vec<TimedSample>,
}

#[derive(Debug)]
struct TimedSample {
    number: u32,
    time_ns: u64,
    pid: u32,
    tid: u32,
    weight: u64,
}

impl CpuProfile {
    /// A prime, so that sampling does not keep step with timers.
    pub const DEFAULT_HZ: u64 = 997;

    /// Samples so many times a second of running.
    pub fn new(frequency_hz: u64) -> Self {
        Self {
            request: EventRequest::cpu_time(frequency_hz).naming_leaf(),
            chosen: Vec::new(),
            by_period: false,
            period_ns: None,
            frequency_hz,
            busy_percent: None,
            event_name: String::new(),
            sampled: String::new(),
            activity: FxHashMap::default(),
            passed_over: 0,
            numbers: FxHashMap::default(),
            counts: Vec::new(),
            timed: Vec::new(),
        }
    }

    /// Takes whole stacks, so that callers get their totals.
    #[must_use]
    pub fn stacks(mut self, wanted: bool) -> Self {
        self.request.stack = wanted.then(StackRequest::default);
        self
    }

    /// Samples by the clock even where there is a cycle counter, so that the profile can be given in time.
    #[must_use]
    pub fn by_clock(mut self, wanted: bool) -> Self {
        if wanted {
            self.request = self.request.by_clock();
        }
        self
    }

    /// Samples one event in perf's syntax, such as `cache-misses`. The table then counts those events, not samples.
    pub fn of_event(mut self, event: &str) -> Result<Self> {
        let Ok([counter]) = <[_; 1]>::try_from(Pmus::this_machine().parse(event)?) else {
            return Err(Error::usage(
                "a profile is of one event; `perfscope record` takes several",
            ));
        };
        self.chosen = counter.requests().into_iter().map(EventRequest::naming_leaf).collect();
        for request in &mut self.chosen {
            let is_counter =
                matches!(&request.kind, EventKind::Pmu(attr) if attr.pmu != pmu::BREAKPOINT);
            let usual = if is_counter { self.request.rate } else { Rate::Period(1) };
            request.rate = counter.rate.unwrap_or(usual);
        }
        Ok(self)
    }

    /// Counts a CPU's samples, or a target thread's, only once it has had this share of a second's within the second.
    #[must_use]
    pub fn busier_than(self, percent: impl Into<Option<f64>>) -> Self {
        Self { busy_percent: percent.into(), ..self }
    }

    /// The events and their rate.
    pub(crate) fn sampled(&self) -> &str {
        &self.sampled
    }

    /// The samples since the last report that were not busy enough to count.
    pub(crate) fn passed_over(&self) -> u64 {
        self.passed_over
    }

    /// The table of a profile that it has taken, in which `cut` samples lack their outer callers.
    pub(crate) fn table(&self, profile: &Profile, cut: u64, passed_over: u64) -> Table {
        let samples = profile.total();
        let what = if self.by_period { "events" } else { "samples" };
        let mut table =
            function_table(profile).title(format!("{samples} {what} of {}", self.sampled()));
        if cut > 0 {
            let share = 100.0 * cut as f64 / samples as f64;
            table.note(format!(
                "{cut} stacks ({share:.1}%) are cut, so outer callers' totals are too low; \
                 --call-graph dwarf,65528 reaches deepest"
            ));
        }
        if passed_over > 0 {
            table.note(format!("{passed_over} samples were below --than, and are left out"));
        }
        table
    }

    #[inline]
    pub(crate) fn weight_of(&self, event: &Event<'_>) -> u64 {
        if self.by_period { event.period } else { 1 }
    }

    fn add(&mut self, number: u32, weight: u64) {
        let sum = &mut self.counts[number as usize].1;
        *sum = sum.saturating_add(weight);
    }

    fn is_busy(&mut self, event: &Event<'_>, percent: f64, cx: &Context<'_>) -> bool {
        let second = event.time_ns / SECOND_NS;
        let instance = if cx.target().is_tasks() { event.tid } else { event.cpu };
        let (counted_second, count) = self.activity.entry(instance).or_default();
        // `cpu-clock` samples an idle CPU too.
        *count = if *counted_second == second { *count } else { 0 } + u64::from(event.tid != 0);
        *counted_second = second;
        *count as f64 * 100.0 >= percent * self.frequency_hz as f64
    }
}

fn is_clock(attr: &Attr) -> bool {
    attr.pmu == pmu::SOFTWARE && matches!(attr.config, software::CPU_CLOCK | software::TASK_CLOCK)
}

impl Analyzer for CpuProfile {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks().timeline()
    }

    fn needs(&self, _target: &Target) -> Needs {
        let with_stack =
            |one: &EventRequest| one.clone().with_stack(one.stack.or(self.request.stack));
        let usual = self.chosen.is_empty().then_some(&self.request);
        let mut needs = Needs::events(self.chosen.iter().chain(usual).map(with_stack));
        needs.prefers_dwarf = true;
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let Some(slot) = slots.first() else { return Ok(()) };
        self.event_name.clone_from(&slot.name);
        let (asked_hz, period) = (self.frequency_hz, slot.attr.sample_period);
        self.by_period = !self.chosen.is_empty() && !is_clock(&slot.attr);
        let step_ns =
            if slot.attr.has(flag::FREQ) { SECOND_NS.checked_div(period) } else { Some(period) };
        let is_alike = |other: &Slot| is_clock(&other.attr) && other.attr.sample_period == period;
        self.period_ns = step_ns.filter(|_| slots.iter().all(is_alike));
        let hz = match period {
            0 => Some(asked_hz),
            _ if slot.attr.has(flag::FREQ) => Some(period),
            // A clock counts nanoseconds.
            _ if is_clock(&slot.attr) && period <= SECOND_NS => {
                Some((SECOND_NS + period / 2) / period)
            }
            _ => None,
        };
        let rate = hz.map_or_else(|| format!("at one in {period}"), |hz| format!("at {hz} Hz"));
        if hz.is_none() && self.busy_percent.is_some() {
            return Err(Error::input(format!(
                "--than needs so many samples a second, and {} was sampled {rate}; record with -F",
                slot.name
            )));
        }
        if !cx.origin().live && asked_hz != Self::DEFAULT_HZ && hz != Some(asked_hz) {
            cx.notice(Notice::new(
                "rate_changed",
                format!("the recording was sampled {rate}, which -F cannot change"),
            ));
        }
        self.frequency_hz = hz.unwrap_or(asked_hz);
        let names: Vec<_> = slots.iter().map(|slot| slot.name.as_str()).collect();
        self.sampled = format!("{} {rate}", names.join(" and "));
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        if self.busy_percent.is_some_and(|percent| !self.is_busy(event, percent, cx)) {
            self.passed_over += 1;
            return;
        }
        let key = (
            cx.task_name(event.tid),
            cx.stack_for_naming(slot, event).unwrap_or_else(|| cx.running_function(event)),
        );
        let number = *self.numbers.entry(key).or_insert_with(|| {
            self.counts.push((key, 0));
            self.counts.len() as u32 - 1
        });
        let weight = self.weight_of(event);
        if cx.wants().sample_times && self.timed.len() < MAX_TIMED_SAMPLES {
            self.timed.push(TimedSample {
                number,
                time_ns: event.time_ns,
                pid: event.pid,
                tid: event.tid,
                weight,
            });
        } else {
            self.add(number, weight);
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.counts.iter().map(|&((_, stack), _)| stack).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let unit = if self.by_period { Unit::Count } else { Unit::Samples };
        let mut profile =
            Profile::new(self.event_name.clone(), unit).sampled_every_ns(self.period_ns);
        let ids = cx.add_stacks(
            &mut profile,
            self.counts.iter().map(|&((task, stack), count)| (Some(task), stack, count)),
        );
        for sample in std::mem::take(&mut self.timed) {
            profile.add_sample(
                ids[sample.number as usize],
                sample.weight,
                sample.time_ns,
                sample.pid,
                sample.tid,
            );
            self.add(sample.number, sample.weight);
        }
        let is_cut = |stack| cx.stack_entries(stack).last() == Some(&StackEntry::CUT);
        let cut: u64 = self
            .counts
            .drain(..)
            .filter(|&((_, stack), _)| is_cut(stack))
            .fold(0, |sum, (_, count)| sum.saturating_add(count));
        self.numbers.clear();
        self.activity.retain(|_, (second, _)| *second >= cx.span().end / SECOND_NS);

        let table = self.table(&profile, cut, self.passed_over());
        self.passed_over = 0;
        Report::new().with(table).with(profile)
    }
}

/// The `function` table of a profile: each function's own weight, and its weight with all that it calls.
pub(crate) fn function_table(profile: &Profile) -> Table {
    struct Function<'a> {
        frame: &'a Frame,
        own: u64,
        total: u64,
        /// The last stack that counted it, so that recursion counts once.
        counted_in: usize,
    }
    // Frames that differ only in their line, or in being inlined, are one function.
    let (mut functions, mut numbers) = (Vec::new(), FxHashMap::default());
    let number = |frame| {
        let frame: &Frame = frame;
        let add = || {
            functions.push(Function { frame, own: 0, total: 0, counted_in: usize::MAX });
            functions.len() - 1
        };
        (frame.kind != FrameKind::Task)
            .then(|| *numbers.entry((&frame.name, &frame.module)).or_insert_with(add))
    };
    let function_of: Vec<Option<usize>> = profile.frames().map(number).collect();
    for (index, stack) in profile.stacks().iter().enumerate() {
        for (depth, number) in
            stack.frames.iter().filter_map(|frame| function_of[frame.index()]).enumerate()
        {
            let function = &mut functions[number];
            function.own = function.own.saturating_add(if depth == 0 { stack.weight } else { 0 });
            if std::mem::replace(&mut function.counted_in, index) != index {
                function.total = function.total.saturating_add(stack.weight);
            }
        }
    }
    // A profile may know frames that none of its stacks has.
    functions.retain(|function| function.counted_in != usize::MAX);
    functions.sort_by(|a, b| (b.own, b.total, &a.frame.name).cmp(&(a.own, a.total, &b.frame.name)));

    let mut table = Table::new("function")
        .column(Column::gauge("self_share").heading("self%"))
        .column(Column::gauge("total_share").heading("total%"))
        .with_columns([
            Column::counter("self"),
            Column::counter("total"),
            Column::key("module"),
            Column::key("symbol"),
        ])
        .top(TOP_FUNCTIONS);
    let whole = profile.total() as f64;
    for Function { frame, own, total, .. } in functions {
        let file_name = frame.module.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let share = |weight: u64| Cell::Share(weight as f64 / whole);
        table.push(row![share(own), share(total), own, total, file_name, &frame.name[..]]);
    }
    table
}
