//! `trace`: every event, one line each.

use perfscope_core::{Event, EventKind, EventRequest, Result, Slot, StackRequest, Target};

use crate::engine::History;
use crate::report::Report;
use crate::{Analyzer, Context, Decoration, HeldEvent, Needs, StackId, TypedEvent};

/// Prints events as they happen, or keeps only the newest as a flight recorder.
#[derive(Debug)]
pub struct Trace {
    events: Vec<TypedEvent>,
    newest: Option<History<HeldEvent>>,
}

impl Trace {
    /// Traces these events; with none, all that a recording holds.
    pub fn new(events: Vec<TypedEvent>) -> Self {
        Self { events, newest: None }
    }

    /// Keeps only the newest `events`, and prints them with each report.
    #[must_use]
    pub fn overwrite(self, events: usize) -> Self {
        Self { newest: Some(History::new(events)), ..self }
    }
}

impl Analyzer for Trace {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.events(true)
    }

    fn needs(&self, _target: &Target) -> Needs {
        if self.events.is_empty() {
            return Needs::events([
                EventRequest::new(EventKind::Recorded).with_stack(Some(StackRequest::default()))
            ]);
        }
        let mut needs = Needs::default();
        for event in &self.events {
            needs.push_typed(event);
        }
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for slot in slots {
            if let Some(event) = self.events.get(slot.request) {
                cx.set_label(slot, event.label(slot));
            }
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        match &mut self.newest {
            Some(newest) => cx.hold(slot, event, newest.push()),
            None => cx.print_event(slot, event, Decoration::default()),
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let held = self.newest.iter().flat_map(History::items);
        Some(held.filter_map(|event| event.stack).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut report = Report::new();
        if let Some(newest) = &mut self.newest {
            newest.items().iter().for_each(|held| cx.print_held(held, Decoration::default()));
            if newest.dropped() > 0 {
                report.note(format!(
                    "these are the newest {} events; {} were overwritten",
                    newest.items().len(),
                    newest.dropped()
                ));
            }
            newest.clear();
        }
        report
    }
}
