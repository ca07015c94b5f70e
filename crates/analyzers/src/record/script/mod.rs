//! `script`: a recording's events in the text of `perf script`, which other programs know how to read.

mod digits;
mod fields;
mod places;
mod records;

use std::cell::OnceCell;
use std::ops::RangeInclusive;

use perfscope_core::attr::sample;
use perfscope_core::{
    CatalogEvent, CpuSet, Decoder, Error, Event, EventKind, EventRequest, Result, SideBand, Slot,
    StackRequest, Target,
};
use perfscope_tracefs::{Environment, Printer};
use rustc_hash::FxHashMap;

use self::digits::{decimal, fixed, hex, pad};
pub use self::fields::ScriptFields;
use self::fields::{
    ADDRESS, BRANCHES, COMM, CPU, EVENT, IP, PERIOD, PID, TID, TIME, TRACE, WEIGHT,
};
use self::places::Places;
pub use self::records::ScriptRecords;
use crate::render::escape;
use crate::report::Report;
use crate::{Analyzer, Context, Decoration, Needs, StackId};

/// Text is handed to the output in pieces of this size.
const PIECE_SIZE: usize = 128 << 10;

/// The events to print. An empty list lets all through.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ScriptFilter {
    /// Of these processes, without their children.
    pub pids: Vec<u32>,
    /// Of these threads.
    pub tids: Vec<u32>,
    /// Of tasks with these names.
    pub comms: Vec<Vec<u8>>,
    /// On these CPUs.
    pub cpus: Option<CpuSet>,
    /// In this time.
    pub time_ns: Option<RangeInclusive<u64>>,
}

impl ScriptFilter {
    #[inline]
    fn admits(&self, event: &Event<'_>, name: &[u8], zero_ns: u64) -> bool {
        (self.pids.is_empty() || self.pids.contains(&event.pid))
            && (self.tids.is_empty() || self.tids.contains(&event.tid))
            && (self.comms.is_empty() || self.comms.iter().any(|wanted| wanted == name))
            && self.cpus.as_ref().is_none_or(|cpus| cpus.contains(event.cpu))
            && self
                .time_ns
                .as_ref()
                .is_none_or(|time| time.contains(&event.time_ns.saturating_sub(zero_ns)))
    }
}

/// How one event's lines are laid out.
#[derive(Debug)]
struct Layout {
    fields: u32,
    has_stack: bool,
    /// Its name, padded, and a colon.
    label: Vec<u8>,
    printer: OnceCell<Printer>,
}

/// Prints every event of a recording, as `perf script` does or as rows of the table `event`.
#[derive(Debug, Default)]
#[must_use]
pub struct PerfScript {
    fields: Vec<ScriptFields>,
    filter: ScriptFilter,
    nanoseconds: bool,
    max_stack: Option<usize>,
    rows: bool,
    kernel_strings: FxHashMap<u64, Vec<u8>>,
    records: Vec<ScriptRecords>,
    decoder: Option<Decoder>,
    is_relative: bool,
    /// With relative times, that of the first sample, and that of the first line.
    first_sample_ns: Option<u64>,
    first_line_ns: u64,
    /// By the event's place in the catalog.
    layouts: Vec<Layout>,
    places: Places,
    trace: Vec<u8>,
    text: Vec<u8>,
}

impl PerfScript {
    /// Prints perf's usual fields.
    pub fn new() -> Self {
        Self::default()
    }

    /// Changes the fields, one option after another.
    pub fn fields(self, fields: Vec<ScriptFields>) -> Self {
        Self { fields, ..self }
    }

    /// Prints only some events.
    pub fn filter(self, filter: ScriptFilter) -> Self {
        Self { filter, ..self }
    }

    /// Prints times with nine decimals, not six.
    pub fn nanosecond_times(self, nanoseconds: bool) -> Self {
        Self { nanoseconds, ..self }
    }

    /// Counts the times that are printed from the first line, and those of the filter from the first sample.
    pub fn relative_times(self, is_relative: bool) -> Self {
        Self { is_relative, ..self }
    }

    /// Prints these records too, in text. The recording must be opened
    /// [with them](perfscope_core::recording::Recording::with_records).
    pub fn records(self, records: Vec<ScriptRecords>) -> Self {
        Self { records, ..self }
    }

    /// Prints at most this many addresses of a stack. With 0, events are printed as if they had none.
    pub fn max_depth(self, max_stack: impl Into<Option<usize>>) -> Self {
        Self { max_stack: max_stack.into(), ..self }
    }

    /// Gives the output rows of the table `event`, for JSON and CSV, in place of perf's text.
    pub fn rows(self, rows: bool) -> Self {
        Self { rows, ..self }
    }

    /// Takes the kernel's strings that events point to from the text of `printk_formats`.
    pub fn printk_formats(mut self, text: &[u8]) -> Self {
        self.kernel_strings.extend(String::from_utf8_lossy(text).lines().filter_map(|line| {
            let (address, quoted) = line.strip_prefix("0x")?.split_once(" : \"")?;
            let string = quoted.strip_suffix('"')?.trim_end_matches("\\n").replace("\\\"", "\"");
            Some((u64::from_str_radix(address, 16).ok()?, string.into_bytes()))
        }));
        self
    }

    /// The task, the CPU and the time.
    #[inline(always)]
    fn put_head(&mut self, event: &Event<'_>, name: &[u8]) {
        let (Layout { fields, has_stack, .. }, out) = (&self.layouts[event.index], &mut self.text);
        let (has, pid, tid) = (|field| fields & field != 0, event.pid as i32, event.tid as i32);
        if has(COMM) {
            let unnamed = if name.is_empty() { format!(":{tid}") } else { String::new() };
            let name = if name.is_empty() { unnamed.as_bytes() } else { name };
            pad(out, name.len(), if *has_stack && has(IP) { 0 } else { 16 });
            escape::terminal(out, name);
            out.push(b' ');
        }
        if has(PID | TID) {
            decimal(out, if has(PID) { pid } else { tid }, 5);
            if has(PID) && has(TID) {
                out.push(b'/');
                let start = out.len();
                decimal(out, tid, 0);
                pad(out, out.len() - start, 5);
            }
            out.push(b' ');
        }
        if has(CPU) {
            out.push(b'[');
            match event.cpu {
                ..1000 => fixed::<3>(out, event.cpu),
                _ => decimal(out, event.cpu as i32, 0),
            }
            out.extend_from_slice(b"] ");
        }
        if has(TIME) {
            if self.is_relative && self.first_line_ns == 0 {
                self.first_line_ns = event.time_ns;
            }
            let time_ns = event.time_ns.saturating_sub(self.first_line_ns);
            decimal(out, time_ns / 1_000_000_000, 5);
            out.push(b'.');
            let fraction = (time_ns % 1_000_000_000) as u32;
            if self.nanoseconds {
                fixed::<9>(out, fraction)
            } else {
                fixed::<6>(out, fraction / 1000)
            }
            out.extend_from_slice(b": ");
        }
    }

    fn put_body(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let (Layout { fields, has_stack, label, printer }, out) =
            (&self.layouts[slot.index], &mut self.text);
        let has = |field| fields & field != 0;
        if has(PERIOD) {
            decimal(out, event.period, 10);
            out.push(b' ');
        }
        if has(EVENT) {
            out.extend_from_slice(label);
        }
        if let Some(format) = slot.format.as_ref().filter(|_| has(TRACE)) {
            self.trace.clear();
            let mut environment =
                WithStrings { names: cx.environment(), strings: &self.kernel_strings };
            printer.get_or_init(|| Printer::new(format)).print(
                event.payload,
                &mut environment,
                &mut self.trace,
            );
            // Text that the kernel passes on, such as a console line, brings its own line end.
            escape::terminal(out, self.trace.strip_suffix(b"\n").unwrap_or(&self.trace));
        }
        if has(ADDRESS) {
            hex(out, event.address, 16);
        }
        if has(WEIGHT) {
            decimal(out, event.details().weight, 16);
        }
        if has(IP) && *has_stack {
            self.places.stack(
                (event, &slot.attr),
                (*fields, self.max_stack.unwrap_or(usize::MAX)),
                cx,
                out,
            );
        } else if has(IP) {
            self.places.sample(event, *fields, cx, out);
        }
        if has(BRANCHES) {
            places::branches(event, *fields, cx.symbolizer(), out);
        }
        out.push(b'\n');
    }

    /// A record that is too short for its fields is left out.
    fn put_record(&mut self, kind: u32, record: &[u8], cx: &mut Context<'_>) {
        let start = self.text.len();
        if let Some(decoder) = self.decoder.as_ref().filter(|_| kind != records::FINISHED_ROUND) {
            let stamp = decoder.stamp(record);
            let mut about = stamp;
            (about.pid, about.tid) =
                records::subject(kind, record).unwrap_or((stamp.pid, stamp.tid));
            let name = cx.task_name(about.tid);
            let zero_ns =
                self.first_sample_ns.unwrap_or(if self.is_relative { u64::MAX } else { 0 });
            if !self.filter.admits(&about, &name, zero_ns) {
                return;
            }
            self.put_head(&stamp, &name);
        }
        if records::put(kind, record, cx, &mut self.text).is_none() {
            self.text.truncate(start);
        }
    }

    fn hand_over(&mut self, cx: &mut Context<'_>) {
        if !self.text.is_empty() {
            cx.print_raw(&self.text);
            self.text.clear();
        }
    }
}

impl Analyzer for PerfScript {
    fn needs(&self, _target: &Target) -> Needs {
        let stack = (self.max_stack != Some(0)).then(StackRequest::default);
        Needs::events([EventRequest::new(EventKind::Recorded).machine_wide().with_stack(stack)])
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let width = cx.catalog().events.iter().map(|event| event.name.len()).max().unwrap_or(0);
        if !self.records.is_empty() {
            self.decoder = Some(Decoder::new(cx.catalog())?);
        }
        for (index, CatalogEvent { name, attr, .. }) in cx.catalog().events.iter().enumerate() {
            if slots.iter().all(|slot| slot.index != index) {
                // It gives no samples, but may have written the other records.
                let fields =
                    fields::choose(&self.fields, name, attr, false).unwrap_or(COMM | TID | TIME);
                let (label, printer) = Default::default();
                self.layouts.push(Layout { fields, has_stack: false, label, printer });
                continue;
            }
            if self.filter.cpus.is_some() && !attr.samples(sample::CPU) {
                return Err(Error::input(format!(
                    "{name} was recorded without its CPU, so it cannot be picked by CPU"
                )));
            }
            if self.filter.time_ns.is_some() && !attr.samples(sample::TIME) {
                return Err(Error::input(format!(
                    "{name} was recorded without its time, so it cannot be picked by time"
                )));
            }
            let has_stack = attr.samples(sample::CALLCHAIN) && self.max_stack != Some(0);
            let mut label = Vec::new();
            pad(&mut label, name.len(), width);
            escape::terminal(&mut label, name.as_bytes());
            label.extend_from_slice(b": ");
            let fields = fields::choose(&self.fields, name, attr, has_stack)?;
            self.layouts.push(Layout { fields, has_stack, label, printer: OnceCell::new() });
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let name = cx.task_name(event.tid);
        let zero_ns =
            if self.is_relative { *self.first_sample_ns.get_or_insert(event.time_ns) } else { 0 };
        if !self.filter.admits(event, &name, zero_ns) {
            return;
        }
        if self.rows {
            cx.print_event(slot, event, Decoration::default());
        } else if self.layouts[slot.index].fields != 0 {
            self.put_head(event, &name);
            self.put_body(slot, event, cx);
            if self.text.len() >= PIECE_SIZE {
                self.hand_over(cx);
            }
        }
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        if let SideBand::Other { kind, record } = *record
            && !self.rows
            && self.records.iter().any(|records| records.has(kind))
        {
            self.put_record(kind, record, cx);
            if self.text.len() >= PIECE_SIZE {
                self.hand_over(cx);
            }
        }
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        self.hand_over(cx);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(Vec::new())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.hand_over(cx);
        Report::new()
    }
}

struct WithStrings<'a> {
    names: &'a mut dyn Environment,
    strings: &'a FxHashMap<u64, Vec<u8>>,
}

impl Environment for WithStrings<'_> {
    fn kernel_symbol(&mut self, address: u64) -> Option<(&str, u64)> {
        self.names.kernel_symbol(address)
    }

    fn kernel_string(&mut self, address: u64) -> Option<&[u8]> {
        self.strings.get(&address).map(Vec::as_slice)
    }

    fn task_name(&mut self, pid: i32) -> Option<&[u8]> {
        self.names.task_name(pid)
    }
}
