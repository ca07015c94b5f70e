//! `trace`: every event, one line each.

mod calls;

use perfscope_core::system_calls::EVENT;
use perfscope_core::{
    Event, EventKind, EventRequest, Loss, Result, SideBand, Slot, StackRequest, Target,
};

pub use self::calls::CallTrace;
use crate::engine::History;
use crate::report::Report;
use crate::{Analyzer, Context, Decoration, HeldEvent, Needs, StackId, TypedEvent};

/// Prints events as they happen, or keeps only the newest as a flight recorder.
#[derive(Debug)]
pub struct Trace {
    events: Vec<TypedEvent>,
    newest: Option<History<HeldEvent>>,
    /// It takes over where the recording is one of its own.
    calls: Option<Box<CallTrace>>,
}

impl Trace {
    /// Traces these events; with none, all that a recording holds.
    pub fn new(events: Vec<TypedEvent>) -> Self {
        Self { events, newest: None, calls: None }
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
        if self.events.is_empty() && cx.catalog().events.iter().any(|event| event.name == EVENT) {
            if self.newest.is_some() {
                return Err(perfscope_core::Error::usage(
                    "system calls cannot be overwritten; use --than or -N",
                ));
            }
            return self.calls.insert(Box::new(CallTrace::new().stacks(true))).bind(slots, cx);
        }
        for slot in slots {
            if let Some(event) = self.events.get(slot.request) {
                cx.set_label(slot, event.label(slot));
            }
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        match (&mut self.calls, &mut self.newest) {
            (Some(calls), _) => calls.event(slot, event, cx),
            (_, Some(newest)) => cx.hold(slot, event, newest.push()),
            _ => cx.print_event(slot, event, Decoration::default()),
        }
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        self.calls.iter_mut().for_each(|calls| calls.side_band(time_ns, record, cx));
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.calls.iter_mut().for_each(|calls| calls.lost(loss, cx));
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        match &mut self.calls {
            Some(calls) => calls.finish(cx),
            None => self.tick(cx),
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        if let Some(calls) = &mut self.calls {
            return calls.release_stacks();
        }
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
