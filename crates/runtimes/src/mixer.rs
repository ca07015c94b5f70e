//! Gives each kind of record that has a stack its language frames: samples, blocked threads and summed sleeps.

use std::ops::ControlFlow;

use perfscope_core::attr::flag;
use perfscope_core::bpf::{Hook, Reading};
use perfscope_core::{
    Event, Notice, Privilege, Progress, SideBand, Sink, Snapshot, Source, Stage, Target, Words,
};
use rustc_hash::FxHashSet;

use crate::blocked::Blocked;
use crate::frames::Frames;
use crate::processes::{Processes, State};
use crate::sample::{stack_copy, takes_user_stack, user_chain};
use crate::walker::{Capture, Descriptions, Order};

/// `PERF_CONTEXT_USER`.
const USER_MARKER: u64 = -512i64 as u64;

/// The samples of processes that are walked.
#[derive(Default)]
struct Tally {
    samples: u64,
    /// Those without a capture: from before their process was known, and later ones.
    early: u64,
    lost: u64,
    told: FxHashSet<Notice>,
}

impl Tally {
    fn count(&mut self, is_early: bool, is_captured: bool) {
        self.samples += 1;
        *(if is_early { &mut self.early } else { &mut self.lost }) += u64::from(!is_captured);
    }

    fn conclude(&mut self) -> Option<Notice> {
        let (early, lost) = (std::mem::take(&mut self.early), std::mem::take(&mut self.lost));
        let why = match early > lost {
            true => "most came in the moment before their process was recognized",
            false => "they came too fast; trace fewer events",
        };
        let (missed, samples) = (early + lost, self.samples);
        (missed * 100 > samples).then(|| {
            let text = format!("{missed} of {samples} stacks lack their language frames: {why}");
            Notice::loss("language_frames_lost", text)
        })
    }
}

pub(crate) struct Mixer {
    processes: Processes,
    frames: Frames,
    tally: Tally,
    blocked: Blocked,
    expects_blocked: bool,
    /// A goroutine belongs to no one thread or CPU.
    has_whole_processes: bool,
    just_started_ns: Option<u64>,
    /// Whether no event wants frames.
    is_idle: bool,
}

impl Mixer {
    pub(crate) fn new(processes: Processes, target: &Target, expects_blocked: bool) -> Self {
        let has_whole_processes = target.tids.is_empty() && target.cpus.is_none();
        let is_idle = processes.events.iter().all(Option::is_none);
        let (frames, tally, blocked) = Default::default();
        Self {
            processes,
            frames,
            tally,
            blocked,
            expects_blocked,
            has_whole_processes,
            just_started_ns: None,
            is_idle,
        }
    }

    fn tell(&mut self, sink: &mut dyn Sink) {
        // The consumer's own symbolizer says the same.
        self.processes.symbolizer.take_notices();
        for notice in self.processes.notices.drain(..) {
            if self.tally.told.insert(notice.clone()) {
                sink.notice(&notice);
            }
        }
    }

    /// Leaves the sample's stack in `frames`, or gives `None`.
    #[inline(never)]
    fn mix(&mut self, event: &Event<'_>, sink: &mut dyn Sink) -> Option<()> {
        let processes = &mut self.processes;
        if !processes.target.has_thread(event.tid) {
            return None;
        }
        processes.enlist(event.pid);
        let Processes { tracked, symbolizer, walker, events, loaded_ns, .. } = processes;
        let described = events.get(event.index)?.as_ref()?;
        let attr = &described.attr;
        let is_leaf = !takes_user_stack(attr);
        (!is_leaf || event.privilege == Privilege::User).then_some(())?;
        let process = tracked.get_mut(&event.pid)?;
        let none = Descriptions::default();
        let (capture, descriptions) = match (process.state, walker) {
            (State::Plain, _) => (None, &none),
            (State::Walked { since_ns }, Some(Ok(walker))) => {
                let order = walker.orders[event.index]?;
                walker.reach(event.time_ns);
                // An exiting thread has no user stack any more.
                let (program_counter, stack_pointer) = match stack_copy(event, attr, symbolizer) {
                    Some((registers, _)) => {
                        (registers.program_counter()?, registers.stack_pointer())
                    }
                    None if is_leaf => (event.ip, None),
                    None => (user_chain(event).next()?, None),
                };
                let is_its_own = |capture: &&Capture| {
                    let walked_ns = if capture.is_inherited() { *loaded_ns } else { since_ns };
                    // The kernel shows a return probe's sample where the function returns to, and a precise sample
                    // a few instructions before its interrupt.
                    let is_there = capture.program_counter == program_counter
                        || Hook::of(described) == Hook::Probe
                        || is_leaf && attr.has(flag::PRECISE_IP);
                    capture.tag == process.build.tag
                        && (order == Order::Before || event.time_ns >= walked_ns)
                        && is_there
                        && stack_pointer.is_none_or(|address| address == capture.stack_pointer)
                };
                let capture = walker.captures.find(event.tid, event.time_ns, order);
                let capture = capture.filter(is_its_own);
                self.tally.count(event.time_ns < since_ns, capture.is_some());
                (capture, &walker.descriptions)
            }
            _ => return None,
        };
        // To a runtime, a sample without a stack has a chain of one frame.
        let chain =
            [USER_MARKER, capture.map_or(event.ip, |it| it.program_counter)].map(u64::to_ne_bytes);
        let mut event = *event;
        if is_leaf {
            event.callchain = Words::new(chain.as_flattened());
        }
        let walked = (capture.map(Capture::captured), descriptions);
        process.stack(
            (&event, attr),
            walked,
            symbolizer,
            &mut self.frames.begin(event.time_ns, sink),
        )?;
        if is_leaf {
            self.frames.keep_leaf();
        }
        Some(())
    }

    /// The same for a stack that the kernel sums sleeps by. Its capture has come as a description.
    fn mix_summed(&mut self, snapshot: &Snapshot<'_>, sink: &mut dyn Sink) -> Option<()> {
        let Reading::Subject(subject) = Reading::of(snapshot)? else { return None };
        subject.user_frames.first()?;
        self.processes.enlist(subject.pid);
        let Processes { tracked, symbolizer, walker, events, .. } = &mut self.processes;
        let attr = &events.get(snapshot.index)?.as_ref()?.attr;
        let (process, time_ns) = (tracked.get_mut(&subject.pid)?, snapshot.time_ns);
        let none = Descriptions::default();
        let (capture, descriptions) = match (process.state, walker) {
            (State::Plain, _) => (None, &none),
            (State::Walked { since_ns }, Some(Ok(walker))) => {
                walker.reach(time_ns);
                let capture = walker.descriptions.get(subject.digest).and_then(Capture::described);
                let capture = capture.filter(|capture| capture.tag == process.build.tag);
                self.tally.count(time_ns < since_ns, capture.is_some());
                (capture, &walker.descriptions)
            }
            _ => return None,
        };
        let chain = [USER_MARKER].into_iter().chain(subject.user_frames.iter().copied());
        let chain: Vec<u8> = chain.flat_map(u64::to_ne_bytes).collect();
        let mut event = Event::new(snapshot.index, time_ns, 0, subject.pid, subject.tid, &[]);
        (event.privilege, event.callchain) = (Privilege::Kernel, Words::new(&chain));
        let walked = (capture.as_ref().map(Capture::captured), descriptions);
        process.stack((&event, attr), walked, symbolizer, &mut self.frames.begin(time_ns, sink))
    }
}

impl<S: Source + ?Sized> Stage<S> for Mixer {
    fn is_idle(&self) -> bool {
        self.is_idle
    }

    fn starting(&mut self, sink: &mut dyn Sink) {
        self.tell(sink);
    }

    fn started(&mut self, start_ns: Option<u64>) {
        self.just_started_ns = start_ns.filter(|_| self.has_whole_processes);
    }

    fn advancing(&mut self, sink: &mut dyn Sink) {
        if let Some(start_ns) = self.just_started_ns.take() {
            crate::parked::tell(start_ns, &mut self.processes, sink);
        }
    }

    #[inline]
    fn event(&mut self, event: &Event<'_>, sink: &mut dyn Sink) -> ControlFlow<()> {
        let tracked = &self.processes.tracked;
        if tracked.is_empty() || !tracked.contains_key(&event.pid) {
            return sink.event(event);
        }
        let mut event = *event;
        event.has_runtime = true;
        if self.mix(&event, sink).is_some() {
            event.mixed_stack = self.frames.stack();
        }
        sink.event(&event)
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, sink: &mut dyn Sink) {
        let Self { processes, frames, blocked, .. } = self;
        if let SideBand::UnderWay(mut found) = *record {
            let stack = blocked.stack((time_ns, &found), processes, frames, sink);
            found.mixed_stack = stack.unwrap_or_default();
            return sink.side_band(time_ns, &SideBand::UnderWay(found));
        }
        sink.side_band(time_ns, record);
        processes.observe(time_ns, record);
        if let SideBand::Map(map) = record
            && time_ns == 0
            && self.expects_blocked
        {
            blocked.prepare(map.pid, processes);
        }
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, sink: &mut dyn Sink) {
        if !self.processes.sums_sleeps() || self.mix_summed(snapshot, sink).is_none() {
            return sink.snapshot(snapshot);
        }
        let stack = self.frames.stack();
        let values: Vec<_> = snapshot.values.iter().copied().chain(stack.iter()).collect();
        sink.snapshot(&Snapshot::new(snapshot.index, snapshot.time_ns, snapshot.key, &values));
    }

    fn advanced(&mut self, _source: &mut S, progress: Progress, sink: &mut dyn Sink) {
        self.processes.keep_up();
        self.blocked.keep_up();
        match (progress, &mut self.processes.walker) {
            (Progress::Until(time_ns), Some(Ok(walker))) => {
                walker.drain();
                walker.captures.release(time_ns);
            }
            (Progress::Ended(_), _) => self.processes.notices.extend(self.tally.conclude()),
            _ => {}
        }
        self.tell(sink);
    }
}
