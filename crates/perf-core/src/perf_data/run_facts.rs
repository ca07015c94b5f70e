//! The parts of a [`Catalog`] that perf has no feature for: filters, scopes and the target.
//!
//! It is a list of strings in threes: a key, an event's index or nothing, and a value. Unknown keys are ignored.

use super::fields::Fields;
use crate::{Catalog, Scope};

pub(super) fn read(mut fields: Fields<'_>, catalog: &mut Catalog) -> Option<()> {
    let Catalog { events, origin } = catalog;
    while !fields.rest.is_empty() {
        let (key, index, value) = (fields.string()?, fields.string()?, fields.string()?);
        let event = index.parse().ok().and_then(|index: usize| events.get_mut(index));
        match key.as_str() {
            "filter" => event?.filter = Some(value),
            "cpus" => event?.cpus = Some(value.parse().ok()?),
            "machine_wide" => event?.scope = Scope::Machine,
            "online_cpus" => origin.online_cpus = value.parse().ok()?,
            "wall_clock_offset_ns" => origin.wall_clock_offset_ns = Some(value.parse().ok()?),
            "target_cpus" => origin.target_cpus = Some(value.parse().ok()?),
            "target_tids" => {
                let tids = value.split_whitespace().map(|tid| tid.parse().ok());
                origin.target_tids = Some(tids.collect::<Option<_>>()?);
            }
            "reader_pid" => origin.reader_pid = Some(value.parse().ok()?),
            "in_pid_namespace" => origin.in_pid_namespace = true,
            _ => {}
        }
    }
    Some(())
}
