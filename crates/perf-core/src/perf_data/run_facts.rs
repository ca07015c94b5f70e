//! The parts of a [`Catalog`] that perf has no feature for: filters, scopes and the target.
//!
//! It is a list of strings in threes: a key, an event's index or nothing, and a value. Unknown keys are ignored.

use super::fields::{Fields, Put};
use crate::{Catalog, CpuSet, Scope};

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
            "awaited_exec" => origin.awaited_exec = Some(value.parse().ok()?),
            "reader_pid" => origin.reader_pid = Some(value.parse().ok()?),
            "in_pid_namespace" => origin.in_pid_namespace = true,
            _ => {}
        }
    }
    Some(())
}

pub(super) fn write(catalog: &Catalog) -> Vec<u8> {
    let (origin, mut out) = (&catalog.origin, Vec::new());
    let mut put = |key: &str, index: &str, value: Option<String>| {
        if let Some(value) = value {
            out.string(key).string(index).string(&value);
        }
    };
    let list = |cpus: Option<&CpuSet>| cpus.filter(|cpus| !cpus.is_empty()).map(CpuSet::to_string);
    // The list is never empty, as its presence is what marks a file as ours.
    put("writer", "", Some("perfscope".into()));
    for (index, event) in catalog.events.iter().enumerate() {
        let index = index.to_string();
        put("filter", &index, event.filter.clone());
        put("cpus", &index, list(event.cpus.as_ref()));
        put("machine_wide", &index, (event.scope == Scope::Machine).then(String::new));
    }
    let spaced = |tids: &Vec<u32>| tids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ");
    put("online_cpus", "", list(Some(&origin.online_cpus)));
    put("wall_clock_offset_ns", "", origin.wall_clock_offset_ns.map(|offset| offset.to_string()));
    put("target_cpus", "", list(origin.target_cpus.as_ref()));
    put("target_tids", "", origin.target_tids.as_ref().map(spaced));
    put("awaited_exec", "", origin.awaited_exec.map(|pid| pid.to_string()));
    put("reader_pid", "", origin.reader_pid.map(|pid| pid.to_string()));
    put("in_pid_namespace", "", origin.in_pid_namespace.then(String::new));
    out
}
