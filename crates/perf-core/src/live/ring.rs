//! The kernel's ring of records, read in place.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use super::descriptor::{Descriptor, Place};
use crate::Attr;
use crate::record::Header;

/// Offsets in `struct perf_event_mmap_page`.
const DATA_HEAD: usize = 1024;
const DATA_TAIL: usize = 1032;
/// A record's size is a 16-bit number.
const MAX_RECORD: usize = 1 << 16;
#[cfg(target_arch = "x86_64")]
const PREFETCH_BYTES: usize = 1536;

/// Positions count bytes since the ring was made. The kernel writes only at and past `data_head`,
/// and less than the ring's size past `data_tail`; so `position..head` is ours to read.
#[derive(Debug)]
pub(crate) struct Ring {
    map: MmapRaw,
    pub(crate) owner: Arc<Descriptor>,
    /// The data follows one page of header. `data_offset` and `data_size` would need Linux 4.1.
    data_offset: usize,
    size: usize,
    released: u64,
    position: u64,
    head: u64,
    /// The record at `position`, if it wraps around the end.
    joined: Vec<u8>,
}

impl Ring {
    /// Opens an event to own the ring. `pages` must be a power of two. The inner error is that of the mapping.
    pub(crate) fn open(attr: &Attr, place: Place, pages: usize) -> io::Result<io::Result<Self>> {
        assert!(pages.is_power_of_two());
        let owner = Arc::new(Descriptor::open(attr, place, None)?);
        let page = rustix::param::page_size();
        let size = pages * page;
        Ok(MmapOptions::new().len(page + size).map_raw(owner.as_fd().as_raw_fd()).map(|map| Self {
            map,
            owner,
            data_offset: page,
            size,
            released: 0,
            position: 0,
            head: 0,
            joined: Vec::with_capacity(MAX_RECORD.min(size)),
        }))
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both offsets are aligned and inside the header page, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    /// Bytes known to be waiting.
    #[inline(always)]
    pub(super) fn unread(&self) -> usize {
        self.head.wrapping_sub(self.position) as usize
    }

    /// Bytes read and not yet given back.
    #[inline(always)]
    pub(super) fn unreleased(&self) -> usize {
        self.position.wrapping_sub(self.released) as usize
    }

    /// Gives back what has been read and looks for more. Returns the most that the ring can have held meanwhile.
    pub(crate) fn exchange(&mut self) -> usize {
        self.control(DATA_TAIL).store(self.position, Ordering::Release);
        // A 32-bit kernel's head wraps at 2^32, which is far above any ring's size.
        let written = (self.control(DATA_HEAD).load(Ordering::Acquire) as u32)
            .wrapping_sub(self.position as u32);
        self.head = self.position + u64::from(written).min(self.size as u64);
        let fullest = self.unreleased() + self.unread();
        self.released = self.position;
        fullest
    }

    /// The next record, whole. It stays valid until `consume`, which the borrow forbids meanwhile.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Option<(Header, &[u8])> {
        let unread = self.unread();
        let start = self.position as usize & (self.size - 1);
        let straight = unread.min(self.size - start);
        // SAFETY: the range is inside the mapping and within `position..head`, which the kernel leaves alone.
        let first = unsafe {
            std::slice::from_raw_parts(self.map.as_ptr().add(self.data_offset + start), straight)
        };
        // Records are 8-aligned, so a header never wraps.
        let header =
            Header::read(first).filter(|header| (Header::SIZE..=unread).contains(&header.size))?;
        if let Some(record) = first.get(..header.size) {
            return Some((header, record));
        }
        Some((header, self.join(start, header.size)))
    }

    /// Copies a record that wraps around the end.
    #[cold]
    fn join(&mut self, start: usize, size: usize) -> &[u8] {
        self.joined.clear();
        for (offset, len) in [(start, self.size - start), (0, size - (self.size - start))] {
            // SAFETY: `peek` has checked that the record ends before `head`, and not before the end of the data.
            let part = unsafe {
                std::slice::from_raw_parts(self.map.as_ptr().add(self.data_offset + offset), len)
            };
            self.joined.extend_from_slice(part);
        }
        &self.joined
    }

    /// Steps over the record that `peek` gave.
    #[inline(always)]
    pub(crate) fn consume(&mut self, size: usize) {
        self.position += size.min(self.unread()) as u64;
        self.prefetch();
    }

    /// The records are in another CPU's cache, and each one's place depends on the size of the one before.
    #[inline(always)]
    fn prefetch(&self) {
        #[cfg(target_arch = "x86_64")]
        for ahead in [PREFETCH_BYTES, PREFETCH_BYTES + 64] {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            let offset = self.data_offset + ((self.position as usize + ahead) & (self.size - 1));
            // SAFETY: a prefetch reads nothing and cannot fault, and every x86-64 CPU has it.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(self.map.as_ptr().wrapping_add(offset).cast()) }
        }
    }
}
