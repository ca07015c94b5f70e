//! The kernel's memory as lines of text, or as the table `memory`.

use perfscope_core::{Error, Notice, Result};

use super::KernelMemory;
use crate::render::printable;
use crate::report::{Cell, Column, Table};
use crate::{Output, row};

const LINE_BYTES: usize = 16;
const LONGEST_STRING: u64 = 4096;

impl KernelMemory {
    /// Prints the text at `address`, up to its NUL or `limit` bytes.
    pub fn print_string(
        &mut self,
        address: u64,
        limit: Option<u64>,
        output: &mut dyn Output,
    ) -> Result<()> {
        let (mut text, mut byte) = (Vec::new(), [0]);
        for offset in 0..limit.unwrap_or(LONGEST_STRING) {
            self.read(address.wrapping_add(offset), &mut byte)?;
            if byte == [0] {
                break;
            }
            text.extend(byte);
        }
        if limit.is_none() && text.len() as u64 == LONGEST_STRING {
            let text =
                format!("there is no NUL within {LONGEST_STRING} bytes; give a COUNT to read on");
            output.notice(&Notice::new("text_cut", text));
        }
        output.line(format!("{address:016x}: {}", printable(&text)).as_bytes())?;
        let schema = Table::new("memory").with_columns(["address", "text"].map(Column::detail));
        output.row(&schema.hidden_in_text(), &row![Cell::Address(address), text])
    }

    /// Prints `count` numbers of 1, 2, 4 or 8 bytes.
    pub fn print_items(
        &mut self,
        mut address: u64,
        size: usize,
        count: u64,
        output: &mut dyn Output,
    ) -> Result<()> {
        if ![1, 2, 4, 8].contains(&size) {
            return Err(Error::usage("a number has 1, 2, 4 or 8 bytes"));
        }
        let value = |item: &[u8]| match *item {
            [a] => a.into(),
            [a, b] => u16::from_ne_bytes([a, b]).into(),
            [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
            _ => item.try_into().map_or(0, u64::from_ne_bytes),
        };
        let schema = Table::new("memory")
            .with_columns(["address", "value", "hex"].map(Column::detail))
            .hidden_in_text();
        let mut left = count.saturating_mul(size as u64);
        while left > 0 {
            let line = &mut [0; LINE_BYTES][..left.min(LINE_BYTES as u64) as usize];
            self.read(address, line)?;
            left -= line.len() as u64;
            let mut text = format!("{address:016x}:");
            for value in line.chunks(size).map(value) {
                text += &format!(" {value:0width$x}", width = 2 * size);
                output.row(&schema, &row![Cell::Address(address), value, Cell::Address(value)])?;
                address = address.wrapping_add(size as u64);
            }
            output.line(text.as_bytes())?;
        }
        Ok(())
    }
}
