//! Moves pages out of each CPU's `trace_pipe_raw`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use super::output::Output;
use super::{Instance, refused};
use crate::recording::dat::page::PageLayout;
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
                output.append(*cpu, size, |sink| forward(&self.pipe_out, sink, size))?;
                self.moved += size as u64;
            }
        }
        Ok(self.moved - before)
    }

    /// Moves all that is left, which ends only if tracing is off. `splice` leaves a page that is not full.
    pub(super) fn finish(&mut self, output: &mut Output) -> Result<()> {
        while self.pump(output)? > 0 {}
        let mut page = vec![0; self.pages.page_size];
        for (cpu, file) in &mut self.cpus {
            loop {
                let size = match file.read(&mut page) {
                    Ok(0) => break,
                    Err(cause) if is_empty(Errno::from_io_error(&cause)) => break,
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                    other => other.map_err(|cause| {
                        Error::io("read the buffer of", self.instance.path(), cause)
                    })?,
                };
                page[size..].fill(0);
                output.append(*cpu, page.len(), |sink| write_all(sink, &page))?;
                self.moved += page.len() as u64;
            }
        }
        Ok(())
    }
}

pub(super) fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| rustix::io::write(sink, bytes))?..];
    }
    Ok(())
}

fn forward(mut pipe: &File, sink: BorrowedFd<'_>, mut left: usize) -> io::Result<()> {
    while left > 0 {
        match splice(pipe, None, sink, None, left, SpliceFlags::MOVE) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(moved) => left -= moved,
            Err(Errno::INTR) => {}
            // Not every file system can be spliced to.
            Err(Errno::INVAL) => {
                let mut bytes = vec![0; left];
                return pipe.read_exact(&mut bytes).and_then(|()| write_all(sink, &bytes));
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
