//! Opens events on a process whose threads come and go meanwhile, so that each thread has every event once.
//!
//! A newborn inherits what its parent has at that moment: all of the events, some or none. To open them on it
//! too could count it twice, and the kernel does not say what a task has. So each thread gets one mark before its
//! events and one after. A mark is inherited like them, and writes a record whenever its bearer comes to run.

use std::time::{Duration, Instant};

use perfscope_base::proc;
use procfs::process::Status;
use rustc_hash::{FxHashMap, FxHashSet};

use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::ring::Ring;
use super::roster::is_living;
use crate::attr::flag;
use crate::record::kind;
use crate::{CpuSet, Notice, Result};

const PAUSE: Duration = Duration::from_millis(2);
/// A newborn that has not left a CPU by now is taken to have been on one.
const FIRST_RUN: Duration = Duration::from_millis(500);
/// How long to go on, once each thread has been opened once.
const PATIENCE: Duration = Duration::from_secs(2);

/// What was opened on a process's threads.
pub(crate) struct Attached<G> {
    pub(crate) gear: Vec<G>,
    /// The threads at the end, in order.
    pub(crate) threads: Vec<u32>,
    /// Set if some thread may lack events, or have them twice.
    pub(crate) doubt: Option<Notice>,
}

/// `list` gives the threads, in order. `open` opens one thread's events, disabled; dropping what it gives takes them
/// from that thread and from all that have inherited them.
///
/// It is costly, and only for when a plain attempt has found the list changed.
pub(crate) fn among_births<G>(
    mut list: impl FnMut() -> Vec<u32>,
    mut open: impl FnMut(u32) -> Result<G>,
) -> Result<Attached<G>> {
    if let Some(attached) = Marks::new().and_then(|marks| marks.attach(&mut list, &mut open)) {
        return Ok(attached);
    }
    let gear = list().into_iter().map(open).collect::<Result<_>>()?;
    Ok(Attached { gear, threads: list(), doubt: Some(doubt()) })
}

/// Waits for the births that these threads are stalled in, so that a list that is made afterwards has the newborns.
///
/// A fork inherits the events early and enters `/proc` late. Between the two it waits whenever any task of the
/// machine changes its cgroup, which takes many milliseconds.
pub(crate) fn await_births(threads: impl Iterator<Item = u32>) {
    // `Some(None)` for a thread that runs, or could.
    let call_of = |tid: u32| {
        let text = std::fs::read_to_string(format!("/proc/{tid}/task/{tid}/syscall")).ok()?;
        Some(text.split(' ').next()?.parse::<libc::c_long>().ok())
    };
    let is_fork = |call| matches!(call, libc::SYS_clone | libc::SYS_clone3);
    let mut stalled: Vec<_> =
        threads.filter(|&tid| call_of(tid).flatten().is_some_and(is_fork)).collect();
    let began = Instant::now();
    while !stalled.is_empty() && began.elapsed() < FIRST_RUN {
        std::thread::sleep(PAUSE / 2);
        stalled.retain(|&tid| call_of(tid).is_some_and(|call| call.is_none_or(is_fork)));
    }
}

fn doubt() -> Notice {
    Notice::loss("threads_missed", "threads were born while attaching, and some may be missed")
}

struct Marks {
    features: Features,
    rings: Vec<(u32, Ring)>,
    /// By id: the thread that a mark was opened on, and whether it came after the events.
    origins: FxHashMap<u64, (u32, bool)>,
    /// For a task and the thread whose first mark it bears: whether it bears the last one too.
    heirs: FxHashMap<(u32, u32), bool>,
    had_loss: bool,
}

impl Marks {
    fn new() -> Option<Self> {
        let features = Features::probe();
        let ring = |cpu| {
            let place = Place { subject: Subject::ThisThread, cpu: Some(cpu) };
            let map = |pages| Ring::open(&features.silent(0), place, pages).ok()?.ok();
            Some((cpu, [512, 64, 8, 1].into_iter().find_map(map)?))
        };
        let rings = CpuSet::online().ok()?.iter().map(ring).collect::<Option<_>>()?;
        let (origins, heirs) = Default::default();
        Some(Self { features, rings, origins, heirs, had_loss: false })
    }

    /// `None` before Linux 4.3, or if descriptors run out.
    fn attach<G>(
        mut self,
        list: &mut impl FnMut() -> Vec<u32>,
        open: &mut impl FnMut(u32) -> Result<G>,
    ) -> Option<Attached<G>> {
        let (mut opened, mut bare) = (FxHashMap::default(), list());
        let (mut deadline, mut grace, mut clean_rounds, mut is_sure) = (None, PAUSE, 0, true);
        // A list of `/proc` can skip a thread when another exits, so one clean round is not enough.
        while clean_rounds < 2 {
            // The youngest is the likeliest to be gone soon.
            for tid in bare.drain(..).rev() {
                let (first, gear) = (self.mark(tid, false)?, open(tid).ok()?);
                opened.insert(tid, (gear, [first, self.mark(tid, true)?]));
                self.read();
            }
            if *deadline.get_or_insert_with(|| Instant::now() + PATIENCE) < Instant::now() {
                is_sure = false;
                break;
            }
            // A newborn with only some of the events does no harm if it is gone before they are enabled.
            self.wait(PAUSE, |_| false);
            self.wait(grace, |marks| marks.spoiled(is_living).is_empty());
            if clean_rounds > 0 {
                await_births(opened.keys().copied());
            }
            let mut others = list();
            others.retain(|tid| !opened.contains_key(tid));
            bare = self.unmarked(others.clone());
            is_sure &= bare.is_empty() || !self.had_loss;
            // One that was listed and is gone by now may have left its flaw to a child.
            let spoiled = self.spoiled(|tid| others.binary_search(&tid).is_ok());
            for root in &spoiled {
                opened.remove(root);
                self.origins.retain(|_, (of, _)| of != root);
                self.heirs.retain(|(_, of), _| of != root);
            }
            grace = if spoiled.is_empty() { grace } else { (grace * 2).min(PATIENCE / 8) };
            bare.extend(spoiled);
            clean_rounds = if bare.is_empty() { clean_rounds + 1 } else { 0 };
        }
        let gear = opened.into_values().map(|(gear, _)| gear).collect();
        Some(Attached { gear, threads: list(), doubt: (!is_sure).then(doubt) })
    }

    fn mark(&mut self, tid: u32, is_last: bool) -> Option<Vec<Descriptor>> {
        let mut attr = self.features.silent(flag::CONTEXT_SWITCH | flag::INHERIT);
        attr.flags &= !flag::DISABLED;
        let mut marks = Vec::new();
        for (cpu, ring) in &self.rings {
            let place = Place { subject: Subject::Thread(tid), cpu: Some(*cpu) };
            let mark = match Descriptor::open(&attr, place, None) {
                Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => break,
                other => other.ok()?,
            };
            mark.set_output(&ring.owner).ok()?;
            self.origins.insert(mark.id().ok()?, (tid, is_last));
            marks.push(mark);
        }
        Some(marks)
    }

    fn read(&mut self) {
        for (_, ring) in &mut self.rings {
            self.had_loss |= ring.exchange() + 256 >= ring.size();
            while let Some((header, record)) = ring.peek() {
                // A switch record has no body, only its task, time, id and CPU.
                if let (kind::SWITCH, &[_, task, _, id, _]) = (header.kind, record.as_chunks().0)
                    && let Some(&(root, is_last)) = self.origins.get(&u64::from_ne_bytes(id))
                    && let tid = (u64::from_ne_bytes(task) >> 32) as u32
                    && tid != root
                {
                    *self.heirs.entry((tid, root)).or_default() |= is_last;
                }
                ring.consume(header.size);
            }
            ring.exchange();
        }
    }

    fn wait(&mut self, longest: Duration, mut is_done: impl FnMut(&mut Self) -> bool) {
        let began = Instant::now();
        self.read();
        while !is_done(self) && began.elapsed() < longest {
            std::thread::sleep(PAUSE / 4);
            self.read();
        }
    }

    /// The threads that have an heir that `matters` and has only some of their events.
    fn spoiled(&self, matters: impl Fn(u32) -> bool) -> Vec<u32> {
        let partial = self.heirs.iter().filter(|&(&(tid, _), &whole)| !whole && matters(tid));
        partial.map(|(&(_, root), _)| root).collect::<FxHashSet<_>>().into_iter().collect()
    }

    /// Those of `threads` that have run and left no record.
    fn unmarked(&mut self, mut threads: Vec<u32>) -> Vec<u32> {
        let has_run = |&tid: &u32| {
            let switches = |it: Status| [it.voluntary_ctxt_switches, it.nonvoluntary_ctxt_switches];
            proc::status(tid).map(switches).ok() != Some([Some(0); 2])
        };
        self.wait(FIRST_RUN, |marks| {
            let have_run = threads.iter().all(has_run);
            marks.read();
            let heirs: FxHashSet<u32> = marks.heirs.keys().map(|&(tid, _)| tid).collect();
            threads.retain(|tid| !heirs.contains(tid));
            have_run || threads.is_empty()
        });
        threads
    }
}
