//! The fields of uprobes that `programs/operands.c` works out, and their way into the samples.
//!
//! Such a field is defined as a constant, with a [recipe](EventFormat::recipes) beside it. The program sends its value
//! just before the kernel writes the sample, so a sample's values are its thread's latest.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use perfscope_tracefs::{EventFormat, Field};

use super::loader::{Settings, too_much_for_kernel};
use super::uprobes::Uprobes;
use crate::{
    Catalog, Error, ErrorKind, Event, Loss, Notice, Result, SideBand, Sink, Snapshot, UprobeTrial,
    Words, monotonic_ns,
};

const RING_BYTES: u32 = 16 << 20;
/// A thread can lose its CPU between the program and the sample.
const KEPT_NS: u64 = 500_000_000;
const MAX_VALUES: usize = 1 << 19;
const HEAD_BYTES: usize = 32;
const NUMBER: u16 = 0;
const STRING: u16 = 1;
const FETCHED: u16 = 2;

/// Fails, with the reason, where fields with [recipes](EventFormat::recipes) cannot be worked out.
pub fn check_recipes() -> Result<()> {
    static REFUSAL: OnceLock<Option<String>> = OnceLock::new();
    let page = rustix::param::page_size() as u32;
    let refusal = REFUSAL.get_or_init(|| load(page).err().map(|error| error.to_string()));
    refusal.as_ref().map_or(Ok(()), |why| Err(Error::new(ErrorKind::Unsupported, why.clone())))
}

fn load(ring_bytes: u32) -> Result<(Uprobes, OwnedFd)> {
    let mut settings = Settings::new()?;
    settings.set("is_arm64", cfg!(target_arch = "aarch64"));
    settings.size("ring", ring_bytes);
    let open = || {
        let mut uprobes = Uprobes::open(include_bytes!("objects/operands.o"), &settings)?;
        let program = uprobes.load("on_hit_waiting").or_else(|_| uprobes.load("on_hit"))?;
        Ok((uprobes, program))
    };
    open().map_err(|error| too_much_for_kernel(error, "the programs for operands", "5.10"))
}

#[derive(Debug)]
struct Value {
    time_ns: u64,
    program_counter: u64,
    tid: u32,
    position: u16,
    kind: u16,
    number: u64,
    text: Vec<u8>,
}

/// Fills in the fields of the events of a catalog that need it.
#[derive(Debug)]
pub(crate) struct Operands {
    uprobes: Uprobes,
    /// By tracepoint. They hold the program.
    holders: Vec<(u64, UprobeTrial)>,
    program: OwnedFd,
    /// By the event's index, its tracepoint and the fields to fill in.
    events: Vec<(u64, Vec<Field>)>,
    /// In the order of their times.
    values: VecDeque<Value>,
    spare: Vec<Vec<u8>>,
    drained_ns: u64,
    /// Values of this time may have been lost.
    gap: Range<u64>,
    copy: Vec<u8>,
    has_told: bool,
}

impl Operands {
    pub(crate) fn of(catalog: &Catalog) -> Result<Option<Self>> {
        let fields = |format: &EventFormat| format.recipes().cloned().collect::<Vec<_>>();
        let events = catalog.events.iter().map(|event| {
            (event.attr.config, event.format.as_deref().map(fields).unwrap_or_default())
        });
        let events: Vec<_> = events.collect();
        if events.iter().all(|(_, fields)| fields.is_empty()) {
            return Ok(None);
        }
        let (uprobes, program) = load(RING_BYTES)?;
        let pairs: Vec<_> = events.iter().map(|event| (event.0, event.0)).collect();
        let mut operands = Self {
            uprobes,
            holders: Vec::new(),
            program,
            events,
            values: VecDeque::new(),
            spare: Vec::new(),
            drained_ns: 0,
            gap: 0..0,
            copy: Vec::new(),
            has_told: false,
        };
        operands.attach(&pairs).map(|()| Some(operands))
    }

    /// Runs the program on the second tracepoint of each pair, if the first has fields to fill in.
    pub(crate) fn attach(&mut self, pairs: &[(u64, u64)]) -> Result<()> {
        for &(model, tracepoint) in pairs {
            if self.events.iter().any(|(own, fields)| *own == model && !fields.is_empty())
                && self.holders.iter().all(|holder| holder.0 != tracepoint)
            {
                let holder = UprobeTrial::new(tracepoint, &[]);
                holder.run(&self.program)?;
                self.holders.push((tracepoint, holder));
            }
        }
        Ok(())
    }

    pub(crate) fn detach(&mut self, tracepoint: u64) {
        self.holders.retain(|holder| holder.0 != tracepoint);
    }

    /// Ends a batch. The program runs for hits that give no sample too.
    pub(crate) fn keep_up(&mut self, delivered_ns: u64) {
        self.drain();
        let stale_ns = delivered_ns.saturating_sub(KEPT_NS);
        let stale = self.values.partition_point(|value| value.time_ns < stale_ns);
        let stale = stale.max(self.values.len().saturating_sub(MAX_VALUES));
        let texts = self.values.drain(..stale).map(|value| value.text);
        self.spare.extend(texts.filter(|text| text.capacity() > 0));
    }

    fn drain(&mut self) {
        let before_ns = std::mem::replace(&mut self.drained_ns, monotonic_ns());
        let (values, spare) = (&mut self.values, &mut self.spare);
        let tally = self.uprobes.drain(|record| {
            let mut words = Words::new(record).iter();
            let [time_ns, program_counter, ids, number] =
                [(); 4].map(|()| words.next().unwrap_or(0));
            let (tid, position, kind) = (ids as u32, (ids >> 32) as u16, (ids >> 48) as u16);
            let mut text = Vec::new();
            if kind == STRING {
                text = spare.pop().unwrap_or_default();
                let all = record.get(HEAD_BYTES..).unwrap_or_default();
                all.get(..number as usize).unwrap_or_default().clone_into(&mut text);
            }
            let at = values.iter().rposition(|it| it.time_ns <= time_ns).map_or(0, |at| at + 1);
            values
                .insert(at, Value { time_ns, program_counter, tid, position, kind, number, text });
        });
        if tally.lost > 0 {
            let is_near = before_ns < self.gap.end.saturating_add(KEPT_NS);
            self.gap = if is_near { self.gap.start } else { before_ns }..monotonic_ns();
        }
    }

    /// The sample with its values, in its record too, which is what a recording keeps.
    fn fill<'a>(&'a mut self, event: &Event<'a>) -> Option<Event<'a>> {
        if event.time_ns > self.drained_ns {
            self.drain();
        }
        let (fields, (record, layout)) = (&self.events[event.index].1, event.record?);
        let earlier = self.values.partition_point(|value| value.time_ns <= event.time_ns);
        let own = self.values.range(..earlier).rev().filter(|value| value.tid == event.tid);
        let hit = own.clone().next().filter(|hit| hit.program_counter == event.ip)?;
        (event.time_ns < self.gap.start || hit.time_ns >= self.gap.end).then_some(())?;

        let start = event.payload.as_ptr().addr().checked_sub(record.as_ptr().addr())?;
        let (head, tail) = record.split_at_checked(start + event.payload.len())?;
        let copy = &mut self.copy;
        head.clone_into(copy);
        let own = own.take_while(|value| value.time_ns == hit.time_ns);
        let mut own = own.filter(|value| usize::from(value.position) < fields.len());
        for (position, field) in fields.iter().enumerate().rev() {
            let value = own.next().filter(|value| usize::from(value.position) == position)?;
            let word = match value.kind {
                FETCHED => continue,
                NUMBER => value.number,
                STRING => {
                    let (offset, length) = (copy.len() - start, value.text.len() + 1);
                    copy.extend_from_slice(&value.text);
                    copy.resize(start + offset + length.next_multiple_of(8), 0);
                    (length << 16 | offset) as u64
                }
                _ => return None,
            };
            let place = copy.get_mut(start + field.offset()..)?.get_mut(..field.size())?;
            place.copy_from_slice(word.to_le_bytes().get(..field.size())?);
        }
        let payload = start..copy.len();
        copy.extend_from_slice(tail);
        let size = u16::try_from(copy.len()).ok()?;
        copy[6..8].copy_from_slice(&size.to_ne_bytes());
        copy[start - 4..start].copy_from_slice(&(payload.len() as u32).to_ne_bytes());
        let copy = &copy[..];
        Some(Event { payload: &copy[payload], record: Some((copy, layout)), ..*event })
    }
}

/// Passes on each sample with its values. One that lacks any is lost.
pub(crate) struct Filling<'a>(pub(crate) &'a mut Operands, pub(crate) &'a mut dyn Sink);

impl Sink for Filling<'_> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        let Self(operands, sink) = self;
        if operands.events.get(event.index).is_none_or(|(_, fields)| fields.is_empty()) {
            return sink.event(event);
        }
        if let Some(filled) = operands.fill(event) {
            return sink.event(&filled);
        }
        sink.lost(&Loss::new(event.time_ns, event.time_ns, event.cpu, 1));
        if !std::mem::replace(&mut operands.has_told, true) {
            sink.notice(&Notice::loss(
                "probe_value_unread",
                "some hits of a static probe are counted as lost: an argument was in memory that could not \
                 be read, or they came too fast",
            ));
        }
        ControlFlow::Continue(())
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.1.side_band(time_ns, record);
    }

    fn lost(&mut self, loss: &Loss) {
        self.1.lost(loss);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        self.1.snapshot(snapshot);
    }

    fn notice(&mut self, notice: &Notice) {
        self.1.notice(notice);
    }
}
