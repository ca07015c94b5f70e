//! The kernel's own list of the target's tasks, which it keeps up through forks and exits.
//!
//! With it an event that is open on whole CPUs drops other tasks' samples before any stack is copied, and only the
//! target's execs wake us. The programs hang on raw tracepoints, which hide nothing from other tracers.

#![allow(unsafe_code)]

mod code;
mod feeder;
mod junction;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::code::{EVERYONE, PROCESS, Setting};
pub(crate) use self::feeder::Feeder;
pub(crate) use self::junction::Junction;
use super::descriptor::Descriptor;
use super::watched::Watched;
use crate::request::Program;
use crate::{CpuSet, Origin};

/// Past this many living descendants, the gate lets every task's samples through.
const MAX_TASKS: u32 = 1 << 15;

const MAP_CREATE: u32 = 0;
const MAP_UPDATE: u32 = 2;
const PROGRAM_LOAD: u32 = 5;
const RAW_TRACEPOINT_OPEN: u32 = 17;
const HASH_MAP: u32 = 1;
const EVENT_MAP: u32 = 4;
const EVENT_PROGRAM: u32 = 7;
const TRACEPOINT_PROGRAM: u32 = 17;

/// What an alarm's sample holds: a member is taking a new name, or has come to the end of an exec.
pub(super) const RENAMING: u8 = 1;
pub(super) const STARTED: u8 = 2;

/// `attr` is `union bpf_attr`, on a little-endian machine.
///
/// # Safety
/// Each address in it must be valid for what `command` reads or writes there.
pub(crate) unsafe fn bpf(command: u32, attr: &mut [u64]) -> io::Result<RawFd> {
    // SAFETY: the kernel keeps within the size given, and the caller answers for the addresses.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), size_of_val(attr)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as RawFd) }
}

/// # Safety
/// As for [`bpf`], and `command` must be one that gives a descriptor.
unsafe fn create(command: u32, attr: &mut [u64]) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor is new, and nothing else owns it.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn halves(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// A map whose keys and values have `bytes` bytes, which is at most 8.
fn create_map(kind: u32, bytes: u32, entries: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attr holds no address.
    unsafe { create(MAP_CREATE, &mut [halves(kind, bytes), halves(bytes, entries)]) }
}

fn put(map: &OwnedFd, key: u64, value: u64) -> io::Result<()> {
    let mut attr = [map.as_raw_fd() as u64, &raw const key as u64, &raw const value as u64, 0];
    // SAFETY: no map here has a key or value of more than a word.
    unsafe { bpf(MAP_UPDATE, &mut attr) }.map(drop)
}

fn load(kind: u32, code: &[u64]) -> io::Result<OwnedFd> {
    let (length, licence) = (halves(kind, code.len() as u32), c"Dual MIT/GPL".as_ptr());
    let name = [*b"perfscop", *b"e_gate\0\0"].map(u64::from_ne_bytes);
    let mut attr = [length, code.as_ptr() as u64, licence as u64, 0, 0, 0, name[0], name[1]];
    // SAFETY: the kernel reads that many instructions, and a string.
    unsafe { create(PROGRAM_LOAD, &mut attr) }
}

/// The program runs until the result is closed.
fn hook(tracepoint: &CStr, code: &[u64]) -> io::Result<OwnedFd> {
    let program = load(TRACEPOINT_PROGRAM, code)?;
    let mut attr = [tracepoint.as_ptr() as u64, program.as_raw_fd() as u64];
    // SAFETY: the kernel reads a string.
    unsafe { create(RAW_TRACEPOINT_OPEN, &mut attr) }
}

/// Before Linux 5.11, maps and programs count against the limit on locked memory, even for root.
fn with_room<T>(make: impl Fn() -> io::Result<T>) -> Option<T> {
    make().ok().or_else(|| {
        let usual = getrlimit(Resource::Memlock);
        setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }).ok()?;
        let made = make();
        let _ = setrlimit(Resource::Memlock, usual);
        made.ok()
    })
}

#[derive(Debug)]
pub(super) struct Gate {
    table: OwnedFd,
    setting: Setting,
    _hooks: [OwnedFd; 2],
}

impl Gate {
    /// `None` without the privilege, before Linux 4.17, or where the programs could not tell the target by its ids.
    pub(super) fn open(watched: &Watched) -> Option<Arc<Self>> {
        let namespace_of = |task: &dyn std::fmt::Display| {
            let about = rustix::fs::stat(format!("/proc/{task}/ns/pid")).ok()?;
            Some((about.st_dev, about.st_ino))
        };
        let mut namespace = None;
        if Origin::this_machine().ok()?.in_pid_namespace {
            namespace = Some(namespace_of(&"self")?);
            let mut named = watched.target.pids.iter().chain(&watched.target.tids);
            named.all(|task| namespace_of(task) == namespace).then_some(())?;
        }
        let gate = with_room(|| {
            let table = create_map(HASH_MAP, 8, MAX_TASKS)?;
            put(&table, EVERYONE as u64, 0)?;
            let setting = Setting { table: table.as_raw_fd(), namespace };
            let on_free = hook(c"sched_process_free", &setting.on_free())?;
            let on_fork = hook(c"sched_process_fork", &setting.on_fork())?;
            Ok(Self { table, setting, _hooks: [on_fork, on_free] })
        })?;
        // A process that is born while its parent is being entered shows in the second list.
        for _ in 0..2 {
            let pids = watched.processes().into_iter().map(|pid| pid + PROCESS as u32);
            let mut keys = pids.chain(watched.target.tids.iter().copied());
            keys.try_for_each(|key| put(&gate.table, key.into(), 1)).ok()?;
        }
        Some(Arc::new(gate))
    }

    /// A program for any event but a tracepoint. It works for as long as the gate lives.
    pub(super) fn filter(&self, junction: Option<&Junction>) -> Option<Program> {
        with_room(|| load(EVENT_PROGRAM, &self.setting.filter(junction.map(Junction::slot))))
            .map(|program| Program { code: Arc::new(program), junction: None })
    }

    pub(super) fn alarms(self: Arc<Self>) -> Option<Alarms> {
        let cpus = CpuSet::listed("possible")?.iter().last()? + 1;
        with_room(|| {
            let events = create_map(EVENT_MAP, 4, cpus)?;
            let alarm = |word| self.setting.alarm(events.as_raw_fd(), word);
            let early = hook(c"task_rename", &alarm(RENAMING))?;
            let late = hook(c"sched_process_exec", &alarm(STARTED))?;
            Ok(Alarms { events, _hooks: [early, late], _gate: Arc::clone(&self) })
        })
    }
}

/// Samples that the target's execs write.
#[derive(Debug)]
pub(super) struct Alarms {
    events: OwnedFd,
    _hooks: [OwnedFd; 2],
    _gate: Arc<Gate>,
}

impl Alarms {
    /// `PERF_COUNT_SW_BPF_OUTPUT`.
    pub(super) const EVENT: u64 = 10;

    /// Sends those of `cpu` to an [`Self::EVENT`] that is open there.
    pub(super) fn connect(&self, cpu: u32, event: &Descriptor) -> io::Result<()> {
        put(&self.events, cpu.into(), event.as_fd().as_raw_fd() as u64)
    }
}
