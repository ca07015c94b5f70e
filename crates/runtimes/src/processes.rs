//! Which processes run which runtime, followed through side-band records.

use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use perfscope_core::bpf::Relay;
use perfscope_core::{
    Attr, CatalogEvent, Event, Mapping, Notice, Result, SideBand, Target, TargetTasks, monotonic_ns,
};
use perfscope_symbols::Symbolizer;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::files::{Build, Files, for_symbolizer, is_library};
use crate::foresight;
use crate::frames::MixedStack;
use crate::memory::ProcessMemory;
use crate::runtime::{Attach, Process, Runtime};
use crate::sample::{Captured, Sample, takes_user_stack};
use crate::walker::{Descriptions, Key, Walker};

/// They may take half of the walker's table of processes.
const MAX_ROOTS: usize = 1 << 12;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum State {
    /// It is not known to belong to the target.
    Outside,
    /// Its runtime is starting.
    Waiting,
    /// It has had settings of its own since this time.
    Walked {
        since_ns: u64,
    },
    Plain,
    Unreadable,
}

impl State {
    pub(crate) fn is_read(self) -> bool {
        matches!(self, Self::Walked { .. } | Self::Plain)
    }
}

pub(crate) struct Tracked {
    pub(crate) build: Rc<Build>,
    /// `None` for a build that cannot be read.
    pub(crate) runtime: Option<Box<dyn Runtime>>,
    pub(crate) memory: ProcessMemory,
    pub(crate) bias: u64,
    pub(crate) state: State,
    /// Its program's inode, if that holds the runtime itself.
    program: Option<u64>,
}

impl Tracked {
    /// Has its runtime write a stack.
    pub(crate) fn stack(
        &mut self,
        (event, attr): (&Event<'_>, &Attr),
        (captured, descriptions): (Option<Captured<'_>>, &Descriptions),
        symbolizer: &mut Symbolizer,
        out: &mut MixedStack<'_>,
    ) -> Option<()> {
        let process = Process { memory: &self.memory, bias: self.bias };
        let mut sample = Sample { event, attr, captured, descriptions, process, symbolizer };
        self.runtime.as_mut()?.stack(&mut sample, out);
        Some(())
    }
}

pub(crate) struct Processes {
    pub(crate) tracked: FxHashMap<u32, Tracked>,
    /// It has the mappings of the tracked processes of the target only.
    pub(crate) symbolizer: Symbolizer,
    /// Loaded when the first process needs it.
    pub(crate) walker: Option<Result<Walker>>,
    /// When that was done.
    pub(crate) loaded_ns: u64,
    pub(crate) target: TargetTasks,
    pub(crate) notices: Vec<Notice>,
    /// The events of the catalog that want frames.
    pub(crate) events: Vec<Option<CatalogEvent>>,
    /// Whether any of those wants more than its innermost frame.
    takes_stacks: bool,
    relay: Option<Relay>,
    files: Files,
    /// The target's processes when the run began.
    roots: FxHashSet<u32>,
    programs: FxHashSet<u64>,
    waiting: Vec<u32>,
    /// Processes whose main thread has exited.
    leaving: Vec<u32>,
}

impl Processes {
    pub(crate) fn new(
        events: Vec<Option<CatalogEvent>>,
        target: TargetTasks,
        relay: Option<Relay>,
        symbolizer: Symbolizer,
    ) -> Self {
        Self {
            takes_stacks: events.iter().flatten().any(|event| takes_user_stack(&event.attr)),
            tracked: FxHashMap::default(),
            symbolizer,
            walker: None,
            loaded_ns: 0,
            target,
            notices: Vec::new(),
            events,
            relay,
            files: Files::default(),
            roots: FxHashSet::default(),
            programs: FxHashSet::default(),
            waiting: Vec::new(),
            leaving: Vec::new(),
        }
    }

    /// Gets ready for the target's runtimes. Loading the walker takes long enough to spoil a run's start.
    pub(crate) fn foresee(&mut self, target: &Target, tids: &[u32]) {
        let pids = foresight::processes(target, &self.target);
        self.roots.extend(if target.follows_command() { tids } else { &[] });
        self.roots.extend(pids.iter().filter(|_| target.is_tasks()));
        let found = foresight::runtimes(&target.command, &pids, &mut self.files);
        found.iter().for_each(|(inode, build)| self.add_program(*inode, build));
    }

    pub(crate) fn sums_sleeps(&self) -> bool {
        self.relay.as_ref().is_some_and(Relay::is_of_sleeps)
    }

    pub(crate) fn observe(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.target.observe(record);
        match *record {
            SideBand::Map(map) if map.executable => self.map(&map),
            SideBand::Name { pid, exec: true, .. } => self.remove(pid),
            SideBand::Name { pid, tid, .. }
                if time_ns == 0 && self.target.is_tasks() && self.target.has_thread(tid) =>
            {
                self.roots.insert(pid);
                self.mark_root(pid);
            }
            SideBand::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                self.roots.remove(&pid);
                self.remove(pid);
                self.fork(parent_pid, pid);
            }
            SideBand::Exit { pid, tid } if pid == tid && self.tracked.contains_key(&pid) => {
                self.leaving.push(pid);
            }
            SideBand::Membership { tid, member: true } => self.enlist(tid),
            _ => {}
        }
    }

    /// Ends a batch.
    pub(crate) fn keep_up(&mut self) {
        std::mem::take(&mut self.waiting).into_iter().for_each(|pid| self.attach(pid));
        for pid in std::mem::take(&mut self.leaving) {
            // The folder of a process's threads has a link for each, and two more.
            match std::fs::metadata(format!("/proc/{pid}/task")) {
                Ok(threads) if threads.nlink() > 3 => self.leaving.push(pid),
                _ => self.remove(pid),
            }
        }
    }

    fn map(&mut self, map: &Mapping<'_>) {
        match self.tracked.get(&map.pid).map(|process| process.state) {
            Some(State::Outside | State::Unreadable) => {}
            Some(_) => self.symbolizer.map(map.pid, &for_symbolizer(map)),
            None => {
                let Some(build) = self.files.mapped(map, &mut self.symbolizer) else { return };
                let Some(bias) = build.bias(map) else { return };
                let process = Tracked {
                    runtime: build.runtime.as_ref().ok().map(|runtime| runtime.for_process()),
                    memory: ProcessMemory::new(map.pid),
                    state: State::Outside,
                    program: map.inode.filter(|_| !is_library(map.path)).map(|(.., inode)| inode),
                    build,
                    bias,
                };
                self.tracked.insert(map.pid, process);
                if self.target.has_thread(map.tid) || self.roots.contains(&map.pid) {
                    self.enlist(map.pid);
                    // The process may be gone already.
                    self.symbolizer.map(map.pid, &for_symbolizer(map));
                }
            }
        }
    }

    fn fork(&mut self, parent_pid: u32, pid: u32) {
        let Some(parent) = self.tracked.get(&parent_pid) else { return };
        let is_read = !matches!(parent.state, State::Outside | State::Unreadable);
        let child = Tracked {
            build: Rc::clone(&parent.build),
            runtime: parent.runtime.as_ref().map(|runtime| runtime.for_process()),
            memory: ProcessMemory::new(pid),
            state: if is_read { State::Waiting } else { parent.state },
            ..*parent
        };
        self.tracked.insert(pid, child);
        if is_read {
            self.symbolizer.fork(parent_pid, pid);
            self.attach(pid);
        }
    }

    fn remove(&mut self, pid: u32) {
        self.leaving.retain(|&other| other != pid);
        if let Some(process) = self.tracked.remove(&pid) {
            self.symbolizer.exec(pid);
            if let (State::Walked { .. }, Some(Ok(walker))) = (process.state, &mut self.walker) {
                walker.forget(Key::Process(pid));
                self.mark_root(pid);
            }
        }
    }

    /// A process turns out to be the target's.
    pub(crate) fn enlist(&mut self, pid: u32) {
        let Some(process) = self.tracked.get_mut(&pid).filter(|it| it.state == State::Outside)
        else {
            return;
        };
        if let Err(notice) = &process.build.runtime {
            process.state = State::Unreadable;
            return self.notices.push(notice.clone());
        }
        if !self.takes_stacks && process.runtime.as_ref().is_some_and(|it| !it.names_leaves()) {
            process.state = State::Unreadable;
            return;
        }
        process.state = State::Waiting;
        let _ = self.symbolizer.scan_process(pid);
        let program = || Some(std::fs::metadata(format!("/proc/{pid}/exe")).ok()?.ino());
        if let Some(inode) = process.program.or_else(program) {
            let build = Rc::clone(&process.build);
            self.add_program(inode, &build);
        }
        self.attach(pid);
    }

    /// Lets the next processes of a program be walked before we hear of them.
    fn add_program(&mut self, inode: u64, build: &Build) {
        let Ok(runtime) = &build.runtime else { return };
        if self.programs.contains(&inode) || !(self.takes_stacks || runtime.names_leaves()) {
            return;
        }
        let attach = runtime.for_process().attach(None);
        if matches!(attach, Attach::Walk { .. } | Attach::Later)
            && let Ok(walker) = self.load()
            && let Attach::Walk { walker: number, settings } = attach
            && walker.set(Key::Program(inode), number, build.tag, &settings).is_ok()
        {
            self.programs.insert(inode);
        }
    }

    fn attach(&mut self, pid: u32) {
        let Some(process) = self.tracked.get_mut(&pid).filter(|it| it.state == State::Waiting)
        else {
            return;
        };
        let Tracked { runtime: Some(runtime), memory, bias, build, program, .. } = process else {
            return;
        };
        let (language, tag, program) = (build.language, build.tag, *program);
        let shortfall = runtime.shortfall();
        let outcome = match runtime.attach(Some(Process { memory, bias: *bias })) {
            Attach::Later => return self.waiting.push(pid),
            Attach::Plain => Ok(State::Plain),
            Attach::Never(notice) => Err(notice),
            Attach::Walk { walker: number, settings } => {
                let program = program.filter(|&inode| self.programs.insert(inode));
                let set = |walker: &mut Walker| {
                    program.map_or(Ok(()), |inode| walker.set(Key::Program(inode), 0, 0, &[]))?;
                    walker.set(Key::Process(pid), number, tag, &settings)
                };
                let outcome = self.load().and_then(|walker| set(walker).map_err(|e| e.to_string()));
                outcome.map(|()| State::Walked { since_ns: monotonic_ns() }).map_err(|cause| {
                    let text = match shortfall {
                        Some(shortfall) => format!("{language} stacks {shortfall}: {cause}"),
                        None => format!("stacks have no {language} frames: {cause}"),
                    };
                    Notice::new("language_frames_unavailable", text)
                })
            }
        };
        let state = outcome.unwrap_or_else(|notice| {
            self.notices.push(notice);
            State::Unreadable
        });
        self.tracked.entry(pid).and_modify(|process| process.state = state);
    }

    fn load(&mut self) -> Result<&mut Walker, String> {
        let walker = self.walker.get_or_insert_with(|| {
            let events = self.events.iter().map(Option::as_ref);
            let mut walker = Walker::load(events, self.relay.as_ref(), !self.target.is_tasks())?;
            for &pid in self.roots.iter().take(MAX_ROOTS) {
                walker.set(Key::Process(pid), 0, 0, &[])?;
            }
            self.notices.extend(walker.refusals.drain(..).map(|(event, cause)| {
                let text = format!("the stacks of {event} have only native frames: {cause}");
                Notice::new("language_frames_unavailable", text)
            }));
            self.loaded_ns = monotonic_ns();
            Ok(walker)
        });
        walker.as_mut().map_err(|cause| cause.to_string())
    }

    fn mark_root(&mut self, pid: u32) {
        if let Some(Ok(walker)) = &mut self.walker
            && self.roots.contains(&pid)
            && !self.tracked.contains_key(&pid)
        {
            let _ = walker.set(Key::Process(pid), 0, 0, &[]);
        }
    }
}
