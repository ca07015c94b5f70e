//! From requests to the attrs that this kernel accepts, stepping down where it refuses.

use std::ffi::CString;
use std::io;
use std::sync::Arc;

use perfscope_tracefs::{Expression, TraceFs};

use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::groups::Groups;
use super::refusal::{self, is_denial, sysctl};
use super::{precision, twins};
use crate::attr::events::{Hardware, Software};
use crate::attr::{branch, flag, pmu, sample, software};
use crate::calls;
use crate::request::Program;
use crate::{
    Attr, CatalogEvent, Error, ErrorKind, EventKind, EventRequest, Notice, Rate, Result, Scope,
    StackRequest, Unwind,
};

/// The kernel samples a clock no more often than this, and still gives each sample the period that was asked for.
const SHORTEST_CLOCK_PERIOD_NS: u64 = 10_000;

/// The events to open.
pub(super) struct Plan {
    pub(super) events: Vec<CatalogEvent>,
    /// The BPF filter of each event.
    pub(super) programs: Vec<Option<Program>>,
    /// The events that are sampled in the group of the one before.
    pub(super) grouped: Vec<usize>,
    pub(super) notices: Vec<Notice>,
    /// Each event is first tried once, disabled. The trials stay open until the real events are,
    /// because the kernel waits out an RCU grace period when a tracepoint's last descriptor closes.
    pub(super) trials: Vec<Descriptor>,
    features: Features,
    tracefs: Option<TraceFs>,
}

impl Plan {
    /// `subject` and `cpu` are one of the places that the target's events will be opened on.
    pub(super) fn new(
        requests: &[EventRequest],
        features: Features,
        subject: Subject,
        cpu: u32,
    ) -> Result<Self> {
        let mut plan = Self {
            events: Vec::new(),
            programs: Vec::new(),
            grouped: Vec::new(),
            notices: Vec::new(),
            trials: Vec::new(),
            features,
            tracefs: None,
        };
        let mut opened = false;
        for request in requests {
            if request.fallback && opened {
                continue;
            }
            let subject = if request.scope == Scope::Machine { Subject::AllTasks } else { subject };
            let outcome = plan.add(request, Place { subject, cpu: Some(cpu) });
            opened = outcome.is_ok();
            match outcome {
                Err(error)
                    if request.optional
                        && (error.kind() != ErrorKind::Permission || !plan.events.is_empty()) => {}
                Err(error)
                    if error.kind() == ErrorKind::Permission && request.scope == Scope::Machine =>
                {
                    return Err(
                        error.about(format!("{} has to be watched on all CPUs", request.name()))
                    );
                }
                other => other?,
            }
        }
        if plan.events.is_empty() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "none of the events can be opened on this kernel",
            ));
        }
        twins::refuse_if_mixed_up(&plan.events, features)?;
        // The id follows the address, so either all samples carry one or none does.
        if plan.events.iter().any(|event| event.attr.samples(sample::ADDR)) {
            plan.events.iter_mut().for_each(|event| event.attr.sample_type |= sample::ADDR);
        }
        Ok(plan)
    }

    fn add(&mut self, request: &EventRequest, place: Place) -> Result<()> {
        match &request.kind {
            EventKind::Tracepoint { system, name } => {
                self.add_tracepoints(request, system, name, place)
            }
            EventKind::CpuTime => self.add_cpu_time(request, place),
            EventKind::Pmu(attr) => {
                // The PMU of one kind of core refuses the CPUs of another.
                let cpu = request.cpus.as_ref().and_then(|cpus| cpus.iter().next());
                let cpu = cpu.filter(|_| !matches!(attr.pmu, pmu::SOFTWARE | pmu::TRACEPOINT));
                let place = Place { cpu: cpu.or(place.cpu), ..place };
                self.add_event(request, CatalogEvent::new(request.name(), **attr), place)
            }
            EventKind::Probe(probe) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("{probe} must be added to tracefs before it is opened"),
            )),
            EventKind::Recorded => {
                Err(Error::usage("name the events to watch, or a recording to read"))
            }
        }
    }

    fn add_tracepoints(
        &mut self,
        request: &EventRequest,
        system: &str,
        name: &str,
        place: Place,
    ) -> Result<()> {
        let tracefs = match self.tracefs.take() {
            Some(tracefs) => tracefs,
            None => TraceFs::find_or_mount()?,
        };
        let tracefs = self.tracefs.insert(tracefs);
        let is_glob = [system, name].iter().any(|part| part.contains(['*', '?', '[']));
        let mut names = if is_glob {
            tracefs.matching(system, name)?
        } else {
            vec![(system.into(), name.into())]
        };
        // The tracers' own entries are listed beside the tracepoints, and perf cannot open them.
        names.retain(|(found, _)| found != "ftrace" || system == "ftrace");
        if names.is_empty() {
            return Err(tracefs.unknown_event(system, name).into());
        }
        let formats: Result<Vec<_>, _> =
            names.iter().map(|(system, name)| tracefs.format(system, name)).collect();
        for format in formats? {
            let mut event = CatalogEvent::tracepoint(Arc::new(format));
            event.attr.sample_type = sample::RAW;
            event.name = request.label.clone().unwrap_or(event.name);
            self.add_event(request, event, place)?;
        }
        Ok(())
    }

    fn add_cpu_time(&mut self, request: &EventRequest, place: Place) -> Result<()> {
        let needs_hardware =
            request.exclude.host || request.stack.is_some_and(|stack| stack.unwind == Unwind::Lbr);
        if needs_hardware || request.exclude.guest || !request.prefers_clock {
            let cycles = CatalogEvent::new("cycles", Attr::from(Hardware::CPU_CYCLES));
            let cycles = self.add_event(request, cycles, place);
            if cycles.is_ok() || needs_hardware {
                return cycles;
            }
        }
        if request.exclude.guest {
            self.notice(Notice::new(
                "no_cycle_counter",
                "without a cycle counter, time in guests cannot be left out; it shows as KVM's",
            ));
        }
        self.add_event(
            request,
            CatalogEvent::new("cpu-clock", Attr::from(Software::CPU_CLOCK)),
            place,
        )
    }

    fn add_event(
        &mut self,
        request: &EventRequest,
        mut event: CatalogEvent,
        place: Place,
    ) -> Result<()> {
        (event.scope, event.cpus) = (request.scope, request.cpus.clone());
        self.describe(request, &mut event.attr);
        let trial = self.try_open(&mut event, place, request.is_grouped)?;
        if request.kind == EventKind::CpuTime && event.attr.pmu == pmu::HARDWARE {
            precision::raise(&mut event.attr, request, place);
        }
        let is_followed = event.format.as_deref().is_some_and(calls::is_followed);
        if is_followed && request.rate != Rate::Period(1) {
            return Err(calls::uncountable(&event.name));
        }
        if request.feeder.is_some() {
            (event.feeder, event.filter) = (request.feeder.clone(), request.filter.clone());
        } else if let Some(filter) = &request.filter {
            let for_kernel = kernel_filter(&event, filter)?.filter(|_| !is_followed);
            if for_kernel.is_some_and(|text| trial.set_filter(&text).is_ok()) {
                event.filter = Some(filter.clone());
            } else if request.rate == Rate::Counted {
                return Err(Error::usage(format!(
                    "{}: the kernel cannot apply the filter '{filter}', and a count cannot be filtered afterwards; \
                     compare fields with constants only",
                    event.name
                )));
            } else {
                self.notice(Notice::new(
                    "filter_in_user_space",
                    format!("{} filters '{filter}' in userspace", event.name),
                ));
            }
        }
        let mut program = request.program.clone();
        if let Err(refusal) = self.try_program(request, &event, &trial) {
            // An event can do without one that only leads to others.
            program.take_if(|program| program.junction.is_some()).ok_or(refusal)?;
        }
        // A breakpoint's trial would keep one of the CPU's few debug registers.
        self.trials.extend((event.attr.pmu != pmu::BREAKPOINT).then_some(trial));
        if request.rate == Rate::Counted {
            self.lead_group(&event)?;
        }
        self.grouped.extend(request.is_grouped.then_some(self.events.len()));
        self.insert(event, program);
        Ok(())
    }

    /// A tracepoint runs the programs of all its descriptors for each of them. So its program is set once, here.
    fn try_program(
        &self,
        request: &EventRequest,
        event: &CatalogEvent,
        trial: &Descriptor,
    ) -> Result<()> {
        let same_tracepoint = self.events.iter().position(|other| {
            [other, event].iter().all(|each| each.attr.pmu == pmu::TRACEPOINT)
                && other.attr.config == event.attr.config
        });
        match (same_tracepoint, &request.program) {
            (Some(other), program) if self.programs[other] != *program => {
                Err(Error::usage(format!(
                    "{} is used twice, and a BPF filter on one use would filter the other too",
                    event.name
                )))
            }
            (None, Some(program)) => trial
                .set_program(program)
                .map_err(|cause| refusal::program(&event.name, &event.attr, &cause)),
            _ => Ok(()),
        }
    }

    /// Makes the last sampled event carry the count of `member`.
    fn lead_group(&mut self, member: &CatalogEvent) -> Result<()> {
        let leader = self.events.iter_mut().rfind(|event| !is_counted(event)).ok_or_else(|| {
            Error::usage(format!("{} is counted, and no sampled event reads it", member.name))
        })?;
        leader.attr.sample_type |= sample::READ;
        leader.attr.read_format |= Groups::FORMAT;
        Ok(())
    }

    /// An event that is asked for twice is opened once, with all that either request needs.
    fn insert(&mut self, event: CatalogEvent, program: Option<Program>) {
        let has_stack = |event: &CatalogEvent| event.attr.samples(sample::CALLCHAIN);
        let identity = |event: &CatalogEvent| {
            let levels =
                event.attr.flags & !(flag::EXCLUDE_CALLCHAIN_KERNEL | flag::EXCLUDE_CALLCHAIN_USER);
            (
                event.name.clone(),
                event.filter.clone(),
                event.cpus.clone(),
                event.attr.sample_period,
                levels,
            )
        };
        let Some((twin, _)) = self.events.iter_mut().zip(&self.programs).find(|(other, its)| {
            other.name == event.name && identity(other) == identity(&event) && **its == program
        }) else {
            self.programs.push(program);
            return self.events.push(event);
        };
        if event.scope == Scope::Machine {
            twin.scope = Scope::Machine;
        }
        if !has_stack(twin) {
            twin.attr = event.attr;
        } else if has_stack(&event) {
            twin.attr.flags &= event.attr.flags;
            let depths = [twin.attr.sample_max_stack, event.attr.sample_max_stack];
            twin.attr.sample_max_stack =
                if depths.contains(&0) { 0 } else { depths[0].max(depths[1]) };
        }
    }

    fn describe(&mut self, request: &EventRequest, attr: &mut Attr) {
        let is_clock = attr.pmu == pmu::SOFTWARE
            && matches!(attr.config, software::CPU_CLOCK | software::TASK_CLOCK);
        attr.sample_period = match request.rate {
            Rate::Period(period @ 1..SHORTEST_CLOCK_PERIOD_NS) if is_clock => {
                self.notice(Notice::new("rate_changed", format!(
                    "sampling the clock every {SHORTEST_CLOCK_PERIOD_NS} ns, not {period}: the kernel allows no less"
                )));
                SHORTEST_CLOCK_PERIOD_NS
            }
            Rate::Period(period) => period,
            Rate::Counted => 0,
            Rate::Frequency(wanted) => {
                attr.flags |= flag::FREQ;
                let highest =
                    sysctl("perf_event_max_sample_rate").map_or(wanted, |highest| highest as u64);
                if highest < wanted {
                    self.notice(Notice::new("rate_changed", format!("sampling at {highest} Hz, not {wanted}: that is kernel.perf_event_max_sample_rate")));
                }
                wanted.min(highest)
            }
        };
        let exclude = request.exclude;
        for (wanted, bit) in [
            (exclude.user, flag::EXCLUDE_USER),
            (exclude.kernel, flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV),
            (exclude.host, flag::EXCLUDE_HOST),
            (exclude.guest, flag::EXCLUDE_GUEST),
            (request.counts_threads, flag::INHERIT_STAT),
        ] {
            attr.flags |= if wanted { bit } else { 0 };
        }
        if attr.samples(sample::READ) {
            attr.read_format |= Groups::FORMAT;
        }
        if let Some(stack) = request.stack {
            describe_stack(StackRequest { kernel: stack.kernel && !exclude.kernel, ..stack }, attr);
        }
        if request.user_registers != 0 {
            attr.sample_type |= sample::REGS_USER;
            attr.sample_regs_user |= request.user_registers;
        }
        self.features.complete(attr);
    }

    /// An ordinary user may be allowed the user-level part of an event that is refused whole.
    fn try_open(
        &mut self,
        event: &mut CatalogEvent,
        place: Place,
        is_grouped: bool,
    ) -> Result<Descriptor> {
        let leader = self.trials.last().filter(|_| is_grouped);
        let open = |attr: &Attr| -> io::Result<Descriptor> {
            let mut attr = for_cpu(attr, place.cpu);
            // Only between threads that have inherited all their events can the kernel leave those running.
            let is_thread = matches!(place.subject, Subject::Thread(_));
            attr.flags |= if is_thread { flag::INHERIT } else { 0 };
            match Descriptor::open(&attr, place, leader) {
                // That thread has exited, and the target may have others.
                Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => {
                    Descriptor::open(&attr, Place { subject: Subject::ThisThread, ..place }, leader)
                }
                other => other,
            }
        };
        let mut outcome = open(&event.attr);
        let mut is_narrowed = false;
        let can_narrow = event.attr.pmu != pmu::TRACEPOINT
            && !event.attr.has(flag::EXCLUDE_KERNEL | flag::EXCLUDE_USER);
        if outcome.as_ref().is_err_and(is_denial) && can_narrow {
            event.attr.flags |= flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV;
            // Newer kernels refuse kernel frames too, although no sample would have any.
            if event.attr.samples(sample::CALLCHAIN) {
                event.attr.flags |= flag::EXCLUDE_CALLCHAIN_KERNEL;
            }
            (outcome, is_narrowed) = (open(&event.attr), true);
        }
        if let Some(attr) = refusal::with_guests(&event.attr, &outcome)
            && let Ok(trial) = open(&attr)
        {
            (event.attr, outcome) = (attr, Ok(trial));
            self.notice(refusal::guests_included(&event.name));
        }
        if is_narrowed && outcome.is_ok() {
            self.notice(Notice::new("user_code_only", "only user code is sampled, so time in the kernel is missing; to include it run as root, \
                 or `sudo sysctl kernel.perf_event_paranoid=1`"));
        }
        outcome.map_err(|cause| refusal::explain(&event.name, &event.attr, place, &cause))
    }

    fn notice(&mut self, notice: Notice) {
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }
}

/// Whether it is a member of the group that the last sampled event before it leads.
pub(super) fn is_counted(event: &CatalogEvent) -> bool {
    event.attr.sample_period == 0
}

/// `filter` spelled so that the kernel reads it as we do, if its grammar can say it.
pub(super) fn kernel_filter(event: &CatalogEvent, filter: &str) -> Result<Option<CString>> {
    let format = event.format.as_ref();
    let format =
        format.ok_or_else(|| Error::usage(format!("{} has no fields to filter on", event.name)))?;
    let compiled = Expression::filter(filter, format)
        .map_err(|cause| Error::from(cause).about(&event.name))?;
    if format.names_recipe(filter) {
        return Ok(None);
    }
    Ok(compiled.kernel_filter().and_then(|text| CString::new(text).ok()))
}

fn describe_stack(stack: StackRequest, attr: &mut Attr) {
    attr.sample_type |= sample::CALLCHAIN;
    attr.sample_max_stack = stack.max_depth.unwrap_or(0);
    if !stack.kernel {
        attr.flags |= flag::EXCLUDE_CALLCHAIN_KERNEL;
    }
    if !stack.user || stack.unwind != Unwind::FramePointers {
        attr.flags |= flag::EXCLUDE_CALLCHAIN_USER;
    }
    match stack.unwind {
        _ if !stack.user => {}
        Unwind::FramePointers => {}
        Unwind::Dwarf { stack_size, registers } => {
            attr.sample_type |= sample::REGS_USER | sample::STACK_USER;
            (attr.sample_regs_user, attr.sample_stack_user) = (registers, stack_size);
        }
        Unwind::Lbr => {
            attr.sample_type |= sample::BRANCH_STACK;
            attr.branch_sample_type =
                branch::USER | branch::CALL_STACK | branch::NO_FLAGS | branch::NO_CYCLES;
        }
    }
}

/// A hybrid CPU has a PMU for each kind of core, and a generic event must name the one of its CPU.
pub(crate) fn for_cpu(attr: &Attr, cpu: Option<u32>) -> Attr {
    let mut attr = *attr;
    if matches!(attr.pmu, pmu::HARDWARE | pmu::HW_CACHE) && attr.config >> 32 == 0 {
        let read = |pmu: &str, file: &str| {
            std::fs::read_to_string(format!("/sys/bus/event_source/devices/{pmu}/{file}")).ok()
        };
        let owner = ["cpu_core", "cpu_atom", "cpu_lowpower"].into_iter().find_map(|pmu| {
            let owns = read(pmu, "cpus")?.parse::<crate::CpuSet>().ok()?.contains(cpu?);
            read(pmu, "type").filter(|_| owns)?.trim().parse::<u64>().ok()
        });
        attr.config |= owner.unwrap_or(0) << 32;
    }
    attr
}
