//! Counters of the running kernel as a source of snapshots.

use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::offspring::Offspring;
use super::open::{Absence, Opening, expand};
use super::outfit::{Gauges, Outfit};
use super::reading::ANY;
use super::{Counter, CpuTimes, Reading, Tally};
use crate::attr::flag;
use crate::live::attach;
use crate::live::cgroup::CgroupNames;
use crate::live::cgroup::watch::CgroupWatch;
use crate::live::descriptor::Subject;
use crate::live::keeper::{Duties, Keeper, News, Outfitter, Site};
use crate::live::lookout::Lookout;
use crate::live::mooring;
use crate::live::watched::Watched;
use crate::live::wiring::raise_descriptor_limit;
use crate::{
    Catalog, Error, Event, Launched, Loss, Notice, Origin, Progress, Result, SideBand, Sink,
    Snapshot, Source, Target, monotonic_ns,
};

const MILLISECOND: u64 = 1_000_000;

/// Options for a [`CounterSource`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CounterBuilder {
    target: Target,
    period_ns: Option<u64>,
    inherit: bool,
    per_thread: bool,
}

impl CounterBuilder {
    /// Also reads the counters this often, counted from the start.
    pub fn period_ns(self, period_ns: impl Into<Option<u64>>) -> Self {
        Self { period_ns: period_ns.into().filter(|&period| period > 0), ..self }
    }

    /// Whether to count the threads and children that the target creates. They are by default.
    pub fn inherit(self, inherit: bool) -> Self {
        Self { inherit, ..self }
    }

    /// Gives each thread that a launched command creates its own readings. The kernel tells a thread's part only when
    /// that thread ends, so this is for counters that are read once, at the end of the run.
    pub fn per_thread(self, per_thread: bool) -> Self {
        Self { per_thread, ..self }
    }

    /// Opens the counters, stopped, and forks the target's command. Both begin with [`Source::start`].
    ///
    /// An event that the machine lacks is no error: its readings say so. A tracepoint that it lacks is,
    /// unless its request is optional, and then it is left out.
    pub fn open(self, counters: &[Counter]) -> Result<CounterSource> {
        let (mut counters, mut events) = expand(counters)?;
        let watched = Watched::new(self.target.clone())?;
        raise_descriptor_limit();
        let (mut threads, neighbours) = (watched.threads(), watched.neighbours());
        let split = watched.followed_command().filter(|_| self.per_thread && self.inherit);
        let inherit = match split {
            Some(_) => flag::INHERIT | flag::INHERIT_STAT,
            None if self.inherit => flag::INHERIT,
            None => 0,
        };
        let Opening { gauges, absent, mut notices, narrowed, .. } =
            Opening::all(&watched, &threads, inherit, &counters, &events)?;
        let offspring = split.and_then(|pid| {
            let lumped = |error: Error| {
                let text = format!("the command's line includes all that it creates: {error}");
                notices.push(Notice::new("threads_lumped", text));
            };
            Offspring::open(pid, &gauges).map_err(lumped).ok()
        });
        for index in narrowed {
            let name = &mut events[index].name;
            name.push_str(if name.contains([':', '/']) { "u" } else { ":u" });
            counters[index].request.label = Some(name.clone());
            counters[index].request.exclude.kernel = true;
        }
        let mut duties = Duties::new(&watched);
        let mut cgroups = vec![None; duties.cgroups.len()];
        for name in counters.iter().filter_map(|counter| counter.cgroup.clone()) {
            if !cgroups.iter().flatten().any(|known| *known == name) {
                let (names, found) = CgroupNames::find(std::slice::from_ref(&name))?;
                duties.cgroups.push(CgroupWatch::new(names, found));
                cgroups.push(Some(name));
            }
        }
        let mut outfit = Outfit {
            counters: counters.clone(),
            events: events.clone(),
            target: self.target.clone(),
            inherit: self.inherit,
            cgroups,
        };
        let mut gauges = vec![Gauges { all: gauges, serial: 0 }];
        if watched.is_threads() {
            attach::await_births(threads.iter().copied().filter(|_| self.inherit));
            if self.inherit && (watched.threads() != threads || watched.neighbours() != neighbours)
            {
                gauges[0].all.retain(|gauge| !matches!(gauge.place.subject, Subject::Thread(_)));
                let open = |tid| outfit.open(Site::Thread(tid), &watched.online);
                let attached = attach::among_births(|| watched.threads(), open)?;
                gauges.extend(attached.gear);
                notices.extend(attached.doubt);
                threads = attached.threads;
            }
            duties.lookout = Lookout::for_counters(&watched, &threads, self.inherit);
            if let Some(lookout) =
                duties.lookout.as_mut().filter(|_| self.inherit && mooring::falls_short(&events))
            {
                lookout.await_grandchildren(&threads);
            }
        }
        let mut origin = Origin::this_machine()?;
        origin.target_tids = self.target.is_tasks().then_some(threads);
        origin.target_cpus = self.target.cpus.clone();
        Ok(CounterSource {
            catalog: Catalog::new(events, origin),
            command_end: watched.command.as_ref().and_then(|command| command.end()),
            keeper: Keeper::new(outfit, duties)?,
            remains: FxHashMap::default(),
            gaps: Vec::new(),
            newcomers: Vec::new(),
            period_ns: self.period_ns,
            start_ns: None,
            read_ns: 0,
            due_ns: 0,
            end_ns: None,
            ended: false,
            may_have_stragglers: watched.is_threads() && watched.followed_command().is_none(),
            times_before: CpuTimes::of_reaped_children(),
            command_times: None,
            counters,
            watched,
            gauges,
            offspring,
            absent,
            notices,
        })
    }
}

/// Counts events, and delivers [`Snapshot`]s that [`Reading::of`] reads.
///
/// All counters are read just before each time that the caller wants, and at the end. There is one
/// snapshot for each CPU, thread and PMU of a counter; a [`Tally`] sums them.
#[derive(Debug)]
pub struct CounterSource {
    catalog: Catalog,
    counters: Vec<Counter>,
    keeper: Keeper<Outfit>,
    /// Before `gauges`, so that a command is ended before the slow closing of its events.
    watched: Watched,
    gauges: Vec<Gauges>,
    offspring: Option<Offspring>,
    /// What gauges that have been closed had counted since the last reading, by counter and key.
    remains: FxHashMap<(usize, [u64; 2]), [u64; 3]>,
    gaps: Vec<Loss>,
    /// Threads that have got gauges since the start, with their names.
    newcomers: Vec<(u32, Vec<u8>)>,
    absent: Vec<(usize, Absence)>,
    notices: Vec<Notice>,
    command_end: Option<OwnedFd>,
    period_ns: Option<u64>,
    start_ns: Option<u64>,
    /// When the counters were last read, and when that was due.
    read_ns: u64,
    due_ns: u64,
    end_ns: Option<u64>,
    ended: bool,
    /// A thread that is born while its parent's counters are being enabled can inherit them disabled. So they are
    /// enabled again at once, and once more after the first sleep.
    may_have_stragglers: bool,
    times_before: CpuTimes,
    command_times: Option<CpuTimes>,
}

impl CounterSource {
    /// Begins to describe a source that watches `target`.
    pub fn builder(target: Target) -> CounterBuilder {
        CounterBuilder { target, period_ns: None, inherit: true, per_thread: false }
    }

    /// The counters with patterns expanded. [`Snapshot::index`] points into this, as into the catalog.
    pub fn counters(&self) -> &[Counter] {
        &self.counters
    }

    /// The counters that this machine lacks.
    pub fn unsupported(&self) -> impl Iterator<Item = &Counter> {
        let lacked = self.absent.iter().filter(|(_, absence)| *absence == Absence::NotSupported);
        lacked.map(|&(index, _)| &self.counters[index])
    }

    /// The CPU time of the launched command and the children it waited for, once it has ended.
    pub fn command_times(&self) -> Option<CpuTimes> {
        self.command_times
    }

    /// Runs until the target ends, and gives the sum for each of [`counters`](Self::counters).
    pub fn totals(&mut self) -> Result<Vec<Tally>> {
        struct Sums(Vec<Tally>);
        impl Sink for Sums {
            fn event(&mut self, _: &Event<'_>) -> ControlFlow<()> {
                ControlFlow::Continue(())
            }
            fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
                self.0[snapshot.index].add(&Reading::of(snapshot));
            }
        }
        let mut sums = Sums(vec![Tally::default(); self.counters.len()]);
        while let Progress::Until(_) = self.advance(&mut sums, u64::MAX)? {}
        Ok(sums.0)
    }

    /// Closes every counter at once, with no last reading. A launched command is left running.
    pub fn close(&mut self) {
        (self.end_ns, self.ended) = (Some(monotonic_ns()), true);
        self.keeper.dismiss();
        self.take_news();
        self.offspring = None;
        self.gauges.clear();
    }

    fn enable(&self) -> Result<()> {
        let gauges = self.gauges.iter().flat_map(|gauges| &gauges.all);
        let enabled = gauges
            .filter(|gauge| gauge.needs_enabling)
            .try_for_each(|gauge| gauge.descriptor.enable());
        enabled.map_err(|cause| Error::io("enable the counters", cause))
    }

    /// It returns early for a signal, and when the command ends.
    fn sleep_until(&self, time_ns: u64) {
        let longest = match (&self.command_end, &self.watched.command) {
            (None, Some(_)) => MILLISECOND,
            _ if self.offspring.as_ref().is_some_and(Offspring::is_sampling) => MILLISECOND,
            _ => 20 * MILLISECOND,
        };
        let wait_ns = time_ns.saturating_sub(monotonic_ns()).min(longest);
        let mut command = self.command_end.as_ref().map(|end| PollFd::new(end, PollFlags::IN));
        let _ = poll(command.as_mut_slice(), Some(&Timespec { tv_sec: 0, tv_nsec: wait_ns as _ }));
    }

    /// Reads everything first and delivers afterwards, so that a slow sink does not skew the counters.
    fn read(&mut self, now_ns: u64, stamp_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        let elapsed_ns = now_ns.saturating_sub(std::mem::replace(&mut self.read_ns, now_ns));
        // The records come first, so that every part which they tell of is in the sums.
        if let Some(offspring) = &mut self.offspring {
            offspring.finish(now_ns - elapsed_ns, sink)?;
        }
        self.gauges.iter_mut().try_for_each(|gauges| gauges.read(elapsed_ns))?;
        let mut offspring = self.offspring.take();
        let parts = offspring.as_mut().map(|all| all.split(&mut self.gauges[0]));
        offspring.and_then(|all| all.notice()).iter().for_each(|notice| sink.notice(notice));
        let readings =
            self.gauges.iter().flat_map(Gauges::readings).chain(parts.into_iter().flatten());
        for ((index, key), [raw, enabled_ns, running_ns]) in readings.chain(self.remains.drain()) {
            let values = [elapsed_ns, raw, enabled_ns, running_ns];
            sink.snapshot(&Snapshot::new(index, stamp_ns, &key, &values));
        }
        for &(index, absence) in &self.absent {
            let values = [elapsed_ns, 0, elapsed_ns.max(1), 0];
            let len = if absence == Absence::NotSupported { 1 } else { values.len() };
            sink.snapshot(&Snapshot::new(index, stamp_ns, &[ANY, ANY], &values[..len]));
        }
        Ok(())
    }

    fn take_news(&mut self) {
        for news in self.keeper.take_news() {
            match news {
                News::Gear(serial, gauges) => {
                    if let Some(Subject::Thread(tid)) =
                        gauges.all.first().map(|one| one.place.subject)
                    {
                        self.newcomers.push((tid, name_of(tid)));
                    }
                    self.gauges.push(Gauges { serial, ..gauges });
                }
                News::Retired(serial) => {
                    // One that cannot be read stays, for the next reading to say why.
                    let is_spent = |one: &mut Gauges| one.serial == serial && one.read(0).is_ok();
                    for gauges in self.gauges.extract_if(.., is_spent) {
                        for (key, growth) in gauges.readings() {
                            let sums = self.remains.entry(key).or_default();
                            *sums = std::array::from_fn(|at| sums[at].saturating_add(growth[at]));
                        }
                    }
                }
                News::Gap(gap) => self.gaps.push(gap),
                News::Notice(notice) => self.notices.push(notice),
                News::Cgroups(_) | News::CpuCame => {}
            }
        }
    }

    fn tell_news(&mut self, sink: &mut dyn Sink) {
        self.take_news();
        self.notices.drain(..).for_each(|notice| sink.notice(&notice));
        // A later time could end an interval before its reading.
        let time_ns = self.read_ns;
        for (tid, name) in self.newcomers.drain(..).filter(|(_, name)| !name.is_empty()) {
            sink.side_band(time_ns, &SideBand::Name { pid: tid, tid, name: &name, exec: false });
        }
        self.gaps
            .drain(..)
            .for_each(|gap| sink.lost(&Loss { start_ns: time_ns.min(gap.end_ns), ..gap }));
    }

    fn halt(&mut self) {
        self.end_ns = Some(monotonic_ns());
        self.gauges.iter().for_each(Gauges::disable);
        self.keeper.dismiss();
        self.take_news();
        self.gauges.iter().filter(|gauges| gauges.serial > 0).for_each(Gauges::disable);
        if let Some(command) = &mut self.watched.command {
            command.terminate();
            self.command_times = Some(CpuTimes::of_reaped_children().since(self.times_before));
        }
    }
}

fn name_of(tid: u32) -> Vec<u8> {
    perfscope_base::proc::name(tid).unwrap_or_default()
}

impl Source for CounterSource {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        if self.start_ns.is_some() {
            return Ok(self.start_ns);
        }
        self.notices.drain(..).for_each(|notice| sink.notice(&notice));
        if let Some(offspring) = &mut self.offspring {
            offspring.gather(0, sink)?;
        }
        for &tid in self.catalog.origin.target_tids.iter().flatten() {
            let name = match self.watched.followed_command() {
                Some(_) => {
                    let path = self.watched.target.command[0].as_encoded_bytes();
                    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path).to_vec()
                }
                None => name_of(tid),
            };
            sink.side_band(0, &SideBand::Name { pid: tid, tid, name: &name, exec: false });
        }
        self.keeper.start()?;
        self.enable()?;
        if self.may_have_stragglers {
            self.enable()?;
        }
        self.read_ns = monotonic_ns();
        self.start_ns = Some(self.read_ns);
        self.watched.command.as_mut().map_or(Ok(()), |command| command.release())?;
        Ok(self.start_ns)
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        let start_ns = self.start(sink)?.unwrap_or(0);
        if self.end_ns.is_none() {
            // Times that passed while we were held up get no reading, rather than a false zero.
            if wanted_ns <= self.read_ns {
                return Ok(Progress::Until(self.read_ns));
            }
            let next_period = self.period_ns.map_or(u64::MAX, |period| {
                let periods = (self.read_ns - start_ns) / period + 1;
                start_ns.saturating_add(periods.saturating_mul(period))
            });
            let due_ns = wanted_ns.min(next_period);
            self.sleep_until(due_ns);
            if std::mem::take(&mut self.may_have_stragglers) {
                self.enable()?;
            }
            let has_ended = self.watched.command_has_ended()
                || self.watched.named_have_ended() && self.keeper.is_extinct();
            self.tell_news(sink);
            if let Some(offspring) = &mut self.offspring {
                offspring.gather(self.read_ns, sink)?;
            }
            let now_ns = monotonic_ns();
            if has_ended {
                self.halt();
            } else if now_ns >= due_ns {
                self.due_ns = due_ns;
                self.read(now_ns, due_ns - 1, sink)?;
                return Ok(Progress::Until(now_ns));
            } else {
                return Ok(Progress::Until(now_ns));
            }
        }
        let end_ns = self.end_ns.unwrap_or(start_ns);
        self.tell_news(sink);
        if !std::mem::replace(&mut self.ended, true) {
            self.read(end_ns, end_ns.saturating_sub(1), sink)?;
        }
        Ok(Progress::Ended(end_ns))
    }

    fn stop(&mut self) {
        if self.end_ns.is_some() {
            return;
        }
        // A run that is stopped at a wanted time ends with that reading, and has no sliver after it.
        let is_on_time = self.due_ns > 0 && monotonic_ns() - self.read_ns < MILLISECOND;
        self.halt();
        if is_on_time {
            (self.end_ns, self.ended) = (Some(self.due_ns), true);
        }
    }

    fn take_command(&mut self) -> Option<Launched> {
        Launched::take_running(&mut self.watched.command)
    }

    fn exit_status(&self) -> Option<u8> {
        self.watched.command.as_ref()?.status()
    }
}
