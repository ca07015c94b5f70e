//! Lines of text, whatever their ends and encoding.

use std::io::{self, Read};

use perfscope_base::text::Decoded;

/// A folded stack of a thousand long C++ names fits.
pub(super) const MAX_LINE_BYTES: usize = 16 << 20;
const CHUNK_BYTES: u64 = 1 << 16;

pub(super) struct Lines<R> {
    reader: Decoded<R>,
    text: Vec<u8>,
    start: usize,
    /// How far `text` is known to hold no line end.
    searched: usize,
    after_return: bool,
    ended: bool,
}

impl<R: Read> Lines<R> {
    pub(super) fn new(reader: R) -> Self {
        Self {
            reader: Decoded::new(reader),
            text: Vec::new(),
            start: 0,
            searched: 0,
            after_return: false,
            ended: false,
        }
    }

    /// The next line without its end, which is LF, CR LF or CR, and whether it had one.
    pub(super) fn next(&mut self) -> io::Result<Option<(&[u8], bool)>> {
        loop {
            let Some(found) = memchr::memchr2(b'\n', b'\r', &self.text[self.searched..]) else {
                self.searched = self.text.len();
                if self.ended {
                    let start = std::mem::replace(&mut self.start, self.searched);
                    return Ok((start < self.searched).then(|| (&self.text[start..], false)));
                }
                self.fill()?;
                continue;
            };
            let (start, end) = (self.start, self.searched + found);
            (self.start, self.searched) = (end + 1, end + 1);
            let follows_return = std::mem::replace(&mut self.after_return, self.text[end] == b'\r');
            // The LF of a CR LF ends nothing more.
            if !(follows_return && start == end && self.text[end] == b'\n') {
                return Ok(Some((&self.text[start..end], true)));
            }
        }
    }

    fn fill(&mut self) -> io::Result<()> {
        self.text.drain(..self.start);
        (self.searched, self.start) = (self.searched - self.start, 0);
        if self.text.len() > MAX_LINE_BYTES {
            return Err(io::Error::other(format!(
                "it is longer than {} MiB",
                MAX_LINE_BYTES >> 20
            )));
        }
        self.ended = self.reader.by_ref().take(CHUNK_BYTES).read_to_end(&mut self.text)? == 0;
        Ok(())
    }
}
