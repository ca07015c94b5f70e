//! `num-dist`: the distribution of a number.

use perfscope_core::{Error, Event, Result, Slot, Target};
use perfscope_tracefs::Expression;
use rustc_hash::FxHashMap;

use super::{compile_number, needs_of, widen};
use crate::report::{Cell, Column, Report, SignedHistogram, Table, Unit};
use crate::{Analyzer, Context, Decoration, Needs, TaskName, TypedEvent};

const MAX_INSTANCES: usize = 65_536;

/// Count, total, mean and percentiles of each event's `num=`, in the table `distribution`.
#[derive(Debug)]
pub struct NumDist {
    events: Vec<TypedEvent>,
    per_instance: bool,
    than: Option<i128>,
    series: Vec<Series>,
    by_thread: bool,
}

#[derive(Debug)]
struct Series {
    label: String,
    /// The name of its heat map.
    short_name: String,
    number: Expression,
    instances: FxHashMap<u32, Values>,
    /// All values, or those of the instances that found no room.
    rest: Values,
}

#[derive(Debug, Default)]
struct Values {
    histogram: SignedHistogram,
    above: u64,
    task: TaskName,
}

impl NumDist {
    /// The attributes that it reads, for [`TypedEvent::parse_list`].
    pub const ATTRIBUTES: &[&str] = &["num"];

    /// Summarizes these events, each of which needs a `num=`.
    pub fn new(events: Vec<TypedEvent>) -> Self {
        Self { events, per_instance: false, than: None, series: Vec::new(), by_thread: false }
    }

    /// Gives each CPU a row, or each thread if the target is tasks.
    #[must_use]
    pub fn per_instance(self, per_instance: bool) -> Self {
        Self { per_instance, ..self }
    }

    /// Prints and counts the events whose number is greater than this.
    #[must_use]
    pub fn larger_than(self, than: impl Into<Option<i128>>) -> Self {
        Self { than: than.into(), ..self }
    }

    fn empty_table(&self) -> Table {
        let instance = match (self.per_instance, self.by_thread) {
            (false, _) => vec![],
            (true, false) => vec![Column::key("cpu")],
            (true, true) => vec![Column::key("tid").heading("thread"), Column::key("comm")],
        };
        Table::new("distribution")
            .with_columns(instance)
            .column(Column::key("event"))
            .column(Column::counter("count").heading("calls"))
            .column(Column::counter("total"))
            .with_columns(["min", "avg", "p50", "p95", "p99", "max"].map(Column::gauge))
            .with_columns(self.than.map(|than| Column::counter("than").heading(format!(">{than}"))))
    }
}

impl Analyzer for NumDist {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.heat_points().events(self.than.is_some())
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut needs = needs_of(&self.events);
        for stack in needs.requests.iter_mut().filter_map(|request| request.stack.as_mut()) {
            stack.user = false;
        }
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.by_thread = cx.target().is_tasks();
        for slot in slots {
            let event = &self.events[slot.request];
            let Some(number) = event.spec().value("num") else {
                let name = event.spec().name();
                return Err(Error::usage(format!(
                    "{name} needs a number, as in {name}//num=FIELD/"
                )));
            };
            if event.request().stack.is_some() && self.than.is_none() {
                return Err(Error::usage(
                    "stacks are shown for the events above --than, so give that too",
                ));
            }
            cx.set_label(slot, event.label(slot));
            self.series.push(Series {
                label: event.label(slot).to_owned(),
                short_name: super::short_name(event, &slot.name).to_owned(),
                number: compile_number("num", number, slot)?,
                instances: FxHashMap::default(),
                rest: Values::default(),
            });
        }
        // Two rows or heat maps of one name could not be told apart.
        let mut seen = FxHashMap::default();
        for series in &mut self.series {
            let times: &mut u32 = seen.entry(series.short_name.clone()).or_default();
            *times += 1;
            if *times > 1 {
                series.label += &format!("#{times}");
                series.short_name += &format!("-{times}");
            }
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let series = &mut self.series[slot.number];
        let Some(raw) = cx.eval(&series.number, event) else { return };
        let instance = if self.by_thread { event.tid } else { event.cpu };
        let has_row = self.per_instance
            && (series.instances.len() < MAX_INSTANCES || series.instances.contains_key(&instance));
        let values =
            if has_row { series.instances.entry(instance).or_default() } else { &mut series.rest };
        if has_row && self.by_thread {
            values.task = cx.task_name(event.tid);
        }
        if series.number.is_signed() {
            values.histogram.record(raw);
        } else {
            values.histogram.record_unsigned(raw as u64);
        }
        let value = widen(&series.number, raw);
        let point = i64::try_from(value).unwrap_or(i64::MAX);
        cx.heat_point(&series.short_name, Unit::Count, event.time_ns, point);
        if self.than.is_some_and(|than| value > than) {
            values.above += 1;
            cx.print_event(slot, event, Decoration::default().extra(&[("num", value.into())]));
        }
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        let mut table = self.empty_table();
        for series in &mut self.series {
            let mut rows: Vec<_> = series.instances.drain().map(|(id, v)| (Some(id), v)).collect();
            rows.sort_unstable_by_key(|(id, _)| *id);
            let rest = std::mem::take(&mut series.rest);
            if self.per_instance && !rest.histogram.is_empty() {
                table.note(format!(
                    "threads past the first {MAX_INSTANCES} share the row with no thread"
                ));
            }
            rows.extend((!self.per_instance || !rest.histogram.is_empty()).then_some((None, rest)));
            for (id, Values { histogram, above, task }) in rows {
                let mut cells: Vec<Cell<'_>> = Vec::new();
                cells.extend(
                    self.per_instance.then(|| id.filter(|&id| id != Event::UNKNOWN).into()),
                );
                cells.extend((self.per_instance && self.by_thread).then(|| task.into()));
                let [count, total, min, p50, p95, p99, max] = histogram.distribution_cells();
                let mean = (!histogram.is_empty())
                    .then(|| histogram.total() as f64 / histogram.count() as f64);
                cells.extend([
                    (&series.label).into(),
                    count,
                    total,
                    min,
                    mean.into(),
                    p50,
                    p95,
                    p99,
                    max,
                ]);
                cells.extend(self.than.map(|_| above.into()));
                let row = table.push(cells);
                if let Some(unsigned) = histogram.as_unsigned() {
                    row.attach(unsigned.clone());
                }
            }
        }
        Report::new().with(table)
    }
}
