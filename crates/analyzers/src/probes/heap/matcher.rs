//! From the heap's three events to blocks that come and go.

use perfscope_core::{Error, Event, Result, SideBand, Slot, Snapshot};
use perfscope_tracefs::IntField;

use super::calls::{Call, Calls, HeapChange};
use super::{CALL, FREE, RETURN, Told};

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
    /// `None` if the calls were matched in the kernel, and are [`Told`]. The samples then only have their stacks.
    fields: Option<Fields>,
    /// The slot that fires just before a return, and its return address.
    caller: Option<(usize, [IntField; 1])>,
    /// Where `malloc:call` is in the catalog.
    index: usize,
    calls: Calls,
}

#[derive(Debug)]
struct Fields {
    call: (usize, [IntField; 5]),
    ret: (usize, [IntField; 1]),
    free: (usize, [IntField; 1]),
    pairing: Pairing,
}

/// The fields that tie a return to its call.
#[derive(Debug)]
enum Pairing {
    /// The call's return address, and the return's stack pointer.
    ByStack([IntField; 1], [IntField; 1]),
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

impl Fields {
    fn new(slots: &[Slot]) -> Result<Self> {
        let call = bind(slots, CALL, ["shape", "first", "second", "third", "sp"])?;
        let pairing = match bind(slots, CALL, ["function"]) {
            Ok((_, called)) => Pairing::ByFunction(called, bind(slots, RETURN, ["function"])?.1),
            Err(_) => {
                Pairing::ByStack(bind(slots, CALL, ["caller"])?.1, bind(slots, RETURN, ["sp"])?.1)
            }
        };
        Ok(Self {
            call,
            ret: bind(slots, RETURN, ["retval"])?,
            free: bind(slots, FREE, ["address"])?,
            pairing,
        })
    }
}

impl HeapMatcher {
    /// Finds its events among `slots`.
    pub(crate) fn new(slots: &[Slot]) -> Result<Self> {
        let is_told = bind(slots, CALL, ["place"]).is_ok();
        Ok(Self {
            fields: (!is_told).then(|| Fields::new(slots)).transpose()?,
            caller: bind(slots, RETURN, ["caller"]).ok(),
            index: slots[bind(slots, CALL, [])?.0].index,
            calls: Calls::default(),
        })
    }

    /// Whether the calls were matched in the kernel.
    pub(crate) fn is_told(&self) -> bool {
        self.fields.is_none()
    }

    /// What a snapshot tells of those.
    pub(crate) fn told(&self, snapshot: &Snapshot<'_>) -> Option<Told> {
        Told::read(snapshot).filter(|_| snapshot.index == self.index)
    }

    /// The field with the return address, for an event that fires just before a return.
    pub(crate) fn caller_field(&self, slot: &Slot) -> Option<IntField> {
        self.caller.filter(|(number, _)| *number == slot.number).map(|(_, [caller])| caller)
    }

    /// What an event changed, frees first. Other events change nothing.
    pub(crate) fn event(&mut self, slot: &Slot, event: &Event<'_>) -> [Option<HeapChange>; 3] {
        let Some(fields) = &self.fields else { return [None; 3] };
        let read = |field: &IntField| field.read(event.payload) as u64;
        let mut changes = [None; 3];
        if slot.number == fields.call.0 {
            let [shape, first, second, third, sp] = fields.call.1.each_ref().map(read);
            let (function, caller) = match &fields.pairing {
                Pairing::ByStack([caller], _) => (event.ip, read(caller)),
                Pairing::ByFunction([function], _) => (read(function), 0),
            };
            let call = Call { function, shape, numbers: [first, second, third], sp, caller };
            changes[0] = self.calls.enter(event.pid, event.tid, call);
        } else if slot.number == fields.ret.0 {
            let is_it = |call: &Call| match &fields.pairing {
                Pairing::ByStack(_, [sp]) => call.sp == read(sp),
                Pairing::ByFunction(_, [function]) => call.function == read(function),
            };
            changes = self.calls.leave((event.pid, event.tid), is_it, read(&fields.ret.1[0]));
        } else if slot.number == fields.free.0 {
            changes[0] = self.calls.free(event.pid, read(&fields.free.1[0]));
        }
        changes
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
