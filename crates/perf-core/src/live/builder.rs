//! The options of a live source, and the steps that open it.

use std::sync::Arc;

use super::cgroup::moves::Moves;
use super::clock::Clock;
use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::groups::Groups;
use super::keeper::{Duties, Keeper};
use super::lineage::Lineage;
use super::lookout::Lookout;
use super::mooring;
use super::placement::{Placement, period_ns};
use super::plan::{Plan, kernel_filter};
use super::roster::{is_living, may_run_on};
use super::sieve::{Rule, Sieve};
use super::survey::Survey;
use super::upkeep::Reach;
use super::waiter::Waiter;
use super::watched::Watched;
use super::wiring::{CgroupHook, Role, Wire, Wiring, raise_descriptor_limit};
use super::{LiveSource, State};
use crate::attr::{flag, sample};
use crate::{
    Catalog, CatalogEvent, Decoder, Error, ErrorKind, EventRequest, Merger, Origin, Result, Scope,
    StackRequest, Target,
};

/// Options for a [`LiveSource`]. The defaults need no tuning.
#[derive(Clone, Debug)]
#[must_use]
pub struct LiveBuilder {
    pub(super) target: Target,
    pub(super) ring_pages: Option<usize>,
    pub(super) wakeup_percent: Option<u8>,
    pub(super) mappings: bool,
    pub(super) data_mappings: bool,
    under_way: Option<Option<StackRequest>>,
    /// Whether the events are silent, and only the side-band records are wanted.
    pub(crate) names_only: bool,
    pub(crate) on_cgroup: Option<CgroupHook>,
}

impl LiveBuilder {
    pub(super) fn new(target: Target) -> Self {
        Self {
            target,
            ring_pages: None,
            wakeup_percent: None,
            mappings: false,
            data_mappings: false,
            under_way: None,
            names_only: false,
            on_cgroup: None,
        }
    }

    /// The data pages of each CPU's ring, a power of two. By default it suits the events and the memory.
    pub fn ring_pages(self, pages: impl Into<Option<usize>>) -> Self {
        Self { ring_pages: pages.into(), ..self }
    }

    /// How full a ring gets before it wakes the reader; 0 for every event.
    pub fn wakeup_percent(self, percent: impl Into<Option<u8>>) -> Self {
        Self { wakeup_percent: percent.into(), ..self }
    }

    /// Reports code mappings even if no event takes a stack or samples the CPU.
    pub fn mappings(self, mappings: bool) -> Self {
        Self { mappings, ..self }
    }

    /// Reports mappings of data too.
    pub fn data_mappings(self, data_mappings: bool) -> Self {
        Self { data_mappings, ..self }
    }

    /// If `wanted`, tells what each of the target's threads is doing, with this much of its stack: see
    /// [`UnderWay`](crate::UnderWay).
    pub fn under_way(self, wanted: bool, stack: Option<StackRequest>) -> Self {
        Self { under_way: wanted.then_some(stack), ..self }
    }

    /// Opens the events, disabled, and forks the target's command. Both begin with [`Source::start`](crate::Source::start).
    pub fn open(self, requests: &[EventRequest]) -> Result<LiveSource> {
        let _span = tracing::info_span!("open").entered();
        tracing::info!(events = requests.len(), "opening events");
        requests
            .iter()
            .for_each(|request| tracing::debug!(name = request.name(), scope = ?request.scope));
        if let Some(pages) =
            self.ring_pages.filter(|&pages| !pages.is_power_of_two() || pages > 1 << 18)
        {
            return Err(Error::usage(format!(
                "a ring cannot have {pages} pages: give a power of two up to 262144"
            )));
        }
        let watched = Watched::new(self.target.clone())?;
        raise_descriptor_limit();
        let features = Features::probe();
        let subject =
            watched.subjects(&watched.threads()).first().copied().unwrap_or(Subject::ThisThread);
        let mut plan =
            Plan::new(requests, features, subject, watched.cpus.iter().next().unwrap_or(0))?;

        let reach = self.reach(requests, &plan.events);
        let mut flags = flag::COMM | flag::COMM_EXEC | flag::TASK | flag::MMAP;
        // `BUILD_ID` is left alone: on many kernels it corrupts the mappings that other tracers get meanwhile.
        flags |= if reach.mappings { flag::MMAP2 | flag::KSYMBOL } else { 0 };
        flags |= if self.data_mappings { flag::MMAP_DATA } else { 0 };
        let mut placement = Placement::choose(
            &mut plan,
            &watched,
            features,
            features.silent(flags),
            self.names_only,
        )?;
        let mut origin = Origin::this_machine()?;
        let mut decoded = plan.events.clone();
        let mut moves = follow_moves(
            &watched,
            &origin,
            features,
            &mut decoded,
            &mut placement.wires,
            &mut plan.trials,
        )?;
        let mut notices = Vec::new();
        let mut wired =
            Wiring::begin(&placement, &self, &watched, features, &plan.events, &mut notices)?;
        // Threads that hand over to one another faster than they can be opened are found only on whole CPUs.
        if notices.iter().any(|notice| notice.code() == "threads_missed")
            && let Some(moved) = placement.all_on_cpus(&plan, &watched)
        {
            drop(wired);
            (placement.wires, placement.is_wide, notices) = (moved, true, Vec::new());
            wired =
                Wiring::begin(&placement, &self, &watched, features, &plan.events, &mut notices)?;
        }
        let (wiring, gear, threads) = wired;
        plan.notices.append(&mut notices);
        for (_, writer) in &gear.writers {
            writer.index.into_iter().for_each(|index| decoded[index].ids.push(writer.id));
        }
        if decoded.iter().any(|event| event.ids.is_empty())
            || watched.is_threads() && !threads.iter().copied().any(is_living)
        {
            return Err(Error::new(
                ErrorKind::NoTarget,
                "the target exited before it could be watched",
            ));
        }
        // A tracepoint's BPF filter hangs on its trial.
        if plan.programs.iter().flatten().all(|program| program.junction.is_some()) {
            plan.trials.clear();
        }

        let (is_on_threads, follows) =
            (placement.is_on_threads(&watched), placement.thread_cpus.is_some());
        let mut duties = Duties::new(&watched);
        duties.thread_cpus = placement.thread_cpus.filter(|_| is_on_threads);
        if duties.thread_cpus.is_some() && placement.is_wide {
            duties.lookout =
                Lookout::open(&watched, &threads, features, true, placement.gate, true);
        }
        if let Some(lookout) =
            duties.lookout.as_mut().filter(|_| mooring::falls_short(&plan.events))
        {
            lookout.await_grandchildren(&threads);
        }
        let rule = |index: usize| match plan.events.get(index).map(|event| event.scope) {
            None => Rule::Move,
            _ if placement.wires[index].feeder.is_some() => Rule::Pass,
            Some(Scope::Target)
                if self.target.is_tasks() && !placement.wires[index].on_subjects =>
            {
                Rule::Pick
            }
            _ => Rule::Pass,
        };
        let on_threads = placement.wires.iter().filter(|wire| is_on_threads && wire.on_subjects);
        let on_threads = on_threads
            .filter(|wire| wire.cpus.as_ref().is_none_or(|cpus| may_run_on(&threads, cpus)));
        let thread_period_ns = on_threads.filter_map(|wire| period_ns(&wire.attr)).max();

        origin.target_tids = self.target.is_tasks().then(|| threads.clone());
        origin.awaited_exec = watched.followed_command().filter(|_| features.has(flag::COMM_EXEC));
        origin.target_cpus = self.target.cpus.clone();
        let decoder = Decoder::new(&Catalog::new(decoded.clone(), Origin::default()))?;
        let first_decoder = Arc::new(decoder.clone());
        moves.iter_mut().for_each(|moves| moves.set_decoder(Arc::clone(&first_decoder)));
        let mut sieve = Sieve {
            rules: (0..decoded.len()).map(rule).collect(),
            lineage: Lineage::new(&watched.target, true),
            is_wide: placement.is_wide,
            has_strangers: placement.is_wide && self.target.is_tasks(),
            loses_stripped: is_on_threads && duties.lookout.is_none(),
            dormant: watched.followed_command(),
            strangers: Default::default(),
            is_unsure: false,
            reach,
            moves,
        };
        sieve.lineage.add_listed(&threads);
        decoded.truncate(plan.events.len());
        let mut catalog = Catalog::new(decoded, origin);
        let clock = Clock::new(features, &decoder)?;
        catalog.origin.wall_clock_offset_ns =
            catalog.origin.wall_clock_offset_ns.map(|offset| offset - clock.offset().0);
        let (waiter, command_end) =
            (Waiter::new()?, watched.command.as_ref().and_then(|one| one.end()));
        command_end.iter().try_for_each(|end| waiter.add(end))?;

        let mut source = LiveSource {
            alike: wiring.alike.clone(),
            keeper: Keeper::new(wiring, duties)?,
            survey: self.under_way.map(Survey::new).unwrap_or_default(),
            requests: requests.to_vec(),
            notices: plan.notices,
            merger: Merger::default(),
            lanes: Vec::new(),
            gaps: Vec::new(),
            retired_ids: Vec::new(),
            may_lack_names: false,
            may_have_stragglers: is_on_threads && watched.followed_command().is_none(),
            is_prepared: false,
            state: State::Opened,
            window: 0..=u64::MAX,
            delivered_ns: 0,
            next_upkeep_ns: 0,
            _trials: plan.trials,
            _command_end: command_end,
            groups: Groups::of(&catalog),
            follower: crate::calls::Follower::of(&catalog),
            #[cfg(feature = "bpf")]
            operands: crate::bpf::operands::Operands::of(&catalog)?,
            catalog,
            decoder,
            first_decoder,
            sieve,
            follows,
            thread_period_ns,
            waiter,
            clock,
            features,
            watched,
        };
        source.take_gear(0, gear);
        Ok(source)
    }

    fn reach(&self, requests: &[EventRequest], events: &[CatalogEvent]) -> Reach {
        let only_tells_time = |event: &CatalogEvent| {
            let mut named =
                requests.iter().filter(|request| request.name() == event.name).peekable();
            named.peek().is_some() && named.all(|request| request.is_without_addresses)
        };
        let shows_addresses = |event: &CatalogEvent| {
            event.format.is_none() && !only_tells_time(event)
                || event.attr.samples(sample::CALLCHAIN)
        };
        let is_wide =
            |event: &&CatalogEvent| event.scope == Scope::Machine || !self.target.is_tasks();
        let mut wide = events.iter().filter(is_wide).peekable();
        Reach {
            mappings: self.mappings || self.data_mappings || events.iter().any(shows_addresses),
            all_names: wide.peek().is_some(),
            all_mappings: wide.any(|event| shows_addresses(event) || self.mappings),
            data_mappings: self.data_mappings,
        }
    }
}

/// For a target of cgroups, adds the events that tell who enters and leaves them.
fn follow_moves(
    watched: &Watched,
    origin: &Origin,
    features: Features,
    events: &mut Vec<CatalogEvent>,
    wires: &mut Vec<Wire>,
    trials: &mut Vec<Descriptor>,
) -> Result<Option<Moves>> {
    let Some(names) = watched.cgroup_names.clone() else { return Ok(None) };
    let mut moves = Moves::new(names, watched.cgroups.clone());
    let place = Place { subject: Subject::AllTasks, cpu: watched.online.iter().next() };
    let can_open = |event: &mut CatalogEvent| {
        event.attr.sample_type |= events[0].attr.sample_type & sample::ADDR;
        // Their fields hold the first namespace's pids.
        !origin.in_pid_namespace
            && Descriptor::open(&event.attr, place, None).map(|trial| trials.push(trial)).is_ok()
    };
    let traced = moves.events(events.len(), features, can_open);
    for event in traced.into_iter().flatten() {
        let filter = event.filter.as_ref().map(|filter| kernel_filter(&event, filter));
        let (index, filter) = (Some(events.len()), filter.transpose()?.flatten());
        wires.push(Wire { index, filter, ..Wire::new(&event.name, event.attr, Role::SideBand) });
        events.push(event);
    }
    let witness = Wire::new("the records of a cgroup", features.silent(flag::COMM), Role::Witness);
    // A cgroup that the perf_event controller does not reach can still be followed by its lists and the tracepoints.
    let opens = |&subject: &Subject| {
        Descriptor::open(&witness.attr, Place { subject, ..place }, None).is_ok()
    };
    if watched.subjects(&[]).iter().all(opens) {
        wires.push(Wire { on_subjects: true, ..witness });
    }
    Ok(Some(moves))
}
