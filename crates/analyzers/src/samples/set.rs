//! The samples of one event, summed by stack and task.

use std::ops::AddAssign;

use perfscope_core::Event;

use super::Filter;
use crate::report::{Frame, FrameId, FrameKind, Profile, ProfileStackId, Unit};

/// Samples kept with their times, for exports that have a timeline.
pub(super) const MAX_TIMED: usize = 4_000_000;
pub(super) const UNKNOWN: &[u8] = b"[unknown]";
/// The root of a stack whose outer frames are missing.
pub(super) const CUT: &[u8] = b"[cut]";

/// Some samples, and how much of the counted quantity they stand for. Shares go by the period.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Weight {
    /// How many samples.
    pub samples: u64,
    /// The sum of their periods.
    pub period: u64,
}

impl Weight {
    /// So many samples, whose periods add up to `period`.
    pub fn new(samples: u64, period: u64) -> Self {
        Self { samples, period }
    }

    /// This as a fraction of `whole`.
    pub fn share_of(self, whole: Self) -> f64 {
        match whole.period {
            0 => self.samples as f64 / whole.samples.max(1) as f64,
            period => self.period as f64 / period as f64,
        }
    }

    pub(super) fn rank(self) -> (u64, u64) {
        (self.period, self.samples)
    }
}

impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.period = self.period.saturating_add(other.period);
    }
}

/// What the stacks of an export weigh.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Weigh {
    /// Their samples.
    Samples,
    /// The sum of their samples' periods.
    Period,
}

/// Something to add to the names in an export, as flame graph scripts do.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Label {
    /// `-PID` after a task.
    Pid,
    /// `-PID/TID` after a task.
    Tid,
    /// `_[k]` after a kernel function.
    Kernel,
    /// `_[j]` after generated code.
    Jit,
    /// `_[i]` after an inlined function.
    Inline,
    /// The host, as a frame above the task.
    Host,
    /// The container, as a frame above the task.
    Container,
}

pub(super) const SUFFIXES: [(Label, FrameKind, &[u8]); 3] = [
    (Label::Kernel, FrameKind::Kernel, b"_[k]"),
    (Label::Jit, FrameKind::Jit, b"_[j]"),
    (Label::Inline, FrameKind::Inlined, b"_[i]"),
];

/// Where a sample was taken. What is not known is [`Event::UNKNOWN`].
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Origin {
    pub(super) pid: u32,
    pub(super) tid: u32,
    pub(super) cpu: u32,
}

impl Origin {
    pub(super) const UNKNOWN: Self =
        Self { pid: Event::UNKNOWN, tid: Event::UNKNOWN, cpu: Event::UNKNOWN };
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// Never empty.
    pub(super) stack: ProfileStackId,
    pub(super) task: Option<FrameId>,
    pub(super) origin: Origin,
    pub(super) weight: Weight,
}

/// Frames that only hold names, for samples from several machines.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub(super) host: Option<FrameId>,
    pub(super) container: Option<FrameId>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timed {
    pub(super) row: u32,
    pub(super) time_ns: u64,
    pub(super) period: u64,
}

/// The samples of one event.
#[derive(Clone, Debug)]
pub struct Samples {
    /// It only interns frames and stacks; the weights are in `rows`.
    pub(super) names: Profile,
    pub(super) rows: Vec<Row>,
    /// One for each row, or none at all.
    pub(super) places: Vec<Place>,
    pub(super) timed: Vec<Timed>,
    /// What the filter hides, and absolute shares still count.
    pub(super) hidden: Weight,
    pub(super) weigh: Weigh,
}

impl Samples {
    pub(super) fn new(event: &str, weigh: Weigh) -> Self {
        let names = Profile::new(event, Unit::Samples);
        let (rows, places, timed) = Default::default();
        Self { names, rows, places, timed, hidden: Weight::default(), weigh }
    }

    /// The event's name.
    pub fn event(&self) -> &str {
        self.names.name()
    }

    /// All that the filter let through.
    pub fn shown(&self) -> Weight {
        let mut sum = Weight::default();
        self.rows.iter().for_each(|row| sum += row.weight);
        sum
    }

    /// That, and what was hidden by task or function.
    pub fn whole(&self) -> Weight {
        let mut sum = self.shown();
        sum += self.hidden;
        sum
    }

    /// Whether any sample has callers.
    pub fn has_stacks(&self) -> bool {
        self.rows.iter().any(|row| self.frames(row).len() > self.own_depth(row) + 1)
    }

    /// Leaf first.
    pub(super) fn frames(&self, row: &Row) -> &[FrameId] {
        &self.names.stacks()[row.stack.index()].frames
    }

    /// Where the real function that was running stands, past what is inlined into it.
    pub(super) fn own_depth(&self, row: &Row) -> usize {
        let is_real = |&frame: &FrameId| self.names.resolve(frame).kind != FrameKind::Inlined;
        self.frames(row).iter().position(is_real).unwrap_or(0)
    }

    pub(super) fn task_name(&self, row: &Row) -> &[u8] {
        self.name_of(row.task)
    }

    pub(super) fn place(&self, row: usize) -> Place {
        self.places.get(row).copied().unwrap_or_default()
    }

    pub(super) fn name_of(&self, label: Option<FrameId>) -> &[u8] {
        label.map_or(&[], |label| &self.names.resolve(label).name)
    }

    /// Rows stay in place with no weight, as timed samples point to them.
    pub(super) fn hide(&mut self, filter: &Filter) {
        for index in 0..self.rows.len() {
            let row = &self.rows[index];
            let running = &self.frames(row)[..=self.own_depth(row)];
            if !filter.shows_task(row.origin, self.task_name(row))
                || !running.iter().any(|&frame| filter.shows_code(self.names.resolve(frame)))
            {
                self.hidden += std::mem::take(&mut self.rows[index].weight);
            }
        }
    }

    /// The time between two samples, if a clock took them at one rate.
    fn clock_period_ns(&self) -> Option<u64> {
        let is_clock =
            matches!(self.event().split([':', '/']).next(), Some("cpu-clock" | "task-clock"));
        let shown = self.shown();
        // A period of 1 stands for none.
        let period =
            shown.period.checked_div(shown.samples).filter(|&period| is_clock && period > 1)?;
        let is_even = |row: &Row| row.weight.samples.checked_mul(period) == Some(row.weight.period);
        self.rows.iter().all(is_even).then_some(period)
    }

    /// The stacks under their tasks' names, for an export.
    ///
    /// By default a recording's stacks weigh their samples, unless the periods vary. Those of
    /// `perf script` text weigh their periods, as in other tools that fold it.
    pub fn profile(&self, weigh: Option<Weigh>, labels: &[Label]) -> Profile {
        let by_period = weigh.unwrap_or(self.weigh) == Weigh::Period;
        let unit = match self.event().split([':', '/']).next() {
            _ if !by_period || self.shown().period == self.shown().samples => Unit::Samples,
            Some("cpu-clock" | "task-clock" | "offcpu-time") => Unit::Nanoseconds,
            _ => Unit::Count,
        };
        let period_ns = self.clock_period_ns();
        let mut profile = Profile::new(self.event(), unit).sampled_every_ns(period_ns);
        let mut known = vec![None; self.names.frames().len()];
        let by_id = labels.contains(&Label::Pid) || labels.contains(&Label::Tid);
        let mut stack = Vec::new();
        let mut ids = Vec::with_capacity(self.rows.len());
        for (index, row) in self.rows.iter().enumerate() {
            if row.weight.samples == 0 {
                ids.push(None);
                continue;
            }
            stack.clear();
            for &frame in self.frames(row).iter().chain(row.task.as_ref().filter(|_| !by_id)) {
                let add = || profile.frame(labelled(self.names.resolve(frame), labels));
                stack.push(*known[frame.index()].get_or_insert_with(add));
            }
            if by_id && row.task.is_some() {
                let ids = numbered(row.origin, labels.contains(&Label::Tid));
                stack.push(profile.frame(Frame::task([self.task_name(row), &ids].concat())));
            }
            let Place { host, container } = self.place(index);
            for (label, name) in [(Label::Container, container), (Label::Host, host)] {
                let name = name.filter(|_| labels.contains(&label));
                stack.extend(name.map(|name| profile.frame(self.names.resolve(name).clone())));
            }
            ids.push(Some(profile.stack(&stack)));
        }
        let mut untimed: Vec<u64> = (self.rows.iter())
            .map(|row| if by_period { row.weight.period } else { row.weight.samples })
            .collect();
        for timed in &self.timed {
            let (row, weight) = (timed.row as usize, if by_period { timed.period } else { 1 });
            if let Some(id) = ids[row] {
                let Origin { pid, tid, .. } = self.rows[row].origin;
                let pid = if pid == Event::UNKNOWN { tid } else { pid };
                profile.add_sample(id, weight, timed.time_ns, pid, tid);
                untimed[row] = untimed[row].saturating_sub(weight);
            }
        }
        for (id, weight) in ids.into_iter().zip(untimed) {
            id.into_iter().for_each(|id| profile.add(id, weight));
        }
        profile
    }
}

/// A picture has no column for the module, so code without a name goes by its module's.
fn labelled(frame: &Frame, labels: &[Label]) -> Frame {
    let mut frame = frame.clone();
    if frame.name == UNKNOWN && !frame.module.is_empty() {
        frame.name = [b"[", file_name(&frame.module), b"]"].concat();
    }
    for (label, kind, suffix) in SUFFIXES {
        if frame.kind == kind && labels.contains(&label) && !frame.name.ends_with(suffix) {
            frame.name.extend_from_slice(suffix);
        }
    }
    frame
}

fn numbered(origin: Origin, with_thread: bool) -> Vec<u8> {
    let shown = |id: u32| if id == Event::UNKNOWN { "?".to_owned() } else { id.to_string() };
    let thread = if with_thread { format!("/{}", shown(origin.tid)) } else { String::new() };
    format!("-{}{thread}", shown(origin.pid)).into_bytes()
}

pub(super) fn file_name(path: &[u8]) -> &[u8] {
    memchr::memrchr(b'/', path).map_or(path, |slash| &path[slash + 1..])
}
