//! The shortest way to use a live source: a closure for each event that was asked for.

use std::ops::ControlFlow;

use perfscope_tracefs::{Input, NoEnvironment};

use super::LiveSource;
use crate::{
    Error, Event, Loss, Progress, Result, Selection, SideBand, Sink, Source, Target, TargetTasks,
    Totals,
};

struct Caller<F> {
    each: F,
    selection: Selection,
    target: TargetTasks,
    totals: Totals,
    latest_ns: u64,
    failure: Option<Error>,
}

impl<F: FnMut(&Event<'_>)> Sink for Caller<F> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.totals.events += 1;
        self.totals.late += u64::from(event.time_ns < self.latest_ns);
        self.latest_ns = self.latest_ns.max(event.time_ns);
        self.target.observe_event(event);
        let input = Input::new(event.payload).cpu(event.cpu).pid(event.pid as i32);
        for slot in self
            .selection
            .slots_of(event.index)
            .iter()
            .filter(|slot| slot.concerns(event, &self.target))
        {
            match slot.filter().map_or(Ok(1), |filter| filter.eval(&input, &mut NoEnvironment)) {
                Ok(0) => continue,
                Ok(_) => (self.each)(event),
                Err(cause) => {
                    self.failure =
                        Some(Error::usage(format!("the filter of {}: {cause}", slot.name)))
                }
            }
            break;
        }
        if self.failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>) {
        self.totals.throttled += u64::from(*record == SideBand::Throttle { started: true });
        self.target.observe(record);
    }

    fn lost(&mut self, loss: &Loss) {
        self.totals.add_loss(loss);
    }
}

impl LiveSource {
    /// Runs until the target ends, calling `each` in time order for every event that was asked for.
    ///
    /// For names, mappings, gaps, notices or an early end, implement [`Sink`] and call [`Source::advance`].
    pub fn for_each(&mut self, each: impl FnMut(&Event<'_>)) -> Result<Totals> {
        let target = TargetTasks::new(&self.catalog, &Target::machine())?;
        let selection = Selection::new(&self.requests, &self.catalog, &target)?;
        let mut caller = Caller {
            each,
            selection,
            target,
            totals: Totals::default(),
            latest_ns: 0,
            failure: None,
        };
        self.start(&mut caller)?;
        while let (Progress::Until(_), None) =
            (self.advance(&mut caller, u64::MAX)?, &caller.failure)
        {}
        caller.failure.map_or(Ok(caller.totals), Err)
    }
}
