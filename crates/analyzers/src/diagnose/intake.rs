//! Turns events into the steps of an [`Account`].

use perfscope_core::attr::{flag, pmu, sample};
use perfscope_core::{Attr, Error, Event, Loss, Result, Scope, SideBand, Slot, UnderWay};
use rustc_hash::FxHashMap;

use super::account::Account;
use super::cause::Activity;
use super::events::{self, Role};
use super::registers::CallRegisters;
use super::shape::{Shapes, Wait};
use super::signs::Sign;
use super::switch_records::SwitchRecords;
use super::twins::Twins;
use crate::lock_model::FutexWait;
use crate::task_model::{Coverage, Gaps, MAX_CPUS, Model, State, Thread};
use crate::{Context, StackId};

const MAX_TIMER_FUNCTIONS: usize = 4096;
/// `TRACE_FLAG_HARDIRQ` and `TRACE_FLAG_SOFTIRQ`.
const IN_INTERRUPT: i64 = 0x08 | 0x10;

#[derive(Clone, Copy, Debug)]
enum TimerUse {
    Wakeup,
    Refill,
    /// The kernel's own housekeeping, or not known.
    Other,
}

/// The kernel's numbers for the task that is on a CPU and for the one that last left it.
#[derive(Clone, Copy, Debug, Default)]
struct Occupants {
    current: u32,
    left: u32,
}

#[derive(Debug, Default)]
pub(super) struct Intake {
    pub(super) account: Account,
    pub(super) shapes: Shapes,
    roles: Vec<Role>,
    model: Model,
    model_slots: Vec<Slot>,
    /// In place of the model, where the scheduler cannot be traced.
    records: Option<(SwitchRecords, Gaps)>,
    cpus: Vec<Occupants>,
    pub(super) twins: Twins,
    timer_uses: FxHashMap<i64, TimerUse>,
    pub(super) has_samples: bool,
    pub(super) has_wait_stacks: bool,
}

impl Intake {
    pub(super) fn release_stacks(&mut self) -> Vec<StackId> {
        self.shapes.forget_stacks();
        self.account.stacks().chain(self.twins.release_stacks()).collect()
    }

    pub(super) fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        (self.roles, self.model_slots) = events::assign(slots)?;
        self.bind_samples(slots);
        let with_role = |test: fn(&Role) -> bool| {
            slots.iter().zip(&self.roles).find(|(_, role)| test(role)).map(|(slot, _)| slot)
        };
        let switch = self.model_slots.iter().find(|slot| slot.name.ends_with("sched_switch"));
        if let Some(switch) = switch {
            self.model = Model::new(events::watch());
            self.model.bind(&self.model_slots, cx)?;
            let (event, origin) = (&cx.catalog().events[switch.index], cx.origin());
            self.account.sees_wakers = true;
            self.account.sees_all_switches = event.scope == Scope::Machine
                && event.filter.is_none()
                && (origin.live || origin.reader_pid.is_some());
        } else if cx.catalog().events.iter().any(|event| event.attr.has(flag::CONTEXT_SWITCH)) {
            self.records = Some(Default::default());
        } else if cx.origin().live {
            return Err(Error::usage(
                "before Linux 4.3, context switches can be seen only through tracefs; run as root",
            ));
        } else {
            return Err(Error::input(
                "the recording has no context switches, so it cannot show any waiting; `perfscope report` \
                 shows its samples. This would record what is needed:\n    \
                 perfscope diagnose --record FILE -- COMMAND",
            ));
        }
        let leaving = with_role(|role| matches!(role, Role::Leaving));
        self.has_wait_stacks = leaving.into_iter().chain(switch).any(|slot| {
            slot.attr.samples(sample::CALLCHAIN) && !slot.attr.has(flag::EXCLUDE_KERNEL)
        });
        // Reading the kernel's symbols takes a while, which is better spent before the rings fill.
        let has_names = cx.origin().live && cx.symbolizer().kernel_address_of("schedule").is_some();
        self.account.signs.sees_refills =
            has_names && with_role(|role| matches!(role, Role::Timer { .. })).is_some();
        Ok(())
    }

    /// A sample stands for all time until the next. So samples of one level serve only if their period tells
    /// how much of that was spent at the other.
    fn bind_samples(&mut self, slots: &[Slot]) {
        let is_sample = |role: &Role| matches!(role, Role::Sample);
        let sampled = slots.iter().zip(&self.roles).filter(|(_, role)| is_sample(role));
        let attrs: Vec<Attr> = sampled.map(|(slot, _)| slot.attr).collect();
        let [has_user, has_kernel] = [flag::EXCLUDE_USER, flag::EXCLUDE_KERNEL]
            .map(|level| attrs.iter().any(|attr| !attr.has(level)));
        let period_ns = attrs.first().and_then(|attr| match attr.has(flag::FREQ) {
            true => 1_000_000_000u64.checked_div(attr.sample_period),
            false => (attr.pmu == pmu::SOFTWARE).then_some(attr.sample_period),
        });
        self.account.user_period_ns = period_ns.filter(|_| !has_kernel);
        self.has_samples = has_user && (has_kernel || period_ns.is_some());
        if !self.has_samples {
            self.roles.iter_mut().filter(|role| is_sample(role)).for_each(|it| *it = Role::Unused);
        }
    }

    pub(super) fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let (payload, now_ns) = (event.payload, event.time_ns);
        match self.roles[slot.number] {
            Role::Model(number, is_birth) => self.scheduled(number, is_birth, event, cx),
            _ if now_ns < self.account.sighted_ns => {}
            Role::Unused => {}
            Role::Sample => self.sample(event, &slot.attr, cx),
            Role::FaultSample if self.account.user_period_ns.is_none() => {}
            Role::FaultSample => {
                if let Some(place) = self.running(event, cx) {
                    self.account.faulted(place, now_ns, event.period, cx.stack(event));
                }
            }
            Role::Leaving => self.leaving(event, &slot.attr, cx),
            Role::Migration { task, from_cpu } => {
                if let Some(task) =
                    self.model.find(task.tid(event)).filter(|it| self.model.is_wanted(it))
                {
                    self.account.history.migrated(task.id, now_ns, from_cpu.read(payload) as u32);
                }
            }
            Role::Timer { timer, function, current } => {
                self.occupy(event.cpu, current.read(payload) as u32);
                match self.timer_use(function.read(payload), cx) {
                    TimerUse::Wakeup => self.account.signs.note(event.cpu, now_ns, Sign::Timer),
                    TimerUse::Refill => {
                        self.account.quotas.refilled(now_ns, timer.read(payload) as u64)
                    }
                    TimerUse::Other => {}
                }
            }
            Role::Submission { device, current } => {
                if let Some(place) = self.account.find(current.read(payload) as u32) {
                    self.account.tasks[place].waiting.disk =
                        Some((device.read(payload) as u32, true));
                }
            }
            Role::Completion { device } => {
                self.account.signs.note(event.cpu, now_ns, Sign::Disk(device.read(payload) as u32));
            }
            Role::Packet { current, flags } => {
                if flags.read(payload) & IN_INTERRUPT == 0 {
                    self.account.signs.note(
                        event.cpu,
                        now_ns,
                        Sign::Packet(current.read(payload) as u32),
                    );
                }
            }
        }
    }

    fn cpu(&mut self, cpu: u32) -> Option<&mut Occupants> {
        if cpu < MAX_CPUS && cpu as usize >= self.cpus.len() {
            self.cpus.resize(cpu as usize + 1, Occupants::default());
        }
        self.cpus.get_mut(cpu as usize)
    }

    /// Notes who an event shows to be on a CPU.
    fn occupy(&mut self, cpu: u32, kernel_tid: u32) {
        let Some(cpu) = self.cpu(cpu) else { return };
        let believed = std::mem::replace(&mut cpu.current, kernel_tid);
        if believed != kernel_tid && self.cpus.iter().all(|other| other.current != believed) {
            self.account.displace(believed);
        }
    }

    fn timer_use(&mut self, function: i64, cx: &mut Context<'_>) -> TimerUse {
        if self.timer_uses.len() >= MAX_TIMER_FUNCTIONS {
            self.timer_uses.clear();
        }
        *self.timer_uses.entry(function).or_insert_with(|| {
            match cx.environment().kernel_symbol(function as u64).map(|(name, _)| name) {
                Some("sched_cfs_period_timer") => TimerUse::Refill,
                Some("hrtimer_wakeup" | "timerfd_tmrproc" | "it_real_fn" | "posix_timer_fn") => {
                    TimerUse::Wakeup
                }
                _ => TimerUse::Other,
            }
        })
    }

    /// In a pid namespace, samples and tracepoints number a thread differently, so its CPU has to tell.
    fn kernel_tid(&mut self, event: &Event<'_>, has_left: bool, cx: &Context<'_>) -> Option<u32> {
        let tid = if cx.origin().in_pid_namespace && self.account.sees_wakers {
            self.cpu(event.cpu).map(|cpu| if has_left { cpu.left } else { cpu.current })?
        } else {
            event.tid
        };
        Some(tid).filter(|tid| ![0, Event::UNKNOWN].contains(tid))
    }

    /// The task that a sample is of.
    fn running(&mut self, event: &Event<'_>, cx: &mut Context<'_>) -> Option<usize> {
        let (kernel_tid, name) = (self.kernel_tid(event, false, cx)?, cx.task_name(event.tid));
        if let Some((records, _)) = &mut self.records {
            if records.state(event.tid) != State::Running {
                records.change(event.pid, event.tid, name, State::Running, event.time_ns);
                self.take_records(cx);
            }
            return self.account.find(kernel_tid);
        }
        self.occupy(event.cpu, kernel_tid);
        let unseen = Thread { kernel_tid, ..Thread::default() };
        let mut thread = self.model.find(kernel_tid).copied().unwrap_or(unseen);
        if ![0, Event::UNKNOWN].contains(&event.tid) {
            (thread.tid, thread.pid) = (Some(event.tid), Some(event.pid));
            thread.name = if name.is_empty() { thread.name } else { name };
        }
        let place = self.account.place_of(&thread, cx.span().start);
        self.account.tasks[place].thread = thread;
        Some(place)
    }

    fn scheduled(
        &mut self,
        number: usize,
        is_birth: bool,
        event: &Event<'_>,
        cx: &mut Context<'_>,
    ) {
        let (slot, now_ns) = (&self.model_slots[number], event.time_ns);
        let (model, account) = (&mut self.model, &mut self.account);
        if self.records.is_some() {
            return;
        }
        model.event(slot, event, cx);
        let woken = model.woken(slot, event).filter(|_| !model.is_blind(now_ns));
        if let Some(child) = woken.filter(|_| is_birth) {
            let parent = model.intervals().last().and_then(|birth| birth.waker);
            account.born(child, parent.map(|parent| parent.kernel_tid()), now_ns);
        } else if let Some(woken) = woken {
            let place = account.place_of(woken, cx.span().start);
            account.tasks[place].waiting.sign = account.signs.explain(event.cpu, now_ns);
        }
        let switched = model.switched(slot);
        let (left, came) = switched.map_or((None, None), |it| (it.left, it.came));
        let (left, came) =
            (left.map(|run| (run, model.thread(run.task))), came.map(|it| model.thread(it.task)));
        if switched.is_some() {
            account.history.switch(event.cpu, now_ns, left, came);
        }
        let tid = |thread: Option<&Thread>| thread.map_or(0, |thread| thread.kernel_tid);
        let occupants = Occupants { current: tid(came), left: tid(left.map(|(_, thread)| thread)) };
        let has_stack =
            slot.attr.samples(sample::CALLCHAIN) && left.is_some_and(|(run, _)| run.wanted);
        let is_switch = model.is_switch(slot);
        self.take_intervals(cx);
        if is_switch {
            self.occupy(event.cpu, occupants.left);
            self.cpu(event.cpu).into_iter().for_each(|cpu| *cpu = occupants);
        }
        if has_stack {
            self.leaving(event, &self.model_slots[number].attr.clone(), cx);
        }
    }

    fn take_intervals(&mut self, cx: &mut Context<'_>) {
        for interval in self.model.intervals() {
            // A waker that is still running has not been booked up to the wakeup.
            if let Some(waker) = interval.waker.filter(|_| interval.state != State::Runnable)
                && let Some(place) = self.account.find(waker.kernel_tid())
            {
                self.account.catch_up(place, waker.time_ns);
            }
            self.account.step(self.model.thread(interval.task), interval, cx);
        }
    }

    fn take_records(&mut self, cx: &mut Context<'_>) {
        for (thread, interval) in self.records.iter_mut().flat_map(|(it, _)| it.intervals.drain(..))
        {
            self.account.step(&thread, &interval, cx);
        }
    }

    /// Takes the stack with which a thread leaves its CPU. One switch can give two, in either order.
    fn leaving(&mut self, event: &Event<'_>, attr: &Attr, cx: &mut Context<'_>) {
        let place = self.kernel_tid(event, true, cx).and_then(|tid| self.account.find(tid));
        let Some((place, stack)) = place.and_then(|place| Some((place, cx.stack(event)?))) else {
            return;
        };
        // The same event twice is another switch, and the kernel has left out the way back from the first.
        let source = 1 << (event.index % 64);
        if self.account.tasks[place].waiting.sources & source != 0 {
            self.account.bridge(place, event.time_ns, cx);
            self.account.tasks[place].waiting.clear();
        }
        self.account.tasks[place].waiting.sources |= source;
        let shape = self.shapes.of(stack, cx);
        let registers = CallRegisters::read(event, attr.sample_regs_user, &cx.origin().arch);
        let site = shape.user_leaf.zip(registers.map(|it| it.stack_pointer));
        let waiting = &mut self.account.tasks[place].waiting;
        if attr.samples(sample::STACK_USER) {
            site.into_iter().for_each(|site| self.twins.learn(site, stack));
            waiting.stack = Some(stack);
        } else if waiting.stack.is_none() {
            waiting.stack =
                site.and_then(|site| self.twins.complete(site, stack, cx)).or(Some(stack));
        }
        waiting.wait = waiting.wait.or(shape.wait);
        self.weigh_futex(place, [event.pid, event.tid], registers.map(|it| it.arguments));
    }

    /// Takes the stack and the call of a thread that was found blocked.
    fn found(&mut self, kernel_tid: u32, record: &UnderWay<'_>, cx: &mut Context<'_>) {
        let Some(place) = self.account.find(kernel_tid) else { return };
        let waiting = &mut self.account.tasks[place].waiting;
        waiting.stack = cx.stack_under_way(record);
        waiting.wait = waiting.stack.and_then(|stack| self.shapes.of(stack, cx).wait);
        waiting.call = record.call.and_then(|(number, _)| cx.syscall_name_in(record.pid, number));
        let arguments = record.call.map(|(_, [first, second, third, ..])| [first, second, third]);
        self.weigh_futex(place, [record.pid, record.tid], arguments);
    }

    /// Tells a wait for a lock from the other waits on a futex.
    fn weigh_futex(&mut self, place: usize, [pid, tid]: [u32; 2], arguments: Option<[u64; 3]>) {
        let waiting = &mut self.account.tasks[place].waiting;
        if waiting.wait == Some(Wait::Futex) && waiting.futex.is_none() {
            waiting.futex = arguments.map(|arguments| FutexWait::new(pid, arguments));
            if waiting.futex.is_some_and(|wait| self.account.futexes.is_lock(&wait, tid)) {
                waiting.wait = Some(Wait::Lock);
            }
        }
    }

    fn sample(&mut self, event: &Event<'_>, attr: &Attr, cx: &mut Context<'_>) {
        let Some(place) = self.running(event, cx) else { return };
        let stack = cx.stack(event).unwrap_or_else(|| cx.leaf(event));
        let activity = self.shapes.activity(stack, &mut self.account.tasks[place].recent, cx);
        self.account.bridge(place, event.time_ns, cx);
        self.account.sample(place, event.time_ns, activity, stack);
        if activity == Activity::Syscall
            && attr.samples(sample::STACK_USER)
            && let Some(registers) =
                CallRegisters::read(event, attr.sample_regs_user, &cx.origin().arch)
            && let Some(leaf) = self.shapes.of(stack, cx).user_leaf
        {
            self.twins.learn((leaf, registers.stack_pointer), stack);
        }
    }

    pub(super) fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        let Some((records, _)) = &mut self.records else {
            let found = self.model.side_band(time_ns, record, cx);
            self.take_intervals(cx);
            if let SideBand::Name { tid, exec: true, .. } = *record
                && cx.origin().awaited_exec == Some(tid)
                && !self.model.intervals().is_empty()
            {
                self.account.launched(tid);
            }
            if let Some((thread, record)) = found {
                self.found(thread.kernel_tid, &record, cx);
            }
            if let SideBand::Exit { tid, .. } = *record
                && let Some(place) =
                    self.account.find(tid).filter(|_| !cx.origin().in_pid_namespace)
            {
                self.account.tasks[place].exit_ns = Some(time_ns);
            }
            return;
        };
        let (pid, tid, next) = match *record {
            SideBand::Switch { pid, tid, out: false, .. } => (pid, tid, State::Running),
            SideBand::Switch { pid, tid, preempted: true, .. } => (pid, tid, State::Runnable),
            SideBand::Switch { pid, tid, .. } => (pid, tid, State::Sleeping),
            SideBand::Fork { pid, tid, .. } if time_ns > 0 => (pid, tid, State::Runnable),
            SideBand::Name { pid, tid, exec: true, .. } => (pid, tid, State::Running),
            SideBand::Exit { pid, tid } => (pid, tid, State::Dead),
            SideBand::UnderWay(UnderWay { pid, tid, state, .. })
                if State::from_letter(state).is_blocked()
                    && records.state(tid) == State::Unknown =>
            {
                (pid, tid, State::from_letter(state))
            }
            _ => return,
        };
        let is_blind = time_ns < self.account.sighted_ns && next != State::Dead;
        if is_blind || [0, Event::UNKNOWN].contains(&tid) || !cx.target().has_thread(tid) {
            return;
        }
        if let SideBand::UnderWay(record) = record {
            let since_ns = self.account.sighted_ns.max(cx.span().start);
            records.change(pid, tid, cx.task_name(tid), next, since_ns);
            self.take_records(cx);
            return self.found(tid, record, cx);
        }
        records.change(pid, tid, cx.task_name(tid), next, time_ns);
        if let (SideBand::Fork { .. }, Some((thread, _))) = (record, records.intervals.last()) {
            self.account.born(thread, None, time_ns);
        }
        self.take_records(cx);
    }

    pub(super) fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        match &mut self.records {
            Some((records, gaps)) => {
                records.cut(gaps.add(loss, cx.span().start), true);
                self.take_records(cx);
            }
            None => {
                self.model.lost(loss, cx);
                self.take_intervals(cx);
            }
        }
        self.cpus.clear();
        self.account.lost(loss.start_ns.max(cx.span().start)..loss.end_ns);
    }

    /// Books all time up to the end of a report, and hands in every thread's budget.
    pub(super) fn flush(&mut self, cx: &mut Context<'_>) -> Coverage {
        let span = cx.span();
        let coverage = match &mut self.records {
            Some((records, gaps)) => {
                records.cut(span.end, false);
                let coverage = gaps.take(&span);
                self.take_records(cx);
                coverage
            }
            None => {
                let coverage = self.model.flush(cx);
                self.take_intervals(cx);
                coverage
            }
        };
        for place in 0..self.account.tasks.len() {
            self.account.close(place, span.end);
        }
        coverage
    }
}
