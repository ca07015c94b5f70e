//! Just enough of protobuf's wire format to write pprof and Perfetto files.
//!
//! Generated types would own their strings and lists, which means allocations for every event.

use crate::render::escape;

#[derive(Debug, Default)]
pub(super) struct Message(pub(super) Vec<u8>);

impl Message {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    /// Any integer, boolean or enumeration. A negative number is given in two's complement.
    pub(super) fn number(&mut self, field: u64, value: impl Into<u64>) -> &mut Self {
        self.varint(field << 3);
        self.varint(value.into());
        self
    }

    pub(super) fn double(&mut self, field: u64, value: f64) -> &mut Self {
        self.varint(field << 3 | 1);
        self.0.extend(value.to_le_bytes());
        self
    }

    /// A string, escaped, since readers refuse one that is not UTF-8 and print the rest raw.
    pub(super) fn text(&mut self, field: u64, text: impl AsRef<[u8]>) -> &mut Self {
        self.nested(field, |inner| escape::terminal(&mut inner.0, text.as_ref()))
    }

    pub(super) fn packed(
        &mut self,
        field: u64,
        values: impl IntoIterator<Item = u64>,
    ) -> &mut Self {
        self.nested(field, |inner| values.into_iter().for_each(|value| inner.varint(value)))
    }

    pub(super) fn nested(&mut self, field: u64, fill: impl FnOnce(&mut Self)) -> &mut Self {
        self.varint(field << 3 | 2);
        let start = self.0.len();
        fill(self);
        let end = self.0.len();
        self.varint((end - start) as u64);
        let length_bytes = self.0.len() - end;
        self.0[start..].rotate_right(length_bytes);
        self
    }
}

/// Gives each distinct value a number, from 0, in order of first use.
#[derive(Debug)]
pub(super) struct Numbering<T> {
    numbers: rustc_hash::FxHashMap<T, usize>,
    pub(super) values: Vec<T>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { numbers: Default::default(), values: Vec::new() }
    }
}

impl<T: Clone + Eq + std::hash::Hash> Numbering<T> {
    pub(super) fn of(&mut self, value: T) -> u64 {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() - 1
        }) as u64
    }
}
