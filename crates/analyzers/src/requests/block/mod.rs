//! `blktrace`: the time that block requests spend in each stage.

mod behalf;
mod device;
mod flushes;
mod request;
mod tally;

use perfscope_core::{Event, EventRequest, Loss, Notice, Result, Slot, StackRequest, Target};
use perfscope_tracefs::{IntField, TextField};

use self::behalf::{Behalf, Clue, Owner};
pub use self::device::BlockDevice;
use self::flushes::{Ask, Flushes, durability};
use self::request::{InFlight, Operation, Place, Request, Stage};
use self::tally::{Incident, Tally};
use super::slow::Threshold;
use super::thread::ThreadKey;
use crate::report::Report;
use crate::{Analyzer, Context, Needs, StackId};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Action {
    Reach(Stage),
    /// A bio joins the end of a request, which keeps its first sector.
    BackMerge,
    /// A bio joins the front of a request, which now begins at the bio's sector.
    FrontMerge,
    /// This request joins another, and is no more.
    RequestMerge,
    /// A bio is too large for one request. Each part then gets its own.
    Split,
}

/// Only issues and completions are needed. The rest tell more, where a kernel or a recording has them.
const EVENTS: [(&str, Action); 9] = [
    ("block_rq_issue", Action::Reach(Stage::Issue)),
    ("block_rq_complete", Action::Reach(Stage::Complete)),
    ("block_getrq", Action::Reach(Stage::Get)),
    ("block_rq_insert", Action::Reach(Stage::Insert)),
    ("block_rq_requeue", Action::Reach(Stage::Requeue)),
    ("block_bio_backmerge", Action::BackMerge),
    ("block_bio_frontmerge", Action::FrontMerge),
    ("block_rq_merge", Action::RequestMerge),
    ("block_split", Action::Split),
];
const NEEDED_EVENTS: usize = 2;
/// The stages of a request that the driver does not have.
const QUEUED: &[Stage] = &[Stage::Get, Stage::Insert, Stage::Requeue];

#[derive(Clone, Copy, Debug)]
struct Fields {
    action: Action,
    disk: IntField,
    sector: IntField,
    sectors: Option<IntField>,
    letters: TextField,
    error: Option<IntField>,
}

/// What one slot's events are.
#[derive(Clone, Copy, Debug)]
enum Role {
    Request(Fields),
    /// An NVMe disk hands a bio to one of its paths: the path, and the disk.
    Path([IntField; 2]),
    Clue(Clue),
}

/// Times the stages of block requests: made, queued, issued to the driver, and completed.
///
/// A request belongs to the task that made it, or that a kernel thread made it for, wherever its later events fire.
#[derive(Debug, Default)]
pub struct BlockTrace {
    stacks: bool,
    roles: Vec<(Role, ThreadKey)>,
    sees_makers: bool,
    sees_request_merges: bool,
    requests: InFlight,
    behalf: Behalf,
    flushes: Flushes,
    tally: Tally,
}

impl BlockTrace {
    /// Watches these disks and partitions; with none, every disk.
    pub fn new(devices: Vec<BlockDevice>) -> Self {
        let mut trace = Self::default();
        trace.tally.devices = devices;
        trace
    }

    /// Gives names to the disks of a live run, which otherwise show as numbers: pass [`BlockDevice::disks`].
    #[must_use]
    pub fn names_from(mut self, disks: Vec<BlockDevice>) -> Self {
        self.tally.known = disks;
        self
    }

    /// Counts and prints each stage that takes longer, with the task that made the request.
    #[must_use]
    pub fn slower_than_ns(mut self, than_ns: impl Into<Option<u64>>) -> Self {
        self.tally.threshold = Threshold(than_ns.into());
        self
    }

    /// Gives each thread that makes requests its own rows.
    #[must_use]
    pub fn per_thread(mut self, per_thread: bool) -> Self {
        self.tally.per_thread = per_thread;
        self
    }

    /// Sums time by the stacks that make the requests.
    #[must_use]
    pub fn stacks(self, stacks: bool) -> Self {
        Self { stacks, ..self }
    }

    /// The request that an event moves on to `next`.
    fn mover(&mut self, place: Place, next: Stage) -> Option<Request> {
        let requests = &mut self.requests;
        match next {
            // On older kernels a request that is merged away leaves no event, and must not pass for a later one.
            Stage::Get if !self.sees_request_merges => {
                let merged = requests.take(place, &[Stage::Get, Stage::Insert]);
                requests.unanswered += u64::from(merged.is_some_and(|merged| merged.is_target));
                None
            }
            Stage::Get => None,
            // Where every request is seen being made, one that is queued twice cannot be a second one.
            Stage::Insert => requests
                .take(place, &[Stage::Get, Stage::Requeue])
                .or_else(|| self.sees_makers.then(|| requests.take(place, &[Stage::Insert]))?),
            Stage::Issue => requests.take(place, QUEUED),
            Stage::Requeue | Stage::Complete => requests.take(place, &[Stage::Issue]),
        }
    }

    #[inline]
    fn reach(
        &mut self,
        next: Stage,
        seen: &Seen,
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
    ) {
        let now_ns = event.time_ns;
        let mover = self.mover(seen.place, next);
        // A request can fail before any driver has it.
        let mover =
            mover.or_else(|| seen.failed.then(|| self.requests.take(seen.place, QUEUED))?);
        let Some(mut request) = mover else {
            if next <= Stage::Issue {
                self.begin(next, seen, slot, event, cx);
            }
            return;
        };
        if next == Stage::Complete {
            request.done_sectors += if seen.failed { 0 } else { seen.sectors.into() };
            request.failed |= seen.failed;
            // A driver may finish only the first part. The rest stays with it, under a later sector.
            if request.stage == Stage::Issue && seen.sectors < request.sectors {
                request.place = request.place.advanced(seen.sectors);
                request.sectors -= seen.sectors;
                return self.requests.put(request, now_ns);
            }
            if request.place.operation == Operation::Flush {
                self.flushes.completed(request.place.disk, request.first_ns);
            } else if request.flushes_after && request.is_target {
                let Request { tid, name, stack, .. } = request;
                let ask = Ask { owner: Owner { tid, name }, stack, time_ns: now_ns };
                self.flushes.ask(request.place.disk, ask);
            }
        } else {
            request.sectors = seen.sectors;
            // The flag is taken off for a disk that cannot honour it.
            request.flushes_after &= !(next == Stage::Issue && seen.is_durable);
        }
        if request.is_target {
            self.tally.step(&request, next, now_ns, cx);
            match next {
                Stage::Complete => self.tally.completed(&request, now_ns),
                Stage::Requeue => self.tally.incident(request.device, Incident::Requeue),
                _ => {}
            }
        }
        if next != Stage::Complete {
            self.requests.put(Request { stage: next, stage_ns: now_ns, ..request }, now_ns);
        }
    }

    /// Flushes, and the clones that multipath makes, are first seen when they are queued or issued.
    fn begin(
        &mut self,
        stage: Stage,
        seen: &Seen,
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
    ) {
        let is_flush = seen.place.operation == Operation::Flush;
        let ask = is_flush.then(|| self.flushes.answer(seen.place.disk)).flatten();
        // Whoever runs the queue issues everybody's requests, so that does not make one the target's.
        let is_maker = stage == Stage::Get || !self.sees_makers || cx.target().is_everything();
        let owner = ask.map(|ask| ask.owner).or(seen.owner.filter(|_| is_maker));
        let is_target = owner.is_some();
        let Owner { tid, name } = owner.unwrap_or_else(|| Owner::running(event, cx));
        let stack = match ask {
            Some(ask) => ask.stack,
            None => is_target.then(|| cx.slot_stack(slot, event)).flatten(),
        };
        let request = Request {
            place: seen.place,
            sectors: seen.sectors,
            done_sectors: 0,
            failed: false,
            flushes_after: stage == Stage::Get && seen.is_durable,
            stage,
            stage_ns: event.time_ns,
            first_ns: event.time_ns,
            is_target,
            device: seen.device,
            tid,
            name,
            stack,
        };
        self.requests.put(request, event.time_ns);
    }

    fn report(&mut self, in_flight: usize, cx: &mut Context<'_>) -> Report {
        let mut table = self.tally.stage_table();
        self.requests.open.add_notes(&mut table, &cx.span());
        if let unanswered @ 1.. = std::mem::take(&mut self.requests.unanswered) {
            table.note(format!(
                "{unanswered} requests were dropped because their completion was never seen"
            ));
        }
        if let ambiguous @ 1.. = std::mem::take(&mut self.requests.ambiguous) {
            table.note(format!(
                "{ambiguous} requests ended while another was at the same sector; the older is taken to end first"
            ));
        }
        if in_flight > 0 {
            table.note(format!("{in_flight} requests had not completed by the end"));
        }
        let mut report = Report::new().with(table);
        self.tally.add_totals(&mut report, cx);
        report
    }
}

/// What one event says.
struct Seen {
    place: Place,
    device: u32,
    sectors: u32,
    failed: bool,
    is_durable: bool,
    /// The thread of the target that it was fired by or for.
    owner: Option<Owner>,
}

impl Analyzer for BlockTrace {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks().heat_points()
    }

    fn marks_slow(&self) -> bool {
        self.tally.threshold.0.is_some()
    }

    fn needs(&self, target: &Target) -> Needs {
        let disks: Vec<_> = self.tally.devices.iter().map(BlockDevice::filter).collect();
        let mut needs = Needs::events(EVENTS.iter().enumerate().map(|(place, &(name, action))| {
            let mut request = EventRequest::tracepoint("block", name).machine_wide();
            request.filter = (!disks.is_empty()).then(|| disks.join("||"));
            request.optional = place >= NEEDED_EVENTS;
            request.with_stack(
                (self.stacks && action == Action::Reach(Stage::Get)).then(StackRequest::default),
            )
        }));
        needs.requests.extend(Clue::requests(target));
        let heads: Vec<_> =
            self.tally.with_paths().map(|disk| format!("old_dev=={disk}")).collect();
        if !heads.is_empty() {
            let remap = EventRequest::tracepoint("block", "block_bio_remap");
            needs.requests.push(remap.machine_wide().optional().with_filter(heads.join("||")));
        }
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for slot in slots {
            let format = slot.require_format()?;
            let role = match EVENTS.get(slot.request) {
                Some(&(_, action)) => Role::Request(Fields {
                    action,
                    disk: format.int_field("dev")?,
                    sector: format.int_field("sector")?,
                    sectors: format.int_field("nr_sector").ok(),
                    letters: format.text_field("rwbs")?,
                    error: format.int_field("error").or_else(|_| format.int_field("errors")).ok(),
                }),
                None if format.system() == "block" => {
                    Role::Path([format.int_field("dev")?, format.int_field("old_dev")?])
                }
                None => Role::Clue(Clue::of(slot)?),
            };
            self.roles.push((role, ThreadKey::new(slot)));
        }
        let sees = |action| {
            self.roles
                .iter()
                .any(|(role, _)| matches!(role, Role::Request(it) if it.action == action))
        };
        self.sees_makers = sees(Action::Reach(Stage::Get));
        self.sees_request_merges = sees(Action::RequestMerge);
        let sees_merges = sees(Action::BackMerge) && sees(Action::FrontMerge);
        self.tally.sees = [sees_merges, sees(Action::Split), sees(Action::Reach(Stage::Requeue))];
        if !self.sees_makers {
            cx.notice(Notice::new("event_missing", "without block:block_getrq, a request is put down to the task that queued or issued it, with no stack"));
        }
        if !cx.origin().live {
            self.tally.known.clear();
        }
        Ok(())
    }

    #[inline]
    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let ((role, thread), payload) = (self.roles[slot.number], event.payload);
        let fields = match role {
            Role::Request(fields) => fields,
            Role::Path(fields) => {
                let [path, disk] = fields.map(|field| field.read(payload) as u32);
                return self.tally.add_path(path, disk);
            }
            Role::Clue(clue) => return self.behalf.take(clue, thread, event, cx),
        };
        let (disk, letters) = (fields.disk.read(payload) as u32, fields.letters.read(payload));
        let (operation, (flushes_first, is_durable)) =
            (Operation::parse(letters), durability(letters));
        let owner = self.behalf.owner(thread, event, cx);
        if flushes_first
            && fields.action == Action::Reach(Stage::Get)
            && let Some(owner) = owner
        {
            let stack = cx.slot_stack(slot, event);
            self.flushes.ask(disk, Ask { owner, stack, time_ns: event.time_ns });
        }
        let sectors = fields.sectors.map(|sectors| sectors.read(payload) as u32);
        // An empty write only asks for a flush, and a command that is passed through has no place on the disk.
        if sectors == Some(0) && operation != Operation::Flush {
            return;
        }
        let sector = (operation != Operation::Flush).then(|| fields.sector.read(payload) as u64);
        let place = Place { disk, sector, operation };
        let Some(device) = self.tally.device_of(place.disk, sector) else { return };
        let sectors = sectors.unwrap_or(0);
        let (incident, is_target) = match fields.action {
            Action::Reach(next) => {
                let failed = next == Stage::Complete
                    && fields.error.is_some_and(|error| error.read(payload) != 0);
                let seen = Seen { place, device, sectors, failed, is_durable, owner };
                return self.reach(next, &seen, slot, event, cx);
            }
            Action::Split => (Incident::Split, owner.is_some()),
            Action::BackMerge => (Incident::Merge, owner.is_some()),
            Action::FrontMerge => {
                if let Some(request) = self.requests.take(place.advanced(sectors), QUEUED) {
                    self.requests.put(Request { place, ..request }, event.time_ns);
                }
                (Incident::Merge, owner.is_some())
            }
            Action::RequestMerge => {
                let merged = self.requests.take(place, QUEUED);
                (Incident::Merge, merged.map_or(owner.is_some(), |merged| merged.is_target))
            }
        };
        if is_target {
            self.tally.incident(device, incident);
        }
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.requests.open.lost(loss);
        self.behalf.lost();
        self.flushes.clear();
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let open = self.requests.of_target().filter_map(|request| request.stack);
        Some(open.chain(self.flushes.stacks()).chain(self.tally.stacks()).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.report(0, cx)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.report(self.requests.of_target().count(), cx)
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(format!("{} requests under way", self.requests.of_target().count()))
    }
}
