//! `top`: counts and sums by any key.

mod rows;

use perfscope_core::{Error, Event, Result, Slot, Target};
use perfscope_tracefs::{Expression, Input, IntField, Scope};

use self::rows::{Key, Row, Rows};
use super::{compile_number, needs_of, short_name, widen};
use crate::engine::compile;
use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Needs, TypedEvent};

/// Counts events, or sums their `top-by=` and `top-add=`, for each thread or `key=`, in the table `top`.
///
/// ```
/// use perfscope_analyzers::{Collected, Run, TypedEvent, query::Top};
/// use perfscope_core::{Script, Target};
///
/// let mut script = Script::default();
/// script.define("app:send", &["port", "bytes"])?;
/// for time_ns in 1..=3 {
///     script.event("app:send", time_ns, 0, 42, &[("port", 80.into()), ("bytes", 500.into())])?;
/// }
/// let events = TypedEvent::parse_list("app:send//key=port/top-by=bytes/", "top", Top::ATTRIBUTES)?;
/// let mut output = Collected::default();
/// Run::new(Target::machine()).source(&mut script, &mut Top::new(events), &mut output)?;
/// assert_eq!(output.table("top").unwrap().get(0, "bytes").unwrap().as_u64(), Some(1500));
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Top {
    events: Vec<TypedEvent>,
    key: Option<String>,
    only_comm: bool,
    inputs: Vec<SlotInput>,
    layout: Layout,
    rows: Rows,
    /// Each row's events and sums at the last call of `recent`.
    seen: (Vec<u64>, Vec<i128>),
    text: Vec<u8>,
    label: Vec<u8>,
    amounts: Vec<i128>,
}

/// What one slot's events add to the table.
#[derive(Debug)]
struct SlotInput {
    key: Option<Expression>,
    print_key: Option<Expression>,
    comm: Option<Expression>,
    /// With none, the events are counted.
    amounts: Vec<Expression>,
    first_sum: usize,
    common_pid: Option<IntField>,
}

#[derive(Debug, Default)]
struct Layout {
    key: Option<Column>,
    key_is_address: bool,
    has_print_key: bool,
    has_label: bool,
    sums: Vec<Column>,
    /// The sums in the order that they sort by.
    order: Vec<usize>,
}

impl Top {
    /// The attributes that it reads, for [`TypedEvent::parse_list`].
    pub const ATTRIBUTES: &[&str] = &["key", "printkey", "top-by", "top-add", "comm"];

    /// Counts or sums these events.
    pub fn new(events: Vec<TypedEvent>) -> Self {
        Self {
            events,
            key: None,
            only_comm: false,
            inputs: Vec::new(),
            layout: Layout::default(),
            rows: Rows::default(),
            seen: Default::default(),
            text: Vec::new(),
            label: Vec::new(),
            amounts: Vec::new(),
        }
    }

    /// The key of the events that have no `key=`.
    #[must_use]
    pub fn key(self, expression: Option<String>) -> Self {
        Self { key: expression, ..self }
    }

    /// Has a row for each label, and none for each key.
    #[must_use]
    pub fn only_comm(self, only_comm: bool) -> Self {
        Self { only_comm, ..self }
    }

    /// The table that a tick would give now. Nothing is reset.
    pub fn so_far(&self, cx: &mut Context<'_>) -> Table {
        self.table(&[], &[], cx)
    }

    /// The part of [`Self::so_far`] that came after the last call of this, for a view that refreshes.
    pub fn recent(&mut self, cx: &mut Context<'_>) -> Table {
        let table = self.table(&self.seen.0, &self.seen.1, cx);
        self.seen = (self.rows.rows.iter().map(|row| row.events).collect(), self.rows.sums.clone());
        table
    }

    fn compile_slot(&self, slot: &Slot, layout: &mut Layout) -> Result<SlotInput> {
        let event = &self.events[slot.request];
        let key = event.spec().value("key").or(self.key.as_deref());
        let has_keys = self.key.is_some() || self.events.iter().any(|e| e.spec().has("key"));
        let comm = event.expression("comm", slot)?;
        let refuse = |reason: &str| Err(Error::usage(format!("{}: {reason}", slot.name)));
        if event.request().stack.is_some() {
            return refuse("top has no use for stacks; sql can group by `_stack`");
        } else if has_keys && key.is_none() {
            return refuse("it has no key, though another event has; add key=, or give -k");
        } else if comm.as_ref().is_some_and(|comm| !comm.is_text()) {
            return refuse("comm= must be text; comm_get(PID) gives a task's name");
        } else if self.only_comm && has_keys && comm.is_none() {
            return refuse("--only-comm with a key needs comm= to say whose name");
        }
        let key = key.map(|source| compile("key", source, slot)).transpose()?;
        let print_key = event.spec().value("printkey").map(|source| {
            Expression::compile(source, &Scope::empty().with_variable("key"))
                .map_err(|cause| Error::from(cause).about(format!("printkey of {}", slot.name)))
        });
        let print_key = print_key.transpose()?;
        if print_key.is_some() && (self.only_comm || key.as_ref().is_some_and(Expression::is_text))
        {
            return refuse("printkey= needs rows whose key is a number");
        }

        if slot.number == 0 && !self.only_comm {
            let source = key.as_ref().map(Expression::source);
            let field = source.zip(slot.format.as_ref()).and_then(|(name, f)| f.find_field(name));
            layout.key_is_address = field.is_some_and(|field| field.is_pointer());
            layout.key = Some(match source {
                Some(source) => Column::key("key").heading(source.to_uppercase()),
                None => Column::key("tid").heading("PID"),
            });
        }
        layout.has_print_key |= print_key.is_some();
        layout.has_label |= comm.is_some() || !has_keys;

        let (first_sum, mut amounts) = (layout.sums.len(), Vec::new());
        let mut alias = event.spec().value("alias");
        for (attribute, source) in event.spec().attributes().filter(|(a, _)| a.starts_with("top-"))
        {
            amounts.push(compile_number(attribute, source, slot)?);
            layout.order.extend((attribute == "top-by").then_some(layout.sums.len()));
            layout.sums.push(sum_column(alias.take().unwrap_or(source)));
        }
        if amounts.is_empty() {
            layout.sums.push(sum_column(short_name(event, &slot.name)));
        }
        let common_pid = slot.format.as_ref().and_then(|f| f.int_field("common_pid").ok());
        Ok(SlotInput { key, print_key, comm, amounts, first_sum, common_pid })
    }

    /// Everything is evaluated before anything is added, so an event with a fault counts nowhere.
    #[inline]
    fn add(&mut self, slot: usize, event: &Event<'_>, cx: &mut Context<'_>) -> Option<()> {
        let input = &self.inputs[slot];
        self.amounts.clear();
        for amount in &input.amounts {
            self.amounts.push(widen(amount, cx.eval(amount, event)?));
        }
        if let Some(comm) = &input.comm {
            self.label.clear();
            cx.eval_text(comm, event, &mut self.label).then_some(())?;
        }
        // The kernel gives a reaped task's last events no tid, but their `common_pid` still knows it.
        let tid = match input.common_pid.filter(|_| event.tid == Event::UNKNOWN) {
            Some(field) => cx.target().local_tid(field.read(event.payload) as u32),
            None => event.tid,
        };
        let at = match &input.key {
            _ if self.only_comm && input.comm.is_some() => self.rows.find_text(&self.label, slot),
            _ if self.only_comm => self.rows.find_text(cx.task_name(tid).or_unknown(), slot),
            None => self.rows.find_number(tid.into(), slot),
            Some(key) if key.is_text() => {
                self.text.clear();
                cx.eval_text(key, event, &mut self.text).then_some(())?;
                self.rows.find_text(&self.text, slot)
            }
            Some(key) => self.rows.find_number(widen(key, cx.eval(key, event)?), slot),
        };
        let row = &mut self.rows.rows[at];
        if input.comm.is_some() {
            std::mem::swap(&mut row.label, &mut self.label);
            row.is_labelled = true;
        } else if row.events == 0 && input.key.is_none() {
            // By the time of the report, a thread that is long dead may be forgotten.
            row.label.extend_from_slice(cx.task_name(tid).or_unknown());
        }
        row.events += 1;
        if self.layout.has_print_key {
            row.widths[usize::from(cx.is_32_bit(event.pid))] = true;
        }
        let sums = &mut self.rows.sums_mut(at)[input.first_sum..];
        sums[0] += i128::from(self.amounts.is_empty());
        sums.iter_mut().zip(&self.amounts).for_each(|(sum, amount)| *sum += amount);
        Some(())
    }

    /// The rows, less what they held earlier.
    fn table(&self, earlier_events: &[u64], earlier_sums: &[i128], cx: &mut Context<'_>) -> Table {
        let (layout, rows) = (&self.layout, &self.rows.rows);
        let events = |row: usize| rows[row].events - earlier_events.get(row).unwrap_or(&0);
        let sum = |row: usize, column: usize| {
            let at = row * layout.sums.len() + column;
            self.rows.sums[at] - earlier_sums.get(at).unwrap_or(&0)
        };
        let mut shown: Vec<usize> = (0..rows.len()).filter(|&row| events(row) > 0).collect();
        shown.sort_unstable_by(|&a, &b| {
            let sums = |row| layout.order.iter().map(move |&column| sum(row, column));
            sums(b).cmp(sums(a)).then_with(|| rows[a].key.cmp(&rows[b].key))
        });

        let mut table = Table::new("top")
            .title(format!("sample {} events", shown.iter().map(|&row| events(row)).sum::<u64>()));
        if let Some(key) = layout.key.clone().filter(|_| layout.has_print_key) {
            let printed = Column::key("printkey").heading(key.text_heading().into_owned());
            table = table.column(key.hidden_in_text()).column(printed);
        } else {
            table = table.with_columns(layout.key.clone());
        }
        table = table
            .with_columns(layout.sums.iter().cloned())
            .with_columns(layout.has_label.then(|| Column::key("comm").heading("COMM")));
        for at in shown {
            let row = &rows[at];
            let mut cells = Vec::with_capacity(table.columns().len());
            cells.extend(layout.key.is_some().then(|| self.key_cell(row)));
            cells.extend(layout.has_print_key.then(|| self.printed_key(row, cx)));
            cells.extend((0..layout.sums.len()).map(|column| Cell::from(sum(at, column))));
            cells.extend(layout.has_label.then(|| self.label_cell(row, cx)));
            table.push(cells);
            if row.key == Key::Other {
                let (keys, events) = (rows.len() - 1, events(at));
                table.note(format!(
                    "past {keys} keys there is no room; the row [other] holds {events} events"
                ));
            }
        }
        table
    }

    fn key_cell<'a>(&self, row: &'a Row) -> Cell<'a> {
        let is_thread = self.inputs[row.slot].key.is_none();
        match &row.key {
            &Key::Number(tid) if is_thread && tid == Event::UNKNOWN.into() => Cell::Null,
            &Key::Number(address) if self.layout.key_is_address => Cell::Address(address as u64),
            &Key::Number(number) => number.into(),
            Key::Text(text) => text[..].into(),
            Key::Other => "[other]".into(),
        }
    }

    fn printed_key<'a>(&self, row: &'a Row, cx: &mut Context<'_>) -> Cell<'a> {
        let mut inputs = std::iter::once(&self.inputs[row.slot]).chain(&self.inputs);
        let (&Key::Number(key), Some(print)) =
            (&row.key, inputs.find_map(|i| i.print_key.as_ref()))
        else {
            return self.key_cell(row);
        };
        let variables = [key as i64];
        let mut texts = Vec::new();
        for is_32_bit in [false, true].into_iter().filter(|&it| row.widths[usize::from(it)]) {
            cx.name_calls_as(is_32_bit);
            let mut text =
                if print.is_text() { Vec::new() } else { cx.printed_by(print, &variables) };
            let input = Input::new(&[]).variables(&variables);
            if text.is_empty() && print.eval_text(&input, cx.environment(), &mut text).is_err() {
                return self.key_cell(row);
            }
            texts.push(text);
        }
        texts.dedup();
        texts.join(&b" or "[..]).into()
    }

    fn label_cell<'a>(&self, row: &'a Row, cx: &Context<'_>) -> Cell<'a> {
        match row.key {
            _ if self.only_comm => self.key_cell(row),
            Key::Other => Cell::Null,
            _ if row.is_labelled => (&row.label).into(),
            Key::Number(tid) if self.inputs[row.slot].key.is_none() => {
                let name = cx.task_name(tid as u32);
                if name.is_empty() { (&row.label).into() } else { name.to_vec().into() }
            }
            _ => Cell::Null,
        }
    }
}

fn sum_column(name: &str) -> Column {
    let column = Column::counter(name.to_owned());
    let heading = column.text_heading().to_uppercase();
    column.heading(heading)
}

impl Analyzer for Top {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        needs_of(&self.events)
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        let mut layout = Layout::default();
        let inputs = slots.iter().map(|slot| self.compile_slot(slot, &mut layout));
        self.inputs = inputs.collect::<Result<_>>()?;
        let host =
            |slot: &Slot| slot.peer.as_ref().filter(|peer| !peer.is_vm).map(|peer| peer.number);
        let spans_hosts = slots.windows(2).any(|two| host(&two[0]) != host(&two[1]));
        if spans_hosts && !self.only_comm && self.inputs.iter().any(|input| input.key.is_none()) {
            return Err(Error::usage(
                "different hosts' threads cannot share rows; give -k or --only-comm",
            ));
        }
        let rest: Vec<_> = (0..layout.sums.len()).filter(|at| !layout.order.contains(at)).collect();
        layout.order.extend(rest);
        self.rows = Rows::new(layout.sums.len());
        self.layout = layout;
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.add(slot.number, event, cx);
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let table = self.so_far(cx);
        self.rows.clear();
        self.seen = Default::default();
        Report::new().with(table)
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(format!("{} rows", self.rows.rows.len()))
    }
}
