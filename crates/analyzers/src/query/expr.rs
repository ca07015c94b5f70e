//! `expr`: an expression's code, and its value for each event.

use perfscope_core::{Event, Result, Slot, Target};
use perfscope_tracefs::Expression;

use super::{needs_of, widen};
use crate::engine::compile;
use crate::report::{Cell, Report};
use crate::{Analyzer, Context, Decoration, Needs, TypedEvent};

/// Lists what an expression compiles to, then prints each event with a column `result`.
#[derive(Debug)]
pub struct Expr {
    events: Vec<TypedEvent>,
    source: String,
    compiled: Vec<Expression>,
    text: Vec<u8>,
}

impl Expr {
    /// Evaluates `expression` for each of these events.
    pub fn new(events: Vec<TypedEvent>, expression: impl Into<String>) -> Self {
        Self { events, source: expression.into(), compiled: Vec::new(), text: Vec::new() }
    }
}

impl Analyzer for Expr {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.events(true)
    }

    fn needs(&self, _target: &Target) -> Needs {
        needs_of(&self.events)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let compiled = slots.iter().map(|slot| compile("the expression", &self.source, slot));
        self.compiled = compiled.collect::<Result<_>>()?;
        for (slot, expression) in slots.iter().zip(&self.compiled) {
            let label = self.events[slot.request].label(slot);
            cx.set_label(slot, label);
            cx.print_line(format!("{label}: {}", self.source));
            expression.to_string().lines().for_each(|line| cx.print_line(format!("    {line}")));
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let expression = &self.compiled[slot.number];
        self.text.clear();
        let result = if expression.is_text() {
            cx.eval_text(expression, event, &mut self.text).then(|| Cell::from(&self.text))
        } else {
            cx.eval(expression, event).map(|value| widen(expression, value).into())
        };
        if let Some(result) = result {
            cx.print_event(slot, event, Decoration::default().extra(&[("result", result)]));
        }
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }
}
