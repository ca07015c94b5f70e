//! `event-care`: whether events arrive whole and in order.

use perfscope_core::{Event, Loss, Result, Slot, Target};

use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Decoration, Needs, TypedEvent, row};

/// Prints each event that comes after a later one, and counts those and the lost. Its tables are `order` and `loss`.
#[derive(Debug, Default)]
pub struct EventCare {
    events: Vec<TypedEvent>,
    slots: Vec<Order>,
    latest_ns: u64,
    /// The run's totals of events and losses at the last report.
    reported: (u64, u64),
    gaps: u64,
    gaps_ns: u64,
}

#[derive(Debug, Default)]
struct Order {
    label: String,
    events: u64,
    behind: u64,
    furthest_ns: u64,
}

impl EventCare {
    /// Watches `events`.
    pub fn new(events: Vec<TypedEvent>) -> Self {
        Self { events, ..Self::default() }
    }
}

impl Analyzer for EventCare {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.events(true)
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut needs = Needs::default();
        self.events.iter().for_each(|event| _ = needs.push_typed(event));
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for slot in slots {
            let label = self.events[slot.request].label(slot);
            cx.set_label(slot, label);
            self.slots.push(Order { label: label.into(), ..Order::default() });
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let order = &mut self.slots[slot.number];
        order.events += 1;
        self.latest_ns = self.latest_ns.max(event.time_ns);
        if let behind_ns @ 1.. = self.latest_ns - event.time_ns {
            order.behind += 1;
            order.furthest_ns = order.furthest_ns.max(behind_ns);
            let extra = [("out_of_order_ns", Cell::Nanos(behind_ns))];
            cx.print_event(slot, event, Decoration::default().extra(&extra));
        }
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.gaps += 1;
        self.gaps_ns = self.gaps_ns.saturating_add(loss.end_ns.saturating_sub(loss.start_ns));
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut order = Table::new("order")
            .column(Column::key("event"))
            .with_columns(["events", "out_of_order"].map(Column::counter))
            .column(Column::gauge("furthest_ns"));
        for slot in &mut self.slots {
            let [events, behind, furthest_ns] =
                [&mut slot.events, &mut slot.behind, &mut slot.furthest_ns].map(std::mem::take);
            order.push(row![&slot.label, events, behind, Cell::Nanos(furthest_ns)]);
        }
        let totals = cx.totals();
        let before = std::mem::replace(&mut self.reported, (totals.events, totals.lost));
        let (read, lost) = (totals.events.saturating_sub(before.0), totals.lost - before.1);
        let mut loss = Table::new("loss")
            .with_columns([Column::counter("lost"), Column::gauge("share")])
            .with_columns(["gaps", "gaps_ns"].map(Column::counter));
        let [gaps, gaps_ns] = [&mut self.gaps, &mut self.gaps_ns].map(std::mem::take);
        let share = Cell::share(lost, lost.saturating_add(read));
        loss.push(row![lost, share, gaps, Cell::Nanos(gaps_ns)]);
        Report::new().with(order).with(loss)
    }
}
