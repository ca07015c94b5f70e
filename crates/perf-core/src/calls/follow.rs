//! From the samples of jumps and returns to one sample for each entry or return.

use std::ops::{ControlFlow, Range};

use perfscope_tracefs::IntField;

use super::frames::Frames;
use super::{CallFields, field};
use crate::{Catalog, CatalogEvent, Event, Loss, Notice, SideBand, Sink, Snapshot};

#[derive(Debug)]
struct Followed {
    name: String,
    fields: CallFields,
    step: IntField,
    destination: Option<IntField>,
    /// The bytes of the function's address in a payload.
    function: Range<usize>,
    frames: Frames,
}

impl Followed {
    fn of(event: &CatalogEvent) -> Option<Self> {
        let format = event.format.as_ref()?;
        let function = format.find_field(field::FUNCTION).filter(|field| field.size() == 8)?;
        Some(Self {
            name: event.name.clone(),
            fields: CallFields::of(format)?,
            step: format.find_field(field::STEP)?.as_int()?,
            destination: format.find_field(field::DESTINATION).and_then(|field| field.as_int()),
            function: function.offset()..function.offset() + function.size(),
            frames: Frames::default(),
        })
    }
}

/// Follows the events of a catalog that need it.
#[derive(Debug)]
pub(crate) struct Follower {
    events: Vec<Option<Followed>>,
    copy: Vec<u8>,
}

impl Follower {
    pub(crate) fn of(catalog: &Catalog) -> Option<Self> {
        let events: Vec<_> = catalog.events.iter().map(Followed::of).collect();
        events.iter().any(Option::is_some).then_some(Self { events, copy: Vec::new() })
    }

    fn frames(&mut self) -> impl Iterator<Item = &mut Frames> {
        self.events.iter_mut().flatten().map(|event| &mut event.frames)
    }

    /// Reports the returns that could not be seen as lost. That voids the open pairs, so it waits for the end.
    pub(crate) fn finish(&mut self, end_ns: u64, sink: &mut dyn Sink) {
        self.frames().for_each(Frames::forget_all);
        for Followed { name, frames, .. } in self.events.iter().flatten() {
            if let unseen @ 1.. = frames.unseen {
                sink.lost(&Loss::new(end_ns, end_ns, Event::UNKNOWN, unseen));
                sink.notice(&Notice::loss(
                    "returns_unseen",
                    format!(
                        "{name}: {unseen} calls ended in a jump to code that is not probed, so their returns are lost"
                    ),
                ));
            }
        }
    }
}

/// Passes on all but the samples that are no entry or return.
pub(crate) struct Following<'a>(pub(crate) &'a mut Follower, pub(crate) &'a mut dyn Sink);

impl Sink for Following<'_> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        let Self(Follower { events, copy }, sink) = self;
        let Some(Some(followed)) = events.get_mut(event.index) else { return sink.event(event) };
        let call = followed.fields.read(event);
        let to = followed.destination.map_or(0, |field| field.read(event.payload) as u64);
        let step = (followed.step.read(event.payload) as u16, to);
        let mut flow = ControlFlow::Continue(());
        followed.frames.step(call, step, event.time_ns, |function| {
            let renamed = (function != call.function)
                .then(|| in_function(event, followed.function.clone(), function, copy));
            if sink.event(&renamed.flatten().unwrap_or(*event)).is_break() {
                flow = ControlFlow::Break(());
            }
        });
        flow
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        match *record {
            SideBand::Fork { pid, tid, parent_pid, .. } if pid == tid && pid != parent_pid => {
                self.0.frames().for_each(|frames| frames.fork(parent_pid, pid));
            }
            SideBand::Name { pid, exec: true, .. } => {
                self.0.frames().for_each(|frames| frames.forget(pid));
            }
            _ => {}
        }
        self.1.side_band(time_ns, record);
    }

    fn lost(&mut self, loss: &Loss) {
        if !loss.side_band {
            self.0.frames().for_each(Frames::forget_all);
        }
        self.1.lost(loss);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        self.1.snapshot(snapshot);
    }

    fn notice(&mut self, notice: &Notice) {
        self.1.notice(notice);
    }
}

/// The same sample for the function that jumped, in its record too, which is what a recording keeps.
fn in_function<'a>(
    event: &Event<'a>,
    field: Range<usize>,
    function: u64,
    copy: &'a mut Vec<u8>,
) -> Option<Event<'a>> {
    let (record, layout) = event.record?;
    let start = event.payload.as_ptr().addr().checked_sub(record.as_ptr().addr())?;
    let payload = start..start + event.payload.len();
    record.clone_into(copy);
    copy.get_mut(payload.clone())?.get_mut(field)?.copy_from_slice(&function.to_ne_bytes());
    Some(Event { payload: &copy[payload], record: Some((copy, layout)), ..*event })
}
