//! The lines of `/proc/kallsyms`: `ADDRESS TYPE NAME`, then perhaps a tab and `[MODULE]`.
//!
//! ```
//! let text = b"ffffffffc0a09bc0 t work\t[ext4]\n";
//! let work = perfscope_base::kallsyms::named(text, "work").next().ok_or("no such symbol")?;
//! assert_eq!((work.address, work.module), (0xffff_ffff_c0a0_9bc0, Some(&b"[ext4]"[..])));
//! # Ok::<(), &str>(())
//! ```

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;

/// Where the running kernel lists its symbols.
pub const PATH: &str = "/proc/kallsyms";

/// One line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Symbol<'a> {
    /// 0 without the privilege to see it.
    pub address: u64,
    /// The letter that `nm` gives it.
    pub kind: u8,
    /// Its name.
    pub name: &'a [u8],
    /// With its brackets. The kernel's image has none.
    pub module: Option<&'a [u8]>,
}

impl<'a> Symbol<'a> {
    #[inline]
    fn parse(line: &'a [u8]) -> Option<Self> {
        Self::usual(line).or_else(|| Self::any(line))
    }

    /// A line of a 64-bit kernel's image, as most are.
    #[inline]
    fn usual(line: &'a [u8]) -> Option<Self> {
        let (digits, rest) = line.split_first_chunk::<16>()?;
        let &[b' ', kind @ b'A'..=b'z', b' ', ref name @ ..] = rest else { return None };
        let is_hex = |digit: u8| digit.is_ascii_digit() | matches!(digit, b'a'..=b'f');
        let is_usual = digits.iter().fold(true, |all, &digit| all & is_hex(digit))
            && !name.is_empty()
            && memchr::memchr3(b' ', b'\t', b'\r', name).is_none();
        let add = |sum: u64, &digit: &u8| sum << 4 | u64::from((digit & 15) + 9 * (digit >> 6));
        is_usual.then(|| Self { address: digits.iter().fold(0, add), kind, name, module: None })
    }

    fn any(line: &'a [u8]) -> Option<Self> {
        let mut fields = split_at_all(line, memchr::memchr3_iter(b' ', b'\t', b'\r', line))
            .filter(|field| !field.is_empty());
        let address = u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok()?;
        Some(Self { address, kind: fields.next()?[0], name: fields.next()?, module: fields.next() })
    }

    /// Whether it is code.
    pub fn is_function(&self) -> bool {
        matches!(self.kind, b't' | b'T' | b'w' | b'W')
    }

    /// Whether it can name an address. Hidden and absolute symbols cannot, nor can Arm's `$x` markers.
    #[inline]
    pub fn is_place(&self) -> bool {
        self.address != 0
            && !matches!(self.kind, b'a' | b'A' | b'U')
            && !self.name.starts_with(b"$")
    }
}

/// The whole list of the running kernel.
pub fn read() -> io::Result<Vec<u8>> {
    // The file gives no size, and room that is not used costs nothing.
    let mut text = Vec::with_capacity(16 << 20);
    File::open(PATH)?.read_to_end(&mut text)?;
    text.shrink_to_fit();
    Ok(text)
}

/// Reads the running kernel's list only until `pick` takes a symbol. The whole of it takes tens of milliseconds.
pub fn find_map<T>(mut pick: impl FnMut(Symbol<'_>) -> Option<T>) -> io::Result<Option<T>> {
    let mut lines = BufReader::new(File::open(PATH)?).split(b'\n').map_while(Result::ok);
    Ok(lines.find_map(|line| pick(Symbol::parse(&line)?)))
}

/// The symbols in a list.
pub fn symbols(text: &[u8]) -> impl Iterator<Item = Symbol<'_>> {
    split_at_all(text, memchr::memchr_iter(b'\n', text)).filter_map(Symbol::parse)
}

/// Those of one name, which static symbols can share.
pub fn named<'a>(text: &'a [u8], name: &str) -> impl Iterator<Item = Symbol<'a>> {
    let found = memchr::memmem::find_iter(text, &format!(" {name}")).into_owned();
    let line_start = |at| memchr::memrchr(b'\n', &text[..at]).map_or(0, |end| end + 1);
    found
        .filter_map(move |at| symbols(&text[line_start(at)..]).next())
        .filter(move |symbol| symbol.name == name.as_bytes())
}

/// Where in `text` a name or module of one of its [`symbols`] stands, for an index that borrows nothing.
#[inline]
pub fn span(text: &[u8], part: &[u8]) -> Range<u32> {
    let start = (part.as_ptr().addr() - text.as_ptr().addr()) as u32;
    start..start + part.len() as u32
}

/// The pieces between the bytes at `places`.
fn split_at_all(text: &[u8], places: impl Iterator<Item = usize>) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    places.chain([text.len()]).map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_way_reads_a_line_as_the_long_way_does() {
        let line = b"ffffffff81a09bc0 T do_syscall_64";
        let (address, name) = (0xffff_ffff_81a0_9bc0, &b"do_syscall_64"[..]);
        assert_eq!(Symbol::usual(line), Some(Symbol { address, kind: b'T', name, module: None }));
        assert_eq!(Symbol::usual(line), Symbol::any(line));
        assert_eq!(Symbol::usual(b"ffffffffc0a09bc0 t work\t[ext4]"), None);
        assert_eq!(Symbol::usual(b"ffffffff81a09bcg T work"), None);
    }

    #[test]
    fn a_name_is_found_whole_and_wherever_it_is_defined() {
        let text = b"10 t work\n20 t worker\n30 t work\t[ext4]";
        assert_eq!(named(text, "work").map(|found| found.address).collect::<Vec<_>>(), [16, 48]);
    }
}
