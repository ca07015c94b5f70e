//! Gathers what a trace.dat needs to be read on another machine.

use std::collections::BTreeMap;
use std::fs;

use rustc_hash::FxHashSet;

use super::Instance;
use crate::recording::dat::id;
use crate::recording::dat::write::{Description, Encoder};
use crate::{EventFormat, Result, TraceFs};

/// What is read from an instance once it has stopped, before it is put back or removed.
#[derive(Debug, Default)]
pub(super) struct Aftermath {
    options: Vec<(u16, Vec<u8>)>,
    enabled: Vec<String>,
    header_page: Option<String>,
    task_names: Vec<u8>,
    cpus: u32,
    pub(super) lost: u64,
    /// Nothing was ever enabled that is not enabled now.
    pub(super) only_enabled_events: bool,
}

impl Aftermath {
    pub(super) fn add(&mut self, instance: &Instance, name_in_file: &str) -> Result<()> {
        if !name_in_file.is_empty() {
            self.options
                .push((id::CPU_STATS, format!("\nBuffer: {name_in_file}\n\n\0").into_bytes()));
        }
        for stats in instance.cpu_stats()? {
            self.options.push((
                id::CPU_STATS,
                format!("CPU: {}\n{}\0", stats.cpu, stats.text).into_bytes(),
            ));
            self.lost += stats.lost;
            self.cpus = self.cpus.max(stats.cpu + 1);
        }
        self.enabled.extend(instance.enabled_events()?);
        self.header_page = self.header_page.take().or(instance.read("events/header_page").ok());
        self.task_names =
            fs::read(instance.tracefs.path().join("saved_cmdlines")).unwrap_or_default();
        Ok(())
    }

    /// With `ids`, only what those events need is saved: every format and symbol would be megabytes.
    pub(super) fn describe(
        mut self,
        tracefs: &TraceFs,
        ids: Option<FxHashSet<u32>>,
    ) -> Result<Description> {
        let (top, layout) = (tracefs.top_instance(), tracefs.layout());
        let mut systems = BTreeMap::<String, Vec<EventFormat>>::new();
        let mut missing = ids.clone().unwrap_or_default();
        let mut saved = FxHashSet::default();
        // A probe that is removed while we look is passed over.
        let mut save = |system: &str, name: &str, missing: &mut FxHashSet<u32>| {
            if let Some(format) =
                tracefs.format(system, name).ok().filter(|format| saved.insert(format.id()))
            {
                missing.remove(&format.id());
                systems.entry(system.to_owned()).or_default().push(format);
            }
        };
        tracefs
            .matching("ftrace", "*")?
            .iter()
            .for_each(|(system, name)| save(system, name, &mut missing));
        self.enabled
            .iter()
            .filter_map(|event| event.split_once(':'))
            .for_each(|(system, name)| save(system, name, &mut missing));
        // A buffer keeps events that have since been turned off.
        let wants_all = ids.is_none() && !self.only_enabled_events;
        if wants_all || !missing.is_empty() {
            for (system, name) in tracefs.event_names()? {
                let id =
                    || top.read(&format!("events/{system}/{name}/id")).ok()?.trim().parse().ok();
                if wants_all
                    || (!missing.is_empty() && id().is_some_and(|id| missing.contains(&id)))
                {
                    save(&system, &name, &mut missing);
                }
            }
        }
        let is_used =
            |format: &EventFormat| ids.as_ref().is_none_or(|ids| ids.contains(&format.id()));
        let may_hold_addresses = |format: &EventFormat| {
            format.system() == "ftrace"
                || format.print_fmt().contains("%p")
                || format.find_field("__probe_ip").is_some()
        };
        let needs_symbols =
            systems.values().flatten().any(|format| is_used(format) && may_hold_addresses(format));
        let kallsyms = if needs_symbols {
            perfscope_base::kallsyms::read().unwrap_or_default()
        } else {
            Vec::new()
        };

        let new = || Encoder::new(layout);
        let list = |out: Encoder, formats: &[EventFormat]| {
            formats
                .iter()
                .fold(out.int(formats.len() as u64, 4), |out, format| out.counted(format.text(), 8))
        };
        let own = systems.remove("ftrace").unwrap_or_default();
        let header_page = self.header_page.map_or_else(|| top.read("events/header_page"), Ok)?;
        let headers =
            new().string("header_page").counted(header_page.as_bytes(), 8).string("header_event");
        let sections = [
            headers.counted(top.read("events/header_event")?.as_bytes(), 8),
            list(new(), &own),
            systems.iter().fold(new().int(systems.len() as u64, 4), |out, (system, formats)| {
                list(out.string(system), formats)
            }),
            new().counted(&kallsyms, 4),
            new().counted(top.read_if_there("printk_formats")?.as_bytes(), 4),
            new().counted(&self.task_names, 8),
        ];
        let uname = rustix::system::uname();
        let words = [uname.sysname(), uname.nodename(), uname.release(), uname.machine()]
            .map(|word| word.to_string_lossy());
        self.options.push((id::UNAME, format!("{}\0", words.join(" ")).into_bytes()));
        Ok(Description {
            layout,
            cpus: self.cpus,
            sections: sections.map(|section| section.bytes),
            options: self.options,
        })
    }
}

/// How large a description is for what the instances now trace. Events that were turned off may add to it.
pub(super) fn likely_size(tracefs: &TraceFs, instances: &[&Instance]) -> Result<u64> {
    /// For the headers and the padding before each buffer's pages.
    const ROOM_FOR_EACH: usize = 16 << 10;
    let (mut aftermath, mut has_tracer) = (Aftermath::default(), false);
    for instance in instances {
        aftermath.add(instance, instance.name())?;
        has_tracer |= instance.tracer()? != "nop";
    }
    let names = aftermath.enabled.iter().filter_map(|event| event.split_once(':'));
    let names = names.chain(has_tracer.then_some(("ftrace", "function")));
    let ids = names.flat_map(|(system, name)| tracefs.format(system, name)).map(|found| found.id());
    let ids = ids.collect();
    let Description { sections, options, .. } = aftermath.describe(tracefs, Some(ids))?;
    let parts = sections.iter().chain(options.iter().map(|option| &option.1));
    Ok((parts.map(Vec::len).sum::<usize>() + instances.len() * ROOM_FOR_EACH) as u64)
}
