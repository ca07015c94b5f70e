//! The events and gaps inside a batch.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::wire::{BatchHead, Fields, Put};
use crate::{Catalog, Event, Language, LanguageFrame, Loss, SideBand};

/// A batch is sent once it has this many bytes.
const FULL_SIZE: usize = 128 << 10;
/// A thread fires events for a moment after its exit, so the names of the latest dead are kept.
const MAX_DEAD_THREADS: usize = 4096;
const EVENT: u8 = 1;
const LOSS: u8 = 2;
const FRAME: u8 = 3;
const STACK: u8 = 4;
/// With these, any stack fits a batch.
const MAX_DEPTH: usize = 4096;
const MAX_TEXT: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(super) enum Item<'a> {
    /// With the name of the task that fired it.
    Event(Event<'a>, &'a [u8]),
    Loss(Loss),
    /// What a number means in the rest of the batch.
    Frame(LanguageFrame<'a>),
    /// The next event's frames, leaf first, as 32-bit numbers.
    Stack(&'a [u8]),
    /// Of a kind that a later release may add.
    Unknown,
}

impl<'a> Item<'a> {
    pub(super) fn read(fields: &mut Fields<'a>) -> Option<Self> {
        let ([kind], time_ns) = (fields.array()?, fields.u64()?);
        match kind {
            EVENT => {
                let (index, cpu) = (fields.u32()? as usize, fields.u32()?);
                let (pid, tid, name) = (fields.u32()?, fields.u32()?, fields.bytes()?);
                Some(Self::Event(Event::new(index, time_ns, cpu, pid, tid, fields.bytes()?), name))
            }
            LOSS => {
                Some(Self::Loss(Loss::new(time_ns, fields.u64()?, Event::UNKNOWN, fields.u64()?)))
            }
            FRAME => fields.bytes().map(|body| Self::frame(Fields(body)).unwrap_or(Self::Unknown)),
            STACK => fields
                .bytes()
                .map(|numbers| Self::Stack(&numbers[..numbers.len().min(4 * MAX_DEPTH)])),
            _ => fields.bytes().map(|_| Self::Unknown),
        }
    }

    fn frame(mut body: Fields<'a>) -> Option<Self> {
        let (number, language) = (body.u32()?, Language::from_number(body.u32()?));
        let (line, name, file) = (body.u32()?, shortened(body.bytes()?), shortened(body.bytes()?));
        Some(Self::Frame(LanguageFrame::new(number, language, name, file, line)))
    }

    /// The time of the item that `items` begins with.
    pub(super) fn first_time_ns(items: &[u8]) -> Option<u64> {
        Fields(items.get(1..)?).u64()
    }
}

fn shortened(text: &[u8]) -> &[u8] {
    &text[..text.len().min(MAX_TEXT)]
}

/// The events that a batch accounts for, lost ones included; `None` if it is malformed.
pub(super) fn count(items: &[u8]) -> Option<u64> {
    let (mut fields, mut count) = (Fields(items), 0u64);
    while !fields.0.is_empty() {
        count = count.checked_add(match Item::read(&mut fields)? {
            Item::Event(..) => 1,
            Item::Loss(loss) => loss.count,
            Item::Frame(_) | Item::Stack(_) | Item::Unknown => 0,
        })?;
    }
    Some(count)
}

#[derive(Clone, Copy, Debug, Default)]
struct Thread {
    name: [u8; 15],
    len: u8,
    is_dead: bool,
}

impl Thread {
    fn named(name: &[u8]) -> Self {
        let mut thread = Self::default();
        let len = name.len().min(thread.name.len());
        thread.name[..len].copy_from_slice(&name[..len]);
        Self { len: len as u8, ..thread }
    }
}

/// Packs a source's tracepoints. Each carries its task's name, so a puller can join at any batch.
#[derive(Debug)]
pub(super) struct Batcher {
    /// Each catalog event's place among those that have a format.
    indexes: Vec<Option<u32>>,
    threads: FxHashMap<u32, Thread>,
    dead: VecDeque<u32>,
    items: Vec<u8>,
    /// The frames that this batch has defined, and room for the bodies of a frame and a stack.
    defined: FxHashSet<u32>,
    bodies: [Vec<u8>; 2],
    counted: u64,
    /// Its `until_ns` is the latest time given.
    head: BatchHead,
}

impl Batcher {
    pub(super) fn new(catalog: &Catalog) -> Self {
        let mut places = 0..;
        let indexes =
            catalog.events.iter().map(|event| event.format.as_ref().and_then(|_| places.next()));
        let idle: &[u8] = if catalog.origin.in_pid_namespace { b"<outside>" } else { b"swapper" };
        Self {
            indexes: indexes.collect(),
            threads: [(0, Thread::named(idle))].into_iter().collect(),
            dead: VecDeque::new(),
            items: Vec::new(),
            defined: FxHashSet::default(),
            bodies: Default::default(),
            counted: 0,
            head: BatchHead::default(),
        }
    }

    pub(super) fn started(&mut self, start_ns: u64) {
        self.head.since_ns = start_ns;
    }

    /// The stack of the next event. Each batch defines its own frames, so a puller can join at any.
    pub(super) fn stack<'a>(
        &mut self,
        time_ns: u64,
        frames: impl Iterator<Item = LanguageFrame<'a>>,
    ) {
        let [body, numbers] = &mut self.bodies;
        numbers.clear();
        for (depth, frame) in frames.take(MAX_DEPTH).enumerate() {
            // A number that is not defined marks a stack as cut.
            let number =
                if depth + 1 < MAX_DEPTH { frame.number & u32::MAX >> 1 } else { u32::MAX };
            numbers.extend(number.to_le_bytes());
            if number != u32::MAX && self.defined.insert(number) {
                body.clear();
                let put = Put(&mut *body).u32(number).u32(frame.language as u32).u32(frame.line);
                put.bytes(shortened(frame.name)).bytes(shortened(frame.file));
                Put(&mut self.items).raw(&[FRAME]).u64(time_ns).bytes(&body[..]);
            }
        }
        Put(&mut self.items).raw(&[STACK]).u64(time_ns).bytes(&numbers[..]);
    }

    pub(super) fn event(&mut self, event: &Event<'_>) {
        let Some(&Some(index)) = self.indexes.get(event.index) else { return };
        let thread = self.threads.get(&event.tid);
        let name = thread.map_or(&[][..], |thread| &thread.name[..thread.len.into()]);
        let put = Put(&mut self.items).raw(&[EVENT]).u64(event.time_ns).u32(index).u32(event.cpu);
        put.u32(event.pid).u32(event.tid).bytes(name).bytes(event.payload);
        self.counted = self.counted.saturating_add(1);
        self.head.until_ns = self.head.until_ns.max(event.time_ns);
    }

    pub(super) fn lost(&mut self, loss: &Loss) {
        if !loss.side_band {
            Put(&mut self.items).raw(&[LOSS]).u64(loss.start_ns).u64(loss.end_ns).u64(loss.count);
            self.counted = self.counted.saturating_add(loss.count);
        }
    }

    pub(super) fn side_band(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::Name { tid: tid @ 1.., name, .. } => {
                self.threads.insert(tid, Thread::named(name));
            }
            SideBand::Fork { tid: tid @ 1.., parent_tid, .. } => {
                let parent = self.threads.get(&parent_tid).copied().unwrap_or_default();
                self.threads.insert(tid, Thread { is_dead: false, ..parent });
            }
            SideBand::Exit { tid: tid @ 1.., .. } => {
                self.threads.entry(tid).and_modify(|thread| thread.is_dead = true);
                self.dead.push_back(tid);
                if self.dead.len() > MAX_DEAD_THREADS
                    && let Some(oldest) = self.dead.pop_front()
                    && self.threads.get(&oldest).is_some_and(|thread| thread.is_dead)
                {
                    self.threads.remove(&oldest);
                }
            }
            _ => {}
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.items.len() >= FULL_SIZE
    }

    /// Hands the batch to `send`, and begins the next. It reaches to `until_ns`, or to its last event.
    pub(super) fn close<T>(
        &mut self,
        until_ns: u64,
        is_last: bool,
        send: impl FnOnce(BatchHead, &[u8]) -> T,
    ) -> T {
        let until_ns = until_ns.max(self.head.until_ns);
        let sent = send(BatchHead { until_ns, is_last, ..self.head }, &self.items);
        self.items.clear();
        self.defined.clear();
        self.head =
            BatchHead { counted_before: self.counted, since_ns: until_ns, until_ns, is_last };
        sent
    }
}
