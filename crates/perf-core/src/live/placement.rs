//! Where each event is opened: on the target's threads or cgroups, or on whole CPUs.
//!
//! An event on a thread costs other tasks nothing. But each new thread starts a sampling period afresh, so one that
//! runs for less is never sampled. What is sampled at a modest rate therefore goes on whole CPUs, where it may.

use std::sync::Arc;

use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::gate::Gate;
use super::hotplug::spare_cpus;
use super::mooring;
use super::plan::{Plan, for_cpu, is_counted, kernel_filter};
use super::watched::Watched;
use super::wiring::{Role, Wire, raise_descriptor_limit};
use crate::attr::{flag, pmu, sample, software};
use crate::{Attr, CatalogEvent, CpuSet, Error, ErrorKind, Notice, Result, Scope};

/// Descriptors left for binaries, outputs and the like.
const SPARE_DESCRIPTORS: u64 = 64;
/// Other tasks are interrupted no more often than this.
const HIGHEST_RATE_HZ: u64 = 10_000;

pub(super) struct Placement {
    /// Those of the plan's events first, in order.
    pub(super) wires: Vec<Wire>,
    /// Whether the side-band records are those of all tasks.
    pub(super) is_wide: bool,
    /// The CPUs that events on threads are opened for, as the kernel requires of those that children inherit.
    /// `None` if descriptors are short, so that each thread has a ring of its own and new ones are not followed.
    pub(super) thread_cpus: Option<CpuSet>,
    pub(super) gate: Option<Arc<Gate>>,
}

impl Placement {
    /// `side_band` is the event that asks for those records. With `names_only` the others give no samples.
    pub(super) fn choose(
        plan: &mut Plan,
        watched: &Watched,
        features: Features,
        side_band: Attr,
        names_only: bool,
    ) -> Result<Self> {
        let may_pick = watched.is_threads() && features.may_watch_cpus(&watched.online);
        let gate = (may_pick && !names_only).then(|| Gate::open(watched)).flatten();
        let (mut wires, mut on_isolated) = (Vec::new(), Vec::new());
        for index in 0..plan.events.len() {
            let mut wire = wire_of(plan, index, watched)?;
            let is_alone = !wire.joins_group && !plan.grouped.contains(&(index + 1));
            if may_pick && wire.on_subjects && is_alone && (names_only || suits_cpus(&wire.attr)) {
                let moved = on_cpus(&wire, gate.as_deref(), watched);
                // Without the gate, the stack of every task on the machine would be copied.
                let is_light = |moved: &Wire| {
                    moved.program != wire.program || !wire.attr.samples(sample::STACK_USER)
                };
                if let Some(moved) = moved.filter(is_light) {
                    let split = (!names_only).then(|| split_at_isolated(&wire, &watched.online));
                    wire = match split.flatten() {
                        Some((ordinary, _))
                            if ordinary.intersection(&watched.online).is_empty() =>
                        {
                            wire
                        }
                        Some((ordinary, isolated)) => {
                            on_isolated.push(Wire { cpus: Some(isolated), ..wire });
                            Wire { cpus: Some(ordinary), ..moved }
                        }
                        None => moved,
                    };
                }
            }
            wires.push(wire);
        }
        wires.append(&mut on_isolated);
        wires.iter_mut().for_each(|wire| wire.matters = !names_only);
        // A task can be named or map code on any CPU, before it joins a cgroup, and after an exec has ended its events.
        let is_wide =
            may_pick || !watched.is_threads() || wires.iter().any(|wire| !wire.on_subjects);
        let names = Wire::new("the records of names and mappings", side_band, Role::SideBand);
        wires.push(Wire { on_subjects: !is_wide, ..names });
        let thread_cpus = Some(watched.online.clone());
        let mut placement = Self { wires, is_wide, thread_cpus, gate };
        placement.fit_descriptors(plan, watched)?;
        Ok(placement)
    }

    /// Whether some event is opened on the target's threads.
    pub(super) fn is_on_threads(&self, watched: &Watched) -> bool {
        watched.is_threads() && self.wires.iter().any(|wire| wire.on_subjects)
    }

    /// Every event on whole CPUs, if all may go there.
    pub(super) fn all_on_cpus(&self, plan: &Plan, watched: &Watched) -> Option<Vec<Wire>> {
        // A probe there would stop every process that maps its file.
        let stays = |(wire, event): (&Wire, &CatalogEvent)| {
            let fields = event.format.iter().flat_map(|format| format.fields());
            wire.on_subjects
                && (wire.attr.has(flag::CONTEXT_SWITCH | flag::INHERIT_STAT)
                    || fields.into_iter().any(|field| field.name().starts_with("__probe_")))
        };
        let moved = self.wires.iter().map(|wire| match wire.on_subjects {
            true => on_cpus(wire, self.gate.as_deref(), watched),
            false => Some(wire.clone()),
        });
        if self.wires.iter().zip(&plan.events).any(stays) { None } else { moved.collect() }
    }

    fn fit_descriptors(&mut self, plan: &mut Plan, watched: &Watched) -> Result<()> {
        let subjects = watched.subjects(&watched.threads()).len();
        let in_use = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let moorings = if mooring::has_uprobes(&plan.events) { subjects } else { 0 };
        let needed = |wires: &[Wire], cpus: &CpuSet| {
            let places = |wire: &Wire| {
                cpus.iter().filter(|&cpu| wire.has_cpu(cpu)).count()
                    * if wire.on_subjects { subjects } else { 1 }
            };
            (wires.iter().map(places).sum::<usize>() + moorings + 4 * cpus.len()) as u64
                + in_use
                + SPARE_DESCRIPTORS
        };
        let (allowed, wanted) = (raise_descriptor_limit(), needed(&self.wires, &watched.online));
        if wanted <= allowed {
            // What is open on a thread for an offline CPU sees it from its first moment.
            let is_ready = |&cpu: &u32| {
                let place = Place { subject: Subject::ThisThread, cpu: Some(cpu) };
                let mut wires = self.wires.iter().filter(|wire| wire.on_subjects);
                wires.all(|wire| !wire.has_cpu(cpu) || opens(&wire.attr, place).is_some())
            };
            if self.is_on_threads(watched) {
                let spare = spare_cpus(&watched.online);
                let all: CpuSet =
                    spare.iter().filter(is_ready).chain(watched.online.iter()).collect();
                if needed(&self.wires, &all) <= allowed {
                    self.thread_cpus = Some(all);
                }
            }
            return Ok(());
        }
        let short = format!(
            "{wanted} descriptors are needed and the hard limit (`ulimit -Hn`) is {allowed}"
        );
        let is_anywhere = |wire: &Wire| wire.cpus.is_none();
        if let Some(moved) = self.all_on_cpus(plan, watched)
            && needed(&moved, &watched.online) <= allowed
        {
            let text = format!("{short}, so all tasks are watched and the target's are picked out");
            plan.notices.push(Notice::new("descriptor_limit", text));
            (self.wires, self.is_wide) = (moved, true);
        } else if watched.is_threads()
            && self.wires.iter().filter(|wire| wire.on_subjects).all(is_anywhere)
            && needed(&self.wires, &CpuSet::from_iter([0])) + 2 * subjects as u64 <= allowed
        {
            let text =
                format!("{short}, so threads and children that start from now on are not followed");
            plan.notices.push(Notice::loss("threads_missed", text));
            self.thread_cpus = None;
        } else {
            let text = format!("{short}; raise it, or watch fewer events, threads or CPUs");
            return Err(Error::new(ErrorKind::Permission, text));
        }
        Ok(())
    }
}

/// An event on the target itself, or on all tasks if it is about the machine.
fn wire_of(plan: &Plan, index: usize, watched: &Watched) -> Result<Wire> {
    let event = &plan.events[index];
    let of_target = event.scope == Scope::Target;
    let limits = [event.cpus.clone(), watched.target.cpus.clone().filter(|_| of_target)];
    let cpus = limits.into_iter().flatten().reduce(|some, others| some.intersection(&others));
    if cpus.as_ref().is_some_and(|cpus| cpus.intersection(&watched.online).is_empty()) {
        let (name, cpus) = (&event.name, &watched.cpus);
        return Err(Error::usage(format!(
            "{name}: cpus= names none of the CPUs being watched ({cpus})"
        )));
    }
    let filter = event.filter.as_ref().filter(|_| event.feeder.is_none());
    let filter = filter.map(|filter| kernel_filter(event, filter));
    Ok(Wire {
        index: Some(index),
        on_subjects: of_target && watched.target.is_tasks() && event.feeder.is_none(),
        feeder: event.feeder.clone(),
        filter: filter.transpose()?.flatten(),
        // A tracepoint's program hangs on its trial.
        program: plan.programs[index].clone().filter(|_| event.attr.pmu != pmu::TRACEPOINT),
        joins_group: is_counted(event) || plan.grouped.contains(&index),
        is_read: is_counted(event),
        cpus,
        ..Wire::new(&event.name, event.attr, Role::Samples)
    })
}

/// The same event on whole CPUs, if it opens there, with the gate's filter if it can take that.
fn on_cpus(wire: &Wire, gate: Option<&Gate>, watched: &Watched) -> Option<Wire> {
    let cpu = watched.online.iter().find(|&cpu| wire.has_cpu(cpu));
    let trial = opens(&wire.attr, Place { subject: Subject::AllTasks, cpu })?;
    // On a tracepoint a program would hide other tasks' events from every tracer.
    let junction = wire.program.as_ref().and_then(|program| program.junction.as_deref());
    let has_room =
        wire.attr.pmu != pmu::TRACEPOINT && (wire.program.is_none() || junction.is_some());
    let filter = gate.filter(|_| has_room).and_then(|gate| gate.filter(junction));
    let filter = filter.filter(|filter| trial.set_program(filter).is_ok());
    let program = filter.or_else(|| wire.program.clone());
    Some(Wire { on_subjects: false, program, ..wire.clone() })
}

/// Its ordinary CPUs and its isolated ones, if some of those are online. An isolated CPU was promised no
/// interrupts, so there the event stays on the target's threads.
fn split_at_isolated(wire: &Wire, online: &CpuSet) -> Option<(CpuSet, CpuSet)> {
    let lists: Vec<_> = ["isolated", "nohz_full"].into_iter().filter_map(CpuSet::listed).collect();
    let is_isolated = |cpu: u32| lists.iter().any(|list| list.contains(cpu));
    online.iter().find(|&cpu| wire.has_cpu(cpu) && is_isolated(cpu))?;
    let possible = CpuSet::listed("possible")?;
    let those = |isolated: bool| {
        possible.iter().filter(|&cpu| wire.has_cpu(cpu) && is_isolated(cpu) == isolated).collect()
    };
    Some((those(false), those(true)))
}

fn opens(attr: &Attr, place: Place) -> Option<Descriptor> {
    Descriptor::open(&for_cpu(attr, place.cpu), place, None).ok()
}

/// Whether a short thread would escape it, and other tasks would hardly feel it.
fn suits_cpus(attr: &Attr) -> bool {
    use software::{PAGE_FAULTS, PAGE_FAULTS_MAJ, PAGE_FAULTS_MIN};
    // The CPU keeps a call stack of branches only for an event on a task.
    if attr.samples(sample::BRANCH_STACK | sample::READ)
        || attr.has(flag::CONTEXT_SWITCH | flag::INHERIT_STAT)
    {
        return false;
    }
    // A frequency holds for all that a CPU counts, so of other events a busy neighbour would get the samples.
    match (period_ns(attr), attr.pmu, attr.config) {
        (Some(period_ns), ..) => period_ns >= 1_000_000_000 / HIGHEST_RATE_HZ,
        _ if attr.has(flag::FREQ) => false,
        (_, pmu::SOFTWARE, PAGE_FAULTS | PAGE_FAULTS_MIN | PAGE_FAULTS_MAJ) => {
            attr.sample_period > 1
        }
        (_, pmu::HARDWARE | pmu::HW_CACHE | pmu::RAW, _) => attr.sample_period >= 500_000,
        _ => false,
    }
}

/// The CPU time between samples, for an event that samples time at a known rate.
pub(super) fn period_ns(attr: &Attr) -> Option<u64> {
    let is_clock = attr.pmu == pmu::SOFTWARE
        && matches!(attr.config, software::CPU_CLOCK | software::TASK_CLOCK);
    let is_cycles = attr.pmu == pmu::HARDWARE && attr.config as u32 == 0;
    match attr.has(flag::FREQ) {
        true if is_clock || is_cycles => 1_000_000_000u64.checked_div(attr.sample_period),
        false if is_clock => Some(attr.sample_period),
        _ => None,
    }
}
