//! Keeps hostile bytes from being anything but text.

use super::number::HEX_DIGITS;

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// Whether every byte is printable ASCII and none is `special`. Most text is a short name, so it
/// looks at eight bytes at a time, and the last word overlaps the one before.
#[inline]
pub(super) fn is_plain<const N: usize>(text: &[u8], special: [u8; N]) -> bool {
    // A byte's top bit ends up set if it is below the space, above the tilde, or special.
    let flags = |word: u64| {
        let outside = word | word.wrapping_sub(EACH_BYTE * 0x20) | word.wrapping_add(EACH_BYTE);
        let equal = |byte: u8| (word ^ (EACH_BYTE * u64::from(byte))).wrapping_sub(EACH_BYTE);
        special.iter().fold(outside, |flags, &byte| flags | equal(byte))
    };
    let found = if let Some(&last) = text.last_chunk() {
        let words = text.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        words.fold(flags(u64::from_le_bytes(last)), |found, word| found | flags(word))
    } else if let (Some(&first), Some(&last)) = (text.first_chunk(), text.last_chunk()) {
        flags(u64::from(u32::from_le_bytes(first)) << 32 | u64::from(u32::from_le_bytes(last)))
    } else {
        flags(text.iter().fold(EACH_BYTE * 0x61, |word, &byte| word << 8 | u64::from(byte)))
    };
    found & (EACH_BYTE * 0x80) == 0
}

/// Appends `text` between two constants. Short text is moved in two pieces of fixed size, which
/// takes half the time of a call to `memcpy`.
#[inline(always)]
pub(super) fn enclose(out: &mut Vec<u8>, before: &[u8], text: &[u8], after: &[u8]) {
    #[inline(always)]
    fn ends<const N: usize>(to: &mut [u8], text: &[u8]) {
        to[..N].copy_from_slice(&text[..N]);
        to[text.len() - N..text.len()].copy_from_slice(&text[text.len() - N..]);
    }
    let (start, length) = (out.len(), text.len());
    if length > 32 {
        return [before, text, after].iter().for_each(|part| out.extend_from_slice(part));
    }
    out.extend_from_slice(&[0; 48]);
    let room = &mut out[start..start + 48];
    room[..before.len()].copy_from_slice(before);
    let room = &mut room[before.len()..];
    match length {
        16.. => ends::<16>(room, text),
        8.. => ends::<8>(room, text),
        4.. => ends::<4>(room, text),
        2.. => ends::<2>(room, text),
        1 => room[0] = text[0],
        0 => {}
    }
    room[length..length + after.len()].copy_from_slice(after);
    out.truncate(start + before.len() + length + after.len());
}

/// Characters that move the cursor, reorder or break the line, or are not allowed in XML.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

fn hex_byte(out: &mut Vec<u8>, prefix: &[u8], byte: u8) {
    out.extend_from_slice(prefix);
    out.extend([byte >> 4, byte & 15].map(|digit| HEX_DIGITS[usize::from(digit)]));
}

fn push_char(out: &mut Vec<u8>, c: char) {
    out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
}

/// Appends text as one line of UTF-8, with `\n`, `\t` or `\xNN` for what a terminal would act on.
#[inline]
pub fn terminal(out: &mut Vec<u8>, text: &[u8]) {
    if is_plain(text, []) { out.extend_from_slice(text) } else { terminal_slowly(out, text) }
}

#[cold]
fn terminal_slowly(out: &mut Vec<u8>, text: &[u8]) {
    for chunk in text.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\n' => out.extend_from_slice(b"\\n"),
                '\t' => out.extend_from_slice(b"\\t"),
                c if is_active(c) => {
                    c.encode_utf8(&mut [0; 4]).bytes().for_each(|b| hex_byte(out, b"\\x", b));
                }
                c => push_char(out, c),
            }
        }
        chunk.invalid().iter().for_each(|&byte| hex_byte(out, b"\\x", byte));
    }
}

/// Does what [`terminal`] does to the bytes of `out` from `start` on.
#[inline]
pub(super) fn terminal_in_place(out: &mut Vec<u8>, start: usize) {
    if !is_plain(&out[start..], []) {
        let end = out.len();
        // The escaped copy grows behind the raw one, piece by piece, so no buffer is allocated.
        let mut at = start;
        while at < end {
            let mut piece = [0; 256];
            let mut length = piece.len().min(end - at);
            // Stop before a character that the piece would cut.
            for _ in 0..3 {
                length -= usize::from(at + length < end && out[at + length] & 0xc0 == 0x80);
            }
            if at + length < end && out[at + length] & 0xc0 == 0x80 {
                length += 3;
            }
            piece[..length].copy_from_slice(&out[at..at + length]);
            terminal_slowly(out, &piece[..length]);
            at += length;
        }
        out.drain(start..end);
    }
}

/// Appends a JSON string. A byte that is not UTF-8 becomes the four characters `\xNN`, so that
/// different names stay different.
#[inline]
pub fn json(out: &mut Vec<u8>, text: &[u8]) {
    json_then(out, text, b"\"");
}

/// Like [`json`], with `end` in place of the closing quote.
#[inline(always)]
pub(super) fn json_then(out: &mut Vec<u8>, text: &[u8], end: &[u8]) {
    if is_plain(text, *b"\"\\") {
        enclose(out, b"\"", text, end);
    } else {
        out.push(b'"');
        json_slowly(out, text);
        out.extend_from_slice(end);
    }
}

#[cold]
fn json_slowly(out: &mut Vec<u8>, text: &[u8]) {
    for chunk in text.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\\' => out.extend([b'\\', c as u8]),
                '\n' => out.extend_from_slice(b"\\n"),
                c if is_active(c) => {
                    hex_byte(out, b"\\u", (u32::from(c) >> 8) as u8);
                    hex_byte(out, b"", c as u8);
                }
                c => push_char(out, c),
            }
        }
        chunk.invalid().iter().for_each(|&byte| hex_byte(out, b"\\\\x", byte));
    }
}

/// How many terminal cells escaped text takes.
#[inline]
pub(crate) fn width(escaped: &[u8]) -> usize {
    if escaped.is_ascii() {
        return escaped.len();
    }
    std::str::from_utf8(escaped).map_or(escaped.len(), unicode_width::UnicodeWidthStr::width)
}
