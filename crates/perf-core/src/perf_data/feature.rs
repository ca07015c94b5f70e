//! The feature sections, which describe the machine and name the events.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::fields::Fields;
use super::read::FIRST_MADE_UP_TIME;
use super::run_facts;
use super::tracing_data::TracingData;
use crate::attr::pmu;
use crate::{Attr, Catalog, Notice};

pub(super) const TRACING_DATA: u32 = 1;
pub(super) const BUILD_ID: u32 = 2;
pub(super) const HOSTNAME: u32 = 3;
pub(super) const OS_RELEASE: u32 = 4;
pub(super) const VERSION: u32 = 5;
pub(super) const ARCH: u32 = 6;
pub(super) const CPU_COUNTS: u32 = 7;
const CPU_DESCRIPTION: u32 = 8;
const CPU_ID: u32 = 9;
const TOTAL_MEMORY: u32 = 10;
pub(super) const COMMAND_LINE: u32 = 11;
pub(super) const EVENT_NAMES: u32 = 12;
const STAT: u32 = 19;
pub(super) const SAMPLE_TIME: u32 = 21;
const DIRECTORY: u32 = 24;
pub(super) const COMPRESSED: u32 = 27;
pub(super) const CLOCK_DATA: u32 = 29;
/// Ours. It is found only in notes.
pub(super) const RUN_FACTS: u32 = 250;

/// A build id record says how long its id is.
pub(super) const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
/// The most CPUs believed.
const MAX_CPUS: u32 = 16_384;

/// Feature sections by their number.
pub(super) type Features = BTreeMap<u32, Vec<u8>>;

/// Whether we have a use for a feature. Some of the others are large.
pub(super) fn is_wanted(id: u32) -> bool {
    matches!(
        id,
        TRACING_DATA
            ..=EVENT_NAMES | STAT | SAMPLE_TIME | DIRECTORY | COMPRESSED | CLOCK_DATA | RUN_FACTS
    )
}

/// All that a recording says before its events.
#[derive(Debug, Default)]
pub(crate) struct Description {
    pub(crate) catalog: Catalog,
    pub(crate) facts: Vec<(&'static str, String)>,
    pub(crate) printk_formats: Vec<u8>,
    /// Those of the first and last sample.
    pub(crate) sample_times_ns: Option<(u64, u64)>,
    pub(crate) notices: Vec<Notice>,
}

impl Description {
    /// The notice for a folder's file `data`, when it is read alone.
    pub(crate) fn lone_head() -> Notice {
        let text = "this is one file of a `perf record --threads` folder, and the samples are in the others; \
                    name the folder";
        Notice::new("not_decoded", text)
    }

    /// Adds what the features say to a catalog of attrs and ids. Returns the first that is damaged.
    pub(super) fn add_features(&mut self, features: &Features, foreign: bool) -> Option<u32> {
        let mut damaged = None;
        for (&id, bytes) in features.iter().filter(|(_, bytes)| !bytes.is_empty()) {
            if self.add_feature(id, Fields::new(bytes, foreign)).is_none() {
                damaged = damaged.or(Some(id));
            }
        }
        if features.contains_key(&STAT) {
            self.notices.push(Notice::new(
                "not_decoded",
                "`perf stat record` wrote this file; its counts are not read",
            ));
        }
        for event in self.catalog.events.iter_mut().filter(|event| event.name.is_empty()) {
            event.name = usual_name(&event.attr);
        }
        damaged
    }

    fn text(&mut self, name: &'static str, mut fields: Fields<'_>) -> Option<String> {
        let text = fields.string()?;
        self.facts.push((name, text.clone()));
        Some(text)
    }

    fn add_feature(&mut self, id: u32, mut fields: Fields<'_>) -> Option<()> {
        match id {
            TRACING_DATA => self.add_formats(fields.rest)?,
            BUILD_ID => self.add_build_ids(fields)?,
            HOSTNAME => self.catalog.origin.hostname = self.text("hostname", fields)?,
            OS_RELEASE => self.catalog.origin.kernel_release = self.text("os release", fields)?,
            VERSION => drop(self.text("perf version", fields)?),
            ARCH => self.catalog.origin.arch = self.text("arch", fields)?,
            CPU_DESCRIPTION => drop(self.text("cpudesc", fields)?),
            CPU_ID => drop(self.text("cpuid", fields)?),
            CPU_COUNTS => {
                let (available, online) = (fields.u32()?, fields.u32()?);
                self.facts.push(("nrcpus online", online.to_string()));
                self.facts.push(("nrcpus avail", available.to_string()));
                // perf does not say which are online, so any may be.
                self.catalog.origin.online_cpus =
                    (0..available.max(online).min(MAX_CPUS)).collect();
            }
            TOTAL_MEMORY => self.facts.push(("total memory", format!("{} kB", fields.u64()?))),
            COMMAND_LINE => {
                let words: Vec<_> =
                    (0..fields.u32()?).map(|_| fields.string()).collect::<Option<_>>()?;
                self.facts.push(("cmdline", words.join(" ")));
            }
            EVENT_NAMES => self.add_names(fields)?,
            SAMPLE_TIME => {
                let (first_ns, last_ns) = (fields.u64()?, fields.u64()?);
                self.sample_times_ns =
                    (first_ns != 0 && last_ns < FIRST_MADE_UP_TIME).then_some((first_ns, last_ns));
                for (name, time_ns) in
                    [("time of first sample", first_ns), ("time of last sample", last_ns)]
                {
                    let micros = time_ns / 1000;
                    let seconds = format!("{}.{:06}", micros / 1_000_000, micros % 1_000_000);
                    self.facts.push((name, seconds));
                }
            }
            DIRECTORY => self.notices.push(Self::lone_head()),
            COMPRESSED => {
                let (_version, _method, level) = (fields.u32()?, fields.u32()?, fields.u32()?);
                self.facts.push(("compressed", format!("Zstd, level = {level}")));
            }
            CLOCK_DATA => {
                let (_version, _clock) = (fields.u32()?, fields.u32()?);
                let offset = fields.u64()?.wrapping_sub(fields.u64()?);
                self.catalog.origin.wall_clock_offset_ns = Some(offset as i64);
            }
            RUN_FACTS => run_facts::read(fields, &mut self.catalog)?,
            _ => {}
        }
        Some(())
    }

    fn add_formats(&mut self, bytes: &[u8]) -> Option<()> {
        let mut data = TracingData::default();
        let outcome = data.read(bytes);
        let by_id: FxHashMap<u64, _> =
            data.formats.into_iter().map(|format| (format.id().into(), Arc::new(format))).collect();
        for event in &mut self.catalog.events {
            if event.attr.pmu == pmu::TRACEPOINT
                && let Some(format) = by_id.get(&event.attr.config)
            {
                if event.name.is_empty() {
                    event.name = format!("{}:{}", format.system(), format.name());
                }
                event.format = Some(Arc::clone(format));
            }
        }
        self.catalog.origin.kallsyms = (!data.kallsyms.is_empty()).then(|| data.kallsyms.into());
        self.printk_formats = data.printk_formats;
        self.notices.extend(data.faults.drain(..).map(|fault| Notice::new("input_damaged", fault)));
        outcome
    }

    fn add_build_ids(&mut self, mut fields: Fields<'_>) -> Option<()> {
        while !fields.rest.is_empty() {
            let (_kind, misc, size) = (fields.u32()?, fields.u16()?, fields.u16()?);
            let mut entry = fields.part(size.checked_sub(8)?)?;
            let (_pid, id) = (entry.u32()?, entry.bytes(24)?);
            let len = match misc & MISC_BUILD_ID_SIZE {
                // Before the length was stored, a shorter id was padded with zeros.
                0 => [8, 16].into_iter().find(|&len| id[len..20].iter().all(|&byte| byte == 0)),
                _ => Some(usize::from(id[20]).min(20)),
            };
            let id = id[..len.unwrap_or(20)].to_vec();
            self.catalog.origin.build_ids.push((entry.c_string().to_vec(), id));
        }
        Some(())
    }

    fn add_names(&mut self, mut fields: Fields<'_>) -> Option<()> {
        let (count, attr_size) = (fields.u32()?, fields.u32()?);
        let events = &mut self.catalog.events;
        let first_ids = events.iter().enumerate();
        let by_id: FxHashMap<u64, usize> =
            first_ids.filter_map(|(index, event)| Some((*event.ids.first()?, index))).collect();
        for position in 0..count as usize {
            let (_attr, ids, name) = (fields.bytes(attr_size)?, fields.u32()?, fields.string()?);
            let first_id = fields.part(8 * u64::from(ids))?.u64();
            let index = first_id.and_then(|id| by_id.get(&id).copied()).unwrap_or(position);
            if let Some(event) = events.get_mut(index).filter(|_| !name.is_empty()) {
                event.name = name;
            }
        }
        Some(())
    }
}

/// The name of an event that the file does not name.
fn usual_name(attr: &Attr) -> String {
    let names = match attr.pmu {
        pmu::HARDWARE => {
            "cycles instructions cache-references cache-misses branches branch-misses bus-cycles \
             stalled-cycles-frontend stalled-cycles-backend ref-cycles"
        }
        pmu::SOFTWARE => {
            "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults \
             major-faults alignment-faults emulation-faults dummy"
        }
        pmu::TRACEPOINT => return format!("tracepoint-{}", attr.config),
        pmu::RAW => return format!("r{:x}", attr.config),
        _ => "",
    };
    match names.split_whitespace().nth(attr.config as u32 as usize) {
        Some(name) => name.into(),
        None => format!("{}/config={:#x}/", attr.pmu, attr.config),
    }
}
