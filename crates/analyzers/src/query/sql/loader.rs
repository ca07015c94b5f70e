//! Gathers events and inserts them many rows to a statement, which SQLite does much faster.

use std::ops::Range;

use perfscope_core::Event;
use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{Connection, Result};

use super::schema::{Datum, Schema, quote};

/// SQLite looks each `?` up in a list while it compiles, so larger statements do not pay.
const VALUES_PER_STATEMENT: usize = 512;
const VALUES_PER_FLUSH: usize = 16 * VALUES_PER_STATEMENT;

#[derive(Clone, Debug)]
enum Held {
    Null,
    Integer(i64),
    Real(f64),
    Text(Range<usize>),
    Blob(Range<usize>),
}

/// The way into one table.
#[derive(Debug)]
pub(super) struct Loader {
    pub(super) schema: Schema,
    /// The table's name, with its database's.
    pub(super) path: String,
    rows_per_statement: usize,
    insert_many: String,
    insert_one: String,
    values: Vec<Held>,
    bytes: Vec<u8>,
    /// Roughly how much has been inserted.
    pub(super) inserted_bytes: u64,
}

impl Loader {
    /// Makes the table in the database `place`.
    pub(super) fn create(connection: &Connection, place: &str, schema: Schema) -> Result<Self> {
        connection.execute(&schema.definition(place), [])?;
        let path = format!("{place}.{}", quote(&schema.name));
        let row = format!("({})", vec!["?"; schema.columns.len()].join(","));
        let insert = |rows| format!("INSERT INTO {path} VALUES {}", vec![&row[..]; rows].join(","));
        let rows_per_statement = VALUES_PER_STATEMENT.div_ceil(schema.columns.len());
        let (insert_many, insert_one) = (insert(rows_per_statement), insert(1));
        let (values, bytes) = (Vec::new(), Vec::new());
        Ok(Self {
            schema,
            path,
            rows_per_statement,
            insert_many,
            insert_one,
            values,
            bytes,
            inserted_bytes: 0,
        })
    }

    #[inline]
    pub(super) fn add(
        &mut self,
        connection: &Connection,
        event: &Event<'_>,
        stack: Option<&[u8]>,
    ) -> Result<()> {
        for column in &self.schema.columns {
            let mut keep = |bytes: &[u8]| {
                self.bytes.extend_from_slice(bytes);
                self.bytes.len() - bytes.len()..self.bytes.len()
            };
            self.values.push(match column.read(event, stack) {
                Datum::Null => Held::Null,
                Datum::Integer(value) => Held::Integer(value),
                Datum::Real(value) => Held::Real(value),
                Datum::Text(text) => Held::Text(keep(text)),
                Datum::Blob(blob) => Held::Blob(keep(blob)),
            });
        }
        let is_full = self.values.len() >= VALUES_PER_FLUSH
            && self
                .values
                .len()
                .is_multiple_of(self.rows_per_statement * self.schema.columns.len());
        if is_full { self.flush(connection) } else { Ok(()) }
    }

    pub(super) fn flush(&mut self, connection: &Connection) -> Result<()> {
        let width = self.schema.columns.len();
        let many = self.values.chunks_exact(self.rows_per_statement * width);
        let single = many.remainder().chunks_exact(width);
        let outcome = [(&self.insert_many, many), (&self.insert_one, single)]
            .into_iter()
            .filter(|(_, groups)| groups.len() > 0)
            .try_for_each(|(sql, groups)| self.insert(connection, sql, groups));
        self.inserted_bytes += (8 * self.values.len() + self.bytes.len()) as u64;
        self.values.clear();
        self.bytes.clear();
        outcome
    }

    fn insert<'a>(
        &self,
        connection: &Connection,
        sql: &str,
        groups: impl Iterator<Item = &'a [Held]>,
    ) -> Result<()> {
        let mut statement = connection.prepare_cached(sql)?;
        for group in groups {
            for (index, value) in group.iter().enumerate() {
                let value = match value {
                    Held::Null => ValueRef::Null,
                    Held::Integer(value) => ValueRef::Integer(*value),
                    Held::Real(value) => ValueRef::Real(*value),
                    Held::Text(range) => ValueRef::Text(&self.bytes[range.clone()]),
                    Held::Blob(range) => ValueRef::Blob(&self.bytes[range.clone()]),
                };
                statement.raw_bind_parameter(index + 1, ToSqlOutput::Borrowed(value))?;
            }
            statement.raw_execute()?;
        }
        Ok(())
    }
}
