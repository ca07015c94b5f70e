//! `syscalls --by`: the time and the bytes of I/O, by file and by peer.

use std::cmp::Reverse;
use std::io::Write;
use std::sync::Arc;

use perfscope_core::{Event, Loss, Result, SideBand, Slot, Target};
use rustc_hash::FxHashMap;

use super::slow::Threshold;
use crate::descriptors::Descriptor;
use crate::pairing::{LatencyRows, StackTimes};
use crate::report::{Cell, Column, Report, Table, Unit};
use crate::system_calls::{Call, CallList, CallPrinter, CallReader, Flow, Length, Outcome};
use crate::{Analyzer, Context, Gives, Needs, StackId, TaskName, row};

/// Rows shown in text. JSON and CSV list all.
const TOP_ROWS: usize = 30;
/// Past so many names in one report, or bytes of them, further ones share a row.
const MAX_NAMES: usize = 50_000;
const MAX_NAME_BYTES: usize = 32 << 20;
const OTHER: &[u8] = b"[other]";

/// Times the calls that read, write, sync, connect and accept, by the file or the peer that each was for.
///
/// A live run names descriptors with eBPF, which needs the feature `bpf`. Without it they have only their numbers.
///
/// ```no_run
/// use perfscope_analyzers::requests::IoTimes;
/// use perfscope_analyzers::{Collected, Run};
/// use perfscope_core::Target;
///
/// let (mut times, mut output) = (IoTimes::new().by_peer(false), Collected::default());
/// Run::new(Target::command(["cat", "/etc/passwd"])).live(&mut times, &mut output)?;
/// assert!(output.table("file").is_some());
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Debug)]
pub struct IoTimes {
    reader: CallReader,
    tally: Tally,
}

#[derive(Debug, Default)]
struct Sums {
    errors: u64,
    slow: u64,
    /// Calls and bytes.
    read: [u64; 2],
    written: [u64; 2],
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
struct Key {
    thread: Option<(u32, TaskName)>,
    /// Empty for a file.
    protocol: &'static str,
    name: usize,
}

/// One of the two tables, while it is being counted.
#[derive(Debug, Default)]
struct Rows {
    rows: LatencyRows<Key, Sums>,
    names: Vec<Arc<[u8]>>,
    places: FxHashMap<Arc<[u8]>, usize>,
    name_bytes: usize,
    is_full: bool,
}

impl Rows {
    fn place_of(&mut self, name: &[u8]) -> usize {
        if let Some(&place) = self.places.get(name) {
            return place;
        }
        if name != OTHER && (self.names.len() >= MAX_NAMES || self.name_bytes >= MAX_NAME_BYTES) {
            self.is_full = true;
            return self.place_of(OTHER);
        }
        let name = Arc::<[u8]>::from(name);
        self.name_bytes += name.len();
        self.places.insert(Arc::clone(&name), self.names.len());
        self.names.push(name);
        self.names.len() - 1
    }

    /// `keys` are the columns that say what a row is about.
    fn into_table(mut self, name: &'static str, keys: &[&'static str], tally: &Tally) -> Table {
        let thread = tally.per_thread.then_some(["tid", "comm"]).into_iter().flatten();
        let mut table = Table::new(name)
            .with_columns(thread.chain(keys.iter().copied()).map(Column::key))
            .latency_columns()
            .with_columns(["errors", "bytes_read", "bytes_written"].map(Column::counter))
            .with_columns(["reads", "writes"].map(|name| Column::counter(name).hidden_in_text()))
            .with_columns(tally.threshold.columns())
            .top(TOP_ROWS);
        let mut rows = self.rows.take(&mut table);
        rows.sort_by_key(|(_, latency, _)| Reverse(latency.total()));
        for (key, latency, Sums { errors, slow, read, written }) in rows {
            let mut cells = key.thread.map(|(tid, task)| row![tid, task]).unwrap_or_default();
            cells.push(Cell::from(&self.names[key.name][..]));
            cells.extend((keys.len() > 1).then(|| Cell::from(key.protocol)));
            cells.extend(latency.latency_cells());
            cells.extend(row![errors, read[1], written[1], read[0], written[0]]);
            cells.extend(tally.threshold.cells(slow, latency.count()));
            table.push(cells).attach(latency);
        }
        if self.is_full {
            table.note(
                "there were too many names for one report, so the later ones share the row [other]",
            );
        }
        table
    }
}

#[derive(Debug, Default)]
struct Tally {
    per_thread: bool,
    threshold: Threshold,
    /// Each is there if its table is wanted.
    files: Option<Rows>,
    sockets: Option<Rows>,
    stacks: StackTimes,
    printer: CallPrinter,
    name: Vec<u8>,
    /// Calls whose length is not known, and calls whose bytes are not.
    untimed: u64,
    unmeasured: u64,
}

impl Tally {
    fn add(&mut self, call: &Call<'_>, cx: &mut Context<'_>) {
        let length_ns = match call.length {
            Length::Exact(length_ns) | Length::AtLeast(length_ns) => length_ns,
            Length::Unknown => 0,
        };
        let (is_slow, mut is_shown) = (self.threshold.is_passed_by(length_ns), false);
        for used in call.descriptors().filter(|used| used.number >= 0) {
            let name = &mut self.name;
            name.clear();
            let (rows, protocol) = match used.descriptor {
                Some(Descriptor::Closed) => continue,
                Some(Descriptor::Socket(socket)) => {
                    let has_several = call.stem().ends_with("mmsg") && call.result() > Some(1);
                    // What `accept` waits for is any client, and only the first of several messages has been read.
                    match call.address().filter(|_| !call.stem().starts_with("accept")) {
                        Some(_) if has_several && !socket.is_connected() => {
                            name.extend_from_slice(b"[several peers]");
                        }
                        given => socket.write_peer(given, name),
                    }
                    (&mut self.sockets, socket.protocol())
                }
                Some(file) => {
                    file.write_name(name);
                    (&mut self.files, "")
                }
                None => {
                    let _ = write!(name, "[descriptor {} of process {}]", used.number, call.pid);
                    let is_socket = call.is_of_network() || self.files.is_none();
                    (if is_socket { &mut self.sockets } else { &mut self.files }, "?")
                }
            };
            let Some(rows) = rows else { continue };
            is_shown = true;
            if call.length != Length::Exact(length_ns) {
                continue;
            }
            let thread = self.per_thread.then_some((call.tid, call.task));
            let key = Key { thread, protocol, name: rows.place_of(name) };
            let Some(sums) = rows.rows.record(key, length_ns, Sums::default) else { continue };
            sums.errors += u64::from(call.has_failed() && !call.is_interrupted());
            sums.slow += u64::from(is_slow);
            let moved = match used.flow {
                Some(Flow::Reads) => &mut sums.read,
                Some(Flow::Writes) => &mut sums.written,
                _ => continue,
            };
            let bytes = call.bytes_moved();
            self.unmeasured += u64::from(bytes.is_none() && call.result() > Some(0));
            *moved = [moved[0] + 1, moved[1].saturating_add(bytes.unwrap_or(0))];
        }
        if !is_shown || call.outcome == Outcome::UnderWay {
            return;
        }
        let end_ns = call.start_ns.saturating_add(length_ns);
        if is_slow {
            cx.mark_slow(call.start_ns..end_ns);
            self.printer.print(call, cx);
        }
        if call.length != Length::Exact(length_ns) {
            self.untimed += 1;
            return;
        }
        cx.heat_point("io", Unit::Nanoseconds, end_ns, length_ns as i64);
        if let Some(stack) = call.stack.filter(|_| self.threshold.admits(length_ns)) {
            self.stacks.add(call.task, stack, length_ns);
        }
    }
}

impl Default for IoTimes {
    fn default() -> Self {
        let mut reader = CallReader::default();
        reader.list = CallList::io();
        Self { reader, tally: Tally::default() }.by_file(true).by_peer(true)
    }
}

impl IoTimes {
    /// Both tables.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to give the table `file`, which has all that is no socket.
    #[must_use]
    pub fn by_file(mut self, wanted: bool) -> Self {
        self.tally.files = wanted.then(Rows::default);
        self
    }

    /// Whether to give the table `socket`.
    #[must_use]
    pub fn by_peer(mut self, wanted: bool) -> Self {
        self.tally.sockets = wanted.then(Rows::default);
        self
    }

    /// Sums time by the stacks that make the calls.
    #[must_use]
    pub fn stacks(mut self, wanted: bool) -> Self {
        self.reader.takes_stacks = wanted;
        self
    }

    /// Gives each thread its own rows.
    #[must_use]
    pub fn per_thread(mut self, per_thread: bool) -> Self {
        self.tally.per_thread = per_thread;
        self
    }

    /// Counts and prints each call that takes longer.
    #[must_use]
    pub fn slower_than_ns(mut self, than_ns: impl Into<Option<u64>>) -> Self {
        self.tally.threshold = Threshold(than_ns.into());
        self
    }
}

impl Analyzer for IoTimes {
    fn gives(&self) -> Gives {
        Gives::TABLES.stacks().heat_points().events(self.marks_slow())
    }

    fn marks_slow(&self) -> bool {
        self.tally.threshold.0.is_some()
    }

    fn needs(&self, target: &Target) -> Needs {
        let mut needs = Needs::default();
        self.reader.ask(target, &mut needs);
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.reader.bind(slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.reader.event(slot, event, cx, &mut |call, cx| self.tally.add(call, cx));
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        self.reader.side_band(time_ns, record, cx, &mut |call, cx| self.tally.add(call, cx));
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.reader.lost(loss);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.reader.stacks().chain(self.tally.stacks.stacks()).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let (mut report, tally) = (Report::new(), &mut self.tally);
        if let Some(rows) = tally.files.as_mut().map(std::mem::take) {
            report.push(rows.into_table("file", &["path"], tally));
        }
        if let Some(rows) = tally.sockets.as_mut().map(std::mem::take) {
            report.push(rows.into_table("socket", &["address", "protocol"], tally));
        }
        if let calls @ 1.. = std::mem::take(&mut tally.untimed) {
            report.note(format!(
                "{calls} calls are left out, as their start or their end was not seen; --than shows the long ones"
            ));
        }
        if let calls @ 1.. = std::mem::take(&mut tally.unmeasured) {
            report
                .note(format!("the bytes of {calls} calls of sendmmsg or recvmmsg are not known"));
        }
        tally.stacks.drain_into(&mut report, "time in I/O", cx);
        report
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.reader.finish(cx, &mut |call, cx| self.tally.add(call, cx));
        self.tick(cx)
    }
}
