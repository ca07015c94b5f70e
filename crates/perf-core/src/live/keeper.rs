//! A thread that opens events wherever the kernel has ended them, or the target has spread: on a task that runs a
//! set-id program, on a CPU that comes online, on a cgroup that is made.
//!
//! Each is a race, which the thread that analyzes could not win. One that is lost all the same is told as a gap.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, eventfd};

use super::cgroup::Cgroup;
use super::cgroup::watch::{CgroupWatch, Change};
use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::hotplug::Hotplug;
use super::lookout::{Lookout, Stripped};
use super::roster::Roster;
use super::waiter::Waiter;
use super::watched::Watched;
use super::{attach, mooring, urgency};
use crate::{CpuSet, Error, Event, Loss, Notice, Result, monotonic_ns};

/// The thread takes its CPU from whoever has it, which may be the target. So it ticks only for what nothing announces.
const TICK_MS: u64 = 20;
const THOROUGH_PERIOD_MS: u64 = 1000;

/// Whom some of a source's events are opened on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Site<'a> {
    AllTasks,
    Thread(u32),
    /// With the place of its watch in [`Duties::cgroups`].
    Cgroup(usize, &'a Cgroup),
}

/// Opens a source's events.
pub(crate) trait Outfitter: Send + 'static {
    /// Open events. Dropping them closes them.
    type Gear: Send + 'static;

    /// Opens, disabled, those that belong on `site`, for these CPUs. A thread that has exited gets none.
    fn open(&mut self, site: Site<'_>, cpus: &CpuSet) -> Result<Self::Gear>;

    /// Enables them, and says whether the results would have lacked anything without them.
    fn enable(&mut self, gear: &mut Self::Gear) -> bool;

    /// A cgroup has been removed.
    fn forget(&mut self, _cgroup: &Cgroup) {}
}

pub(crate) enum News<G> {
    /// Events that are running already, and a number for them.
    Gear(u64, G),
    /// Those events can fire no more.
    Retired(u64),
    /// The cgroups of the first watch are these now.
    Cgroups(Vec<Cgroup>),
    /// Tasks may have run on a CPU that had no events.
    CpuCame,
    Gap(Loss),
    Notice(Notice),
}

/// What there is to keep up.
#[derive(Debug)]
pub(crate) struct Duties {
    pub(crate) cgroups: Vec<CgroupWatch>,
    pub(crate) lookout: Option<Lookout>,
    /// The CPUs that the events on the target's threads are bound to, if there are such events.
    pub(crate) thread_cpus: Option<CpuSet>,
    hotplug: Option<Hotplug>,
    online: CpuSet,
    roster: Roster,
}

impl Duties {
    /// The CPUs and the target's cgroups. Call it once the events are open.
    pub(crate) fn new(watched: &Watched) -> Self {
        let watch = |names| CgroupWatch::new(names, watched.cgroups.clone());
        Self {
            cgroups: watched.cgroup_names.clone().map(watch).into_iter().collect(),
            lookout: None,
            thread_cpus: None,
            hotplug: Hotplug::new(&watched.online),
            online: watched.online.clone(),
            roster: watched.roster.clone(),
        }
    }
}

struct Shared<G> {
    /// It is held while events are enabled, so whoever has read the clock and then this knows all ids up to that time.
    news: Mutex<Vec<News<G>>>,
    bell: OwnedFd,
    is_dismissed: AtomicBool,
    is_orphaned: AtomicBool,
    is_extinct: AtomicBool,
}

impl<G> Shared<G> {
    fn news(&self) -> MutexGuard<'_, Vec<News<G>>> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether it was down.
    fn raise(&self, flag: &AtomicBool) -> bool {
        !flag.swap(true, Ordering::SeqCst)
            && rustix::io::write(&self.bell, &1u64.to_ne_bytes()).is_ok()
    }
}

pub(crate) struct Keeper<O: Outfitter> {
    shared: Arc<Shared<O::Gear>>,
    /// What the thread will work with, until it is started.
    rounds: Option<Rounds<O>>,
    thread: Option<JoinHandle<()>>,
}

impl<O: Outfitter> std::fmt::Debug for Keeper<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Keeper").finish_non_exhaustive()
    }
}

impl<O: Outfitter> Keeper<O> {
    pub(crate) fn new(outfitter: O, duties: Duties) -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::io("make an eventfd", cause))?;
        let waiter = Waiter::new()?;
        let announcements = duties.hotplug.iter().flat_map(|hotplug| &hotplug.announcements);
        let inotifies = duties.cgroups.iter().flat_map(|watch| &watch.inotify);
        announcements.chain(inotifies).chain([&bell]).try_for_each(|fd| waiter.add(fd))?;
        duties.lookout.iter().for_each(|lookout| lookout.wake(&waiter));
        let (news, is_dismissed, is_orphaned, is_extinct) = Default::default();
        let shared = Arc::new(Shared { news, bell, is_dismissed, is_orphaned, is_extinct });
        let rounds = Rounds {
            shared: Arc::clone(&shared),
            features: Features::probe(),
            awaited: Vec::new(),
            lent: Vec::new(),
            serial: 0,
            looked_ns: 0,
            thorough_ns: 0,
            outfitter,
            duties,
            waiter,
        };
        Ok(Self { shared, rounds: Some(rounds), thread: None })
    }

    /// It returns once the thread is on guard.
    pub(crate) fn start(&mut self) -> Result<()> {
        let Some(mut rounds) = self.rounds.take() else { return Ok(()) };
        let (ready, readiness) = mpsc::channel::<()>();
        let work = move || {
            urgency::hurry();
            (rounds.looked_ns, rounds.thorough_ns) = (monotonic_ns(), monotonic_ns());
            drop(ready);
            rounds.run();
        };
        let thread = std::thread::Builder::new().name("perfscope-keep".into()).spawn(work);
        self.thread = Some(thread.map_err(|cause| Error::io("start a thread", cause))?);
        let _ = readiness.recv();
        Ok(())
    }

    pub(crate) fn take_news(&self) -> Vec<News<O::Gear>> {
        std::mem::take(&mut *self.shared.news())
    }

    /// Whether all that the target's named tasks created has ended. Ask only once those have.
    pub(crate) fn is_extinct(&self) -> bool {
        if self.shared.raise(&self.shared.is_orphaned) {
            // As a rule nothing is left, and the answer is there at once.
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.shared.is_extinct.load(Ordering::SeqCst)
    }

    /// Ends the thread after a last look. There is no news but what waits then.
    pub(crate) fn dismiss(&mut self) {
        self.shared.raise(&self.shared.is_dismissed);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl<O: Outfitter> Drop for Keeper<O> {
    fn drop(&mut self) {
        self.dismiss();
    }
}

/// Gear that the source has, and what would make it useless.
#[derive(Default)]
struct Lent {
    serial: u64,
    cpu: Option<u32>,
    cgroup: Option<(usize, u64)>,
    tag: Option<Descriptor>,
}

struct Rounds<O: Outfitter> {
    shared: Arc<Shared<O::Gear>>,
    outfitter: O,
    duties: Duties,
    features: Features,
    waiter: Waiter,
    /// CPUs that are listed as online and take no events yet, each with the time since which it may have been.
    awaited: Vec<(u32, u64)>,
    lent: Vec<Lent>,
    serial: u64,
    /// When the last look began, and the last thorough one.
    looked_ns: u64,
    thorough_ns: u64,
}

impl<O: Outfitter> Rounds<O> {
    fn run(&mut self) {
        loop {
            let (is_last, now_ns) =
                (self.shared.is_dismissed.load(Ordering::SeqCst), monotonic_ns());
            let thorough = is_last || now_ns >= self.thorough_ns + THOROUGH_PERIOD_MS * 1_000_000;
            if thorough {
                // First, as this can take a ring's wakeup.
                self.retire(|lent| lent.tag.as_ref().is_some_and(Descriptor::has_hung_up));
            }
            self.look_at_tasks();
            self.look_at_cpus(thorough);
            (0..self.duties.cgroups.len()).for_each(|list| self.look_at_cgroups(list, thorough));
            if is_last {
                return;
            }
            self.looked_ns = now_ns;
            self.thorough_ns = if thorough { now_ns } else { self.thorough_ns };
            self.waiter.wait(self.rest_ms());
        }
    }

    fn rest_ms(&self) -> u64 {
        let lookout = self.duties.lookout.as_ref();
        let is_orphaned = self.shared.is_orphaned.load(Ordering::SeqCst);
        match () {
            () if lookout.and_then(Lookout::stripped).is_some() => 0,
            () if !self.awaited.is_empty() => 1,
            () if is_orphaned || lookout.is_some_and(Lookout::must_be_polled) => TICK_MS,
            () => THOROUGH_PERIOD_MS,
        }
    }

    fn tell(&self, news: News<O::Gear>) {
        self.shared.news().push(news);
    }

    fn tell_gap(&self, start_ns: u64, cpu: u32, notice: Notice) {
        self.tell(News::Gap(Loss::unwatched(start_ns, monotonic_ns(), cpu)));
        self.tell(News::Notice(notice));
    }

    fn lend(&mut self, mut gear: O::Gear, lent: Lent) -> bool {
        self.serial += 1;
        self.lent.push(Lent { serial: self.serial, ..lent });
        let mut news = self.shared.news();
        let matters = self.outfitter.enable(&mut gear);
        news.push(News::Gear(self.serial, gear));
        matters
    }

    fn retire(&mut self, is_useless: impl Fn(&Lent) -> bool) {
        for lent in self.lent.extract_if(.., |lent| is_useless(lent)) {
            self.shared.news().push(News::Retired(lent.serial));
        }
    }

    /// The CPUs that events on all tasks, or on a cgroup, can be opened on.
    fn ready_cpus(&self) -> CpuSet {
        let is_awaited = |cpu| self.awaited.iter().any(|&(awaited, _)| awaited == cpu);
        self.duties.online.iter().filter(|&cpu| !is_awaited(cpu)).collect()
    }

    /// Gives the threads that `list` names their events on `cpus`.
    fn equip(
        &mut self,
        cpus: &CpuSet,
        list: impl Fn(&mut Option<Lookout>) -> Vec<u32>,
    ) -> Result<bool> {
        let (lookout, outfitter) =
            (std::cell::RefCell::new(&mut self.duties.lookout), &mut self.outfitter);
        let list = || list(&mut lookout.borrow_mut());
        let mut open = |tid| {
            let tag = lookout.borrow().as_ref().and_then(|lookout| lookout.tag(tid));
            Ok((outfitter.open(Site::Thread(tid), cpus)?, tag))
        };
        let before = list();
        let mut all = before.iter().copied().map(&mut open).collect::<Result<Vec<_>>>()?;
        if list().iter().any(|tid| before.binary_search(tid).is_err()) {
            all.clear();
            let attached = attach::among_births(list, open)?;
            self.shared.news().extend(attached.doubt.map(News::Notice));
            all = attached.gear;
        }
        let lend = |any, (gear, tag)| self.lend(gear, Lent { tag, ..Lent::default() }) || any;
        Ok(all.into_iter().fold(false, lend))
    }

    fn look_at_tasks(&mut self) {
        self.duties.lookout.iter_mut().for_each(Lookout::read);
        if self.duties.lookout.as_mut().is_some_and(Lookout::take_grandchild) {
            self.tell(News::Notice(mooring::shortfall()));
        }
        while let Some(stripped) = self.duties.lookout.as_ref().and_then(Lookout::stripped) {
            self.restore(stripped);
        }
        if self.shared.is_orphaned.load(Ordering::SeqCst)
            && self.duties.lookout.as_mut().is_none_or(Lookout::is_extinct)
        {
            self.shared.is_extinct.store(true, Ordering::SeqCst);
        }
    }

    /// As a rule the task is still in its exec, and stays there while this thread has its CPU.
    fn restore(&mut self, Stripped { tid, program, cpu, time_ns, .. }: Stripped) {
        let cpus = self.duties.thread_cpus.clone().unwrap_or_else(|| self.duties.online.clone());
        let bare = |lookout: &mut Option<Lookout>| {
            lookout.as_mut().map(|lookout| lookout.bare(tid)).unwrap_or_default()
        };
        let may_follow = self.duties.lookout.as_ref().is_some_and(|lookout| lookout.is_wide);
        let outcome =
            may_follow.then(|| urgency::on_cpu(cpu, || (self.equip(&cpus, bare), monotonic_ns())));
        let done_ns = outcome.as_ref().map_or(time_ns, |&(_, done_ns)| done_ns);
        let was_in_time = self.duties.lookout.as_mut().is_some_and(|all| all.settle(done_ns));
        let notice = match outcome {
            Some((Ok(_), _)) if was_in_time => return,
            Some((Ok(_), _)) => program.notice(", and these results lack its first moments"),
            Some((Err(error), _)) => {
                program.notice(&format!(", and these results lack it: {error}"))
            }
            None => program.lost_for_good(),
        };
        self.tell_gap(time_ns, Event::UNKNOWN, notice);
    }

    fn look_at_cpus(&mut self, thorough: bool) {
        if let Some(hotplug) = &mut self.duties.hotplug
            && let Some((left, came)) = hotplug.look(thorough)
        {
            self.duties.online = hotplug.online();
            self.awaited.retain(|&(cpu, _)| !left.contains(cpu));
            let since_ns = |cpu| if left.contains(cpu) { self.thorough_ns } else { self.looked_ns };
            self.awaited.extend(came.iter().map(|cpu| (cpu, since_ns(cpu))));
            self.retire(|lent| lent.cpu.is_some_and(|cpu| left.contains(cpu)));
        }
        // A CPU is listed some steps before it takes events, and runs no ordinary task until later still.
        let features = self.features;
        let is_ready = |&mut (cpu, _): &mut (u32, u64)| {
            let place = Place { subject: Subject::AllTasks, cpu: Some(cpu) };
            let refusal = Descriptor::open(&features.silent(0), place, None).err();
            refusal.and_then(|cause| cause.raw_os_error()) != Some(libc::ENODEV)
        };
        for (cpu, since_ns) in self.awaited.extract_if(.., is_ready).collect::<Vec<_>>() {
            let outcome = self.take_up(cpu);
            self.tell(News::CpuCame);
            let text = match outcome {
                Ok(false) => continue,
                Ok(true) => "these results may lack its first moments".into(),
                Err(error) => format!("these results lack what it does: {error}"),
            };
            let notice =
                Notice::loss("cpu_unwatched", format!("CPU {cpu} came online, and {text}"));
            self.tell_gap(since_ns, cpu, notice);
        }
    }

    fn take_up(&mut self, cpu: u32) -> Result<bool> {
        let (only, here) =
            (CpuSet::from_iter([cpu]), || Lent { cpu: Some(cpu), ..Lent::default() });
        let gear = self.outfitter.open(Site::AllTasks, &only)?;
        let mut matters = self.lend(gear, here());
        if let Some(lookout) = &mut self.duties.lookout {
            lookout.add_cpu(cpu);
            lookout.wake(&self.waiter);
        }
        for list in 0..self.duties.cgroups.len() {
            for cgroup in self.duties.cgroups[list].cgroups.clone() {
                let gear = self.outfitter.open(Site::Cgroup(list, &cgroup), &only)?;
                matters |= self.lend(gear, Lent { cgroup: Some((list, cgroup.inode)), ..here() });
            }
        }
        if let Some(cpus) = self.duties.thread_cpus.as_mut().filter(|cpus| !cpus.contains(cpu)) {
            *cpus = cpus.iter().chain([cpu]).collect();
            let roster = self.duties.roster.clone();
            let members = |lookout: &mut Option<Lookout>| {
                lookout.as_ref().map_or_else(|| roster.threads(&[]), Lookout::members)
            };
            matters |= self.equip(&only, members)?;
        }
        Ok(matters)
    }

    fn look_at_cgroups(&mut self, list: usize, thorough: bool) {
        let changes = self.duties.cgroups[list].look(thorough);
        if list == 0 && !changes.is_empty() {
            self.tell(News::Cgroups(self.duties.cgroups[0].cgroups.clone()));
        }
        for change in changes {
            let (path, what) = match change {
                Change::Removed(cgroup) => {
                    self.outfitter.forget(&cgroup);
                    self.retire(|lent| lent.cgroup == Some((list, cgroup.inode)));
                    continue;
                }
                Change::Missed(path) => (path, "came and went before it could be watched".into()),
                Change::Made(cgroup) => {
                    let lent = Lent { cgroup: Some((list, cgroup.inode)), ..Lent::default() };
                    let gear = self.outfitter.open(Site::Cgroup(list, &cgroup), &self.ready_cpus());
                    match gear.map(|gear| self.lend(gear, lent)) {
                        Ok(_) if !cgroup.was_used() => continue,
                        Ok(_) => (cgroup.path, "was in use a moment before it was watched".into()),
                        Err(error) => (cgroup.path, format!("is not watched: {error}")),
                    }
                }
            };
            let text = format!("the new cgroup {} {what}", path.display());
            self.tell_gap(self.looked_ns, Event::UNKNOWN, Notice::loss("cgroup_unwatched", text));
        }
    }
}
