//! Forks, execs and exits as they happen, from rings of their own that no analysis holds up.

use std::ops::ControlFlow;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::clock::ClockOffset;
use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::gate::{Alarms, Gate, RENAMING};
use super::lineage::{Lineage, Program, Seen};
use super::ring::Ring;
use super::roster::{Roster, in_order};
use super::waiter::Waiter;
use super::watched::Watched;
use crate::attr::{flag, sample};
use crate::{
    Attr, Catalog, CatalogEvent, Decoder, Lane, Merger, Origin, Record, SideBand, monotonic_ns,
};

/// A member whose events an exec has ended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stripped {
    pub(super) tid: u32,
    pub(super) program: Program,
    pub(super) cpu: u32,
    pub(super) time_ns: u64,
    /// When the exec was over, if it is. Until then no instruction of the program has run.
    pub(super) started_ns: Option<u64>,
}

#[derive(Debug)]
struct Post {
    cpu: u32,
    ring: Ring,
    writers: Vec<Descriptor>,
    decoder: Arc<Decoder>,
}

impl Lane for Post {
    fn next_time(&mut self) -> Option<u64> {
        self.ring.peek().map(|(_, record)| self.decoder.time_ns(record).unwrap_or(0))
    }
}

/// What the records have shown.
#[derive(Debug)]
struct Sightings {
    lineage: Lineage,
    /// Members that may be in an exec, short of the point where it would end their events.
    renaming: Vec<u32>,
    stripped: Vec<Stripped>,
    /// The living tasks that have no events, each with the stripped one that it descends from.
    bare: FxHashMap<u32, u32>,
    had_loss: bool,
    /// The threads that the run began with, for as long as grandchildren are awaited.
    founders: Option<FxHashSet<u32>>,
    has_grandchild: bool,
}

#[derive(Debug)]
pub(crate) struct Lookout {
    features: Features,
    attr: Attr,
    decoder: Arc<Decoder>,
    /// Whether it watches whole CPUs. Otherwise it is on the target's tasks, and is stripped from them too.
    pub(super) is_wide: bool,
    alarms: Option<Alarms>,
    roster: Roster,
    posts: Vec<Post>,
    merger: Merger,
    read_ns: u64,
    seen: Sightings,
}

impl Lookout {
    /// For a target of processes or threads, whose events are open on `threads`.
    pub(crate) fn for_counters(watched: &Watched, threads: &[u32], inherits: bool) -> Option<Self> {
        let features = Features::probe();
        let is_wide = features.may_watch_cpus(&watched.online);
        let gate = is_wide.then(|| Gate::open(watched)).flatten();
        Self::open(watched, threads, features, is_wide, gate, inherits)
    }

    /// `None` before Linux 4.1, or if descriptors or locked memory are short.
    pub(super) fn open(
        watched: &Watched,
        threads: &[u32],
        features: Features,
        is_wide: bool,
        gate: Option<Arc<Gate>>,
        inherits: bool,
    ) -> Option<Self> {
        features.has(flag::USE_CLOCKID).then_some(())?;
        let mut attr = features.silent(flag::COMM | flag::COMM_EXEC | flag::TASK | flag::MMAP);
        attr.flags |= if inherits && !is_wide { flag::INHERIT } else { 0 };
        let alarms = gate.and_then(Gate::alarms);
        if alarms.is_some() {
            (attr.config, attr.sample_period, attr.wakeup) = (Alarms::EVENT, 1, 1);
            attr.sample_type |= sample::RAW;
        }
        let catalog = Catalog::new(vec![CatalogEvent::new("alarm", attr)], Origin::default());
        let mut lookout = Self {
            decoder: Arc::new(Decoder::new(&catalog).ok()?),
            roster: watched.roster.clone(),
            posts: Vec::new(),
            merger: Merger::default(),
            read_ns: 0,
            seen: Sightings {
                lineage: Lineage::new(&watched.target, inherits),
                renaming: Vec::new(),
                stripped: Vec::new(),
                bare: FxHashMap::default(),
                had_loss: false,
                founders: None,
                has_grandchild: false,
            },
            features,
            attr,
            is_wide,
            alarms,
        };
        let subjects = if is_wide { vec![Subject::AllTasks] } else { watched.subjects(threads) };
        watched.online.iter().try_for_each(|cpu| lookout.post(cpu, &subjects))?;
        lookout.seen.lineage.add_listed(threads);
        if inherits {
            lookout.seen.lineage.add_listed(&watched.threads());
        }
        Some(lookout)
    }

    fn post(&mut self, cpu: u32, subjects: &[Subject]) -> Option<()> {
        let on = |subject| Place { subject, cpu: Some(cpu) };
        if self.posts.iter().all(|post| post.cpu != cpu) {
            // An ordinary user has little memory to lock, and hears of fewer tasks.
            let pages = if self.is_wide { 32 } else { 8 };
            let owner = self.features.silent(0);
            let ring = Ring::open(&owner, on(Subject::ThisThread), pages).ok()?.ok()?;
            let decoder = Arc::clone(&self.decoder);
            self.posts.push(Post { cpu, ring, writers: Vec::new(), decoder });
        }
        let post = self.posts.iter_mut().find(|post| post.cpu == cpu)?;
        post.writers.clear();
        for &subject in subjects {
            let writer = match Descriptor::open(&self.attr, on(subject), None) {
                Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => continue,
                other => other.ok()?,
            };
            writer.set_output(&post.ring.owner).and_then(|()| writer.enable()).ok()?;
            self.alarms.as_ref().map_or(Ok(()), |alarms| alarms.connect(cpu, &writer)).ok()?;
            post.writers.push(writer);
        }
        Some(())
    }

    /// Looks out for a task that none of these threads has created, and that is not in one of their processes.
    pub(crate) fn await_grandchildren(&mut self, founders: &[u32]) {
        self.seen.founders = Some(founders.iter().copied().collect());
    }

    /// True once, when the first of those has been seen.
    pub(super) fn take_grandchild(&mut self) -> bool {
        std::mem::take(&mut self.seen.has_grandchild)
    }

    /// Takes up a CPU that has come online.
    pub(super) fn add_cpu(&mut self, cpu: u32) {
        if self.is_wide {
            self.post(cpu, &[Subject::AllTasks]);
            self.seen.had_loss = true;
        }
    }

    /// Whether it could catch a stripped task, and has no alarm to tell of one.
    pub(super) fn must_be_polled(&self) -> bool {
        self.is_wide && self.alarms.is_none()
    }

    pub(super) fn wake(&self, waiter: &Waiter) {
        // A ring that is there already is refused, and any other is still read at the next timeout.
        self.posts.iter().for_each(|post| drop(waiter.add(&*post.ring.owner)));
    }

    /// Reads all that has happened.
    pub(super) fn read(&mut self) {
        self.drain();
        if !self.seen.renaming.is_empty() {
            // An exec holds a lock until it has changed the task's privileges, and opening this file waits for it.
            let wait = |tid| drop(std::fs::File::open(format!("/proc/{tid}/auxv")));
            self.seen.renaming.drain(..).for_each(wait);
            self.drain();
        }
        if std::mem::take(&mut self.seen.had_loss) {
            self.seen.lineage.add_listed(&self.members());
        }
    }

    fn drain(&mut self) {
        // Whatever caused a record that is older than this has been written too, on whichever CPU.
        self.read_ns = monotonic_ns();
        self.posts.iter_mut().for_each(|post| _ = post.ring.exchange());
        let _ = self.merger.drain(&mut self.posts, self.read_ns, |post| {
            if let Some((header, record)) = post.ring.peek() {
                if let Ok(decoded) = post.decoder.decode(record) {
                    let time_ns = post.decoder.time_ns(record).unwrap_or(0);
                    self.seen.observe(&decoded, post.cpu, time_ns);
                }
                post.ring.consume(header.size);
            }
            ControlFlow::<()>::Continue(())
        });
        self.posts.iter_mut().for_each(|post| _ = post.ring.exchange());
    }

    /// The target's threads now, in order.
    pub(super) fn members(&self) -> Vec<u32> {
        self.roster.threads(&self.seen.lineage.living_processes())
    }

    pub(super) fn is_extinct(&mut self) -> bool {
        self.seen.lineage.is_extinct(self.read_ns, ClockOffset::default()) || {
            self.drain();
            self.seen.lineage.is_extinct(self.read_ns, ClockOffset::default())
        }
    }

    /// The first member that has been stripped and not yet [settled](Self::settle).
    pub(super) fn stripped(&self) -> Option<Stripped> {
        self.seen.stripped.first().copied()
    }

    /// That member and what it has since created, as far as they live, in order.
    pub(super) fn bare(&mut self, root: u32) -> Vec<u32> {
        self.drain();
        let bare = self.seen.bare.iter().filter(|(_, of)| **of == root);
        in_order(bare.map(|(&tid, _)| tid).collect())
    }

    /// Is done with that member. Says whether its program had surely not begun by `time_ns`.
    pub(super) fn settle(&mut self, time_ns: u64) -> bool {
        let root = self.seen.stripped[0].tid;
        self.seen.bare.retain(|_, of| *of != root);
        self.drain();
        let started_ns = self.seen.stripped.remove(0).started_ns;
        if !self.is_wide {
            self.seen.lineage.bury(root);
        }
        self.alarms.is_some() && started_ns.is_none_or(|started_ns| started_ns > time_ns)
    }

    /// An event that [hangs up](Descriptor::has_hung_up) once a thread and all that it goes on to create are gone.
    pub(super) fn tag(&self, tid: u32) -> Option<Descriptor> {
        let post = self.posts.first()?;
        let place = Place { subject: Subject::Thread(tid), cpu: Some(post.cpu) };
        let tag = Descriptor::open(&self.features.silent(flag::INHERIT), place, None).ok()?;
        tag.set_output(&post.ring.owner).ok().map(|()| tag)
    }
}

impl Sightings {
    fn observe(&mut self, record: &Record<'_>, cpu: u32, time_ns: u64) {
        let record = match record {
            Record::SideBand(record) => record,
            Record::Event(alarm) if alarm.payload.first() == Some(&RENAMING) => {
                return self.renaming.push(alarm.tid);
            }
            Record::Event(alarm) => {
                for stripped in self.stripped.iter_mut().filter(|one| one.tid == alarm.tid) {
                    stripped.started_ns.get_or_insert(time_ns);
                }
                return;
            }
            Record::Lost { .. } => {
                self.lineage.doubt();
                return self.had_loss = true;
            }
        };
        match (self.lineage.observe(record), *record) {
            (Seen::Stripped(program), SideBand::Exit { tid, .. }) => {
                self.renaming.retain(|&other| other != tid);
                if self.lineage.has(tid) && !self.bare.contains_key(&tid) {
                    self.bare.insert(tid, tid);
                    self.stripped.push(Stripped { tid, program, cpu, time_ns, started_ns: None });
                }
            }
            (_, SideBand::Fork { pid, tid, parent_tid, .. }) if self.lineage.has(tid) => {
                let is_far =
                    |all: &mut FxHashSet<u32>| !all.contains(&parent_tid) && !all.contains(&pid);
                self.has_grandchild |= self.founders.take_if(is_far).is_some();
                if let Some(&root) = self.bare.get(&parent_tid) {
                    self.bare.insert(tid, root);
                }
            }
            (_, SideBand::Exit { tid, .. }) => drop(self.bare.remove(&tid)),
            (_, SideBand::Name { tid, exec: false, .. }) => self.renaming.retain(|&t| t != tid),
            (_, SideBand::Map(map)) => self.renaming.retain(|&tid| tid != map.tid),
            _ => {}
        }
    }
}
