//! The side that takes events in, and merges them with its own.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use super::clock::{EventClock, own_wall_offset_ns};
use super::fetch::{Fetcher, News, Signals};
use super::lane::{Lane, Pace, State};
use super::vm::Vm;
use super::{Endpoint, LinkOptions};
use crate::{
    Catalog, CatalogEvent, Error, ErrorKind, Event, Launched, Loss, Notice, Origin, Progress,
    Result,
};
use crate::{SideBand, Sink, Snapshot, Source};

/// The batches that may wait in memory for each peer.
const MAX_WAITING_BATCHES: usize = 256;
/// How long a peer is tried before a run fails that has no events without it.
const MAX_ABSENCE: Duration = Duration::from_secs(10);
const BATCH_TIME: Duration = Duration::from_millis(50);

/// A place to take events from.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Pull {
    endpoint: Endpoint,
    vm: Option<String>,
}

impl Pull {
    /// Takes what is pushed at `endpoint`.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, vm: None }
    }

    /// Says that the peer is a QEMU guest of this machine, by its UUID, its name or QEMU's pid. Each event then
    /// has the pid, tid, `common_pid` and CPU of the thread that ran its virtual CPU.
    #[must_use]
    pub fn vm(self, vm: Option<&str>) -> Self {
        Self { vm: vm.map(Into::into), ..self }
    }

    /// The place.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}

/// The host that a pulled event comes from.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Peer {
    /// Its place among the [`Pull`]s.
    pub number: usize,
    /// Where it is pulled from, as that was typed.
    pub endpoint: String,
    /// Its name.
    pub hostname: String,
    /// Its kernel, as `uname -r` names it.
    pub kernel_release: String,
    /// Its machine, as `uname -m` names it.
    pub arch: String,
    /// Whether its events carry this machine's threads and CPUs: see [`Pull::vm`].
    pub is_vm: bool,
}

/// What has come from one peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerTotals {
    /// The peer.
    pub peer: Arc<Peer>,
    /// Its clock minus ours, as last estimated.
    pub clock_offset_ns: i64,
    /// The most that its events' times can be off; `None` for a recording, where that cannot be measured.
    pub clock_error_ns: Option<u64>,
    /// Events delivered.
    pub events: u64,
    /// Events that its kernel lost, that did not arrive, or that came too late.
    pub lost: u64,
    /// Events from before the start of the run, which were left out.
    pub early: u64,
    /// How often it came back.
    pub reconnections: u64,
}

/// Peers that have said what they offer.
#[derive(Debug)]
pub struct Peers {
    lanes: Vec<Lane>,
    /// For each lane: where its events were taken, and whether they are all in the past.
    origins: Vec<(Origin, bool)>,
    options: LinkOptions,
}

impl Peers {
    /// Connects to each, and measures its clock. It tries for ten seconds, unless the options say to wait.
    pub fn connect(pulls: &[Pull], options: &LinkOptions) -> Result<Self> {
        let mut peers = Self { lanes: Vec::new(), origins: Vec::new(), options: options.clone() };
        for pull in pulls {
            peers.add(pull).map_err(|error| error.about(format!("pull={}", pull.endpoint)))?;
        }
        Ok(peers)
    }

    fn add(&mut self, pull: &Pull) -> Result<()> {
        let ((teller, news), signals) =
            (sync_channel(MAX_WAITING_BATCHES), Arc::<Signals>::default());
        let fetcher =
            Fetcher::new(&pull.endpoint.place, &self.options, teller, Arc::clone(&signals))?;
        let thread = std::thread::Builder::new().name("pull".into()).spawn(move || fetcher.run());
        thread.map_err(|cause| Error::io("start a thread", cause))?;
        let waits = self.options.waits || pull.endpoint.file().is_some();
        let (began, mut trouble) = (Instant::now(), String::from("it does not answer"));
        let described = loop {
            match news.recv_timeout(BATCH_TIME) {
                Ok(News::Described(description, offset)) => break Ok((description, offset)),
                Ok(News::Failed(error)) => break Err(error),
                Ok(News::Down(why)) => trouble = why,
                Err(RecvTimeoutError::Disconnected) => break Err(Error::input("it broke off")),
                _ => {}
            }
            if self.options.is_stopped() || !waits && began.elapsed() > MAX_ABSENCE {
                let text =
                    format!("{trouble}; start the run that pushes first, or give --forward-wait");
                break Err(Error::new(ErrorKind::Io, text));
            }
        };
        let found = described
            .and_then(|described| Ok((described, pull.vm.as_deref().map(Vm::find).transpose()?)));
        let ((description, offset), vm) = found
            .inspect_err(|_| signals.is_closed.store(true, std::sync::atomic::Ordering::Relaxed))?;
        let Catalog { events, origin } = description.catalog;
        let peer = Arc::new(Peer {
            number: self.lanes.len(),
            endpoint: pull.endpoint.to_string(),
            hostname: origin.hostname.replace(char::is_control, " "),
            kernel_release: origin.kernel_release.replace(char::is_control, " "),
            arch: origin.arch.clone(),
            is_vm: vm.is_some(),
        });
        let totals = PeerTotals {
            peer,
            clock_offset_ns: offset.map_or(0, |offset| offset.ns),
            clock_error_ns: offset.map(|offset| offset.error_ns),
            events: 0,
            lost: 0,
            early: 0,
            reconnections: 0,
        };
        let (first_index, shift_ns, pace, state) = (0, 0, None, State::default());
        self.lanes.push(Lane {
            news,
            signals,
            totals,
            events,
            vm,
            first_index,
            shift_ns,
            pace,
            state,
        });
        self.origins.push((origin, pull.endpoint.file().is_some_and(std::path::Path::is_file)));
        Ok(())
    }

    /// One source of the peers' events and those of `local`, on the clock of `local`.
    ///
    /// Its catalog has the local events first. Either all are happening now, or all are recorded.
    pub fn merge(self, local: Option<&mut dyn Source>) -> Result<Merged<'_>> {
        let Self { mut lanes, origins, options } = self;
        let is_link = |lane: &Lane| lane.totals.clock_error_ns.is_some();
        let mut catalog = local.as_ref().map(|local| local.catalog().clone()).unwrap_or_default();
        let is_live = if local.is_some() { catalog.origin.live } else { lanes.iter().any(is_link) };
        if let (None, Some((first, _))) = (&local, origins.first()) {
            let own = is_live.then(own_wall_offset_ns);
            catalog.origin.wall_clock_offset_ns = own.or(first.wall_clock_offset_ns);
            catalog.origin.arch.clone_from(&first.arch);
        }
        let clock = if local.is_some() { EventClock::of(&catalog) } else { EventClock::default() };
        let is_alone = local.is_none() && lanes.len() == 1;
        for (lane, (origin, is_past)) in lanes.iter_mut().zip(origins) {
            let refuse = |why: &str| Error::usage(format!("pull={}: {why}", lane.peer().endpoint));
            let wall_clocks = origin.wall_clock_offset_ns.zip(catalog.origin.wall_clock_offset_ns);
            lane.shift_ns = match wall_clocks {
                _ if is_link(lane) && !is_live => {
                    return Err(refuse("events that happen now cannot be merged with a recording"));
                }
                _ if is_past && is_live => {
                    return Err(refuse(
                        "a file's events cannot be merged with those that happen now; record both \
                         sides, and pull both files or give one as --input",
                    ));
                }
                _ if is_link(lane) => clock.ahead_ns(),
                Some((theirs, ours)) => theirs.wrapping_sub(ours),
                None if is_alone => 0,
                None => {
                    return Err(refuse(
                        "to be merged, each recording must say how its clock stands to the calendar; \
                         perf does with `record -k CLOCK_MONOTONIC`",
                    ));
                }
            };
            lane.totals.clock_offset_ns = lane.totals.clock_offset_ns.wrapping_sub(lane.shift_ns);
            lane.pace =
                is_live.then_some(Pace { clock, patience_ns: options.patience_ns, is_alone });
            lane.first_index = catalog.events.len();
            let peer = Some(Arc::clone(lane.peer()));
            let pulled = |event| CatalogEvent { peer: peer.clone(), ids: Vec::new(), ..event };
            catalog.events.extend(lane.events.iter().cloned().map(pulled));
        }
        let lanes = Lanes { lanes, options, failure: None };
        let clock = is_live.then_some(clock);
        Ok(Merged {
            local,
            lanes,
            catalog,
            clock,
            start_ns: None,
            local_end_ns: None,
            end_ns: None,
        })
    }
}

#[derive(Debug)]
struct Lanes {
    lanes: Vec<Lane>,
    options: LinkOptions,
    failure: Option<Error>,
}

impl Lanes {
    fn frontier_ns(&self) -> u64 {
        self.lanes.iter().map(Lane::frontier_ns).min().unwrap_or(u64::MAX)
    }

    /// Delivers what the peers have from before `time_ns`. With `return_by` it may stop short.
    fn reach(
        &mut self,
        time_ns: u64,
        return_by: Option<Instant>,
        sink: &mut dyn Sink,
    ) -> ControlFlow<()> {
        let mut flow = ControlFlow::Continue(());
        while self.failure.is_none()
            && let Some(lane) = self.lanes.iter_mut().min_by_key(|lane| lane.frontier_ns())
            && lane.frontier_ns() < time_ns
            && (lane.pace.is_some() || !self.options.is_stopped())
            && return_by.is_none_or(|by| flow.is_continue() && Instant::now() < by)
        {
            match lane.step(time_ns, sink) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => flow = ControlFlow::Break(()),
                Err(error) => self.failure = Some(error),
            }
        }
        flow
    }
}

/// The events of peers and of a local source, in time order. Those of peers go to [`Sink::peer_event`].
///
/// A peer that is slow or silent is waited for only as long as the options say. Then comes a [`Loss`], whose
/// count follows once the peer can tell it. Without a local source, this one ends when all peers have.
pub struct Merged<'a> {
    local: Option<&'a mut dyn Source>,
    lanes: Lanes,
    catalog: Catalog,
    /// `None` if everything is recorded.
    clock: Option<EventClock>,
    start_ns: Option<Option<u64>>,
    local_end_ns: Option<u64>,
    /// Set by `stop`, where no live source says when the end was.
    end_ns: Option<u64>,
}

impl fmt::Debug for Merged<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merged").field("catalog", &self.catalog).finish_non_exhaustive()
    }
}

impl Merged<'_> {
    /// Moves on with no local source, or after the end of a local recording.
    fn advance_peers(&mut self, sink: &mut dyn Sink) -> Result<Progress> {
        let lanes = &mut self.lanes;
        if let Some(end_ns) = self.end_ns {
            let _ = lanes.reach(end_ns, None, sink);
            return Ok(Progress::Ended(end_ns));
        }
        if self.clock.is_some_and(|clock| lanes.frontier_ns() > clock.now_ns()) {
            std::thread::sleep(BATCH_TIME / 5);
        }
        let now_ns = self.clock.map_or(u64::MAX, EventClock::now_ns);
        let _ = lanes.reach(now_ns, Some(Instant::now() + BATCH_TIME), sink);
        let mut open = lanes.lanes.iter().filter(|lane| !lane.has_ended()).peekable();
        let Some(first) = open.peek().map(|lane| lane.peer().endpoint.clone()) else {
            let ends = lanes.lanes.iter().map(|lane| lane.state.known_ns);
            return Ok(Progress::Ended(ends.chain(self.local_end_ns).max().unwrap_or(0)));
        };
        let is_gone =
            |lane: &Lane| lane.state.down_since.is_some_and(|at| at.elapsed() > MAX_ABSENCE);
        if !lanes.options.waits && open.all(is_gone) {
            return Err(Error::input(format!(
                "pull={first}: the stream broke off, and an unknown number of events is missing; \
                 --forward-wait would wait for it to come back"
            )));
        }
        Ok(Progress::Until(lanes.frontier_ns().min(now_ns)))
    }
}

impl Source for Merged<'_> {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        if self.start_ns.is_none() {
            let start_ns = match &mut self.local {
                Some(local) => local.start(sink)?,
                None => self.clock.map(EventClock::now_ns),
            };
            self.lanes.lanes.iter_mut().for_each(|lane| lane.begin(start_ns, sink));
            self.start_ns = Some(start_ns);
        }
        Ok(self.start_ns.flatten())
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        self.start(sink)?;
        let progress = match self.local.as_mut().filter(|_| self.local_end_ns.is_none()) {
            None => self.advance_peers(sink)?,
            Some(local) => {
                let lanes = &mut self.lanes;
                let progress = local.advance(&mut Interleaving { lanes, sink }, wanted_ns)?;
                let (Progress::Until(time_ns) | Progress::Ended(time_ns)) = progress;
                let _ = self.lanes.reach(time_ns, None, sink);
                if self.clock.is_none() && progress == Progress::Ended(time_ns) {
                    self.local_end_ns = Some(time_ns);
                    Progress::Until(time_ns)
                } else {
                    progress
                }
            }
        };
        if let Some(error) = self.lanes.failure.take() {
            return Err(error);
        }
        if let Progress::Until(time_ns) = progress {
            self.lanes
                .lanes
                .iter_mut()
                .try_for_each(|lane| lane.look_for_new_run(time_ns, sink))?;
        }
        Ok(progress)
    }

    fn stop(&mut self) {
        self.local.iter_mut().for_each(|local| local.stop());
        self.end_ns.get_or_insert(self.clock.map_or(0, EventClock::now_ns));
    }

    fn take_command(&mut self) -> Option<Launched> {
        self.local.as_mut()?.take_command()
    }

    fn exit_status(&self) -> Option<u8> {
        self.local.as_ref()?.exit_status()
    }

    fn peers(&self) -> Vec<PeerTotals> {
        self.lanes.lanes.iter().map(|lane| lane.totals.clone()).collect()
    }
}

/// Holds each local record back, where it lies in its ring, until the peers have caught up with it.
struct Interleaving<'a> {
    lanes: &'a mut Lanes,
    sink: &'a mut dyn Sink,
}

impl Sink for Interleaving<'_> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        let flow = self.lanes.reach(event.time_ns, None, self.sink);
        self.sink.event(event)?;
        flow
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        let _ = self.lanes.reach(time_ns, None, self.sink);
        self.sink.side_band(time_ns, record);
    }

    fn lost(&mut self, loss: &Loss) {
        let _ = self.lanes.reach(loss.start_ns, None, self.sink);
        self.sink.lost(loss);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        let _ = self.lanes.reach(snapshot.time_ns, None, self.sink);
        self.sink.snapshot(snapshot);
    }

    fn notice(&mut self, notice: &Notice) {
        self.sink.notice(notice);
    }
}
