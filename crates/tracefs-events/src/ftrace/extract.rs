//! Saving a buffer that somebody has filled.

use std::fs::{File, TryLockError};

use super::describe::{self, Aftermath};
use super::drain::Drain;
use super::held::{self, Held};
use super::output::{Output, event_ids};
use super::undo::{Undo, same_value};
use super::{Destination, Instance, Recorded, refused};
use crate::recording::dat::write::BufferData;
use crate::{Error, Result};

/// Saves what the instances hold, whoever set them up, and so empties them. Tracing pauses meanwhile.
///
/// Nothing is taken from the kernel until the destination has room for it. If saving still fails, or the process is
/// killed, what was taken waits for the next call.
pub fn extract(instances: &[Instance], destination: Destination) -> Result<Recorded> {
    let first = instances.first().ok_or_else(|| refused("there is no instance to extract"))?;
    let mut output = Output::open(destination)?;
    let mut ordered: Vec<_> = instances.iter().collect();
    ordered.sort_by_key(|instance| instance.name());
    ordered.dedup_by_key(|instance| instance.name());
    let _turns = ordered.iter().map(|instance| take_turn(instance)).collect::<Result<Vec<_>>>()?;
    let mut drains =
        ordered.iter().map(|instance| Drain::open(instance)).collect::<Result<Vec<_>>>()?;
    if drains.iter().any(|drain| drain.pages.page_size != drains[0].pages.page_size)
        && output.needs_one_page_size()
    {
        return Err(refused("the instances differ in page size, which needs file version 7"));
    }
    let mut paused = Undo::journaled();
    ordered.iter().try_for_each(|instance| paused.set(instance, "tracing_on", "0", same_value))?;

    let mut bytes = describe::likely_size(&first.tracefs, &ordered)?;
    for (instance, drain) in ordered.iter().zip(&drains) {
        bytes += drain.waiting_bytes()? + held::bytes(instance);
    }
    output.reserve(bytes).map_err(|error| {
        refused(format!("{error}; it takes {} KiB, and no event was taken", bytes / 1024))
    })?;
    let recorded = save(&ordered, &mut drains, output).map_err(|error| {
        refused(format!("{error}; the events are kept for the next `perfscope ftrace extract`"))
    })?;
    // The kernel's count of losses would otherwise be charged to the next extract as well.
    let cleared: Vec<_> = ordered.iter().map(|instance| instance.clear()).collect();
    cleared.into_iter().chain([paused.run()]).collect::<Result<()>>().map(|()| recorded)
}

/// Two at once would each get some of the pages.
fn take_turn(instance: &Instance) -> Result<File> {
    let path = instance.path();
    let folder = File::open(path).map_err(|cause| Error::tracefs("read", path, cause))?;
    match folder.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(refused(format!("another extract of {} is under way", path.display())))
        }
        _ => Ok(folder),
    }
}

fn save(instances: &[&Instance], drains: &mut [Drain], mut output: Output) -> Result<Recorded> {
    let (first, pages) = (instances[0], drains[0].pages);
    let (mut buffers, mut aftermath) = (Vec::new(), Aftermath::default());
    if !first.name().is_empty() {
        output.begin_buffer("", &first.clock()?, pages.page_size)?;
    }
    for (instance, drain) in instances.iter().zip(drains) {
        let (name, clock) = (instance.name().to_owned(), instance.clock()?);
        let spools = drain.hold(&Held::open(instance, drain.waiting_bytes()?)?, &clock)?;
        aftermath.add(instance, &name)?;
        buffers.push(BufferData { name, clock, page_size: drain.pages.page_size, spools });
    }
    let bytes = buffers.iter().flat_map(|buffer| &buffer.spools).map(|spool| spool.size).sum();
    let recorded = Recorded { bytes, lost: aftermath.lost };
    let description = aftermath.describe(&first.tracefs, event_ids(&buffers, &pages))?;
    buffers.into_iter().try_for_each(|buffer| output.add_buffer(buffer))?;
    output.finish(&description).map(|()| recorded)
}
