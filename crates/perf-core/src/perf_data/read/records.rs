//! From a file's bytes to whole records: decompressed, in our byte order, without the payloads between them.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zstd::stream::raw::{Decoder as Inflater, Operation};

use super::swap::Swapper;
use super::window::{MAX_HELD_BLOCKS, MAX_HELD_BLOCKS_OF_FILE, Pool, Window};
use crate::perf_data::fields::Fields;
use crate::perf_data::user_kind;
use crate::record::{Header, kind};
use crate::{Error, Result};

/// No perf has a type near this, so a larger one is damage. Android's simpleperf has its own from 32768.
const FIRST_IMPOSSIBLE_KIND: u32 = 256;
const SIMPLEPERF_KINDS: std::ops::Range<u32> = 32_768..32_832;
pub(super) const MAX_SECTION_SIZE: u64 = 64 << 20;

/// The kernel's record at the front of `bytes`, if it is all there.
#[inline(always)]
pub(super) fn kernel_record(bytes: &[u8]) -> Option<(Header, &[u8])> {
    let header = Header::read(bytes)?;
    let is_kernel = (1..kind::USER_TYPES).contains(&header.kind) && header.size >= Header::SIZE;
    Some((header, bytes.get(..header.size).filter(|_| is_kernel)?))
}

pub(super) fn damage(offset: u64, what: impl std::fmt::Display) -> Error {
    Error::input(format!("damaged at offset {offset}: {what}"))
}

pub(super) fn cut(offset: u64, how: &str) -> Error {
    Error::input(format!("the recording was cut at offset {offset}: {how}"))
}

pub(super) enum Item<'a> {
    /// The window begins with a [`kernel_record`]. The taker steps over those that it uses.
    Kernel {
        window: &'a mut Window,
        offset: u64,
        /// Whether the file has these very bytes at `offset`.
        verbatim: bool,
    },
    /// One of perf's own records. `whole` includes the header.
    User {
        kind: u32,
        body: Fields<'a>,
        whole: &'a [u8],
        offset: u64,
    },
    /// A pipe has nothing yet.
    Waiting,
    End,
}

pub(super) struct Records {
    pub(super) file: File,
    /// Where the records end in a file that can be read anywhere, and `None` for a pipe.
    limit: Option<u64>,
    /// The offset of the end of `outer`.
    position: u64,
    foreign: bool,
    pub(super) swapper: Swapper,
    pool: Pool,
    outer: Window,
    inflated: Window,
    swapped: Window,
    inflater: Option<Inflater<'static>>,
    /// The current compressed record, and how much of it is used, until it has given all that it holds.
    compressed: Vec<u8>,
    compressed_at: Option<usize>,
    /// The offset of the record that `inflated` or `swapped` was last filled from.
    derived_offset: u64,
    /// The bytes still to come of a payload that follows its record, and whether to keep them.
    payload_left: u64,
    tracing_data: Option<Vec<u8>>,
    spent_tracing_data: Vec<u8>,
    pub(super) hardware_trace_bytes: u64,
    /// perf's messages follow the records if its standard error went to the same place.
    pub(super) ends_in_messages: bool,
}

impl Records {
    pub(super) fn new(file: File, position: u64, limit: Option<u64>, foreign: bool) -> Self {
        Self {
            file,
            limit,
            position,
            foreign,
            swapper: Swapper::default(),
            pool: Pool::default(),
            outer: Window::default(),
            inflated: Window::default(),
            swapped: Window::default(),
            inflater: None,
            compressed: Vec::new(),
            compressed_at: None,
            derived_offset: 0,
            payload_left: 0,
            tracing_data: None,
            spent_tracing_data: Vec::new(),
            hardware_trace_bytes: 0,
            ends_in_messages: false,
        }
    }

    /// Turns to a file of bare records, and gives back the one that it leaves.
    pub(super) fn go_on_in(&mut self, file: File, len: u64) -> File {
        (self.position, self.limit, self.payload_left) = (0, Some(len), 0);
        (self.inflater, self.compressed_at, self.tracing_data) = (None, None, None);
        for window in [&mut self.outer, &mut self.inflated, &mut self.swapped] {
            window.at = window.end;
        }
        std::mem::replace(&mut self.file, file)
    }

    /// The offset of the first byte that has not been used.
    pub(super) fn offset(&self) -> u64 {
        self.position - self.outer.unread().len() as u64
    }

    /// The body of the `THREAD_MAP` that follows the kernel's mappings. Nothing is used up.
    pub(super) fn peek_thread_map(&mut self) -> Option<Vec<u8>> {
        const LOOKAHEAD: usize = 192 << 10;
        let mut at = 0;
        while at < LOOKAHEAD {
            let ahead = &self.outer.unread()[at..];
            match read_header(ahead, self.foreign).filter(|header| header.size <= ahead.len()) {
                Some(Header { kind: user_kind::THREAD_MAP, size, .. }) => {
                    return Some(ahead.get(Header::SIZE..size)?.to_vec());
                }
                Some(Header {
                    kind: kind::MMAP | kind::MMAP2 | user_kind::EVENT_UPDATE,
                    size: size @ Header::SIZE..,
                    ..
                }) => at += size,
                None if self.refill().ok()? != Some(0) => {}
                _ => break,
            }
        }
        None
    }

    pub(super) fn next(&mut self) -> Result<Item<'_>> {
        loop {
            if !self.swapped.unread().is_empty() {
                let offset = self.derived_offset;
                return Ok(Item::Kernel { window: &mut self.swapped, offset, verbatim: false });
            }
            self.take_payload();
            if let Some(data) = self.tracing_data.take_if(|_| self.payload_left == 0) {
                let offset = self.offset();
                self.spent_tracing_data = data;
                let body = Fields::new(&self.spent_tracing_data, self.foreign);
                return Ok(Item::User { kind: user_kind::TRACING_DATA, body, whole: &[], offset });
            }
            let inner = self.whole_record(&self.inflated, self.derived_offset)?;
            if inner.is_none() && self.compressed_at.is_some() {
                self.inflate()?;
                continue;
            }
            if inner.is_none() && self.outer.unread().starts_with(b"[ perf r") {
                self.ends_in_messages = true;
                return Ok(Item::End);
            }
            let (header, offset) = match inner {
                Some(header) => (header, self.derived_offset),
                None => match self.whole_record(&self.outer, self.offset())? {
                    Some(header) => (header, self.offset()),
                    None => match self.refill()? {
                        None => return Ok(Item::Waiting),
                        Some(0) => return self.end(),
                        Some(_) => continue,
                    },
                },
            };
            let is_inner = inner.is_some();
            match header.kind {
                ..kind::USER_TYPES if self.foreign => self.swap(is_inner, offset),
                user_kind::COMPRESSED
                | user_kind::COMPRESSED2
                | user_kind::AUXTRACE
                | user_kind::TRACING_DATA => {
                    self.open_container(header).filter(|()| !is_inner).ok_or_else(|| {
                        damage(offset, format!("a record of type {} is malformed", header.kind))
                    })?;
                }
                _ => return Ok(self.item(header, is_inner, offset)),
            }
        }
    }

    fn item(&mut self, header: Header, is_inner: bool, offset: u64) -> Item<'_> {
        let window = if is_inner { &mut self.inflated } else { &mut self.outer };
        if header.kind < kind::USER_TYPES {
            return Item::Kernel { window, offset, verbatim: !is_inner && self.limit.is_some() };
        }
        window.at += header.size;
        let whole = &window.block[window.at - header.size..window.at];
        let body = Fields::new(&whole[Header::SIZE..], self.foreign);
        Item::User { kind: header.kind, body, whole, offset }
    }

    fn whole_record(&self, window: &Window, offset: u64) -> Result<Option<Header>> {
        let Some(header) = read_header(window.unread(), self.foreign) else { return Ok(None) };
        let Header { kind, size, .. } = header;
        let possible =
            (1..FIRST_IMPOSSIBLE_KIND).contains(&kind) || SIMPLEPERF_KINDS.contains(&kind);
        if size < Header::SIZE || !possible {
            return Err(damage(offset, format!("no record has type {kind} and {size} bytes")));
        }
        Ok((size <= window.unread().len()).then_some(header))
    }

    /// Begins on the record at the front of `outer`, which holds others or has a payload after it.
    fn open_container(&mut self, header: Header) -> Option<()> {
        let body = self.outer.unread().get(Header::SIZE..header.size)?;
        let mut body = Fields::new(body, self.foreign);
        match header.kind {
            user_kind::AUXTRACE => {
                self.payload_left = body.u64()?;
                self.hardware_trace_bytes =
                    self.hardware_trace_bytes.saturating_add(self.payload_left);
            }
            user_kind::TRACING_DATA => {
                self.payload_left =
                    Some(body.u32()?.into()).filter(|&size| size <= MAX_SECTION_SIZE)?;
                self.tracing_data = Some(Vec::new());
            }
            kind => {
                // The second kind is padded to whole words, and so says how much of it is data.
                let len = if kind == user_kind::COMPRESSED {
                    body.rest.len() as u64
                } else {
                    body.u64()?
                };
                self.compressed.clear();
                self.compressed.extend_from_slice(body.bytes(len)?);
                (self.compressed_at, self.derived_offset) = (Some(0), self.offset());
            }
        }
        self.outer.at += header.size;
        Some(())
    }

    fn take_payload(&mut self) {
        let len = self.payload_left.min(self.outer.unread().len() as u64) as usize;
        if let Some(data) = &mut self.tracing_data {
            data.extend_from_slice(&self.outer.unread()[..len]);
        }
        self.outer.at += len;
        self.payload_left -= len as u64;
        if let (Some(limit), None) = (self.limit, &self.tracing_data) {
            let skipped = self.payload_left.min(limit.saturating_sub(self.position));
            self.position += skipped;
            self.payload_left -= skipped;
        }
    }

    /// All compressed records are pieces of one stream, and a record may span two of them.
    fn inflate(&mut self) -> Result<()> {
        let offset = self.derived_offset;
        let fault = |cause: io::Error| damage(offset, format!("cannot decompress: {cause}"));
        let inflater = match &mut self.inflater {
            Some(inflater) => inflater,
            none => none.insert(Inflater::new().map_err(fault)?),
        };
        let (at, room) = (
            self.compressed_at.unwrap_or(0),
            self.inflated.make_room(&mut self.pool, MAX_HELD_BLOCKS),
        );
        let status = inflater.run_on_buffers(&self.compressed[at..], room).map_err(fault)?;
        let at = at + status.bytes_read;
        self.compressed_at =
            (at < self.compressed.len() || status.bytes_written == room.len()).then_some(at);
        self.inflated.end += status.bytes_written;
        Ok(())
    }

    /// Copies the kernel's records at the front of a window, in our byte order.
    fn swap(&mut self, is_inner: bool, offset: u64) {
        let from = if is_inner { &mut self.inflated } else { &mut self.outer };
        let (room, mut len) = (self.swapped.make_room(&mut self.pool, MAX_HELD_BLOCKS), 0);
        while let Some(header) = read_header(from.unread(), true)
            && (1..kind::USER_TYPES).contains(&header.kind)
            && (Header::SIZE..=from.unread().len()).contains(&header.size)
            && let Some(copy) = room.get_mut(len..len + header.size)
        {
            copy.copy_from_slice(&from.unread()[..header.size]);
            self.swapper.swap(header, copy);
            from.at += header.size;
            len += header.size;
        }
        (self.swapped.end, self.derived_offset) = (len, offset);
    }

    /// Reads more, and says how much. `None` if a pipe stays silent for a while.
    fn refill(&mut self) -> Result<Option<usize>> {
        let patience = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
        if self.limit.is_none()
            && let Ok(0) | Err(rustix::io::Errno::INTR) =
                poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&patience))
        {
            return Ok(None);
        }
        let most_held =
            if self.limit.is_some() { MAX_HELD_BLOCKS_OF_FILE } else { MAX_HELD_BLOCKS };
        let room = self.outer.make_room(&mut self.pool, most_held);
        let read = match self.limit {
            Some(limit) => {
                let len = limit.saturating_sub(self.position).min(room.len() as u64) as usize;
                self.file.read_at(&mut room[..len], self.position)
            }
            None => self.file.read(room),
        };
        match read {
            Ok(len) => {
                self.outer.end += len;
                self.position += len as u64;
                Ok(Some(len))
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => Ok(None),
            Err(cause) => Err(Error::io(format!("read at offset {}", self.position), cause)),
        }
    }

    fn end(&self) -> Result<Item<'static>> {
        let unread = self.outer.unread().len() + self.inflated.unread().len();
        if unread > 0 || self.payload_left > 0 {
            Err(cut(self.offset(), "it ends in the middle of a record"))
        } else if self.limit.is_some_and(|limit| self.position < limit) {
            Err(cut(self.offset(), "the file shrank while it was read"))
        } else {
            Ok(Item::End)
        }
    }
}

fn read_header(bytes: &[u8], foreign: bool) -> Option<Header> {
    let mut fields = Fields::new(bytes, foreign);
    Some(Header { kind: fields.u32()?, misc: fields.u16()?, size: fields.u16()?.into() })
}
