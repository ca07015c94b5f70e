//! The header, the attrs and the features: all that is known before the first event.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::records::{Item, MAX_SECTION_SIZE, Records, cut, damage};
use crate::perf_data::feature::{self, Features};
use crate::perf_data::fields::Fields;
use crate::perf_data::note::Note;
use crate::perf_data::{Description, FILE_HEADER_SIZE, PIPE_HEADER_SIZE, user_kind};
use crate::{CatalogEvent, Error, Event, Result, Scope};

/// `PERF_ATTR_SIZE_VER0`.
const SMALLEST_ATTR: u64 = 64;
const SECTION_SIZE: u64 = 16;
const MAX_EVENTS: usize = 1 << 16;
const MAX_IDS: usize = 1 << 22;
/// `PERF_EVENT_UPDATE__NAME`.
const UPDATE_NAME: u64 = 2;

/// The header's own size follows the magic number, and so shows the byte order and the mode.
fn header_size(start: &[u8]) -> Option<(u64, bool)> {
    let size = u64::from_ne_bytes(*start.get(8..)?.first_chunk()?);
    Some(if size >> 32 == 0 { (size, false) } else { (size.swap_bytes(), true) })
}

/// Whether perf.data that starts with these 16 bytes can be read from a pipe.
pub(crate) fn is_pipe_mode(start: &[u8]) -> bool {
    header_size(start).is_some_and(|(size, _)| size == PIPE_HEADER_SIZE)
}

#[derive(Debug, Default)]
pub(super) struct Head {
    pub(super) description: Description,
    /// Whether we wrote it, so that it is in order and ends with a note.
    pub(super) is_ours: bool,
    /// What is wrong with it, to be said after its events.
    pub(super) fault: Option<Error>,
    features: Features,
    pub(super) foreign: bool,
    ids: usize,
    thread_map: Option<Vec<u8>>,
}

impl Head {
    /// `len` is `None` for a pipe, from which `start` has been taken.
    pub(super) fn read(file: File, start: &[u8], len: Option<u64>) -> Result<(Self, Records)> {
        let (size, foreign) = header_size(start)
            .ok_or_else(|| cut(start.len() as u64, "it ends inside its header"))?;
        let mut head = Self { foreign, ..Self::default() };
        let (offset, limit) = match len {
            Some(len) if size != PIPE_HEADER_SIZE => head.read_sections(&file, size, len)?,
            _ => (PIPE_HEADER_SIZE, len),
        };
        let mut records = Records::new(file, offset, limit, foreign);
        head.description.catalog.events.iter().for_each(|event| records.swapper.add(event));
        head.read_prelude(&mut records)?;
        if head.description.catalog.events.is_empty() {
            return Err(damage(records.offset(), "it describes no events"));
        }
        head.is_ours = head.features.contains_key(&feature::RUN_FACTS);
        if let Some(id) = head.description.add_features(&head.features, foreign) {
            let offset = limit.filter(|_| size != PIPE_HEADER_SIZE).unwrap_or(offset);
            head.fault.get_or_insert(damage(offset, format!("feature section {id} is malformed")));
        }
        head.features.clear();
        if !head.is_ours
            && let Some(body) = head.thread_map.take().or_else(|| records.peek_thread_map())
        {
            head.set_target(Fields::new(&body, foreign));
        }
        Ok((head, records))
    }

    /// Returns where the records begin and end.
    fn read_sections(&mut self, file: &File, size: u64, len: u64) -> Result<(u64, Option<u64>)> {
        let section = |offset: u64, size: u64, what: &str| {
            if size > MAX_SECTION_SIZE {
                return Err(damage(offset, format!("{what} cannot take {size} bytes")));
            }
            if offset.saturating_add(size) > len {
                return Err(cut(len, &format!("{what} should be at offset {offset}")));
            }
            let mut bytes = vec![0; size as usize];
            let read = file.read_exact_at(&mut bytes, offset);
            read.map(|()| bytes).map_err(|cause| Error::io(format!("read {what}"), cause))
        };
        let mut header = section(0, size.min(FILE_HEADER_SIZE), "the header")?;
        header.resize(FILE_HEADER_SIZE as usize, 0);
        let words = Fields::new(&header, self.foreign).words();
        let [entry_size, attrs_at, attrs_size, data_at, data_size] =
            [2, 3, 4, 5, 6].map(|index| words[index]);
        if !(SMALLEST_ATTR + SECTION_SIZE..=4096).contains(&entry_size) {
            return Err(damage(
                16,
                format!("an event's description cannot take {entry_size} bytes"),
            ));
        }
        let attrs = section(attrs_at, attrs_size, "the list of events")?;
        let mut attrs = Fields::new(&attrs, self.foreign);
        while let Some((attr, (ids_at, ids_size))) =
            attrs.attr(entry_size - SECTION_SIZE).zip(attrs.u64().zip(attrs.u64()))
        {
            let ids =
                Fields::new(&section(ids_at, ids_size, "an event's ids")?, self.foreign).words();
            self.add_event(CatalogEvent { ids, ..CatalogEvent::new("", attr) }, attrs_at)?;
        }

        let data_end = data_at.saturating_add(data_size);
        if data_size == 0 {
            self.fault = Some(cut(len, super::UNFINISHED));
            return Ok((data_at.min(len), Some(len)));
        }
        if data_end > len {
            self.fault = Some(cut(len, &format!("its records should go on to offset {data_end}")));
            return Ok((data_at.min(len), Some(len)));
        }
        for (place, id) in (data_end..).step_by(16).zip(self.bitmap(&words[9..])) {
            let what = format!("feature section {id}");
            let content = section(place, SECTION_SIZE, &what).and_then(|entry| {
                let entry = Fields::new(&entry, self.foreign).words();
                let end = entry[0].saturating_add(entry[1]);
                match feature::is_wanted(id) {
                    true => section(entry[0], entry[1], &what).map(Some),
                    false => section(end, 0, &format!("the end of {what}")).map(|_| None),
                }
            });
            match content {
                Ok(content) => self.features.extend(content.map(|content| (id, content))),
                Err(error) => self.fault = self.fault.take().or(Some(error)),
            }
        }
        Ok((data_at, Some(data_end)))
    }

    /// The features that are there. The bitmap is an array of the writer's `long`s.
    fn bitmap(&self, words: &[u64]) -> Vec<u32> {
        // Every perf since 3.2 writes the host's name, which shows a big-endian 32-bit writer.
        let halves_swapped = self.foreign && words[0] >> feature::HOSTNAME & 1 == 0;
        let word = |id: u32| words[id as usize / 64].rotate_left(32 * u32::from(halves_swapped));
        (0..256).filter(|&id| word(id) >> (id % 64) & 1 != 0).collect()
    }

    fn add_event(&mut self, event: CatalogEvent, offset: u64) -> Result<()> {
        let events = &mut self.description.catalog.events;
        self.ids += event.ids.len();
        if events.len() == MAX_EVENTS || self.ids > MAX_IDS {
            return Err(damage(offset, format!("more than {MAX_EVENTS} events or {MAX_IDS} ids")));
        }
        events.push(event);
        Ok(())
    }

    /// Reads the records that stand for the header in a pipe, and our notes that repeat it in a file.
    fn read_prelude(&mut self, records: &mut Records) -> Result<()> {
        let (mut found, mut size) = (Features::new(), 0);
        loop {
            let (kind, mut body, whole, offset) = match records.next() {
                Ok(Item::User { kind, body, whole, offset }) => (kind, body, whole, offset),
                Ok(Item::Waiting) => continue,
                Ok(Item::Kernel { .. } | Item::End) => break,
                Err(error) if self.description.catalog.events.is_empty() => return Err(error),
                Err(error) => {
                    self.fault.get_or_insert(error);
                    break;
                }
            };
            let short = || damage(offset, format!("a record of type {kind} is too short"));
            let (id, piece) = match kind {
                user_kind::ATTR => {
                    let event = read_attr_record(body).ok_or_else(short)?;
                    records.swapper.add(&event);
                    self.add_event(event, offset)?;
                    continue;
                }
                user_kind::EVENT_UPDATE => {
                    self.update_event(body).ok_or_else(short)?;
                    continue;
                }
                user_kind::THREAD_MAP => {
                    self.thread_map = Some(body.rest.to_vec());
                    continue;
                }
                user_kind::TRACING_DATA => (feature::TRACING_DATA, body.rest),
                user_kind::BUILD_ID => (feature::BUILD_ID, whole),
                user_kind::FEATURE => (body.u64().ok_or_else(short)? as u32, body.rest),
                user_kind::FINISHED_ROUND => match Note::read(body)? {
                    Some(Note::Feature { id, piece }) => (id, piece),
                    Some(Note::Unknown) => continue,
                    _ => break,
                },
                user_kind::FINISHED_INIT | user_kind::LAST_KNOWN.. => break,
                _ => continue,
            };
            size += piece.len() as u64;
            if size > MAX_SECTION_SIZE {
                return Err(damage(offset, "its header is larger than 64 MiB"));
            }
            if feature::is_wanted(id) {
                found.entry(id).or_default().extend_from_slice(piece);
            }
        }
        for (id, content) in found {
            self.features.entry(id).or_insert(content);
        }
        Ok(())
    }

    /// perf lists the threads that it opened its events on, or -1 for all.
    fn set_target(&mut self, mut map: Fields<'_>) -> Option<()> {
        let entries = (0..map.u64()?).map(|_| map.part(24)?.u64().map(|tid| tid as u32));
        let (tids, catalog) = (entries.collect::<Option<Vec<_>>>()?, &mut self.description.catalog);
        if tids.is_empty() || tids.contains(&Event::UNKNOWN) {
            catalog.events.iter_mut().for_each(|event| event.scope = Scope::Machine);
        } else {
            catalog.origin.target_tids = Some(tids);
        }
        Some(())
    }

    fn update_event(&mut self, mut body: Fields<'_>) -> Option<()> {
        let (what, id) = (body.u64()?, body.u64()?);
        let mut events = self.description.catalog.events.iter_mut();
        if let Some(event) = events.find(|event| what == UPDATE_NAME && event.ids.contains(&id)) {
            event.name = String::from_utf8_lossy(body.c_string()).into_owned();
        }
        Some(())
    }
}

fn read_attr_record(mut body: Fields<'_>) -> Option<CatalogEvent> {
    let mut ahead = body;
    let (_pmu, size) = (ahead.u32()?, ahead.u32()?);
    let attr = body.attr(u64::from(size).max(SMALLEST_ATTR))?;
    let mut ids = body.words();
    ids.dedup();
    Some(CatalogEvent { ids, ..CatalogEvent::new("", attr) })
}
