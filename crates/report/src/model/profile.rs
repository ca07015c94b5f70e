//! Weighted stacks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Unit;

/// Timed samples kept, at 32 bytes each.
const MAX_SAMPLES: usize = 4_000_000;

/// Where a frame's code comes from. Flame graphs colour by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FrameKind {
    /// A function of a program or library.
    #[default]
    User,
    /// A function of the kernel.
    Kernel,
    /// A function inlined into the next frame.
    Inlined,
    /// Code made at run time.
    Jit,
    /// Not code: a task's name at the root, or another label.
    Task,
    /// A Python function.
    Python,
    /// A method that a Java virtual machine runs.
    Java,
    /// A JavaScript function.
    JavaScript,
    /// A Go function.
    Go,
}

impl FrameKind {
    /// Whether a language's runtime named the frame. Its module is then its source file.
    pub fn is_language(self) -> bool {
        matches!(self, Self::Python | Self::Java | Self::JavaScript | Self::Go)
    }
}

/// A function, or a line of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The function's name.
    pub name: Vec<u8>,
    /// The binary, or nothing.
    pub module: Vec<u8>,
    /// The source file, or nothing.
    pub file: Vec<u8>,
    /// The source line, or 0.
    pub line: u32,
    /// Where the code comes from.
    pub kind: FrameKind,
    /// Where in the binary's file the instruction is, if an export has a use for that.
    pub file_offset: Option<u64>,
    /// Its address as the binary's own tables have it, likewise.
    pub address: Option<u64>,
    /// The binary's build id in hex, likewise; or nothing.
    pub build_id: String,
}

impl Frame {
    /// A user-space function.
    pub fn new(name: impl AsRef<[u8]>) -> Self {
        Self { name: name.as_ref().to_vec(), ..Self::default() }
    }

    /// A task's name, for the root of a stack.
    pub fn task(name: impl AsRef<[u8]>) -> Self {
        Self::new(name).kind(FrameKind::Task)
    }

    /// Sets the binary.
    #[must_use]
    pub fn module(mut self, module: impl AsRef<[u8]>) -> Self {
        self.module = module.as_ref().to_vec();
        self
    }

    /// Sets the source file and line.
    #[must_use]
    pub fn source(mut self, file: impl AsRef<[u8]>, line: u32) -> Self {
        (self.file, self.line) = (file.as_ref().to_vec(), line);
        self
    }

    /// Sets where the code comes from.
    #[must_use]
    pub fn kind(mut self, kind: FrameKind) -> Self {
        self.kind = kind;
        self
    }
}

/// A frame of one [`Profile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameId(u32);

impl FrameId {
    /// Its place in [`Profile::frames`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A stack of one [`Profile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProfileStackId(u32);

impl ProfileStackId {
    /// Its place in [`Profile::stacks`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A distinct stack and all the weight it got.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WeightedStack {
    /// The frames, leaf first.
    pub frames: Arc<[FrameId]>,
    /// The weight; in a differential profile, that of the second run.
    pub weight: u64,
    /// The weight in the first run of a differential profile.
    pub baseline: u64,
}

/// One sample with its time, for exports that have a timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// When it was taken.
    pub time_ns: u64,
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The stack.
    pub stack: ProfileStackId,
    /// The weight.
    pub weight: u64,
}

/// Stacks with weights: the data of a flame graph.
///
/// ```
/// use perfscope_report::model::{Frame, Profile, Unit};
///
/// let mut profile = Profile::new("cpu", Unit::Samples);
/// let frames = [Frame::new("parse"), Frame::new("main"), Frame::task("app")];
/// let frames = frames.map(|frame| profile.frame(frame));
/// let stack = profile.stack(&frames);
/// profile.add(stack, 75);
/// assert_eq!(profile.total(), 75);
/// ```
#[derive(Clone, Debug)]
pub struct Profile {
    name: String,
    unit: Unit,
    period_ns: Option<u64>,
    differential: bool,
    frames: Vec<Arc<Frame>>,
    frame_ids: FxHashMap<Arc<Frame>, FrameId>,
    stacks: Vec<WeightedStack>,
    stack_ids: FxHashMap<Arc<[FrameId]>, ProfileStackId>,
    samples: Vec<Sample>,
    untimed_samples: u64,
}

impl Profile {
    /// An empty profile. The name titles its flame graph, and exports add up the profiles that
    /// share one.
    pub fn new(name: impl Into<String>, unit: Unit) -> Self {
        Self {
            name: name.into(),
            unit,
            period_ns: None,
            differential: false,
            frames: Vec::new(),
            frame_ids: FxHashMap::default(),
            stacks: Vec::new(),
            stack_ids: FxHashMap::default(),
            samples: Vec::new(),
            untimed_samples: 0,
        }
    }

    /// Says how much CPU time lies between two samples, so that an export can show time.
    #[must_use]
    pub fn sampled_every_ns(self, period_ns: impl Into<Option<u64>>) -> Self {
        Self { period_ns: period_ns.into().filter(|&period| period > 0), ..self }
    }

    /// The CPU time between two samples, if a clock took them.
    pub fn period_ns(&self) -> Option<u64> {
        self.period_ns
    }

    /// Interns a frame.
    pub fn frame(&mut self, frame: Frame) -> FrameId {
        if let Some(&id) = self.frame_ids.get(&frame) {
            return id;
        }
        let (id, frame) = (FrameId(self.frames.len() as u32), Arc::new(frame));
        self.frames.push(Arc::clone(&frame));
        self.frame_ids.insert(frame, id);
        id
    }

    /// Interns a frame, with no allocation if it is known.
    pub(crate) fn frame_like(&mut self, frame: &Frame) -> FrameId {
        self.frame_ids.get(frame).copied().unwrap_or_else(|| self.frame(frame.clone()))
    }

    /// The task's name at the root of a stack, or nothing.
    pub(crate) fn task_name(&self, stack: ProfileStackId) -> &[u8] {
        let root = self.stacks[stack.index()].frames.last().map(|&frame| self.resolve(frame));
        root.filter(|frame| frame.kind == FrameKind::Task).map_or(&[], |frame| &frame.name)
    }

    /// Interns a stack, leaf first. A task's name goes last, as a [`Frame::task`].
    pub fn stack(&mut self, leaf_first: &[FrameId]) -> ProfileStackId {
        if let Some(&id) = self.stack_ids.get(leaf_first) {
            return id;
        }
        let (id, frames) = (ProfileStackId(self.stacks.len() as u32), Arc::from(leaf_first));
        self.stacks.push(WeightedStack { frames: Arc::clone(&frames), weight: 0, baseline: 0 });
        self.stack_ids.insert(frames, id);
        id
    }

    /// Adds weight to a stack.
    #[inline]
    pub fn add(&mut self, stack: ProfileStackId, weight: u64) {
        let total = &mut self.stacks[stack.index()].weight;
        *total = total.saturating_add(weight);
    }

    /// Interns frames, leaf first, and their stack, and adds weight to it.
    pub fn add_frames(
        &mut self,
        frames: impl IntoIterator<Item = Frame>,
        weight: u64,
    ) -> ProfileStackId {
        let frames: Vec<_> = frames.into_iter().map(|frame| self.frame(frame)).collect();
        let stack = self.stack(&frames);
        self.add(stack, weight);
        stack
    }

    /// Adds weight to a stack, as [`add`](Self::add) does, and keeps when and where it was taken.
    /// Past four million samples the weight still counts but the time is not kept.
    pub fn add_sample(
        &mut self,
        stack: ProfileStackId,
        weight: u64,
        time_ns: u64,
        pid: u32,
        tid: u32,
    ) {
        self.add(stack, weight);
        self.keep(Sample { time_ns, pid, tid, stack, weight });
    }

    fn keep(&mut self, sample: Sample) {
        if self.samples.len() < MAX_SAMPLES {
            self.samples.push(sample);
        } else {
            self.untimed_samples += 1;
        }
    }

    /// Adds weight to a stack in the run compared against, which makes the profile differential.
    pub(crate) fn add_baseline(&mut self, stack: ProfileStackId, weight: u64) {
        self.differential = true;
        let total = &mut self.stacks[stack.index()].baseline;
        *total = total.saturating_add(weight);
    }

    /// Adds the stacks and samples of another profile.
    pub fn merge(&mut self, other: &Profile) {
        if self.is_empty() {
            self.period_ns = other.period_ns;
        } else if self.period_ns != other.period_ns && !other.is_empty() {
            self.period_ns = None;
        }
        let ids = self.adopt(other);
        for (&id, stack) in ids.iter().zip(&other.stacks) {
            self.add(id, stack.weight);
            if other.differential {
                self.add_baseline(id, stack.baseline);
            }
        }
        for sample in &other.samples {
            self.keep(Sample { stack: ids[sample.stack.index()], ..*sample });
        }
        self.untimed_samples += other.untimed_samples;
    }

    /// Makes this profile differential, with `before` as the run compared against.
    pub fn compare_with(&mut self, before: &Profile) {
        self.period_ns = self.period_ns.filter(|_| self.period_ns == before.period_ns);
        for (id, stack) in self.adopt(before).into_iter().zip(&before.stacks) {
            self.add_baseline(id, stack.weight);
        }
    }

    /// Interns every stack of another profile.
    fn adopt(&mut self, other: &Profile) -> Vec<ProfileStackId> {
        let ids: Vec<_> = other.frames().map(|frame| self.frame(frame.clone())).collect();
        let mut frames = Vec::new();
        let adopt = |stack: &WeightedStack| {
            frames.clear();
            frames.extend(stack.frames.iter().map(|frame| ids[frame.index()]));
            self.stack(&frames)
        };
        other.stacks.iter().map(adopt).collect()
    }

    /// The title.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the weights measure.
    pub fn unit(&self) -> Unit {
        self.unit
    }

    /// Whether stacks have a baseline weight too.
    pub fn is_differential(&self) -> bool {
        self.differential
    }

    /// Whether no stack has any weight.
    pub fn is_empty(&self) -> bool {
        self.stacks.iter().all(|stack| stack.weight == 0 && stack.baseline == 0)
    }

    /// The sum of all weights.
    pub fn total(&self) -> u64 {
        self.stacks.iter().fold(0, |sum, stack| sum.saturating_add(stack.weight))
    }

    /// The distinct frames.
    pub fn frames(&self) -> impl ExactSizeIterator<Item = &Frame> {
        self.frames.iter().map(|frame| &**frame)
    }

    /// The frame behind an id that this profile gave.
    pub fn resolve(&self, frame: FrameId) -> &Frame {
        &self.frames[frame.index()]
    }

    /// The distinct stacks.
    pub fn stacks(&self) -> &[WeightedStack] {
        &self.stacks
    }

    /// The samples whose time was kept.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// How many samples came after the cap, and so have weight but no time.
    pub fn untimed_samples(&self) -> u64 {
        self.untimed_samples
    }
}
