//! Compressed sections: zlib, zstd, the older `.zdebug_*`, and MiniDebugInfo's xz.

use std::io::{self, Read};

use goblin::elf::compression_header::{CompressionHeader, ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD};
use goblin::elf::section_header::SHF_COMPRESSED;

use super::{Elf, Section};
use crate::Error;
use crate::bytes::Bytes;

const MAX_UNPACKED_BYTES: u64 = 8 << 30;
/// Real debug information unpacks to about five times its size.
const MAX_RATIO: u64 = 32;
/// What even the smallest file may unpack to.
const LEAST_CAP: u64 = 4 << 20;
const MAX_MINI_DEBUG_INFO_BYTES: u64 = 256 << 20;

/// The most that files of so many bytes may unpack to, all their sections together.
pub(crate) fn unpacking_cap(file_bytes: u64) -> u64 {
    file_bytes.saturating_mul(MAX_RATIO).saturating_add(LEAST_CAP).min(MAX_UNPACKED_BYTES)
}

/// A compressed section.
struct Packed {
    method: u32,
    /// What it says that it unpacks to.
    size: u64,
    bytes: Bytes,
}

impl Elf {
    /// The content of a DWARF section, and how much of the heap it took. Empty if there is none.
    pub(crate) fn debug_section(&self, name: &str) -> Result<(Bytes, usize), Error> {
        let section =
            self.section(name).or_else(|| self.section(&name.replacen(".debug", ".zdebug", 1)));
        let Some(section) = section.filter(|section| is_packed(section)) else {
            return Ok((section.and_then(|section| self.stored(section)).unwrap_or_default(), 0));
        };
        let bytes = self.unpack(section).map_err(|cause| {
            Error::malformed(&self.path, format!("cannot unpack {name}: {cause}"))
        })?;
        let size = bytes.len();
        Ok((bytes.into(), size))
    }

    /// What all its compressed sections say that they unpack to. Several can share the same bytes.
    pub(crate) fn unpacked_size(&self) -> u64 {
        let packed = self.sections.iter().filter(|section| is_packed(section));
        packed.filter_map(|section| Some(self.packed(section)?.size)).fold(0, u64::saturating_add)
    }

    fn packed(&self, section: &Section) -> Option<Packed> {
        let stored = self.stored(section)?;
        let (method, size, header_size) = if section.flags & u64::from(SHF_COMPRESSED) != 0 {
            let header = CompressionHeader::parse(&stored, 0, self.layout).ok()?;
            (header.ch_type, header.ch_size, CompressionHeader::size(self.layout))
        } else {
            (
                ELFCOMPRESS_ZLIB,
                u64::from_be_bytes(*stored.strip_prefix(b"ZLIB")?.first_chunk()?),
                12,
            )
        };
        let bytes =
            stored.slice(header_size as u64, stored.len().checked_sub(header_size)? as u64)?;
        Some(Packed { method, size, bytes })
    }

    fn unpack(&self, section: &Section) -> io::Result<Vec<u8>> {
        let Packed { method, size, bytes } =
            self.packed(section).ok_or(io::ErrorKind::InvalidData)?;
        let (total, cap) = (self.unpacked_size(), unpacking_cap(self.bytes.len() as u64));
        let size = usize::try_from(size).ok().filter(|_| total <= cap).ok_or_else(|| {
            io::Error::other(format!(
                "its sections unpack to {total} bytes, past the cap of {cap} for a file of its size"
            ))
        })?;
        match method {
            ELFCOMPRESS_ZLIB => inflate(&bytes, size),
            ELFCOMPRESS_ZSTD => zstd::bulk::decompress(&bytes, size),
            _ => Err(io::Error::other("unknown compression method")),
        }
    }

    /// The ELF file in `.gnu_debugdata`, which holds the function symbols that `.dynsym` lacks.
    pub(crate) fn mini_debug_info(&self) -> Result<Option<Elf>, Error> {
        let Some(packed) = self.section(".gnu_debugdata").and_then(|section| self.stored(section))
        else {
            return Ok(None);
        };
        let cap = unpacking_cap(self.bytes.len() as u64).min(MAX_MINI_DEBUG_INFO_BYTES);
        let bytes = unpack_xz(&packed, cap).map_err(|cause| {
            Error::malformed(&self.path, format!("cannot unpack .gnu_debugdata: {cause}"))
        })?;
        Elf::parse(bytes.into(), &self.path).map(Some)
    }
}

fn is_packed(section: &Section) -> bool {
    section.flags & u64::from(SHF_COMPRESSED) != 0 || section.name.starts_with(b".zdebug")
}

fn unpack_xz(packed: &[u8], cap: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if lzma_rust2::XzReader::new(packed, false).take(cap).read_to_end(&mut bytes)? as u64 == cap {
        return Err(io::Error::other(format!("it passes {cap} bytes")));
    }
    Ok(bytes)
}

fn inflate(packed: &[u8], size: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; size];
    let mut stream = flate2::Decompress::new(true);
    stream.decompress(packed, &mut bytes, flate2::FlushDecompress::Finish)?;
    if stream.total_out() == size as u64 {
        Ok(bytes)
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn mini_debug_info_past_its_cap_is_refused() {
        // 70,000 zeros.
        let packed =
            b"\xfd\x37\x7a\x58\x5a\x00\x00\x01\x69\x22\xde\x36\x02\x00\x21\x01\x0c\x00\x00\x00\
            \x8f\x98\x41\x9c\xe1\x11\x6f\x00\x4d\x5d\x00\x00\x6f\xfd\xff\xff\xa3\xb7\xff\x47\
            \x3e\x48\x15\x72\x39\x61\x51\xb8\x92\x28\xe6\xa3\x86\x07\xf9\xee\xe4\x1e\x82\xd3\
            \x2f\xc5\x3a\x3c\x01\x4b\xb1\x7e\xc9\x8a\x8a\x4d\x2f\xa3\x0d\xd9\x7f\xa6\xe3\x8c\
            \x23\x11\x53\xe0\x59\x18\xc5\x75\x8a\xe2\x77\xf8\xb6\x94\x7f\x0c\x6a\xc0\xde\x74\
            \x49\x64\xe2\x61\x8a\xb9\x26\x00\x00\x00\x00\x00\xdc\xc8\xa9\xa6\x00\x01\x65\xf0\
            \xa2\x04\x00\x00\x3b\x63\x33\x33\x3e\x30\x0d\x8b\x02\x00\x00\x00\x00\x01\x59\x5a";
        assert_eq!(
            super::unpack_xz(packed, 1 << 16).unwrap_err().to_string(),
            "it passes 65536 bytes"
        );
    }
}
