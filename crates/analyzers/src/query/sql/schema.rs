//! The table that an event becomes.

use perfscope_core::Event;
use perfscope_tracefs::{EventFormat, Field, Value};

use super::token::{Statement, Token};

/// Where a column's values come from.
#[derive(Clone, Debug)]
pub(super) enum Origin {
    Pid,
    Tid,
    Time,
    Cpu,
    Period,
    Stack,
    Field(Field),
}

#[derive(Clone, Debug)]
pub(super) struct TableColumn {
    pub(super) name: String,
    pub(super) origin: Origin,
}

/// A value on its way into SQLite.
#[derive(Clone, Copy, Debug)]
pub(super) enum Datum<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(&'a [u8]),
    Blob(&'a [u8]),
}

impl TableColumn {
    fn type_name(&self) -> &'static str {
        match &self.origin {
            Origin::Stack => "TEXT",
            Origin::Field(field) if field.as_text().is_some() => "TEXT",
            Origin::Field(field) if matches!(field.value(&[]), Value::Float(_)) => "REAL",
            Origin::Field(field) if field.as_int().is_none() => "BLOB",
            _ => "INTEGER",
        }
    }

    #[inline]
    pub(super) fn read<'a>(&self, event: &Event<'a>, stack: Option<&'a [u8]>) -> Datum<'a> {
        let id = |id: u32| match id {
            Event::UNKNOWN => Datum::Null,
            id => Datum::Integer(id.into()),
        };
        match &self.origin {
            Origin::Pid => id(event.pid),
            Origin::Tid => id(event.tid),
            Origin::Cpu => id(event.cpu),
            Origin::Time => Datum::Integer(event.time_ns as i64),
            Origin::Period => Datum::Integer(event.period as i64),
            Origin::Stack => stack.map_or(Datum::Null, Datum::Text),
            Origin::Field(field) => match field.value(event.payload) {
                Value::Signed(value) => Datum::Integer(value),
                Value::Unsigned(value) => Datum::Integer(value as i64),
                Value::Float(value) => Datum::Real(value.get()),
                Value::Text(text) => Datum::Text(text),
                _ => Datum::Blob(field.bytes(event.payload)),
            },
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Schema {
    pub(super) name: String,
    pub(super) columns: Vec<TableColumn>,
}

impl Schema {
    pub(super) fn new(name: &str, format: Option<&EventFormat>, has_stack: bool) -> Self {
        let mut schema = Self { name: name.to_owned(), columns: Vec::new() };
        schema.add("_pid", Origin::Pid);
        schema.add("_tid", Origin::Tid);
        schema.add("_time", Origin::Time);
        schema.add("_cpu", Origin::Cpu);
        schema.add("_period", Origin::Period);
        let fields = format.iter().flat_map(|f| f.common_fields().iter().chain(f.fields()));
        for field in fields.filter(|field| field.name() != "common_type") {
            schema.add(field.name(), Origin::Field(field.clone()));
        }
        if has_stack {
            schema.add("_stack", Origin::Stack);
        }
        schema
    }

    /// SQL ignores case and C does not, so two fields can clash.
    fn add(&mut self, name: &str, origin: Origin) {
        let mut name = name.to_owned();
        while self.column(&name).is_some() {
            name.push('_');
        }
        self.columns.push(TableColumn { name, origin });
    }

    pub(super) fn column(&self, name: &str) -> Option<&TableColumn> {
        self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name))
    }

    pub(super) fn has_stack(&self) -> bool {
        self.columns.iter().any(|column| matches!(column.origin, Origin::Stack))
    }

    /// The table with only the columns that the statements could read, or none if they never name it.
    pub(super) fn narrowed(
        &self,
        statements: &[Statement<'_>],
        index: Option<&str>,
    ) -> Option<Self> {
        let tokens = || statements.iter().flat_map(|statement| &statement.tokens);
        let named = |name: &str| tokens().any(|token| token.may_name(name));
        let needs_all = statements.iter().any(|statement| needs_every_column(&statement.tokens));
        let mut columns = self.columns.clone();
        columns.retain(|column| {
            needs_all
                || named(&column.name)
                || index.is_some_and(|index| index.eq_ignore_ascii_case(&column.name))
        });
        if columns.is_empty() {
            columns.extend(self.column("_period").cloned());
        }
        named(&self.name).then(|| Self { name: self.name.clone(), columns })
    }

    /// The statement that makes the table in the database `place`.
    pub(super) fn definition(&self, place: &str) -> String {
        let columns = self.columns.iter().map(|c| format!("{} {}", quote(&c.name), c.type_name()));
        let columns = columns.collect::<Vec<_>>().join(", ");
        format!("CREATE TABLE {place}.{} ({columns})", quote(&self.name))
    }
}

/// Whether a statement can depend on columns that it does not name.
fn needs_every_column(tokens: &[Token<'_>]) -> bool {
    let is_wildcard = |pair: &[Token<'_>]| {
        pair[1] == Token::Mark("*")
            && (matches!(pair[0], Token::Mark("," | "."))
                || ["SELECT", "DISTINCT", "ALL"].iter().any(|word| pair[0].is_word(word)))
    };
    let looks_at_schema = |name: &str| {
        let name = name.to_ascii_lowercase();
        name.starts_with("sqlite_") || name.starts_with("pragma_")
    };
    !tokens.first().is_some_and(|first| first.is_word("SELECT") || first.is_word("WITH"))
        || tokens.windows(2).any(is_wildcard)
        || tokens.iter().any(|token| token.is_word("NATURAL") || token.is_word("INTO"))
        || tokens.iter().filter_map(Token::name).any(looks_at_schema)
}

pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
