//! Keeps hostile bytes from being anything but text.

use super::number::HEX_DIGITS;

/// Whether every byte is printable ASCII and none is `special`. It has no early exit, so that it
/// compiles to vector instructions.
#[inline]
fn is_plain(text: &[u8], special: impl Fn(u8) -> bool) -> bool {
    !text.iter().fold(false, |found, &byte| found | (byte.wrapping_sub(b' ') > 94) | special(byte))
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
pub(crate) fn terminal(out: &mut Vec<u8>, text: &[u8]) {
    if is_plain(text, |_| false) { out.extend_from_slice(text) } else { terminal_slowly(out, text) }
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
    if !is_plain(&out[start..], |_| false) {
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
pub(crate) fn json(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    if is_plain(text, |byte| (byte == b'"') | (byte == b'\\')) {
        out.extend_from_slice(text);
    } else {
        json_slowly(out, text);
    }
    out.push(b'"');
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
