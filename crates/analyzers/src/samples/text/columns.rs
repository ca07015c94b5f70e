//! Finds a sample's address and symbol among the other columns that `perf script -F` can print.

use super::frames::split_module;

/// An address is padded to 16 digits, and has a space before it.
pub(super) const ADDRESS_WIDTH: usize = 17;
/// The other hexadecimal columns have no such space.
const COLUMN_WIDTH: usize = ADDRESS_WIDTH - 1;

/// An address, and `symbol+0x10 (module)` or as much of it as was printed.
pub(super) type Place<'a> = (u64, &'a [u8]);

/// Splits off the first word.
pub(super) fn word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()))
}

pub(super) fn decimal(digits: &[u8]) -> Option<u64> {
    digits.first().filter(|first| first.is_ascii_digit())?;
    str::from_utf8(digits).ok()?.parse().ok()
}

fn hexadecimal(digits: &[u8]) -> Option<u64> {
    digits.first().filter(|first| first.is_ascii_hexdigit())?;
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// The address of `address symbol+0x10 (module)`, and what follows it.
pub(super) fn split_address(line: &[u8]) -> Option<Place<'_>> {
    let (address, rest) = word(line);
    Some((hexadecimal(address)?, rest.trim_ascii()))
}

/// Each hexadecimal word, with its width and what follows it.
fn numbers(mut text: &[u8]) -> impl Iterator<Item = (u64, usize, &[u8])> {
    let words = std::iter::from_fn(move || {
        let (next, after) = word(text);
        let width = std::mem::replace(&mut text, after).len() - after.len();
        (!next.is_empty()).then_some((next, width, after))
    });
    words.filter_map(|(word, width, after)| Some((hexadecimal(word)?, width, after)))
}

pub(super) fn starts_with_address(text: &[u8]) -> bool {
    let (first, after) = word(text);
    text.len() - after.len() >= ADDRESS_WIDTH && hexadecimal(first).is_some()
}

/// Splits off a first word that is padded as the data address, data source and weight are. A task's name is too.
pub(super) fn split_first_column(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (first, after) = word(line);
    (line.len() - after.len() == COLUMN_WIDTH && hexadecimal(first).is_some())
        .then_some((first, after))
}

/// Whether `rest` goes on with a column and no space before it, as it does after another column and never after a name.
pub(super) fn goes_on_without_space(rest: &[u8]) -> bool {
    rest.starts_with(b" |") || split_first_column(rest).is_some()
}

/// The place among what follows a heading's fields.
///
/// The data address, data source and weight come first, and have no space of their own before them. So only the
/// first of them, after the space that ends the heading, is as wide as the address, which there is wider still.
pub(super) fn padded_place(rest: &[u8], is_line_start: bool) -> Option<Place<'_>> {
    let is_address = |&(_, width, after): &(u64, usize, &[u8])| {
        let is_first = width + after.len() == rest.len() && !is_line_start;
        width >= ADDRESS_WIDTH + usize::from(is_first)
    };
    let (first, _, after) = numbers(rest).find(is_address)?;
    let after = without_trailers(after);
    let last = numbers(after).filter(|&(_, width, _)| width >= ADDRESS_WIDTH).last();
    let (address, text) = last.map_or((first, after), |(address, _, text)| (address, text));
    Some((address, text.trim_ascii()))
}

/// Cuts off what is printed after a sample's place: registers, branches, the instruction, the physical address and
/// the page sizes. After a stack they have a line of their own.
pub(super) fn without_trailers(text: &[u8]) -> &[u8] {
    let marks = [" ABI:", " ilen: ", " insn: ", "\t"];
    let marks = marks.iter().filter_map(|mark| memchr::memmem::find(text, mark.as_bytes()));
    let mut text = &text[..marks.chain(first_branch(text)).min().unwrap_or(text.len())];
    for _ in ["data_page_size", "code_page_size"] {
        match split_last_word(text) {
            (before, b"N/A") => text = before,
            (before, [size @ .., b'B' | b'K' | b'M' | b'G']) if decimal(size).is_some() => {
                text = before
            }
            _ => break,
        }
    }
    let (before, last) = split_last_word(text);
    let before = before.trim_ascii_end();
    let is_physical = text.len() - before.len() == COLUMN_WIDTH && hexadecimal(last).is_some();
    if is_physical { before } else { text }
}

/// Splits at the last space, which goes.
fn split_last_word(text: &[u8]) -> (&[u8], &[u8]) {
    memchr::memrchr(b' ', text).map_or((text, &[]), |space| (&text[..space], &text[space + 1..]))
}

/// Where the first ` from/to/P/-/-/cycles` begins. Each of the two ends may have its module after it.
fn first_branch(text: &[u8]) -> Option<usize> {
    let is_flags =
        |part: &[u8]| matches!(part, [b'/', b'X' | b'-', b'/', b'A' | b'-', b'/', b'0'..=b'9']);
    let back_to = |mark: u8, end: usize| {
        let part = &text[..end];
        let module = part.ends_with(b")").then(|| memchr::memrchr(b'(', part)).flatten();
        memchr::memrchr(mark, part[..module.unwrap_or(end)].trim_ascii_end())
    };
    let prediction = memchr::memrchr(b'/', &text[..text.windows(6).position(is_flags)?])?;
    back_to(b' ', back_to(b'/', prediction)?)
}

/// What `-F +srcline` prints under a frame.
pub(super) struct SourceLine<'a> {
    /// Empty, with line 0, if it is not known.
    pub(super) file: &'a [u8],
    pub(super) line: u32,
    /// The frame's own line does not say so then.
    pub(super) is_inlined: bool,
}

impl<'a> SourceLine<'a> {
    /// Reads `  file.c:12`, or `  module[address]`.
    pub(super) fn parse(line: &'a [u8]) -> Option<Self> {
        let whole = without_trailers(line).strip_prefix(b"  ")?.trim_ascii_end();
        let place = whole.strip_suffix(b" (inlined)").unwrap_or(whole);
        let unknown = Self { file: b"", line: 0, is_inlined: place.len() < whole.len() };
        if place.first()?.is_ascii_whitespace() || split_module(place).is_some() {
            return None;
        } else if let Some(open) = place.strip_suffix(b"]") {
            let (module, address) = open.split_at(memchr::memrchr(b'[', open)?);
            return hexadecimal(&address[1..]).filter(|_| !module.ends_with(b" ")).map(|_| unknown);
        }
        let colon = memchr::memrchr(b':', place)?;
        match decimal(&place[colon + 1..])?.try_into().ok()? {
            0 => Some(unknown),
            line => Some(Self { file: &place[..colon], line, ..unknown }),
        }
    }
}

/// Whether it is a line of the program, which `-F +srccode` prints as `|12      text`.
pub(super) fn is_source_code(line: &[u8]) -> bool {
    line.strip_prefix(b"|").is_some_and(|rest| decimal(word(rest).0).is_some())
}
