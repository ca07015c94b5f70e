//! What ftrace recorded, trace.dat or text, as perf events.

mod gaps;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use perfscope_tracefs::recording::{self as trace, Entry, Metadata, Reader};
use perfscope_tracefs::{EventFormat, IntField};
use rustc_hash::FxHashMap;

use self::gaps::{GapSurvey, Gaps};
use crate::attr::sample;
use crate::perf_data::Description;
use crate::{
    CatalogEvent, Error, Event, Notice, Privilege, Progress, Result, SideBand, Sink, Words,
};

const BATCH: usize = 8192;
/// `trace-cmd record` saves the formats of the events that it enabled, and `extract` those of all there are.
const MOST_FORMATS_OF_ENABLED_EVENTS: usize = 400;
/// `PERF_CONTEXT_KERNEL`.
const KERNEL_MARKER: u64 = -128i64 as u64;

/// The `ftrace:kernel_stack` entries that follow the events that they belong to.
#[derive(Clone, Copy, Debug)]
struct StackFormat {
    index: usize,
    callers_at: usize,
    long_size: usize,
    big_endian: bool,
}

impl StackFormat {
    fn find(formats: &[EventFormat]) -> Option<Self> {
        let index = formats.iter().position(|format| format.name() == "kernel_stack")?;
        let (layout, callers) = (formats[index].layout(), formats[index].find_field("caller")?);
        let (long_size, big_endian) = (layout.long_size(), layout.is_big_endian());
        Some(Self { index, callers_at: callers.offset(), long_size, big_endian })
    }

    fn read(self, entry: &trace::Event<'_>, callchain: &mut Vec<u8>) -> Option<()> {
        let callers =
            entry.payload.get(self.callers_at..).filter(|_| entry.format == self.index)?;
        let addresses = callers.chunks_exact(self.long_size).map(|bytes| {
            let append = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
            if self.big_endian {
                bytes.iter().fold(0, append)
            } else {
                bytes.iter().rfold(0, append)
            }
        });
        let end = u64::MAX >> (64 - 8 * self.long_size);
        let addresses = addresses.take_while(|&address| address != 0 && address != end);
        callchain.extend([KERNEL_MARKER].into_iter().chain(addresses).flat_map(u64::to_ne_bytes));
        Some(())
    }
}

#[derive(Debug)]
pub(super) struct Adapter {
    reader: Reader,
    metadata: Arc<Metadata>,
    /// The catalog's index for each format.
    indices: Vec<Option<usize>>,
    stacks: Option<StackFormat>,
    names: FxHashMap<i32, Vec<u8>>,
    /// The place of `sched_process_fork` among the formats, and its new task.
    fork: Option<(usize, IntField)>,
    gaps: Gaps,
    payload: Vec<u8>,
    callchain: Vec<u8>,
    time_ns: u64,
    entries: u64,
    entries_read: u64,
    ended: bool,
}

impl Adapter {
    /// Reads the file once beforehand, as only its entries say which events were recorded and where gaps begin.
    pub(super) fn open(file: &File) -> Result<(Self, Description)> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let mut survey = Reader::open(&path)?;
        let metadata = Arc::clone(survey.metadata());
        let formats = metadata.formats();
        let stacks = StackFormat::find(formats);
        let (mut occurs, mut has_stack) = (vec![false; formats.len()], vec![false; formats.len()]);
        let (mut entries, mut scratch) = (0, Vec::new());
        let mut gaps = GapSurvey::default();
        while let Ok(Some(entry)) = survey.next_entry() {
            entries += 1;
            gaps.observe(entries, &entry);
            if let Entry::Event(trace::Event { format, .. }) = entry {
                occurs[format] = true;
                scratch.clear();
                let stack = survey.take_following(|next| stacks?.read(next, &mut scratch));
                has_stack[format] |= stack.is_some();
            }
        }
        drop(survey);

        let mut description = describe(&metadata);
        let events = &mut description.catalog.events;
        let all_enabled = formats.len() <= MOST_FORMATS_OF_ENABLED_EVENTS;
        let indices = formats.iter().enumerate().map(|(position, format)| {
            (occurs[position] || all_enabled && format.system() != "ftrace").then(|| {
                let mut event = CatalogEvent::tracepoint(Arc::new(format.clone()));
                event.attr.sample_period = 1;
                event.attr.sample_type = sample::TID | sample::TIME | sample::CPU | sample::RAW;
                event.attr.sample_type |= if has_stack[position] { sample::CALLCHAIN } else { 0 };
                events.push(event);
                events.len() - 1
            })
        });
        let indices = indices.collect();
        if events.is_empty() {
            return Err(Error::input("it holds no events"));
        }
        let fork = formats.iter().enumerate().find_map(|(position, format)| {
            let format = Some(format).filter(|format| format.name() == "sched_process_fork")?;
            Some((position, format.int_field("child_pid").ok()?))
        });
        let reader = Reader::open(&path)?;
        if reader.metadata().formats() != formats {
            return Err(changed());
        }
        let adapter = Self {
            fork,
            gaps: gaps.finish(metadata.lost()),
            reader,
            stacks: stacks.filter(|_| has_stack.contains(&true)),
            metadata,
            indices,
            names: FxHashMap::default(),
            payload: Vec::new(),
            callchain: Vec::new(),
            time_ns: 0,
            entries,
            entries_read: 0,
            ended: false,
        };
        Ok((adapter, description))
    }

    pub(super) fn share_read(&self) -> f64 {
        self.entries_read as f64 / self.entries.max(1) as f64
    }

    pub(super) fn stop(&mut self) {
        self.ended = true;
    }

    pub(super) fn advance(&mut self, sink: &mut dyn Sink) -> Result<Progress> {
        if self.ended {
            return Ok(Progress::Ended(self.time_ns));
        }
        if self.entries_read == 0 {
            let mut names: Vec<_> = self.metadata.task_names().collect();
            names.sort_unstable();
            for (tid, name) in names {
                sink.side_band(0, &naming(&self.metadata, tid, name));
            }
        }
        for _ in 0..BATCH {
            self.gaps.announce(self.entries_read, sink);
            self.entries_read += 1;
            let entry = match self.reader.next_entry() {
                Ok(Some(Entry::Event(entry))) => entry,
                Ok(Some(_)) => continue,
                end => {
                    let end = end.map(|_| Progress::Ended(self.time_ns));
                    self.ended = true;
                    self.gaps.conclude(self.time_ns, sink);
                    let end = end?;
                    // Gaps were placed by the first reading, so they hold only for the same entries.
                    let is_same = self.entries_read == self.entries + 1;
                    return if is_same { Ok(end) } else { Err(changed()) };
                }
            };
            let trace::Event { time_ns, cpu, tid, format, comm, .. } = entry;
            let Some(&Some(index)) = self.indices.get(format) else { continue };
            if let Some(name) = comm.filter(|_| tid != 0)
                && self.names.get(&tid).is_none_or(|known| known != name)
            {
                self.names.insert(tid, name.to_vec());
                sink.side_band(time_ns, &naming(&self.metadata, tid, name));
            }
            self.payload.clear();
            self.payload.extend_from_slice(entry.payload);
            self.callchain.clear();
            if let Some(stacks) = self.stacks {
                self.reader.take_following(|next| stacks.read(next, &mut self.callchain));
            }
            self.time_ns = self.time_ns.max(time_ns);
            let pid = self.metadata.process_of(tid).unwrap_or(tid);
            if let Some((_, child)) = self.fork.filter(|fork| fork.0 == format) {
                let child = child.read(&self.payload) as i32;
                // It has its parent's name until an event gives its own.
                self.names.remove(&child);
                let fork = SideBand::Fork {
                    pid: self.metadata.process_of(child).unwrap_or(child) as u32,
                    tid: child as u32,
                    parent_pid: pid as u32,
                    parent_tid: tid as u32,
                };
                sink.side_band(time_ns, &fork);
            }
            let mut event = Event::new(index, time_ns, cpu, pid as u32, tid as u32, &self.payload);
            (event.privilege, event.callchain) = (Privilege::Kernel, Words::new(&self.callchain));
            event.ip = event.callchain.get(1).unwrap_or(0);
            if sink.event(&event).is_break() {
                break;
            }
        }
        Ok(Progress::Until(self.time_ns))
    }
}

fn changed() -> Error {
    Error::input("it changed while it was read; wait until it is complete, or read a copy")
}

fn naming<'a>(metadata: &Metadata, tid: i32, name: &'a [u8]) -> SideBand<'a> {
    let pid = metadata.process_of(tid).unwrap_or(tid) as u32;
    SideBand::Name { pid, tid: tid as u32, name, exec: false }
}

fn describe(metadata: &Metadata) -> Description {
    let mut description = Description {
        notices: metadata
            .warnings()
            .iter()
            .map(|text| Notice::new("input_damaged", text))
            .collect(),
        ..Default::default()
    };
    description.printk_formats = metadata.printk_formats().to_vec();
    let origin = &mut description.catalog.origin;
    if let [_system, host, release, .., arch] =
        metadata.uname().unwrap_or_default().split_whitespace().collect::<Vec<_>>()[..]
    {
        (origin.hostname, origin.kernel_release, origin.arch) =
            (host.into(), release.into(), arch.into());
        let facts = [("hostname", host), ("os release", release), ("arch", arch)];
        description.facts.extend(facts.map(|(name, value)| (name, value.into())));
    }
    origin.lacks_processes =
        metadata.task_names().all(|(tid, _)| metadata.process_of(tid).is_none());
    origin.online_cpus = (0..metadata.cpus().min(16_384)).collect();
    origin.kallsyms = (!metadata.kallsyms().is_empty()).then(|| metadata.kallsyms().into());
    description.facts.push(("nrcpus online", metadata.cpus().to_string()));
    if let Some(buffer) = metadata.buffers().iter().find(|buffer| !buffer.counts_nanoseconds()) {
        let clock = &buffer.clock;
        description.notices.push(Notice::new("clock_in_ticks", format!(
            "the trace's clock is {clock}, so what is shown as nanoseconds is that clock's ticks"
        )));
    }
    description
}
