//! Streams a recording to another host.
//!
//! After a greeting in each direction come frames: a kind, an argument and a length, each 4 bytes and
//! little-endian, then that many bytes. The listener answers the last frame once the file is written.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use super::output::Output;
use super::{Destination, FileVersion, refused};
use crate::recording::dat::write::Description;
use crate::recording::dat::{MAX_CPUS, MAX_SECTION_SIZE, PAGE_SIZES};
use crate::{Error, Layout, Result};

const GREETING: &[u8; 19] = b"perfscope ftrace 1\n";
const SAVED: &[u8; 6] = b"saved\n";
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
const WRITE_PATIENCE: Duration = Duration::from_secs(60);
const SAVE_PATIENCE: Duration = Duration::from_secs(600);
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

#[derive(Debug)]
pub(super) struct Sender(TcpStream);

/// Not an `Io` error, whose broken pipe would pass for a reader that has seen enough.
fn lost_listener(cause: io::Error) -> Error {
    refused(format!("the listener did not take the recording: {cause}; see its messages"))
}

fn expect<const N: usize>(
    mut connection: &TcpStream,
    word: &[u8; N],
    patience: Duration,
) -> io::Result<()> {
    let mut heard = [0; N];
    connection.set_read_timeout(Some(patience))?;
    connection.read_exact(&mut heard)?;
    if heard == *word {
        connection.set_read_timeout(None)
    } else {
        Err(io::Error::other("it speaks another protocol"))
    }
}

impl Sender {
    pub(super) fn greet(mut connection: TcpStream) -> Result<Self> {
        let greeted = connection
            .set_write_timeout(Some(WRITE_PATIENCE))
            .and_then(|()| connection.write_all(GREETING));
        greeted.and_then(|()| expect(&connection, GREETING, GREETING_PATIENCE)).map_err(
            |cause| {
                refused(format!(
                    "the other end does not answer as `perfscope ftrace listen` does: {cause}"
                ))
            },
        )?;
        Ok(Self(connection))
    }

    fn header(&mut self, kind: u32, argument: u32, length: usize) -> io::Result<()> {
        self.0.write_all([kind, argument, length as u32].map(u32::to_le_bytes).as_flattened())
    }

    fn frame(&mut self, kind: u32, argument: u32, bytes: &[u8]) -> Result<()> {
        self.header(kind, argument, bytes.len())
            .and_then(|()| self.0.write_all(bytes))
            .map_err(lost_listener)
    }

    pub(super) fn begin_buffer(&mut self, name: &str, clock: &str, page_size: usize) -> Result<()> {
        self.frame(BUFFER, page_size as u32, format!("{name} {clock}").as_bytes())
    }

    pub(super) fn pages(
        &mut self,
        cpu: u32,
        size: usize,
        fill: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
    ) -> Result<()> {
        self.header(PAGES, cpu, size).and_then(|()| fill(self.0.as_fd())).map_err(lost_listener)
    }

    pub(super) fn finish(&mut self, description: &Description) -> Result<()> {
        (0..)
            .zip(&description.sections)
            .try_for_each(|(place, section)| self.frame(SECTION, place, section))?;
        description
            .options
            .iter()
            .try_for_each(|(option, data)| self.frame(OPTION, (*option).into(), data))?;
        let layout = description.layout;
        self.frame(
            END,
            description.cpus,
            &[layout.is_big_endian().into(), layout.long_size() as u8],
        )?;
        expect(&self.0, SAVED, SAVE_PATIENCE).map_err(lost_listener)
    }
}

/// Takes one recording from a [`Destination::listener`] and writes it to `path`. Gives the size of its pages.
/// It fails if the pages come to more than `max_bytes`.
pub fn receive(
    mut connection: &TcpStream,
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
    expect(connection, GREETING, GREETING_PATIENCE).map_err(broken)?;
    let mut output = Output::open(Destination::file(path, version))?;
    connection.write_all(GREETING).map_err(broken)?;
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
            return Err(refused(format!(
                "the recording is past the cap of {max_bytes} bytes of events or 256 MiB of descriptions"
            )));
        }
        bytes.clear();
        if connection.take(length).read_to_end(&mut bytes).map_err(broken)? as u64 != length {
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
                output
                    .append(argument, pages.len(), |sink| super::drain::write_all(sink, pages))?;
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
                return connection.write_all(SAVED).map(|()| page_bytes).map_err(broken);
            }
            _ => return Err(refused(format!("the sender's frame of kind {kind} makes no sense"))),
        }
    }
}
