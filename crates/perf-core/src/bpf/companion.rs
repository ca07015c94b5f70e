//! Programs that run at the same moments as a source's events, and send records of their own.

use std::io::{self, Read};
use std::os::fd::AsFd;

use aya::Ebpf;
use aya::maps::{Array, HashMap, Map, MapData, RingBuf};
use aya::programs::{Iter, Program, ProgramError, RawTracePointRunOptions, TestRun};
use rustc_hash::FxHashMap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Relay;
use super::loader::{Settings, kernel_types, refused};
use crate::attr::{flag, pmu};
use crate::live::descriptor::{Descriptor, Place};
use crate::{Attr, CatalogEvent, Error, Result};

/// The kind of program that can run with an event.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Hook {
    /// A `perf_event` program, behind a [`Relay`]. It runs before the sample is written.
    Sample,
    /// A `raw_tracepoint` program. It runs after the sample is written, if it was attached after the event was opened.
    /// The other kind would make the kernel drop, for every tracer, the events that interrupt any eBPF program.
    Tracepoint,
    /// A `tracepoint` program, before the sample. It must return 1.
    SystemCall,
    /// A `kprobe` program, for uprobes too, before the sample. It must return 1.
    Probe,
}

impl Hook {
    /// The kind that suits an event.
    pub fn of(event: &CatalogEvent) -> Self {
        if event.feeder.is_some() {
            return Self::Tracepoint;
        }
        let Some(format) = &event.format else { return Self::Sample };
        if format.fields().iter().take(8).any(|field| field.name().starts_with("__probe_")) {
            Self::Probe
        } else if format.system() == "syscalls" {
            Self::SystemCall
        } else {
            Self::Tracepoint
        }
    }
}

/// A loaded object with a ring buffer named `ring`. Dropping it detaches its programs.
pub struct Companion {
    object: Ebpf,
    ring: RingBuf<MapData>,
    /// By tracepoint, with the descriptor that holds its program if it takes one.
    attached: FxHashMap<u64, Option<Descriptor>>,
}

impl std::fmt::Debug for Companion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Companion").finish_non_exhaustive()
    }
}

impl Companion {
    /// Makes its maps, with these values for its constants. Each program is loaded when it is first attached.
    pub fn load(object: &[u8], constants: &[(&'static str, u64)], ring_bytes: u32) -> Result<Self> {
        let mut settings = Settings::new()?;
        constants.iter().for_each(|&(name, value)| settings.set(name, value));
        settings.size("ring", ring_bytes);
        let mut object = with_locked_memory(|| settings.open(object))?;
        let ring = object.take_map("ring").and_then(|map| RingBuf::try_from(map).ok());
        let ring = ring.ok_or_else(|| lacks("ring"))?;
        Ok(Self { object, ring, attached: FxHashMap::default() })
    }

    /// Runs a program wherever `relay` is: at each sample of its events, or at each sleep that is summed.
    pub fn follow(&mut self, relay: &Relay, program: &str) -> Result<()> {
        if let Some(Map::PerCpuArray(digest)) = self.object.map("digest") {
            relay.share(digest.fd().as_fd())?;
        }
        let descriptor = loaded(&mut self.object, program)?.fd().map_err(failed)?;
        relay.lead_to(descriptor.as_fd())
    }

    /// Runs a program of the event's [`Hook`] each time that its tracepoint fires, in any task.
    pub fn attach(&mut self, event: &CatalogEvent, program: &str) -> Result<()> {
        if let Some(feeder) = &event.feeder {
            let program = loaded(&mut self.object, program)?.fd().map_err(failed)?;
            let outcome = feeder.lead_to(program.as_fd());
            return outcome.map_err(|cause| Error::io("attach an eBPF program", cause));
        }
        if self.attached.contains_key(&event.attr.config) {
            return Ok(());
        }
        let holder = match (loaded(&mut self.object, program)?, &event.format) {
            (Program::RawTracePoint(program), Some(format)) => {
                program.attach(format.name()).map(|_| None).map_err(failed)?
            }
            (program, _) => {
                let mut attr = Attr::new(pmu::TRACEPOINT, event.attr.config);
                attr.flags = flag::DISABLED;
                let program = program.fd().map_err(failed)?;
                let holder = Descriptor::open(&attr, Place::THIS_THREAD, None)
                    .and_then(|holder| holder.set_program(program).map(|()| holder));
                Some(holder.map_err(|cause| Error::io("attach an eBPF program", cause))?)
            }
        };
        self.attached.insert(event.attr.config, holder);
        Ok(())
    }

    /// Runs a `raw_tracepoint` program once, in this thread.
    pub fn run(&mut self, program: &str) -> Result<()> {
        let Program::RawTracePoint(found) = loaded(&mut self.object, program)? else {
            return Err(lacks(program));
        };
        let outcome = found.test_run(RawTracePointRunOptions::new());
        outcome.map(drop).map_err(|cause| refused("run an eBPF program", &cause))
    }

    /// Runs an `iter/task` program on each thread of our pid namespace, and gives what it wrote.
    pub fn visit_tasks(&mut self, program: &str) -> Result<Vec<u8>> {
        let found = self.object.program_mut(program).ok_or_else(|| lacks(program))?;
        let iterator: &mut Iter = found.try_into().map_err(failed)?;
        if iterator.fd().is_err() {
            let types = kernel_types()?;
            with_locked_memory(|| iterator.load("task", &types)).map_err(failed)?;
        }
        iterate(iterator).map_err(|cause| refused("list threads with eBPF", &*cause))
    }

    /// Sets an entry of a hash map whose keys are words, or of an array.
    pub fn put<const N: usize>(&mut self, map: &str, key: u64, value: [u64; N]) -> Result<()> {
        let outcome = match self.object.map_mut(map).ok_or_else(|| lacks(map))? {
            map @ Map::Array(_) => {
                Array::<_, [u64; N]>::try_from(map).and_then(|mut it| it.set(key as u32, value, 0))
            }
            map => HashMap::<_, u64, [u64; N]>::try_from(map)
                .and_then(|mut it| it.insert(key, value, 0)),
        };
        outcome.map_err(|cause| refused("add to an eBPF map", &cause))
    }

    /// An entry of an array.
    pub fn get<const N: usize>(&self, map: &str, index: u32) -> Option<[u64; N]> {
        Array::<_, [u64; N]>::try_from(self.object.map(map)?).ok()?.get(&index, 0).ok()
    }

    /// An entry of a hash map.
    pub fn find<const N: usize>(&self, map: &str, key: u64) -> Option<[u64; N]> {
        HashMap::<_, u64, [u64; N]>::try_from(self.object.map(map)?).ok()?.get(&key, 0).ok()
    }

    /// Removes an entry of a hash map, and gives it.
    pub fn remove<const N: usize>(&mut self, map: &str, key: u64) -> Option<[u64; N]> {
        let mut map = HashMap::<_, u64, [u64; N]>::try_from(self.object.map_mut(map)?).ok()?;
        map.get(&key, 0).ok().filter(|_| map.remove(&key).is_ok())
    }

    /// Hands over the ring's records, until it is empty or they have passed `max_bytes`. It returns their bytes.
    pub fn drain(&mut self, max_bytes: usize, mut each: impl FnMut(&[u8])) -> usize {
        let mut bytes = 0;
        while bytes < max_bytes
            && let Some(record) = self.ring.next()
        {
            each(&record);
            bytes += record.len();
        }
        bytes
    }
}

/// Makes one pass of a loaded iterator, and gives what it wrote.
pub(super) fn iterate(program: &mut Iter) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let link = program.attach()?;
    let (mut pass, mut written) = (program.take_link(link)?.into_file()?, Vec::new());
    // The kernel pauses after each million tasks that have written nothing.
    while let Err(cause) = pass.read_to_end(&mut written) {
        if cause.kind() != io::ErrorKind::WouldBlock {
            return Err(cause.into());
        }
    }
    Ok(written)
}

fn loaded<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    let program = object.program_mut(name).ok_or_else(|| lacks(name))?;
    if program.fd().is_err() {
        let outcome = with_locked_memory(|| match program {
            Program::PerfEvent(program) => program.load(),
            Program::RawTracePoint(program) => program.load(),
            Program::TracePoint(program) => program.load(),
            Program::KProbe(program) => program.load(),
            _ => Err(ProgramError::UnexpectedProgramType),
        });
        outcome.map_err(|cause| refused("load an eBPF program", &cause))?;
    }
    Ok(program)
}

fn lacks(name: &str) -> Error {
    Error::input(format!("the eBPF object has nothing named {name}"))
}

fn failed(cause: ProgramError) -> Error {
    refused("attach an eBPF program", &cause)
}

/// Before Linux 5.11, maps and programs count against `ulimit -l`, even for root.
pub(super) fn with_locked_memory<T>(load: impl FnOnce() -> T) -> T {
    let before = getrlimit(Resource::Memlock);
    let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
    let loaded = load();
    let _ = setrlimit(Resource::Memlock, before);
    loaded
}
