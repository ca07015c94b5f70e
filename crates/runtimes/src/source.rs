//! A live source whose samples get their language frames on the way.

use std::ops::ControlFlow;

use perfscope_core::attr::{flag, sample};
use perfscope_core::bpf::{Hook, Relay};
use perfscope_core::{
    Attr, Catalog, CatalogEvent, Event, EventRequest, Launched, Loss, Notice, Progress, Result,
    SideBand, Sink, Snapshot, Source, Target, TargetTasks,
};
use perfscope_symbols::{Symbolizer, SymbolizerBuilder};
use rustc_hash::FxHashSet;

use crate::files::Files;
use crate::foresight;
use crate::frames::Frames;
use crate::processes::{Processes, State, Tracked};
use crate::runtime::Process;
use crate::sample::{Sample, stack_copy, user_chain};
use crate::walker::{Capture, Descriptions, Order};

/// Gives the samples of a live source their [`mixed_stack`](Event::mixed_stack).
///
/// It finds runtimes in the mappings of the target's processes, and loads its eBPF walkers only once it has met one.
#[must_use]
pub struct Languages {
    target: Target,
    relay: Option<Relay>,
    symbols: SymbolizerBuilder,
}

impl std::fmt::Debug for Languages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Languages").finish_non_exhaustive()
    }
}

impl Languages {
    /// Prepares the requests that take user stacks. Call it before they are opened.
    pub fn new(target: &Target, requests: &mut [EventRequest]) -> Self {
        let relay = Relay::for_stacks(requests);
        Self { target: target.clone(), relay, symbols: Symbolizer::builder() }
    }

    /// The name of a language whose frames a live source's target would have, as far as its programs tell.
    pub fn expected(target: &Target, catalog: &Catalog) -> Option<&'static str> {
        let pids = foresight::processes(target, &TargetTasks::new(catalog, target).ok()?);
        let found = foresight::runtimes(&target.command, &pids, &mut Files::default());
        found.iter().find(|(_, build)| build.runtime.is_ok()).map(|(_, build)| build.language)
    }

    /// Where the files for unwinding native frames are looked for.
    pub fn symbols(self, symbols: SymbolizerBuilder) -> Self {
        Self { symbols, ..self }
    }

    /// `source`, with language frames. It must be live, opened with those requests, and not yet started.
    pub fn over(self, source: &mut dyn Source) -> Result<impl Source> {
        let catalog = source.catalog();
        // The walkers take locks of the kernel's, so they must not run inside its locking code.
        let is_safe =
            |event: &CatalogEvent| event.format.as_ref().is_none_or(|it| it.system() != "lock");
        let wanting = |event: &CatalogEvent| {
            (takes_user_stack(&event.attr) && is_safe(event)).then(|| event.clone())
        };
        let events: Vec<_> = catalog.events.iter().map(wanting).collect();
        let mixer = match events.iter().any(Option::is_some) {
            false => None,
            true => {
                let tasks = TargetTasks::new(catalog, &self.target)?;
                let symbolizer = self.symbols.live(true).inlines(false).build();
                let mut processes = Processes::new(events, tasks, self.relay, symbolizer);
                let pids = catalog.origin.target_tids.as_deref().unwrap_or_default();
                processes.foresee(&self.target, pids);
                Some(Mixer { processes, frames: Frames::default(), tally: Tally::default() })
            }
        };
        Ok(WithLanguages { source, mixer })
    }
}

fn takes_user_stack(attr: &Attr) -> bool {
    attr.samples(sample::STACK_USER)
        || attr.samples(sample::CALLCHAIN) && !attr.has(flag::EXCLUDE_CALLCHAIN_USER)
}

struct WithLanguages<'a> {
    source: &'a mut dyn Source,
    /// `None` if no event takes a user stack.
    mixer: Option<Mixer>,
}

impl Source for WithLanguages<'_> {
    fn catalog(&self) -> &Catalog {
        self.source.catalog()
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        let Some(mixer) = &mut self.mixer else { return self.source.start(sink) };
        let start_ns = self.source.start(&mut Mixing { mixer, sink })?;
        mixer.tell(sink);
        Ok(start_ns)
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        let Some(mixer) = &mut self.mixer else { return self.source.advance(sink, wanted_ns) };
        let progress = self.source.advance(&mut Mixing { mixer, sink }, wanted_ns)?;
        mixer.processes.keep_up();
        match (progress, &mut mixer.processes.walker) {
            (Progress::Until(time_ns), Some(Ok(walker))) => {
                walker.drain();
                walker.captures.release(time_ns);
            }
            (Progress::Ended(_), _) => mixer.processes.notices.extend(mixer.tally.conclude()),
            _ => {}
        }
        mixer.tell(sink);
        Ok(progress)
    }

    fn stop(&mut self) {
        self.source.stop();
    }

    fn take_command(&mut self) -> Option<Launched> {
        self.source.take_command()
    }

    fn exit_status(&self) -> Option<u8> {
        self.source.exit_status()
    }
}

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

struct Mixer {
    processes: Processes,
    frames: Frames,
    tally: Tally,
}

impl Mixer {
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
        let Tracked { runtime, memory, bias, state, build, .. } = tracked.get_mut(&event.pid)?;
        let none = Descriptions::default();
        let (captured, descriptions) = match (*state, walker) {
            (State::Plain, _) => (None, &none),
            (State::Walked { since_ns }, Some(Ok(walker))) => {
                let order = walker.orders[event.index]?;
                walker.reach(event.time_ns);
                // An exiting thread has no user stack any more.
                let (program_counter, stack_pointer) = match stack_copy(event, attr, symbolizer) {
                    Some((registers, _)) => {
                        (registers.program_counter()?, registers.stack_pointer())
                    }
                    None => (user_chain(event).next()?, None),
                };
                let is_its_own = |capture: &&Capture| {
                    let walked_ns = if capture.is_inherited() { *loaded_ns } else { since_ns };
                    // The kernel shows a return probe's sample where the function returns to.
                    let is_there = capture.program_counter == program_counter
                        || Hook::of(described) == Hook::Probe;
                    capture.tag == build.tag
                        && (order == Order::Before || event.time_ns >= walked_ns)
                        && is_there
                        && stack_pointer.is_none_or(|address| address == capture.stack_pointer)
                };
                let capture = walker.captures.find(event.tid, event.time_ns, order);
                let capture = capture.filter(is_its_own);
                let tally = &mut self.tally;
                tally.samples += 1;
                *(if event.time_ns < since_ns { &mut tally.early } else { &mut tally.lost }) +=
                    u64::from(capture.is_none());
                (capture.map(Capture::captured), &walker.descriptions)
            }
            _ => return None,
        };
        let process = Process { memory, bias: *bias };
        let mut sample = Sample { event, attr, captured, descriptions, process, symbolizer };
        runtime.as_mut()?.stack(&mut sample, &mut self.frames.begin(event.time_ns, sink));
        Some(())
    }
}

struct Mixing<'a> {
    mixer: &'a mut Mixer,
    sink: &'a mut dyn Sink,
}

impl Sink for Mixing<'_> {
    #[inline]
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        let tracked = &self.mixer.processes.tracked;
        if tracked.is_empty()
            || !tracked.contains_key(&event.pid)
            || self.mixer.mix(event, self.sink).is_none()
        {
            return self.sink.event(event);
        }
        let mut event = *event;
        event.mixed_stack = self.mixer.frames.stack();
        self.sink.event(&event)
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.sink.side_band(time_ns, record);
        self.mixer.processes.observe(time_ns, record);
    }

    fn lost(&mut self, loss: &Loss) {
        self.sink.lost(loss);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        self.sink.snapshot(snapshot);
    }

    fn notice(&mut self, notice: &Notice) {
        self.sink.notice(notice);
    }
}
