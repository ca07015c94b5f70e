//! Opens every event on every place, and connects each to its ring.

use std::ffi::CStr;

use rustc_hash::FxHashMap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::lane::{RingLane, Writer};
use super::plan::{Plan, for_cpu, is_counted, kernel_filter};
use super::ring::Ring;
use super::sizing::{RingSizes, wakeup_bytes};
use super::watched::Watched;
use super::{LiveBuilder, refusal};
use crate::attr::{flag, pmu};
use crate::request::Program;
use crate::{Attr, CatalogEvent, CpuSet, Error, ErrorKind, Result, Scope};

/// Descriptors left for binaries, outputs and the like.
const SPARE_DESCRIPTORS: u64 = 64;
/// How often to start over when threads are born while events are being opened.
const ATTEMPTS: usize = 4;

/// Where the target's events go. Later ones are for when descriptors are short.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Placement {
    /// On each subject on each CPU, which the kernel requires of events that children inherit.
    SubjectsOnCpus,
    /// On every task of each CPU; the selection keeps the target's.
    AllOnCpus,
    /// On each thread wherever it runs, with its own ring. New threads are not followed.
    Threads,
}

/// The opened events.
pub(super) struct Wired {
    pub(super) lanes: Vec<RingLane>,
    pub(super) threads: Vec<u32>,
}

pub(super) struct Wiring<'a> {
    pub(super) options: &'a LiveBuilder,
    pub(super) watched: &'a Watched,
    pub(super) features: Features,
    pub(super) plan: &'a mut Plan,
    pub(super) side_band_flags: u64,
}

/// The rings of one CPU, or of one thread, and whether it is the one for side-band records.
type RingKey = (Place, bool);

impl Wiring<'_> {
    pub(super) fn open(mut self) -> Result<Wired> {
        let mut threads = self.watched.threads();
        let mut placement = self.choose_placement(&threads)?;
        for attempt in 1.. {
            let lanes = self.connect(placement, &threads)?;
            // A thread born meanwhile has inherited some of the events and not others. Opening it too
            // would count some twice, so start over.
            let now = self.watched.threads();
            let newborn = now.iter().filter(|tid| threads.binary_search(tid).is_err()).count();
            if newborn == 0
                || placement != Placement::SubjectsOnCpus
                || !self.watched.cgroups.is_empty()
            {
                return Ok(Wired { lanes, threads: now });
            }
            if attempt >= ATTEMPTS && self.may_watch_cpus() {
                placement = Placement::AllOnCpus;
            } else if attempt >= ATTEMPTS {
                self.plan.notices.push(format!(
                    "{newborn} threads were born while attaching, and may be missed"
                ));
                return Ok(Wired { lanes, threads: now });
            }
            threads = now;
        }
        unreachable!("the loop returns")
    }

    fn may_watch_cpus(&self) -> bool {
        let place = Place { subject: Subject::AllTasks, cpu: self.watched.cpus.iter().next() };
        self.plan
            .events
            .iter()
            .all(|event| Descriptor::open(&for_cpu(&event.attr, place.cpu), place, None).is_ok())
    }

    fn choose_placement(&mut self, threads: &[u32]) -> Result<Placement> {
        let in_use = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64
            + SPARE_DESCRIPTORS;
        let needed = |placement| {
            let wiring = self.places(placement, threads);
            let writers: usize = wiring.iter().map(|places| places.len()).sum();
            let rings = if placement == Placement::Threads {
                threads.len()
            } else {
                self.watched.online.len()
            };
            (writers + 2 * rings) as u64 + in_use
        };
        let allowed = raise_descriptor_limit();
        let wanted = needed(Placement::SubjectsOnCpus);
        if wanted <= allowed {
            return Ok(Placement::SubjectsOnCpus);
        }
        let short = format!(
            "{wanted} descriptors are needed and the hard limit (`ulimit -Hn`) is {allowed}"
        );
        let anywhere = |event: &CatalogEvent| event.scope == Scope::Target && event.cpus.is_none();
        let only_threads = self.watched.cgroups.is_empty()
            && self.watched.target.cpus.is_none()
            && !threads.is_empty();
        if needed(Placement::AllOnCpus) <= allowed && self.may_watch_cpus() {
            self.plan
                .notices
                .push(format!("{short}, so all tasks are watched and the target's are picked out"));
            Ok(Placement::AllOnCpus)
        } else if only_threads
            && self.plan.events.iter().all(anywhere)
            && needed(Placement::Threads) <= allowed
        {
            self.plan.notices.push(format!(
                "{short}, so threads and children that start from now on are not followed"
            ));
            Ok(Placement::Threads)
        } else {
            Err(Error::new(
                ErrorKind::Permission,
                format!("{short}; raise it, or watch fewer events, threads or CPUs"),
            ))
        }
    }

    /// The places of each event, and last those of the side-band records.
    fn places(&self, placement: Placement, threads: &[u32]) -> Vec<Vec<Place>> {
        let watched = self.watched;
        let on = |subjects: &[Subject], cpus: &CpuSet| -> Vec<Place> {
            subjects
                .iter()
                .flat_map(|&subject| cpus.iter().map(move |cpu| Place { subject, cpu: Some(cpu) }))
                .collect()
        };
        let subjects = watched.subjects(threads);
        let of = |scope: Scope, target_cpus: &CpuSet, only: Option<&CpuSet>| {
            let narrowed =
                |cpus: &CpuSet| only.map_or_else(|| cpus.clone(), |only| cpus.intersection(only));
            match (scope, placement) {
                (Scope::Machine, _) => on(&[Subject::AllTasks], &narrowed(&watched.online)),
                (_, Placement::AllOnCpus) => on(&[Subject::AllTasks], &narrowed(target_cpus)),
                (_, Placement::SubjectsOnCpus) => on(&subjects, &narrowed(target_cpus)),
                (_, Placement::Threads) => {
                    subjects.iter().map(|&subject| Place { subject, cpu: None }).collect()
                }
            }
        };
        let events = &self.plan.events;
        let mut places: Vec<_> = events
            .iter()
            .map(|event| of(event.scope, &watched.cpus, event.cpus.as_ref()))
            .collect();
        // A task can be named or map code on any CPU, and before it joins a cgroup.
        let is_wide =
            !watched.cgroups.is_empty() || events.iter().any(|event| event.scope == Scope::Machine);
        let mut side_band =
            of(if is_wide { Scope::Machine } else { Scope::Target }, &watched.online, None);
        if !is_wide && placement == Placement::SubjectsOnCpus {
            side_band.extend(on(&watched.siblings(threads), &watched.online));
        }
        places.push(side_band);
        places
    }

    fn connect(&mut self, placement: Placement, threads: &[u32]) -> Result<Vec<RingLane>> {
        let places = self.places(placement, threads);
        let count = self.plan.events.len();
        if let Some(index) = places[..count]
            .iter()
            .position(Vec::is_empty)
            .filter(|&index| self.plan.events[index].cpus.is_some())
        {
            let name = &self.plan.events[index].name;
            return Err(Error::usage(format!(
                "{name}: cpus= names none of the CPUs being watched ({})",
                self.watched.cpus
            )));
        }
        let mut keys: Vec<RingKey> = Vec::new();
        let mut lane_of = FxHashMap::default();
        // Side-band rings come first, so that a name or mapping wins a tie with a sample.
        for (index, places) in places.iter().enumerate().rev() {
            for key in places.iter().map(|&place| (ring_place(place), index == count)) {
                lane_of.entry(key).or_insert_with(|| {
                    keys.push(key);
                    keys.len() - 1
                });
            }
        }
        let mut lanes = self.map_rings(&keys)?;

        let mut side_band = CatalogEvent::new(
            "the records of names and mappings",
            self.features.silent(self.side_band_flags),
        );
        let on_exec = self.watched.followed_command().is_some();
        // For each place, which writer of its lane leads the current group.
        let mut leaders = FxHashMap::default();
        for (index, (event, places)) in
            self.plan.events.iter_mut().chain([&mut side_band]).zip(&places).enumerate()
        {
            event.ids.clear();
            if placement == Placement::AllOnCpus {
                event.scope = Scope::Machine;
            }
            let filter = event
                .filter
                .as_ref()
                .map(|filter| kernel_filter(event, filter))
                .transpose()?
                .flatten();
            let program = self.plan.programs.get(index).and_then(Option::as_ref);
            let program = program.filter(|_| event.attr.pmu != pmu::TRACEPOINT);
            let is_read = index < count && is_counted(event);
            if !is_read && !self.plan.grouped.contains(&index) {
                leaders.clear();
            }
            for &place in places {
                let Some(lane) = &mut lanes[lane_of[&(ring_place(place), index == count)]] else {
                    continue;
                };
                let leader = leaders.get(&place).copied();
                if is_read && (leader.is_none() || matches!(place.subject, Subject::Thread(_))) {
                    return Err(Error::usage(format!(
                        "{} can be counted only on whole CPUs or cgroups, where the event that reads it is open too",
                        event.name
                    )));
                }
                let position = lane.writers.len();
                let settings = Settings { filter: filter.as_deref(), program, leader, on_exec };
                attach(event, settings, place, lane)?;
                if lane.writers.len() > position {
                    leaders.entry(place).or_insert(position);
                }
            }
            if event.ids.is_empty() {
                return Err(Error::new(
                    ErrorKind::NoTarget,
                    "the target exited before it could be watched",
                ));
            }
        }
        Ok(lanes.into_iter().flatten().collect())
    }

    /// Maps all rings at one size, the largest that the locked-memory limits allow. A thread that has exited gets none.
    fn map_rings(&mut self, keys: &[RingKey]) -> Result<Vec<Option<RingLane>>> {
        let rings = keys.iter().filter(|(_, side_band)| !side_band).count();
        let mut sizes = RingSizes::choose(&self.plan.events, rings, self.options.ring_pages);
        'sizes: loop {
            let mut lanes = Vec::with_capacity(keys.len());
            for &(place, side_band) in keys {
                let pages = if side_band { sizes.side_band_pages } else { sizes.sample_pages };
                let mut owner = self.features.silent(flag::WATERMARK);
                owner.wakeup =
                    wakeup_bytes(pages, self.options.wakeup_percent.filter(|_| !side_band));
                match Ring::open(&owner, place, pages) {
                    Ok(Ok(ring)) => lanes.push(Some(RingLane::new(ring, place.cpu, side_band))),
                    Ok(Err(cause)) => {
                        sizes = sizes
                            .shrunk()
                            .ok_or_else(|| refusal::no_locked_memory(keys.len(), &cause))?;
                        continue 'sizes;
                    }
                    Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => lanes.push(None),
                    Err(cause) => return Err(refusal::explain("a ring", &owner, place, &cause)),
                }
            }
            if let Some(asked) =
                self.options.ring_pages.filter(|&asked| asked != sizes.sample_pages)
            {
                self.plan.notices.push(format!(
                    "rings have {} pages, not {asked}: kernel.perf_event_mlock_kb and `ulimit -l` allow no more",
                    sizes.sample_pages
                ));
            }
            return Ok(lanes);
        }
    }
}

/// Who owns the ring for a place. A CPU's rings are ours, so that they outlive every task that writes to them.
fn ring_place(place: Place) -> Place {
    if place.cpu.is_some() { Place { subject: Subject::ThisThread, ..place } } else { place }
}

/// What a descriptor needs beside its attr.
struct Settings<'a> {
    filter: Option<&'a CStr>,
    program: Option<&'a Program>,
    /// Which writer of the lane leads its group.
    leader: Option<usize>,
    on_exec: bool,
}

fn attach(
    event: &mut CatalogEvent,
    Settings { filter, program, leader, on_exec }: Settings<'_>,
    place: Place,
    lane: &mut RingLane,
) -> Result<()> {
    let is_thread = matches!(place.subject, Subject::Thread(_));
    let starts_on_exec = is_thread && on_exec;
    let mut attr: Attr = for_cpu(&event.attr, place.cpu);
    attr.flags |= if is_thread && place.cpu.is_some() { flag::INHERIT } else { 0 };
    attr.flags |= if starts_on_exec { flag::ENABLE_ON_EXEC } else { 0 };
    // A member starts with its leader. Enabled by itself, a member of another PMU may never be scheduled.
    attr.flags &= if leader.is_some() { !flag::DISABLED } else { !0 };
    let leader = leader.map(|at| &lane.writers[at].descriptor);
    let descriptor = match Descriptor::open(&attr, place, leader) {
        Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => return Ok(()),
        other => other.map_err(|cause| refusal::explain(&event.name, &attr, place, &cause))?,
    };
    if let Some(program) = program {
        descriptor
            .set_program(program)
            .map_err(|cause| refusal::program(&event.name, &attr, &cause))?;
    }
    let connect = || {
        if let Some(filter) = filter {
            descriptor.set_filter(filter)?;
        }
        descriptor.set_output(&lane.ring.owner)?;
        descriptor.id()
    };
    let id = connect()
        .map_err(|cause| Error::io(format!("connect {} to its ring", event.name), cause))?;
    event.ids.push(id);
    lane.writers.push(Writer { descriptor, starts_on_exec });
    Ok(())
}

/// Raises the soft limit to the hard one, and gives it. A launched command is forked before, and keeps its own.
pub(crate) fn raise_descriptor_limit() -> u64 {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
