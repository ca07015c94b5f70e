//! The text of `perf script`: a heading for each sample, with its place beside it or its stack below it.

use perfscope_core::{Error, Event, Notice, Result};
use rustc_hash::FxHashMap;

use super::columns::{Place, SourceLine, is_source_code, split_address, without_trailers};
use super::dialect::is_comment;
use super::frames::{self, split_module};
use super::heading::{Heading, is_tracepoint};
use super::pile::{Pile, UNNAMED, check_depth};
use super::{Reader, StackText, task_name};
use crate::report::{Frame, FrameId, FrameKind};
use crate::samples::set::{MAX_TIMED, Origin, Timed, UNKNOWN};
use crate::samples::{Filter, Weight};

const MAX_EVENTS: usize = 4096;

/// The sample whose frames are being read.
struct Open {
    pile: usize,
    task: Option<FrameId>,
    is_java: bool,
    origin: Origin,
    time_ns: Option<u64>,
    period: u64,
    /// Whether its frame is from its heading.
    is_one_line: bool,
}

/// Which of `-F`'s fields the text has shown.
#[derive(Default)]
struct Seen {
    address: bool,
    symbol: bool,
    module: bool,
    /// A task or a time, after which a line without either is no heading.
    certain_heading: bool,
    /// A stack with no heading at all.
    bare_stack: bool,
    /// A sample without a period, of an event that is not taken at every occurrence.
    missing_period: bool,
}

pub(super) struct Script<'a> {
    filter: &'a Filter,
    piles: Vec<Pile>,
    pile_of: FxHashMap<Vec<u8>, usize>,
    open: Option<Open>,
    stack: Vec<FrameId>,
    /// That of the last frame.
    address: u64,
    read: u64,
    seen: Seen,
    /// Empty lines that ended no sample. Without headings, one begins each stack.
    spare_empty_lines: u64,
    /// Whether `--pid` had to go by a thread's number.
    guessed_pid: bool,
    /// Whether the last frame named its module.
    has_modules: bool,
    /// Whether the open sample's frames come on lines of their own, and whether a line has ended such a one.
    is_in_stack: bool,
    ends_stacks: bool,
}

impl Reader for Script<'_> {
    const ADVICE: &'static str = ". If `perf script -F` chose the fields, leave it out";

    fn line(&mut self, line: &[u8]) -> Result<bool> {
        if line.trim_ascii().is_empty() {
            self.spare_empty_lines += u64::from(self.open.is_none());
            self.end_sample();
            return Ok(true);
        }
        // A task can be called `dd`, which is an address too; perf indents only frames with a tab.
        let frame = split_address(line);
        if let Some(frame) = frame.filter(|_| line[0] == b'\t') {
            // `brstackinsn` lists instructions, with a tab after each address.
            if frame.1.starts_with(b"insn: ") || self.open.is_none() && !self.begin_bare_stack()? {
                return Ok(false);
            }
            return self.stack_line(frame);
        } else if is_comment(line) || is_source_code(line) {
            return Ok(true);
        }
        let heading = Heading::parse(line);
        let has = |text: &str| memchr::memmem::find(line, text.as_bytes()).is_some();
        let is_one_line = self.open.as_ref().map(|open| open.is_one_line);
        match (heading, frame) {
            (heading, _)
                if heading.is_none_or(|it| it.event.is_none()) && has("DEFERRED CALLCHAIN") =>
            {
                return Err(Error::input(
                    "its user stacks stand apart from their samples; run `perf script` without --no-merge-callchains",
                ));
            }
            (Some(heading), _) if heading.is_certain() => self.begin(&heading)?,
            _ if has("PERF_RECORD_") => self.close(),
            _ if self.place_last_frame(line) => {}
            _ if self.is_in_stack && without_trailers(line).trim_ascii().is_empty() => {
                self.end_sample()
            }
            (_, Some(frame)) if is_one_line.is_some_and(|is| !is || heading.is_none()) => {
                return self.stack_line(frame);
            }
            (Some(heading), _) if heading.has_task || !self.seen.certain_heading => {
                self.begin(&heading)?
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn drop_if_cut(&mut self, line: &[u8]) -> bool {
        if is_comment(line) || memchr::memmem::find(line, b"PERF_RECORD_").is_some() {
            return false;
        }
        let lacks_module = |place: Option<Place<'_>>| {
            self.has_modules && place.is_some_and(|(_, text)| split_module(text).is_none())
        };
        let heading = Heading::parse(line).filter(|_| !line.starts_with(b"\t"));
        if let Some(heading) = heading.filter(|it| it.is_certain() || self.open.is_none()) {
            let has_events = !self.piles.is_empty() && !self.pile_of.contains_key(UNNAMED);
            return has_events && heading.event.is_none() || lacks_module(heading.place());
        }
        let is_cut = self.open.is_some() && lacks_module(split_address(line));
        if is_cut {
            self.open = None;
        }
        is_cut
    }

    fn ends_inside_a_stack(&self) -> bool {
        self.is_in_stack && self.ends_stacks
    }

    fn finish(mut self) -> StackText {
        self.close();
        if self.seen.bare_stack {
            self.add_empty_bare_stacks();
        }
        let mut notices = Vec::new();
        let Seen { address, symbol, module, missing_period, .. } = self.seen;
        let only_tracepoints = self.pile_of.keys().all(|event| is_tracepoint(event));
        let is_nameless = !symbol && (address || !only_tracepoints);
        let damage = is_nameless.then(|| {
            Error::input(format!(
                "its samples have no {}, so they name no function; print them with `perf script -F +ip,+sym,+dso`",
                if address { "symbols" } else { "addresses" }
            ))
        });
        for (is_lacking, fields, effect) in [
            (!address && self.read > 0, "+ip,+sym,+dso", "no addresses, so no function is known"),
            (address && !module, "+dso", "no binaries, so functions of one name share a row"),
            (missing_period, "+period", "no periods, so all samples weigh the same"),
            (
                self.pile_of.contains_key(UNNAMED),
                "+event",
                "no events, so all samples are taken to be of one",
            ),
        ] {
            let text = format!("the text has {effect}; `perf script -F {fields}` prints them");
            notices.extend(
                (is_lacking && !is_nameless).then(|| Notice::new("text_lacks_fields", text)),
            );
        }
        if self.guessed_pid {
            let text = "the text has one number for each task, which was taken as its pid; `perf script -F +pid` prints both";
            notices.push(Notice::new("input_ambiguous", text));
        }
        let samples = self.piles.into_iter().map(|pile| pile.samples).collect();
        StackText { samples, read: self.read, notices, damage }
    }
}

impl<'a> Script<'a> {
    pub(super) fn new(filter: &'a Filter) -> Self {
        Self {
            filter,
            piles: Vec::new(),
            pile_of: FxHashMap::default(),
            open: None,
            stack: Vec::new(),
            address: 0,
            read: 0,
            seen: Seen::default(),
            spare_empty_lines: 0,
            guessed_pid: false,
            has_modules: false,
            is_in_stack: false,
            ends_stacks: false,
        }
    }

    fn pile(&mut self, event: &[u8]) -> Result<usize> {
        if let Some(&known) = self.pile_of.get(event) {
            return Ok(known);
        } else if self.piles.len() >= MAX_EVENTS {
            return Err(Error::input(format!("it names more than {MAX_EVENTS} events")));
        }
        self.piles.push(Pile::new(event));
        self.pile_of.insert(event.to_vec(), self.piles.len() - 1);
        Ok(self.piles.len() - 1)
    }

    fn check_filter(
        &self,
        has_comm: bool,
        has_task: bool,
        has_cpu: bool,
        has_time: bool,
    ) -> Result<()> {
        if !has_comm && !self.filter.comms.is_empty() {
            return Err(Error::input(
                "the text names no tasks; `perf script -F +comm` prints them",
            ));
        }
        self.filter.check_fields(has_task, has_cpu, has_time)
    }

    fn begin(&mut self, heading: &Heading<'_>) -> Result<()> {
        self.close();
        let event = heading.event.unwrap_or(UNNAMED);
        let is_record = |text: &&[u8]| text.starts_with(b"PERF_RECORD_");
        // `-F +metric` repeats a sample's heading before each metric.
        if [event, heading.rest.trim_ascii()].iter().any(is_record) || event == b"metric" {
            return Ok(());
        }
        let Heading { comm, mut origin, time_ns, has_task, period, .. } = *heading;
        let has_cpu = origin.cpu != Event::UNKNOWN;
        self.check_filter(!comm.is_empty(), has_task, has_cpu, time_ns.is_some())?;
        if !self.filter.pids.is_empty() && origin.pid == Event::UNKNOWN {
            (origin.pid, self.guessed_pid) = (origin.tid, true);
        }
        self.seen.certain_heading |= heading.is_certain();
        self.seen.missing_period |= period.is_none() && !is_tracepoint(event);
        let (pile, place) = (self.pile(event)?, heading.place());
        let names = &mut self.piles[pile].samples.names;
        let task = (!comm.is_empty()).then(|| names.frame(Frame::task(task_name(comm))));
        let (is_java, period) = (comm.starts_with(b"java"), period.unwrap_or(1));
        let is_one_line = place.is_some();
        self.open = Some(Open { pile, task, is_java, origin, time_ns, period, is_one_line });
        self.is_in_stack = heading.has_nothing_more();
        place.into_iter().for_each(|place| self.push_frames(place));
        Ok(())
    }

    /// `-F ip,sym` leaves only an empty line of each heading. Says whether this is such a text.
    fn begin_bare_stack(&mut self) -> Result<bool> {
        if !self.seen.bare_stack && (self.spare_empty_lines == 0 || self.read > 0) {
            return Ok(false);
        }
        self.check_filter(false, false, false, false)?;
        (self.seen.bare_stack, self.seen.missing_period) = (true, true);
        self.pile(UNNAMED)?;
        self.add_empty_bare_stacks();
        self.open_bare_stack();
        Ok(true)
    }

    fn open_bare_stack(&mut self) {
        self.open = self.pile_of.get(UNNAMED).map(|&pile| Open {
            pile,
            task: None,
            is_java: false,
            origin: Origin::UNKNOWN,
            time_ns: None,
            period: 1,
            is_one_line: false,
        });
    }

    /// Of a sample with neither a heading nor frames, two empty lines are left.
    fn add_empty_bare_stacks(&mut self) {
        for _ in 0..std::mem::take(&mut self.spare_empty_lines) / 2 {
            self.open_bare_stack();
            self.close();
        }
    }

    fn stack_line(&mut self, frame: Place<'_>) -> Result<bool> {
        // With a stack below it, what passed for a place in the heading was another column.
        if self.open.as_mut().is_some_and(|open| std::mem::take(&mut open.is_one_line)) {
            self.stack.clear();
        }
        self.is_in_stack = true;
        self.push_frames(frame);
        check_depth(self.stack.len()).map(|()| true)
    }

    /// perf calls a real function inlined too if its symbol has another name. It is the last at its address.
    fn end_address(&mut self) {
        let (Some(open), Some(last)) = (&self.open, self.stack.last_mut()) else { return };
        let names = &mut self.piles[open.pile].samples.names;
        if names.resolve(*last).kind == FrameKind::Inlined {
            *last = names.frame(names.resolve(*last).clone().kind(FrameKind::User));
        }
    }

    fn push_frames(&mut self, (address, text): Place<'_>) {
        if std::mem::replace(&mut self.address, address) != address {
            self.end_address();
        }
        self.has_modules = text.ends_with(b")");
        let (Some(Open { pile, is_java, .. }), seen) = (&self.open, &mut self.seen) else { return };
        self.piles[*pile].push_frames(&mut self.stack, text, *is_java, || {
            let (symbol, module) = split_module(text).unwrap_or((text, b""));
            seen.address = true;
            seen.symbol |= !symbol.is_empty();
            seen.module |= !module.is_empty() && module != b"inlined";
            frames::scripted(text, *is_java)
        });
    }

    fn place_last_frame(&mut self, line: &[u8]) -> bool {
        let (Some(open), Some(last)) = (&self.open, self.stack.last_mut()) else { return false };
        let Some(source) = SourceLine::parse(line) else { return false };
        let names = &mut self.piles[open.pile].samples.names;
        let frame = names.resolve(*last).clone().source(source.file, source.line);
        *last = names.frame(if source.is_inlined { frame.kind(FrameKind::Inlined) } else { frame });
        true
    }

    fn end_sample(&mut self) {
        self.ends_stacks |= self.is_in_stack;
        self.close();
    }

    fn close(&mut self) {
        self.end_address();
        self.is_in_stack = false;
        let Some(Open { pile, task, origin, time_ns, period, .. }) = self.open.take() else {
            return;
        };
        self.read += 1;
        let pile = &mut self.piles[pile];
        if self.filter.spans(origin.cpu, time_ns.unwrap_or(0)) {
            if self.stack.is_empty() {
                self.stack.push(pile.samples.names.frame(Frame::new(UNKNOWN)));
            }
            let row = pile.add(&self.stack, task, origin, Weight { samples: 1, period });
            if let Some(time_ns) = time_ns.filter(|_| pile.samples.timed.len() < MAX_TIMED) {
                pile.samples.timed.push(Timed { row, time_ns, period });
            }
        }
        self.stack.clear();
    }
}
