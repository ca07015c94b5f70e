//! Moves pages out of each CPU's `trace_pipe_raw`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use super::held::Held;
use super::instance::buffer_kb;
use super::output::Output;
use super::{Instance, refused};
use crate::recording::dat::page::PageLayout;
use crate::recording::dat::write::Spool;
use crate::{Error, Layout, Result};

const PIPE_SIZE: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Drain {
    instance: Instance,
    pub(super) pages: PageLayout,
    cpus: Vec<(u32, File)>,
    pipe_out: File,
    pipe_in: OwnedFd,
    pub(super) moved: u64,
}

/// A CPU that has never been online has no buffer.
fn is_empty(errno: Option<Errno>) -> bool {
    matches!(errno, Some(Errno::AGAIN | Errno::NODEV))
}

impl Drain {
    pub(super) fn open(instance: &Instance) -> Result<Self> {
        let header = if instance.has("events/header_page") {
            instance.clone()
        } else {
            instance.tracefs.top_instance()
        };
        let pages =
            PageLayout::parse(&header.read("events/header_page")?, Layout::NATIVE.is_big_endian())
                .ok_or_else(|| refused("this kernel's events/header_page is not understood"))?;
        let mut cpus = Vec::new();
        for cpu in instance.cpus()? {
            match instance.open(Some(cpu), "trace_pipe_raw", OFlags::NONBLOCK.bits()) {
                Err(Error::Io { source, .. }) if is_empty(Errno::from_io_error(&source)) => {}
                file => cpus.push((cpu, file?)),
            }
        }
        let (pipe_out, pipe_in) = pipe_with(PipeFlags::CLOEXEC)
            .map_err(|errno| refused(format!("cannot make a pipe: {errno}")))?;
        // A smaller pipe only costs more calls.
        let _ = fcntl_setpipe_size(&pipe_in, PIPE_SIZE);
        Ok(Self {
            instance: instance.clone(),
            pages,
            cpus,
            pipe_out: pipe_out.into(),
            pipe_in,
            moved: 0,
        })
    }

    /// Moves up to a pipeful of full pages from each CPU, without copying them here. Gives the bytes moved.
    pub(super) fn pump(&mut self, output: &mut Output) -> Result<u64> {
        let before = self.moved;
        for (cpu, file) in &self.cpus {
            let most = PIPE_SIZE.next_multiple_of(self.pages.page_size);
            let size = match splice(
                file,
                None,
                &self.pipe_in,
                None,
                most,
                SpliceFlags::MOVE | SpliceFlags::NONBLOCK,
            ) {
                Err(errno) if errno == Errno::INTR || is_empty(Some(errno)) => 0,
                other => other.map_err(|errno| {
                    Error::io("read the buffer of", self.instance.path(), errno.into())
                })?,
            };
            if size > 0 {
                output.append(*cpu, Pages::Piped(&self.pipe_out, size))?;
                self.moved += size as u64;
            }
        }
        Ok(self.moved - before)
    }

    /// Moves all that is left, which ends only if tracing is off. `splice` leaves a page that is not full.
    pub(super) fn finish(&mut self, output: &mut Output) -> Result<()> {
        while self.pump(output)? > 0 {}
        let mut page = vec![0; self.pages.page_size];
        for (cpu, file) in &self.cpus {
            while self.take_page(file, &mut page)? {
                output.append(*cpu, Pages::Read(&page))?;
                self.moved += page.len() as u64;
            }
        }
        Ok(())
    }

    /// Gives whether there was one.
    fn take_page(&self, file: &File, page: &mut [u8]) -> Result<bool> {
        match rustix::io::retry_on_intr(|| rustix::io::read(file, &mut *page)) {
            Ok(size) => {
                page[size..].fill(0);
                Ok(size > 0)
            }
            Err(errno) if is_empty(Some(errno)) => Ok(false),
            Err(errno) => Err(Error::io("read the buffer of", self.instance.path(), errno.into())),
        }
    }

    /// About how much the pages in the buffer come to, and rather more.
    pub(super) fn waiting_bytes(&self) -> Result<u64> {
        let mut total = 0;
        for stats in self.instance.cpu_stats()?.iter().filter(|stats| stats.entries > 0) {
            let size = self.instance.read(&format!("per_cpu/cpu{}/buffer_size_kb", stats.cpu))?;
            let size = buffer_kb(&size).unwrap_or(0) * 1024;
            let used =
                stats.text.lines().find_map(|line| line.strip_prefix("bytes: ")?.parse().ok());
            // The kernel counts neither the pages' headers nor all that is left empty at their ends.
            let used = used.unwrap_or(size).min(size);
            total += used + used / 32 + 2 * self.pages.page_size as u64;
        }
        Ok(total)
    }

    /// Moves every page to `held`, each once its place there has been written, so that a full disk costs none.
    pub(super) fn hold(&self, held: &Held, clock: &str) -> Result<Vec<Spool>> {
        let page_size = self.pages.page_size;
        // Zeros make a page without events, should a kill leave them there.
        let (blank, mut page) = (vec![0; page_size], vec![0; page_size]);
        let put = |spool: &Spool, page: &[u8]| {
            spool.file.write_all_at(page, spool.size).map_err(|cause| held.failure(cause))
        };
        let mut spools = Vec::new();
        for (cpu, file) in &self.cpus {
            let mut spool = held.spool(clock, page_size, *cpu)?;
            while put(&spool, &blank).and_then(|()| self.take_page(file, &mut page))? {
                put(&spool, &page)?;
                spool.size += page_size as u64;
            }
            spool.file.set_len(spool.size).map_err(|cause| held.failure(cause))?;
            spools.push(spool);
        }
        Ok(spools)
    }
}

/// Whole pages of one CPU.
#[derive(Clone, Copy)]
pub(super) enum Pages<'a> {
    /// So many bytes, which wait in a pipe.
    Piped(&'a File, usize),
    Read(&'a [u8]),
}

impl Pages<'_> {
    pub(super) fn size(self) -> usize {
        match self {
            Self::Piped(_, size) => size,
            Self::Read(bytes) => bytes.len(),
        }
    }

    /// Spares a copy where it can.
    pub(super) fn move_to(self, mut file: &File) -> io::Result<()> {
        let Self::Piped(pipe, mut left) = self else { return self.copy_to(&mut file) };
        while left > 0 {
            match splice(pipe, None, file, None, left, SpliceFlags::MOVE) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(moved) => left -= moved,
                Err(Errno::INTR) => {}
                // Not every file system can be spliced to.
                Err(Errno::INVAL) => return Pages::Piped(pipe, left).copy_to(&mut file),
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    pub(super) fn copy_to(self, sink: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Piped(pipe, size) => io::copy(&mut pipe.take(size as u64), sink).map(drop),
            Self::Read(bytes) => sink.write_all(bytes),
        }
    }
}
