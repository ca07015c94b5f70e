//! Opens each counter on each of its places.

use std::ffi::CString;
use std::io;
use std::sync::Arc;

use perfscope_tracefs::{Expression, TraceFs};
use rustc_hash::{FxHashMap, FxHashSet};

use super::counter::{Counter, Part};
use super::reading::ANY;
use crate::attr::events::Software;
use crate::attr::{flag, pmu, read, software};
use crate::live::descriptor::{Descriptor, Place, Subject};
use crate::live::mooring;
use crate::live::refusal::{explain, guests_included, is_denial, with_guests};
use crate::live::watched::Watched;
use crate::{Attr, CatalogEvent, Error, ErrorKind, EventKind, Notice, Result, Scope, Target};

const CGROUP_SWITCHES: u64 = 11;

/// One open descriptor.
#[derive(Debug)]
pub(super) struct Gauge {
    pub(super) descriptor: Descriptor,
    pub(super) attr: Attr,
    pub(super) place: Place,
    /// Its counter. A witness has none.
    pub(super) index: Option<usize>,
    /// A task's event on one CPU is "enabled" wherever the task runs, which looks like multiplexing.
    /// A software event on the same place is never multiplexed, so its running time is the true one.
    pub(super) witness: Option<usize>,
    /// The gauge whose group it is a member of.
    pub(super) leader: Option<usize>,
    /// Members start with their leader, and a command's events with its exec.
    pub(super) needs_enabling: bool,
    /// Count, enabled and running time at the last reading.
    pub(super) last: [u64; 3],
    /// How much they had grown by then.
    pub(super) growth: [u64; 3],
    /// Its thread's [`mooring`], which is closed with it.
    _mooring: Option<Descriptor>,
}

impl Gauge {
    /// The CPU and the thread of its readings.
    pub(super) fn key(&self) -> [u64; 2] {
        let tid = if let Subject::Thread(tid) = self.place.subject { tid.into() } else { ANY };
        [self.place.cpu.map_or(ANY, u64::from), tid]
    }
}

/// Why a counter has no gauge.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Absence {
    NotSupported,
    NotCounted,
}

/// Looks up tracepoints, so that each counter is one event.
pub(super) fn expand(counters: &[Counter]) -> Result<(Vec<Counter>, Vec<CatalogEvent>)> {
    let (mut expanded, mut events) = (Vec::<Counter>::new(), Vec::new());
    let mut joins_group = false;
    for (position, counter) in counters.iter().enumerate() {
        let request = &counter.request;
        if request.stack.is_some() || counter.rate.is_some() {
            return Err(Error::usage(format!(
                "{}: a count has no stack, period or frequency; `record` takes samples",
                counter.name()
            )));
        }
        let found = match look_up(counter) {
            Err(_) if request.optional => Vec::new(),
            other => other?,
        };
        let in_braces =
            counter.joins_group || counters.get(position + 1).is_some_and(|next| next.joins_group);
        joins_group &= counter.joins_group;
        for mut event in found {
            (event.scope, event.cpus) = (request.scope, request.cpus.clone());
            event.filter = request.filter.clone();
            let mut one = Counter { joins_group, ..counter.clone() };
            one.request.label = Some(event.name.clone());
            if one.parts.is_empty() {
                one.parts.push(Part::anywhere(event.attr));
            }
            joins_group = in_braces;
            expanded.push(one);
            events.push(event);
        }
    }
    Ok((expanded, events))
}

fn look_up(counter: &Counter) -> Result<Vec<CatalogEvent>> {
    let request = &counter.request;
    let (system, name) = match &request.kind {
        EventKind::Pmu(attr) => return Ok(vec![CatalogEvent::new(counter.name(), **attr)]),
        EventKind::Tracepoint { system, name } => (system, name),
        _ => {
            return Err(Error::usage(format!(
                "{} cannot be counted as it is; add a probe with `perfscope probe`, and count its tracepoint",
                counter.name()
            )));
        }
    };
    let tracefs = TraceFs::find_or_mount()?;
    let mut names = vec![(system.clone(), name.clone())];
    if [system, name].iter().any(|part| part.contains(['*', '?', '['])) {
        names = tracefs.matching(system, name)?;
        names.retain(|(found, _)| found != "ftrace");
    }
    if names.is_empty() {
        return Err(tracefs.unknown_event(system, name).into());
    }
    let describe = |(system, name): &(String, String)| {
        let mut event = CatalogEvent::tracepoint(Arc::new(tracefs.format(system, name)?));
        if event.format.as_deref().is_some_and(crate::calls::is_followed) {
            return Err(crate::calls::uncountable(&request.name()));
        }
        event.name = request.label.clone().unwrap_or(event.name);
        Ok(event)
    };
    names.iter().map(describe).collect()
}

/// A count cannot be filtered afterwards, so the kernel has to understand the filter.
fn kernel_filter(event: &CatalogEvent) -> Result<Option<CString>> {
    let Some(filter) = &event.filter else { return Ok(None) };
    let refuse = |why: &str| Error::usage(format!("{}: the filter '{filter}' {why}", event.name));
    let format = event.format.as_ref().ok_or_else(|| refuse("needs a tracepoint"))?;
    let compiled =
        Expression::filter(filter, format).map_err(|e| Error::from(e).about(&event.name))?;
    let text = compiled.kernel_filter().filter(|_| !format.names_recipe(filter));
    let text = text.and_then(|text| CString::new(text).ok());
    text.map(Some).ok_or_else(|| {
        refuse("is more than the kernel can apply to a count; compare fields with constants, or use `perfscope top`")
    })
}

/// The state of one attempt to open everything.
pub(super) struct Opening<'a> {
    watched: &'a Watched,
    threads: &'a [u32],
    /// The flags that the events of threads get.
    inherit: u64,
    /// The leader of the current group on each place, and for uncore events on each PMU.
    leaders: FxHashMap<(Place, Option<u32>), usize>,
    witnesses: FxHashMap<Place, usize>,
    moored: FxHashSet<Subject>,
    pub(super) gauges: Vec<Gauge>,
    pub(super) absent: Vec<(usize, Absence)>,
    pub(super) notices: Vec<Notice>,
    /// The counters that were narrowed to user code.
    pub(super) narrowed: Vec<usize>,
}

impl<'a> Opening<'a> {
    pub(super) fn all(
        watched: &'a Watched,
        threads: &'a [u32],
        inherit: u64,
        counters: &[Counter],
        events: &[CatalogEvent],
    ) -> Result<Self> {
        let mut opening = Self {
            watched,
            threads,
            inherit,
            leaders: FxHashMap::default(),
            witnesses: FxHashMap::default(),
            moored: FxHashSet::default(),
            gauges: Vec::new(),
            absent: Vec::new(),
            notices: Vec::new(),
            narrowed: Vec::new(),
        };
        let mut index = 0;
        for group in counters.chunk_by(|_, next| next.joins_group) {
            opening.leaders.clear();
            let is_bound = |counter: &Counter| {
                counter.request.cpus.is_some()
                    || counter.parts.iter().any(|part| part.cpus.is_some() && !part.uncore)
            };
            // An inherited event can have a ring only if it is bound to a CPU.
            let has_ring = inherit & flag::INHERIT_STAT != 0;
            let by_cpu = has_ring || watched.target.cpus.is_some() || group.iter().any(is_bound);
            for counter in group {
                opening.add(index, counter, &events[index], by_cpu)?;
                index += 1;
            }
        }
        Ok(opening)
    }

    fn add(
        &mut self,
        index: usize,
        counter: &Counter,
        event: &CatalogEvent,
        by_cpu: bool,
    ) -> Result<()> {
        let filter = kernel_filter(event)?;
        let in_cgroup = |name: &String| {
            Watched::new(Target { cgroups: vec![name.clone()], ..Target::default() })
        };
        let cgroup = counter.cgroup.as_ref().map(in_cgroup).transpose()?;
        let subjects = match (&cgroup, counter.request.scope) {
            (Some(cgroup), _) => cgroup.subjects(&[]),
            (None, Scope::Target) => self.watched.subjects(self.threads),
            (None, _) => vec![Subject::AllTasks],
        };
        let (mut opened, mut has_places, mut refused) = (false, false, false);
        for part in &counter.parts {
            let mut attr = counting(part.attr, counter);
            for place in self.places(counter, part, &subjects, by_cpu) {
                has_places = true;
                let leader = (place, part.uncore.then_some(attr.pmu));
                let mut outcome = self.open(attr, leader, counter);
                let is_whole = !attr.has(flag::EXCLUDE_KERNEL | flag::EXCLUDE_USER);
                if outcome.as_ref().is_err_and(is_denial) && is_whole && attr.pmu != pmu::TRACEPOINT
                {
                    attr.flags |= flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV;
                    outcome = self.open(attr, leader, counter);
                    if outcome.is_ok() && !self.narrow(index, &attr) {
                        self.leaders.retain(|_, leader| *leader < self.gauges.len());
                        return Ok(());
                    }
                }
                if let Some(wider) = with_guests(&attr, &outcome)
                    && let Ok(gauge) = self.open(wider, leader, counter)
                {
                    self.notice(guests_included(&event.name));
                    (attr, outcome) = (wider, Ok(gauge));
                }
                let cause = match outcome {
                    Ok(gauge) => {
                        self.keep(Gauge { index: Some(index), ..gauge }, &filter, event)?;
                        opened = true;
                        continue;
                    }
                    Err(cause) => cause,
                };
                match cause.raw_os_error() {
                    Some(libc::ESRCH) => {}
                    // The kernel gives one errno for a missing event and for a cgroup that it cannot watch.
                    Some(libc::ENOENT)
                        if matches!(place.subject, Subject::Cgroup(_))
                            && !opens_alone(simplest(), place) =>
                    {
                        return Err(explain(&event.name, &simplest(), place, &cause));
                    }
                    _ if self.leaders.contains_key(&leader) && opens_alone(attr, place) => {
                        return Err(Error::usage(format!(
                            "{} does not fit in its group ({cause}); make the group smaller, or mark it weak with :W",
                            event.name
                        )));
                    }
                    Some(
                        libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL | libc::ENODEV | libc::ENXIO,
                    ) => {
                        refused = true;
                    }
                    _ => return Err(explain(&event.name, &attr, place, &cause)),
                }
            }
        }
        match (opened, refused) {
            (true, false) => {}
            (true, true) => self.notice(Notice::new(
                "counter_partial",
                format!(
                    "{} is not supported on some CPUs or PMUs, which its count leaves out",
                    event.name
                ),
            )),
            (false, true) => self.absent.push((index, Absence::NotSupported)),
            (false, false) if has_places || subjects.is_empty() => {
                return Err(Error::new(
                    ErrorKind::NoTarget,
                    "the target exited before it could be watched",
                ));
            }
            (false, false) => {
                let cpus = &self.watched.cpus;
                self.notice(Notice::new(
                    "counter_unsupported",
                    format!("{} is counted on none of the CPUs {cpus}", event.name),
                ));
                self.absent.push((index, Absence::NotCounted));
            }
        }
        Ok(())
    }

    fn places(
        &mut self,
        counter: &Counter,
        part: &Part,
        subjects: &[Subject],
        by_cpu: bool,
    ) -> Vec<Place> {
        let mut cpus = self.watched.cpus.clone();
        for only in [&counter.request.cpus, &part.cpus].into_iter().flatten() {
            cpus = cpus.intersection(only);
        }
        if part.uncore && subjects != [Subject::AllTasks] {
            self.notice(Notice::new(
                "counter_machine_wide",
                format!("{} counts for the whole machine, not the target", counter.name()),
            ));
        }
        let mut places = Vec::new();
        for &subject in if part.uncore { &[Subject::AllTasks] } else { subjects } {
            match subject {
                Subject::Thread(_) if !by_cpu => places.push(Place { subject, cpu: None }),
                _ => places.extend(cpus.iter().map(|cpu| Place { subject, cpu: Some(cpu) })),
            }
        }
        places
    }

    /// Opens it in the current group, which it leads if it is the first.
    fn open(
        &mut self,
        attr: Attr,
        key: (Place, Option<u32>),
        counter: &Counter,
    ) -> io::Result<Gauge> {
        let place = key.0;
        let is_bound = matches!(place.subject, Subject::Thread(_)) && place.cpu.is_some();
        let is_software = matches!(attr.pmu, pmu::SOFTWARE | pmu::TRACEPOINT | pmu::BREAKPOINT);
        let needs_witness = is_bound && (counter.joins_group || !is_software);
        let witness = needs_witness.then(|| self.witness(place)).transpose()?;
        let leader = self.leaders.get(&key).copied();
        let mut gauge = match self.open_at(attr, place, leader) {
            Err(_) if counter.weak && leader.is_some() => {
                let alone = self.open_at(attr, place, None)?;
                self.notice(Notice::new(
                    "counter_ungrouped",
                    format!("{} does not fit its group, and runs alone", counter.name()),
                ));
                alone
            }
            other => other?,
        };
        // A software event that leads its group is taken as its own witness.
        gauge.witness = witness.or(is_bound.then_some(self.gauges.len()));
        self.leaders.entry(key).or_insert(self.gauges.len());
        Ok(gauge)
    }

    fn open_at(&self, mut attr: Attr, place: Place, leader: Option<usize>) -> io::Result<Gauge> {
        let is_thread = matches!(place.subject, Subject::Thread(_));
        let on_exec = is_thread && self.watched.followed_command().is_some();
        attr.read_format = read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING;
        attr.flags |= if is_thread { self.inherit } else { 0 };
        match leader {
            Some(_) => attr.flags &= !(flag::PINNED | flag::EXCLUSIVE),
            None => attr.flags |= flag::DISABLED | if on_exec { flag::ENABLE_ON_EXEC } else { 0 },
        }
        let group = leader.map(|leader| &self.gauges[leader].descriptor);
        Ok(Gauge {
            descriptor: Descriptor::open(&attr, place, group)?,
            attr,
            place,
            index: None,
            witness: None,
            leader,
            needs_enabling: leader.is_none() && !on_exec,
            last: [0; 3],
            growth: [0; 3],
            _mooring: None,
        })
    }

    fn witness(&mut self, place: Place) -> io::Result<usize> {
        if let Some(&known) = self.witnesses.get(&place) {
            return Ok(known);
        }
        self.gauges.push(self.open_at(simplest(), place, None)?);
        self.witnesses.insert(place, self.gauges.len() - 1);
        Ok(self.gauges.len() - 1)
    }

    fn keep(&mut self, gauge: Gauge, filter: &Option<CString>, event: &CatalogEvent) -> Result<()> {
        if let Some(filter) = filter {
            let refused = |cause| Error::io(format!("filter {} by {filter:?}", event.name), cause);
            gauge.descriptor.set_filter(filter).map_err(refused)?;
        }
        let subject = gauge.place.subject;
        let is_moored =
            self.inherit != 0 && mooring::is_probe(event) && self.moored.insert(subject);
        self.gauges
            .push(Gauge { _mooring: is_moored.then(|| mooring::open(subject)).flatten(), ..gauge });
        Ok(())
    }

    /// Notes that only user code may be counted, and says whether the event still means anything.
    fn narrow(&mut self, index: usize, attr: &Attr) -> bool {
        self.notice(Notice::new("user_code_only", "only user code is counted, so switches and migrations are not; to include the kernel run as root, \
             or `sudo sysctl kernel.perf_event_paranoid=1`"));
        match (attr.pmu, attr.config) {
            // The clocks run whatever is excluded.
            (pmu::SOFTWARE, software::CPU_CLOCK | software::TASK_CLOCK) => {}
            (
                pmu::SOFTWARE,
                software::CONTEXT_SWITCHES | software::CPU_MIGRATIONS | CGROUP_SWITCHES,
            ) => {
                self.absent.push((index, Absence::NotCounted));
                return false;
            }
            _ if self.narrowed.contains(&index) => {}
            _ => self.narrowed.push(index),
        }
        true
    }

    fn notice(&mut self, notice: Notice) {
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }
}

fn counting(mut attr: Attr, counter: &Counter) -> Attr {
    let exclude = counter.request.exclude;
    let levels = [
        (exclude.user, flag::EXCLUDE_USER),
        (exclude.kernel, flag::EXCLUDE_KERNEL),
        (exclude.host, flag::EXCLUDE_HOST),
        (exclude.guest, flag::EXCLUDE_GUEST),
    ];
    attr.flags |= levels.iter().filter(|level| level.0).map(|level| level.1).sum::<u64>();
    // Precision is about where a sample lands, and x86 refuses it for an event that takes none.
    attr.flags &= !flag::PRECISE_IP;
    attr
}

/// An event that every kernel has, that any user may open, and that costs next to nothing.
fn simplest() -> Attr {
    let mut attr = Attr::from(Software::PAGE_FAULTS_MAJ);
    attr.flags |= flag::EXCLUDE_KERNEL;
    attr
}

fn opens_alone(mut attr: Attr, place: Place) -> bool {
    attr.flags |= flag::DISABLED;
    Descriptor::open(&attr, place, None).is_ok()
}
