//! The running kernel as a source.

mod alike;
pub(crate) mod attach;
mod builder;
pub(crate) mod cgroup;
mod clock;
pub(crate) mod descriptor;
pub(crate) mod existing;
mod features;
mod for_each;
pub(crate) mod gate;
mod groups;
mod hotplug;
pub(crate) mod keeper;
mod lane;
pub(crate) mod launch;
mod lineage;
pub(crate) mod lookout;
pub(crate) mod mooring;
mod moved;
mod news;
mod placement;
mod plan;
mod precision;
pub(crate) mod refusal;
pub(crate) mod ring;
mod roster;
mod sieve;
mod sizing;
pub(crate) mod survey;
mod twins;
mod upkeep;
mod uprobe_trial;
mod urgency;
mod waiter;
pub(crate) mod watched;
pub(crate) mod wiring;
mod write_lease;

use std::ops::{ControlFlow, RangeInclusive};
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use self::builder::LiveBuilder;
use self::lane::{Halt, RingLane};
use self::launch::Launched;
pub use self::uprobe_trial::UprobeTrial;
pub use self::write_lease::WriteLease;
use crate::calls::{Follower, Following};
use crate::{
    Catalog, Decoder, Error, EventRequest, Lane, Loss, Merger, Notice, Progress, Result, Sink,
    Source, Target,
};

const MILLISECOND: u64 = 1_000_000;
/// A record is stamped before it is written, so the merge stays this far behind the clock.
const LAG_NS: u64 = 10 * MILLISECOND;
/// The lag when a ring is filling up: a late event is a smaller harm than a lost one.
const SHORT_LAG_NS: u64 = MILLISECOND / 5;
/// The longest sleep. It also bounds how long a short-lived program's files go unopened.
const MAX_SLEEP_MS: u64 = 20;
const UPKEEP_PERIOD_NS: u64 = 500 * MILLISECOND;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum State {
    Opened,
    Running,
    /// The events are disabled, and the rings not yet empty.
    Draining,
    Ended,
}

/// Events from this machine's kernel, merged into time order.
///
/// Samples delivered plus samples reported lost is what the kernel produced.
#[derive(Debug)]
pub struct LiveSource {
    catalog: Catalog,
    requests: Vec<EventRequest>,
    notices: Vec<Notice>,
    decoder: Decoder,
    /// It lacks the ids of later events, which the times of records do not need.
    first_decoder: Arc<Decoder>,
    merger: Merger,
    keeper: keeper::Keeper<wiring::Wiring>,
    alike: alike::Alike,
    /// Before `lanes`, so that a command is ended before the slow closing of its events.
    pub(crate) watched: watched::Watched,
    lanes: Vec<RingLane>,
    _trials: Vec<descriptor::Descriptor>,
    waiter: waiter::Waiter,
    _command_end: Option<OwnedFd>,
    sieve: sieve::Sieve,
    survey: survey::Survey,
    /// Whether the threads and children that the target creates get its events.
    follows: bool,
    /// The longest sampling period that each thread starts afresh, until that has been told.
    thread_period_ns: Option<u64>,
    /// The keeper's gaps that wait for their turn, in order.
    gaps: Vec<Loss>,
    /// The ids of closed events, each with the time by which its last sample was written.
    retired_ids: Vec<(u64, u64)>,
    may_lack_names: bool,
    /// A thread that is born while its parent's events are being enabled can inherit them disabled. So they are
    /// enabled again at once, and once more after the first sleep.
    may_have_stragglers: bool,
    clock: clock::Clock,
    features: features::Features,
    groups: Option<groups::Groups>,
    follower: Option<Follower>,
    #[cfg(feature = "bpf")]
    operands: Option<crate::bpf::operands::Operands>,
    is_prepared: bool,
    state: State,
    /// The time in which every event was enabled. Outside it one end of a pair could be missing.
    window: RangeInclusive<u64>,
    delivered_ns: u64,
    next_upkeep_ns: u64,
}

impl LiveSource {
    /// Begins to describe a source that watches `target`.
    pub fn builder(target: Target) -> LiveBuilder {
        LiveBuilder::new(target)
    }

    fn is_filling(&self) -> bool {
        self.lanes.iter().any(|lane| lane.ring.unread() > lane.ring.size() / 4)
    }

    /// The slow part of [`Source::start`], which describes what exists. Only the first call does anything.
    pub(crate) fn prepare(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if std::mem::replace(&mut self.is_prepared, true) {
            return Ok(());
        }
        self.notices.drain(..).for_each(|notice| sink.notice(&notice));
        // `/proc` is read once its changes are being recorded, and before samples begin to pile up.
        self.enable(true)?;
        self.keeper.start()?;
        self.sieve.begin(&self.watched, sink);
        Ok(())
    }

    fn look_at_threads(&mut self) {
        let must_drain = || {
            self.lanes.iter_mut().for_each(RingLane::exchange);
            self.lanes.iter().any(|lane| lane.ring.unread() > lane.ring.size() / 8)
        };
        self.survey.read(&self.watched, || self.clock.now_ns(), must_drain);
    }

    fn sleep(&self, wanted_ns: u64) {
        let until_wanted = wanted_ns.saturating_add(LAG_NS).saturating_sub(self.clock.now_ns());
        // A ring that is full wakes nobody.
        let longest = if self.is_filling() { 1 } else { MAX_SLEEP_MS };
        let longest = if self.survey.is_reading() { 0 } else { longest };
        self.waiter.wait(until_wanted.div_ceil(MILLISECOND).min(longest));
    }

    fn has_ended(&mut self) -> bool {
        self.watched.command_has_ended()
            || self.watched.named_have_ended()
                && (!self.follows
                    || self.sieve.lineage.is_extinct(self.delivered_ns, self.clock.offset()))
    }

    fn keep_up(&mut self, now_ns: u64, sink: &mut dyn Sink) {
        self.next_upkeep_ns = now_ns + UPKEEP_PERIOD_NS;
        self.clock.calibrate(&self.decoder);
        for lane in &mut self.lanes {
            lane.clock = self.clock.offset();
            if lane.had_loss && !lane.side_band {
                self.survey.lost();
            }
            self.may_lack_names |= std::mem::take(&mut lane.had_loss) && lane.side_band;
        }
        if std::mem::take(&mut self.may_lack_names) {
            self.sieve.recover(&self.watched, self.delivered_ns, sink);
        }
        self.sieve.check(&self.watched, self.delivered_ns, sink);
        self.forget_retired();
        self.tell_of_short_threads(now_ns, sink);
    }

    /// A thread takes the rest of its sampling period with it. That is told once it comes to a twentieth of the run.
    fn tell_of_short_threads(&mut self, now_ns: u64, sink: &mut dyn Sink) {
        let (exits, run_ns) =
            (self.sieve.lineage.exits, now_ns.saturating_sub(*self.window.start()));
        let matters =
            |period_ns: &mut u64| exits >= 20 && exits.saturating_mul(*period_ns) >= run_ns / 20;
        if self.thread_period_ns.take_if(matters).is_some() {
            let text = "many threads ended, and the last sampling period of each is missing, which for a short \
                        one is all of it; root samples whole CPUs, at up to 10,000 Hz, and misses none";
            sink.notice(&Notice::loss("short_threads", text));
        }
    }

    /// A run ends with its command, though the work may be in a process that the command has left behind.
    fn tell_of_daemons(&self, sink: &mut dyn Sink) {
        let has_ended = self.watched.followed_command().is_some() && self.exit_status().is_some();
        let living =
            self.sieve.lineage.living().filter(|&(tid, _)| has_ended && roster::is_living(tid));
        if let Some(pid) = living.map(|(_, pid)| pid).min() {
            let text = format!(
                "the command has ended, and process {pid}, which it started, runs on unwatched; -p {pid} watches it"
            );
            sink.notice(&Notice::new("command_left_process", text));
        }
    }

    /// Delivers the records and the keeper's gaps up to `limit_ns`.
    fn drain(&mut self, limit_ns: u64, sink: &mut dyn Sink) -> ControlFlow<Halt> {
        let (decoder, window, sieve) = (&self.decoder, &self.window, &mut self.sieve);
        let mut counting;
        let first: &mut dyn Sink = match &mut self.groups {
            Some(groups) => {
                counting = groups::Counting(groups, sink);
                &mut counting
            }
            None => sink,
        };
        let mut following;
        let first: &mut dyn Sink = match &mut self.follower {
            Some(follower) => {
                following = Following(follower, first);
                &mut following
            }
            None => first,
        };
        #[cfg(feature = "bpf")]
        let mut filling;
        #[cfg(feature = "bpf")]
        let first: &mut dyn Sink = match &mut self.operands {
            Some(operands) => {
                operands.keep_up(self.delivered_ns);
                filling = crate::bpf::operands::Filling(operands, first);
                &mut filling
            }
            None => first,
        };
        loop {
            let gap = self.gaps.first().filter(|gap| gap.start_ns <= limit_ns).copied();
            let until_ns = gap.map_or(limit_ns, |gap| gap.start_ns);
            self.merger.drain(&mut self.lanes, until_ns, |lane| {
                if self.survey.has_findings() {
                    self.survey.deliver(lane.next_time().unwrap_or(0), first);
                }
                lane.deliver(decoder, window, sieve, first)
            })?;
            let Some(gap) = gap else { return ControlFlow::Continue(()) };
            self.gaps.remove(0);
            self.survey.lost();
            first.lost(&Loss {
                start_ns: gap.start_ns.max(self.delivered_ns).min(gap.end_ns),
                ..gap
            });
        }
    }

    fn enable(&mut self, side_band: bool) -> Result<()> {
        let lanes = self.all_lanes().filter(|lane| lane.side_band == side_band);
        let mut writers = lanes.flat_map(|lane| &lane.writers).filter(|one| !one.starts_on_exec);
        let enabled = writers.try_for_each(|writer| writer.descriptor.enable());
        enabled.map_err(|cause| Error::io("enable the events", cause))
    }

    fn enable_again(&mut self) -> Result<()> {
        self.enable(true).and_then(|()| self.enable(false))
    }

    fn disable(&mut self, is_wanted: impl Fn(u64) -> bool) {
        let writers = self.all_lanes().rev().flat_map(|lane| &lane.writers);
        // It fails only for an event that is already dead.
        writers.filter(|one| is_wanted(one.serial)).for_each(|one| drop(one.descriptor.disable()));
    }
}

impl Source for LiveSource {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        if self.state != State::Opened {
            return Ok(Some(*self.window.start()));
        }
        self.prepare(sink)?;
        self.enable(false)?;
        if self.may_have_stragglers {
            self.enable_again()?;
        }
        let start_ns = self.clock.now_ns();
        (self.state, self.window, self.delivered_ns) =
            (State::Running, start_ns..=u64::MAX, start_ns);
        self.keep_up(start_ns, sink);
        self.watched.command.as_mut().map_or(Ok(()), |command| command.release())?;
        self.survey.begin(&self.watched);
        self.look_at_threads();
        Ok(Some(start_ns))
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        self.start(sink)?;
        if self.state == State::Running {
            self.sleep(wanted_ns);
            if std::mem::take(&mut self.may_have_stragglers) {
                self.enable_again()?;
            }
            self.look_at_threads();
            if self.has_ended() {
                self.stop();
            }
        }
        if self.state == State::Ended {
            return Ok(Progress::Ended(*self.window.end()));
        }
        let now_ns = self.clock.now_ns();
        self.take_news();
        self.notices.drain(..).for_each(|notice| sink.notice(&notice));
        self.sieve.moves.iter_mut().for_each(cgroup::moves::Moves::hear_witnesses);
        self.lanes.iter_mut().for_each(RingLane::exchange);
        let limit_ns = match self.state {
            State::Running => {
                now_ns.saturating_sub(if self.is_filling() { SHORT_LAG_NS } else { LAG_NS })
            }
            _ => u64::MAX,
        };
        let drained = self.drain(limit_ns, sink);
        if drained.is_continue() {
            self.survey.deliver(limit_ns, sink);
        }
        self.lanes.iter_mut().for_each(RingLane::exchange);
        match drained {
            ControlFlow::Break(Halt::Failed(error)) => return Err(error),
            ControlFlow::Break(Halt::Asked) => {}
            ControlFlow::Continue(()) if self.state == State::Draining => {
                for lane in &mut self.lanes {
                    lane.settle(self.features, &self.decoder, &mut self.sieve, sink);
                }
                if let Some(groups) = &mut self.groups {
                    groups.read_all(&self.lanes, *self.window.end(), sink);
                }
                if let Some(follower) = &mut self.follower {
                    follower.finish(*self.window.end(), sink);
                }
                self.sieve.check(&self.watched, *self.window.end(), sink);
                self.tell_of_short_threads(*self.window.end(), sink);
                self.tell_of_daemons(sink);
                self.state = State::Ended;
                return Ok(Progress::Ended(*self.window.end()));
            }
            ControlFlow::Continue(()) => self.delivered_ns = self.delivered_ns.max(limit_ns),
        }
        if now_ns >= self.next_upkeep_ns || self.may_lack_names {
            self.keep_up(now_ns, sink);
        }
        Ok(Progress::Until(self.delivered_ns))
    }

    fn stop(&mut self) {
        if matches!(self.state, State::Opened | State::Running) {
            (self.state, self.window) =
                (State::Draining, *self.window.start()..=self.clock.now_ns());
            self.disable(|_| true);
            self.keeper.dismiss();
            self.take_news();
            self.disable(|serial| serial > 0);
            if let Some(command) = &mut self.watched.command {
                command.terminate();
            }
        }
    }

    fn take_command(&mut self) -> Option<Launched> {
        Launched::take_running(&mut self.watched.command)
    }

    fn exit_status(&self) -> Option<u8> {
        self.watched.command.as_ref()?.status()
    }
}
