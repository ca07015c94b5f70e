//! A source that makes its events as it goes, for counts that a `Script` could not hold.

use std::fmt::Write;
use std::sync::Arc;

use perfscope_analyzers::report::{EventRow, Item, Report, Table};
use perfscope_analyzers::{Analyzer, Output, Run};
use perfscope_core::attr::pmu;
use perfscope_core::{
    Attr, Catalog, CatalogEvent, Event, Notice, Origin, Progress, Result, Scope, SideBand, Sink,
    Snapshot, Source, Target, Words,
};
use perfscope_tracefs::{EventFormat, Layout};

pub(crate) const STEP_NS: u64 = 1000;
const STATES: &str = r#""prev_state=%s", REC->prev_state ? __print_flags(REC->prev_state, "|", { 1, "S" }, { 16, "X" }) : "R""#;

/// Reads `system:name field field`. Every field has 8 bytes, and `rwbs` and those that end in `comm` are text.
pub(crate) fn tracepoint(line: &str) -> CatalogEvent {
    let mut words = line.split(' ');
    let (system, name) = words.next().unwrap().split_once(':').unwrap();
    let mut text = format!("name: {name}\nID: 1\nformat:\n");
    text += "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n";
    for (field, offset) in words.zip((8..).step_by(8)) {
        let is_text = field == "rwbs" || field.ends_with("comm");
        let declared = if is_text { format!("char {field}[8]") } else { format!("long {field}") };
        writeln!(text, "\tfield:{declared};\toffset:{offset};\tsize:8;\tsigned:1;").unwrap();
    }
    writeln!(text, "\nprint fmt: {}", if name == "sched_switch" { STATES } else { "\"\"" })
        .unwrap();
    let format = EventFormat::parse(system, text.as_bytes(), Layout::NATIVE).unwrap();
    let mut event = CatalogEvent::tracepoint(Arc::new(format));
    event.scope = Scope::Machine;
    event
}

pub(crate) fn software(name: &str, config: u64, period: u64) -> CatalogEvent {
    let mut event = CatalogEvent::new(name, Attr::new(pmu::SOFTWARE, config));
    event.attr.sample_period = period;
    event
}

pub(crate) fn catalog(events: impl IntoIterator<Item = CatalogEvent>) -> Catalog {
    Catalog::new(events.into_iter().collect(), Origin::default())
}

/// The value of a text field that reads as this number.
pub(crate) fn text_of(number: u32) -> i64 {
    i64::from_ne_bytes(format!("{number:07}\0").as_bytes().try_into().unwrap())
}

/// Each event comes `STEP_NS` after the last, on CPU 0. An index is a place in the catalog.
pub(crate) struct Flood<'a> {
    pub(crate) sink: &'a mut dyn Sink,
    pub(crate) now_ns: u64,
    /// Each event that is fired has a new stack of this many frames.
    pub(crate) depth: u64,
}

impl Flood<'_> {
    pub(crate) fn fire(&mut self, index: usize, tid: u32, fields: &[i64]) {
        let mut payload = [0; 64];
        payload[4..8].copy_from_slice(&tid.to_ne_bytes());
        for (at, value) in fields.iter().enumerate() {
            payload[8 + 8 * at..][..8].copy_from_slice(&value.to_ne_bytes());
        }
        let chain: Vec<u8> =
            (1..=self.depth).flat_map(|at| (self.now_ns + at).to_ne_bytes()).collect();
        let mut event = Event::new(index, 0, 0, tid, tid, &payload);
        event.callchain = Words::new(&chain);
        self.send(event);
    }

    pub(crate) fn send(&mut self, mut event: Event<'_>) {
        self.now_ns += STEP_NS;
        event.time_ns = self.now_ns;
        let _ = self.sink.event(&event);
    }

    /// The readings that come before a timer's sample: its own time, and then the counts of the next events.
    pub(crate) fn read(&mut self, counts: &[u64]) {
        for (index, &count) in counts.iter().enumerate() {
            let values = [0, count, 0, 0];
            self.sink.snapshot(&Snapshot::new(index, self.now_ns, &[0, u64::MAX], &values));
        }
    }

    pub(crate) fn tell(&mut self, record: SideBand<'_>) {
        self.sink.side_band(self.now_ns, &record);
    }

    pub(crate) fn rename(&mut self, tid: u32, number: u32) {
        let name = number.to_string();
        self.tell(SideBand::Name { pid: tid, tid, name: name.as_bytes(), exec: false });
    }
}

struct Once<F>(Catalog, Option<F>);

impl<F: FnOnce(&mut Flood<'_>)> Source for Once<F> {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        let mut flood = Flood { sink, now_ns: 0, depth: 0 };
        self.1.take().into_iter().for_each(|play| play(&mut flood));
        Ok(Progress::Ended(flood.now_ns))
    }

    fn stop(&mut self) {}
}

/// What an analyzer made of a flood.
#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) tables: Vec<Table>,
    pub(crate) printed_events: usize,
    /// Notes, notices, lines of text and the run's error.
    words: Vec<String>,
}

impl Seen {
    pub(crate) fn of(
        catalog: Catalog,
        analyzer: impl Analyzer,
        play: impl FnOnce(&mut Flood<'_>),
    ) -> Self {
        Self::by(Run::new(Target::machine()), catalog, analyzer, play)
    }

    pub(crate) fn by(
        run: Run,
        catalog: Catalog,
        mut analyzer: impl Analyzer,
        play: impl FnOnce(&mut Flood<'_>),
    ) -> Self {
        let mut seen = Self::default();
        let outcome = run.source(&mut Once(catalog, Some(play)), &mut analyzer, &mut seen);
        seen.words.extend(outcome.err().map(|error| format!("error: {error}")));
        seen
    }

    #[track_caller]
    pub(crate) fn table(&self, name: &str) -> &Table {
        let Some(table) = self.tables.iter().find(|table| table.name() == name) else {
            panic!("no table {name}: {:?}", self.words)
        };
        table
    }

    /// The number of a table's rows, and the sum of a column.
    #[track_caller]
    pub(crate) fn size(&self, table: &str, column: &str) -> (usize, u64) {
        let (table, at) = (self.table(table), self.table(table).column_index(column).unwrap());
        (table.rows().len(), table.rows().iter().filter_map(|row| row.cells[at].as_u64()).sum())
    }

    /// A column of the rows whose column `key` begins with `start`.
    #[track_caller]
    pub(crate) fn pick(&self, table: &str, (key, start): (&str, &str), column: &str) -> Vec<u64> {
        let table = self.table(table);
        let [key, column] = [key, column].map(|name| table.column_index(name).unwrap());
        let rows = table.rows().iter().map(|row| &row.cells);
        rows.filter(|cells| cells[key].as_str().is_some_and(|text| text.starts_with(start)))
            .map(|cells| cells[column].as_u64().unwrap())
            .collect()
    }

    #[track_caller]
    pub(crate) fn says(&self, part: &str) {
        assert!(self.words.iter().any(|text| text.contains(part)), "{part} in {:?}", self.words);
    }
}

impl Output for Seen {
    fn report(&mut self, report: &Report) -> Result<()> {
        for item in &report.items {
            match item {
                Item::Table(table) => {
                    self.words.extend_from_slice(table.notes());
                    self.tables.push(table.clone());
                }
                Item::Note(text) => self.words.push(text.clone()),
                _ => {}
            }
        }
        Ok(())
    }

    fn event(&mut self, _event: &EventRow<'_>) -> Result<()> {
        self.printed_events += 1;
        Ok(())
    }

    fn line(&mut self, text: &[u8]) -> Result<()> {
        self.words.push(String::from_utf8_lossy(text).into());
        Ok(())
    }

    fn notice(&mut self, notice: &Notice) {
        self.words.push(notice.into());
    }
}
