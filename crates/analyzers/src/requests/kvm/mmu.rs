//! `kvmmmu`: the page tables that KVM builds for its x86 guests.

use perfscope_core::{Event, EventRequest, Result, Slot, Target};
use perfscope_tracefs::IntField;
use rustc_hash::FxHashMap;

use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Needs, TaskName, row};

/// Guest frames listed in text. JSON and CSV list all.
const TOP_FRAMES: usize = 30;
/// Guest frames told apart in one interval.
const MAX_FRAMES: usize = 1 << 18;
/// Rows of the table `mmu` in one interval.
const MAX_PLACES: usize = 1 << 16;
/// `union kvm_mmu_page_role` has always begun with the table's level.
const ROLE_LEVEL: i64 = 0xf;

/// What is counted, in the order of the columns.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Change {
    Created,
    Reused,
    Zapped,
    Entry,
    Mmio,
}

const COLUMNS: [&str; 5] = ["created", "reused", "zapped", "sptes", "mmio"];
type Counts = [u64; COLUMNS.len()];

#[derive(Clone, Copy, Debug)]
struct Fields {
    change: Change,
    frame: IntField,
    level: Option<IntField>,
    created: Option<IntField>,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Place {
    pid: u32,
    tid: Option<u32>,
    name: TaskName,
    level: Option<u8>,
}

/// Counts the page tables that KVM creates, reuses and zaps for each virtual machine.
#[derive(Debug, Default)]
pub struct KvmMmu {
    entries: bool,
    mmio: bool,
    by_frame: bool,
    per_thread: bool,
    fields: Vec<Fields>,
    counts: FxHashMap<Place, Counts>,
    frames: FxHashMap<(Place, u64), Counts>,
    /// The events that found no room in `counts`, and in `frames`.
    unplaced: u64,
    unlisted: u64,
}

impl KvmMmu {
    /// Counts whole tables, by process and level.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also counts the entries that are set.
    #[must_use]
    pub fn entries(self, entries: bool) -> Self {
        Self { entries, ..self }
    }

    /// Also counts the entries that are marked as emulated I/O.
    #[must_use]
    pub fn mmio(self, mmio: bool) -> Self {
        Self { mmio, ..self }
    }

    /// Adds a table with a row for each guest frame.
    #[must_use]
    pub fn by_frame(self, by_frame: bool) -> Self {
        Self { by_frame, ..self }
    }

    /// Gives each thread, and so each virtual CPU, its own rows.
    #[must_use]
    pub fn per_thread(self, per_thread: bool) -> Self {
        Self { per_thread, ..self }
    }

    fn events(&self) -> Vec<(&'static str, Change)> {
        let tables =
            [("kvm_mmu_get_page", Change::Created), ("kvm_mmu_prepare_zap_page", Change::Zapped)];
        let entries = self.entries.then_some(("kvm_mmu_set_spte", Change::Entry));
        let mmio = self.mmio.then_some(("mark_mmio_spte", Change::Mmio));
        tables.into_iter().chain(entries).chain(mmio).collect()
    }

    fn table(&self, name: &'static str, mut rows: Vec<(Place, Option<u64>, Counts)>) -> Table {
        let is_watched = [true, true, true, self.entries, self.mmio];
        let watched = || (0..COLUMNS.len()).filter(|&column| is_watched[column]);
        let mut table = Table::new(name)
            .column(Column::key("pid"))
            .with_columns(self.per_thread.then(|| Column::key("tid")))
            .with_columns(["comm", "level"].map(Column::key))
            .with_columns((name == "mmu_frame").then(|| Column::key("gfn")))
            .with_columns(watched().map(|column| Column::counter(COLUMNS[column])));
        rows.sort_by_key(|&(place, frame, counts)| {
            (std::cmp::Reverse(counts.iter().sum::<u64>()), place, frame)
        });
        for (place, frame, counts) in rows {
            let mut cells = row![place.pid];
            cells.extend(place.tid.map(Cell::from));
            cells.extend(row![place.name, place.level]);
            cells.extend(frame.map(Cell::Address));
            cells.extend(watched().map(|column| Cell::from(counts[column])));
            table.push(cells);
        }
        table
    }
}

impl Analyzer for KvmMmu {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        Needs::events(
            self.events().iter().map(|(name, _)| EventRequest::tracepoint("kvmmmu", name)),
        )
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        let events = self.events();
        for slot in slots {
            let format = slot.require_format()?;
            self.fields.push(Fields {
                change: events[slot.request].1,
                frame: format.int_field("gfn")?,
                level: format.int_field("role").or_else(|_| format.int_field("level")).ok(),
                created: format.int_field("created").ok(),
            });
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let fields = self.fields[slot.number];
        let is_reused = fields.created.is_some_and(|created| created.read(event.payload) == 0);
        let column = if is_reused { Change::Reused } else { fields.change } as usize;
        let tid = self.per_thread.then_some(event.tid);
        let place = Place {
            pid: event.pid,
            tid,
            name: cx.task_name(tid.unwrap_or(event.pid)),
            level: fields.level.map(|level| (level.read(event.payload) & ROLE_LEVEL) as u8),
        };
        if self.counts.len() < MAX_PLACES || self.counts.contains_key(&place) {
            self.counts.entry(place).or_default()[column] += 1;
        } else {
            self.unplaced += 1;
        }
        if self.by_frame {
            let key = (place, fields.frame.read(event.payload) as u64);
            if self.frames.len() < MAX_FRAMES || self.frames.contains_key(&key) {
                self.frames.entry(key).or_default()[column] += 1;
            } else {
                self.unlisted += 1;
            }
        }
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        let rows = self.counts.drain().map(|(place, counts)| (place, None, counts)).collect();
        let mut table = self.table("mmu", rows);
        if let unplaced @ 1.. = std::mem::take(&mut self.unplaced) {
            table.note(format!("{unplaced} events are of rows past the first {MAX_PLACES}"));
        }
        let mut report = Report::new().with(table);
        if self.by_frame {
            let rows = self.frames.drain().map(|((place, gfn), counts)| (place, Some(gfn), counts));
            let rows = rows.collect();
            let mut table = self.table("mmu_frame", rows).top(TOP_FRAMES);
            if let unlisted @ 1.. = std::mem::take(&mut self.unlisted) {
                table.note(format!("{unlisted} events are of frames past the first {MAX_FRAMES}"));
            }
            report.push(table);
        }
        report
    }
}
