//! An object whose programs run on uprobes, and the ring that they write to. `programs/uprobe.h` is the other side.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya::programs::{Program, ProgramError};

use super::companion::with_locked_memory;
use super::loader::{Settings, refused};
use super::maps::RawMap;
use crate::{Error, Result};

/// A drain ends this many records after those that were there when it began.
const MAX_FURTHER_RECORDS: u64 = 1 << 12;
const PAUSE: Duration = Duration::from_micros(100);
const MAX_PAUSES: u32 = 10_000;

/// A hash map whose entries are looked up one at a time.
pub(super) type Table<const N: usize> = HashMap<MapData, u64, [u64; N]>;

/// What the programs have counted since a drain last looked.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    /// The records that had no room.
    pub(super) lost: u64,
    pub(super) own: [u64; 2],
}

pub(super) struct Uprobes {
    object: Ebpf,
    ring: RingBuf<MapData>,
    tallies: Array<MapData, [u64; 4]>,
    tallied: [u64; 4],
    received: u64,
}

impl std::fmt::Debug for Uprobes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Uprobes").finish_non_exhaustive()
    }
}

impl Uprobes {
    pub(super) fn open(object: &[u8], settings: &Settings) -> Result<Self> {
        let mut object = with_locked_memory(|| settings.open(object))?;
        let ring = object.take_map("ring").and_then(|map| RingBuf::try_from(map).ok());
        let tallies = object.take_map("tallies").and_then(|map| Array::try_from(map).ok());
        let (ring, tallies) =
            ring.zip(tallies).ok_or_else(|| Error::input("cannot map the eBPF ring buffer"))?;
        Ok(Self { object, ring, tallies, tallied: [0; 4], received: 0 })
    }

    pub(super) fn load(&mut self, name: &str) -> Result<OwnedFd> {
        let program = self.object.program_mut(name);
        let load = || {
            let program = program.ok_or(ProgramError::UnexpectedProgramType)?;
            match &mut *program {
                Program::KProbe(program) => program.load()?,
                Program::UProbe(program) => program.load()?,
                _ => return Err(ProgramError::UnexpectedProgramType),
            }
            program.fd()?.as_fd().try_clone_to_owned().map_err(ProgramError::from)
        };
        with_locked_memory(load)
            .map_err(|cause| refused(&format!("load the eBPF program {name}"), &cause))
    }

    pub(super) fn take_map(&mut self, name: &str) -> Result<RawMap> {
        RawMap::new(self.object.take_map(name))
    }

    pub(super) fn take_table<const N: usize>(&mut self, name: &str) -> Result<Table<N>> {
        let table = self.object.take_map(name).and_then(|map| HashMap::try_from(map).ok());
        table.ok_or_else(|| Error::input(format!("the eBPF object has no table {name}")))
    }

    /// Hands over at least every record that was complete when it was called. One whose writer has lost its CPU
    /// holds up those behind it, so that is waited for.
    pub(super) fn drain(&mut self, mut each: impl FnMut(&[u8])) -> Tally {
        let now = self.tallies.get(&0, 0).unwrap_or(self.tallied);
        let [_, lost, first, second] = [0, 1, 2, 3].map(|at| now[at] - self.tallied[at]);
        self.tallied = now;
        for _ in 0..MAX_PAUSES {
            while self.received < now[0] + MAX_FURTHER_RECORDS
                && let Some(record) = self.ring.next()
            {
                each(&record);
                self.received += 1;
            }
            if self.received >= now[0] {
                break;
            }
            std::thread::sleep(PAUSE);
        }
        Tally { lost, own: [first, second] }
    }
}
