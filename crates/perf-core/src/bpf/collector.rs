//! The programs of one summary, attached, and the maps that they fill.

use std::os::fd::AsFd;
use std::sync::Arc;

use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use aya::programs::{Iter, Program, ProgramError};

use super::companion::iterate;
use super::layout::split_record;
use super::loader::{Settings, kernel_types, refused};
use super::maps::{RawMap, times_skipped};
use super::{Relay, Summary};
use crate::live::cgroup::Cgroup;
use crate::live::wiring::CgroupHook;
use crate::{CatalogEvent, Error, ErrorKind, Result, Target};

const RECORD_BYTES: u32 = 4 << 20;
const MOST_SEATS: u32 = 2048;
const LEAST_ENTRIES: u32 = 1 << 15;

/// What is added to a pid and to a cgroup's inode in the table of names.
const PROCESS: u64 = 1 << 62;
const CGROUP: u64 = 1 << 63;

/// The states of the window in which the programs count.
pub(super) const OPEN: u64 = 2;
pub(super) const CLOSED: u64 = 3;
pub(super) const BEFORE: u64 = 1;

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
    named: Arc<RawMap>,
    tasks: RawMap,
    task_seats: RawMap,
    cells: [RawMap; 2],
    cell_seats: RawMap,
    fence: RawMap,
    fence_post: RawMap,
    /// The state, the start, the end, and the side of the sums that is being filled.
    window_words: [u64; 4],
    records: RingBuf<MapData>,
    pub(super) entries: u32,
    pub(super) relay: Option<Relay>,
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
        let roomy = room_for_threads();
        let entries = summary.entries.unwrap_or(roomy).max(1);
        summary.configure(&mut settings, target, events)?;
        ["tasks", "cells_0", "cells_1"].into_iter().for_each(|map| settings.size(map, entries));
        let seats = (entries / 16).clamp(1, MOST_SEATS).next_power_of_two();
        settings.set("seat_mask", seats - 1);
        settings.size("task_seats", seats);
        settings.size("cell_seats", 2 * seats);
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
                Some(Program::RawTracePoint(program)) => program
                    .load()
                    .and_then(|()| program.attach(name.trim_start_matches("before_")))
                    .map(drop),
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
        let relay = match summary.takes_user_frames() {
            true => Some(Relay::of_sleeps(take("walker")?, take("digests")?)),
            false => None,
        };
        Ok(Self {
            relay,
            window: take(".data")?,
            counts: take(".bss")?,
            named: Arc::new(take("named")?),
            tasks: take("tasks")?,
            task_seats: take("task_seats")?,
            cell_seats: take("cell_seats")?,
            fence: take("fence")?,
            fence_post: take("fence_post")?,
            window_words: [BEFORE, 0, 0, 0],
            cells: [take("cells_0")?, take("cells_1")?],
            records: records.ok_or_else(|| Error::input("cannot map the eBPF ring buffer"))?,
            object,
            entries,
            cells_taken: 0,
        })
    }

    /// Keeps the programs' list of cgroups up to date.
    pub(super) fn cgroup_hook(&self) -> CgroupHook {
        cgroup_hook(&self.named)
    }

    /// Finds the target's tasks in the kernel. From then on the programs follow their forks.
    pub(super) fn follow(
        &mut self,
        target: &Target,
        threads: &[u32],
        cgroups: &[Cgroup],
    ) -> Result<()> {
        name_target(&self.named, target, threads, cgroups)?;
        self.visit_tasks("seed")?;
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

    /// Runs an iterator's program on every task.
    pub(super) fn visit_tasks(&mut self, name: &str) -> Result<()> {
        visit(&mut self.object, name)
    }

    pub(super) fn open_window(&mut self, start_ns: u64, end_ns: u64) -> Result<()> {
        // A write is not atomic, so the times are in place before the state changes.
        self.window_words[1..3].copy_from_slice(&[start_ns, end_ns]);
        self.set_state(BEFORE).and_then(|()| self.set_state(OPEN))
    }

    pub(super) fn close_window(&mut self) -> Result<()> {
        self.set_state(CLOSED)
    }

    fn set_state(&mut self, state: u64) -> Result<()> {
        self.window_words[0] = state;
        self.window.put(0, &self.window_words)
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
        let side = self.window_words[3];
        self.window_words[3] ^= 1;
        self.window.put(0, &self.window_words)?;
        self.fence.put(0, &[self.fence_post.descriptor().into()])?;
        let (mut cells, mut taken_seats, mut seat) = (Vec::new(), Vec::new(), 0);
        self.cells[side as usize].read(true, |cell| cells.push(cell.to_vec()))?;
        self.cells_taken += cells.len() as u64;
        self.cell_seats.read(false, |cell| {
            if seat % 2 == side && is_taken(cell) {
                cells.push(cell.to_vec());
                taken_seats.push(seat);
            }
            seat += 1;
        })?;
        let empty = vec![0; cells.first().map_or(0, Vec::len)];
        taken_seats.into_iter().try_for_each(|seat| self.cell_seats.put(seat, &empty))?;
        Ok(cells)
    }

    pub(super) fn is_filling(&self) -> Result<bool> {
        Ok(self.counts()?[0].saturating_sub(self.cells_taken) > u64::from(self.entries / 4))
    }

    pub(super) fn each_task(&self, mut each: impl FnMut(&[u64])) -> Result<()> {
        self.task_seats.read(false, |task| {
            if is_taken(task) {
                each(task);
            }
        })?;
        self.tasks.read(false, each)
    }

    fn counts(&self) -> Result<[u64; 4]> {
        let mut counts = [0; 4];
        self.counts.read(false, |words| counts.copy_from_slice(words))?;
        Ok(counts)
    }

    pub(super) fn shortfall(&self) -> Result<Shortfall> {
        let [_, tasks, pairs, records] = self.counts()?;
        let loaded = self.object.programs().filter_map(|(_, program)| program.fd().ok());
        let skipped = loaded.map(|program| times_skipped(program.as_fd())).sum();
        Ok(Shortfall { tasks, pairs, records, skipped })
    }
}

pub(super) fn cgroup_hook(named: &Arc<RawMap>) -> CgroupHook {
    let named = Arc::clone(named);
    CgroupHook(Arc::new(move |inode, is_there| match is_there {
        true => named.put(CGROUP | inode, &[1]),
        false => named.remove(CGROUP | inode),
    }))
}

pub(super) fn name_target(
    named: &RawMap,
    target: &Target,
    threads: &[u32],
    cgroups: &[Cgroup],
) -> Result<()> {
    let mut names: Vec<u64> = threads.iter().map(|&tid| tid.into()).collect();
    names.extend(target.pids.iter().map(|&pid| PROCESS | u64::from(pid)));
    names.extend(cgroups.iter().map(|cgroup| CGROUP | cgroup.inode));
    names.iter().try_for_each(|&name| named.put(name, &[1]))
}

pub(super) fn visit(object: &mut Ebpf, name: &str) -> Result<()> {
    let mut pass = || -> Result<(), Box<dyn std::error::Error>> {
        let program: &mut Iter = object.program_mut(name).ok_or("no program")?.try_into()?;
        iterate(program).map(drop)
    };
    pass().map_err(|cause| refused("find the target's tasks with eBPF", &*cause))
}

pub(super) fn room_for_threads() -> u32 {
    LEAST_ENTRIES.max(threads_on_machine().saturating_mul(2))
}

/// A task or a sum ends in its key.
fn is_taken(seat: &[u64]) -> bool {
    seat.last() != Some(&0)
}

fn threads_on_machine() -> u32 {
    perfscope_base::proc::read::<procfs::LoadAverage>("/proc/loadavg").map_or(0, |load| load.max)
}
