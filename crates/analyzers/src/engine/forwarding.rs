//! `push=` and `pull=` in a run.

use std::ops::ControlFlow;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use perfscope_core::attr::sample;
use perfscope_core::forward::{Endpoint, LinkOptions, PeerTotals, Peers, Pull, Pusher};
use perfscope_core::{
    Catalog, Error, Event, Loss, Notice, Result, Selection, SideBand, Sink, Snapshot,
};

use super::driver::Driver;
use super::names::PeerTask;
use super::pushed_stacks::PushedStacks;
use super::{Context, Needs, Recorder, Tap, TaskName};
use crate::report::{Cell, Column, Report, Table};
use crate::row;

impl Needs {
    /// Each place that events are pulled from, once.
    pub fn pulls(&self) -> Vec<&Pull> {
        distinct(&self.pulled)
    }

    /// Each place that events are pushed to, once.
    pub fn pushes(&self) -> Vec<&Endpoint> {
        distinct(&self.pushed)
    }

    /// For each request, its place among the `pulls`.
    pub(crate) fn peer_numbers(&self) -> Vec<Option<usize>> {
        let (pulls, mut numbers) = (self.pulls(), vec![None; self.requests.len()]);
        for (request, pull) in &self.pulled {
            numbers[*request] = pulls.iter().position(|&known| known == pull);
        }
        numbers
    }

    pub(super) fn connect(&self, options: &LinkOptions) -> Result<Peers> {
        let pulls: Vec<Pull> = self.pulls().into_iter().cloned().collect();
        for (position, pull) in pulls.iter().enumerate() {
            let endpoint = pull.endpoint();
            if pulls[..position].iter().any(|earlier| earlier.endpoint() == endpoint) {
                return Err(Error::usage(format!(
                    "all events with pull={endpoint} need the same vm="
                )));
            }
            let is_same = |pushed: &Endpoint| {
                pushed == endpoint
                    || identity(pushed).is_some_and(|id| Some(id) == identity(endpoint))
            };
            if self.pushes().into_iter().any(is_same) {
                return Err(Error::usage(format!(
                    "one run cannot both push to {endpoint} and pull from it"
                )));
            }
        }
        Peers::connect(&pulls, options)
    }
}

fn identity(endpoint: &Endpoint) -> Option<std::path::PathBuf> {
    endpoint.file()?.canonicalize().ok()
}

fn distinct<T: PartialEq>(of_requests: &[(usize, T)]) -> Vec<&T> {
    let mut found = Vec::new();
    for (_, item) in of_requests {
        if !found.contains(&item) {
            found.push(item);
        }
    }
    found
}

/// Gives one destination the events that name it, as if the source had no others.
struct PushTap {
    /// Each catalog event's place in the destination's catalog.
    indexes: Vec<Option<usize>>,
    destination: Destination,
    name: String,
    stacks: PushedStacks,
}

enum Destination {
    Link(Option<Box<Pusher>>),
    File(Box<Recorder>),
}

/// Opens every destination, and then waits for their pullers if the options say so.
pub(super) fn open_pushes(
    needs: &Needs,
    selection: &Selection,
    catalog: &Catalog,
    options: &LinkOptions,
    cx: &mut Context<'_>,
) -> Result<Vec<Box<dyn Tap>>> {
    let mut taps = Vec::new();
    for endpoint in needs.pushes() {
        let name = format!("push={endpoint}");
        let mut own = Catalog::new(Vec::new(), catalog.origin.clone());
        let place = |index: usize| {
            let mut slots = selection.slots_of(index).iter();
            let is_pushed =
                slots.any(|slot| needs.pushed.contains(&(slot.request, endpoint.clone())));
            own.events.extend(is_pushed.then(|| catalog.events[index].clone()));
            is_pushed.then(|| own.events.len() - 1)
        };
        let indexes = (0..catalog.events.len()).map(place).collect();
        let destination = match endpoint.file() {
            Some(path) => {
                Destination::File(record_to(path, &own).map_err(|error| error.about(&name))?)
            }
            None if !catalog.origin.live => {
                return Err(Error::usage(format!(
                    "{name}: a recording is not pushed over a link; copy the file, and pull that"
                )));
            }
            None => {
                let pusher = Pusher::open(endpoint, options, &own)?;
                cx.notice(Notice::progress(
                    "pushing",
                    format!("{name}: pushing at {}", pusher.address()),
                ));
                Destination::Link(Some(Box::new(pusher)))
            }
        };
        taps.push(PushTap { indexes, destination, name, stacks: PushedStacks::default() });
    }
    for tap in &mut taps {
        if let Destination::Link(Some(pusher)) = &mut tap.destination {
            pusher.wait_for_puller();
        }
    }
    Ok(taps.into_iter().map(|tap| Box::new(tap) as _).collect())
}

fn record_to(path: &Path, catalog: &Catalog) -> Result<Box<Recorder>> {
    if path == "-" || path.metadata().is_ok_and(|about| about.file_type().is_fifo()) {
        return Err(Error::usage(
            "a pipe's reader could stall the run; push to \"unix:PATH\", or use `perfscope record -o -`",
        ));
    }
    let mut recorder = Box::new(Recorder::new(path));
    recorder.begin(catalog).map(|()| recorder)
}

impl PushTap {
    fn give(
        &mut self,
        to_link: impl FnOnce(&mut Pusher),
        to_file: impl FnOnce(&mut Recorder) -> Result<()>,
    ) -> Result<()> {
        match &mut self.destination {
            Destination::Link(Some(pusher)) => to_link(pusher),
            Destination::Link(None) => {}
            Destination::File(recorder) => to_file(recorder)?,
        }
        Ok(())
    }
}

impl Tap for PushTap {
    fn begin(&mut self, _catalog: &Catalog) -> Result<()> {
        Ok(())
    }

    fn started(&mut self, start_ns: u64) -> Result<()> {
        self.give(|link| link.started(start_ns), |file| file.started(start_ns))
    }

    fn event(&mut self, event: &Event<'_>) -> Result<()> {
        let Some(&Some(index)) = self.indexes.get(event.index) else { return Ok(()) };
        let mut event = *event;
        event.index = index;
        self.give(|link| _ = link.event(&event), |file| file.event(&event))
    }

    fn event_in(&mut self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<()> {
        if let Destination::Link(Some(pusher)) = &mut self.destination
            && let Some(Some(_)) = self.indexes.get(event.index)
            && cx.catalog.events[event.index].attr.samples(sample::CALLCHAIN)
        {
            self.stacks.push(event, pusher, cx);
        }
        self.event(event)
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) -> Result<()> {
        self.give(|link| link.side_band(time_ns, record), |file| file.side_band(time_ns, record))
    }

    fn lost(&mut self, loss: &Loss) -> Result<()> {
        self.give(|link| link.lost(loss), |file| file.lost(loss))
    }

    fn notice(&mut self, notice: &Notice) -> Result<()> {
        self.give(|link| link.notice(notice), |file| file.notice(notice))
    }

    fn flush(&mut self, until_ns: u64) -> Result<()> {
        self.give(|link| link.flush(until_ns), |file| file.flush(until_ns))
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        let Destination::Link(Some(pusher)) = &mut self.destination else { return Vec::new() };
        pusher.take_notices().iter().map(|notice| notice.about(&self.name)).collect()
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let pusher = match &mut self.destination {
            Destination::Link(pusher) => pusher.take(),
            Destination::File(recorder) => return recorder.finish(cx),
        };
        for notice in pusher.map(|pusher| pusher.finish(cx.span().end)).unwrap_or_default() {
            cx.notice(notice.about(&self.name));
        }
        Ok(())
    }
}

/// The driver, with this machine's names put aside while it has a peer's event in hand.
pub(super) struct WithPeers<'a, 'b, 'c>(pub(super) &'c mut Driver<'a, 'b>);

impl Sink for WithPeers<'_, '_, '_> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.0.event(event)
    }

    fn peer_event(&mut self, event: &Event<'_>, task_name: &[u8]) -> ControlFlow<()> {
        // The reports that are due by now are not about this event.
        self.0.reach(event.time_ns)?;
        let peer = self.0.cx.catalog.events[event.index].peer.as_ref().map(Arc::clone);
        let (tid, name) = (event.tid, TaskName::new(task_name));
        self.0.cx.names.peer = peer.map(|peer| PeerTask { peer, tid, name });
        let flow = self.0.event(event);
        self.0.cx.names.peer = None;
        flow
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.0.side_band(time_ns, record);
    }

    fn lost(&mut self, loss: &Loss) {
        self.0.lost(loss);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        self.0.snapshot(snapshot);
    }

    fn notice(&mut self, notice: &Notice) {
        self.0.notice(notice);
    }
}

pub(super) fn report_peers(peers: &[PeerTotals], cx: &mut Context<'_>) {
    if peers.is_empty() {
        return;
    }
    let mut table = Table::new("peer")
        .with_columns(["pull", "host"].map(Column::key))
        .column(Column::detail("kernel").hidden_in_text())
        .with_columns(["events", "lost", "reconnections"].map(Column::counter))
        .column(Column::counter("early").hidden_in_text())
        .with_columns(["clock_offset_ns", "clock_error_ns"].map(Column::gauge));
    for totals in peers {
        let peer = &totals.peer;
        let mut cells = row![&peer.endpoint, &peer.hostname, &peer.kernel_release];
        cells.extend(row![totals.events, totals.lost, totals.reconnections, totals.early]);
        cells.extend(row![totals.clock_offset_ns, totals.clock_error_ns.map(Cell::Nanos)]);
        table.push(cells);
        if totals.early > 0 {
            let (endpoint, early) = (&peer.endpoint, totals.early);
            let text = format!(
                "pull={endpoint}: {early} events from before the run's start were left out"
            );
            // Only a measured clock proves that they lie outside the run.
            cx.notice(match totals.clock_error_ns {
                Some(_) => Notice::new("peer_began_earlier", text),
                None => Notice::loss("peer_early_events", text),
            });
        }
    }
    cx.print_report(&Report::new().with(table));
}
