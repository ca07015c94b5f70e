//! Walks each CPU's pages, and merges their events by time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;

use super::header::{Contents, Stream, Timing};
use super::malformed;
use super::page::{Damaged, PageCursor, PageLayout};
use super::storage::{Cursor, Inflater, Storage};
use crate::recording::{Entry, Event, Metadata, Missed};
use crate::{Error, IntField, Result};

const READ_SIZE: usize = 64 << 10;
const MAX_CHUNK_SIZE: u64 = 32 << 20;
const MAX_BUFFERED: usize = 1 << 30;

#[derive(Debug)]
pub(crate) struct Merge {
    shared: Shared,
    lanes: Vec<Lane>,
    /// Each live lane, under the time of its head. The top one's is out of date while it is `lent`.
    heap: BinaryHeap<Reverse<(u64, usize)>>,
    lent: Lent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lent {
    No,
    /// The top lane's head has been handed out.
    Head,
    /// And the lane has since moved to a head that has not.
    Advanced,
}

#[derive(Debug)]
struct Shared {
    storage: Storage,
    big_endian: bool,
    pages: PageLayout,
    timing: Timing,
    inflater: Inflater,
    /// By event id: the format's index, and its `common_pid`.
    formats: Vec<Option<(usize, Option<IntField>)>>,
    buffered: usize,
    damage: Option<Error>,
}

#[derive(Debug)]
struct Lane {
    stream: Stream,
    /// The file offset of what is not yet read.
    next: u64,
    chunks_left: Option<u64>,
    chunk: Vec<u8>,
    page: Range<usize>,
    cursor: PageCursor,
    head: Head,
}

#[derive(Clone, Debug)]
enum Head {
    Event { payload: Range<usize>, format: usize, tid: i32 },
    Missed(Option<u64>),
    End,
}

impl Merge {
    pub(crate) fn new(storage: Storage, contents: Contents) -> Result<(Metadata, Self)> {
        let Contents { metadata, streams, pages, timing, compression, big_endian, .. } = contents;
        let pages = pages.ok_or_else(|| malformed(0, "the layout of pages is not described"))?;
        let mut formats = Vec::new();
        for (index, format) in
            metadata.formats.iter().enumerate().filter(|(_, format)| format.id() <= u16::MAX.into())
        {
            let id = format.id() as usize;
            formats.resize(formats.len().max(id + 1), None);
            formats[id] =
                Some((index, format.find_field("common_pid").and_then(crate::Field::as_int)));
        }
        let inflater = Inflater::new(compression);
        let mut shared = Shared {
            storage,
            big_endian,
            pages,
            timing,
            inflater,
            formats,
            buffered: 0,
            damage: None,
        };
        let mut lanes: Vec<_> =
            streams.into_iter().filter(|stream| stream.size > 0).map(Lane::new).collect();
        lanes.iter_mut().for_each(|lane| lane.advance(&mut shared));
        let heap = lanes
            .iter()
            .enumerate()
            .filter_map(|(index, lane)| Some(Reverse((lane.time()?, index))))
            .collect();
        Ok((metadata, Self { shared, lanes, heap, lent: Lent::No }))
    }

    pub(crate) fn next_entry(&mut self) -> Result<Option<Entry<'_>>> {
        if let (Lent::Head | Lent::Advanced, Some(mut top)) = (self.lent, self.heap.peek_mut()) {
            let lane = &mut self.lanes[top.0.1];
            if self.lent == Lent::Head {
                lane.advance(&mut self.shared);
            }
            match lane.time() {
                Some(time) => top.0.0 = time,
                None => drop(PeekMut::pop(top)),
            }
        }
        self.lent = Lent::Head;
        match self.heap.peek() {
            Some(top) => Ok(self.lanes[top.0.1].entry(&self.shared.timing)),
            None => self.shared.damage.take().map_or(Ok(None), Err),
        }
    }

    pub(crate) fn take_following<T>(
        &mut self,
        accept: impl FnOnce(&Event<'_>) -> Option<T>,
    ) -> Option<T> {
        let lane = &mut self.lanes[self.heap.peek().filter(|_| self.lent != Lent::No)?.0.1];
        if std::mem::replace(&mut self.lent, Lent::Advanced) == Lent::Head {
            lane.advance(&mut self.shared);
        }
        let Entry::Event(event) = lane.entry(&self.shared.timing)? else { return None };
        accept(&event).inspect(|_| self.lent = Lent::Head)
    }
}

impl Lane {
    fn new(stream: Stream) -> Self {
        let (next, cursor) = (stream.offset, PageCursor::default());
        Self {
            stream,
            next,
            chunks_left: None,
            chunk: Vec::new(),
            page: 0..0,
            cursor,
            head: Head::End,
        }
    }

    fn time(&self) -> Option<u64> {
        (!matches!(self.head, Head::End)).then_some(self.cursor.time)
    }

    #[inline]
    fn entry(&self, timing: &Timing) -> Option<Entry<'_>> {
        let (time_ns, Stream { cpu, buffer, .. }) = (timing.apply(self.cursor.time), self.stream);
        match self.head.clone() {
            Head::Event { payload, format, tid } => {
                let payload = &self.chunk[self.page.start..][payload];
                Some(Entry::Event(Event {
                    time_ns,
                    cpu,
                    tid,
                    format,
                    buffer,
                    payload,
                    comm: None,
                    text: None,
                }))
            }
            Head::Missed(count) => Some(Entry::Missed(Missed { time_ns, cpu, buffer, count })),
            Head::End => None,
        }
    }

    fn advance(&mut self, shared: &mut Shared) {
        self.head = loop {
            let page = &self.chunk[self.page.clone()];
            let step = match self.cursor.next(page, &shared.pages) {
                Ok(Some(payload)) => {
                    let bytes = &page[payload.clone()];
                    let id = shared.pages.int(bytes, 0, 2);
                    match id.and_then(|id| *shared.formats.get(id as usize)?) {
                        Some((format, tid)) => {
                            break Head::Event {
                                payload,
                                format,
                                tid: tid.map_or(0, |tid| tid.read(bytes) as i32),
                            };
                        }
                        None => Ok(Some(self.skip(
                            shared,
                            &format!("event id {} has no format", id.unwrap_or(0)),
                            Some(1),
                        ))),
                    }
                }
                Ok(None) => self.turn_page(shared),
                Err(Damaged) => {
                    self.cursor = self.cursor.at_end();
                    Ok(Some(self.skip(shared, "an event overruns its page", None)))
                }
            };
            match step {
                Ok(Some(head)) => break head,
                Ok(None) => {}
                Err(damage) => {
                    shared.damage.get_or_insert(damage);
                    break Head::End;
                }
            }
        };
    }

    /// What cannot be read is a gap like any other, and an error at the end.
    #[cold]
    fn skip(&self, shared: &mut Shared, reason: &str, count: Option<u64>) -> Head {
        let Stream { offset, cpu, .. } = self.stream;
        shared.damage.get_or_insert_with(|| {
            malformed(offset, format!("in the data of CPU {cpu}, {reason}"))
        });
        Head::Missed(count)
    }

    fn turn_page(&mut self, shared: &mut Shared) -> Result<Option<Head>> {
        let mut start = self.page.end;
        if start == self.chunk.len() {
            (start, self.page, self.cursor) = (0, 0..0, self.cursor.at_end());
            shared.buffered -= self.chunk.capacity();
            let more = self.refill(shared);
            shared.buffered += self.chunk.capacity();
            if !more? {
                return Ok(Some(Head::End));
            }
        }
        self.page = start..self.chunk.len().min(start + self.stream.page_size);
        match PageCursor::open(&self.chunk[self.page.clone()], &shared.pages) {
            Ok((cursor, gap)) => {
                self.cursor = cursor;
                Ok(gap.map(Head::Missed))
            }
            Err(Damaged) => {
                self.cursor = self.cursor.at_end();
                Ok(Some(self.skip(shared, "a page is damaged or cut short", None)))
            }
        }
    }

    fn refill(&mut self, shared: &mut Shared) -> Result<bool> {
        let mut file =
            Cursor { storage: &shared.storage, at: self.next, big_endian: shared.big_endian };
        if shared.buffered > MAX_BUFFERED {
            return Err(malformed(self.next, "the CPUs' buffers need more than 1 GiB at once"));
        }
        if self.stream.compressed {
            let left = self.chunks_left.map_or_else(|| file.int(4), Ok)?;
            let Some(left) = left.checked_sub(1) else { return Ok(false) };
            self.chunks_left = Some(left);
            shared.inflater.block(&mut file, MAX_CHUNK_SIZE, &mut self.chunk)?;
        } else {
            let left = self.stream.size - (self.next - self.stream.offset);
            if left == 0 {
                return Ok(false);
            }
            // Of a file that was cut short, what is there is read first.
            let present = shared.storage.len().saturating_sub(self.next).max(1);
            let wanted = READ_SIZE.next_multiple_of(self.stream.page_size) as u64;
            self.chunk.resize(wanted.min(left).min(present) as usize, 0);
            file.fill(&mut self.chunk)?;
        }
        self.next = file.at;
        Ok(true)
    }
}
