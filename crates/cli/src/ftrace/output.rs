//! Where results go.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::failure::Failure;

/// The file, or else stdout. Writes are not buffered.
pub(super) fn open(path: Option<&Path>) -> Result<Box<dyn Write>, Failure> {
    match path.filter(|&path| path != Path::new("-")) {
        Some(path) => match File::create(path) {
            Ok(file) => Ok(Box::new(file)),
            Err(cause) => Err(Failure::new(format!("cannot write {}: {cause}", path.display()))),
        },
        None => Ok(Box::new(io::stdout().lock())),
    }
}

/// Appends hostile text so that a terminal only shows it. With `multiline`, tabs and line breaks stay.
pub(super) fn push_printable(out: &mut Vec<u8>, text: &[u8], multiline: bool) {
    // With no early exit this compiles to vector instructions.
    let is_plain = |text: &[u8]| {
        !text.iter().fold(false, |found, byte| found | (byte.wrapping_sub(b' ') > 94))
    };
    if is_plain(text) {
        return out.extend_from_slice(text);
    }
    let is_kept = |byte: &u8| multiline && matches!(byte, b'\n' | b'\t');
    for piece in text.split_inclusive(is_kept) {
        let (piece, end) =
            piece.split_at(piece.len() - usize::from(piece.last().is_some_and(is_kept)));
        if is_plain(piece) {
            out.extend_from_slice(piece);
        } else {
            out.extend_from_slice(perfscope_analyzers::render::printable(piece).as_bytes());
        }
        out.extend_from_slice(end);
    }
}
