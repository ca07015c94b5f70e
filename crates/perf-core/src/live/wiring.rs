//! Opens the events on a thread, a cgroup or whole CPUs, and connects each to its ring.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::alike::Alike;
use super::cgroup::Cgroup;
use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::gate::{Feeder, Gate};
use super::keeper::{Outfitter, Site};
use super::lane::{RingLane, Writer};
use super::placement::Placement;
use super::plan::for_cpu;
use super::ring::Ring;
use super::sizing::{RingSizes, wakeup_bytes};
use super::watched::Watched;
use super::{LiveBuilder, attach, mooring, refusal};
use crate::attr::{flag, pmu};
use crate::request::Program;
use crate::{Attr, CatalogEvent, CpuSet, Error, Notice, Result};

/// What a ring holds. Side-band rings come first, so that a name or mapping wins a tie with a sample.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Role {
    SideBand,
    Samples,
    /// See [`Moves`](super::cgroup::moves::Moves).
    Witness,
}

/// The place of a ring's owner, and what it holds.
pub(super) type RingKey = (Place, Role);

/// Is told of each cgroup that is made, with `true`, and of each that is removed, by its inode.
#[derive(Clone)]
pub(crate) struct CgroupHook(pub(crate) Arc<dyn Fn(u64, bool) -> Result<()> + Send + Sync>);

impl std::fmt::Debug for CgroupHook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("CgroupHook")
    }
}

/// One event, and how it is opened.
#[derive(Clone, Debug)]
pub(super) struct Wire {
    pub(super) name: String,
    pub(super) attr: Attr,
    pub(super) role: Role,
    /// Its place among the events that the decoder knows, if it gives samples.
    pub(super) index: Option<usize>,
    /// Whether it is opened on the target's threads or cgroups, and not on all tasks.
    pub(super) on_subjects: bool,
    pub(super) cpus: Option<CpuSet>,
    pub(super) filter: Option<CString>,
    pub(super) program: Option<Program>,
    pub(super) feeder: Option<Feeder>,
    /// Whether it is in the group of the one before, and whether it is only read there.
    pub(super) joins_group: bool,
    pub(super) is_read: bool,
    /// Whether the results are made from it.
    pub(super) matters: bool,
}

impl Wire {
    /// On all tasks of all CPUs.
    pub(super) fn new(name: &str, attr: Attr, role: Role) -> Self {
        Self {
            name: name.into(),
            attr,
            role,
            index: None,
            on_subjects: false,
            cpus: None,
            filter: None,
            program: None,
            feeder: None,
            joins_group: false,
            is_read: false,
            matters: false,
        }
    }

    pub(super) fn has_cpu(&self, cpu: u32) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }

    pub(super) fn tracepoint(&self) -> Option<u64> {
        (self.attr.pmu == pmu::TRACEPOINT).then_some(self.attr.config)
    }

    /// Opens it, to write to the ring of `owner`. `None` for a thread that has exited.
    pub(super) fn connect(
        &self,
        place: Place,
        owner: &Descriptor,
        leader: Option<&Descriptor>,
        on_exec: bool,
    ) -> Result<Option<Writer>> {
        let is_thread = matches!(place.subject, Subject::Thread(_));
        let starts_on_exec = is_thread && on_exec;
        let mut attr: Attr = for_cpu(&self.attr, place.cpu);
        attr.flags |= if is_thread && place.cpu.is_some() { flag::INHERIT } else { 0 };
        attr.flags |= if starts_on_exec { flag::ENABLE_ON_EXEC } else { 0 };
        // A member starts with its leader. Enabled by itself, a member of another PMU may never be scheduled.
        attr.flags &= if leader.is_some() { !flag::DISABLED } else { !0 };
        let descriptor = match Descriptor::open(&attr, place, leader) {
            Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => return Ok(None),
            other => other.map_err(|cause| refusal::explain(&self.name, &attr, place, &cause))?,
        };
        if let Some(program) = &self.program
            && (is_thread || !program.junction.as_ref().is_some_and(|it| it.defers(&descriptor)))
        {
            descriptor
                .set_program(program)
                .map_err(|cause| refusal::program(&self.name, &attr, &cause))?;
        }
        let connect = || {
            if let Some(filter) = &self.filter {
                descriptor.set_filter(filter)?;
            }
            descriptor.set_output(owner)?;
            if let Some((feeder, cpu)) = self.feeder.as_ref().zip(place.cpu) {
                feeder.connect(cpu, &descriptor)?;
            }
            descriptor.id()
        };
        let id = connect()
            .map_err(|cause| Error::io(format!("connect {} to its ring", self.name), cause))?;
        Ok(Some(Writer {
            descriptor,
            starts_on_exec,
            id,
            index: self.index,
            serial: 0,
            tracepoint: self.tracepoint(),
            mooring: None,
        }))
    }
}

/// Open events, and the rings that the source does not have yet.
#[derive(Debug, Default)]
pub(super) struct Gear {
    pub(super) writers: Vec<(RingKey, Writer)>,
    pub(super) lanes: Vec<RingLane>,
    matters: bool,
}

#[derive(Debug)]
pub(super) struct Wiring {
    wires: Vec<Wire>,
    pub(super) alike: Alike,
    features: Features,
    /// Whether each thread has rings of its own.
    is_per_thread: bool,
    starts_on_exec: bool,
    sizes: RingSizes,
    wakeup_percent: Option<u8>,
    owners: FxHashMap<RingKey, Arc<Descriptor>>,
    new_lanes: Vec<RingLane>,
    on_cgroup: Option<CgroupHook>,
    _gate: Option<Arc<Gate>>,
    /// Idle events that are not inherited. Without one, the kernel swaps a thread's own events with a child's, whose
    /// count is then never told.
    anchors: Vec<Descriptor>,
    has_uprobes: bool,
}

impl Wiring {
    /// Opens everything on the target as it is now, and gives its threads too.
    pub(super) fn begin(
        placement: &Placement,
        options: &LiveBuilder,
        watched: &Watched,
        features: Features,
        events: &[CatalogEvent],
        notices: &mut Vec<Notice>,
    ) -> Result<(Self, Gear, Vec<u32>)> {
        let mut wiring = Self {
            wires: placement.wires.clone(),
            alike: Alike::new(&placement.wires),
            is_per_thread: placement.thread_cpus.is_none(),
            starts_on_exec: watched.followed_command().is_some(),
            sizes: RingSizes { sample_pages: 1, side_band_pages: 1 },
            wakeup_percent: options.wakeup_percent,
            owners: FxHashMap::default(),
            new_lanes: Vec::new(),
            on_cgroup: options.on_cgroup.clone(),
            _gate: placement.gate.clone(),
            anchors: Vec::new(),
            has_uprobes: mooring::has_uprobes(events),
            features,
        };
        let cpus = placement.thread_cpus.as_ref().unwrap_or(&watched.online);
        let (mut threads, neighbours) = (watched.threads(), watched.neighbours());
        let subjects =
            if watched.target.is_tasks() { watched.subjects(&threads) } else { Vec::new() };
        let sites = subjects.iter().map(|&subject| (subject, cpus));
        let sites: Vec<_> = sites.chain([(Subject::AllTasks, &watched.online)]).collect();
        wiring.map_rings(&sites, events, options.ring_pages, notices)?;

        let open = |&(subject, cpus): &(Subject, &CpuSet)| wiring.open_on(subject, cpus, None);
        let mut all = sites.iter().map(open).collect::<Result<Vec<_>>>()?;
        let inherits = placement.is_on_threads(watched) && !wiring.is_per_thread;
        if inherits {
            attach::await_births(threads.iter().copied());
        }
        if inherits && (watched.threads() != threads || watched.neighbours() != neighbours) {
            all.drain(..subjects.len());
            let open = |tid| wiring.open_on(Subject::Thread(tid), cpus, None);
            let attached = attach::among_births(|| watched.threads(), open)?;
            all.extend(attached.gear);
            notices.extend(attached.doubt);
            threads = attached.threads;
        }
        // The other threads of a named thread's process map code for it too, and can rename it.
        for tid in neighbours.into_iter().filter(|_| inherits && !placement.is_wide) {
            all.push(wiring.open_on(Subject::Thread(tid), cpus, Some(Role::SideBand))?);
        }
        wiring.starts_on_exec = false;
        let mut writers: Vec<_> = all.into_iter().flat_map(|gear| gear.writers).collect();
        // A probe may be closed and opened again during the run.
        wiring.anchors.extend(writers.iter_mut().filter_map(|(_, writer)| writer.mooring.take()));
        let gear = Gear { writers, lanes: std::mem::take(&mut wiring.new_lanes), matters: true };
        Ok((wiring, gear, threads))
    }

    fn places(&self, wire: &Wire, subject: Subject, cpus: &CpuSet) -> Vec<Place> {
        if wire.on_subjects == (subject == Subject::AllTasks) {
            Vec::new()
        } else if wire.on_subjects && self.is_per_thread {
            vec![Place { subject, cpu: None }]
        } else {
            let cpus = cpus.iter().filter(|&cpu| wire.has_cpu(cpu));
            cpus.map(|cpu| Place { subject, cpu: Some(cpu) }).collect()
        }
    }

    /// Maps the rings for `sites` at one size, the largest that the locked-memory limits allow.
    fn map_rings(
        &mut self,
        sites: &[(Subject, &CpuSet)],
        events: &[CatalogEvent],
        asked_pages: Option<usize>,
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        let mut keys = rustc_hash::FxHashSet::default();
        for wire in &self.wires {
            let places = sites.iter().flat_map(|&(subject, cpus)| self.places(wire, subject, cpus));
            keys.extend(places.map(|place| ring_key(place, wire.role)));
        }
        let mut keys: Vec<RingKey> = keys.into_iter().collect();
        keys.sort_unstable_by_key(|&(place, role)| (role, place.cpu));
        let rings = keys.iter().filter(|(_, role)| *role == Role::Samples).count();
        self.sizes = RingSizes::choose(events, rings, asked_pages);
        'sizes: loop {
            for &key in &keys {
                if let Err(cause) = self.map_ring(key)? {
                    let smaller = self.sizes.shrunk();
                    self.sizes =
                        smaller.ok_or_else(|| refusal::no_locked_memory(keys.len(), &cause))?;
                    (self.owners, self.new_lanes) = Default::default();
                    continue 'sizes;
                }
            }
            break;
        }
        let pages = self.sizes.sample_pages;
        if let Some(asked) = asked_pages.filter(|&asked| asked != pages) {
            let why = "kernel.perf_event_mlock_kb and `ulimit -l` allow no more";
            let text = format!("rings have {pages} pages, not {asked}: {why}");
            notices.push(Notice::new("rings_shrunk", text));
        }
        Ok(())
    }

    /// The inner error is that of the mapping. A thread that has exited gets no ring.
    fn map_ring(&mut self, key @ (place, role): RingKey) -> Result<io::Result<()>> {
        if self.owners.contains_key(&key) {
            return Ok(Ok(()));
        }
        let (pages, percent) = match role {
            Role::Samples => (self.sizes.sample_pages, self.wakeup_percent),
            Role::SideBand => (self.sizes.side_band_pages, None),
            Role::Witness => (self.sizes.side_band_pages.div_ceil(4), None),
        };
        let mut owner = self.features.silent(flag::WATERMARK);
        owner.wakeup = wakeup_bytes(pages, percent);
        match Ring::open(&owner, place, pages) {
            Ok(mapped) => Ok(mapped.map(|ring| {
                self.owners.insert(key, Arc::clone(&ring.owner));
                self.new_lanes.push(RingLane::new(ring, key));
            })),
            Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => Ok(Ok(())),
            Err(cause) => Err(refusal::explain("a ring", &owner, place, &cause)),
        }
    }

    /// Opens what belongs on `subject`, or `only` the events of one role.
    fn open_on(&mut self, subject: Subject, cpus: &CpuSet, only: Option<Role>) -> Result<Gear> {
        let mut gear = Gear::default();
        let is_moored = self.has_uprobes && !self.is_per_thread && only.is_none();
        let mooring = is_moored.then(|| mooring::open(subject)).flatten();
        // For each CPU, which writer leads the current group.
        let mut leaders = FxHashMap::default();
        for at in 0..self.wires.len() {
            let Wire { role, joins_group, .. } = self.wires[at];
            if !joins_group {
                leaders.clear();
            }
            if only.is_some_and(|only| only != role) {
                continue;
            }
            let (places, attr) = (self.places(&self.wires[at], subject, cpus), self.wires[at].attr);
            if let (Some(&place), Subject::Thread(_)) = (places.first(), subject)
                && attr.has(flag::INHERIT_STAT)
            {
                self.anchors.extend(Descriptor::open(&for_cpu(&attr, place.cpu), place, None));
            }
            for place in places {
                let key = ring_key(place, role);
                self.map_ring(key)?.map_err(|cause| refusal::no_locked_memory(1, &cause))?;
                let (wire, leader) = (&self.wires[at], leaders.get(&place.cpu).copied());
                if wire.is_read && (leader.is_none() || matches!(subject, Subject::Thread(_))) {
                    return Err(Error::usage(format!(
                        "{} can be counted only on whole CPUs or cgroups, where the event that reads it is open too",
                        wire.name
                    )));
                }
                let leader = leader.map(|at: usize| &gear.writers[at].1.descriptor);
                let Some(owner) = self.owners.get(&key) else { continue };
                if let Some(writer) = wire.connect(place, owner, leader, self.starts_on_exec)? {
                    leaders.entry(place.cpu).or_insert(gear.writers.len());
                    gear.writers.push((key, writer));
                    gear.matters |= wire.matters;
                }
            }
        }
        if let Some((_, writer)) = gear.writers.first_mut() {
            writer.mooring = mooring;
        }
        Ok(gear)
    }
}

impl Outfitter for Wiring {
    type Gear = Gear;

    fn open(&mut self, site: Site<'_>, cpus: &CpuSet) -> Result<Gear> {
        let subject = match site {
            Site::AllTasks => Subject::AllTasks,
            Site::Thread(tid) => Subject::Thread(tid),
            Site::Cgroup(_, cgroup) => {
                self.on_cgroup.as_ref().map_or(Ok(()), |hook| hook.0(cgroup.inode, true))?;
                Subject::Cgroup(cgroup.folder.as_raw_fd())
            }
        };
        self.wires.clone_from(&self.alike.current());
        self.open_on(subject, cpus, None)
    }

    fn enable(&mut self, gear: &mut Gear) -> bool {
        gear.lanes = std::mem::take(&mut self.new_lanes);
        // Side-band records first. It fails only for an event that is already dead.
        gear.writers.sort_by_key(|&((_, role), _)| role == Role::Samples);
        gear.writers.iter().for_each(|(_, writer)| drop(writer.descriptor.enable()));
        gear.matters
    }

    fn forget(&mut self, cgroup: &Cgroup) {
        self.on_cgroup.iter().for_each(|hook| drop(hook.0(cgroup.inode, false)));
    }
}

/// A CPU's rings are ours, so that they outlive every task that writes to them, and the CPU's going offline.
fn ring_key(place: Place, role: Role) -> RingKey {
    (
        if place.cpu.is_some() { Place { subject: Subject::ThisThread, ..place } } else { place },
        role,
    )
}

/// Raises the soft limit to the hard one, and gives it. A launched command is forked before, and keeps its own.
pub(crate) fn raise_descriptor_limit() -> u64 {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
