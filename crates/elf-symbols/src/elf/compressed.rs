//! Compressed sections: zlib, zstd, the older `.zdebug_*`, and MiniDebugInfo's xz.

use std::io::{self, Read};

use object::Endian;
use object::elf::{ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD, SHF_COMPRESSED};

use super::{Elf, Section};
use crate::Error;
use crate::bytes::Bytes;

const MAX_SECTION_BYTES: u64 = 4 << 30;
/// zlib cannot pass 1,032 to 1, and real debug information is near 5 to 1.
const MAX_RATIO: u64 = 1100;
const MAX_MINI_DEBUG_INFO_BYTES: u64 = 256 << 20;

impl Elf {
    /// The content of a DWARF section, and how much of the heap it took. Empty if there is none.
    pub(crate) fn debug_section(&self, name: &str) -> Result<(Bytes, usize), Error> {
        let unpacked =
            match (self.section(name), self.section(&name.replacen(".debug", ".zdebug", 1))) {
                (Some(section), _) if section.flags & u64::from(SHF_COMPRESSED) != 0 => {
                    self.unpack(section)
                }
                (Some(section), _) => return Ok((self.stored(section).unwrap_or_default(), 0)),
                (None, Some(section)) => unpack_zdebug(&self.stored(section).unwrap_or_default()),
                (None, None) => Ok(Vec::new()),
            };
        let bytes = unpacked.map_err(|cause| {
            Error::malformed(&self.path, format!("cannot unpack {name}: {cause}"))
        })?;
        let size = bytes.len();
        Ok((bytes.into(), size))
    }

    fn unpack(&self, section: &Section) -> io::Result<Vec<u8>> {
        let stored = self.stored(section).unwrap_or_default();
        // The header is three words: the method, the size and the alignment.
        let (header, packed) =
            stored.split_at_checked(3 * self.word_size()).ok_or(io::ErrorKind::UnexpectedEof)?;
        let size = self.word(&header[self.word_size()..]).unwrap_or_default();
        match header.first_chunk().map(|method| self.endian.read_u32_bytes(*method)) {
            Some(ELFCOMPRESS_ZLIB) => inflate(packed, size),
            Some(ELFCOMPRESS_ZSTD) => zstd::bulk::decompress(packed, checked_size(packed, size)?),
            _ => Err(io::Error::other("unknown compression method")),
        }
    }

    /// The ELF file in `.gnu_debugdata`, which holds the function symbols that `.dynsym` lacks.
    pub(crate) fn mini_debug_info(&self) -> Result<Option<Elf>, Error> {
        let Some(packed) = self.section(".gnu_debugdata").and_then(|section| self.stored(section))
        else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        let failure = match lzma_rust2::XzReader::new(&*packed, false)
            .take(MAX_MINI_DEBUG_INFO_BYTES)
            .read_to_end(&mut bytes)
        {
            Ok(size) if (size as u64) < MAX_MINI_DEBUG_INFO_BYTES => {
                return Elf::parse(bytes.into(), &self.path).map(Some);
            }
            Ok(_) => format!("it passes {MAX_MINI_DEBUG_INFO_BYTES} bytes"),
            Err(cause) => cause.to_string(),
        };
        Err(Error::malformed(&self.path, format!("cannot unpack .gnu_debugdata: {failure}")))
    }
}

fn unpack_zdebug(stored: &[u8]) -> io::Result<Vec<u8>> {
    let (size, packed) = stored
        .strip_prefix(b"ZLIB")
        .and_then(<[u8]>::split_first_chunk)
        .ok_or(io::ErrorKind::InvalidData)?;
    inflate(packed, u64::from_be_bytes(*size))
}

fn inflate(packed: &[u8], size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; checked_size(packed, size)?];
    let mut stream = flate2::Decompress::new(true);
    stream.decompress(packed, &mut bytes, flate2::FlushDecompress::Finish)?;
    if stream.total_out() == size { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn checked_size(packed: &[u8], size: u64) -> io::Result<usize> {
    let cap = MAX_SECTION_BYTES.min((packed.len() as u64).saturating_mul(MAX_RATIO));
    let accepted = usize::try_from(size).ok().filter(|_| size <= cap);
    accepted.ok_or_else(|| {
        io::Error::other(format!("{size} bytes from {} is past the cap", packed.len()))
    })
}
