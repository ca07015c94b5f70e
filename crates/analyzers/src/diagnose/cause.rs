//! What a stretch of a thread's time went on.

use rustc_hash::FxHashMap;

use super::quota::Suspect;
use crate::{StackId, TaskName};

/// Past this many distinct causes in one report, new ones keep only their kind.
const MAX_CAUSES: usize = if cfg!(test) { 500 } else { 1 << 18 };

/// The kinds of finding.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Kind {
    Cpu,
    Syscall,
    PageFault,
    RunQueue,
    Throttle,
    Io,
    Lock,
    Sleep,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Syscall => "syscall",
            Self::PageFault => "page-fault",
            Self::RunQueue => "run-queue",
            Self::Throttle => "throttle",
            Self::Io => "io",
            Self::Lock => "lock",
            Self::Sleep => "sleep",
        }
    }
}

/// What had the CPU that a thread waited for.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Rival {
    /// Another of the target's threads.
    Own(TaskName),
    Other(TaskName, Option<u32>),
    /// Nothing: the CPU was slow to wake.
    Idle,
    Unseen,
}

/// What ended a sleep.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Until {
    Timer,
    /// An interrupt that is neither a timer's nor a disk's: the network, as a rule.
    Interrupt,
    /// A task, for the part of the wait in which it is not known what that task did.
    Task(TaskName),
    /// It was stopped by a signal or a debugger.
    Continued,
    /// The report ended first.
    Later,
    Unseen,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Activity {
    /// Events were lost, or the thread had not been seen yet.
    Unknown,
    User,
    /// On a CPU, before the thread's first sample.
    Unsampled,
    /// Interrupts, and the work of kernel threads.
    Kernel,
    Syscall,
    /// In the kernel, where stacks are hidden or have no names.
    HiddenKernel,
    Fault,
    /// Waiting for a CPU, or throttled if the suspect turns out to be a quota.
    Queue(Rival, Option<Suspect>),
    Throttled,
    /// With the kernel's number for the device.
    Disk(Option<u32>),
    /// With the task that released it.
    Lock(Option<TaskName>),
    Sleep(Until),
}

impl Activity {
    pub(super) fn kind(self) -> Option<Kind> {
        Some(match self {
            Self::Unknown => return None,
            Self::User | Self::Unsampled | Self::Kernel => Kind::Cpu,
            Self::Syscall | Self::HiddenKernel => Kind::Syscall,
            Self::Fault => Kind::PageFault,
            Self::Queue(..) => Kind::RunQueue,
            Self::Throttled => Kind::Throttle,
            Self::Disk(_) => Kind::Io,
            Self::Lock(_) => Kind::Lock,
            Self::Sleep(_) => Kind::Sleep,
        })
    }

    /// Whether the thread had work in hand.
    pub(super) fn is_busy(self) -> bool {
        !matches!(self, Self::Unknown | Self::Sleep(_))
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Cause {
    pub(super) activity: Activity,
    pub(super) task: TaskName,
    /// For an outsider, the stack of the target's thread that waited for it.
    pub(super) stack: Option<StackId>,
    /// Whether the task is not one of the target's.
    pub(super) outsider: bool,
}

impl Cause {
    /// The same kind of time, of nobody in particular.
    fn bare(self) -> Self {
        let activity = match self.activity {
            Activity::Queue(_, suspect) => Activity::Queue(Rival::Unseen, suspect),
            Activity::Lock(_) => Activity::Lock(None),
            Activity::Sleep(_) => Activity::Sleep(Until::Unseen),
            other => other,
        };
        Self { activity, task: TaskName::new(b"[other]"), stack: None, ..self }
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct CauseId(u32);

/// What the target's threads spent on one cause since the last report.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) own_ns: u64,
    /// The time that it filled in their waits for other tasks, where that is not some thread's own.
    pub(super) followed_ns: u64,
    /// The first, unless it is a sleep, and what others did for them while they could not be woken.
    pub(super) busy_ns: u64,
    /// Samples, or waits that ended.
    pub(super) count: u64,
    pub(super) longest_ns: u64,
    /// Time spent on this while holding a lock that one of them waited for.
    pub(super) holding_ns: u64,
}

/// Every distinct cause, stored once.
#[derive(Debug, Default)]
pub(super) struct Causes {
    ids: FxHashMap<Cause, CauseId>,
    all: Vec<(Cause, Tally)>,
    /// Whether some lost their names and stacks for lack of room.
    pub(super) overflowed: bool,
}

impl Causes {
    #[inline]
    pub(super) fn intern(&mut self, cause: Cause) -> CauseId {
        if let Some(&id) = self.ids.get(&cause) {
            return id;
        }
        let is_full = self.all.len() >= MAX_CAUSES;
        self.overflowed |= is_full;
        self.insert(if is_full { cause.bare() } else { cause })
    }

    fn insert(&mut self, cause: Cause) -> CauseId {
        *self.ids.entry(cause).or_insert_with(|| {
            self.all.push((cause, Tally::default()));
            CauseId(self.all.len() as u32 - 1)
        })
    }

    /// The cause with only its kind left.
    pub(super) fn bare(&mut self, id: CauseId) -> CauseId {
        self.insert(self.get(id).bare())
    }

    #[inline]
    pub(super) fn get(&self, id: CauseId) -> Cause {
        self.all[id.0 as usize].0
    }

    #[inline]
    pub(super) fn tally(&mut self, id: CauseId) -> &mut Tally {
        &mut self.all[id.0 as usize].1
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (CauseId, Cause, Tally)> + '_ {
        (0..).zip(&self.all).map(|(id, &(cause, tally))| (CauseId(id), cause, tally))
    }
}
