//! `hrtimer`: samples the CPU when a condition on counts holds.

use perfscope_core::{Error, Event, Notice, Result, Slot, Snapshot, Target};
use perfscope_tracefs::{Expression, Input, Scope};

use crate::machine::ticks::{self, Ticks};
use crate::report::{Cell, Column, Report, Table};
use crate::stack_counts::StackCounts;
use crate::{Analyzer, Context, Decoration, Needs, StackId, TypedEvent, row};

/// Prints each tick of a timer at which a condition holds. Its table is `hrtimer`.
///
/// In the condition, an event's name or alias is its count since the CPU's last tick, and `period` is that time in
/// nanoseconds.
#[derive(Debug)]
pub struct Hrtimer {
    events: Vec<TypedEvent>,
    period_ns: u64,
    source: String,
    stacks: bool,
    ticks: Ticks,
    condition: Option<Expression>,
    names: Vec<String>,
    variables: Vec<i64>,
    seen: u64,
    matched: u64,
    failed: u64,
    by_stack: StackCounts,
}

impl Hrtimer {
    /// Tests `condition` on each CPU every `period_ns`.
    pub fn new(events: Vec<TypedEvent>, period_ns: u64, condition: &str) -> Result<Self> {
        ticks::check_countable(&events)?;
        Ok(Self {
            events,
            period_ns,
            source: condition.into(),
            stacks: false,
            ticks: Ticks::default(),
            condition: None,
            names: Vec::new(),
            variables: Vec::new(),
            seen: 0,
            matched: 0,
            failed: 0,
            by_stack: StackCounts::default(),
        })
    }

    /// Takes the stack at each tick.
    #[must_use]
    pub fn stacks(self, stacks: bool) -> Self {
        Self { stacks, ..self }
    }
}

impl Analyzer for Hrtimer {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.events(true)
    }

    fn needs(&self, _target: &Target) -> Needs {
        let stack = self.stacks.then(ticks::kernel_stack);
        ticks::needs(ticks::timer(self.period_ns, stack), &self.events)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.ticks = Ticks::bind(slots, "hrtimer", cx)?;
        if self.ticks.period_ns != self.period_ns {
            cx.notice(Notice::progress(
                "timer_period",
                format!("the timer's period is {} ns", self.ticks.period_ns),
            ));
        }
        for slot in &slots[1..] {
            let label = self.events[slot.request - 1].label(slot);
            let name = label.rsplit(':').next().unwrap_or(label).to_owned();
            if name == "period" || self.names.contains(&name) {
                return Err(Error::usage(format!(
                    "'{name}' would mean two things in the condition; give an event another name with //alias=NAME/"
                )));
            }
            self.names.push(name);
        }
        let scope = self.names.iter().fold(Scope::empty(), Scope::with_variable);
        self.condition = Some(Expression::compile(&self.source, &scope.with_variable("period"))?);
        Ok(())
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        self.ticks.snapshot(snapshot, cx);
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let (Some(tick), Some(condition)) = (self.ticks.of_sample(event, cx), &self.condition)
        else {
            return;
        };
        self.seen += 1;
        self.variables.clear();
        self.variables.extend(tick.counts.iter().chain([&tick.elapsed_ns]).map(|&n| n as i64));
        let input = Input::new(&[]).cpu(event.cpu).pid(event.pid as i32).variables(&self.variables);
        match condition.eval(&input, cx.environment()) {
            Ok(0) => return,
            Ok(_) => self.matched += 1,
            Err(cause) => {
                self.failed += 1;
                return cx.notice(Notice::loss(
                    "expression_failed",
                    format!("'{}' fails at some ticks: {cause}", self.source),
                ));
            }
        }
        let counts = self.names.iter().zip(tick.counts).map(|(name, &n)| (name.into(), n.into()));
        let extra = [
            ("elapsed_ns", Cell::Nanos(tick.elapsed_ns)),
            ("counts", Cell::Object(counts.collect())),
        ];
        cx.print_event(slot, event, Decoration::default().extra(&extra));
        if let Some(stack) = cx.slot_stack(slot, event) {
            self.by_stack.add(cx.task_name(event.tid), stack, 1);
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.by_stack.stacks())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut table =
            Table::new("hrtimer").with_columns(["ticks", "matched", "failed"].map(Column::counter));
        let [seen, matched, failed] =
            [&mut self.seen, &mut self.matched, &mut self.failed].map(std::mem::take);
        table.push(row![seen, matched, failed]);
        let mut report = Report::new().with(table);
        if self.stacks {
            let profile = self.by_stack.take("ticks", cx);
            report.push(profile);
        }
        report
    }
}
