//! `sched map`: a column for each CPU and a line for each context switch.

use std::collections::BTreeMap;
use std::io::Write;

use perfscope_core::{CpuSet, Event, Loss, Result, Slot, Target};

use super::ledger::{thread_cells, thread_columns};
use crate::report::{Cell, Column, Report, Table};
use crate::task_model::{Model, PerTask, Thread};
use crate::{Analyzer, Context, Needs, TaskName};

/// What a CPU's column shows.
#[derive(Clone, Copy, Debug)]
enum Shown {
    Nothing,
    Idle,
    Task { number: u64, marked: bool },
}

/// Draws who is on each CPU after every switch. Other formats get the table `sched_map`, a row a switch.
#[derive(Debug)]
pub struct SwitchMap {
    model: Model,
    compact: bool,
    marked_tids: Vec<u32>,
    marked_cpus: CpuSet,
    columns: BTreeMap<u32, Shown>,
    numbers: PerTask<Option<(u64, TaskName)>>,
    next_number: u64,
    schema: Table,
    line: Vec<u8>,
    cells: Vec<Cell<'static>>,
}

impl Default for SwitchMap {
    fn default() -> Self {
        Self::new()
    }
}

impl SwitchMap {
    /// A column for each of the target's CPUs.
    pub fn new() -> Self {
        let mut model = Model::default();
        model.watch.switches_only = true;
        Self {
            model,
            compact: false,
            marked_tids: Vec::new(),
            marked_cpus: CpuSet::default(),
            columns: BTreeMap::new(),
            numbers: PerTask::default(),
            next_number: 0,
            schema: Table::new("sched_map"),
            line: Vec::new(),
            cells: Vec::new(),
        }
    }

    /// Gives a CPU a column only from its first switch on.
    #[must_use]
    pub fn compact(self, compact: bool) -> Self {
        Self { compact, ..self }
    }

    /// Puts a `!` after these threads or processes, and after whatever runs on these CPUs.
    #[must_use]
    pub fn marked(self, marked_tids: Vec<u32>, marked_cpus: CpuSet) -> Self {
        Self { marked_tids, marked_cpus, ..self }
    }
}

/// `A0` to `Z0`, then `A1`, and so on without end: no two tasks share one.
fn write_label(line: &mut Vec<u8>, number: u64) {
    line.push(b'A' + (number % 26) as u8);
    line.extend_from_slice(itoa::Buffer::new().format(number / 26).as_bytes());
}

impl Analyzer for SwitchMap {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        Needs::events(self.model.watch.requests())
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.schema = Table::new("sched_map")
            .hidden_in_text()
            .with_columns(["time_ns", "cpu"].map(Column::detail))
            .with_columns(thread_columns(cx));
        let cpus = cx.origin().online_cpus.iter().filter(|&cpu| cx.target().has_cpu(cpu));
        self.columns.extend(cpus.filter(|_| !self.compact).map(|cpu| (cpu, Shown::Nothing)));
        self.model.bind(slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.model.event(slot, event, cx);
        let Some(switched) = self.model.switched(slot) else { return };
        if !cx.target().has_cpu(event.cpu) {
            return;
        }
        let idle = Thread {
            tid: Some(0),
            pid: Some(0),
            name: TaskName::new(b"<idle>"),
            ..Thread::default()
        };
        let thread = switched.came.map_or(&idle, |came| self.model.thread(came.task));
        let (mut shown, mut introduced) = (Shown::Idle, None);
        if switched.came.is_some() {
            let known = self.numbers.of(thread.id);
            let number = known.map_or(self.next_number, |(number, _)| number);
            self.next_number += u64::from(known.is_none());
            introduced = (known.replace((number, thread.name)) != *known).then_some(number);
            let named =
                [thread.tid, thread.pid].iter().flatten().any(|id| self.marked_tids.contains(id));
            shown = Shown::Task { number, marked: named || self.marked_cpus.contains(event.cpu) };
        }
        self.columns.insert(event.cpu, shown);

        let line = &mut self.line;
        line.clear();
        let width = 4 + (self.next_number.saturating_sub(1) / 26).max(1).ilog10() as usize;
        for (&cpu, &shown) in &self.columns {
            let start = line.len();
            line.push(if cpu == event.cpu { b'*' } else { b' ' });
            match shown {
                Shown::Nothing => {}
                Shown::Idle => line.push(b'.'),
                Shown::Task { number, marked } => {
                    write_label(line, number);
                    line.extend(marked.then_some(b'!'));
                }
            }
            line.resize(start + width, b' ');
        }
        let (seconds, micros) = (event.time_ns / 1_000_000_000, event.time_ns / 1000 % 1_000_000);
        let _ = write!(line, " {seconds:>7}.{micros:06} secs");
        if self.compact {
            let _ = write!(line, " (CPU {})", event.cpu);
        }
        if let Some(number) = introduced {
            line.push(b' ');
            write_label(line, number);
            line.extend_from_slice(b" => ");
            line.extend_from_slice(&thread.name);
            let _ = write!(line, ":{}", thread.tid.unwrap_or(thread.kernel_tid));
        }
        cx.print_line(&line);

        let mut cells = super::ledger::recycle(std::mem::take(&mut self.cells));
        cells.extend([Cell::Time(event.time_ns), event.cpu.into()]);
        cells.extend(thread_cells(thread, cx));
        cx.print_row(&self.schema, &cells);
        self.cells = super::ledger::recycle(cells);
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.model.lost(loss, cx);
        self.columns.values_mut().for_each(|shown| *shown = Shown::Nothing);
        let time = crate::render::time_of(loss.end_ns - loss.start_ns);
        cx.print_line(format!("events were lost here, for {time}"));
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.model.flush(cx).report([])
    }
}
