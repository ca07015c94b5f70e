//! The tasks that are alive, and what analyzers keep about each.

use perfscope_core::{Event, TargetTasks};
use perfscope_tracefs::glob_match;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Cause, State, TaskFields, Waker};
use crate::TaskName;

/// Past this many live tasks, the half that changed state longest ago is forgotten.
const MAX_TASKS: usize = 1 << 18;
const RECENT_TASKS: usize = 1 << 10;

/// One life of one thread. A thread that is given a dead one's number has another id.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct TaskId {
    /// Counts up from 1 in the order that tasks are first seen.
    serial: u64,
    /// Dense, and used again after the task's death.
    place: u32,
}

impl TaskId {
    #[inline]
    pub(crate) fn place(self) -> usize {
        self.place as usize
    }
}

/// Who a task is.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Thread {
    pub(crate) id: TaskId,
    /// Its number in tracepoint fields. 0 is the idle task of some CPU.
    pub(crate) kernel_tid: u32,
    /// Its number in the reader's pid namespace, if it has one and that is known.
    pub(crate) tid: Option<u32>,
    /// Its process, once it has been seen to run.
    pub(crate) pid: Option<u32>,
    pub(crate) name: TaskName,
}

impl Thread {
    const STAND_IN: u32 = 1 << 31;

    /// What serves as the `kernel_tid` of a thread in a pid namespace, while its own is not known.
    pub(crate) fn stand_in(tid: u32) -> u32 {
        Self::STAND_IN | tid
    }

    pub(crate) fn host_tid(&self) -> Option<u32> {
        Some(self.kernel_tid).filter(|tid| tid & Self::STAND_IN == 0)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Task {
    pub(super) thread: Thread,
    pub(super) state: State,
    pub(super) cause: Cause,
    /// When the state began, or, if not `start_seen`, the earliest time that it is known to hold.
    pub(super) since_ns: u64,
    pub(super) start_seen: bool,
    /// The state's time up to here has been reported.
    pub(super) reported_ns: u64,
    /// Where it runs, or last ran.
    pub(super) cpu: u32,
    pub(super) waker: Option<Waker>,
    /// Whether the target has it. In a pid namespace, a new task has its parent's answer.
    pub(super) member: bool,
    pub(super) name_matches: bool,
    /// Whether a switch-out of it has been seen, which shows that the source follows it.
    pub(super) followed: bool,
    /// The CPU that it was last sent to, if that may not be recorded.
    pub(super) sent_to: Option<u16>,
    /// Whether it has been on such a CPU.
    pub(super) roams: bool,
    /// What its name was last read from. The dead have none.
    name_bytes: Option<[u8; 16]>,
}

impl Task {
    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.member && self.name_matches
    }
}

#[derive(Debug, Default)]
pub(super) struct Tasks {
    pub(super) all: Vec<Task>,
    places: FxHashMap<u32, u32>,
    /// Guesses at `places`, by the low bits of a task's number.
    recent: Vec<u32>,
    free: Vec<u32>,
    /// The dead, whose places stay as they are until their last transition has been read.
    dying: Vec<u32>,
    serial: u64,
    pub(super) name_globs: Vec<String>,
    pub(super) evicted: u64,
    /// The first threads seen of a target that is some tasks.
    pub(super) seen_members: FxHashSet<u32>,
}

impl Tasks {
    #[inline]
    pub(super) fn find(&self, kernel_tid: u32) -> Option<usize> {
        self.places.get(&kernel_tid).map(|&place| place as usize)
    }

    /// As [`Self::sight`], for a task that `fields` name. As a rule nothing about it has changed.
    #[inline(always)]
    pub(super) fn sight_in(
        &mut self,
        kernel_tid: u32,
        fields: &TaskFields,
        event: &Event<'_>,
        target: &TargetTasks,
    ) -> usize {
        let tid = target.local_tid(kernel_tid);
        if let Some(&place) = self.recent.get(kernel_tid as usize % RECENT_TASKS)
            && let Some(task) = self.all.get(place as usize)
            && task.thread.kernel_tid == kernel_tid
            && task.name_bytes.is_some_and(|bytes| Some(bytes) == fields.name_bytes(event))
            && task.thread.tid == Some(tid)
            && task.member == target.has_thread(tid)
        {
            return place as usize;
        }
        self.sight_changed(kernel_tid, fields, event, target)
    }

    #[inline(never)]
    fn sight_changed(
        &mut self,
        kernel_tid: u32,
        fields: &TaskFields,
        event: &Event<'_>,
        target: &TargetTasks,
    ) -> usize {
        let place = self.sight(kernel_tid, fields.name(event), target);
        self.all[place].name_bytes = fields.name_bytes(event);
        self.recent.resize(RECENT_TASKS, u32::MAX);
        self.recent[kernel_tid as usize % RECENT_TASKS] = place as u32;
        place
    }

    /// Finds or adds a task, and brings its name and membership up to date.
    #[inline]
    pub(super) fn sight(&mut self, kernel_tid: u32, name: &[u8], target: &TargetTasks) -> usize {
        let place = self.find(kernel_tid).unwrap_or_else(|| self.add(kernel_tid));
        let task = &mut self.all[place];
        if *task.thread.name != *name {
            (task.thread.name, task.name_bytes) = (TaskName::new(name), None);
            task.name_matches = matches_any(&self.name_globs, name);
        }
        let tid = target.local_tid(kernel_tid);
        if tid != Event::UNKNOWN || !target.is_tasks() {
            task.thread.tid = (tid != Event::UNKNOWN).then_some(tid);
            let was_member = std::mem::replace(&mut task.member, target.has_thread(tid));
            if task.member
                && !was_member
                && target.is_tasks()
                && self.seen_members.len() < MAX_TASKS
            {
                self.seen_members.insert(tid);
            }
        }
        place
    }

    #[cold]
    fn add(&mut self, kernel_tid: u32) -> usize {
        let place = self.free.pop().unwrap_or(self.all.len() as u32);
        self.serial += 1;
        let id = TaskId { serial: self.serial, place };
        let task = Task {
            thread: Thread { id, kernel_tid, ..Thread::default() },
            state: State::Unknown,
            cause: Cause::Unknown,
            since_ns: 0,
            start_seen: false,
            reported_ns: 0,
            cpu: Event::UNKNOWN,
            waker: None,
            member: false,
            followed: false,
            sent_to: None,
            roams: false,
            name_bytes: None,
            name_matches: matches_any(&self.name_globs, b""),
        };
        match self.all.get_mut(id.place()) {
            Some(old) => *old = task,
            None => self.all.push(task),
        }
        self.places.insert(kernel_tid, place);
        id.place()
    }

    pub(super) fn bury(&mut self, place: usize) {
        let task = &mut self.all[place];
        (task.state, task.name_bytes) = (State::Dead, None);
        self.places.remove(&task.thread.kernel_tid);
        self.dying.push(place as u32);
    }

    /// Frees the places of the dead. No transition may be waiting to be read.
    #[inline(always)]
    pub(super) fn tidy(&mut self) {
        if self.places.len() >= MAX_TASKS {
            self.evict();
        }
        if !self.dying.is_empty() {
            self.free.append(&mut self.dying);
        }
    }

    #[cold]
    fn evict(&mut self) {
        let mut places: Vec<_> = self.places.values().map(|&place| place as usize).collect();
        places.sort_unstable_by_key(|&place| (self.all[place].since_ns, place));
        places.truncate(places.len() / 2);
        self.evicted += places.len() as u64;
        places.into_iter().for_each(|place| self.bury(place));
    }
}

/// With no globs, every name matches.
pub(crate) fn matches_any(globs: &[String], name: &[u8]) -> bool {
    globs.is_empty() || globs.iter().any(|glob| glob_match(glob.as_bytes(), name))
}

/// A value for each live task, found without hashing. A new task starts from the default.
#[derive(Debug)]
pub(crate) struct PerTask<T>(Vec<(TaskId, T)>);

impl<T> Default for PerTask<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default> PerTask<T> {
    #[inline]
    pub(crate) fn of(&mut self, task: TaskId) -> &mut T {
        if task.place() >= self.0.len() {
            self.0.resize_with(task.place() + 1, Default::default);
        }
        let entry = &mut self.0[task.place()];
        if entry.0 != task {
            *entry = (task, T::default());
        }
        &mut entry.1
    }

    /// The values of the dead too, until others take their places.
    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, value)| value)
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }
}
