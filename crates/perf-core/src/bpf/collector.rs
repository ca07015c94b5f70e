//! The programs of one summary, attached, and the maps that they fill.

use std::io::Read;
use std::os::fd::AsFd;

use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use aya::programs::{Iter, Program, ProgramError};

use super::Summary;
use super::layout::split_record;
use super::loader::{Settings, kernel_types, refused};
use super::maps::{RawMap, times_skipped};
use crate::live::watched::Watched;
use crate::{CatalogEvent, Error, ErrorKind, Result, Target};

const RECORD_BYTES: u32 = 4 << 20;
const LEAST_ENTRIES: u32 = 1 << 15;

/// The states of the window in which the programs count.
const OPEN: u64 = 2;
const CLOSED: u64 = 3;
const BEFORE: u64 = 1;

/// What the programs have had no room for, or have missed, since the start.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Shortfall {
    pub(super) tasks: u64,
    pub(super) pairs: u64,
    pub(super) records: u64,
    pub(super) skipped: u64,
}

pub(super) struct Collector {
    object: Ebpf,
    window: RawMap,
    counts: RawMap,
    named: RawMap,
    tasks: RawMap,
    filling: RawMap,
    /// The first is being filled.
    cells: [RawMap; 2],
    records: RingBuf<MapData>,
    pub(super) entries: u32,
    cells_taken: u64,
}

impl Collector {
    /// Loads and attaches the programs, which follow no task yet and count nothing.
    pub(super) fn new(
        summary: &Summary,
        mut settings: Settings,
        target: &Target,
        events: &[CatalogEvent],
    ) -> Result<Self> {
        let roomy = LEAST_ENTRIES.max(threads_on_machine().saturating_mul(2));
        let entries = summary.entries.unwrap_or(roomy).max(1);
        summary.configure(&mut settings, target, events)?;
        ["tasks", "cells_0", "cells_1"].into_iter().for_each(|map| settings.size(map, entries));
        settings.size("named", roomy);
        settings.size("records", RECORD_BYTES);

        let (bytes, programs) = summary.programs();
        let (mut object, types) = (settings.open(bytes)?, kernel_types()?);
        for &name in ["task_newtask", "sched_process_exec"].iter().chain(programs).chain(&["seed"])
        {
            let attached = match object.program_mut(name) {
                Some(Program::BtfTracePoint(program)) => {
                    program.load(name, &types).and_then(|()| program.attach()).map(drop)
                }
                Some(Program::RawTracePoint(program)) => {
                    program.load().and_then(|()| program.attach(name)).map(drop)
                }
                Some(Program::TracePoint(program)) => {
                    program.load().and_then(|()| program.attach("kvm", name)).map(drop)
                }
                Some(Program::Iter(program)) => program.load("task", &types),
                _ => Err(ProgramError::UnexpectedProgramType),
            };
            attached.map_err(|cause| refused(&format!("run the eBPF program {name}"), &cause))?;
        }
        let records = object.take_map("records").and_then(|map| RingBuf::try_from(map).ok());
        let mut take = |name| RawMap::new(object.take_map(name));
        let collector = Self {
            window: take(".data")?,
            counts: take(".bss")?,
            named: take("named")?,
            tasks: take("tasks")?,
            filling: take("filling")?,
            cells: [take("cells_0")?, take("cells_1")?],
            records: records.ok_or_else(|| Error::input("cannot map the eBPF ring buffer"))?,
            object,
            entries,
            cells_taken: 0,
        };
        collector.filling.put(0, &[collector.cells[0].descriptor().into()])?;
        Ok(collector)
    }

    /// Finds the target's tasks in the kernel. From then on the programs follow their forks.
    pub(super) fn follow(&mut self, target: &Target, threads: &[u32]) -> Result<()> {
        const PROCESS: u64 = 1 << 62;
        const CGROUP: u64 = 1 << 63;
        let mut names: Vec<u64> = threads.iter().map(|&tid| tid.into()).collect();
        names.extend(target.pids.iter().map(|&pid| PROCESS | u64::from(pid)));
        let cgroups = Target { cgroups: target.cgroups.clone(), ..Target::machine() };
        for cgroup in Watched::new(cgroups)?.cgroups {
            let folder = rustix::fs::fstat(&cgroup.folder);
            names.push(CGROUP | folder.map_err(|cause| Error::io("find a cgroup", cause))?.st_ino);
        }
        names.iter().try_for_each(|&name| self.named.put(name, &[1]))?;
        self.seed().map_err(|cause| refused("find the target's tasks with eBPF", &*cause))?;
        if self.shortfall()?.tasks > 0 {
            let (entries, threads) = (self.entries, threads.len());
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "eBPF has room for {entries} threads and the target has {threads}; raise --bpf-entries"
                ),
            ));
        }
        Ok(())
    }

    fn seed(&mut self) -> Result<(), Box<dyn std::error::Error>> {
        let program: &mut Iter = self.object.program_mut("seed").ok_or("no program")?.try_into()?;
        let link = program.attach()?;
        let mut pass = program.take_link(link)?.into_file()?;
        // The kernel pauses after each million tasks that have written nothing.
        while let Err(cause) = pass.read(&mut [0; 8]) {
            if !matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) {
                return Err(cause.into());
            }
        }
        Ok(())
    }

    pub(super) fn open_window(&self, start_ns: u64, end_ns: u64) -> Result<()> {
        // The write is not atomic, so the times are in place before the state changes.
        [BEFORE, OPEN]
            .into_iter()
            .try_for_each(|state| self.window.put(0, &[state, start_ns, end_ns]))
    }

    pub(super) fn close_window(&self, start_ns: u64, end_ns: u64) -> Result<()> {
        self.window.put(0, &[CLOSED, start_ns, end_ns])
    }

    /// Calls `each` with the kind, time and other words of every record that has been sent.
    pub(super) fn take_records(&mut self, mut each: impl FnMut(u64, u64, Vec<u64>)) {
        // With a limit, programs that write as fast as this reads cannot keep it here.
        for _ in 0..RECORD_BYTES / 128 {
            let Some(record) = self.records.next() else { return };
            split_record(&record).into_iter().for_each(|(kind, time, rest)| each(kind, time, rest));
        }
    }

    /// Takes every sum. It waits until no program can be adding to them, which takes some milliseconds.
    pub(super) fn take_cells(&mut self) -> Result<Vec<Vec<u64>>> {
        self.cells.swap(0, 1);
        self.filling.put(0, &[self.cells[0].descriptor().into()])?;
        let mut cells = Vec::new();
        self.cells[1].read(true, |_, cell| cells.push(cell.to_vec()))?;
        self.cells_taken += cells.len() as u64;
        Ok(cells)
    }

    pub(super) fn is_filling(&self) -> Result<bool> {
        Ok(self.counts()?[0].saturating_sub(self.cells_taken) > u64::from(self.entries / 4))
    }

    pub(super) fn each_task(&self, mut each: impl FnMut(&[u64])) -> Result<()> {
        self.tasks.read(false, |_, task| each(task))
    }

    fn counts(&self) -> Result<[u64; 4]> {
        let mut counts = [0; 4];
        self.counts.read(false, |_, words| counts.copy_from_slice(words))?;
        Ok(counts)
    }

    pub(super) fn shortfall(&self) -> Result<Shortfall> {
        let [_, tasks, pairs, records] = self.counts()?;
        let loaded = self.object.programs().filter_map(|(_, program)| program.fd().ok());
        let skipped = loaded.map(|program| times_skipped(program.as_fd())).sum();
        Ok(Shortfall { tasks, pairs, records, skipped })
    }
}

/// The fourth field of `/proc/loadavg` is the runnable threads, a slash, and all threads.
fn threads_on_machine() -> u32 {
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    load.split(['/', ' ']).nth(4).and_then(|count| count.parse().ok()).unwrap_or(0)
}
