//! The one decoder of `PERF_RECORD_*`, for rings, files and sockets alike.

mod cursor;
mod ids;
mod sample;
mod side_band;

pub use self::sample::Details;
pub(crate) use self::sample::SampleLayout;
use self::{cursor::word_at, ids::IdTable};
use crate::attr::{flag, sample as bit};
use crate::{Catalog, Error, Event, Result, SideBand};

/// `PERF_RECORD_*`.
pub(crate) mod kind {
    pub(crate) const MMAP: u32 = 1;
    pub(crate) const LOST: u32 = 2;
    pub(crate) const COMM: u32 = 3;
    pub(crate) const EXIT: u32 = 4;
    pub(crate) const THROTTLE: u32 = 5;
    pub(crate) const UNTHROTTLE: u32 = 6;
    pub(crate) const FORK: u32 = 7;
    pub(crate) const READ: u32 = 8;
    pub(crate) const SAMPLE: u32 = 9;
    pub(crate) const MMAP2: u32 = 10;
    pub(crate) const LOST_SAMPLES: u32 = 13;
    pub(crate) const SWITCH: u32 = 14;
    pub(crate) const SWITCH_CPU_WIDE: u32 = 15;
    pub(crate) const KSYMBOL: u32 = 17;
    pub(crate) const CALLCHAIN_DEFERRED: u32 = 22;
    /// From here on the types are perf's own, and have no sample id.
    pub(crate) const USER_TYPES: u32 = 64;
}

/// `struct perf_event_header`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) kind: u32,
    pub(crate) misc: u16,
    pub(crate) size: usize,
}

impl Header {
    pub(crate) const SIZE: usize = 8;

    #[inline]
    pub(crate) fn read(record: &[u8]) -> Option<Self> {
        let &[a, b, c, d, e, f, g, h] = record.first_chunk()?;
        Some(Self {
            kind: u32::from_ne_bytes([a, b, c, d]),
            misc: u16::from_ne_bytes([e, f]),
            size: u16::from_ne_bytes([g, h]).into(),
        })
    }
}

/// One decoded record.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Record<'a> {
    /// A sample.
    Event(Event<'a>),
    /// The kernel dropped records before this one.
    Lost {
        /// How many.
        count: u64,
        /// Where, or [`Event::UNKNOWN`].
        cpu: u32,
    },
    /// Anything else.
    SideBand(SideBand<'a>),
}

/// Decodes native-endian records by the attrs and ids of a [`Catalog`], without allocating.
#[derive(Clone, Debug)]
pub struct Decoder {
    layouts: Vec<SampleLayout>,
    ids: IdTable,
    /// Where a sample's id is, if there is more than one event to tell apart.
    sample_id_at: Option<usize>,
    /// How far before the end of any other record its id begins.
    trailer_id_back: Option<usize>,
    /// Where a sample's time is, if that is the same for all events.
    shared_time_at: Option<usize>,
}

impl Decoder {
    /// A decoder for the catalog's events. It fails if their samples cannot be told apart.
    pub fn new(catalog: &Catalog) -> Result<Self> {
        let layouts: Vec<_> =
            catalog.events.iter().map(|event| SampleLayout::new(&event.attr)).collect();
        let first = layouts.first().ok_or_else(|| Error::input("there are no events to decode"))?;
        let several = layouts.len() > 1;
        if several
            && layouts.iter().any(|layout| layout.id_at.is_none() || layout.id_at != first.id_at)
        {
            return Err(Error::input(
                "the events' samples carry no id in a common place, and cannot be told apart",
            ));
        }
        Ok(Self {
            ids: IdTable::new(catalog),
            sample_id_at: first.id_at.filter(|_| several),
            trailer_id_back: Trailer::of(first).id_back.filter(|_| several),
            shared_time_at: first
                .time_at
                .filter(|_| layouts.iter().all(|layout| layout.time_at == first.time_at)),
            layouts,
        })
    }

    /// Learns of a descriptor that was opened after the catalog was made.
    pub(crate) fn add_id(&mut self, id: u64, index: usize) {
        self.ids.set(id, Some(index as u32));
    }

    pub(crate) fn remove_id(&mut self, id: u64) {
        self.ids.set(id, None);
    }

    /// The time of a whole record, if it has one.
    #[inline(always)]
    pub fn time_ns(&self, record: &[u8]) -> Option<u64> {
        match (Header::read(record)?.kind, self.shared_time_at) {
            (kind::SAMPLE, Some(at)) => word_at(record, at),
            (kind, _) => self.find_time_ns(record, kind),
        }
    }

    fn find_time_ns(&self, record: &[u8], kind: u32) -> Option<u64> {
        match kind {
            kind::SAMPLE => word_at(record, self.layouts[self.sample_index(record)?].time_at?),
            kind::USER_TYPES.. => None,
            _ => word_at(
                record,
                record.len().checked_sub(Trailer::of(self.writer_of(record)).time_back?)?,
            ),
        }
    }

    /// For a whole record that is no sample: the event that wrote it, and as far as that tells, when, on which CPU and in
    /// which task.
    pub fn stamp(&self, record: &[u8]) -> Event<'static> {
        let index = self.writer_index(record);
        let trailer = Trailer::of(&self.layouts[index]);
        let word = |back: Option<usize>| word_at(record, record.len().checked_sub(back?)?);
        let (ids, cpu) = (word(trailer.tid_back), word(trailer.cpu_back));
        let [ids, cpu] = [ids, cpu].map(|word| word.unwrap_or(u64::MAX));
        let time_ns = word(trailer.time_back).unwrap_or(0);
        Event::new(index, time_ns, cpu as u32, ids as u32, (ids >> 32) as u32, &[])
    }

    /// Decodes a whole record, header included.
    #[inline]
    pub fn decode<'a>(&'a self, record: &'a [u8]) -> Result<Record<'a>> {
        let decoded = match Header::read(record) {
            Some(Header { kind: kind::SAMPLE, misc, .. }) => {
                self.sample(record, misc).map(Record::Event)
            }
            Some(header) => side_band::decode(record, header, self.writer_of(record)),
            None => None,
        };
        decoded.ok_or_else(|| self.damage(record))
    }

    #[inline(always)]
    pub(crate) fn sample<'a>(&'a self, record: &'a [u8], misc: u16) -> Option<Event<'a>> {
        let index = self.sample_index(record)?;
        self.layouts.get(index)?.decode(record, index, misc)
    }

    #[inline(always)]
    fn sample_index(&self, record: &[u8]) -> Option<usize> {
        self.sample_id_at.map_or(Some(0), |at| self.ids.index(word_at(record, at)?))
    }

    /// The event that wrote a record other than a sample. Those that perf makes up have id 0.
    fn writer_of(&self, record: &[u8]) -> &SampleLayout {
        &self.layouts[self.writer_index(record)]
    }

    fn writer_index(&self, record: &[u8]) -> usize {
        let id =
            self.trailer_id_back.and_then(|back| word_at(record, record.len().checked_sub(back)?));
        id.and_then(|id| self.ids.index(id)).unwrap_or(0)
    }

    #[cold]
    fn damage(&self, record: &[u8]) -> Error {
        let kind = Header::read(record).map_or(0, |header| header.kind);
        match self.sample_id_at.and_then(|at| word_at(record, at)) {
            Some(id) if kind == kind::SAMPLE && self.ids.index(id).is_none() => {
                Error::input(format!("a sample has the id {id}, which belongs to no event"))
            }
            _ => Error::input(format!(
                "a record of type {kind} and {} bytes is too short for its fields",
                record.len()
            )),
        }
    }
}

/// Where the parts of `struct sample_id` are, counted back from the end of a record.
#[derive(Default)]
struct Trailer {
    tid_back: Option<usize>,
    time_back: Option<usize>,
    id_back: Option<usize>,
    cpu_back: Option<usize>,
}

impl Trailer {
    fn of(layout: &SampleLayout) -> Self {
        if !layout.attr.has(flag::SAMPLE_ID_ALL) {
            return Self::default();
        }
        let mut len = 0;
        let [identifier, cpu_back, _, id, time_back, tid_back] =
            [bit::IDENTIFIER, bit::CPU, bit::STREAM_ID, bit::ID, bit::TIME, bit::TID].map(
                |field| {
                    layout.attr.samples(field).then(|| {
                        len += 8;
                        len
                    })
                },
            );
        Self { tid_back, time_back, id_back: identifier.or(id), cpu_back }
    }
}
