//! Reads perf.data as a stream of events in time order.

mod counts;
mod dates;
mod deferred;
mod deliver;
mod folder;
mod head;
mod off_cpu;
mod records;
mod sort;
mod swap;
mod window;

use std::fs::File;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use self::dates::Dates;
use self::deliver::{Courier, Halt};
pub(crate) use self::folder::Parts;
use self::head::Head;
pub(crate) use self::head::is_pipe_mode;
pub(super) use self::off_cpu::FIRST_MADE_UP_TIME;
use self::records::{Item, Records, cut, damage, kernel_record};
use self::sort::Sorter;
use super::note::Note;
use super::{Description, user_kind};
use crate::attr::{flag, sample};
use crate::{Error, Event, Loss, Notice, Progress, Result, SideBand, Sink, Snapshot};

const UNFINISHED: &str = "its writer was killed, ran out of space or is still running";
/// The clock is looked at once in so many records.
const STRIDE: usize = 2048;
const BATCH_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum State {
    /// Before the note that says when one of our recordings started.
    Starting,
    Reading,
    /// The file has no more, and records still wait in the sorter.
    Draining,
    Ended,
}

pub(crate) struct Reader {
    records: Records,
    parts: Parts,
    /// `None` if the file's order is the one to deliver in.
    sorter: Option<Sorter>,
    courier: Courier,
    state: State,
    start_ns: Option<u64>,
    awaits_end_note: bool,
    warned_of_order: bool,
    /// Known from the header. It explains more than any fault found later.
    fault: Option<Error>,
}

impl Reader {
    /// `len` is `None` for a pipe, from which the 16 bytes of `start` have been taken.
    pub(crate) fn open(file: File, start: &[u8], len: Option<u64>) -> Result<(Self, Description)> {
        let (Head { mut description, is_ours, fault, foreign, .. }, records) =
            Head::read(file, start, len)?;
        let dates = Dates::new(&records.file, &description);
        let catalog = &mut description.catalog;
        let all_timed = catalog
            .events
            .iter()
            .all(|event| event.attr.samples(sample::TIME) && event.attr.has(flag::SAMPLE_ID_ALL));
        let reader = Self {
            records,
            parts: Parts::default(),
            sorter: (all_timed && !is_ours).then(|| Sorter::new(catalog)),
            courier: Courier::new(catalog, is_ours, foreign, dates)?,
            state: if is_ours { State::Starting } else { State::Reading },
            start_ns: None,
            awaits_end_note: is_ours,
            warned_of_order: false,
            fault,
        };
        let was_filtered = |(name, value): &(&str, String)| {
            *name == "cmdline"
                && value.split(" -- ").next().is_some_and(|own| own.contains(" --filter"))
        };
        if !is_ours && description.facts.iter().any(was_filtered) {
            let text = "perf recorded this with --filter; what that left out is missing here";
            description.notices.push(Notice::new("recorded_filtered", text));
        }
        Ok((reader, description))
    }

    /// See [`Recording::with_records`](crate::recording::Recording::with_records).
    pub(crate) fn give_records(&mut self, in_file_order: bool) {
        self.sorter.take_if(|_| in_file_order);
        (self.courier.gives_records, self.courier.losses_are_sorted) =
            (true, self.sorter.is_some());
    }

    /// Goes on through the other files of its folder.
    pub(crate) fn add_parts(&mut self, parts: Parts) {
        self.parts = parts;
    }

    pub(crate) fn offset(&self) -> u64 {
        self.parts.earlier_bytes.saturating_add(self.records.offset())
    }

    /// Delivers what was there before one of our recordings started, and says when it did.
    pub(crate) fn start(&mut self, sink: &mut dyn Sink) -> Option<u64> {
        while self.state == State::Starting {
            self.courier.budget = STRIDE;
            let _ = self.step(sink);
        }
        self.start_ns
    }

    pub(crate) fn advance(&mut self, sink: &mut dyn Sink) -> Result<Progress> {
        let began = Instant::now();
        self.courier.budget = STRIDE;
        while self.state != State::Ended {
            let paused = self.step(sink).is_break();
            if self.courier.budget == 0 && began.elapsed() < BATCH_TIME && !self.courier.asked {
                self.courier.budget = STRIDE;
            } else if paused || self.courier.budget == 0 {
                self.courier.asked = false;
                return Ok(Progress::Until(self.courier.time_ns));
            }
        }
        self.fault.take().map_or(Ok(Progress::Ended(self.courier.time_ns)), Err)
    }

    pub(crate) fn stop(&mut self) {
        (self.state, self.fault) = (State::Ended, None);
    }

    fn step(&mut self, sink: &mut dyn Sink) -> ControlFlow<()> {
        let drained = match &mut self.sorter {
            Some(sorter) => {
                sorter.drain((&self.parts.earlier, &self.records.file), &mut self.courier, sink)
            }
            None => ControlFlow::Continue(()),
        };
        let flow = match drained {
            ControlFlow::Continue(()) if self.state == State::Draining => {
                self.courier.release(true, sink).map_break(drop)?;
                self.conclude(sink);
                return ControlFlow::Continue(());
            }
            ControlFlow::Continue(()) => {
                let read = self.read(sink).map_err(|error| self.parts.locate(error));
                read.unwrap_or_else(|error| ControlFlow::Break(Halt::Failed(error)))
            }
            halted => halted,
        };
        match flow {
            ControlFlow::Break(Halt::Paused) => return ControlFlow::Break(()),
            ControlFlow::Break(Halt::Failed(error)) => {
                self.fault.get_or_insert(error);
                self.end_of_records();
            }
            ControlFlow::Continue(()) => {}
        }
        ControlFlow::Continue(())
    }

    fn end_of_records(&mut self) {
        if let Some(part) = self.parts.waiting.pop_front() {
            self.parts.earlier_bytes = self.offset();
            self.parts.earlier.push(self.records.go_on_in(part.file, part.len));
            self.parts.name = Some(part.name);
            self.sorter.iter_mut().for_each(|sorter| sorter.part += 1);
            return;
        }
        self.state = State::Draining;
        if let Some(sorter) = &mut self.sorter {
            sorter.due_ns = Some(u64::MAX);
        }
    }

    fn read(&mut self, sink: &mut dyn Sink) -> Result<ControlFlow<Halt>> {
        let courier = &mut self.courier;
        courier.budget = courier.budget.saturating_sub(1);
        match (self.records.next()?, &mut self.sorter) {
            (Item::Kernel { window, offset, verbatim }, Some(sorter)) => {
                sorter.take(window, offset, verbatim, courier)?;
                if sorter.is_full() {
                    sorter.due_ns = Some(u64::MAX);
                    if !std::mem::replace(&mut self.warned_of_order, true) {
                        sink.notice(&Notice::new(
                            "input_disordered",
                            "the file is too disordered to sort whole; some events may come late",
                        ));
                    }
                }
            }
            (Item::Kernel { window, mut offset, verbatim }, None) => {
                while let Some((header, record)) = kernel_record(window.unread()) {
                    let flow = courier.deliver(header, record, offset, sink);
                    window.at += header.size;
                    offset += if verbatim { header.size as u64 } else { 0 };
                    if flow.is_break() {
                        return Ok(flow);
                    }
                }
            }
            (Item::User { kind: user_kind::FINISHED_ROUND, .. }, Some(sorter)) => {
                // A round orders only the records of its own file.
                if !self.parts.are_several() {
                    sorter.end_round();
                }
            }
            (Item::User { kind: user_kind::FINISHED_ROUND, body, offset, .. }, None) => {
                match Note::read(body).map_err(|error| damage(offset, error))? {
                    Some(Note::Start(start_ns)) => {
                        (self.state, self.start_ns) = (State::Reading, start_ns);
                    }
                    Some(Note::Until(time_ns)) => courier.time_ns = courier.time_ns.max(time_ns),
                    Some(Note::End(time_ns)) => {
                        (courier.time_ns, self.awaits_end_note) = (time_ns, false);
                    }
                    Some(Note::Lost(loss)) => sink.lost(&loss),
                    Some(Note::Digest(digest)) => courier.next_digest = Some(digest),
                    Some(Note::Membership { time_ns, tid, member }) => {
                        sink.side_band(time_ns, &SideBand::Membership { tid, member });
                    }
                    Some(Note::UnderWay(time_ns, thread)) => {
                        let mixed_stack = crate::Words::new(&courier.mixed_stack);
                        let thread = crate::UnderWay { mixed_stack, ..thread };
                        sink.side_band(time_ns, &SideBand::UnderWay(thread));
                        courier.mixed_stack.clear();
                    }
                    Some(Note::LanguageFrame(time_ns, frame)) => {
                        sink.side_band(time_ns, &SideBand::LanguageFrame(frame));
                    }
                    Some(Note::MixedStack(mut words)) => {
                        let words = std::iter::from_fn(|| words.u64());
                        courier.mixed_stack.clear();
                        courier.mixed_stack.extend(words.flat_map(u64::to_ne_bytes));
                    }
                    Some(Note::Snapshot { index, time_ns, key, values }) => {
                        sink.snapshot(&Snapshot::new(index as usize, time_ns, &key, &values));
                    }
                    Some(Note::Notice(notice)) => sink.notice(&notice.about("when recorded")),
                    None if courier.gives_records => {
                        let kind = user_kind::FINISHED_ROUND;
                        let header = u64::from(kind) | 8 << 48;
                        let round = SideBand::Other { kind, record: &header.to_ne_bytes() };
                        sink.side_band(courier.time_ns, &round);
                    }
                    Some(Note::Feature { .. } | Note::Described | Note::Unknown) | None => {}
                }
            }
            (Item::User { kind: user_kind::ATTR, offset, .. }, _) => {
                return Err(damage(offset, "an event is described after the first records"));
            }
            (Item::User { kind, .. }, _) if kind > user_kind::LAST_KNOWN => {
                *courier.tally.unknown.entry(kind).or_default() += 1;
            }
            (Item::User { .. }, _) => {}
            (Item::Waiting, _) => {
                courier.asked = true;
                return Ok(ControlFlow::Break(Halt::Paused));
            }
            (Item::End, _) if self.awaits_end_note => return Err(cut(self.offset(), UNFINISHED)),
            (Item::End, _) => self.end_of_records(),
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Says what was stepped over.
    fn conclude(&mut self, sink: &mut dyn Sink) {
        self.state = State::Ended;
        if let count @ 1.. = self.courier.cut_stacks() {
            let text = format!(
                "the deferred user frames of {count} samples never came, so their stacks are cut"
            );
            sink.notice(&Notice::loss("deferred_frames_missing", text));
        }
        let Courier { tally, time_ns, .. } = &mut self.courier;
        if let count @ 1.. = tally.lost_at_end() {
            sink.lost(&Loss::new(*time_ns, *time_ns, Event::UNKNOWN, count));
        }
        if !tally.unknown.is_empty() {
            let kinds = tally.unknown.iter().map(|(kind, count)| format!("{count} of type {kind}"));
            let kinds = kinds.collect::<Vec<_>>().join(", ");
            sink.notice(&Notice::new(
                "not_decoded",
                format!("records of unknown types were left out: {kinds}"),
            ));
        }
        if let bytes @ 1.. = self.records.hardware_trace_bytes {
            sink.notice(&Notice::new(
                "not_decoded",
                format!("{bytes} bytes of hardware trace were not decoded"),
            ));
        }
        if self.records.ends_in_messages {
            let offset = self.records.offset();
            sink.notice(&Notice::new(
                "not_decoded",
                format!("perf's own messages follow the records, from offset {offset}"),
            ));
        }
        self.fault = self.fault.take().or_else(|| tally.fault());
    }
}
