//! What a pusher says of itself and of its events before it sends any.

use std::sync::Arc;

use perfscope_tracefs::{EventFormat, Layout};

use super::wire::{Fields, Put};
use crate::attr::sample;
use crate::{Catalog, CatalogEvent, Origin};

#[derive(Clone, Debug)]
pub(super) struct Description {
    /// Tells the run that a puller was cut off from, whose count goes on, from a new one.
    pub(super) run_id: u64,
    /// Equal ids mean one kernel, and so one clock.
    pub(super) boot_id: String,
    /// Only tracepoints.
    pub(super) catalog: Catalog,
}

/// Empty if it cannot be read.
pub(super) fn own_boot_id() -> String {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    text.unwrap_or_default().trim().to_owned()
}

/// A number that no other run or session will pick. It is no secret.
pub(super) fn fresh_id() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), crate::time::realtime_ns())
}

impl Description {
    pub(super) fn new(catalog: &Catalog, boot_id: String) -> Self {
        let mut catalog = catalog.clone();
        catalog.events.retain(|event| event.format.is_some());
        Self { run_id: fresh_id(), boot_id, catalog }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let (origin, mut bytes) = (&self.catalog.origin, Vec::new());
        let put = Put(&mut bytes).u64(self.run_id).bytes(&self.boot_id).bytes(&origin.hostname);
        let put = put.bytes(&origin.kernel_release).bytes(&origin.arch);
        let mut put = put.u32(self.catalog.events.len() as u32);
        for event in &self.catalog.events {
            let Some(format) = &event.format else { continue };
            let layout = format.layout();
            put = put
                .bytes(&event.name)
                .bytes(event.filter.as_deref().unwrap_or_default())
                .bytes(event.cpus.as_ref().map(ToString::to_string).unwrap_or_default())
                .bytes(format.system())
                .raw(&[layout.is_big_endian().into(), layout.long_size() as u8])
                .bytes(format.text());
        }
        let flags =
            self.catalog.events.iter().map(|it| u8::from(it.attr.samples(sample::CALLCHAIN)));
        put.bytes(flags.collect::<Vec<_>>());
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let (run_id, boot_id) = (fields.u64()?, fields.text()?);
        let origin = Origin {
            hostname: fields.text()?,
            kernel_release: fields.text()?,
            arch: fields.text()?,
            ..Origin::default()
        };
        let count = fields.u32()?;
        let event = |_| {
            let (name, filter, cpus) = (fields.text()?, fields.text()?, fields.text()?);
            let (system, [big_endian, long_size]) = (fields.text()?, fields.array()?);
            let layout = Layout::new(big_endian != 0, long_size.into());
            let format = EventFormat::parse(&system, fields.bytes()?, layout).ok()?;
            Some(CatalogEvent {
                name,
                filter: Some(filter).filter(|filter| !filter.is_empty()),
                cpus: if cpus.is_empty() { None } else { Some(cpus.parse().ok()?) },
                ..CatalogEvent::tracepoint(Arc::new(format))
            })
        };
        let mut events: Vec<_> = (0..count).map(event).collect::<Option<_>>()?;
        // Release 0.1.0 sent no stacks, and ended here.
        for (event, flags) in events.iter_mut().zip(fields.bytes().unwrap_or_default()) {
            event.attr.sample_type |= if flags & 1 != 0 { sample::CALLCHAIN } else { 0 };
        }
        Some(Self { run_id, boot_id, catalog: Catalog::new(events, origin) })
    }

    /// Whether a consumer that was bound to these events can read those of `other`.
    pub(super) fn offers_the_same_as(&self, other: &Self) -> bool {
        let is_same = |(ours, theirs): (&CatalogEvent, &CatalogEvent)| {
            let formats = ours.format.as_deref().zip(theirs.format.as_deref());
            (&ours.name, &ours.filter, &ours.cpus) == (&theirs.name, &theirs.filter, &theirs.cpus)
                && formats.is_some_and(|(ours, theirs)| {
                    ours.fields() == theirs.fields()
                        && ours.common_fields() == theirs.common_fields()
                })
        };
        let (ours, theirs) = (&self.catalog.events, &other.catalog.events);
        ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_same)
    }
}
