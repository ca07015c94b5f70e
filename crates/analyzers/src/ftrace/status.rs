//! How ftrace is set up now.

use perfscope_core::Result;
use perfscope_tracefs::TraceFs;
use perfscope_tracefs::ftrace::Instance;

use crate::report::{Cell, Column, Report, Table};
use crate::row;

/// The tables `instance`, `tracepoint` and `probe` of `ftrace stat`.
pub fn status(tracefs: &TraceFs, instances: &[Instance]) -> Result<Report> {
    let table = |name, columns: &[&'static str]| {
        Table::new(name).with_columns(columns.iter().copied().map(Column::key))
    };
    let mut buffers = table(
        "instance",
        &[
            "instance",
            "tracing",
            "tracer",
            "clock",
            "buffer_kb",
            "entries",
            "lost",
            "pids",
            "functions",
        ],
    );
    let mut events = table("tracepoint", &["instance", "name", "enabled", "filter", "triggers"]);
    let mut probes = table("probe", &["definition"]);
    let list = |words: &[String]| {
        Cell::List(words.iter().map(|word| Cell::from(word.as_str()).into_owned()).collect())
    };
    for instance in instances {
        let status = instance.status()?;
        let name = if instance.name().is_empty() { "(top)" } else { instance.name() };
        let (entries, lost) =
            status.cpus.iter().fold((0, 0), |sum, cpu| (sum.0 + cpu.entries, sum.1 + cpu.lost));
        let pids = Cell::List(status.pids.iter().map(|&pid| u64::from(pid).into()).collect());
        let (tracer, clock) = (status.tracer.as_str(), status.clock.as_str());
        buffers.push(row![
            name,
            status.tracing,
            tracer,
            clock,
            status.buffer_kb,
            entries,
            lost,
            pids,
            list(&status.functions)
        ]);
        for event in &status.events {
            events.push(row![
                name,
                event.name.as_str(),
                event.enabled,
                event.filter.as_deref(),
                list(&event.triggers)
            ]);
        }
    }
    for probe in tracefs.probes()? {
        probes.push(row![probe.to_string()]);
    }
    let report = [buffers, events, probes]
        .into_iter()
        .filter(|table| !table.is_empty())
        .fold(Report::new(), Report::with);
    Ok(report)
}
