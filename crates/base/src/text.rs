//! Text files as editors and shells save them.

use std::io::{self, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// What a reader holds, without its byte-order mark, and as UTF-8 if that mark says UTF-16. Any other bytes
/// pass unchanged, since the names in a trace need not be text.
#[derive(Debug)]
pub struct Decoded<R>(DecodeReaderBytes<R, Vec<u8>>);

impl<R: Read> Decoded<R> {
    /// Wraps `reader`.
    pub fn new(reader: R) -> Self {
        Self(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader))
    }
}

impl<R: Read> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}
