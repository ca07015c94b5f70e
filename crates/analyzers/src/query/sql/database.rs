//! A connection with the tables that queries read, and those that a file keeps.

use std::fs;
use std::path::Path;

use perfscope_base::files::{Place, Readers};
use perfscope_core::{Error, ErrorKind, Event, Result};
use rusqlite::Connection;

use super::answer;
use super::functions::Functions;
use super::indexes::{self, Index};
use super::tables::{Description, Tables};
use super::token::{Statement, Token};
use crate::render::printable;
use crate::report::Table;

/// Tells the readers of a kept file how its tables are laid out.
const FILE_VERSION: i32 = 1;
/// The first words of the statements that can be run again each interval.
const VERBS: [&str; 10] = [
    "SELECT", "WITH", "VALUES", "EXPLAIN", "CREATE", "INSERT", "REPLACE", "UPDATE", "DELETE",
    "DROP",
];

#[derive(Debug)]
pub(super) struct Database {
    connection: Connection,
    /// This interval's events. Beside a file they are temporary tables, which hide the file's.
    current: Option<Tables>,
    kept: Option<Tables>,
    indexes: Vec<Index>,
}

pub(super) fn failure(error: rusqlite::Error) -> Error {
    Error::new(ErrorKind::Io, format!("SQLite: {error}"))
}

impl Database {
    /// Tables with every column and no index, in a temporary database.
    pub(super) fn plain(events: &[Description], functions: &Functions) -> Result<Self> {
        let open = || {
            let connection = connect(None, functions)?;
            let tables = Tables::create(&connection, "main", events, |e| Some(e.schema.clone()))?;
            Ok(Self { connection, current: Some(tables), kept: None, indexes: Vec::new() })
        };
        open().map_err(failure)
    }

    /// Tables with what the statements need, and all events in `file`.
    pub(super) fn tuned(
        events: &[Description],
        functions: &Functions,
        statements: &[Statement<'_>],
        file: Option<&Path>,
    ) -> Result<Self> {
        file.map(make_room).transpose()?;
        let open = || {
            let connection = connect(file, functions)?;
            let mut database = Self { connection, current: None, kept: None, indexes: Vec::new() };
            let connection = &database.connection;
            if file.is_some() {
                connection.pragma_update(None, "user_version", FILE_VERSION)?;
                let kept = Tables::create(connection, "main", events, |e| Some(e.schema.clone()))?;
                indexes::requested(&kept, events).iter().try_for_each(|i| i.create(connection))?;
                database.kept = Some(kept);
            }
            if !statements.is_empty() {
                let place = if file.is_some() { "temp" } else { "main" };
                let narrow = |e: &Description| e.schema.narrowed(statements, e.index.as_deref());
                let current = Tables::create(connection, place, events, narrow)?;
                database.indexes =
                    indexes::for_joins(connection, &current, events.len(), statements)?;
                database.indexes.extend(indexes::requested(&current, events));
                database.current = Some(current);
            }
            connection.execute_batch("COMMIT; BEGIN")?;
            Ok(database)
        };
        open().map_err(failure).map_err(|error| match file {
            Some(file) => error.about(file.display()),
            None => error,
        })
    }

    /// Refuses statements that cannot work, by trying them on empty tables.
    pub(super) fn check(
        events: &[Description],
        functions: &Functions,
        statements: &[Statement<'_>],
        has_file: bool,
    ) -> Result<()> {
        let mut database = Self::plain(events, functions)?;
        for statement in statements {
            let refuse =
                |reason: &str| Error::usage(format!("in '{}': {reason}", one_line(statement.text)));
            // SQLite would stop reading there, and answer another question.
            if statement.text.contains('\0') {
                return Err(refuse("it holds a NUL character; take that out, or write char(0)"));
            }
            let tokens = &statement.tokens;
            let prepared = database.connection.prepare(statement.text);
            let mut prepared = prepared.map_err(|error| refuse(&explain(&error, events)))?;
            if !VERBS.iter().any(|verb| tokens[0].is_word(verb)) {
                return Err(refuse(&format!("a statement must begin with {}", VERBS.join(", "))));
            }
            if has_file && tokens[0].is_word("CREATE") && tokens[1].is_word("VIEW") {
                return Err(refuse(
                    "a view in the file would see past intervals; use CREATE TEMP VIEW",
                ));
            }
            if prepared.parameter_count() > 0 {
                return Err(refuse("nothing gives its parameters a value; write the values out"));
            }
            symbolic_keys(tokens)
                .try_for_each(|key| functions.check_symbolic(key))
                .map_err(|reason| refuse(&reason))?;
            if !prepared.readonly() {
                prepared.raw_query().next().map_err(|error| refuse(&explain(&error, events)))?;
            }
        }
        database
            .clear()
            .map_err(|error| Error::usage(format!("the query drops an event's table: {error}")))
    }

    pub(super) fn wants_stack(&self, table: usize) -> bool {
        let schemas =
            self.current.iter().chain(&self.kept).filter_map(|tables| tables.schema(table));
        schemas.into_iter().any(|schema| schema.has_stack())
    }

    /// Adds an event to the file, and to this interval's table if `is_current`.
    #[inline]
    pub(super) fn add(
        &mut self,
        table: usize,
        event: &Event<'_>,
        stack: Option<&[u8]>,
        is_current: bool,
    ) -> Result<()> {
        let current = self.current.as_mut().filter(|_| is_current);
        for tables in current.into_iter().chain(&mut self.kept) {
            tables.add(&self.connection, table, event, stack).map_err(failure)?;
        }
        Ok(())
    }

    /// Roughly how much this interval's tables hold.
    pub(super) fn current_bytes(&self) -> u64 {
        self.current.as_ref().map_or(0, Tables::inserted_bytes)
    }

    /// The rows in each table of the file.
    pub(super) fn kept_counts(&self) -> impl Iterator<Item = (&str, u64)> {
        self.kept.iter().flat_map(Tables::counts)
    }

    /// Makes what the file has been given visible to its readers, and safe from a kill.
    pub(super) fn commit(&mut self) -> Result<()> {
        let Some(kept) = &mut self.kept else { return Ok(()) };
        kept.flush(&self.connection).map_err(failure)?;
        self.connection.execute_batch("COMMIT; BEGIN").map_err(failure)
    }

    /// Runs the statements on this interval's events, and gives a table for each query among them.
    pub(super) fn answer(
        &mut self,
        statements: &[Statement<'_>],
        events: &[Description],
    ) -> Result<Vec<Table>> {
        let connection = &self.connection;
        self.current.iter_mut().try_for_each(|tables| tables.flush(connection)).map_err(failure)?;
        self.indexes.iter().try_for_each(|index| index.create(connection)).map_err(failure)?;
        let mut answers = Vec::new();
        for (statement, number) in statements.iter().zip(1..) {
            let number = (statements.len() > 1).then_some(number);
            let answer = answer::run(connection, statement, number, events).map_err(|error| {
                let (text, reason) = (one_line(statement.text), explain(&error, events));
                Error::new(ErrorKind::Io, format!("in '{text}': {reason}"))
            });
            answers.extend(answer?);
        }
        Ok(answers)
    }

    /// Empties this interval's tables.
    pub(super) fn clear(&mut self) -> Result<()> {
        let connection = &self.connection;
        self.indexes.iter().try_for_each(|index| index.remove(connection)).map_err(failure)?;
        self.current.iter_mut().try_for_each(|tables| tables.clear(connection)).map_err(failure)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // Without its log the database is one file, which can be copied and read from a read-only place.
        // If a reader has it open this fails, and the log stays.
        if let Some(kept) = &mut self.kept {
            let _ = kept.flush(&self.connection);
            let _ = self.connection.busy_timeout(std::time::Duration::ZERO);
            let _ = self.connection.execute_batch("COMMIT; PRAGMA main.journal_mode = DELETE");
        }
    }
}

fn connect(file: Option<&Path>, functions: &Functions) -> rusqlite::Result<Connection> {
    // The empty name is a database in memory that spills into an unlinked file.
    // A folder in front keeps a file's name from being read as `:memory:` or a URI.
    let connection =
        Connection::open(file.map(|file| Path::new(".").join(file)).unwrap_or_default())?;
    connection.set_prepared_statement_cache_capacity(4096);
    functions.register(&connection)?;
    let journal = if file.is_some() { "WAL" } else { "OFF" };
    connection.execute_batch(&format!(
        "PRAGMA main.journal_mode = {journal}; PRAGMA main.synchronous = OFF; \
         PRAGMA temp.journal_mode = OFF; PRAGMA main.cache_size = -32768; \
         PRAGMA temp.cache_size = -32768; BEGIN"
    ))?;
    Ok(connection)
}

/// Moves an earlier database aside, and makes a file that only its owner can read.
fn make_room(file: &Path) -> Result<()> {
    if fs::metadata(file).is_ok_and(|existing| !existing.is_file()) {
        return Err(Error::usage(format!(
            "{} is not a file, as a database must be",
            file.display()
        )));
    }
    let failed = |error| Error::io(format!("create {}", file.display()), error);
    let place = Place::of(file).map_err(failed)?;
    // A log belongs to its database, and would damage any other. One without a database may have been planted.
    let mut had_database = false;
    for log in ["", "-wal", "-shm", "-journal"] {
        let old = place.with_suffix(&format!(".old{log}"));
        let aside = if had_database || log.is_empty() {
            &old
        } else {
            &place.with_suffix(&format!("{log}.old"))
        };
        let moved = place.with_suffix(log).rename_to(aside).map_err(failed)?;
        if log.is_empty() {
            had_database = moved;
        } else if had_database && !moved {
            let _ = old.remove();
        }
    }
    place.create_new(Readers::Owner).map(drop).map_err(failed)
}

/// The key of each call of `symbolic` whose key can be seen: `None` for a call with one argument.
fn symbolic_keys<'a>(tokens: &[Token<'a>]) -> impl Iterator<Item = Option<&'a str>> {
    tokens.windows(4).filter_map(|call| match *call {
        [name, Token::Mark("("), first, next] if name.is_word("symbolic") => match (first, next) {
            (Token::String(key), Token::Mark(",")) => Some(Some(key)),
            (_, Token::Mark(")")) => Some(None),
            _ => None,
        },
        _ => None,
    })
}

fn one_line(sql: &str) -> String {
    printable(sql.split_whitespace().collect::<Vec<_>>().join(" ").as_bytes())
}

/// SQLite's message, with the names that could have been meant.
fn explain(error: &rusqlite::Error, events: &[Description]) -> String {
    let message = match error {
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        other => other.to_string(),
    };
    let (missing, mut names): (_, Vec<&str>) =
        if let Some(table) = message.strip_prefix("no such table: ") {
            let tables = events.iter().map(|event| event.schema.name.as_str());
            (table, tables.chain([super::tables::METADATA]).collect())
        } else if let Some(column) = message.strip_prefix("no such column: ") {
            let columns = events.iter().flat_map(|event| &event.schema.columns);
            (column, columns.map(|column| column.name.as_str()).collect())
        } else {
            return printable(message.as_bytes());
        };
    let mut seen = rustc_hash::FxHashSet::default();
    names.retain(|name| seen.insert(*name));
    let missing = missing.rsplit('.').next().unwrap_or(missing);
    let nearest = names.iter().map(|name| (strsim::damerau_levenshtein(missing, name), name)).min();
    let hint = match nearest {
        _ if missing == "_stack" => "add -g, or the attribute stack to the event".to_owned(),
        Some((distance, name)) if (1..=missing.len() / 3 + 1).contains(&distance) => {
            format!("did you mean {name}?")
        }
        _ => format!("there are {}", names[..names.len().min(60)].join(", ")),
    };
    format!("{}; {hint}", printable(message.as_bytes()))
}
