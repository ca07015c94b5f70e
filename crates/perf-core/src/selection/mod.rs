//! From what a source delivers to what was asked for: names, filters, CPUs and the target.

mod tasks;

use std::sync::Arc;

use perfscope_tracefs::{EventFormat, Expression, glob_match};

pub use self::tasks::TargetTasks;
use crate::attr::{flag, pmu, sample, software};
use crate::error::nearest;
use crate::forward::Peer;
use crate::{
    Attr, Catalog, CatalogEvent, CpuSet, Error, Event, EventKind, EventRequest, Exclude, Notice,
    Privilege, Rate, Result, Scope,
};

/// The most events that an error names.
const LISTED: usize = 12;

/// One requested event, found in a catalog. A request with a glob gives several.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Slot {
    /// Its place in [`Selection::slots`].
    pub number: usize,
    /// The place of the request that it answers.
    pub request: usize,
    /// Its place in the catalog.
    pub index: usize,
    /// The event's name.
    pub name: String,
    /// The scope of its request. With [`Scope::Machine`] it is filled by what does not concern the target too.
    pub scope: Scope,
    /// How it was opened.
    pub attr: Attr,
    /// A tracepoint's fields.
    pub format: Option<Arc<EventFormat>>,
    /// The host that it is pulled from. The target does not apply to such an event.
    pub peer: Option<Arc<Peer>>,
    tests: Option<Arc<Tests>>,
}

/// What the source has not already seen to.
#[derive(Debug)]
struct Tests {
    filter: Option<Expression>,
    cpus: Option<CpuSet>,
    fired_by_target: bool,
    not_pid: Option<u32>,
    exclude: Exclude,
}

impl Slot {
    /// Whether `concerns` and `filter` can turn an event away. Usually the source has seen to everything.
    #[inline]
    #[doc(hidden)]
    pub fn is_tested(&self) -> bool {
        self.tests.is_some()
    }

    /// Whether an occurrence is on the CPUs, of the tasks and at the privilege level that were asked for.
    #[inline]
    pub fn concerns(&self, event: &Event<'_>, target: &TargetTasks) -> bool {
        let Some(tests) = &self.tests else { return true };
        let is_user = matches!(event.privilege, Privilege::User | Privilege::GuestUser);
        let is_guest = matches!(event.privilege, Privilege::GuestKernel | Privilege::GuestUser);
        tests.not_pid != Some(event.pid)
            && !(if is_user { tests.exclude.user } else { tests.exclude.kernel })
            && !(if is_guest { tests.exclude.guest } else { tests.exclude.host })
            && tests.cpus.as_ref().is_none_or(|cpus| cpus.contains(event.cpu))
            && (!tests.fired_by_target || target.fired(event))
    }

    /// The request's filter, if the source has not applied it and the consumer must.
    #[inline]
    pub fn filter(&self) -> Option<&Expression> {
        self.tests.as_ref()?.filter.as_ref()
    }

    /// The format, or an error saying that this event has no fields.
    pub fn require_format(&self) -> Result<&Arc<EventFormat>> {
        self.format.as_ref().ok_or_else(|| {
            Error::usage(format!("{} has no fields; only tracepoints do", self.name))
        })
    }
}

/// Requests matched to a catalog.
#[derive(Clone, Debug)]
pub struct Selection {
    slots: Vec<Slot>,
    by_index: Vec<Vec<Slot>>,
    notices: Vec<Notice>,
}

impl Selection {
    /// Finds each request in the catalog. If a recording lacks some, the error says how to record them.
    pub fn new(requests: &[EventRequest], catalog: &Catalog, target: &TargetTasks) -> Result<Self> {
        Self::with_peers(requests, &[], catalog, target)
    }

    /// As `new`. A request that has a [`Peer::number`] at its place in `peers` is found among that peer's events.
    #[doc(hidden)]
    pub fn with_peers(
        requests: &[EventRequest],
        peers: &[Option<usize>],
        catalog: &Catalog,
        target: &TargetTasks,
    ) -> Result<Self> {
        let mut selection = Self {
            slots: Vec::new(),
            by_index: vec![Vec::new(); catalog.events.len()],
            notices: Vec::new(),
        };
        let mut missing = Vec::new();
        for (position, request) in requests.iter().enumerate() {
            let peer = peers.get(position).copied().flatten();
            let found = find(request, peer, catalog);
            if let Some(peer) = peer.filter(|_| found.is_empty()) {
                return Err(not_pushed(request, peer, catalog));
            }
            if found.is_empty() && !request.optional && !missing.contains(&request.name()) {
                missing.push(request.name());
            }
            for index in found {
                selection.add(position, request, index, catalog, target)?;
            }
        }
        selection.notices.extend(fired_elsewhere(&selection.slots, requests, catalog));
        if missing.is_empty() { Ok(selection) } else { Err(lacking(&missing, requests, catalog)) }
    }

    fn add(
        &mut self,
        position: usize,
        request: &EventRequest,
        index: usize,
        catalog: &Catalog,
        target: &TargetTasks,
    ) -> Result<()> {
        let event = &catalog.events[index];
        let mut slot = Slot {
            number: self.slots.len(),
            request: position,
            index,
            name: event.name.clone(),
            scope: if event.peer.is_some() { Scope::Target } else { request.scope },
            attr: event.attr,
            format: event.format.clone(),
            peer: event.peer.clone(),
            tests: None,
        };
        let filter =
            match request.filter.as_ref().filter(|&filter| event.filter.as_ref() != Some(filter)) {
                // It is in words, and whoever reads those records applies it.
                Some(_) if event.name == crate::system_calls::EVENT => None,
                Some(filter) => Some(Expression::filter(filter, slot.require_format()?)?),
                None => None,
            };
        if let Some(recorded) =
            event.filter.as_ref().filter(|&recorded| request.filter.as_ref() != Some(recorded))
        {
            let verb = if event.peer.is_some() { "is pushed" } else { "was recorded" };
            self.notices.push(Notice::new(
                "recorded_filtered",
                format!("{} {verb} only where '{recorded}'; the rest is missing here", event.name),
            ));
        }
        if request.stack.is_some() && event.peer.is_some() && !takes_stacks(&event.attr) {
            self.notices.push(Notice::new(
                "no_stacks",
                format!("{} is pulled without stacks; add -g where it is pushed, or give a file as --input", event.name),
            ));
        } else if request.stack.is_some()
            && request.kind != EventKind::Recorded
            && !takes_stacks(&event.attr)
        {
            self.notices.push(Notice::new(
                "no_stacks",
                format!("{} was recorded without stacks; record with -g to have them", event.name),
            ));
        }
        if !catalog.origin.live && event.peer.is_none() {
            check_choice(request, event, catalog, target)?;
            self.notices.extend(thinned(request, event));
        }
        let is_syscall =
            event.format.as_ref().is_some_and(|format| format.system().ends_with("syscalls"));
        let tests = Tests {
            filter,
            cpus: request.cpus.clone().filter(|cpus| event.cpus.as_ref() != Some(cpus)),
            fired_by_target: request.scope == Scope::Target
                && event.peer.is_none()
                && (target.is_narrowed()
                    || event.scope == Scope::Machine && !target.is_everything()),
            not_pid: catalog
                .origin
                .reader_pid
                .filter(|_| is_syscall && event.peer.is_none() && !target.is_tasks()),
            exclude: if catalog.origin.live { Exclude::default() } else { request.exclude },
        };
        let Tests { filter, cpus, fired_by_target, not_pid, exclude } = &tests;
        if filter.is_some()
            || cpus.is_some()
            || *fired_by_target
            || not_pid.is_some()
            || *exclude != Exclude::default()
        {
            slot.tests = Some(Arc::new(tests));
        }
        self.by_index[index].insert(0, slot.clone());
        self.slots.push(slot);
        Ok(())
    }

    /// All slots, in the order of their requests.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// The slots that a catalog's event feeds, the last one first: where one occurrence both ends
    /// a pair and begins the next, the end has to be seen first.
    #[inline]
    pub fn slots_of(&self, index: usize) -> &[Slot] {
        self.by_index.get(index).map_or(&[], Vec::as_slice)
    }

    /// Ways in which the catalog holds less than was asked for.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }
}

fn takes_stacks(attr: &Attr) -> bool {
    attr.samples(sample::CALLCHAIN | sample::STACK_USER | sample::BRANCH_STACK)
}

fn is_clock(attr: &Attr) -> bool {
    attr.pmu == pmu::SOFTWARE && matches!(attr.config, software::CPU_CLOCK | software::TASK_CLOCK)
}

/// Refuses to pick from a recorded event what it cannot hold, as the answer would be a false 0.
fn check_choice(
    request: &EventRequest,
    event: &CatalogEvent,
    Catalog { origin, .. }: &Catalog,
    target: &TargetTasks,
) -> Result<()> {
    let CatalogEvent { name, attr, .. } = event;
    let refuse = |why: String| Err(Error::input(format!("{name} was recorded {why}")));
    // Sources other than perf.data need not describe their samples.
    let lacks = |bit| attr.sample_type != 0 && !attr.samples(bit);
    let picks_cpus = target.is_narrowed() && !target.has_cpu(Event::UNKNOWN);
    if lacks(sample::CPU) && (picks_cpus || request.cpus.is_some()) {
        return refuse(
            "without its CPU, so it cannot be picked by CPU; perf records that with --sample-cpu"
                .into(),
        );
    }
    if let (true, Some(held), Scope::Target) = (picks_cpus, &origin.target_cpus, event.scope)
        && !held.iter().any(|cpu| target.has_cpu(cpu))
    {
        return refuse(format!("only with -C {held}, which has none of the CPUs asked for"));
    }
    let Exclude { user, kernel, host, .. } = request.exclude;
    let levels = [
        (user && attr.has(flag::EXCLUDE_KERNEL), "the kernel"),
        (kernel && attr.has(flag::EXCLUDE_USER), "user code"),
        (host && attr.has(flag::EXCLUDE_GUEST), "guests"),
    ];
    match levels.iter().find(|(is_missing, _)| *is_missing) {
        Some((_, level)) => refuse(format!("without {level}, and all else is excluded now")),
        None => Ok(()),
    }
}

/// A notice if every occurrence was asked for, and the recording has only some.
fn thinned(
    request: &EventRequest,
    CatalogEvent { name, attr, .. }: &CatalogEvent,
) -> Option<Notice> {
    let period = attr.sample_period;
    let rate = match request.rate {
        _ if request.kind == EventKind::Recorded || is_clock(attr) => return None,
        Rate::Period(1) if attr.has(flag::FREQ) => format!("-F {period}"),
        Rate::Period(1) if period > 1 => format!("-c {period}"),
        _ => return None,
    };
    Some(Notice::new(
        "recorded_thinned",
        format!(
            "{name} was recorded with {rate}, so most occurrences may be missing here; -c 1 records all"
        ),
    ))
}

/// A notice if events that are needed from all tasks were recorded only where the target fired them.
fn fired_elsewhere(slots: &[Slot], requests: &[EventRequest], catalog: &Catalog) -> Option<Notice> {
    // Others, such as a system call's return, are watched everywhere though only the target fires them.
    const ABOUT_OTHERS: [&str; 5] =
        ["sched:sched_wak", "sched:sched_switch", "sched:sched_migrate", "block:", "kmem:"];
    let is_partial = |slot: &&Slot| {
        slot.scope == Scope::Machine
            && ABOUT_OTHERS.iter().any(|start| slot.name.starts_with(start))
            && catalog.events[slot.index].scope == Scope::Target
            && requests[slot.request].kind != EventKind::Recorded
    };
    let name = &slots.iter().find(is_partial)?.name;
    (!catalog.origin.live && catalog.origin.target_tids.is_some()).then(|| {
        let text = format!(
            "{name} was recorded only where the target fired it, so what other tasks fired about the \
             target is missing here; record with -a to have all"
        );
        Notice::new("fired_elsewhere", text)
    })
}

/// Whether two events that sample CPU time would both see the same moment.
fn overlap(a: &Attr, b: &Attr) -> bool {
    let share = |level| !a.has(level) && !b.has(level);
    a.config >> 32 == b.config >> 32 && (share(flag::EXCLUDE_USER) || share(flag::EXCLUDE_KERNEL))
}

/// The catalog's events that answer `request`: one for each name, and no CPU time twice.
fn find(request: &EventRequest, peer: Option<usize>, catalog: &Catalog) -> Vec<usize> {
    let matching = |test: &dyn Fn(&CatalogEvent) -> bool| -> Vec<usize> {
        let fits = |event| peer_number(event) == peer && test(event);
        (0..catalog.events.len()).filter(|&index| fits(&catalog.events[index])).collect()
    };
    let is_software = |event: &CatalogEvent, config| {
        (event.attr.pmu, event.attr.config) == (pmu::SOFTWARE, config)
    };
    let candidates = match (&request.kind, &request.label) {
        (EventKind::Recorded, _) => return matching(&|event| !is_software(event, software::DUMMY)),
        (EventKind::CpuTime, _) => {
            // On a hybrid CPU the upper half of `config` names the PMU, and there is an event for each.
            let cycles =
                matching(&|event| event.attr.pmu == pmu::HARDWARE && event.attr.config as u32 == 0);
            if cycles.is_empty() { matching(&|event| is_clock(&event.attr)) } else { cycles }
        }
        (EventKind::Pmu(attr), label) => {
            let named = matching(&|event| Some(&event.name) == label.as_ref());
            let identity = |attr: &Attr| (attr.pmu, attr.config, attr.config1);
            if named.is_empty() {
                matching(&|event| identity(&event.attr) == identity(attr))
            } else {
                named
            }
        }
        (_, Some(name)) | (EventKind::Probe(name), None) => matching(&|event| event.name == *name),
        (EventKind::Tracepoint { system, name }, None) => matching(&|event| {
            event.format.as_ref().is_some_and(|format| {
                glob_match(system.as_bytes(), format.system().as_bytes())
                    && glob_match(name.as_bytes(), format.name().as_bytes())
            })
        }),
    };
    let fit = |index: usize| {
        let event = &catalog.events[index];
        (
            event.filter.is_none() || event.filter == request.filter,
            event.cpus.is_none() || event.cpus == request.cpus,
            event.scope == Scope::Machine || request.scope == Scope::Target,
            !event.attr.has(flag::EXCLUDE_USER) && !event.attr.has(flag::EXCLUDE_KERNEL),
            takes_stacks(&event.attr) || request.stack.is_none(),
            (event.filter == request.filter, event.cpus == request.cpus),
        )
    };
    let are_rivals = |a: usize, b: usize| {
        let (a, b) = (&catalog.events[a], &catalog.events[b]);
        a.name == b.name || request.kind == EventKind::CpuTime && overlap(&a.attr, &b.attr)
    };
    let mut chosen: Vec<usize> = Vec::new();
    for index in candidates {
        match chosen.iter().position(|&other| are_rivals(other, index)) {
            Some(at) if fit(index) > fit(chosen[at]) => {
                chosen[at] = index;
                chosen.retain(|&other| other == index || !are_rivals(other, index));
            }
            Some(_) => {}
            None => chosen.push(index),
        }
    }
    chosen
}

fn peer_number(event: &CatalogEvent) -> Option<usize> {
    event.peer.as_ref().map(|peer| peer.number)
}

fn not_pushed(request: &EventRequest, peer: usize, catalog: &Catalog) -> Error {
    let offered = catalog.events.iter().filter(|event| peer_number(event) == Some(peer));
    let mut names: Vec<&str> = offered.map(|event| event.name.as_str()).take(LISTED + 1).collect();
    match names.len() {
        0 => names.push("no tracepoint"),
        1..=LISTED => {}
        _ => names[LISTED] = "...",
    }
    Error::input(format!(
        "{} is not pushed where it is pulled from, which has {}",
        request.name(),
        names.join(", ")
    ))
}

fn lacking(missing: &[String], requests: &[EventRequest], catalog: &Catalog) -> Error {
    let own = catalog.events.iter().filter(|event| event.peer.is_none());
    let mut held: Vec<&str> = own.map(|event| event.name.as_str()).collect();
    let hint =
        nearest(&missing[0], held.iter().copied()).map(|name| format!(" (did you mean {name}?)"));
    if held.len() > LISTED {
        held.splice(LISTED.., ["..."]);
    }
    let readers = match held.contains(&crate::system_calls::EVENT) {
        true => ", which `trace --input` and `syscalls --by file,peer --input` read",
        false => "",
    };
    let mut line = String::from("perfscope record");
    if requests.iter().any(|request| request.scope == Scope::Machine) {
        line += " -a";
    }
    if requests.iter().any(|request| request.stack.is_some()) {
        line += " -g";
    }
    for name in requests.iter().filter(|request| !request.optional).map(EventRequest::name) {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-:".contains(&byte));
        let option = if plain { format!(" -e {name} ") } else { format!(" -e '{name}' ") };
        if !format!("{line} ").contains(&option) {
            line += option.trim_end();
        }
    }
    Error::input(format!(
        "the recording lacks {}{}; it has {}{readers}. This would record what is needed:\n    {line} -- COMMAND",
        missing.join(", "),
        hint.unwrap_or_default(),
        held.join(", ")
    ))
}
