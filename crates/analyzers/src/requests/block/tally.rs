//! The tables of `blktrace`.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::device::{BlockDevice, number_text};
use super::request::{Operation, Request, Stage};
use crate::pairing::LatencyRows;
use crate::pairing::StackTimes;
use crate::report::{Cell, Column, Report, Table, Unit};
use crate::requests::slow::Threshold;
use crate::{Context, StackId, TaskName, row};

const SECTOR_BYTES: u64 = 512;

/// What can happen to a request besides moving on, in the order of the columns.
#[derive(Clone, Copy, Debug)]
pub(super) enum Incident {
    Merge,
    Split,
    Requeue,
}

/// The device, and with `--perins` the issuing thread.
type Owner = (u32, Option<(u32, TaskName)>);

#[derive(Debug, Default)]
struct Work {
    bytes: u64,
    errors: u64,
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    /// The devices that were asked for; none for all.
    pub(super) devices: Vec<BlockDevice>,
    /// The NVMe disk that each path leads to.
    paths: FxHashMap<u32, u32>,
    /// Those that give the others their names.
    pub(super) known: Vec<BlockDevice>,
    pub(super) threshold: Threshold,
    pub(super) per_thread: bool,
    /// Whether the source has the events behind each [`Incident`].
    pub(super) sees: [bool; 3],
    stages: LatencyRows<(Owner, Stage, Stage), u64>,
    requests: LatencyRows<(Owner, Operation), Work>,
    incidents: BTreeMap<u32, [u64; 3]>,
    stacks: StackTimes,
    series: String,
}

impl Tally {
    /// What [`Request::device`] is for a place, if it is watched. A partition comes before its disk.
    #[inline]
    pub(super) fn device_of(&self, disk: u32, sector: Option<u64>) -> Option<u32> {
        let disk = self.paths.get(&disk).copied().unwrap_or(disk);
        if self.devices.is_empty() {
            return Some(disk);
        }
        let holders =
            self.devices.iter().enumerate().filter(|(_, device)| device.holds(disk, sector));
        holders.min_by_key(|(_, device)| device.sectors.is_none()).map(|(place, _)| place as u32)
    }

    /// The disks, of those that are watched, whose requests may be made by hidden disks, one for each path.
    pub(super) fn with_paths(&self) -> impl Iterator<Item = u32> {
        let watched = if self.devices.is_empty() { &self.known } else { &self.devices };
        watched.iter().filter(|device| device.may_have_paths).map(|device| device.disk)
    }

    pub(super) fn add_path(&mut self, path: u32, disk: u32) {
        self.paths.insert(path, disk);
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.stacks.stacks()
    }

    fn device_name(&self, device: u32) -> String {
        let known = || self.known.iter().find(|known| known.disk == device);
        let found =
            if self.devices.is_empty() { known() } else { self.devices.get(device as usize) };
        found.map_or_else(|| number_text(device), |found| found.name.clone())
    }

    fn owner(&self, request: &Request) -> Owner {
        (request.device, self.per_thread.then_some((request.tid, request.name)))
    }

    pub(super) fn incident(&mut self, device: u32, incident: Incident) {
        self.incidents.entry(device).or_default()[incident as usize] += 1;
    }

    /// A request goes from the stage that it is in to `next`.
    #[inline]
    pub(super) fn step(
        &mut self,
        request: &Request,
        next: Stage,
        now_ns: u64,
        cx: &mut Context<'_>,
    ) {
        let latency_ns = now_ns.saturating_sub(request.stage_ns);
        let is_slow = self.threshold.is_passed_by(latency_ns);
        if is_slow {
            cx.mark_slow(request.stage_ns..now_ns);
            self.print_slow(request, next, latency_ns, cx);
        }
        // A flush waits for a whole cache, and would blur the times of requests that move data.
        if request.place.operation == Operation::Flush {
            return;
        }
        if let Some(slow) =
            self.stages.record((self.owner(request), request.stage, next), latency_ns, || 0)
        {
            *slow += u64::from(is_slow);
        }
        if cx.wants().heat_points {
            self.series.clear();
            self.series.extend([request.stage.name(), "-", next.name()]);
            cx.heat_point(&self.series, Unit::Nanoseconds, now_ns, latency_ns as i64);
        }
    }

    #[inline]
    pub(super) fn completed(&mut self, request: &Request, now_ns: u64) {
        let (key, latency_ns) = (
            (self.owner(request), request.place.operation),
            now_ns.saturating_sub(request.first_ns),
        );
        if let Some(work) = self.requests.record(key, latency_ns, Work::default) {
            work.bytes =
                work.bytes.saturating_add(request.done_sectors.saturating_mul(SECTOR_BYTES));
            work.errors += u64::from(request.failed);
        }
        if let Some(stack) = request.stack.filter(|_| self.threshold.admits(latency_ns)) {
            self.stacks.add(request.name, stack, latency_ns);
        }
    }

    #[cold]
    fn print_slow(&self, request: &Request, next: Stage, latency_ns: u64, cx: &mut Context<'_>) {
        let columns = [
            ("time_ns", 16),
            ("device", 9),
            ("operation", 9),
            ("sector", 11),
            ("bytes", 8),
            ("start", 23),
            ("end", 23),
            ("latency_ns", 12),
            ("tid", 7),
            ("comm", 15),
            ("stack", 0),
        ];
        let schema = Table::new("slow")
            .with_columns(columns.map(|(name, width)| Column::detail(name).width(width)));
        let Request { place, stage, .. } = *request;
        let cells = row![
            Cell::Time(request.stage_ns),
            self.device_name(request.device),
            place.operation.name(),
            place.sector,
            u64::from(request.sectors) * SECTOR_BYTES,
            stage.event(),
            next.event(),
            Cell::Nanos(latency_ns),
            request.tid,
            request.name,
            cx.stack_cell(request.stack),
        ];
        cx.print_row(&schema, &cells);
    }

    fn keyed_table(&self, name: &'static str) -> Table {
        let thread = self.per_thread.then(|| ["tid", "comm"].map(Column::key));
        Table::new(name).column(Column::key("device")).with_columns(thread.into_iter().flatten())
    }

    fn owner_cells(&self, (device, thread): Owner) -> Vec<Cell<'static>> {
        let mut cells = row![self.device_name(device)];
        cells.extend(thread.into_iter().flat_map(|(tid, name)| row![tid, name]));
        cells
    }

    /// The table `latency`, of what was counted since the last one.
    pub(super) fn stage_table(&mut self) -> Table {
        let mut table = self
            .keyed_table("latency")
            .with_columns(["start", "end"].map(Column::key))
            .latency_columns()
            .with_columns(self.threshold.columns());
        let mut rows = self.stages.take(&mut table);
        rows.sort_by_key(|&(key, ..)| key);
        for ((owner, start, end), latency, slow) in rows {
            let mut cells = self.owner_cells(owner);
            cells.extend(row![start.event(), end.event()]);
            cells.extend(self.threshold.cells(slow, latency.count()));
            table.push_latency(cells, &latency);
        }
        table
    }

    /// Adds the tables `request`, `queue` and `stack`, where they have rows.
    pub(super) fn add_totals(&mut self, report: &mut Report, cx: &mut Context<'_>) {
        let mut requests = self
            .keyed_table("request")
            .column(Column::key("operation"))
            .latency_columns()
            .with_columns(["bytes", "errors"].map(Column::counter));
        let mut rows = self.requests.take(&mut requests);
        rows.sort_by_key(|&(key, ..)| key);
        for ((owner, operation), latency, work) in rows {
            let mut cells = self.owner_cells(owner);
            cells.extend(row![operation.name(), work.bytes, work.errors]);
            requests.push_latency(cells, &latency);
        }
        let mut queues = Table::new("queue")
            .column(Column::key("device"))
            .with_columns(["merges", "splits", "requeues"].map(Column::counter));
        for (device, counts) in std::mem::take(&mut self.incidents) {
            let seen =
                counts.into_iter().zip(self.sees).map(|(count, sees)| sees.then_some(count).into());
            queues.push(row![self.device_name(device)].into_iter().chain(seen));
        }
        [requests, queues]
            .into_iter()
            .filter(|table| !table.is_empty())
            .for_each(|table| report.push(table));
        self.stacks.drain_into(report, "time in block requests", cx);
    }
}
