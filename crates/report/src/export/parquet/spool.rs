//! Keeps a table's rows on disk until the end, because a column's type is known only then: an SQL
//! query may give a number in one row and text in the next.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use perfscope_base::files::Place;

use super::column::{Column, Tag};
use crate::export::pending_file::PendingFile;
use crate::model::Cell;
use crate::render::json;

/// A row group is written once it has this many bytes of rows, which bounds memory.
const GROUP_BYTES: usize = 16 << 20;

/// On disk, a row is its length and its values. A value is its column, tag, length and bytes.
pub(super) struct Spool {
    pub(super) table: String,
    columns: Vec<Column>,
    file: BufWriter<File>,
    rows: u64,
    row: Vec<u8>,
}

impl Spool {
    pub(super) fn new(table: &str, beside: &Path) -> io::Result<Self> {
        let file = BufWriter::with_capacity(1 << 16, Place::of(beside)?.scratch()?);
        Ok(Self { table: table.to_owned(), columns: Vec::new(), file, rows: 0, row: Vec::new() })
    }

    fn value(&mut self, name: &str, tag: Tag, fill: impl FnOnce(&mut Vec<u8>)) {
        let index =
            self.columns.iter().position(|column| column.name == name).unwrap_or_else(|| {
                self.columns.push(Column::new(name));
                self.columns.len() - 1
            });
        self.columns[index].saw(tag);
        self.row.extend((index as u32).to_le_bytes());
        self.row.push(tag as u8);
        sized(&mut self.row, fill);
    }

    pub(super) fn cell(&mut self, name: &str, cell: &Cell<'_>) {
        let (tag, bits) = match *cell {
            Cell::Null => (Tag::Null, 0),
            Cell::Bool(value) => (Tag::Bool, value.into()),
            Cell::Int(value) if value < 0 => (Tag::Negative, value as u64),
            Cell::Int(value) => (Tag::Small, value as u64),
            Cell::UInt(value) | Cell::Nanos(value) | Cell::Time(value) => {
                (if value >> 63 == 0 { Tag::Small } else { Tag::Large }, value)
            }
            Cell::Address(value) => (Tag::Large, value),
            Cell::Float(value) | Cell::Share(value) => (Tag::Float, value.to_bits()),
            Cell::Text(ref text) => return self.value(name, Tag::Text, |out| utf8(out, text)),
            Cell::Stack(ref names) => {
                return self.stack(name, |add| names.iter().for_each(|name| add(name)));
            }
            Cell::List(_) | Cell::Object(_) => {
                return self.json(name, |out| json::value(out, cell));
            }
        };
        self.value(name, tag, |out| out.extend(bits.to_le_bytes()));
    }

    pub(super) fn json(&mut self, name: &str, fill: impl FnOnce(&mut Vec<u8>)) {
        self.value(name, Tag::Json, fill);
    }

    pub(super) fn stack(&mut self, name: &str, names: impl FnOnce(&mut dyn FnMut(&[u8]))) {
        self.value(name, Tag::Stack, |out| names(&mut |name| sized(out, |out| utf8(out, name))));
    }

    pub(super) fn end_row(&mut self) -> io::Result<()> {
        self.rows += 1;
        self.file.write_all(&(self.row.len() as u32).to_le_bytes())?;
        self.file.write_all(&self.row)?;
        self.row.clear();
        Ok(())
    }

    pub(super) fn write(mut self, out: &mut PendingFile) -> io::Result<()> {
        let mut file = self.file.into_inner()?;
        file.rewind()?;
        let mut file = BufReader::with_capacity(1 << 16, file);
        let fields = self.columns.iter().map(Column::schema).collect::<Result<_, _>>()?;
        let schema = Type::group_type_builder("row").with_fields(fields).build()?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let mut writer = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;
        while self.rows > 0 {
            let (mut bytes, mut rows) = (0, 0);
            while bytes < GROUP_BYTES && self.rows > 0 {
                let mut length = [0; 4];
                file.read_exact(&mut length)?;
                self.row.resize(u32::from_le_bytes(length) as usize, 0);
                file.read_exact(&mut self.row)?;
                let mut rest = &self.row[..];
                while let Some((&[a, b, c, d, tag], mut tail)) = rest.split_first_chunk() {
                    let Some(value) = take_sized(&mut tail) else { break };
                    let column = &mut self.columns[u32::from_le_bytes([a, b, c, d]) as usize];
                    column.push(rows, Tag::ALL[usize::from(tag)], value);
                    rest = tail;
                }
                (bytes, rows, self.rows) = (bytes + self.row.len(), rows + 1, self.rows - 1);
            }
            let mut group = writer.next_row_group()?;
            for column in &mut self.columns {
                if let Some(mut chunk) = group.next_column()? {
                    column.write(rows, &mut chunk)?;
                    chunk.close()?;
                }
            }
            group.close()?;
        }
        writer.close()?;
        Ok(())
    }
}

fn sized(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 4]);
    fill(out);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

pub(super) fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    Some(value)
}

/// Parquet's strings must be UTF-8. Other bytes become `\xNN`, as in JSON.
fn utf8(out: &mut Vec<u8>, text: &[u8]) {
    for chunk in text.utf8_chunks() {
        out.extend_from_slice(chunk.valid().as_bytes());
        out.extend(chunk.invalid().escape_ascii());
    }
}
