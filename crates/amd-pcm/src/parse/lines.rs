//! From chunks of bytes to lines of text, whatever the encoding and line ends.

/// A time series of 768 cores and every metric group has rows of about 3 MB.
pub(super) const MAX_LINE: usize = 8 << 20;

pub(super) struct Lines {
    /// It reads UTF-16 where a byte-order mark says so.
    decoder: encoding_rs::Decoder,
    line: Vec<u8>,
    too_long: bool,
    after_return: bool,
}

impl Default for Lines {
    fn default() -> Self {
        let decoder = encoding_rs::UTF_8.new_decoder();
        Self { decoder, line: Vec::new(), too_long: false, after_return: false }
    }
}

impl std::fmt::Debug for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lines").finish_non_exhaustive()
    }
}

impl Lines {
    /// Gives each line that `bytes` completes, or `None` for one past [`MAX_LINE`].
    pub(super) fn push(&mut self, mut bytes: &[u8], each: &mut dyn FnMut(Option<&str>)) {
        let mut text = [0; 1024];
        while !bytes.is_empty() {
            let (_, read, written, _) = self.decoder.decode_to_utf8(bytes, &mut text, false);
            text[..written].iter().for_each(|&byte| self.byte(byte, each));
            bytes = &bytes[read..];
        }
    }

    /// Whether a line has begun and not ended.
    pub(super) fn is_partial(&self) -> bool {
        !self.line.is_empty() || self.too_long
    }

    /// Ends the line in hand, and gives it.
    pub(super) fn end_line(&mut self, each: &mut dyn FnMut(Option<&str>)) {
        let text = String::from_utf8_lossy(&self.line);
        each((!self.too_long).then_some(text.trim_start_matches('\u{feff}')));
        self.line.clear();
        self.too_long = false;
    }

    fn byte(&mut self, byte: u8, each: &mut dyn FnMut(Option<&str>)) {
        let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
        match byte {
            b'\n' if after_return => {}
            b'\n' | b'\r' => self.end_line(each),
            _ if self.line.len() == MAX_LINE => self.too_long = true,
            _ => self.line.push(byte),
        }
    }
}
