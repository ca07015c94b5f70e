//! Writes a trace.dat.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use super::{MAGIC, id};
use crate::Layout;

const PAGES_IN_CHUNK: usize = 32;
const ZSTD_LEVEL: i32 = 1;
const SECTION_HEADER_SIZE: u64 = 16;

/// Which kind of trace.dat to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileVersion {
    /// Version 6, which every trace-cmd and KernelShark reads.
    #[default]
    V6,
    /// Version 7, for trace-cmd 3 and later.
    V7,
    /// Version 7, compressed with zstd.
    V7Zstd,
}

/// Bytes being laid out in a machine's byte order.
pub(crate) struct Encoder {
    pub(crate) bytes: Vec<u8>,
    big_endian: bool,
}

impl Encoder {
    pub(crate) fn new(layout: Layout) -> Self {
        Self { bytes: Vec::new(), big_endian: layout.is_big_endian() }
    }

    pub(crate) fn int(mut self, value: u64, size: usize) -> Self {
        let (big, little) = (value.to_be_bytes(), value.to_le_bytes());
        self.bytes.extend_from_slice(if self.big_endian {
            &big[8 - size..]
        } else {
            &little[..size]
        });
        self
    }

    pub(crate) fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    pub(crate) fn string(self, text: &str) -> Self {
        self.raw(text.as_bytes()).raw(&[0])
    }

    pub(crate) fn counted(self, bytes: &[u8], length_size: usize) -> Self {
        self.int(bytes.len() as u64, length_size).raw(bytes)
    }

    fn option(self, option: u16, data: &[u8]) -> Self {
        self.int(option.into(), 2).counted(data, 4)
    }
}

/// All of a trace.dat but its pages.
#[derive(Debug, Default)]
pub(crate) struct Description {
    pub(crate) layout: Layout,
    pub(crate) cpus: u32,
    /// The sections from `HEADER_INFO` to `CMDLINES`, whose bytes are the same in both versions.
    pub(crate) sections: [Vec<u8>; 6],
    pub(crate) options: Vec<(u16, Vec<u8>)>,
}

/// One CPU's pages, waiting in a temporary file.
#[derive(Debug)]
pub(crate) struct Spool {
    pub(crate) cpu: u32,
    pub(crate) file: File,
    pub(crate) size: u64,
}

impl Spool {
    pub(crate) fn for_each_chunk(
        &self,
        page_size: usize,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut chunk = vec![0; chunk_size(page_size)];
        for start in (0..self.size).step_by(chunk.len()) {
            chunk.truncate((self.size - start).min(chunk.len() as u64) as usize);
            self.file.read_exact_at(&mut chunk, start)?;
            take(&chunk)?;
        }
        Ok(())
    }
}

fn chunk_size(page_size: usize) -> usize {
    (PAGES_IN_CHUNK * 4096).next_multiple_of(page_size)
}

/// One instance's pages.
#[derive(Debug)]
pub(crate) struct BufferData {
    pub(crate) name: String,
    pub(crate) clock: String,
    pub(crate) page_size: usize,
    pub(crate) spools: Vec<Spool>,
}

/// The first of `buffers` is the top level.
pub(crate) fn write(
    file: &File,
    version: FileVersion,
    description: &Description,
    buffers: &[BufferData],
) -> io::Result<()> {
    let mut writer =
        Writer { out: BufWriter::with_capacity(1 << 16, file), at: 0, layout: description.layout };
    let layout = description.layout;
    let page_size = buffers.first().map_or(4096, |buffer| buffer.page_size);
    let start =
        Encoder::new(layout).raw(MAGIC).string(if version == FileVersion::V6 { "6" } else { "7" });
    writer.put(
        start
            .int(layout.is_big_endian().into(), 1)
            .int(layout.long_size() as u64, 1)
            .int(page_size as u64, 4),
    )?;
    match version {
        FileVersion::V6 => writer.version_6(description, buffers)?,
        _ => writer.version_7(description, buffers, version == FileVersion::V7Zstd)?,
    }
    writer.out.flush()
}

struct Writer<'a> {
    out: BufWriter<&'a File>,
    at: u64,
    layout: Layout,
}

impl Writer<'_> {
    fn encoder(&self) -> Encoder {
        Encoder::new(self.layout)
    }

    fn raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.at += bytes.len() as u64;
        self.out.write_all(bytes)
    }

    fn put(&mut self, encoded: Encoder) -> io::Result<()> {
        self.raw(&encoded.bytes)
    }

    /// Fills in a 64-bit number that was not known when its place was written.
    fn patch(&mut self, place: u64, value: u64) -> io::Result<()> {
        self.out.seek(SeekFrom::Start(place))?;
        self.out.write_all(&self.encoder().int(value, 8).bytes)?;
        self.out.seek(SeekFrom::Start(self.at)).map(drop)
    }

    /// Readers map pages, so those start on a page boundary.
    fn align(&mut self, page_size: usize) -> io::Result<()> {
        self.raw(&vec![0; (self.at.next_multiple_of(page_size as u64) - self.at) as usize])
    }

    fn version_6(&mut self, description: &Description, buffers: &[BufferData]) -> io::Result<()> {
        description.sections.iter().try_for_each(|section| self.raw(section))?;
        self.put(
            self.encoder()
                .int(description.cpus.into(), 4)
                .string("options  ")
                .option(id::TRACE_CLOCK, &[]),
        )?;
        description
            .options
            .iter()
            .try_for_each(|(option, data)| self.put(self.encoder().option(*option, data)))?;
        let mut places = vec![None];
        for buffer in buffers.iter().skip(1) {
            places.push(Some(self.at + 6));
            self.put(
                self.encoder()
                    .option(id::BUFFER, &self.encoder().int(0, 8).string(&buffer.name).bytes),
            )?;
        }
        self.put(self.encoder().int(id::DONE.into(), 2))?;
        for (buffer, place) in buffers.iter().zip(places) {
            place.map_or(Ok(()), |place| self.patch(place, self.at))?;
            let clock = self.encoder().counted(format!("[{}]", buffer.clock).as_bytes(), 8);
            let mut table = self.encoder().string("flyrecord");
            let table_size = table.bytes.len() + 16 * description.cpus as usize + clock.bytes.len();
            let mut offset =
                (self.at + table_size as u64).next_multiple_of(buffer.page_size as u64);
            let spools = (0..description.cpus)
                .map(|cpu| buffer.spools.iter().find(|spool| spool.cpu == cpu));
            for size in spools.clone().map(|spool| spool.map_or(0, |spool| spool.size)) {
                table = table.int(offset, 8).int(size, 8);
                offset += size;
            }
            self.put(table.raw(&clock.bytes))?;
            self.align(buffer.page_size)?;
            spools.flatten().try_for_each(|spool| {
                spool.for_each_chunk(buffer.page_size, |pages| self.raw(pages))
            })?;
        }
        Ok(())
    }

    fn version_7(
        &mut self,
        description: &Description,
        buffers: &[BufferData],
        compress: bool,
    ) -> io::Result<()> {
        let mut zstd = compress.then(|| zstd::bulk::Compressor::new(ZSTD_LEVEL)).transpose()?;
        let (algorithm, release) =
            if compress { ("zstd", zstd::zstd_safe::version_string()) } else { ("none", "") };
        self.put(self.encoder().string(algorithm).string(release).int(0, 8))?;
        let options_place = self.at - 8;

        let mut options = self
            .encoder()
            .option(id::CPU_COUNT, &self.encoder().int(description.cpus.into(), 4).bytes);
        let top_clock = buffers.first().map_or("local", |buffer| &buffer.clock);
        options = options.option(id::TRACE_CLOCK, format!("[{top_clock}]\0").as_bytes());
        for (section, body) in (id::HEADER_INFO..).zip(&description.sections) {
            options = options.option(section, &self.encoder().int(self.at, 8).bytes);
            let packed = zstd.as_mut().map(|zstd| self.block(zstd, body)).transpose()?;
            self.section(section, compress, packed.as_ref().map_or(body, |packed| &packed.bytes))?;
        }
        options = description
            .options
            .iter()
            .fold(options, |options, (option, data)| options.option(*option, data));
        for buffer in buffers {
            options = options.option(id::BUFFER, &self.buffer(buffer, zstd.as_mut())?.bytes);
        }
        self.patch(options_place, self.at)?;
        self.section(id::DONE, false, &options.option(id::DONE, &[0; 8]).bytes)?;
        // Every section's description is string 0 of this one.
        self.section(id::STRINGS, false, b"perfscope\0")
    }

    fn section(&mut self, section: u16, compressed: bool, body: &[u8]) -> io::Result<()> {
        self.put(
            self.encoder()
                .int(section.into(), 2)
                .int(compressed.into(), 2)
                .int(0, 4)
                .int(body.len() as u64, 8),
        )?;
        self.raw(body)
    }

    fn block(&self, zstd: &mut zstd::bulk::Compressor<'_>, bytes: &[u8]) -> io::Result<Encoder> {
        let packed = zstd.compress(bytes)?;
        Ok(self.encoder().int(packed.len() as u64, 4).int(bytes.len() as u64, 4).raw(&packed))
    }

    /// Writes a buffer's section, and gives the option that describes it.
    fn buffer(
        &mut self,
        buffer: &BufferData,
        mut zstd: Option<&mut zstd::bulk::Compressor<'_>>,
    ) -> io::Result<Encoder> {
        let start = self.at;
        self.section(id::BUFFER, zstd.is_some(), &[])?;
        let spools = buffer.spools.iter().filter(|spool| spool.size > 0);
        let named = self.encoder().int(start, 8).string(&buffer.name).string(&buffer.clock);
        let mut option =
            named.int(buffer.page_size as u64, 4).int(spools.clone().count() as u64, 4);
        for spool in spools {
            self.align(buffer.page_size)?;
            let offset = self.at;
            if zstd.is_some() {
                self.put(
                    self.encoder().int(spool.size.div_ceil(chunk_size(buffer.page_size) as u64), 4),
                )?;
            }
            let data_start = self.at;
            spool.for_each_chunk(buffer.page_size, |pages| match &mut zstd {
                Some(zstd) => self.put(self.block(zstd, pages)?),
                None => self.raw(pages),
            })?;
            option = option.int(spool.cpu.into(), 4).int(offset, 8).int(self.at - data_start, 8);
        }
        self.patch(start + SECTION_HEADER_SIZE - 8, self.at - start - SECTION_HEADER_SIZE)
            .map(|()| option)
    }
}
