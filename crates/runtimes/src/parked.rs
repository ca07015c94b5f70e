//! Goroutines that wait for a mutex already as a run begins. They block no thread, so no survey of threads finds them.

use perfscope_core::{CatalogEvent, Event, MixedFrame, Sink, Words};

use crate::processes::{Processes, State, Tracked};
use crate::runtime::Process;

/// The event that `perfscope-analyzers` has fire as a goroutine begins to wait for a mutex.
const GO_WAIT: &str = "go:lock_wait";

/// A goroutine that sleeps on a mutex.
pub(crate) struct Parked {
    pub(crate) goroutine: u64,
    pub(crate) address: u64,
    /// As a sample has them, leaf first.
    pub(crate) frames: Vec<u64>,
}

/// Fires the event of a wait for each goroutine that is in one already, if that event is watched. One that has only
/// just begun fires its own afterwards, which takes this one's place.
pub(crate) fn tell(start_ns: u64, processes: &mut Processes, sink: &mut dyn Sink) {
    let is_wait = |(_, event): &(usize, &CatalogEvent)| event.name == GO_WAIT;
    let events = processes.events.iter().enumerate();
    let found = events.filter_map(|(index, event)| Some((index, event.as_ref()?))).find(is_wait);
    let Some((index, Some(format))) = found.map(|(index, event)| (index, &event.format)) else {
        return;
    };
    let mut payload = vec![0; format.min_payload_size()];
    for (&pid, Tracked { runtime, memory, bias, state, .. }) in &mut processes.tracked {
        let Some(runtime) = runtime.as_mut().filter(|_| *state != State::Outside) else { continue };
        for Parked { goroutine, address, frames } in runtime.parked(Process { memory, bias: *bias })
        {
            for (name, value) in
                [("common_type", format.id().into()), ("g", goroutine), ("address", address)]
            {
                let place =
                    format.find_field(name).map(|it| it.offset()..it.offset() + it.size().min(8));
                if let Some(bytes) = place.and_then(|place| payload.get_mut(place)) {
                    bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
                }
            }
            let words = frames.iter().map(|&address| MixedFrame::Native { address, folded: false });
            let stack: Vec<_> = words.flat_map(|frame| frame.to_word().to_ne_bytes()).collect();
            let mut event = Event::new(index, start_ns, 0, pid, pid, &payload);
            event.mixed_stack = Words::new(&stack);
            if sink.event(&event).is_break() {
                return;
            }
        }
    }
}
