//! From chunks of bytes to lines of text, whatever the encoding and line ends.

/// A time series of 768 cores and every metric group has rows of about 3 MB.
pub(super) const MAX_LINE: usize = 8 << 20;

#[derive(Clone, Copy, Debug, Default)]
enum Encoding {
    #[default]
    Undecided,
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

#[derive(Debug, Default)]
pub(super) struct Lines {
    encoding: Encoding,
    half_unit: Option<u8>,
    high_surrogate: Option<u16>,
    line: Vec<u8>,
    too_long: bool,
    after_return: bool,
}

impl Lines {
    /// Gives each line that `bytes` completes, or `None` for one past [`MAX_LINE`].
    pub(super) fn push(&mut self, bytes: &[u8], each: &mut dyn FnMut(Option<&str>)) {
        for &byte in bytes {
            match (self.encoding, self.half_unit.take()) {
                (Encoding::Utf8, _) => self.byte(byte, each),
                (_, None) => self.half_unit = Some(byte),
                (Encoding::Utf16(unit), Some(first)) => self.unit(unit([first, byte]), each),
                (Encoding::Undecided, Some(first)) => {
                    // Reports begin with ASCII, so UTF-16 shows even without its mark.
                    self.encoding = match [first, byte] {
                        [0xff, 0xfe] | [1..0x80, 0] => Encoding::Utf16(u16::from_le_bytes),
                        [0xfe, 0xff] | [0, 1..0x80] => Encoding::Utf16(u16::from_be_bytes),
                        _ => Encoding::Utf8,
                    };
                    self.push(&[first, byte], each);
                }
            }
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

    fn unit(&mut self, unit: u16, each: &mut dyn FnMut(Option<&str>)) {
        let high = self.high_surrogate.take();
        if (0xd800..0xdc00).contains(&unit) {
            self.high_surrogate = Some(unit);
            return;
        }
        for character in char::decode_utf16(high.into_iter().chain([unit])) {
            let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
            character.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| self.byte(byte, each));
        }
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
