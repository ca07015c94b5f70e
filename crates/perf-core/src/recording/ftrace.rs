//! What ftrace recorded, trace.dat or text, as perf events.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use perfscope_tracefs::EventFormat;
use perfscope_tracefs::recording::{self as trace, Entry, Metadata, Missed, Reader};
use rustc_hash::FxHashMap;

use crate::attr::sample;
use crate::perf_data::Description;
use crate::{CatalogEvent, Error, Event, Loss, Privilege, Progress, Result, SideBand, Sink, Words};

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
    last_on_cpu: FxHashMap<u32, u64>,
    payload: Vec<u8>,
    callchain: Vec<u8>,
    time_ns: u64,
    entries: u64,
    entries_read: u64,
    lost: u64,
    uncounted_gaps: u64,
    ended: bool,
}

impl Adapter {
    /// Reads the file once beforehand, as only its entries say which events were recorded.
    pub(super) fn open(file: &File) -> Result<(Self, Description)> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let mut survey = Reader::open(&path)?;
        let metadata = Arc::clone(survey.metadata());
        let formats = metadata.formats();
        let stacks = StackFormat::find(formats);
        let (mut occurs, mut has_stack) = (vec![false; formats.len()], vec![false; formats.len()]);
        let (mut entries, mut scratch) = (0, Vec::new());
        while let Ok(Some(entry)) = survey.next_entry() {
            entries += 1;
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
        let adapter = Self {
            reader: Reader::open(&path)?,
            stacks: stacks.filter(|_| has_stack.contains(&true)),
            metadata,
            indices,
            names: FxHashMap::default(),
            last_on_cpu: FxHashMap::default(),
            payload: Vec::new(),
            callchain: Vec::new(),
            time_ns: 0,
            entries,
            entries_read: 0,
            lost: 0,
            uncounted_gaps: 0,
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
            self.entries_read += 1;
            let entry = match self.reader.next_entry() {
                Ok(Some(Entry::Event(entry))) => entry,
                Ok(Some(Entry::Missed(missed))) => {
                    self.deliver_gap(missed, sink);
                    continue;
                }
                Ok(Some(_)) => continue,
                end => {
                    let end = end.map(|_| Progress::Ended(self.time_ns));
                    self.conclude(sink);
                    return Ok(end?);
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
            self.last_on_cpu.insert(cpu, time_ns);
            let pid = self.metadata.process_of(tid).unwrap_or(tid);
            let mut event = Event::new(index, time_ns, cpu, pid as u32, tid as u32, &self.payload);
            (event.privilege, event.callchain) = (Privilege::Kernel, Words::new(&self.callchain));
            event.ip = event.callchain.get(1).unwrap_or(0);
            if sink.event(&event).is_break() {
                break;
            }
        }
        Ok(Progress::Until(self.time_ns))
    }

    fn deliver_gap(&mut self, missed: Missed, sink: &mut dyn Sink) {
        let start_ns = self.last_on_cpu.get(&missed.cpu).copied().unwrap_or(missed.time_ns);
        self.lost = self.lost.saturating_add(missed.count.unwrap_or(0));
        self.uncounted_gaps += u64::from(missed.count.is_none());
        sink.lost(&Loss::new(start_ns, missed.time_ns, missed.cpu, missed.count.unwrap_or(0)));
    }

    fn conclude(&mut self, sink: &mut dyn Sink) {
        self.ended = true;
        match self.metadata.lost().map(|total| total.saturating_sub(self.lost)) {
            Some(count @ 1..) => {
                sink.lost(&Loss::new(self.time_ns, self.time_ns, Event::UNKNOWN, count));
            }
            _ if self.uncounted_gaps > 0 => sink.notice(&format!(
                "the trace has gaps whose lost events were not counted: {}",
                self.uncounted_gaps
            )),
            _ => {}
        }
    }
}

fn naming<'a>(metadata: &Metadata, tid: i32, name: &'a [u8]) -> SideBand<'a> {
    let pid = metadata.process_of(tid).unwrap_or(tid) as u32;
    SideBand::Name { pid, tid: tid as u32, name, exec: false }
}

fn describe(metadata: &Metadata) -> Description {
    let mut description =
        Description { notices: metadata.warnings().to_vec(), ..Default::default() };
    let origin = &mut description.catalog.origin;
    if let [_system, host, release, .., arch] =
        metadata.uname().unwrap_or_default().split_whitespace().collect::<Vec<_>>()[..]
    {
        (origin.hostname, origin.kernel_release, origin.arch) =
            (host.into(), release.into(), arch.into());
        let facts = [("hostname", host), ("os release", release), ("arch", arch)];
        description.facts.extend(facts.map(|(name, value)| (name, value.into())));
    }
    origin.online_cpus = (0..metadata.cpus().min(16_384)).collect();
    origin.kallsyms = (!metadata.kallsyms().is_empty()).then(|| metadata.kallsyms().into());
    description.facts.push(("nrcpus online", metadata.cpus().to_string()));
    if let Some(buffer) = metadata.buffers().iter().find(|buffer| !buffer.counts_nanoseconds()) {
        let clock = &buffer.clock;
        description.notices.push(format!(
            "the trace's clock is {clock}, so what is shown as nanoseconds is that clock's ticks"
        ));
    }
    description
}
