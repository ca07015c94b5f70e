//! Chooses a column's Parquet type from the values it held, and buffers one row group of it.

use std::sync::Arc;

use parquet::basic::{ConvertedType, Repetition, Type as Physical};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::writer::SerializedColumnWriter;
use parquet::schema::types::Type;

use super::spool::take_sized;

/// The kind of one value, or of a column as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    Null,
    Bool,
    /// An integer that fits both signed and unsigned 64 bits.
    Small,
    Negative,
    /// An integer that needs unsigned 64 bits.
    Large,
    Float,
    Text,
    Json,
    Stack,
}

impl Tag {
    pub(super) const ALL: [Tag; 9] = {
        use Tag::*;
        [Null, Bool, Small, Negative, Large, Float, Text, Json, Stack]
    };
}

pub(super) struct Column {
    pub(super) name: String,
    kind: Tag,
    rows: usize,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    numbers: Vec<i64>,
    floats: Vec<f64>,
    texts: Vec<ByteArray>,
}

impl Column {
    pub(super) fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            kind: Tag::Null,
            rows: 0,
            definitions: Vec::new(),
            repetitions: Vec::new(),
            numbers: Vec::new(),
            floats: Vec::new(),
            texts: Vec::new(),
        }
    }

    /// Widens the type to hold this kind of value too. Text holds anything.
    pub(super) fn saw(&mut self, tag: Tag) {
        use Tag::*;
        self.kind = match (self.kind, tag) {
            (kind, Null) | (Null, kind) => kind,
            (kind, tag) if kind == tag => kind,
            (Small, kind @ (Negative | Large | Float))
            | (kind @ (Negative | Large | Float), Small) => kind,
            (Float, Negative | Large) | (Negative | Large, Float) => Float,
            _ => Text,
        };
    }

    pub(super) fn schema(&self) -> Result<Arc<Type>> {
        let primitive = |name, physical, converted, repetition| {
            let builder = Type::primitive_type_builder(name, physical).with_repetition(repetition);
            builder.with_converted_type(converted).build().map(Arc::new)
        };
        let (physical, converted) = match self.kind {
            Tag::Bool => (Physical::BOOLEAN, ConvertedType::NONE),
            Tag::Null | Tag::Small | Tag::Negative => (Physical::INT64, ConvertedType::NONE),
            Tag::Large => (Physical::INT64, ConvertedType::UINT_64),
            Tag::Float => (Physical::DOUBLE, ConvertedType::NONE),
            Tag::Text => (Physical::BYTE_ARRAY, ConvertedType::UTF8),
            Tag::Json => (Physical::BYTE_ARRAY, ConvertedType::JSON),
            Tag::Stack => {
                let element = primitive(
                    "element",
                    Physical::BYTE_ARRAY,
                    ConvertedType::UTF8,
                    Repetition::REQUIRED,
                )?;
                let list = Type::group_type_builder("list").with_repetition(Repetition::REPEATED);
                return Type::group_type_builder(&self.name)
                    .with_repetition(Repetition::OPTIONAL)
                    .with_converted_type(ConvertedType::LIST)
                    .with_fields(vec![Arc::new(list.with_fields(vec![element]).build()?)])
                    .build()
                    .map(Arc::new);
            }
        };
        primitive(&self.name, physical, converted, Repetition::OPTIONAL)
    }

    fn level(&mut self, definition: i16, repetition: i16) {
        self.definitions.push(definition);
        self.repetitions.push(repetition);
    }

    fn nulls_until(&mut self, row: usize) {
        (self.rows..row).for_each(|_| self.level(0, 0));
        self.rows = row;
    }

    /// Sets the value in a row of the group. Rows that were passed over are null.
    pub(super) fn push(&mut self, row: usize, tag: Tag, mut value: &[u8]) {
        if tag == Tag::Null || row < self.rows {
            return;
        }
        self.nulls_until(row);
        self.rows += 1;
        if self.kind == Tag::Stack && !value.is_empty() {
            let mut repetition = 0;
            while let Some(name) = take_sized(&mut value) {
                self.level(2, std::mem::replace(&mut repetition, 1));
                self.texts.push(name.to_vec().into());
            }
            return;
        }
        self.level(1, 0);
        let bits = value.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        match (self.kind, tag) {
            (Tag::Stack, _) => {}
            (Tag::Float, Tag::Float) => self.floats.push(f64::from_bits(bits)),
            (Tag::Float, Tag::Negative) => self.floats.push(bits as i64 as f64),
            (Tag::Float, _) => self.floats.push(bits as f64),
            (Tag::Text | Tag::Json, _) => self.texts.push(as_text(tag, bits, value).into()),
            _ => self.numbers.push(bits as i64),
        }
    }

    pub(super) fn write(
        &mut self,
        rows: usize,
        chunk: &mut SerializedColumnWriter<'_>,
    ) -> Result<()> {
        self.nulls_until(rows);
        let levels = Some(&self.definitions[..]);
        match self.kind {
            Tag::Bool => {
                let values: Vec<_> = self.numbers.iter().map(|&number| number != 0).collect();
                chunk.typed::<BoolType>().write_batch(&values, levels, None)
            }
            Tag::Float => chunk.typed::<DoubleType>().write_batch(&self.floats, levels, None),
            Tag::Text | Tag::Json | Tag::Stack => {
                let repetitions = (self.kind == Tag::Stack).then_some(&self.repetitions[..]);
                chunk.typed::<ByteArrayType>().write_batch(&self.texts, levels, repetitions)
            }
            _ => chunk.typed::<Int64Type>().write_batch(&self.numbers, levels, None),
        }?;
        *self = Self { kind: self.kind, ..Self::new(&self.name) };
        Ok(())
    }
}

fn as_text(tag: Tag, bits: u64, mut value: &[u8]) -> Vec<u8> {
    match tag {
        Tag::Bool => (bits != 0).to_string().into(),
        Tag::Small | Tag::Large => bits.to_string().into(),
        Tag::Negative => (bits as i64).to_string().into(),
        Tag::Float => f64::from_bits(bits).to_string().into(),
        Tag::Stack => std::iter::from_fn(|| take_sized(&mut value)).collect::<Vec<_>>().join(&b';'),
        Tag::Null | Tag::Text | Tag::Json => value.to_vec(),
    }
}
