//! A recording as one stream of bytes, for a link to another host to carry.
//!
//! It is made of parts: a kind, an argument and a length, each 4 bytes and little-endian, then that many bytes.
//! The listener answers `ROOM` and `END` with one byte, once it has done what they ask.

use std::fmt;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::drain::Pages;
use super::output::Output;
use super::{Destination, FileVersion, refused};
use crate::recording::dat::write::{BufferData, Description};
use crate::recording::dat::{MAX_CPUS, MAX_SECTION_SIZE, PAGE_SIZES};
use crate::{Error, Layout, Result};

const DONE: [u8; 1] = [0];
const MAX_BUFFERS: usize = 256;

/// The argument is the page size; the bytes are the name, a space and the clock.
const BUFFER: u32 = 1;
/// The argument is the CPU.
const PAGES: u32 = 2;
/// The argument is the section's place among the six.
const SECTION: u32 = 3;
/// The argument is the option's id.
const OPTION: u32 = 4;
/// The argument is the number of CPUs; the bytes are whether big-endian, and the size of `long`.
const END: u32 = 5;
/// The bytes are the size of the file that is to come, in 64 bits; 0 if that is not known.
const ROOM: u32 = 6;

trait Connection: Read + Write + Send {}

impl<T: Read + Write + Send> Connection for T {}

/// The lock is never taken. It lets a recorder be shared among threads, whatever its connection.
pub(super) struct Sender(Mutex<Box<dyn Connection>>);

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

/// Not an `Io` error, whose broken pipe would pass for a reader that has seen enough.
fn lost_listener(cause: io::Error) -> Error {
    refused(format!("the listener did not take the recording: {cause}"))
}

impl Sender {
    pub(super) fn new(connection: impl Read + Write + Send + 'static) -> Self {
        Self(Mutex::new(Box::new(connection)))
    }

    fn connection(&mut self) -> &mut Box<dyn Connection> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn send(&mut self, kind: u32, argument: u32, body: Pages<'_>) -> io::Result<()> {
        let (header, connection) = ([kind, argument, body.size() as u32], self.connection());
        connection.write_all(header.map(u32::to_le_bytes).as_flattened())?;
        body.copy_to(connection).and_then(|()| connection.flush())
    }

    fn part(&mut self, kind: u32, argument: u32, bytes: &[u8]) -> Result<()> {
        self.send(kind, argument, Pages::Read(bytes)).map_err(lost_listener)
    }

    fn wait_until_done(&mut self) -> Result<()> {
        self.connection().read_exact(&mut [0; DONE.len()]).map_err(lost_listener)
    }

    pub(super) fn reserve(&mut self, bytes: u64) -> Result<()> {
        self.part(ROOM, 0, &bytes.to_le_bytes()).and_then(|()| self.wait_until_done())
    }

    pub(super) fn buffer(&mut self, buffer: &BufferData) -> Result<()> {
        let BufferData { name, clock, page_size, spools } = buffer;
        self.part(BUFFER, *page_size as u32, format!("{name} {clock}").as_bytes())?;
        let sent = spools.iter().try_for_each(|spool| {
            spool
                .for_each_chunk(*page_size, |pages| self.send(PAGES, spool.cpu, Pages::Read(pages)))
        });
        sent.map_err(lost_listener)
    }

    pub(super) fn pages(&mut self, cpu: u32, pages: Pages<'_>) -> Result<()> {
        self.send(PAGES, cpu, pages).map_err(lost_listener)
    }

    pub(super) fn finish(&mut self, description: &Description) -> Result<()> {
        (0..)
            .zip(&description.sections)
            .try_for_each(|(place, section)| self.part(SECTION, place, section))?;
        description
            .options
            .iter()
            .try_for_each(|(option, data)| self.part(OPTION, (*option).into(), data))?;
        let layout = description.layout;
        self.part(
            END,
            description.cpus,
            &[layout.is_big_endian().into(), layout.long_size() as u8],
        )?;
        self.wait_until_done()
    }
}

fn answer(connection: &mut impl Write) -> io::Result<()> {
    connection.write_all(&DONE).and_then(|()| connection.flush())
}

/// Takes one recording from a [`Destination::listener`] and writes it to `path`. Gives the size of its pages.
/// It fails if the pages come to more than `max_bytes`.
pub fn receive(
    mut connection: impl Read + Write,
    path: &Path,
    version: FileVersion,
    max_bytes: u64,
) -> Result<u64> {
    let broken = |cause: io::Error| match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            refused("the sender went away before its recording was complete")
        }
        _ => refused(format!("cannot take the recording: {cause}")),
    };
    let mut output = Output::open(Destination::file(path, version))?;
    let too_large = || {
        refused(format!(
            "the recording is past the cap of {max_bytes} bytes of events or 256 MiB of descriptions"
        ))
    };
    let mut description = Description::default();
    let (mut bytes, mut page_size, mut buffers, mut highest_cpu) = (Vec::new(), 0, 0, 0);
    let (mut page_bytes, mut other_bytes) = (0, 0);
    loop {
        let mut header = [[0; 4]; 3];
        connection.read_exact(header.as_flattened_mut()).map_err(broken)?;
        let [kind, argument, length] = header.map(u32::from_le_bytes);
        let length = u64::from(length);
        if kind == PAGES {
            page_bytes += length
        } else {
            other_bytes += length + 12
        }
        if page_bytes > max_bytes || other_bytes.max(length) > MAX_SECTION_SIZE {
            return Err(too_large());
        }
        bytes.clear();
        let mut body = (&mut connection).take(length);
        if body.read_to_end(&mut bytes).map_err(broken)? as u64 != length {
            return Err(broken(io::ErrorKind::UnexpectedEof.into()));
        }
        match (kind, &bytes[..]) {
            (BUFFER, names)
                if PAGE_SIZES.contains(&(argument as usize))
                    && buffers < MAX_BUFFERS
                    && !names.contains(&0) =>
            {
                let names = String::from_utf8_lossy(names);
                let (name, clock) = names.rsplit_once(' ').unwrap_or_default();
                (page_size, buffers) = (argument as usize, buffers + 1);
                output.begin_buffer(name, clock, page_size)?;
            }
            (PAGES, pages)
                if argument < MAX_CPUS && pages.len().checked_rem(page_size) == Some(0) =>
            {
                highest_cpu = highest_cpu.max(argument);
                output.append(argument, Pages::Read(pages))?;
            }
            (ROOM, size) if size.len() == 8 => {
                let size = size.first_chunk().copied().map_or(0, u64::from_le_bytes);
                if size > max_bytes {
                    return Err(too_large());
                }
                // The pages lie on the disk twice while the file is written.
                output.reserve(size.saturating_mul(2)).and_then(|()| output.reserve(size))?;
                answer(&mut connection).map_err(broken)?;
            }
            (SECTION, section) if argument < 6 => {
                description.sections[argument as usize] = section.to_vec()
            }
            (OPTION, data) if (1..=u16::MAX.into()).contains(&argument) => {
                description.options.push((argument as u16, data.to_vec()))
            }
            (END, &[big_endian, long_size])
                if buffers > 0 && (highest_cpu + 1..=MAX_CPUS).contains(&argument) =>
            {
                (description.cpus, description.layout) =
                    (argument, Layout::new(big_endian != 0, long_size.into()));
                output.finish(&description)?;
                return answer(&mut connection).map(|()| page_bytes).map_err(broken);
            }
            _ => return Err(refused(format!("the sender's part of kind {kind} makes no sense"))),
        }
    }
}
