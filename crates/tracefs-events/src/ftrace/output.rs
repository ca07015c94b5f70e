//! Where recorded pages go: a file, or a listener.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use perfscope_base::files::{Place, Readers};
use rustc_hash::FxHashSet;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;

use super::drain::Pages;
use super::stream::Sender;
use super::{FileVersion, refused};
use crate::recording::dat::page::{PageCursor, PageLayout};
use crate::recording::dat::write::{self, BufferData, Description, Spool};
use crate::{Error, Result};

/// Where a recording goes.
#[derive(Debug)]
pub struct Destination(Kind);

#[derive(Debug)]
enum Kind {
    File(PathBuf, FileVersion),
    Listener(Sender),
}

impl Destination {
    /// A trace.dat, which only its owner can read. One that is already there gets `.old` added to its name.
    pub fn file(path: impl Into<PathBuf>, version: FileVersion) -> Self {
        Self(Kind::File(path.into(), version))
    }

    /// A connection whose other end calls [`receive`](super::receive), such as a `Transfer` of `perfscope-core`.
    pub fn listener(connection: impl Read + Write + Send + 'static) -> Self {
        Self(Kind::Listener(Sender::new(connection)))
    }
}

#[derive(Debug)]
pub(super) enum Output {
    File(Draft),
    Listener(Sender),
}

/// A trace.dat keeps each CPU's pages together, so they wait in temporary files until the end.
#[derive(Debug)]
pub(super) struct Draft {
    path: PathBuf,
    place: Place,
    version: FileVersion,
    buffers: Vec<BufferData>,
    /// It takes up the room that the file will need.
    reserved: Option<File>,
}

impl Output {
    /// Fails now, before any event is consumed, if the file could not be written later.
    pub(super) fn open(destination: Destination) -> Result<Self> {
        let (path, version) = match destination.0 {
            Kind::File(path, version) => (path, version),
            Kind::Listener(mut sender) => {
                return sender.reserve(0).map(|()| Self::Listener(sender));
            }
        };
        let place = Place::of(&path).and_then(|place| place.check_replaceable().map(|()| place));
        let place = place.map_err(|cause| Error::io("write", &path, cause))?;
        Ok(Self::File(Draft { path, place, version, buffers: Vec::new(), reserved: None }))
    }

    pub(super) fn needs_one_page_size(&self) -> bool {
        !matches!(self, Self::File(Draft { version: FileVersion::V7 | FileVersion::V7Zstd, .. }))
    }

    /// Keeps room for a file of this size until the end.
    pub(super) fn reserve(&mut self, bytes: u64) -> Result<()> {
        let draft = match self {
            Self::File(draft) => draft,
            Self::Listener(sender) => return sender.reserve(bytes),
        };
        draft.reserved = None;
        let reserved = draft.place.scratch().and_then(|file| {
            match fallocate(&file, FallocateFlags::empty(), 0, bytes.max(1)) {
                Err(Errno::OPNOTSUPP) if free_bytes(&file) < bytes => Err(Errno::NOSPC.into()),
                Ok(()) | Err(Errno::OPNOTSUPP) => Ok(file),
                Err(errno) => Err(errno.into()),
            }
        });
        draft.reserved = Some(reserved.map_err(|cause| Error::io("write", &draft.path, cause))?);
        Ok(())
    }

    /// Pages go to the buffer begun last. The first is the top level.
    pub(super) fn begin_buffer(&mut self, name: &str, clock: &str, page_size: usize) -> Result<()> {
        let (name, clock) = (name.to_owned(), clock.to_owned());
        self.add_buffer(BufferData { name, clock, page_size, spools: Vec::new() })
    }

    /// Begins a buffer with the pages that it has.
    pub(super) fn add_buffer(&mut self, buffer: BufferData) -> Result<()> {
        match self {
            Self::File(draft) => draft.buffers.push(buffer),
            Self::Listener(sender) => sender.buffer(&buffer)?,
        }
        Ok(())
    }

    /// Adds to one CPU's pages.
    pub(super) fn append(&mut self, cpu: u32, pages: Pages<'_>) -> Result<()> {
        let Draft { path, place, buffers, .. } = match self {
            Self::File(draft) => draft,
            Self::Listener(sender) => return sender.pages(cpu, pages),
        };
        let failed = |cause| Error::io("write", path, cause);
        let spools = &mut buffers
            .last_mut()
            .ok_or_else(|| refused("pages came before their buffer"))?
            .spools;
        let index = spools.iter().position(|spool| spool.cpu == cpu).unwrap_or(spools.len());
        if index == spools.len() {
            spools.push(Spool { cpu, file: place.scratch().map_err(failed)?, size: 0 });
        }
        pages.move_to(&spools[index].file).map_err(failed)?;
        spools[index].size += pages.size() as u64;
        Ok(())
    }

    /// The ids of the events that were recorded, if the pages are still at hand.
    pub(super) fn event_ids(&self, pages: &PageLayout) -> Option<FxHashSet<u32>> {
        let Self::File(draft) = self else { return None };
        event_ids(&draft.buffers, pages)
    }

    pub(super) fn finish(&mut self, description: &Description) -> Result<()> {
        let Draft { path, place, version, buffers, reserved } = match self {
            Self::File(draft) => draft,
            Self::Listener(sender) => return sender.finish(description),
        };
        *reserved = None;
        let written = place.set_aside().and_then(|()| {
            let file = place.create_new(Readers::Owner)?;
            write::write(&file, *version, description, buffers)?;
            // A network file system may tell only now that it is full.
            file.sync_data()
        });
        written.map_err(|cause: io::Error| Error::io("write", path, cause))
    }
}

/// The room on the file's file system, if it tells.
pub(super) fn free_bytes(file: &File) -> u64 {
    let system = fstatvfs(file).ok().filter(|system| system.f_blocks > 0);
    system.map_or(u64::MAX, |system| system.f_bavail.saturating_mul(system.f_frsize))
}

pub(super) fn event_ids(buffers: &[BufferData], pages: &PageLayout) -> Option<FxHashSet<u32>> {
    let mut ids = FxHashSet::default();
    for buffer in buffers {
        let mut scan = |chunk: &[u8]| {
            for page in chunk.chunks(buffer.page_size) {
                let Ok((mut cursor, _)) = PageCursor::open(page, pages) else { continue };
                while let Ok(Some(payload)) = cursor.next(page, pages) {
                    ids.extend(pages.int(page, payload.start, 2).map(|id| id as u32));
                }
            }
            Ok(())
        };
        let mut spools = buffer.spools.iter();
        spools.try_for_each(|spool| spool.for_each_chunk(buffer.page_size, &mut scan)).ok()?;
    }
    Some(ids)
}
