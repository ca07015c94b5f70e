//! From the heap's three events to blocks that come and go.

use perfscope_core::{Error, Event, Result, SideBand, Slot, Snapshot};
use perfscope_tracefs::IntField;

use super::calls::{Call, Calls, HeapChange};
use super::{CALL, FREE, RETURN};

/// Why a process's allocations are not all seen. It travels as a [`Snapshot`] of `malloc:call`, whose key is
/// the pid and whose value is this number, which recordings hold.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum HeapGap {
    /// Its allocator was running before the probes were in place. This comes as it begins, and again as it ends.
    Late = 0,
    /// Its allocator cannot be probed.
    Hidden = 1,
}

/// Turns the events of [`Heap::requests`](super::Heap::requests) into [`HeapChange`]s.
///
/// Of nested calls only one counts, as when `realloc` calls `malloc`.
#[derive(Debug)]
pub(crate) struct HeapMatcher {
    call: (usize, [IntField; 5]),
    ret: (usize, [IntField; 1]),
    free: (usize, [IntField; 1]),
    pairing: Pairing,
    /// Where `malloc:call` is in the catalog.
    index: usize,
    calls: Calls,
}

/// The fields that tie a return to its call.
#[derive(Debug)]
enum Pairing {
    /// The call's return address; and the return's, with its stack pointer.
    ByStack([IntField; 1], [IntField; 2]),
    /// The recordings of version 0.1 number the function in both, and have their returns in the caller.
    ByFunction([IntField; 1], [IntField; 1]),
}

fn bind<const N: usize>(
    slots: &[Slot],
    event: &str,
    names: [&str; N],
) -> Result<(usize, [IntField; N])> {
    let missing = || Error::input(format!("the event {event} is missing"));
    let slot = slots.iter().find(|slot| slot.name == event).ok_or_else(missing)?;
    let format = slot.require_format()?;
    let fields = names.iter().map(|name| format.int_field(name)).collect::<Result<Vec<_>, _>>()?;
    Ok((slot.number, fields.try_into().map_err(|_| missing())?))
}

impl HeapMatcher {
    /// Finds its events among `slots`.
    pub(crate) fn new(slots: &[Slot]) -> Result<Self> {
        let call = bind(slots, CALL, ["shape", "first", "second", "third", "sp"])?;
        let pairing = match bind(slots, CALL, ["function"]) {
            Ok((_, called)) => Pairing::ByFunction(called, bind(slots, RETURN, ["function"])?.1),
            Err(_) => Pairing::ByStack(
                bind(slots, CALL, ["caller"])?.1,
                bind(slots, RETURN, ["caller", "sp"])?.1,
            ),
        };
        Ok(Self {
            index: slots[call.0].index,
            call,
            ret: bind(slots, RETURN, ["retval"])?,
            free: bind(slots, FREE, ["address"])?,
            pairing,
            calls: Calls::default(),
        })
    }

    /// The field with the return address, for an event that fires just before a return.
    pub(crate) fn caller_field(&self, slot: &Slot) -> Option<IntField> {
        let Pairing::ByStack(_, [caller, _]) = self.pairing else { return None };
        (slot.number == self.ret.0).then_some(caller)
    }

    /// What an event changed, frees first. Other events change nothing.
    pub(crate) fn event(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
    ) -> impl Iterator<Item = HeapChange> + use<> {
        let read = |field: &IntField| field.read(event.payload) as u64;
        let mut changes = [None; 3];
        if slot.number == self.call.0 {
            let [shape, first, second, third, sp] = self.call.1.each_ref().map(read);
            let (function, caller) = match &self.pairing {
                Pairing::ByStack([caller], _) => (event.ip, read(caller)),
                Pairing::ByFunction([function], _) => (read(function), 0),
            };
            let call = Call { function, shape, numbers: [first, second, third], sp, caller };
            changes[0] = self.calls.enter(event.pid, event.tid, call);
        } else if slot.number == self.ret.0 {
            let is_it = |call: &Call| match &self.pairing {
                Pairing::ByStack(_, [_, sp]) => call.sp == read(sp),
                Pairing::ByFunction(_, [function]) => call.function == read(function),
            };
            changes = self.calls.leave((event.pid, event.tid), is_it, read(&self.ret.1[0]));
        } else if slot.number == self.free.0 {
            changes[0] = self.calls.free(event.pid, read(&self.free.1[0]));
        }
        changes.into_iter().flatten()
    }

    /// The process and the gap that a snapshot tells of.
    pub(crate) fn gap(&self, snapshot: &Snapshot<'_>) -> Option<(u32, HeapGap)> {
        let ([pid], [value]) = (snapshot.key, snapshot.values) else { return None };
        let gap = if *value == HeapGap::Late as u64 { HeapGap::Late } else { HeapGap::Hidden };
        (snapshot.index == self.index).then_some((*pid as u32, gap))
    }

    /// Ends the calls of a thread that exits, or starts another program.
    pub(crate) fn observe(&mut self, record: &SideBand<'_>) {
        if let SideBand::Exit { pid, tid } | SideBand::Name { pid, tid, exec: true, .. } = *record {
            self.calls.end(pid, tid);
        }
    }

    /// Forgets the calls in progress, whose returns may be among the lost events.
    pub(crate) fn lost(&mut self) {
        self.calls.clear();
    }

    /// How many calls were seen whose block or size was not.
    pub(crate) fn unseen(&self) -> u64 {
        self.calls.unseen
    }
}
