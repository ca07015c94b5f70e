//! A live source with what the eBPF programs tell of a heap among its records, in time order.
//!
//! The blocks that the kernel keeps are collected before each report, and before a record that changes what their
//! addresses mean.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use perfscope_core::bpf::{HeapHooks, HeapPrograms, HeapRecord, HeapStep};
use perfscope_core::{
    Attr, Catalog, Error, Event, Launched, Loss, Notice, Progress, Result, SideBand, Sink,
    Snapshot, Source, monotonic_ns,
};

use super::teacher::Teacher;
use super::told::{Step, Told};
use super::{CALL, HeapEngine};
use crate::Run;
use crate::probes::InstalledProbes;
use crate::probes::placed::{Part, Placed};
use crate::probes::subject::Subject;

/// A live source wakes this long after the time that it is asked for.
const LAG_NS: u64 = 10_000_000;
/// A thread can lose its CPU between the program and the sample.
const PATIENCE_NS: u64 = 1_000_000_000;
/// How long the blocks of a process that has ended may stay in the kernel.
const LINGER_NS: u64 = 1_000_000_000;

impl HeapEngine {
    /// Runs the programs on the heap's probes, and on those that are added later.
    pub(crate) fn attach(&self, probes: &mut InstalledProbes) -> Result<()> {
        probes.heap_hooks = self.programs.as_ref().map(HeapPrograms::hooks);
        let hooks = probes.heap_hooks.as_ref();
        probes.placed.iter().try_for_each(|placed| placed.hook(&placed.parts[0], hooks))
    }

    /// `source`, with the programs' records if there are programs. Its samples must have their languages' frames.
    pub(crate) fn over<'a>(self, source: &'a mut dyn Source, run: &Run) -> WithHeap<'a> {
        let events = &source.catalog().events;
        let reader = self.programs.map(|programs| Reader {
            programs,
            teacher: Teacher::new(run.symbols.clone().live(true).inlines(false).build()),
            index: events.iter().position(|event| event.name == CALL).unwrap_or(0),
            attrs: events.iter().map(|event| event.attr).collect(),
            sample_bytes: self.sample_bytes.unwrap_or(0).into(),
            queue: VecDeque::new(),
            awaiting: Vec::new(),
            forgotten: VecDeque::new(),
            start_ns: None,
            now_ns: 0,
            drained_ns: 0,
            collected_ns: 0,
            due_ns: u64::MAX,
            gap_end_ns: 0,
            is_full: false,
            failure: None,
        });
        let has_command = !run.target.command.is_empty();
        WithHeap { source, reader, has_command, is_introduced: false }
    }
}

impl Placed {
    /// Runs the programs, if there are any, on one of its parts, if it is the heap's probe.
    pub(in crate::probes) fn hook(&self, part: &Part, hooks: Option<&HeapHooks>) -> Result<()> {
        let hooks = hooks.filter(|_| matches!(self.subject, Some(Subject::Heap(..))));
        hooks.map_or(Ok(()), |hooks| hooks.attach(part.events.iter().flat_map(|it| &it.trial)))
    }
}

pub(crate) struct WithHeap<'a> {
    source: &'a mut dyn Source,
    reader: Option<Reader>,
    has_command: bool,
    is_introduced: bool,
}

impl Source for WithHeap<'_> {
    fn catalog(&self) -> &Catalog {
        self.source.catalog()
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        let Some(reader) = &mut self.reader else { return self.source.start(sink) };
        // A command runs as soon as the source has started. A running process would fill the ring while it starts.
        reader.programs.switch(self.has_command)?;
        let start_ns = self.source.start(sink)?;
        reader.programs.switch(true)?;
        reader.start_ns = start_ns;
        (reader.now_ns, reader.drained_ns) = (start_ns.unwrap_or(0), start_ns.unwrap_or(0));
        Ok(start_ns)
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        let Some(reader) = &mut self.reader else { return self.source.advance(sink, wanted_ns) };
        if !std::mem::replace(&mut self.is_introduced, true) && reader.sample_bytes > 0 {
            reader.tell(&Told::about(Step::Sampling, 0, reader.sample_bytes), sink);
        }
        if reader.collected_ns < wanted_ns && wanted_ns <= monotonic_ns() {
            reader.collect(sink);
        }
        let is_due = reader.collected_ns < wanted_ns;
        reader.due_ns = if is_due { wanted_ns } else { u64::MAX };
        let early_ns = if is_due && wanted_ns != u64::MAX { LAG_NS } else { 0 };
        let progress =
            self.source.advance(&mut Reading(reader, sink), wanted_ns.saturating_sub(early_ns))?;
        match progress {
            Progress::Until(until_ns) => reader.end_batch(until_ns, sink),
            Progress::Ended(end_ns) => reader.end(end_ns, sink),
        }
        reader.failure.take().map_or(Ok(progress), Err)
    }

    fn stop(&mut self) {
        // A failure leaves them running until they are dropped.
        self.reader.iter().for_each(|reader| drop(reader.programs.switch(false)));
        self.source.stop();
    }

    fn take_command(&mut self) -> Option<Launched> {
        self.source.take_command()
    }

    fn exit_status(&self) -> Option<u8> {
        self.source.exit_status()
    }
}

struct Reader {
    programs: HeapPrograms,
    teacher: Teacher,
    /// Where `malloc:call` is in the catalog.
    index: usize,
    attrs: Vec<Attr>,
    sample_bytes: u64,
    /// In the order of their times.
    queue: VecDeque<HeapRecord>,
    /// Those whose turn has come, and whose samples have not.
    awaiting: Vec<HeapRecord>,
    /// The address spaces to forget, each with the time by which its last block had been collected.
    forgotten: VecDeque<(u64, u64)>,
    start_ns: Option<u64>,
    /// The time of the last record that was delivered.
    now_ns: u64,
    drained_ns: u64,
    collected_ns: u64,
    /// The time of the next report, until the blocks have been collected for it.
    due_ns: u64,
    gap_end_ns: u64,
    is_full: bool,
    failure: Option<Error>,
}

impl Reader {
    fn tell(&self, told: &Told, sink: &mut dyn Sink) {
        told.send(self.index, self.now_ns, sink);
    }

    fn tell_record(&self, record: &HeapRecord, has_sample: bool, sink: &mut dyn Sink) {
        let (step, count) = match record.step {
            HeapStep::Allocated => (Step::Allocated, self.sample_bytes),
            HeapStep::Freed => (Step::Freed, 0),
            HeapStep::Resizing => (Step::Resizing, 0),
            HeapStep::Resized => (Step::Resized, 0),
            HeapStep::Unresized => (Step::Unresized, 0),
            HeapStep::Paired => (Step::Paired, record.objects),
            HeapStep::Discarded => (Step::Discarded, 0),
        };
        let &HeapRecord { pid, tid, time_ns, address, size, at, .. } = record;
        let awaits_sample = has_sample;
        self.tell(&Told { step, awaits_sample, pid, tid, time_ns, address, size, count, at }, sink);
    }

    fn tell_unseen(&self, calls: u64, sink: &mut dyn Sink) {
        if calls > 0 {
            self.tell(&Told::about(Step::Unseen, 0, calls), sink);
        }
    }

    fn sort(&mut self) {
        if !self.queue.iter().is_sorted_by_key(|record| record.time_ns) {
            self.queue.make_contiguous().sort_by_key(|record| record.time_ns);
        }
    }

    fn drain(&mut self, sink: &mut dyn Sink) {
        self.drained_ns = monotonic_ns();
        let (queue, start_ns) = (&mut self.queue, self.start_ns.unwrap_or(0));
        let shortfall = self
            .programs
            .drain(|record| queue.extend((record.time_ns >= start_ns).then_some(record)));
        self.sort();
        self.is_full |= shortfall.was_full;
        self.tell_unseen(shortfall.unseen, sink);
        if shortfall.lost > 0 {
            sink.lost(&Loss::new(self.now_ns, monotonic_ns(), Event::UNKNOWN, shortfall.lost));
        }
    }

    fn collect(&mut self, sink: &mut dyn Sink) {
        (self.collected_ns, self.is_full) = (monotonic_ns(), false);
        let (mut sums, queue) = (Vec::new(), &mut self.queue);
        let outcome = self.programs.collect(|record| match record.step {
            HeapStep::Paired => sums.push(record),
            _ => queue.push_back(record),
        });
        self.failure = self.failure.take().or(outcome.err());
        self.sort();
        sums.iter().for_each(|sum| self.tell_record(sum, false, sink));
        for space in self.teacher.leaving.drain(..) {
            self.programs.drop_sums(space);
            self.forgotten.push_back((monotonic_ns(), space));
        }
    }

    /// Delivers all that comes before a record of this time.
    fn reach(&mut self, time_ns: u64, sink: &mut dyn Sink) {
        if time_ns >= self.due_ns {
            self.due_ns = u64::MAX;
            self.collect(sink);
        }
        if time_ns > self.drained_ns {
            self.drain(sink);
        }
        while let Some(&record) = self.queue.front().filter(|record| record.time_ns <= time_ns) {
            if record.step == HeapStep::Discarded && self.collected_ns < record.time_ns {
                self.collect(sink);
                self.collected_ns = self.collected_ns.max(record.time_ns);
                continue;
            }
            self.queue.pop_front();
            self.now_ns = self.now_ns.max(record.time_ns);
            self.give_up(|earlier| proves_lost(&record, earlier), sink);
            match record.awaits_sample {
                true => self.awaiting.push(record),
                false => self.tell_record(&record, false, sink),
            }
        }
        self.now_ns = self.now_ns.max(time_ns);
        while let Some(&(_, space)) = self.forgotten.front().filter(|it| it.0 <= time_ns) {
            self.forgotten.pop_front();
            self.teacher.closed.remove(&space);
            self.tell(&Told::about(Step::Forgotten, space, 0), sink);
        }
    }

    /// Tells without their stacks the records whose samples will not come.
    fn give_up(&mut self, is_lost: impl Fn(&HeapRecord) -> bool, sink: &mut dyn Sink) {
        while let Some(position) = self.awaiting.iter().position(&is_lost) {
            let record = self.awaiting.remove(position);
            self.tell_record(&record, false, sink);
        }
    }

    /// Tells what a sample is the stack of.
    fn join(&mut self, event: &Event<'_>, sink: &mut dyn Sink) {
        let mut is_first = true;
        while let Some(position) = self.awaiting.iter().position(|it| it.tid == event.tid) {
            let record = self.awaiting.remove(position);
            if std::mem::take(&mut is_first)
                && record.is_teachable()
                && let Some(attr) = self.attrs.get(event.index)
                && let Some(at) = self.teacher.teach(&mut self.programs, &record, event, attr)
            {
                let (pid, tid) = (record.pid, record.tid);
                let told = Told::about(Step::Learnt, record.space, 0);
                self.tell(&Told { awaits_sample: true, pid, tid, at, ..told }, sink);
            }
            self.tell_record(&record, true, sink);
        }
    }

    fn observe(&mut self, time_ns: u64, record: &SideBand<'_>, sink: &mut dyn Sink) {
        if let SideBand::Exit { tid, .. } | SideBand::Name { tid, exec: true, .. } = *record {
            self.give_up(|awaiting| awaiting.tid == tid, sink);
        }
        let ended = match *record {
            SideBand::Exit { pid, tid } => {
                let unseen = self.programs.end_thread(tid);
                self.tell_unseen(unseen, sink);
                Some(pid).filter(|_| pid == tid)
            }
            SideBand::Name { pid, exec: true, .. } => Some(pid),
            SideBand::Fork { pid, parent_pid, .. } if pid != parent_pid => Some(pid),
            SideBand::Map(mapping) if mapping.executable => {
                self.teacher.map(&mut self.programs, &mapping);
                None
            }
            _ => None,
        };
        if ended.is_some_and(|pid| self.teacher.leave(&mut self.programs, pid))
            && self.collected_ns < time_ns
        {
            self.collect(sink);
            self.reach(time_ns, sink);
        }
    }

    fn end_batch(&mut self, until_ns: u64, sink: &mut dyn Sink) {
        self.drain(sink);
        self.reach(until_ns, sink);
        let stale_ns = until_ns.saturating_sub(PATIENCE_NS);
        self.give_up(|record| record.time_ns < stale_ns, sink);
        let has_lingered = self.collected_ns.saturating_add(LINGER_NS) < until_ns;
        if self.is_full || has_lingered && !self.teacher.leaving.is_empty() {
            self.collect(sink);
        }
        self.teacher.end_batch();
    }

    fn end(&mut self, end_ns: u64, sink: &mut dyn Sink) {
        self.failure = self.failure.take().or(self.programs.switch(false).err());
        self.collect(sink);
        self.drain(sink);
        self.reach(end_ns, sink);
        // The rest were under way as the events were disabled.
        let gap_end_ns = self.gap_end_ns;
        self.give_up(|record| record.time_ns <= gap_end_ns, sink);
    }
}

/// Whether `record` could not have come before the sample of an earlier one: it is the same thread's, or is about a
/// block that the earlier call still had to itself.
fn proves_lost(record: &HeapRecord, earlier: &HeapRecord) -> bool {
    let is_of_block = matches!(earlier.step, HeapStep::Allocated | HeapStep::Freed)
        && (earlier.pid, earlier.address) == (record.pid, record.address);
    earlier.time_ns < record.time_ns && (earlier.tid == record.tid || is_of_block)
}

struct Reading<'a>(&'a mut Reader, &'a mut dyn Sink);

impl Sink for Reading<'_> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.0.reach(event.time_ns, self.1);
        self.0.join(event, self.1);
        self.1.event(event)
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.0.reach(time_ns, self.1);
        self.0.observe(time_ns, record, self.1);
        self.1.side_band(time_ns, record);
    }

    fn lost(&mut self, loss: &Loss) {
        self.0.reach(loss.start_ns, self.1);
        self.0.gap_end_ns = self.0.gap_end_ns.max(loss.end_ns);
        self.1.lost(loss);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        self.0.reach(snapshot.time_ns, self.1);
        self.1.snapshot(snapshot);
    }

    fn notice(&mut self, notice: &Notice) {
        self.1.notice(notice);
    }
}
