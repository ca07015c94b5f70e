//! The kernel's memory, as `/proc/kcore` or a crash dump lays it out.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use perfscope_base::kallsyms;
use perfscope_core::{Error, ErrorKind, Result};

const PT_LOAD: u64 = 1;
const ET_CORE: u64 = 4;

/// Reads memory by virtual address from an ELF core file of this machine's byte order.
#[derive(Debug)]
pub struct KernelMemory<R = File> {
    file: R,
    segments: Vec<Segment>,
}

#[derive(Clone, Copy, Debug)]
struct Segment {
    offset: u64,
    address: u64,
    size: u64,
}

impl KernelMemory {
    /// The address of a kernel function or variable. Static ones can share a name, and none of those is guessed at.
    pub fn address_of(symbol: &str) -> Result<Option<u64>> {
        let text = kallsyms::read().unwrap_or_default();
        let addresses = kallsyms::named(&text, symbol).map(|symbol| symbol.address);
        let mut found: Vec<u64> = addresses.filter(|&address| address != 0).collect();
        found.dedup();
        match found[..] {
            [one, other, ..] => Err(Error::usage(format!(
                "the kernel has {} symbols named '{symbol}'; give an address, such as {one:#x} or {other:#x}",
                found.len()
            ))),
            _ => Ok(found.pop()),
        }
    }

    /// The running kernel's. It needs root.
    pub fn running() -> Result<Self> {
        let file = File::open("/proc/kcore").map_err(|cause| {
            let (kind, why) = match cause.kind() {
                io::ErrorKind::NotFound => {
                    (ErrorKind::Unsupported, "this kernel lacks CONFIG_PROC_KCORE")
                }
                _ => (
                    ErrorKind::Permission,
                    "it needs root with CAP_SYS_RAWIO, and no kernel lockdown",
                ),
            };
            Error::new(kind, format!("cannot open /proc/kcore: {cause}: {why}"))
        })?;
        Self::new(file).map_err(|error| error.about("/proc/kcore (a container may hide it)"))
    }

    /// That of a dump.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)
            .map_err(|cause| Error::io(format!("open {}", path.display()), cause))?;
        Self::new(file).map_err(|error| error.about(path.display()))
    }
}

impl<R: Read + Seek> KernelMemory<R> {
    /// Reads the table of segments.
    pub fn new(mut file: R) -> Result<Self> {
        let segments = segments(&mut file).ok_or_else(|| {
            Error::input("this is not a whole ELF core file in this machine's byte order")
        })?;
        Ok(Self { file, segments })
    }

    /// Fills `buffer` from `address` on.
    pub fn read(&mut self, mut address: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let holds = |segment: &&Segment| address.wrapping_sub(segment.address) < segment.size;
            let segment = self.segments.iter().find(holds).ok_or_else(|| {
                Error::new(ErrorKind::NoTarget, format!("the kernel has no memory at {address:#x}"))
            })?;
            let skipped = address.wrapping_sub(segment.address);
            let len = (segment.size - skipped).min(buffer.len() as u64);
            let (part, rest) = buffer.split_at_mut(len as usize);
            read_at(&mut self.file, segment.offset.saturating_add(skipped), part)
                .map_err(|cause| Error::io(format!("read kernel memory at {address:#x}"), cause))?;
            (address, buffer) = (address.wrapping_add(len), rest);
        }
        Ok(())
    }
}

fn read_at(file: &mut (impl Read + Seek), offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(buffer)
}

fn segments(file: &mut (impl Read + Seek)) -> Option<Vec<Segment>> {
    let number = |bytes: &[u8], at: usize, len: usize| {
        let mut word = [0; 8];
        let start = if cfg!(target_endian = "big") { 8 - len } else { 0 };
        word[start..start + len].copy_from_slice(&bytes[at..at + len]);
        u64::from_ne_bytes(word)
    };
    let mut header = [0; 64];
    read_at(file, 0, &mut header).ok()?;
    // In both classes the fields that matter lie at multiples of the word size.
    let word = match header[..5] {
        [0x7f, b'E', b'L', b'F', class @ 1..=2] if number(&header, 16, 2) == ET_CORE => {
            4 * usize::from(class)
        }
        _ => return None,
    };
    let table = number(&header, 24 + word, word);
    let [stride, count] = [30, 32].map(|at| number(&header, at + 3 * word, 2));
    let (mut entry, mut segments) = ([0; 40], Vec::new());
    for index in 0..count {
        read_at(file, table.checked_add(index * stride)?, &mut entry[..5 * word]).ok()?;
        let [offset, address, size] = [1, 2, 4].map(|field| number(&entry, field * word, word));
        segments.extend((number(&entry, 0, 4) == PT_LOAD).then_some(Segment {
            offset,
            address,
            size,
        }));
    }
    Some(segments)
}
