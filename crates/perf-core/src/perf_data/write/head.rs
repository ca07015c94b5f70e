//! What goes before and after the records: the header, the attrs and the features.

use std::collections::BTreeMap;

use super::WriterBuilder;
use super::encode::{Stored, build_id_field};
use crate::attr::flag;
use crate::perf_data::feature::{self, Features};
use crate::perf_data::fields::{Put, smallest_size};
use crate::perf_data::note::{MAX_PIECE, Note};
use crate::perf_data::{
    FILE_HEADER_SIZE, MAGIC, PIPE_HEADER_SIZE, run_facts, tracing_data, user_kind,
};
use crate::{Attr, Catalog};

/// perf sizes its buffer for one decompressed record by this.
const MAX_INFLATED_SIZE: u32 = 1 << 20;

#[derive(Debug)]
pub(super) struct Head {
    pub(super) features: Features,
    attr_size: u32,
    events: u64,
}

impl Head {
    pub(super) fn new(catalog: &Catalog, stored: &[Stored], options: &WriterBuilder) -> Self {
        let attr_size = stored.iter().map(|event| smallest_size(&event.attr)).max().unwrap_or(0);
        let (origin, mut features) = (&catalog.origin, Features::new());
        let version = concat!("perfscope ", env!("CARGO_PKG_VERSION"));
        for (id, text) in [
            (feature::HOSTNAME, origin.hostname.as_str()),
            (feature::OS_RELEASE, &origin.kernel_release),
            (feature::VERSION, version),
            (feature::ARCH, &origin.arch),
        ] {
            // perf tells a file's word size by the presence of the host's name.
            if !text.is_empty() || id == feature::HOSTNAME {
                features.entry(id).or_default().string(text);
            }
        }
        if let Some(last) = origin.online_cpus.iter().last() {
            let counts = features.entry(feature::CPU_COUNTS).or_default();
            counts.u32(last + 1).u32(origin.online_cpus.len() as u32);
        }
        if !options.command_line.is_empty() {
            let line = features.entry(feature::COMMAND_LINE).or_default();
            line.u32(options.command_line.len() as u32);
            options.command_line.iter().fold(line, |line, word| line.string(word));
        }
        let names = features.entry(feature::EVENT_NAMES).or_default();
        names.u32(stored.len() as u32).u32(attr_size);
        for (event, stored) in catalog.events.iter().zip(stored) {
            names.attr(&stored.attr, attr_size).u32(1).string(&event.name).u64(stored.id);
        }
        if let Some(level) = options.compression {
            let (version, zstd, unknown_ratio) = (0, 1, 1);
            let compressed =
                features.entry(feature::COMPRESSED).or_default().u32(version).u32(zstd);
            compressed.u32(level as u32).u32(unknown_ratio).u32(MAX_INFLATED_SIZE);
        }
        let clock =
            stored.first().map(|first| first.attr).filter(|attr| attr.has(flag::USE_CLOCKID));
        if let Some((attr, offset)) = clock.zip(origin.wall_clock_offset_ns.filter(|&ns| ns >= 0)) {
            let data = features.entry(feature::CLOCK_DATA).or_default();
            let now_ns = if origin.live { crate::monotonic_ns() } else { 0 };
            data.u32(1).u32(attr.clockid as u32).words([now_ns + offset as u64, now_ns]);
        }
        let formats = catalog.events.iter().filter_map(|event| event.format.as_deref());
        let kallsyms = origin.kallsyms.as_deref().unwrap_or_default();
        let formats = tracing_data::write(formats, kallsyms, &options.printk_formats);
        features.extend((!formats.is_empty()).then_some((feature::TRACING_DATA, formats)));
        Self { features, attr_size, events: stored.len() as u64 }
    }

    /// Where a file's records begin: after the header, an id for each event, and the attrs.
    pub(super) fn data_offset(&self) -> u64 {
        FILE_HEADER_SIZE + self.events * (8 + u64::from(self.attr_size) + 16)
    }

    /// With `None`, the header of a file that is still being written.
    pub(super) fn file_header(&self, data_size: Option<u64>) -> Vec<u8> {
        let entry_size = u64::from(self.attr_size) + 16;
        let ids = self.features.keys().filter(|_| data_size.is_some());
        let bitmap = ids.fold(0, |bitmap, id| bitmap | 1 << id);
        let mut out = Vec::new();
        out.words([MAGIC, FILE_HEADER_SIZE, entry_size]);
        out.words([FILE_HEADER_SIZE + 8 * self.events, entry_size * self.events]);
        out.words([self.data_offset(), data_size.unwrap_or(0), 0, 0]).words([bitmap, 0, 0, 0]);
        out
    }

    /// A file's start. The features come twice: here in notes, in case the file is never finished.
    pub(super) fn file_start(&self, catalog: &Catalog, stored: &[Stored]) -> Option<Vec<u8>> {
        let mut out = self.file_header(None);
        out.words(stored.iter().map(|event| event.id));
        for (event, id_at) in stored.iter().zip((FILE_HEADER_SIZE..).step_by(8)) {
            out.attr(&event.attr, self.attr_size).words([id_at, 8]);
        }
        for (&id, content) in &self.features {
            put_in_notes(id, content, &mut out)?;
        }
        end_description(catalog, out)
    }

    pub(super) fn pipe_start(&self, catalog: &Catalog, stored: &[Stored]) -> Option<Vec<u8>> {
        const UPDATE_NAME: u64 = 2;
        let mut out = Vec::new();
        out.words([MAGIC, PIPE_HEADER_SIZE]);
        // Before 6.6, perf looks for the ids after an attr of its own size: 120 bytes in 5.10, then 128 and 136.
        // So the id stands at each of those places, in fields that a reader has no use for.
        let attr_size = self.attr_size.max(120);
        let copies = 1 + (size_of::<Attr>() - attr_size as usize) / 8;
        for event in stored {
            out.record(user_kind::ATTR, 0, |out| {
                out.attr(&event.attr, attr_size).words(std::iter::repeat_n(event.id, copies))
            })?;
        }
        // The feature that names all events may not fit in a record.
        for (event, stored) in catalog.events.iter().zip(stored) {
            out.record(user_kind::EVENT_UPDATE, 0, |out| {
                out.words([UPDATE_NAME, stored.id]).padded(event.name.as_bytes())
            })?;
        }
        for (&id, content) in &self.features {
            let size = content.len().next_multiple_of(8);
            match id {
                feature::EVENT_NAMES => {}
                feature::TRACING_DATA => {
                    out.record(user_kind::TRACING_DATA, 0, |out| out.u32(size as u32))?;
                    out.bytes(content).bytes(&[0; 8][..size - content.len()]);
                }
                _ if size > MAX_PIECE => put_in_notes(id, content, &mut out)?,
                _ => out.record(user_kind::FEATURE, 0, |out| out.u64(id.into()).bytes(content))?,
            }
        }
        end_description(catalog, out)
    }

    /// The table of features and the features themselves, for a file whose records end at `offset`.
    pub(super) fn file_end(&self, offset: u64) -> Vec<u8> {
        let (mut out, mut at) = (Vec::new(), offset + 16 * self.features.len() as u64);
        for content in self.features.values() {
            out.words([at, content.len() as u64]);
            at += content.len() as u64;
        }
        self.features.values().fold(&mut out, |out, content| out.bytes(content));
        out
    }
}

fn put_in_notes(id: u32, content: &[u8], out: &mut Vec<u8>) -> Option<()> {
    content.chunks(MAX_PIECE).try_for_each(|piece| Note::Feature { id, piece }.write(out))
}

fn end_description(catalog: &Catalog, mut out: Vec<u8>) -> Option<Vec<u8>> {
    put_in_notes(feature::RUN_FACTS, &run_facts::write(catalog), &mut out)?;
    Note::Described.write(&mut out)?;
    Some(out)
}

/// The table of build ids, from each path's id and whether it is the kernel's.
pub(super) fn build_id_table(ids: &BTreeMap<Vec<u8>, (Vec<u8>, bool)>) -> Vec<u8> {
    const HOST: u32 = u32::MAX;
    let mut out = Vec::new();
    // With an entry for the vDSO, perf would look for it only in its own cache.
    for (path, (id, is_kernel)) in ids.iter().filter(|(path, _)| *path != b"[vdso]") {
        let misc = feature::MISC_BUILD_ID_SIZE | if *is_kernel { 1 } else { 2 };
        out.record(0, misc, |out| {
            out.u32(HOST).bytes(&build_id_field(id, 0, 20)).padded(path).u32(0)
        });
    }
    out
}
